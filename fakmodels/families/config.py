"""A published config.json, read key by key with its types checked, and the parts that all families spell alike."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ..ops import Activation, Rope
from ..spec import MAX_LAYERS, AttentionSpec, LayerSpec, NormSpec, Spec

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
_REQUIRED: Any = object()


class Config:
    """`values`, over a family's `defaults` for absent keys. It remembers which keys were asked for."""

    def __init__(self, values: Mapping[str, Any], within: str = "") -> None:
        self._values, self._within = values, within
        self.defaults: dict[str, Any] = {}
        self._asked: set[str] = set()

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        """The value, which must be a `kind`. If it is null, or absent here and in `defaults`, then `default`."""
        self._asked.add(key)
        value = self._values.get(key, self.defaults.get(key))
        if value is None:
            if default is _REQUIRED:
                raise ValueError(f"{self._within}{key} is missing")
            return default
        if kind in (int, float) and type(value) in (int, float) and abs(value) < 2**63 and kind(value) == value:
            return kind(value)
        if not isinstance(value, kind) or kind in (int, float):
            raise ValueError(f"{self._within}{key} must be of type {kind.__name__}, not {value!r:.60}")
        return value

    def size(self, key: str, default: Any = _REQUIRED) -> Any:
        """A positive whole number."""
        value = self.get(key, int, default)
        if value is not None and value < 1:
            raise ValueError(f"{self._within}{key} must be positive, not {value}")
        return value

    def activation(self, key: str) -> Activation:
        name = self.get(key, str)
        if name not in _ACTIVATIONS:
            raise ValueError(f"unsupported {key} {name!r}: supported are {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    def layer_count(self) -> int:
        count = self.size("num_hidden_layers")
        if count > MAX_LAYERS:
            raise ValueError(f"num_hidden_layers must be at most {MAX_LAYERS:,}, not {count:,}")
        return count

    def windows(self, slides: Callable[[int], bool]) -> list[int | None]:
        """Each layer's window. `layer_types` says which layers slide; `slides` does where that is absent."""
        count, window = self.layer_count(), self.size("sliding_window", None)
        kinds = self.get("layer_types", list, None)
        if kinds is None:
            return [window if slides(index) else None for index in range(count)]
        if len(kinds) != count or any(kind not in ("sliding_attention", "full_attention") for kind in kinds):
            raise ValueError(f"layer_types must name sliding_attention or full_attention for each of {count} layers")
        if window is None and "sliding_attention" in kinds:
            raise ValueError("layer_types has sliding layers, but sliding_window is not set")
        return [window if kind == "sliding_attention" else None for kind in kinds]

    def attention(self, **features: Any) -> AttentionSpec:
        """The heads and RoPE as published, with the family's own `features`."""
        heads = self.size("num_attention_heads")
        dim = self.size("head_dim", None) or self.size("hidden_size") // heads
        kv_heads = self.size("num_key_value_heads", heads)
        return AttentionSpec(heads=heads, kv_heads=kv_heads, head_dim=dim, rope=self._rope(dim), **features)

    def spec(self, layers: list[LayerSpec], norm: NormSpec, **features: Any) -> Spec:
        """The whole model, from its layers and the keys that every family has."""
        self._refuse_unimplemented()
        vocab_size, padding = self.size("vocab_size"), self.get("pad_token_id", int, None)
        ropes = [layer.attention.rope for layer in layers if layer.attention.rope]
        stretched = [int(rope.factor * rope.original_context) for rope in ropes if rope.scaling == "yarn"]
        return Spec(
            vocab_size=vocab_size,
            width=self.size("hidden_size"),
            layers=tuple(layers),
            context=max([self.size("max_position_embeddings"), *stretched]),
            norm=norm,
            tied=self.get("tie_word_embeddings", bool, False),
            padding_idx=padding + vocab_size if padding is not None and padding < 0 else padding,
            **features,
        )

    def _rope(self, dim: int) -> Rope:
        settings = Config(self.get("rope_scaling", dict, {}), "rope_scaling.")
        scaling = settings.get("rope_type", str, settings.get("type", str, "default"))
        found: dict[str, Any] = {}
        if scaling in ("linear", "llama3", "yarn"):
            found["factor"] = settings.get("factor", float)
        if scaling in ("llama3", "yarn"):
            context = self.size("original_max_position_embeddings", None)
            context = context or settings.size("original_max_position_embeddings", None)
            found["original_context"] = context or self.size("max_position_embeddings")
        if scaling == "llama3":
            found["slow_turns"] = settings.get("low_freq_factor", float)
            found["fast_turns"] = settings.get("high_freq_factor", float)
        if scaling == "yarn":
            found["slow_turns"] = settings.get("beta_slow", float, 1.0)
            found["fast_turns"] = settings.get("beta_fast", float, 32.0)
            found["truncate"] = settings.get("truncate", bool, True)
            found["amplitude"] = settings.get("attention_factor", float, 1 + 0.1 * math.log(max(found["factor"], 1)))
        rope = Rope(dim, settings.get("rope_theta", float, self.get("rope_theta", float)), scaling, **found)
        settings._refuse_unimplemented()
        if unread := set(settings._unread()) - {"original_max_position_embeddings"}:
            raise ValueError(f"unsupported setting rope_scaling.{min(unread)} for RoPE type {scaling!r}")
        return rope

    def _refuse_unimplemented(self) -> None:
        for key, implemented in _FIXED.items():
            if (value := self.get(key, type(implemented), implemented)) != implemented:
                raise ValueError(f"unsupported setting {self._within}{key} = {value}")

    def _unread(self) -> list[str]:
        return [key for key, value in self._values.items() if key not in self._asked and value is not None]


def with_old_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 writes `rope_parameters`, which 4 ignores. Both read `rope_theta` and `rope_scaling`."""
    reader = Config(config)
    new, old = dict(reader.get("rope_parameters", dict, {})), reader.get("rope_scaling", dict, {})
    config = {key: value for key, value in config.items() if key != "rope_parameters"}
    if not new:
        return config
    if "rope_theta" in new:
        config["rope_theta"] = new.pop("rope_theta")
    if old and _scaling(old) != _scaling(new):  # transformers would take rope_scaling, and forget the other's theta
        raise ValueError("rope_parameters and rope_scaling disagree: put all of RoPE's settings in rope_parameters")
    return config | {"rope_scaling": _scaling(new)}


def _scaling(settings: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in settings.items() if key not in ("type", "rope_theta")}
    return {"rope_type": settings.get("type", "default")} | rest
