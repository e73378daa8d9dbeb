"""The model that a run began from, to compare its result with."""

import logging

from ..checkpoint import load
from ..decoder import Decoder
from ..layers.lora import LoRA
from ..lora import has_adapter
from ..origin import Start
from ..training.fingerprints import start_of

log = logging.getLogger("fakmodels")


def base_of(model: Decoder) -> Decoder:
    """A new adapter's base is in memory already. Any other is loaded."""
    start = model.origin.usage.start
    if has_adapter(model) and not (start and start.adapter):
        return _without_adapter(model)
    if start is None:
        raise ValueError("--base needs an adapter or a record of what training began from, and this model has none")
    name = start.adapter or start.source
    log.info("Loading the base, %s", name)
    base = load(
        start.source, model.device, model.dtype, start.quantize or "none", start.adapter, revision=start.revision
    )
    if _hashes(start_of(base)) != _hashes(start):
        raise ValueError(f"{name} has changed since the run began from it: score the base that you mean by itself")
    return base


def _hashes(start: Start | None) -> tuple[str | None, ...]:
    return (start.fingerprint, start.adapter_fingerprint) if start else ()


def _without_adapter(model: Decoder) -> Decoder:
    if model.origin.adapter_tensors:
        raise ValueError(
            f"this adapter replaces the base's {model.origin.adapter_tensors[0]}: score the base by itself"
        )
    return model.variant(lambda module: None if isinstance(module, LoRA) else module).eval()
