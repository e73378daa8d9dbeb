"""Models are made on the meta device, which drops whatever values a user's own block computes in its constructor."""

import torch

from ..decoder import Decoder
from .sharding import is_stand_in


def restore_constants(model: Decoder, device: torch.device) -> None:
    """After loading: the tensors that no checkpoint holds, such as buffers that are not persistent."""
    unset = [
        (path, module, name)
        for path, module in users_modules(model).items()
        for name, value in [*module.named_buffers(recurse=False), *vars(module).items()]
        if isinstance(value, torch.Tensor) and value.is_meta and not is_stand_in(value)
    ]
    if unset:
        with torch.random.fork_rng(devices=[]):
            fresh = constructed(model, torch.device("cpu"))
        for path, module, name in unset:
            setattr(module, name, getattr(fresh.get_submodule(path), name).to(device))


def constructed(like: Decoder, device: torch.device) -> Decoder:
    """With the values that its constructors give."""
    with device:
        model = type(like)(like.spec)
    model.origin = like.origin
    return model.to(like.dtype)


def users_modules(model: Decoder) -> dict[str, torch.nn.Module]:
    homes = ("fakmodels.", "torch.")
    return {path: each for path, each in model.named_modules() if path and not type(each).__module__.startswith(homes)}
