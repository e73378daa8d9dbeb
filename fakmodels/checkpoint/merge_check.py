"""Whether merged weights are the base's plus the adapter's update.

Logits cannot tell that of a gentle adapter, which moves them less than 16-bit rounding does. The weights can: each
must be one of the two numbers of its dtype around the sum, and together they must lean neither towards the base nor
away from it. This shares no code with the merge.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..decoder import Decoder
from ..layers.matrices import Matrices, named_matrices

_ROWS = 32  # sampled from a matrix; each expert of a stack gives at least two


class Sample(NamedTuple):
    path: str
    name: str
    rows: Tensor
    update: Tensor  # scale * B @ A at those rows, in float64
    exact: Tensor  # the base plus that
    slack: Tensor  # how far float32's arithmetic may be from that


@torch.no_grad()
def sample_sums(model: Decoder) -> list[Sample]:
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
        samples.append(Sample(path, name, rows, update, exact, slack))
    return samples


@torch.no_grad()
def check_merged(merged: Decoder, samples: list[Sample]) -> None:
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
