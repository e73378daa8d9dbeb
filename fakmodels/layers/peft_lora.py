"""Reads one of PEFT's LoRA layers as a base and a pair, so that it keeps the fused kernels. PEFT is not imported."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from .hooks import is_watched

_HOME = "peft.tuners.lora.layer"


class PlainLora(NamedTuple):
    base: nn.Module
    pair: tuple[Tensor, Tensor, float] | None  # A, B and the scale; None while the layer is its base alone


def is_lora_linear(module: nn.Module) -> bool:
    cls = type(module)
    return cls.__name__ == "Linear" and cls.forward.__module__ == _HOME


def plain_lora(module: Any) -> PlainLora | None:
    """None for any other module, and for a layer that does more: DoRA, dropout, a bias, several adapters, or a hook."""
    if not is_lora_linear(module) or is_watched(module):
        return None
    if module.merged:  # if it is disabled too, its next call unmerges it
        return None if module.disable_adapters else PlainLora(module.base_layer, None)
    names = [name for name in module.active_adapters if name in module.lora_A]
    if module.disable_adapters or not names:
        return PlainLora(module.base_layer, None)
    pair = plain_pair(module, names[0]) if len(names) == 1 else None
    return None if pair is None else PlainLora(module.base_layer, pair)


def plain_pair(module: Any, name: str) -> tuple[Tensor, Tensor, float] | None:
    """Of one of the layer's adapters, unless that does more."""
    a = module.lora_A[name]
    b = module.lora_B[name]
    dropout = module.lora_dropout[name]
    drops = dropout.training and getattr(dropout, "p", 0) > 0
    if name in module.lora_variant or drops or is_watched(dropout):
        return None
    if any(type(each) is not nn.Linear or each.bias is not None or is_watched(each) for each in (a, b)):
        return None
    return a.weight, b.weight, module.scaling[name]
