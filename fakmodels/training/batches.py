"""How a step's examples are shared between processes, and how a batch becomes tensors."""

import torch
from torch import Tensor

from ..ops import IGNORED
from .data import Example

_PLACEHOLDER = Example([0], [IGNORED])  # for a process with no example, which must still take part


def shard_batches(examples: list[Example], batch_size: int, process: int, processes: int) -> list[list[Example]]:
    """One process's batches. Every process gets the same number."""
    global_size = batch_size * processes
    global_batches = [examples[start : start + global_size] for start in range(0, len(examples), global_size)]
    return [batch[process::processes] or [_PLACEHOLDER] for batch in global_batches]


def collate(examples: list[Example], packing: bool, device: torch.device) -> dict[str, Tensor]:
    """The model's arguments for one batch."""
    arguments = _packed(examples) if packing else _padded(examples)
    return {name: torch.tensor(rows, device=device) for name, rows in arguments.items()}


def _packed(examples: list[Example]) -> dict[str, list[list[int]]]:
    """[1, total length]. Positions that start again at 0 keep the examples apart."""
    return {
        "input_ids": [[token for example in examples for token in example.ids]],
        "labels": [[label for example in examples for label in example.labels]],
        "position_ids": [[position for example in examples for position in range(len(example.ids))]],
    }


def _padded(examples: list[Example]) -> dict[str, list[list[int]]]:
    """[examples, longest length], padded on the right."""
    longest = max(len(example.ids) for example in examples)

    def pad(values: list[int], filler: int) -> list[int]:
        return [*values, *[filler] * (longest - len(values))]

    return {
        "input_ids": [pad(example.ids, 0) for example in examples],
        "labels": [pad(example.labels, IGNORED) for example in examples],
        "attention_mask": [pad([True] * len(example.ids), False) for example in examples],
    }
