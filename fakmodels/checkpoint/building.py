"""Models that no checkpoint fills: with random weights, or with none."""

from pathlib import Path

import torch

from ..decoder import Decoder
from ..layers.matrices import named_matrices, placement
from ..spec import Spec
from ..utils.devices import DTYPES, check_fits, choose_device, choose_dtype
from .architecture import Architecture
from .loading import find_architecture
from .packing import expected_packing
from .sharding import Sharding
from .users_blocks import constructed, users_modules


def build(
    config: str | Path | Spec, *, device: torch.device | str | None = None, dtype: torch.dtype | str | None = None
) -> Decoder:
    """A model with random weights, from a name, a config file (our TOML, or a config.json) or a spec.

    The device and dtype default to torch's, so `with torch.device("meta")` works.
    """
    return random_model(find_architecture(config), device, dtype)


def random_model(
    architecture: Architecture,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    sharding: Sharding | None = None,
) -> Decoder:
    """A process of a sharded run draws every weight too, a module at a time, and keeps its parts."""
    device = choose_device(device or torch.get_default_device())
    dtype = choose_dtype(dtype or torch.get_default_dtype(), device)
    model = architecture.on_meta().to(dtype)
    if device.type != "meta":
        place = placement(model, device)
        size = sum(parameter.nbytes for name, parameter in model.named_parameters() if place(name) == device)
        check_fits(size, 0, device, fixed=size, shards=sharding.count if sharding else 1)
        is_stock = not users_modules(model)
        # A CPU's pages cost nothing until they are written.
        model = model.to_empty(device=device) if is_stock else constructed(model, device)
        for path, module in model.named_modules():
            if module is model.lm_head and model.spec.tied:
                continue
            if is_stock and hasattr(module, "reset_parameters"):
                module.reset_parameters()
            if sharding:
                sharding.cut(model, path)
            if module is model.model.embed_tokens and model.spec.tied:
                model.tie_weights()
    return model


def meta_model(architecture: Architecture, dtype: str | None, quantize: str | None) -> Decoder:
    """On the meta device, with the dtypes and packing that loading would give."""
    model = architecture.on_meta().to(DTYPES[dtype] if dtype else architecture.published_dtype)
    packed = expected_packing(model, None if quantize == "none" else quantize)
    for path, module, name in named_matrices(model):
        if matrix := packed.get(f"{path}.{name}"):
            module.pack(name, matrix)
    if model.spec.tied:
        model.tie_weights()
    return model
