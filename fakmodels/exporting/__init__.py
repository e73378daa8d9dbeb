"""Export: merge, quantise, write, and check what was written against the model that it came from."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

from .. import calibration
from ..checkpoint import load, own_tokenizer, save
from ..checkpoint.packing import is_foreign, quantization
from ..checkpoint.sources.source import find_model
from ..data.recorded import with_recorded_columns
from ..data.shapes import Columns
from ..decoder import Decoder
from ..layers.matrices import Matrices
from ..text import Tokenizer
from ..utils.devices import DTYPES
from .checks import Probe, report
from .targets import FileTarget, target_for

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

    An adapter goes into the original weights, and only the float32 sum is quantised. `calibrate` is training data, and
    `calibration_options` go with it to `split_texts`.
    """
    if calibrate and not quantize:
        raise ValueError("--calibrate chooses how weights are quantised, so it needs --quantize")
    if calibrate and quantize == "fp8":
        raise ValueError("fp8 is not calibrated: choose int8, or leave --calibrate out")
    target = target_for(Path(output).expanduser(), quantize, overwrite)
    base, adapter_source = find_model(source, adapter, revision)
    inputs = (source, adapter, base.location)
    target.check_free(inputs)

    # Loading would round to the nearest, so the source is narrowed to 16 bits only as it is written.
    narrow = DTYPES[dtype] if dtype in ("bfloat16", "float16") else None
    load_source = partial(
        load, source, dtype=None if narrow else dtype, quantize="none", adapter=adapter, revision=revision
    )
    load_unpacked = partial(load_source, device=device)  # the model as it is before quantising
    model = load_unpacked()
    tokenizer = tokenizer or own_tokenizer(model)
    probe = Probe(model, tokenizer, most_tokens=target.check_model(model, tokenizer))
    source_format = quantization(model)
    texts, held_back = None, probe.ids.tolist()
    if calibrate:
        texts, held_back = _calibration_texts(model, tokenizer, calibrate, calibration_options or {})

    # Each model is dropped before the next is loaded. Only quantising a merge and the KL need two at once.
    with target.scratch(inputs) as scratch:
        written = scratch / "merged"  # a folder of dense weights, which then need no memory of their own
        merges = adapter_source or is_foreign(model) or narrow not in (None, model.dtype)
        if merges:
            save(model, written, tokenizer=tokenizer, dtype=narrow, dequantize=is_foreign(model))
            del model
            load_unpacked = partial(load, written, device, narrow)
            model = load_unpacked()
            probe.check_merged(model)

        formats = target.formats(model) if quantize else {}
        if formats and source_format:
            log.warning("These weights were quantised before, so their errors add up. The original's would be better")
        if formats:
            _pack(model, load_source(device="cpu") if merges else model, formats, texts)

        if formats or not merges or isinstance(target, FileTarget):
            in_memory = probe.logits(model)
            reload = partial(load, device=device, dtype=model.dtype)
            written = target.write(model, tokenizer, scratch)
            del model
            model = reload(written)
            probe.check_reloaded(model, in_memory)

        error = probe.error(model)
        kl = calibration.divergence(load_unpacked(), model, held_back) if formats else None
        del model  # Windows moves no file that is mapped
        target.put_in_place(written)

    report(target.path, error, probe.effect, quantize)
    if kl is not None:
        reference = "source" if source_format else "unquantised"
        count = sum(map(len, held_back))
        text = "held back from calibration" if texts else "of a built-in text"
        log.info("Its KL from the %s model is %.4f, on %s tokens %s", reference, kl, f"{count:,}", text)
    if isinstance(target, FileTarget):
        log.info("%s", target.advice)


def _calibration_texts(
    model: Decoder, tokenizer: Tokenizer | None, data: str | Path, options: Mapping[str, Any]
) -> tuple[list[list[int]], list[list[int]]]:
    if tokenizer is None:
        raise ValueError("--calibrate needs a tokenizer, and this model has none: give --tokenizer")
    if quantization(model) and not is_foreign(model):
        raise ValueError(f"this model is already {quantization(model)}: calibrate the original weights")
    given = Columns(options.get("prompt_column"), options.get("completion_column"), needs_answer=False)
    columns = with_recorded_columns(given, model.origin.usage, data, has_reward=False)
    return calibration.split_texts(data, tokenizer, model.spec, **{**options, **columns.as_options()})


def _pack(model: Decoder, unrounded: Decoder, formats: dict[str, str], texts: list[list[int]] | None) -> None:
    packed = calibration.calibrate(model, texts, formats, weights=unrounded)
    for key, matrix in packed.items():
        path, _, name = key.rpartition(".")
        cast(Matrices, model.get_submodule(path)).pack(name, matrix)
    if model.spec.tied:
        model.tie_weights()
