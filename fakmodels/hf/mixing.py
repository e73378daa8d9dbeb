"""PEFT's `adapter_names`, which gives each row of a batch its own adapter.

PEFT keeps that argument from the model. For the length of a call it hooks each of its own layers instead, and those
then need the batch's rows as their first axis.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from ..decoder import Decoder
from ..layers.linear import Linear
from ..layers.peft_lora import is_lora_linear, plain_pair
from ..layers.torch_internals import hooks_of
from ..lora import Pairs

_BASE = "__base__"  # PEFT's name for no adapter


class Mix(NamedTuple):
    """A call's adapters, as an engine takes them."""

    base: Decoder
    adapters: Mapping[str, Pairs]
    names: list[str | None]  # of each row


def adapter_names(decoder: Decoder) -> list[str] | None:
    """Those of the call that is under way, if it has any."""
    hooks = (hook for module in decoder.modules() for hook in _hooks(module))
    return next(filter(None, map(_names_in, hooks)), None)


def mix_of(decoder: Decoder) -> Mix | None:
    """None if the call has no names, or if any of PEFT's layers does more than add a pair."""
    names = adapter_names(decoder)
    if names is None:
        return None
    adapters: dict[str, dict[tuple[str, str], Any]] = {name: {} for name in names if name != _BASE}
    for path, layer in decoder.named_modules():
        if not any(map(_names_in, _hooks(layer))):
            continue
        if not _is_plain(layer):
            return None
        for name in adapters.keys() & layer.lora_A.keys():
            pair = adapters[name][path, "weight"] = plain_pair(layer, name)
            if pair is None:
                return None
    return Mix(decoder.variant(_unwrapped), adapters, [None if name == _BASE else name for name in names])


def _unwrapped(module: Any) -> nn.Module:
    return module.base_layer if is_lora_linear(module) else module


def _is_plain(layer: Any) -> bool:
    if not is_lora_linear(layer) or layer.merged or layer.disable_adapters or "forward" in vars(layer):
        return False
    base = layer.base_layer
    return isinstance(base, Linear) and base.adapter() is None and all(map(_names_in, _hooks(layer)))


def _hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [hook for hooks in hooks_of(module) for hook in hooks.values()]


def _names_in(hook: Callable[..., Any]) -> list[str] | None:
    return getattr(hook, "keywords", {}).get("adapter_names")
