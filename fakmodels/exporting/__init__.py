"""Export: merge, quantise, write, and check what was written against the model that it came from."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import tqdm
from torch import Tensor

from .. import calibration, ops
from ..checkpoint import load, own_tokenizer, save
from ..checkpoint.packing import quantization
from ..checkpoint.sources.source import find_model
from ..decoder import Decoder
from ..layers.matrices import Matrices, named_matrices
from ..text import Tokenizer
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

    An adapter goes into the original weights, and only the sum is quantised. `calibrate` is training data, and
    `calibration_options` go with it to `split_texts`.
    """
    if calibrate and not quantize:
        raise ValueError("--calibrate chooses how weights are quantised, so it needs --quantize")
    target = target_for(Path(output).expanduser(), quantize, overwrite)
    base, adapter_source = find_model(source, adapter, revision)
    inputs = (source, adapter, base.location)
    target.check_free(inputs)

    job = _Job(
        partial(load, source, device, dtype, "none", adapter=adapter, revision=revision), device, tokenizer, target
    )
    if calibrate:
        job.choose_texts(calibrate, calibration_options or {})
    with target.scratch(inputs) as scratch:
        if adapter_source or base.is_gguf:
            job.merge_and_unpack(scratch / "merged")
        if quantize:
            job.quantize()
        job.write(scratch)
        job.finish()
    target.say_what_is_next()


class _Job:
    """The steps of one export. Each model is dropped before the next is loaded, and only the KL needs two at once."""

    def __init__(
        self,
        load_source: Callable[[], Decoder],
        device: str | None,
        tokenizer: Tokenizer | None,
        target: FolderTarget | FileTarget,
    ) -> None:
        self.model = load_source()
        self.load_unpacked = load_source  # the model as it is before `quantize`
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

    def merge_and_unpack(self, folder: Path) -> None:
        """Through a folder of dense weights, which then need no memory of their own."""
        save(self.model, folder, tokenizer=self.tokenizer)
        del self.model
        self.load_unpacked = partial(load, folder, self.device)
        self.model = self.load_unpacked()
        self.probe.check_merged(self.model)
        self.written = folder

    def quantize(self) -> None:
        formats = self.target.formats(self.model)
        if formats and self.source_format:
            log.warning("These weights were quantised before, so their errors add up. The original's would be better")
        if formats:
            _pack(self.model, formats, self.texts)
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
