"""A decoder, described layer by layer. Families turn published configs into these; layers know nothing else.

A family whose parts are its own subclasses these specs in its own file, and gives each a module there.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from .ops import Activation, Rope
from .utils.validation import MustBe, Positive, check_fields

__all__ = ["AttentionSpec", "FFNSpec", "LayerSpec", "MixerSpec", "MoESpec", "NormSpec", "Spec"]

Residual = Literal["pre", "post", "sandwich", "parallel"]
MAX_LAYERS = 1024
_MAX_FLOAT = 3.4e38  # float32's


def _up_to(most: int) -> MustBe:
    return MustBe(f"from 1 to {most:,}", ge=1, le=most)


Size = Annotated[int, _up_to(4096)]  # of heads, of a head's channels, or of experts
Width = Annotated[int, _up_to(2**20)]
Length = Annotated[int, _up_to(2**40)]


KINDS: dict[str, type["SpecPart"]] = {}  # by the names that saved specs have for them


class SpecPart:
    """A frozen dataclass whose fields are checked, and which a saved spec can name."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}  # a saved spec with a field from a later release is refused

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        KINDS[cls.__name__] = cls

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True, kw_only=True)
class NormSpec(SpecPart):
    """The arguments of `ops.rms_norm`."""

    eps: Annotated[float, MustBe("finite and at least 0", ge=0, lt=_MAX_FLOAT)] = 1e-6
    offset: Annotated[float, MustBe("finite", gt=-_MAX_FLOAT, lt=_MAX_FLOAT)] = 0.0
    round_first: bool = False


@dataclass(frozen=True, kw_only=True)
class MixerSpec(SpecPart):
    """The part of a layer that mixes tokens: attention, or something in its place."""

    module_name: ClassVar[str] = "self_attn"  # in checkpoints

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """Those whose tables it reads, which are found once for all layers."""
        return ()

    @property
    def short_context(self) -> float:
        """If finite, a text with more tokens than this is computed another way, from its first token on."""
        return math.inf

    @property
    def most_chosen(self) -> int:
        """If an indexer chooses its keys, the most that a token sees. Otherwise 0."""
        return 0

    def saved_values(self, copies: bool) -> int:
        """How many values one token leaves in it for the backward pass. With `copies`, each op rounds its own."""
        raise NotImplementedError(f"{type(self).__name__} must define saved_values")


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(MixerSpec):
    heads: Size
    kv_heads: Size
    head_dim: Size
    rope: Rope | None = None  # it turns the first `rope.dim` channels of a head
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: NormSpec | None = None  # on each head, before RoPE
    window: Length | None = None
    softcap: Positive | None = None
    scale: Positive | None = None  # head_dim ** -0.5 if None
    sinks: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} query heads cannot share {self.kv_heads} key/value heads evenly")
        if self.rope is not None and self.rope.dim > self.head_dim:
            raise ValueError(f"RoPE is for heads of {self.rope.dim} channels, but head_dim is {self.head_dim}")

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return () if self.rope is None else (self.rope,)

    def saved_values(self, copies: bool) -> int:
        q = self.heads * self.head_dim
        k = v = self.kv_heads * self.head_dim
        norm_inputs = q + k if self.qk_norm else 0
        output = 2 * q if copies else q  # both attention and o_proj save it
        return norm_inputs + q + k + v + output


@dataclass(frozen=True, kw_only=True)
class FFNSpec(SpecPart):
    inner: Width
    activation: Activation
    bias: bool = False
    alpha: Positive = 1.702  # these two are read by clamped_swiglu alone
    limit: Positive = 7.0

    def saved_values(self, width: int) -> int:
        return 2 * self.inner


@dataclass(frozen=True, kw_only=True)
class MoESpec(SpecPart):
    expert: FFNSpec
    experts: Size
    k: Size  # experts per token
    renormalize: bool
    router_bias: bool = False
    router_name: Literal["gate", "router"] = "gate"  # the router's name in checkpoints
    interleaved: bool = False  # dense experts are stored [experts, in, out], with gate and up in alternate outputs

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k > self.experts:
            raise ValueError(f"k must be from 1 to the {self.experts:,} experts, not {self.k:,}")

    def saved_values(self, width: int) -> int:
        return self.k * (self.expert.saved_values(width) + width)


@dataclass(frozen=True, kw_only=True)
class LayerSpec(SpecPart):
    """How a layer's two bodies join the residual stream x:

    pre       x += body(norm(x))
    post      x += norm(body(x))
    sandwich  x += norm(body(norm(x))), with two distinct norms
    parallel  x += attention(n) + ffn(n), where n = norm(x)
    """

    attention: MixerSpec
    ffn: FFNSpec | MoESpec
    residual: Residual = "pre"

    @property
    def has_experts(self) -> bool:
        return isinstance(self.ffn, MoESpec)

    def saved_values(self, width: int, copies: bool) -> int:
        """How many values one token leaves in the layer for the backward pass, which memory estimates go by."""
        norm_inputs = (4 if self.residual == "sandwich" else 2) * width
        projection_inputs = 2 * width
        return norm_inputs + projection_inputs + self.attention.saved_values(copies) + self.ffn.saved_values(width)


@dataclass(frozen=True, kw_only=True)
class Spec(SpecPart):
    vocab_size: Annotated[int, _up_to(2**24)]
    width: Width
    layers: tuple[LayerSpec, ...]
    context: Length  # the most tokens that generation will reach
    norm: NormSpec = NormSpec()
    tied: bool = False  # the head is the embedding table
    embedding_scale: Positive = 1.0
    logit_softcap: Positive | None = None
    padding_idx: int | None = None  # this row of the table gets no gradient from the lookup

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= len(self.layers) <= MAX_LAYERS:
            raise ValueError(f"a model must have from 1 to {MAX_LAYERS:,} layers, not {len(self.layers):,}")
        if self.padding_idx is not None and not 0 <= self.padding_idx < self.vocab_size:
            raise ValueError(f"the padding id {self.padding_idx} is outside the vocabulary of {self.vocab_size}")

    @property
    def streams(self) -> int:
        """How many residual streams of this width lie side by side between the layers."""
        return 1

    @property
    def mixers(self) -> list[MixerSpec]:
        """Each has a state in the cache. The layers' own come first, in their order."""
        return [layer.attention for layer in self.layers]
