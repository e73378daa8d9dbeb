"""The state of a layer that folds all its tokens into tensors of a fixed size, and so cannot drop the last ones.

It goes back in two ways. A ring holds the state after each of the last few tokens, which is enough for drafts.
Snapshots, taken while a prompt is read, hold it where a later prompt is likely to part from this one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from .keys import Placement, Snapshot, lazy_zeros

_SLOTS_FOR_DRAFTS = 5
_MOST_SNAPSHOTS = 3  # of one row
_PROMPT_ENDING = 8  # tokens. A chat template rewrites the last few, such as "<think>", once the turn is past.
_WORTH_A_SNAPSHOT = 16  # tokens


class RecurrentState:
    """A ring [rows, slots, *shape] for each of `shapes`. The state after position p is in slot p % slots.

    The ops start from zeros at position 0, so a row needs no clearing.
    """

    def __init__(self, shapes: Sequence[Sequence[int]], rows: int, device: torch.device, dtype: torch.dtype) -> None:
        self.slots = 2  # the state before a step outlives it, so the step may run twice
        self.allocations = 0
        self.rings = [lazy_zeros((rows, self.slots, *shape), device, dtype) for shape in shapes]

    @property
    def longest_step(self) -> float:
        return self.slots - 1

    def row_bytes(self, capacity: int) -> int:
        snapshots = _MOST_SNAPSHOTS if self.slots == _SLOTS_FOR_DRAFTS else 0
        return (self.slots + snapshots) * sum(ring.shape[2:].numel() * ring.element_size() for ring in self.rings)

    def resize(self, capacity: int, written: Sequence[int]) -> None:
        if self.rings[0].shape[:2] == (len(written), self.slots):
            return

        def resized(ring: Tensor) -> Tensor:
            new = lazy_zeros((len(written), self.slots, *ring.shape[2:]), ring.device, ring.dtype)
            for row, count in enumerate(written):
                if count:  # the slots change only while all rows are empty
                    new[row] = ring[row]
            return new

        self.rings = [resized(ring) for ring in self.rings]
        self.allocations += 1

    def allow_rewinding(self) -> None:
        self.slots = _SLOTS_FOR_DRAFTS

    def can_resume(self, length: int, written: int) -> bool:
        return True  # as far as these two tell: the row's `RowHistory` knows more

    def copy_row(self, source: int, target: int, length: int, written: int) -> None:
        for old, new in zip(self._after(source, length), self._after(target, length), strict=True):
            new.copy_(old)

    def clear_row(self, row: int, written: int) -> None:
        pass

    def save(self, snapshot: Snapshot) -> None:
        snapshot.tensors[self] = [tensor.clone() for tensor in self._after(snapshot.row, snapshot.length)]

    def restore(self, row: int, snapshot: Snapshot) -> None:
        for saved, tensor in zip(snapshot.tensors[self], self._after(row, snapshot.length), strict=True):
            tensor.copy_(saved)

    def advance(self, ops: Callable[..., Tensor], placement: Placement, *inputs: Tensor) -> Tensor:
        """`ops(rings, placement, *inputs)` on inputs [batch, length, ...], pausing for each snapshot that is due."""
        if not placement.snapshots:
            return ops(self.rings, placement, *inputs)
        outputs = []
        start = 0
        for stop in sorted({*placement.snapshots, placement.positions.shape[1]}):
            part = replace(placement, positions=placement.positions[:, start:stop])
            outputs.append(ops(self.rings, part, *(each[:, start:stop] for each in inputs)))
            if stop in placement.snapshots:
                self.save(placement.snapshots[stop])
            start = stop
        return torch.cat(outputs, dim=1)

    def _after(self, row: int, length: int) -> list[Tensor]:
        return [ring[row, (length - 1) % self.slots] for ring in self.rings]


@dataclass
class RowHistory:
    """The lengths that the recurrent states of one row can go back to. With no such states, that is all of them."""

    floor: int = 0  # the rings hold every length from this one to the row's own
    snapshots: list[Snapshot] = field(default_factory=list)  # shortest first. Rows may share one.
    wanted: set[int] = field(default_factory=set)  # lengths at which to take more

    def longest_within(self, length: int) -> int:
        if length >= self.floor:
            return length
        return max((snapshot.length for snapshot in self.snapshots if snapshot.length <= length), default=0)

    def cut(self, length: int) -> "RowHistory":
        """What is left of it for the first `length` tokens."""
        kept = [snapshot for snapshot in self.snapshots if snapshot.length <= length]
        return RowHistory(min(self.floor, length), kept, self.wanted)

    def plan(self, held: int, shared: int, prompt: int) -> None:
        """For a prompt of which the row holds a start, and of which `shared` tokens were in an earlier text."""
        ending = prompt - _PROMPT_ENDING
        self.wanted = {ending} if ending >= max(held + 1, _WORTH_A_SNAPSHOT) else set()
        if held + _WORTH_A_SNAPSHOT <= shared < ending:  # such as a system prompt, which will come a third time
            self.wanted.add(shared)

    def keep(self, snapshot: Snapshot) -> None:
        self.wanted.discard(snapshot.length)
        self.snapshots.append(snapshot)
        if len(self.snapshots) > _MOST_SNAPSHOTS:
            del self.snapshots[1]  # the first is the likeliest to serve other chats, and the last ones this chat
