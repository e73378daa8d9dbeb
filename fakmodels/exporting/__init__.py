"""Export: merge, quantise, write, and check what was written against the model that it came from."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import tqdm
from torch import Tensor

from .. import calibration, ops
from ..checkpoint import load, own_tokenizer, save
from ..checkpoint.merge_check import check_merged, sample_sums
from ..checkpoint.sources import find_model
from ..decoder import Decoder
from ..layers.matrices import named_matrices
from ..text import Tokenizer
from .checks import EXACT, ROUNDING, check_logits, distance, logits_of, logits_without_adapter, probe, report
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

    # A folder's formats can be made as the weights load, which takes the least memory.
    packs_on_load = isinstance(target, Folder) and not (adapter_source or calibrate or base.is_gguf)
    model = load(source, device, dtype, quantize if packs_on_load else None, adapter, revision=revision)  # type: ignore[arg-type]
    reload: Callable[[], Decoder] = partial(load, source, device, dtype, revision=revision)
    tokenizer = tokenizer or own_tokenizer(model)
    context = target.check_model(model, tokenizer)
    ids = probe(model, tokenizer)[:, :context]
    texts, held_back = None, ids.tolist()
    if calibrate:
        if tokenizer is None:
            raise ValueError("--calibrate needs a tokenizer, and this model has none: give --tokenizer")
        texts, held_back = calibration.split_texts(calibrate, tokenizer, model.spec, **calibration_options or {})
    expected = logits_of(model, ids)
    sums = sample_sums(model)
    effect = distance(logits_without_adapter(model, ids), expected) if sums else None
    rounding = ROUNDING.get(model.dtype, EXACT)
    tolerance = EXACT if model.device.type == "cpu" else rounding

    with target.scratch(inputs) as scratch:
        written = scratch / "merged"
        is_staged = bool(adapter_source or base.is_gguf)  # as a folder of dense weights
        if is_staged:
            save(model, written, tokenizer=tokenizer)
            del model
            reload = partial(load, written, device)
            model = reload()
            check_merged(model, sums)
            check_logits(logits_of(model, ids), expected, rounding)
        packs = bool(quantize) and not packs_on_load
        if packs or not (is_staged and isinstance(target, Folder)):
            if packs:
                _pack(model, target.formats(model), texts)
            in_memory = logits_of(model, ids) if packs or is_staged else expected
            written = target.write(model, tokenizer, scratch)
            stored = model.dtype
            del model
            model = load(written, device, stored)
            check_logits(logits_of(model, ids), in_memory, tolerance)
        error = distance(logits_of(model, ids), expected)
        kl = calibration.divergence(reload(), model, held_back) if packs else None
        del model  # Windows moves no file that is mapped
        target.put_in_place(written)

    report(target.path, error, effect, quantize)
    if kl is not None:
        text = "held back from calibration" if calibrate else "of a built-in text"
        log.info(
            "Its KL from the unquantised model is %.4f, on %s tokens %s", kl, f"{sum(map(len, held_back)):,}", text
        )
    target.say_what_is_next()


@torch.no_grad()
def _pack(model: Decoder, formats: dict[str, str], texts: list[Sequence[int]] | None) -> None:
    places = {f"{path}.{name}": (module, name) for path, module, name in named_matrices(model)}
    calibrated = calibration.calibrate(model, texts, formats) if texts else {}
    for key, format in tqdm(
        formats.items(), desc="Quantising", unit="matrix", leave=False, disable=bool(texts) or None
    ):
        module, name = places[key]
        module.pack(name, calibrated.get(key) or _quantized(key, module.matrix(name), format))
    if model.spec.tied:
        model.tie_weights()


def _quantized(name: str, matrix: Tensor | ops.Packed, format: str) -> ops.Packed:
    assert isinstance(matrix, Tensor)
    try:
        return ops.quantize(matrix, format)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
