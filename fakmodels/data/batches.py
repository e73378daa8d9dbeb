"""How a batch of examples becomes tensors."""

import torch
from torch import Tensor

from ..ops import IGNORED
from . import Example, token_count

_PLACEHOLDER = Example([0], [IGNORED])  # for a process with no example, which must still take part


def collate(examples: list[Example], packing: bool, device: torch.device) -> dict[str, Tensor]:
    """The model's arguments for one batch."""
    arguments = rows_of(examples or [_PLACEHOLDER], packing, few_lengths=device.type == "mps")
    return {name: torch.tensor(rows, device=device) for name, rows in arguments.items()}


def rows_of(examples: list[Example], packing: bool, few_lengths: bool) -> dict[str, list[list[int]]]:
    """A row for each example, or with `packing` one for all, in which positions that start again keep them apart.

    Rows are padded on the right. MPS wants `few_lengths`, since it compiles and keeps a graph for each.
    """
    rows = [examples] if packing else [[example] for example in examples]
    longest = max(map(token_count, rows))
    length = _rounded_up(longest) if few_lengths else longest

    def padded(parts: list[list[int]], filler: int) -> list[int]:
        values = [value for part in parts for value in part]
        return values + [filler] * (length - len(values))

    arguments = {
        "input_ids": [padded([example.ids for example in row], 0) for row in rows],
        "labels": [padded([example.labels for example in row], IGNORED) for row in rows],
    }
    if packing:
        arguments["position_ids"] = [padded([list(range(len(example.ids))) for example in examples], 0)]
    if few_lengths or not packing:
        arguments["attention_mask"] = [padded([[True] * token_count(row)], False) for row in rows]
    return arguments


def _rounded_up(length: int) -> int:
    """To one of four lengths in each octave, and at least to a multiple of 64."""
    step = max(64, 2 ** (length.bit_length() - 3))
    return length + -length % step
