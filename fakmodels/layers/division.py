"""How a module says which part of it each process holds, under tensor parallelism.

Attention and a feed-forward block both widen their input, work on each head or channel apart, and project back. So a
process can take some of the heads: their rows of the first matrices, and their columns of the last. It is then a
narrower module of the same kind, and the outputs of all the processes sum to the whole one's.

A module says so in a method `divide`, which counts only if its own class defines it: a subclass may mix the heads.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import ops

_MANY_CHANNELS = 256  # for one process, beside which a block more or less matters little


@dataclass(frozen=True)
class Part:
    """One process's entries of an axis that has `whole` of them."""

    spans: tuple[range, ...]  # ascending
    whole: int

    @property
    def count(self) -> int:
        return sum(map(len, self.spans))

    @property
    def first_slice(self) -> slice:
        return slice(self.spans[0].start, self.spans[0].stop)

    def is_in_runs_of(self, size: int) -> bool:
        return not any(span.start % size or span.stop % size for span in self.spans)

    def __mul__(self, size: int) -> "Part":
        """With `size` entries in place of each, as from heads to channels."""
        return Part(tuple(range(span.start * size, span.stop * size) for span in self.spans), self.whole * size)

    def __floordiv__(self, size: int) -> "Part":
        return Part(tuple(range(span.start // size, span.stop // size) for span in self.spans), self.whole // size)

    def __add__(self, other: "Part") -> "Part":
        """Of the two axes, one after the other."""
        later = (range(span.start + self.whole, span.stop + self.whole) for span in other.spans)
        return Part((*self.spans, *later), self.whole + other.whole)


class Cut(NamedTuple):
    """What a process keeps of one tensor. A matrix counts as [..., out, in], however it is stored."""

    axis: int  # negative
    part: Part

    @property
    def transposed(self) -> "Cut":
        return Cut(-3 - self.axis, self.part)


class Share(NamedTuple):
    """Which process is asking. Where whole heads or blocks do not divide evenly, some processes get one more."""

    rank: int
    size: int
    block: int = 1  # inputs that a packed matrix of the module keeps together
    turn: int = 0  # how many modules of its kind came before

    def part(self, whole: int, what: str) -> Part:
        if whole < self.size:
            raise self._refusal(f"{whole} {what}")
        start, stop = (math.ceil(rank * whole / self.size) for rank in (self.rank, self.rank + 1))
        return Part((range(start, stop),), whole)

    def channels(self, whole: int) -> Part:
        """Of a feed-forward block. The processes take turns at the larger parts."""
        unit = math.gcd(whole, self.block)
        if whole % ops.formats.BLOCK == 0 and whole >= _MANY_CHANNELS * self.size:  # kernels like whole blocks
            unit = max(unit, ops.formats.BLOCK)
        if whole < unit * self.size:
            raise self._refusal(f"{whole} inner channels" + f", in blocks of {unit}," * (unit > 1))
        return self._replace(rank=(self.rank + self.turn) % self.size).part(whole // unit, "blocks") * unit

    def heads(self, heads: int, shared: int, kind: str = "key/value") -> tuple[Part, Part]:
        """Heads, and those that groups of them share. With too few of those, several processes hold each."""
        group = heads // shared
        if shared >= self.size:
            own = self.part(shared, f"{kind} heads")
            return own * group, own
        if self.size % shared:
            raise self._refusal(f"{shared} {kind} heads")
        if heads < self.size:
            raise self._refusal(f"{heads} heads")
        index, place = divmod(self.rank, self.size // shared)
        (span,) = Share(place, self.size // shared).part(group, "heads").spans
        within = range(index * group + span.start, index * group + span.stop)
        return Part((within,), heads), Part((range(index, index + 1),), shared)

    def _refusal(self, what: str) -> ValueError:
        return ValueError(f"its {what} do not divide among {self.size} processes")


@dataclass(frozen=True)
class Division:
    """One process's part of a module, by the names of its members. Those that are not named stay whole."""

    spec: Any  # of the narrower module
    outputs: Mapping[str, Part]  # of a matrix and its bias, or the first axis of any other weight
    inputs: Mapping[str, Part] = field(default_factory=dict)  # of the last matrix, whose bias only one process adds
    across: Mapping[str, Part] = field(default_factory=dict)  # of the channels of a norm that must see them all
