"""What describes a Gemma 4, beyond the shared specs."""

from dataclasses import dataclass
from typing import Annotated, Literal

from ...spec import AttentionSpec, FFNSpec, LayerSpec, MoESpec, NormSpec, Spec, Width
from ...utils.validation import MustBe

Sharing = Literal["none", "lends", "borrows"]


@dataclass(frozen=True, kw_only=True)
class Gemma4AttentionSpec(AttentionSpec):
    """A layer that borrows makes no keys or values. It reads those of the layer that lends and has its window."""

    qk_norm: NormSpec  # the values are normed too, with no weight
    keys_as_values: bool = False  # k_proj makes both
    sharing: Sharing = "none"

    def saved_values(self, copies: bool) -> int:
        kv = self.kv_heads * self.head_dim
        return super().saved_values(copies) + (-3 * kv if self.sharing == "borrows" else kv)


@dataclass(frozen=True, kw_only=True)
class Gemma4LayerSpec(LayerSpec):
    attention: Gemma4AttentionSpec
    ffn: FFNSpec
    residual: Literal["sandwich"] = "sandwich"
    mixture: MoESpec | None = None  # beside the dense block
    input_width: Width | None = None  # of the layer's own input, which the trunk looks up for each token

    @property
    def has_experts(self) -> bool:
        return self.mixture is not None

    def saved_values(self, width: int, copies: bool) -> int:
        values = super().saved_values(width, copies)
        if self.mixture:
            values += 6 * width + self.mixture.saved_values(width)  # four norms' inputs, and two projections'
        if self.input_width:
            values += 2 * width + 4 * self.input_width
        return values


@dataclass(frozen=True, kw_only=True)
class Gemma4Spec(Spec):
    layers: tuple[Gemma4LayerSpec, ...]
    input_vocab_size: Annotated[int, MustBe("from 0 to 16,777,216", ge=0, le=2**24)] = 0  # of the per-layer table

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(layer.input_width != self.input_width for layer in self.layers):
            raise ValueError("all layers must have per-layer inputs of one width, or none")
        if self.input_width and not self.input_vocab_size:
            raise ValueError("per-layer inputs need a vocabulary")
        for index, layer in enumerate(self.layers):
            if layer.attention.sharing == "borrows":
                self.lender(index)

    @property
    def input_width(self) -> int | None:
        return self.layers[0].input_width

    def lender(self, index: int) -> int:
        """The layer whose keys and values this one borrows."""
        borrower = self.layers[index].attention
        for earlier in reversed(range(index)):
            attention = self.layers[earlier].attention
            if attention.sharing == "lends" and attention.window == borrower.window:
                return earlier
        raise ValueError(f"layer {index} shares keys and values, but no earlier layer of its kind makes any")
