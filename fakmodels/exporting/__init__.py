"""Export: merge, quantise, write, and check what was written against the model that it came from."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from .. import calibration
from ..checkpoint import load, own_tokenizer, save
from ..checkpoint.packing import quantization
from ..checkpoint.sources.source import find_model
from ..decoder import Decoder
from ..layers.matrices import Matrices
from ..text import Tokenizer
from ..utils.devices import DTYPES
from .checks import Probe, report
from .targets import FileTarget, FolderTarget, target_for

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
    target = target_for(Path(output).expanduser(), quantize, overwrite)
    base, adapter_source = find_model(source, adapter, revision)
    inputs = (source, adapter, base.location)
    target.check_free(inputs)

    # Loading would round to the nearest, so the source is narrowed to 16 bits only as it is written.
    narrow = DTYPES[dtype] if dtype in ("bfloat16", "float16") else None
    load_source = partial(
        load, source, dtype=None if narrow else dtype, quantize="none", adapter=adapter, revision=revision
    )
    job = _Job(load_source, device, tokenizer, target)
    if calibrate:
        job.choose_texts(calibrate, calibration_options or {})
    with target.scratch(inputs) as scratch:
        if adapter_source or base.is_gguf or narrow not in (None, job.model.dtype):
            job.merge_and_unpack(scratch / "merged", narrow)
        if quantize:
            job.quantize()
        job.write(scratch)
        job.finish()
    if isinstance(target, FileTarget):
        log.info("%s", target.advice)


class _Job:
    """The steps of one export. Only quantising a merge and measuring the KL need two models at once."""

    def __init__(
        self,
        load_source: Callable[..., Decoder],
        device: str | None,
        tokenizer: Tokenizer | None,
        target: FolderTarget | FileTarget,
    ) -> None:
        self.model = load_source(device=device)
        self.load_source = load_source
        self.load_unpacked = partial(load_source, device=device)  # the model as it is before `quantize`
        self.device = device
        self.tokenizer = tokenizer or own_tokenizer(self.model)
        self.target = target
        self.probe = Probe(self.model, self.tokenizer, most_tokens=target.check_model(self.model, self.tokenizer))
        self.source_format = quantization(self.model)
        self.texts: list[list[int]] | None = None  # to calibrate on
        self.held_back: list[list[int]] = self.probe.ids.tolist()
        self.written: Path | None = None  # where the model is stored, as it is now
        self.has_packed = False

    def choose_texts(self, data: str | Path, options: Mapping[str, Any]) -> None:
        if self.tokenizer is None:
            raise ValueError("--calibrate needs a tokenizer, and this model has none: give --tokenizer")
        if self.source_format in ("int8", "int4"):
            raise ValueError(f"this model is already {self.source_format}: calibrate the original weights")
        self.texts, self.held_back = calibration.split_texts(data, self.tokenizer, self.model.spec, **options)

    def merge_and_unpack(self, folder: Path, dtype: torch.dtype | None) -> None:
        """Through a folder of dense weights, which then need no memory of their own."""
        save(self.model, folder, tokenizer=self.tokenizer, dtype=dtype)
        del self.model
        self.load_unpacked = partial(load, folder, self.device, dtype)
        self.model = self.load_unpacked()
        self.probe.check_merged(self.model)
        self.written = folder

    def quantize(self) -> None:
        formats = self.target.formats(self.model)
        if formats and self.source_format:
            log.warning("These weights were quantised before, so their errors add up. The original's would be better")
        if formats:
            unrounded = self.load_source(device="cpu") if self.written else self.model
            _pack(self.model, unrounded, formats, self.texts)
            self.written = None
            self.has_packed = True

    def write(self, scratch: Path) -> None:
        if self.written and isinstance(self.target, FolderTarget):
            return
        in_memory = self.probe.logits(self.model)
        dtype = self.model.dtype
        self.written = self.target.write(self.model, self.tokenizer, scratch)
        del self.model
        self.model = load(self.written, self.device, dtype)
        self.probe.check_reloaded(self.model, in_memory)

    def finish(self) -> None:
        error = self.probe.error(self.model)
        kl = calibration.divergence(self.load_unpacked(), self.model, self.held_back) if self.has_packed else None
        del self.model  # Windows moves no file that is mapped
        assert self.written is not None
        self.target.put_in_place(self.written)
        report(self.target.path, error, self.probe.effect, self.target.quantize)
        if kl is not None:
            source = "source" if self.source_format else "unquantised"
            count = sum(map(len, self.held_back))
            text = "held back from calibration" if self.texts else "of a built-in text"
            log.info("Its KL from the %s model is %.4f, on %s tokens %s", source, kl, f"{count:,}", text)


def _pack(model: Decoder, unrounded: Decoder, formats: dict[str, str], texts: list[list[int]] | None) -> None:
    packed = calibration.calibrate(model, texts, formats, weights=unrounded)
    for key, matrix in packed.items():
        path, _, name = key.rpartition(".")
        cast(Matrices, model.get_submodule(path)).pack(name, matrix)
    if model.spec.tied:
        model.tie_weights()
