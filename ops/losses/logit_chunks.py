"""Which rows' logits are found together, by the ops that never hold them all."""

import torch
from torch import Tensor

from ..core.projection import Projection

IGNORED = -100  # the label of a row that is skipped
# Logits held at once. Each chunk reads the whole head twice, which takes hundreds of rows to repay; more on a GPU.
_CPU_CHUNK = 40 * 2**20
_GPU_CHUNK = 2**27


def most_logits(device: torch.device) -> int:
    return _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK


def labelled_chunks(head: Projection, labels: Tensor) -> tuple[Tensor, ...]:
    """The indices of the labelled rows, in chunks. A label that is outside the vocabulary is refused."""
    vocabulary, _ = head.meta.shape
    head.backend.checked_indices(labels.masked_fill(labels == IGNORED, 0), vocabulary, "label")
    rows = torch.empty_like(labels) if labels.is_meta else (labels != IGNORED).nonzero().squeeze(1)
    logits = most_logits(labels.device)
    if labels.is_cpu and head.meta.rounding == "fast":  # a rounded copy of their gradient takes half as much again
        logits = logits * 2 // 3
    size = max(1, logits // max(vocabulary, 1))
    if labels.device.type == "mps":
        return rows.split(few_sizes(len(rows), size))
    return rows.split(size)


def few_sizes(total: int, largest: int) -> list[int]:
    """Powers of four that add up to `total`. MPS compiles, and keeps, a graph for each shape that it meets."""
    size = 4 ** ((largest.bit_length() - 1) // 2)
    sizes: list[int] = []
    while size:
        count, total = divmod(total, size)
        sizes += [size] * count
        size //= 4
    return sizes or [0]
