"""Export: merge, quantise, write, and check what was written against the model that it came from."""

import logging
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from .. import ops
from ..decoder import Decoder
from ..layers.lora import LoRA
from .loading import load
from .merge_check import Sample, check_merged, sample_sums
from .output_dir import check_output, is_half_moved, move_model, scratch_in
from .saving import save
from .sources import find_model
from .tokenizer_choice import own_tokenizer

log = logging.getLogger("fakmodels")
_PROBE = (
    "The lighthouse keeper counted 37 ships that night. Why did only two of them stop?\n"
    "def area(width, height):\n    return width * height\nHere is a short answer, with three reasons."
)
# Rounding a merged weight moves the logits by less than this share of their size. A fault moves them by most of it.
_TOLERANCE = {torch.bfloat16: 0.2, torch.float16: 0.05}
_EXACT = 1e-3
_SWAMPED = 0.5  # the share of the adapter's effect from which an error is reported as erasing it
_OTHER_FORMATS = (".gguf", ".onnx", ".safetensors")


def export(
    source: str | Path,
    output: str | Path,
    *,
    adapter: str | Path | None = None,
    quantize: Literal["int8", "int4"] | None = None,
    dtype: str | None = None,
    device: str | None = None,
    revision: str | None = None,
    overwrite: bool = False,
) -> None:
    """One model is in memory at a time, and nothing reaches `output` before it has passed the check."""
    output = Path(output).expanduser()
    if output.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(
            f"export cannot write a {output.suffix} file: give a folder, for safetensors and their configs"
        )
    base, adapter_source = find_model(source, adapter, revision)
    inputs = (source, adapter, base.location)
    check_output(output, overwrite or is_half_moved(output), inputs)

    merging = adapter_source is not None
    model = load(source, device, dtype, None if merging else quantize, adapter, revision=revision)
    ids = _probe(model)
    expected = _logits(model, ids)
    sums = sample_sums(model)
    effect = _distance(_logits_without_adapter(model, ids), expected) if sums else None
    tolerance = _TOLERANCE.get(model.dtype, _EXACT) if merging or model.device.type != "cpu" else _EXACT

    with scratch_in(output) as scratch:
        check_output(output, overwrite, inputs)  # another process may have written there meanwhile
        written = scratch / "model"
        save(model, written)
        del model
        actual = _reloaded(written, device, ids, expected, tolerance, sums)
        if merging and quantize:  # the adapter goes into the original weights, and only the sum is quantised
            model = load(written, device, quantize=quantize)
            quantised = _logits(model, ids)
            written = scratch / "quantised"
            save(model, written)
            del model
            actual = _reloaded(written, device, ids, quantised, tolerance, [])
        move_model(written, output)
    _report(output, _distance(actual, expected), effect, quantize)


def _report(output: Path, error: float, effect: float | None, quantize: str | None) -> None:
    """`effect` is how far the LoRA pairs move the logits, if there are any."""
    if effect is None:
        log.info("Wrote %s. Reloaded, its logits are %.2f%% from those in memory", output, 100 * error)
        return
    compared = f"the adapted model's, where the adapter moves them by {effect:.2%}"
    log.info("Wrote %s. Reloaded, its logits are %.2f%% from %s", output, 100 * error, compared)
    if not effect:
        log.warning("The adapter's LoRA pairs have no effect on the logits")
    elif error > _SWAMPED * effect:
        cause = f"Quantising to {quantize}" if quantize else "Rounding the merged weights"
        finer = {"int4": "with --quantize int8", "int8": "without --quantize", None: "with --dtype float32"}[quantize]
        log.warning(
            "%s may have erased the adapter's effect: its error is %.1f times as large. "
            "Export %s, or keep the adapter apart and pass --adapter",
            cause,
            error / effect,
            finer,
        )


def _probe(model: Decoder) -> Tensor:
    tokenizer = own_tokenizer(model)
    ids = tokenizer.encode(_PROBE) if tokenizer else list(_PROBE.encode())
    return torch.tensor([ids[:64]]) % model.spec.vocab_size


def _logits(model: Decoder, ids: Tensor) -> Tensor:
    """Centred, since a constant changes no probability."""
    with torch.no_grad(), ops.precision("exact"):  # no input is rounded, so that only the weights differ
        logits = model(ids.to(model.device))[0].float().cpu()
    return logits.sub_(logits.mean(dim=1, keepdim=True))


def _logits_without_adapter(model: Decoder, ids: Tensor) -> Tensor:
    scales = {module: module.scale for module in model.modules() if isinstance(module, LoRA)}
    for lora in scales:
        lora.scale = 0.0
    logits = _logits(model, ids)
    for lora, scale in scales.items():
        lora.scale = scale
    return logits


def _distance(actual: Tensor, expected: Tensor) -> float:
    """At the median position: at a few, any rounding may change which experts run."""
    relative = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return float(relative.median())


def _reloaded(
    folder: Path, device: str | None, ids: Tensor, expected: Tensor, tolerance: float, sums: list[Sample]
) -> Tensor:
    model = load(folder, device)
    check_merged(model, sums)
    actual = _logits(model, ids)
    error = _distance(actual, expected)
    if not error <= tolerance:  # NaN too
        raise ValueError(
            f"nothing was exported: reloaded, the logits are {error:.1%} off, and the limit is {tolerance:.1%}. "
            "If rounding is the cause, --dtype float32 avoids it"
        )
    return actual
