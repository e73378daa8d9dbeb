"""The parts of a published config.json that all families spell alike."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Annotated, Any

from ..ops import Activation, Rope
from ..spec import MAX_LAYERS, AttentionSpec, LayerSpec, NormSpec, Spec
from ..utils.config_reader import ConfigReader
from ..utils.validation import MustBe, validated
from .rope_settings import read_rope

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu_erf",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# Settings that would change the arithmetic, with the values that we implement.
_FIXED = {
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "use_mrope": False,
    "use_bidirectional_attention": False,
    "is_causal": True,
}
_LayerCount = Annotated[int, MustBe(f"at most {MAX_LAYERS:,}", le=MAX_LAYERS)]


class Config(ConfigReader):
    """What a family reads its spec from. It first sets `defaults` to transformers' values for absent keys."""

    def __init__(self, values: Mapping[str, Any], within: str = "") -> None:
        super().__init__(values, within)
        self.unread_rope_keys: list[str] = []
        self.fixed = dict(_FIXED)  # a family that implements one of these takes it out

    def activation(self, key: str) -> Activation:
        name = self.get(key, str)
        if name not in _ACTIVATIONS:
            raise ValueError(f"unsupported {key} {name!r}: supported are {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    def layer_count(self) -> int:
        return validated(_LayerCount, self.size("num_hidden_layers"), "num_hidden_layers")

    def windows(self, slides: Callable[[int], bool]) -> list[int | None]:
        """Each layer's window. `layer_types` says which layers slide; `slides` does where that is absent."""
        count = self.layer_count()
        window = self.size("sliding_window", None)
        kinds = self.get("layer_types", list, None)
        if kinds is None:
            return [window if slides(index) else None for index in range(count)]
        if len(kinds) != count or any(kind not in ("sliding_attention", "full_attention") for kind in kinds):
            raise ValueError(f"layer_types must name sliding_attention or full_attention for each of {count} layers")
        if window is None and "sliding_attention" in kinds:
            raise ValueError("layer_types has sliding layers, but sliding_window is not set")
        return [window if kind == "sliding_attention" else None for kind in kinds]

    @cached_property
    def rope_scaling(self) -> ConfigReader:
        """RoPE's settings. A family reads any of its own before it calls `attention`, which notes the rest."""
        return self.table("rope_scaling")

    def head_dim(self) -> int:
        return self.size("head_dim", None) or self.size("hidden_size") // self.size("num_attention_heads")

    def rotary_dim(self) -> int:
        """How many of a head's channels RoPE turns."""
        self.require(self.fixed)
        self.rope_scaling.require(self.fixed)
        share = self.rope_scaling.get("partial_rotary_factor", float, self.get("partial_rotary_factor", float, 1.0))
        return int(self.head_dim() * share)

    def rope(self) -> Rope:
        return read_rope(self, self.rope_scaling, self.rotary_dim())

    def attention(self, kind: type[AttentionSpec] = AttentionSpec, **features: Any) -> AttentionSpec:
        """The heads and RoPE as published, with the family's own `features`."""
        heads = self.size("num_attention_heads")
        kv_heads = self.size("num_key_value_heads", heads)
        if "rope" not in features:
            features["rope"] = self.rope()
        self.note_unread_rope_keys()
        return kind(heads=heads, kv_heads=kv_heads, head_dim=self.head_dim(), **features)

    def note_unread_rope_keys(self) -> None:
        self.unread_rope_keys = [self.rope_scaling.within + key for key in self.rope_scaling.unread()]

    def spec(self, layers: list[LayerSpec], norm: NormSpec, kind: type[Spec] = Spec, **features: Any) -> Spec:
        """The whole model, from its layers and the keys that every family has."""
        self.require(self.fixed)
        vocab_size = self.size("vocab_size")
        padding = self.get("pad_token_id", int, None)
        ropes = [rope for layer in layers for rope in layer.attention.ropes]
        stretched = [int(rope.factor * rope.original_context) for rope in ropes if rope.scaling == "yarn"]
        return kind(
            vocab_size=vocab_size,
            width=self.size("hidden_size"),
            layers=tuple(layers),
            context=max([self.size("max_position_embeddings"), *stretched]),
            norm=norm,
            tied=self.get("tie_word_embeddings", bool, False),
            padding_idx=padding + vocab_size if padding is not None and padding < 0 else padding,
            **features,
        )
