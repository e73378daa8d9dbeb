"""Packed examples that start alike, such as several answers to one prompt, need that start computed only once."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SharedPrefixes:
    """The layers run on the distinct tokens of a packed row. Only attention needs every example laid out whole."""

    distinct: Tensor  # the places in the row of the tokens that repeat no earlier one
    sources: Tensor  # for each place in the row, which of those it is

    @classmethod
    def find(cls, ids: Tensor, positions: Tensor) -> "SharedPrefixes | None":
        """None if no token repeats another."""
        shared = cls.of(ids, positions)
        return shared if len(shared.distinct) < len(shared.sources) else None

    @classmethod
    def of(cls, ids: Tensor, positions: Tensor) -> "SharedPrefixes":
        """For one packed row, [1, length]. A token repeats another if it and all that it sees are the same."""
        tree: dict[tuple[int | None, int, int], int] = {}  # from a parent, an id and a position to a distinct token
        distinct: list[int] = []
        sources: list[int] = []
        for place, (token, position) in enumerate(zip(ids[0].tolist(), positions[0].tolist(), strict=True)):
            parent = sources[-1] if position > 0 and sources else None
            sources.append(tree.setdefault((parent, token, position), len(distinct)))
            if sources[-1] == len(distinct):
                distinct.append(place)
        return cls(torch.tensor(distinct, device=ids.device), torch.tensor(sources, device=ids.device))

    def padded(self, distinct: int, length: int) -> "SharedPrefixes":
        """For a row with padding. Its results are never read, so it may stand for any tokens."""
        return SharedPrefixes(_cycled(self.distinct, distinct), _cycled(self.sources, length))

    def once(self, whole: Tensor) -> Tensor:
        """From [1, length, ...] to [1, distinct tokens, ...]."""
        return whole.index_select(1, self.distinct)

    def whole(self, once: Tensor) -> Tensor:
        """The way back. Its backward pass sums the gradients of a token's repeats."""
        return once.index_select(1, self.sources)


def _cycled(places: Tensor, count: int) -> Tensor:
    return places[torch.arange(count, device=places.device) % len(places)]
