"""What one layer remembers of the tokens before: the protocol, and attention's keys and values."""

import math
import mmap
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .. import ops
from ..spec import AttentionSpec, MixerSpec

_MOST_SPARE_SLOTS = 128
_LAZY_BYTES = 2**20  # from this size on, `lazy_zeros` maps its memory
_FLOAT16_MAX = torch.finfo(torch.float16).max


class LayerState(Protocol):
    """One layer's part of a cache. The cache keeps count, and tells it how far each row was `written`.

    That is the most tokens that the row has reached since it was cleared, drafts and failed passes included.
    """

    @property
    def allocations(self) -> int:
        """Goes up whenever its tensors are replaced, which ends any recording that reads them."""

    @property
    def longest_step(self) -> float:
        """How many tokens of one row a step may carry, and take back afterwards all but the first."""

    def row_bytes(self, capacity: int) -> int: ...

    def resize(self, capacity: int, written: Sequence[int]) -> None:
        """Have one row for each entry of `written`, with room for `capacity` tokens, and keep what was written."""

    def allow_rewinding(self) -> None:
        """Spend some memory on being able to go back. It is called on empty rows, and `resize` follows."""

    def can_resume(self, length: int, written: int) -> bool:
        """Whether a row can go on from its first `length` tokens."""

    def copy_row(self, source: int, target: int, length: int, written: int) -> None: ...

    def clear_row(self, row: int, written: int) -> None: ...


@dataclass
class Snapshot:
    """A copy of each recurrent state of a row, after its first `length` tokens."""

    row: int
    length: int
    tensors: dict[LayerState, list[Tensor]] = field(default_factory=dict)


@dataclass(frozen=True)
class Placement:
    """Where the tokens of one pass go in a cache. A model takes it as `cache=`, and then keeps no count itself."""

    states: Sequence[LayerState]
    positions: Tensor  # [batch, length], with -1 for padding
    rows: Tensor | None = None  # [batch]; by default, entry i is row i
    recorded: bool = False  # the pass is being captured, so Python may not look at its values
    snapshots: Mapping[int, Snapshot] = field(default_factory=dict)  # to fill in, after so many tokens of the pass
    is_long: Tensor | None = None  # [batch], 1.0 or 0.0: whether the text gets LongRoPE's long factors


class Stateless:
    """The state of a layer that remembers nothing of its own."""

    allocations = 0
    longest_step = math.inf

    def row_bytes(self, capacity: int) -> int:
        return 0

    def resize(self, capacity: int, written: Sequence[int]) -> None:
        pass

    def allow_rewinding(self) -> None:
        pass

    def can_resume(self, length: int, written: int) -> bool:
        return True

    def copy_row(self, source: int, target: int, length: int, written: int) -> None:
        pass

    def clear_row(self, row: int, written: int) -> None:
        pass


class HeldKeys(NamedTuple):
    """Rings with every key and value that this pass's queries see, as `ops.cached_attention` takes them."""

    keys: Tensor
    values: Tensor
    rows: Tensor | None


class KVRing:
    """Keys and values, [rows, kv_heads, slots, head_dim]. Position p is in slot p % slots.

    A full layer has a slot for every token. A sliding layer has its window and any spare slots, and then wraps.
    """

    def __init__(self, spec: AttentionSpec, rows: int, device: torch.device, dtype: torch.dtype) -> None:
        self.window = spec.window
        self.spare = 0  # slots beyond the window, so that taking back a draft loses no key that is still needed
        self.allocations = 0
        self.keys = lazy_zeros((rows, spec.kv_heads, 0, spec.head_dim), device, dtype)
        self.values = lazy_zeros(self.keys.shape, device, dtype)

    @property
    def slots(self) -> int:
        return self.keys.shape[2]

    @property
    def longest_step(self) -> float:
        return math.inf if self.window is None else self.spare + 1

    def row_bytes(self, capacity: int) -> int:
        _, heads, _, dim = self.keys.shape
        return 2 * heads * self._slots_for(capacity) * dim * self.keys.element_size()

    def resize(self, capacity: int, written: Sequence[int]) -> None:
        rows, heads, slots, dim = self.keys.shape
        if (rows, slots) == (len(written), self._slots_for(capacity)):
            return

        def resized(ring: Tensor) -> Tensor:
            new = lazy_zeros((len(written), heads, self._slots_for(capacity), dim), ring.device, ring.dtype)
            for row, count in enumerate(written):
                if count:  # a ring whose size changes has not wrapped, so each key keeps its slot
                    new[row, :, :count] = ring[row, :, :count]
            return new

        self.keys, self.values = resized(self.keys), resized(self.values)
        self.allocations += 1

    def allow_rewinding(self) -> None:
        if self.window is not None:
            self.spare = min(self.window // 2, _MOST_SPARE_SLOTS)

    def can_resume(self, length: int, written: int) -> bool:
        if self.window is None or written <= self.slots:
            return True
        oldest_needed = length - self.window + 1
        return oldest_needed >= written - self.slots

    def copy_row(self, source: int, target: int, length: int, written: int) -> None:
        count = length if written <= self.slots else self.slots
        for ring in (self.keys, self.values):
            ring[target, :, :count] = ring[source, :, :count]

    def clear_row(self, row: int, written: int) -> None:
        for ring in (self.keys, self.values):
            ring[row, :, :written] = 0  # a stale NaN would survive a weight of 0

    def attend(self, q: Tensor, k: Tensor, v: Tensor, placement: Placement, **scoring: Any) -> Tensor:
        """Store k and v, and attend to everything held. The shapes are those of `ops.cached_attention`."""
        out, _ = self.attend_and_share(q, k, v, placement, **scoring)
        return out

    def attend_and_share(
        self, q: Tensor, k: Tensor, v: Tensor, placement: Placement, **scoring: Any
    ) -> tuple[Tensor, HeldKeys]:
        """As `attend`, for a layer whose keys and values later layers of this pass read too."""
        if not placement.recorded and self._would_overflow(k, v):
            self._widen()
        may_wrap = self.window is not None and self.slots == self.window + self.spare
        if may_wrap and q.shape[2] > self.longest_step:
            return self._attend_in_longer_ring(q, k, v, placement, scoring)
        held = HeldKeys(self.keys, self.values, placement.rows)
        out = ops.cached_attention(q, k, v, held.keys, held.values, placement.positions, rows=held.rows, **scoring)
        return out, held

    def _slots_for(self, capacity: int) -> int:
        return capacity if self.window is None else min(capacity, self.window + self.spare)

    def _would_overflow(self, k: Tensor, v: Tensor) -> bool:
        narrows = self.keys.dtype == torch.float16 and k.dtype != torch.float16
        if not narrows or not k.is_cpu or torch.compiler.is_compiling():
            return False
        return any(x.amax() > _FLOAT16_MAX or x.amin() < -_FLOAT16_MAX for x in (k, v))

    def _widen(self) -> None:
        with torch.inference_mode(False):
            self.keys, self.values = self.keys.float(), self.values.float()
        self.allocations += 1

    def _attend_in_longer_ring(
        self, q: Tensor, k: Tensor, v: Tensor, placement: Placement, scoring: dict[str, Any]
    ) -> tuple[Tensor, HeldKeys]:
        """In our own ring, the end of a chunk would replace keys that its first queries need."""
        batch, heads, length, dim = k.shape
        positions = placement.positions
        entries = torch.arange(batch, device=k.device)
        rows = entries if placement.rows is None else placement.rows

        # [batch, slots]: the positions that the ring holds before this chunk, and after it
        newest = positions.amax(dim=1, keepdim=True)
        count = (positions >= 0).sum(dim=1, keepdim=True)
        ages = torch.arange(self.slots, device=k.device)
        held_before = (newest - count).clamp(min=0) - ages
        held_after = newest.clamp(min=0) - ages

        longer_keys = self.keys.new_zeros(batch, heads, self.slots + length, dim)
        longer_values = torch.zeros_like(longer_keys)
        _copy_positions(self.keys, rows, longer_keys, entries, held_before)
        _copy_positions(self.values, rows, longer_values, entries, held_before)
        out = ops.cached_attention(q, k, v, longer_keys, longer_values, positions, **scoring)
        _copy_positions(longer_keys, entries, self.keys, rows, held_after)
        _copy_positions(longer_values, entries, self.values, rows, held_after)
        return out, HeldKeys(longer_keys, longer_values, None)


@singledispatch
def new_state(spec: MixerSpec, rows: int, device: torch.device, dtype: torch.dtype) -> LayerState:
    """A kind of mixer says what it remembers with `new_state.register`."""
    raise TypeError(f"no state is registered for {type(spec).__name__}")


new_state.register(AttentionSpec, KVRing)


def _copy_positions(
    source: Tensor, source_rows: Tensor, target: Tensor, target_rows: Tensor, positions: Tensor
) -> None:
    copied = source[source_rows[:, None], :, positions % source.shape[2]]
    target[target_rows[:, None], :, positions % target.shape[2]] = copied


def lazy_zeros(shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> Tensor:
    """On a CPU a large ring is mapped, so that its pages cost neither time nor memory until they are written."""
    if torch.compiler.is_compiling():
        return torch.zeros(tuple(shape), device=device, dtype=dtype)
    size = math.prod(shape) * dtype.itemsize
    with torch.inference_mode(False):  # a tensor made in that mode could not be written outside it
        if device.type == "cpu" and size >= _LAZY_BYTES:
            # A private mapping stays this process's own after a fork. Windows has no fork, and would charge it twice.
            access = mmap.ACCESS_WRITE if os.name == "nt" else mmap.ACCESS_COPY
            return torch.frombuffer(mmap.mmap(-1, size, access=access), dtype=dtype).view(*shape).detach()
        return torch.zeros(tuple(shape), device=device, dtype=dtype)
