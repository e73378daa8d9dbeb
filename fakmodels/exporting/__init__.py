"""Export: merge, quantise, write, and check what was written against the model that it came from."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from huggingface_hub.utils import tqdm
from torch import Tensor

from .. import calibration, ops
from ..checkpoint import load, own_tokenizer, save
from ..checkpoint.sources import find_model
from ..decoder import Decoder
from ..layers.matrices import Matrices, named_matrices
from ..text import Tokenizer
from .checks import Probe, report
from .targets import Folder, target_for

__all__ = ["export"]

log = logging.getLogger("fakmodels")


def export(
    source: str | Path,
    output: str | Path,
    *,
    adapter: str | Path | None = None,
    quantize: str | None = None,
    calibrate: str | Path | None = None,
    calibration_options: Mapping[str, Any] | None = None,
    tokenizer: Tokenizer | None = None,
    dtype: str | None = None,
    device: str | None = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write a folder, or a file if `output` ends in .gguf. Nothing reaches it before it has passed the check.

    An adapter goes into the original weights, and only the sum is quantised. `calibrate` is training data, and
    `calibration_options` go with it to `split_texts`.
    """
    if calibrate and not quantize:
        raise ValueError("--calibrate chooses how weights are quantised, so it needs --quantize")
    target = target_for(Path(output).expanduser(), quantize, overwrite)
    base, adapter_source = find_model(source, adapter, revision)
    inputs = (source, adapter, base.location)
    target.check_free(inputs)

    # Merging and unpacking go through a folder of dense weights. Without them, loading can make a folder's formats.
    is_staged = bool(adapter_source or base.is_gguf)
    packs_on_load = isinstance(target, Folder) and not (is_staged or calibrate)
    packs_later = bool(quantize) and not packs_on_load
    load_dense = partial(load, source, device, dtype, adapter=adapter, revision=revision)
    model = load_dense(quantize=cast(Any, quantize) if packs_on_load else None)
    tokenizer = tokenizer or own_tokenizer(model)
    probe = Probe(model, tokenizer, most_tokens=target.check_model(model, tokenizer))
    texts, held_back = None, probe.ids.tolist()
    if calibrate:
        if tokenizer is None:
            raise ValueError("--calibrate needs a tokenizer, and this model has none: give --tokenizer")
        texts, held_back = calibration.split_texts(calibrate, tokenizer, model.spec, **calibration_options or {})

    # Each model is dropped before the next is loaded. Only the KL needs two at once.
    with target.scratch(inputs) as scratch:
        if is_staged:
            written = scratch / "merged"
            save(model, written, tokenizer=tokenizer)
            del model
            load_dense = partial(load, written, device)
            model = load_dense()
            probe.check_merged(model)
        if packs_later:
            _pack(model, target.formats(model), texts)
        if packs_later or not is_staged or not isinstance(target, Folder):
            in_memory = probe.logits(model)
            written = target.write(model, tokenizer, scratch)
            load_written = partial(load, written, device, model.dtype)
            del model
            model = load_written()
            probe.check_reloaded(model, in_memory)
        error = probe.error(model)
        kl = calibration.divergence(load_dense(), model, held_back) if packs_later else None
        del model  # Windows moves no file that is mapped
        target.put_in_place(written)

    report(target.path, error, probe.effect, quantize)
    if kl is not None:
        tokens = (
            f"{sum(map(len, held_back)):,} tokens {'held back from calibration' if texts else 'of a built-in text'}"
        )
        log.info("Its KL from the unquantised model is %.4f, on %s", kl, tokens)
    target.say_what_is_next()


@torch.no_grad()
def _pack(model: Decoder, formats: dict[str, str], texts: list[list[int]] | None) -> None:
    places = {f"{path}.{name}": (module, name) for path, module, name in named_matrices(model)}
    if texts:
        packed = calibration.calibrate(model, texts, formats)
    else:
        keys = tqdm(formats, desc="Quantising", unit="matrix", leave=False, disable=None)
        packed = {key: _quantized(key, *places[key], formats[key]) for key in keys}
    for key, matrix in packed.items():
        module, name = places[key]
        module.pack(name, matrix)
    if model.spec.tied:
        model.tie_weights()


def _quantized(key: str, module: Matrices, name: str, format: str) -> ops.Packed:
    matrix = module.matrix(name)
    assert isinstance(matrix, Tensor)
    try:
        return ops.quantize(matrix, format)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None
