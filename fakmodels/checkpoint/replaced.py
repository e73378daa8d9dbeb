"""A saved model is its spec and its tensors, so one whose modules were changed by hand would load as another."""

import re
from dataclasses import is_dataclass

import torch
from torch import nn

from ..decoder import Decoder
from ..layers.linear import Linear
from ..spec import Spec
from .safetensors.names import HEAD, TABLE


def check_matches_spec(model: Decoder) -> None:
    """Packed matrices, our adapters and hooks are allowed."""
    with torch.device("meta"):
        stock = Decoder(model.spec)
    _check_tensors(model, stock)
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, expected in stock.named_modules():
        if path and not _computes_alike(modules.get(path), expected):
            raise ValueError(
                f"{path} is not the module that the model's spec describes, and would not load as it is now: "
                "describe it in the spec, or save the state_dict yourself"
            )


def _check_tensors(model: Decoder, stock: Decoder) -> None:
    expected = {name: tensor.shape for name, tensor in stock.state_dict().items()}
    state = model.state_dict(keep_vars=True)
    missing = set(expected)
    for name, tensor in state.items():
        dense_name = re.sub(r"_(blocks|scales|lora\.[ab])$", "", name)
        dense_name = re.sub(r"(?<=\.experts\.)(gate|up)_proj", "gate_up_proj", dense_name)  # held apart
        missing.discard(dense_name)
        if dense_name not in expected or (name == dense_name and tensor.shape != expected[name]):
            raise ValueError(f"{name} is not as the model's spec has it: merge or remove wrappers before saving")
    if missing:
        raise ValueError(f"the model lacks {min(missing)}, which its spec has")
    if model.spec.tied and HEAD in state and state[HEAD] is not state[TABLE] and not state[HEAD].equal(state[TABLE]):
        raise ValueError("the spec ties the head to the embedding, but they differ: the head would be lost")


def _computes_alike(module: nn.Module | None, expected: nn.Module) -> bool:
    if type(module) is nn.Linear and type(expected) is Linear:
        return True
    if not isinstance(module, type(expected)) or module.forward != type(expected).forward.__get__(module):
        return False
    # Its part of the spec, and numbers such as a norm's epsilon. The trunk has all of it, from before any resizing.
    settings = {name: value for name, value in vars(expected).items() if is_dataclass(value) or type(value) is float}
    return all(getattr(module, name) == value for name, value in settings.items() if not isinstance(value, Spec))
