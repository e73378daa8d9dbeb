"""Decoding in the formats that other tools' quantised folders load into, against our own of the same width."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

import fakmodels
from fakmodels import ops
from fakmodels.checkpoint.packing import to_quantize
from fakmodels.layers.matrices import named_matrices

from .harness import Figures, Row, by_turns, seconds

# A checkpoint's kind: the format that it loads into, with groups of 128 where it has a choice, and our own.
PAIRS = {"AWQ": ("affine4", "int4"), "FP8": ("fp8", "int8"), "NVFP4": ("nvfp4", "int4")}
_NEW_TOKENS = 16


def decode(rounds: int, models: Sequence[str] = ("qwen3-1.7b",)) -> Iterator[Row]:
    """Both sides pack the same matrices. A published folder leaves its head in bfloat16, which costs more."""
    for name in models:
        for kind, formats in PAIRS.items():
            sides = {format: partial(_speed, _with_random_codes(name, format)) for format in formats}
            by_turns(1, sides)  # to warm up
            imported, own = by_turns(2 * rounds, sides).values()
            yield Row(f"{name}, {kind}: decode", "tokens/s", imported["speed"], formats[1], own["speed"])


def _speed(model: Any) -> Figures:
    """From the extra time for more tokens, so that recording the step does not count."""
    short, long = (
        seconds(fakmodels.generate, model, [[1]], 2 + new, stop_ids=(), draft="off") for new in (0, _NEW_TOKENS)
    )
    return {"speed": _NEW_TOKENS / (long - short)}


def _with_random_codes(name: str, format: str) -> Any:
    model = fakmodels.build(name, device="meta", dtype="bfloat16")
    chosen, _ = to_quantize(model)
    matrices = [(module, leaf) for path, module, leaf in named_matrices(model) if f"{path}.{leaf}" in chosen]
    for module, leaf in matrices:
        module.pack(leaf, ops.Packed.empty(module.matrix(leaf).shape, format, torch.device("meta")))
    if model.spec.tied:
        model.tie_weights()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(1)
    for module, leaf in matrices:
        _fill(module.matrix(leaf))
    return model.eval()


def _fill(packed: Any) -> None:
    """Speed does not depend on the values, so a few rows are repeated. No code is NaN, and no scale subnormal."""
    rows = packed.blocks.view(torch.uint8).flatten(-2).flatten(0, -2)
    pattern = torch.randint(256, (16, rows.shape[1]), dtype=torch.uint8) & 0xBF
    rows.view(-1, *pattern.shape).copy_(pattern)
    if packed.format == "nvfp4":
        packed.scales.fill_(0x3838)  # each small scale is 1, and the factor 4e-5
    else:
        packed.scales.view(torch.float16 if packed.scales.element_size() == 2 else torch.float32).fill_(1e-3)
