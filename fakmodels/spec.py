"""A decoder, described layer by layer. Families turn published configs into these; layers know nothing else."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from .ops import Activation, Rope
from .validation import MustBe, check_fields

__all__ = ["AttentionSpec", "FFNSpec", "LayerSpec", "MoESpec", "NormSpec", "Spec"]

Residual = Literal["pre", "post", "sandwich", "parallel"]
MAX_LAYERS = 1024
_MAX_FLOAT = 3.4e38  # float32's


def _up_to(most: int) -> MustBe:
    return MustBe(f"from 1 to {most:,}", ge=1, le=most)


_Count = Annotated[int, _up_to(4096)]  # of heads, of a head's channels, or of experts
_Width = Annotated[int, _up_to(2**20)]
_Length = Annotated[int, _up_to(2**40)]
_Positive = Annotated[float, MustBe("positive and finite", gt=0, lt=_MAX_FLOAT)]


class _Validated:
    __pydantic_config__: ClassVar = {"extra": "forbid"}  # a saved spec with a field from a later release is refused

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True, kw_only=True)
class NormSpec(_Validated):
    """The arguments of `ops.rms_norm`."""

    eps: Annotated[float, MustBe("finite and at least 0", ge=0, lt=_MAX_FLOAT)] = 1e-6
    offset: Annotated[float, MustBe("finite", gt=-_MAX_FLOAT, lt=_MAX_FLOAT)] = 0.0
    round_first: bool = False


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(_Validated):
    heads: _Count
    kv_heads: _Count
    head_dim: _Count
    rope: Rope | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: NormSpec | None = None  # on each head, before RoPE
    window: _Length | None = None
    softcap: _Positive | None = None
    scale: _Positive | None = None  # head_dim ** -0.5 if None
    sinks: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} query heads cannot share {self.kv_heads} key/value heads evenly")
        if self.rope is not None and self.rope.dim != self.head_dim:
            raise ValueError(f"RoPE is for heads of {self.rope.dim} channels, but head_dim is {self.head_dim}")


@dataclass(frozen=True, kw_only=True)
class FFNSpec(_Validated):
    inner: _Width
    activation: Activation
    bias: bool = False
    alpha: _Positive = 1.702  # these two are read by clamped_swiglu alone
    limit: _Positive = 7.0


@dataclass(frozen=True, kw_only=True)
class MoESpec(_Validated):
    expert: FFNSpec
    experts: _Count
    k: _Count  # experts per token
    renormalize: bool
    router_bias: bool = False
    router_name: Literal["gate", "router"] = "gate"  # the router's name in checkpoints
    interleaved: bool = False  # dense experts are stored [experts, in, out], with gate and up in alternate outputs

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k > self.experts:
            raise ValueError(f"k must be from 1 to the {self.experts:,} experts, not {self.k:,}")


@dataclass(frozen=True, kw_only=True)
class LayerSpec(_Validated):
    """How a layer's two bodies join the residual stream x:

    pre       x += body(norm(x))
    post      x += norm(body(x))
    sandwich  x += norm(body(norm(x))), with two distinct norms
    parallel  x += attention(n) + ffn(n), where n = norm(x)
    """

    attention: AttentionSpec
    ffn: FFNSpec | MoESpec
    residual: Residual = "pre"


@dataclass(frozen=True, kw_only=True)
class Spec(_Validated):
    vocab_size: Annotated[int, _up_to(2**24)]
    width: _Width
    layers: tuple[LayerSpec, ...]
    context: _Length  # the most tokens that generation will reach
    norm: NormSpec = NormSpec()
    tied: bool = False  # the head is the embedding table
    embedding_scale: _Positive = 1.0
    logit_softcap: _Positive | None = None
    padding_idx: int | None = None  # this row of the table gets no gradient from the lookup

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= len(self.layers) <= MAX_LAYERS:
            raise ValueError(f"a model must have from 1 to {MAX_LAYERS:,} layers, not {len(self.layers):,}")
        if self.padding_idx is not None and not 0 <= self.padding_idx < self.vocab_size:
            raise ValueError(f"the padding id {self.padding_idx} is outside the vocabulary of {self.vocab_size}")
