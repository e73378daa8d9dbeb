"""What an export is checked by: its logits on a short text, and sampled rows of each merged matrix.

Logits cannot vouch for a gentle adapter, which moves them less than 16-bit rounding does. The weights can: each must be
one of the two numbers of its dtype around the base plus the update, and together they must lean neither towards the
base nor away from it. This shares no code with the merge.
"""

import logging
import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..decoder import Decoder
from ..layers.lora import LoRA
from ..layers.matrices import Matrices, named_matrices
from ..text import Tokenizer
from ..text.gguf_vocabulary import PROBE as AWKWARD_TEXT

log = logging.getLogger("fakmodels")
_PROBE = (
    "The lighthouse keeper counted 37 ships that night. Why did only two of them stop?\n"
    "def area(width, height):\n    return width * height\nHere is a short answer, with three reasons."
)
# Rounding a merged weight moves the logits by less than this share of their size. A fault moves them by most of it.
_TOLERANCE = {torch.bfloat16: 0.2, torch.float16: 0.05}
_EXACT = 1e-3
_ROWS = 32  # sampled from a matrix; each expert of a stack gives at least two
_SWAMPED = 0.5  # the share of the adapter's effect from which quantising's error is reported


class Probe:
    """What the model that is being exported gives on a short text. It keeps no hold on the model."""

    def __init__(self, model: Decoder, tokenizer: Tokenizer | None, most_tokens: int) -> None:
        ids = tokenizer.encode(_PROBE) if tokenizer else list(_PROBE.encode())
        self.ids = torch.tensor([ids[: min(64, most_tokens)]]) % model.spec.vocab_size
        self._expected = self.logits(model)
        self._sums = _sample_sums(model)
        self._dtype = model.dtype
        self.effect = _distance(self._logits_without_adapter(model), self._expected) if self._sums else None

    def logits(self, model: Decoder) -> Tensor:
        """Centred, since a constant changes no probability."""
        with torch.no_grad(), ops.precision("exact"):  # no input is rounded, so that only the weights differ
            logits = model(self.ids.to(model.device))[0].float().cpu()
        return logits.sub_(logits.mean(dim=1, keepdim=True))

    def error(self, model: Decoder) -> float:
        return _distance(self.logits(model), self._expected)

    def check_merged(self, model: Decoder) -> None:
        _check_sums(model, self._sums)
        _check(self.error(model), self._rounding(model))

    def check_reloaded(self, model: Decoder, in_memory: Tensor) -> None:
        """`in_memory` are the logits of the very weights that were written."""
        _check(
            _distance(self.logits(model), in_memory), _EXACT if model.device.type == "cpu" else self._rounding(model)
        )

    def _rounding(self, model: Decoder) -> float:
        return max(_TOLERANCE.get(dtype, _EXACT) for dtype in (self._dtype, model.dtype))

    def _logits_without_adapter(self, model: Decoder) -> Tensor:
        scales = {module: module.scale for module in model.modules() if isinstance(module, LoRA)}
        for lora in scales:
            lora.scale = 0.0
        logits = self.logits(model)
        for lora, scale in scales.items():
            lora.scale = scale
        return logits


def _distance(actual: Tensor, expected: Tensor) -> float:
    """At the median position: at a few, any rounding may change which experts run."""
    relative = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return float(relative.median())


def _check(error: float, tolerance: float) -> None:
    if not error <= tolerance:  # NaN too
        raise ValueError(
            f"nothing was exported: reloaded, the logits are {error:.1%} off, and the limit is {tolerance:.1%}. "
            "If rounding is the cause, --dtype float32 avoids it"
        )


class _Sample(NamedTuple):
    path: str
    name: str
    rows: Tensor
    update: Tensor  # scale * B @ A at those rows, in float64
    exact: Tensor  # the base plus that
    slack: Tensor  # how far float32's arithmetic may be from that


@torch.no_grad()
def _sample_sums(model: Decoder) -> list[_Sample]:
    samples = []
    for path, module, name in named_matrices(model):
        lora = module.adapter(name)
        if lora is None:
            continue
        *experts, outputs, _ = module.matrix(name).shape
        count = max(2, _ROWS // experts[0]) if experts else _ROWS
        rows = torch.linspace(0, outputs - 1, count).long()
        a = lora.a.cpu().double()
        b = lora.b.cpu()[..., rows, :].double() * lora.scale
        update = b @ a
        exact = _read_rows(module, name, rows).double() + update
        rank = a.shape[-2]
        slack = torch.finfo(torch.float32).eps * (exact.abs() + (rank + 2) * (b.abs() @ a.abs()))
        samples.append(_Sample(path, name, rows, update, exact, slack))
    return samples


@torch.no_grad()
def _check_sums(merged: Decoder, samples: list[_Sample]) -> None:
    modules = {path: module for path, module, _ in named_matrices(merged)}
    lean = variance = largest = slack = 0.0  # of the rounding errors, along the update
    for sample in samples:
        written = _read_rows(modules[sample.path], sample.name, sample.rows)
        error = written.double() - sample.exact
        towards_sum = torch.where(error > 0, -math.inf, math.inf).to(written.dtype)
        gap = (written.nextafter(towards_sum).double() - written.double()).abs()
        if not (error.abs() < gap + 2 * sample.slack).all():
            raise ValueError(f"nothing was exported: {sample.path}.{sample.name} is not the base's plus the adapter's")
        lean += float((error * sample.update).sum())
        variance += float((sample.update.square() * error.abs() * (gap - error.abs()).abs()).sum())
        largest = max(largest, float((sample.update.abs() * gap).max()))
        slack += float((sample.update.abs() * sample.slack).sum())
    # Bernstein's bound, which rounding without bias passes less than once in a billion times.
    if abs(lean) > 7 * math.sqrt(variance) + 15 * largest + 2 * slack:
        raise ValueError("nothing was exported: on average, the merged weight is not the base's plus the adapter's")


def _read_rows(module: Matrices, name: str, rows: Tensor) -> Tensor:
    """[..., rows, in], on the CPU."""
    matrix = module.matrix(name)
    if isinstance(matrix, ops.Packed):
        return (matrix[:, rows] if len(matrix.shape) == 3 else matrix[rows]).unpack().cpu()
    return matrix[..., rows, :].cpu()


def check_tokenizer(actual: Tokenizer, expected: Tokenizer) -> None:
    """`actual` is what a GGUF file keeps of `expected`."""
    if any(actual.encode(text) != expected.encode(text) for text in (_PROBE, AWKWARD_TEXT)):
        raise ValueError("nothing was exported: GGUF cannot describe this tokenizer, whose ids would change")


def report(output: Path, error: float, effect: float | None, quantize: str | None) -> None:
    """`error` is how far the export's logits are from the source's, and `effect` how far any adapter moves them."""
    log.info("Wrote %s, and checked it by loading it again", output)
    cause = f"Quantising to {quantize}" if quantize else "Rounding the weights"
    if effect is None:
        if error:
            log.info("%s moves the logits by %.2f%%", cause, 100 * error)
        return
    log.info("%s moves the logits by %.2f%%, and the adapter by %.2f%%", cause, 100 * error, 100 * effect)
    if not effect:
        log.warning("The adapter has no effect on the logits")
    elif quantize and error > _SWAMPED * effect:
        eight_bits = "q8_0" if output.suffix.lower() == ".gguf" else "int8"
        log.warning(
            "%s may drown the adapter's effect: its error is %.1f times as large. "
            "Export %s, or keep the adapter apart and pass --adapter",
            cause,
            error / effect,
            "without --quantize" if quantize == eight_bits else f"with --quantize {eight_bits}",
        )
