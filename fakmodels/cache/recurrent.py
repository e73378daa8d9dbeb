"""The state of a layer that folds all its tokens into tensors of a fixed size, and so cannot drop the last ones.

It goes back in two ways. A ring holds the state after each of the last few tokens, which is enough for drafts.
Snapshots hold it where a later prompt is likely to part from this text, and are found as pages are.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .. import ops
from .batch import Batch
from .keys import lazy_zeros
from .pages import Tokens

Label = tuple[bytes, Tokens]  # the hash of a text's full pages, and the tokens after them


class RecurrentState:
    """A ring [rows, slots, *shape] for each of `shapes`. The state after position p is in slot p % slots.

    The ops start from zeros at position 0, so a row needs no clearing.
    """

    def __init__(self, shapes: Sequence[Sequence[int]], device: torch.device, dtype: torch.dtype) -> None:
        self.rings = [lazy_zeros((0, 0, *shape), device, dtype) for shape in shapes]

    @property
    def state_bytes(self) -> int:
        return sum(math.prod(ring.shape[2:]) * ring.element_size() for ring in self.rings)

    def resize(self, rows: int, slots: int) -> None:
        """All that it held is lost."""
        self.rings = [lazy_zeros((rows, slots, *ring.shape[2:]), ring.device, ring.dtype) for ring in self.rings]

    def after(self, row: int, length: int) -> list[Tensor]:
        return [ring[row, (length - 1) % ring.shape[1]] for ring in self.rings]

    def advance(self, run: Callable[..., Tensor], batch: Batch, *inputs: Tensor) -> Tensor:
        """`run(rings, places, *inputs)` for each block of the pass. Inputs and result are [batch, length, ...]."""
        tokens = (each.flatten(0, 1) for each in inputs)
        return ops.by_block(partial(run, self.rings), batch.places, *tokens).unflatten(0, batch.shape)


class Snapshots:
    """Copies of all the recurrent states of a row. When there are too many, the one least lately used goes."""

    def __init__(self, layers: Sequence[RecurrentState]) -> None:
        self.most = 0
        self._layers = layers
        self._taken: OrderedDict[Label, list[Tensor]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._taken)

    def __contains__(self, label: Label) -> bool:
        return label in self._taken

    @property
    def prefixes(self) -> set[bytes]:
        return {prefix for prefix, _ in self._taken}

    def take(self, label: Label, row: int, length: int) -> None:
        if label in self._taken or not self.most:
            return
        while len(self._taken) >= self.most:
            self._taken.popitem(last=False)
        self._taken[label] = [state.clone() for state in self._states(row, length)]

    def restore(self, label: Label, row: int, length: int) -> None:
        self._taken.move_to_end(label)
        for saved, state in zip(self._taken[label], self._states(row, length), strict=True):
            state.copy_(saved)

    def clear(self) -> None:
        self._taken.clear()

    def _states(self, row: int, length: int) -> list[Tensor]:
        return [state for layer in self._layers for state in layer.after(row, length)]
