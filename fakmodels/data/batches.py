"""How a batch of examples becomes tensors."""

from collections.abc import Callable, Iterable
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..ops import IGNORED
from .example import Example, token_count

_PLACEHOLDER = Example([0], [IGNORED])  # for a process with no example, which must still take part


class Layout:
    """A row for each example, or with `packing` one for all, in which positions that start again keep them apart.

    Rows are padded on the right, to `padded` of the longest. In a packed row each token of the padding has position 0,
    and so is an example by itself. Such a row has an attention mask only if it `is_masked`.
    """

    def __init__(
        self, examples: list[Example], packing: bool, padded: Callable[[int], int] = int, is_masked: bool = False
    ) -> None:
        self.examples = examples or [_PLACEHOLDER]
        self.packing = packing
        self.is_masked = is_masked or not packing
        lengths = [token_count(self.examples)] if packing else [len(each.ids) for each in self.examples]
        self.is_real = np.arange(padded(max(lengths))) < np.array(lengths)[:, None]  # [rows, length]

    @classmethod
    def for_device(cls, examples: list[Example], packing: bool, device: torch.device) -> "Layout":
        """MPS gets few lengths, since it compiles and keeps a graph for each."""
        return cls(examples, packing, rounded_up, is_masked=True) if device.type == "mps" else cls(examples, packing)

    def spread(self, parts: Iterable[Iterable[float]], filler: float) -> Tensor:
        """[rows, length] on the host, from a value for each token. They take the type of the padding's `filler`."""
        rows = np.full(self.is_real.shape, filler, np.int64 if isinstance(filler, int) else np.float64)
        rows[self.is_real] = list(chain.from_iterable(parts)) or filler
        return torch.from_numpy(rows)

    def arguments(self) -> dict[str, Tensor]:
        """The model's, on the host."""
        arguments = {
            "input_ids": self.spread((each.ids for each in self.examples), 0),
            "labels": self.spread((each.labels for each in self.examples), IGNORED),
        }
        if self.packing:
            arguments["position_ids"] = self.spread((range(len(each.ids)) for each in self.examples), 0)
        if self.is_masked:
            arguments["attention_mask"] = torch.from_numpy(self.is_real)
        return arguments


def collate(examples: list[Example], packing: bool, device: torch.device) -> dict[str, Tensor]:
    """The model's arguments for one batch."""
    arguments = Layout.for_device(examples, packing, device).arguments()
    return {name: tensor.to(device) for name, tensor in arguments.items()}


def rounded_up(length: int, per_octave: int = 4) -> int:
    """To one of a few lengths in each octave, and at least to a multiple of 64."""
    step = max(64, 2 ** (length.bit_length() - 1) // per_octave)
    return length + -length % step
