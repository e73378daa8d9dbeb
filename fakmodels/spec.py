"""A decoder, described layer by layer. Families turn published configs into these; layers know nothing else."""

from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

from .ops import Activation, Rope

__all__ = ["AttentionSpec", "FFNSpec", "LayerSpec", "MoESpec", "NormSpec", "Spec"]

Residual = Literal["pre", "post", "sandwich", "parallel"]
MAX_LAYERS = 1024
MAX_COUNT = 4096  # of heads, of a head's channels, and of experts
MAX_WIDTH, MAX_VOCABULARY = 2**20, 2**24
_MAX_FLOAT = 3.4e38  # float32's


class _Strict:
    __pydantic_config__: ClassVar = {"extra": "forbid"}  # a saved spec with a field from a later release is refused

    def _check_sizes(self, most: int, *names: str) -> None:
        for name in names:
            if not 1 <= getattr(self, name) <= most:
                raise ValueError(f"{name} must be from 1 to {most:,}, not {getattr(self, name):,}")

    def _check_positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not 0 < value < _MAX_FLOAT:
                raise ValueError(f"{name} must be positive and finite, not {value}")


@dataclass(frozen=True, kw_only=True)
class NormSpec(_Strict):
    """The arguments of `ops.rms_norm`."""

    eps: float = 1e-6
    offset: float = 0.0
    round_first: bool = False

    def __post_init__(self) -> None:
        if not (0 <= self.eps < _MAX_FLOAT and abs(self.offset) < _MAX_FLOAT):
            raise ValueError(f"a norm needs a finite eps >= 0 and a finite offset, not {self.eps} and {self.offset}")


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(_Strict):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: NormSpec | None = None  # on each head, before RoPE
    window: int | None = None
    softcap: float | None = None
    scale: float | None = None  # head_dim ** -0.5 if None
    sinks: bool = False

    def __post_init__(self) -> None:
        self._check_sizes(MAX_COUNT, "heads", "kv_heads", "head_dim")
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} query heads cannot share {self.kv_heads} key/value heads evenly")
        if self.window is not None:
            self._check_sizes(2**40, "window")
        self._check_positive("softcap", "scale")
        if self.rope is not None and self.rope.dim != self.head_dim:
            raise ValueError(f"RoPE is for heads of {self.rope.dim} channels, but head_dim is {self.head_dim}")


@dataclass(frozen=True, kw_only=True)
class FFNSpec(_Strict):
    inner: int
    activation: Activation
    bias: bool = False
    alpha: float = 1.702  # these two are read by clamped_swiglu alone
    limit: float = 7.0

    def __post_init__(self) -> None:
        self._check_sizes(MAX_WIDTH, "inner")
        self._check_positive("alpha", "limit")
        if self.activation not in get_args(Activation):
            raise ValueError(f"unknown activation {self.activation!r}: choose from {', '.join(get_args(Activation))}")


@dataclass(frozen=True, kw_only=True)
class MoESpec(_Strict):
    expert: FFNSpec
    experts: int
    k: int  # experts per token
    renormalize: bool
    router_bias: bool = False
    router_name: str = "gate"  # the router's name in checkpoints
    interleaved: bool = False  # dense experts are stored [experts, in, out], with gate and up in alternate outputs

    def __post_init__(self) -> None:
        self._check_sizes(MAX_COUNT, "experts")
        self._check_sizes(self.experts, "k")
        if self.router_name not in ("gate", "router"):
            raise ValueError(f"router_name must be gate or router, not {self.router_name!r}")


@dataclass(frozen=True, kw_only=True)
class LayerSpec(_Strict):
    """How a layer's two bodies join the residual stream x:

    pre       x += body(norm(x))
    post      x += norm(body(x))
    sandwich  x += norm(body(norm(x))), with two distinct norms
    parallel  x += attention(n) + ffn(n), where n = norm(x)
    """

    attention: AttentionSpec
    ffn: FFNSpec | MoESpec
    residual: Residual = "pre"

    def __post_init__(self) -> None:
        if self.residual not in get_args(Residual):
            raise ValueError(f"unknown residual {self.residual!r}: choose from {', '.join(get_args(Residual))}")


@dataclass(frozen=True, kw_only=True)
class Spec(_Strict):
    vocab_size: int
    width: int
    layers: tuple[LayerSpec, ...]
    context: int  # the most tokens that generation will reach
    norm: NormSpec = NormSpec()
    tied: bool = False  # the head is the embedding table
    embedding_scale: float = 1.0
    logit_softcap: float | None = None
    padding_idx: int | None = None  # this row of the table gets no gradient from the lookup

    def __post_init__(self) -> None:
        self._check_sizes(MAX_VOCABULARY, "vocab_size")
        self._check_sizes(MAX_WIDTH, "width")
        self._check_positive("embedding_scale", "logit_softcap")
        self._check_sizes(2**40, "context")
        if not 1 <= len(self.layers) <= MAX_LAYERS:
            raise ValueError(f"a model must have from 1 to {MAX_LAYERS:,} layers, not {len(self.layers):,}")
        if self.padding_idx is not None and not 0 <= self.padding_idx < self.vocab_size:
            raise ValueError(f"the padding id {self.padding_idx} is outside the vocabulary of {self.vocab_size}")
