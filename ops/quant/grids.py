"""The values that a packed format can give a group of weights, and which of them are worth trying.

A group's weights are `scale * code + offset`. In most formats the scale and the offset are float16. In the K formats
they are small multiples of two float16 units, which a block of 256 weights shares.

Tensors hold one group in each column, so that a kernel's lanes work on different groups.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import Backend


class Grid(NamedTuple):
    low: int  # the codes
    high: int
    has_offset: bool = False
    multiples: tuple[int, int] | None = None  # of a unit, the least and the most
    group: int = 32  # weights that share a scale

    @property
    def block(self) -> int:
        return 256 if self.multiples else self.group


GRIDS = {
    "int8": Grid(-127, 127),
    "int4": Grid(-8, 7),
    "q8_0": Grid(-127, 127),
    "q4_0": Grid(-8, 7),
    "q5_0": Grid(-16, 15),
    "q5_1": Grid(0, 31, has_offset=True),
    "q4_k": Grid(0, 15, has_offset=True, multiples=(0, 63)),
    "q5_k": Grid(0, 31, has_offset=True, multiples=(0, 63)),
    "q6_k": Grid(-32, 31, multiples=(-128, 127), group=16),
}

# The tries, as how many steps the weights reach past the grid. Clipping a little makes every other step finer.
_PAST_BOTH_ENDS = torch.linspace(-0.75, 1.35, 8, device="cpu")
_PAST_LOW_END = torch.linspace(-0.45, 0.75, 8, device="cpu")
_PAST_FAR_END = torch.linspace(-2, 1.5, 22, device="cpu")
_SMALLEST_UNIT = 2**-24  # of float16


class Rounded(NamedTuple):
    codes: Tensor  # [group, count], as floats
    scales: Tensor  # [count]
    offsets: Tensor

    @property
    def values(self) -> Tensor:
        return torch.addcmul(self.offsets, self.codes, self.scales)


def units_of(grid: Grid, rows: Tensor) -> Tensor:
    """[2, out, in / group]: the units of each group's scale and offset, set by the widest group in its block."""
    groups = rows.unflatten(1, (-1, grid.block // grid.group, grid.group))
    if not grid.multiples:
        return rows.new_ones(2, *groups.shape[:2])
    lowest, highest = groups.amin(dim=3), groups.amax(dim=3)
    if grid.has_offset:
        lowest = lowest.clamp(max=0)
        largest = torch.stack(((highest - lowest) / grid.high, -lowest)).amax(dim=3)
    else:
        largest = (torch.maximum(highest, -lowest).amax(dim=2) / grid.high).expand(2, -1, -1)
    units = (largest / grid.multiples[1]).clamp(min=_SMALLEST_UNIT).half().float()
    return units.repeat_interleave(groups.shape[2], dim=2)


def round_groups(
    backend: Backend, grid: Grid, values: Tensor, costs: Tensor, units: Tensor, feedback: Tensor | None = None
) -> Rounded:
    """Round values [group, count], with units [2, count]. `Backend.nearest_grid` explains the costs and feedback."""
    lowest, highest = values.amin(dim=0), values.amax(dim=0)
    if grid.has_offset:
        if grid.multiples:  # their offsets are never positive
            lowest = lowest.clamp(max=0)
        spread = highest - lowest
        scales = spread / (grid.high + _PAST_BOTH_ENDS.to(values.device)[:, None])
        offsets = lowest + spread / grid.high * _PAST_LOW_END.to(values.device)[:, None]
    else:  # the scale's sign puts the extreme weight on the side that has one more code
        extreme = torch.where(highest > -lowest, highest, lowest)
        scales = extreme / (grid.low - _PAST_FAR_END.to(values.device)[:, None])
        offsets = torch.zeros_like(extreme)[None]
    scales = _storable(grid, scales, units[0])
    offsets = -_storable(grid, -offsets, units[1])
    return Rounded(*backend.nearest_grid(values, costs, feedback, scales, offsets, grid.low, grid.high))


def _storable(grid: Grid, wanted: Tensor, unit: Tensor) -> Tensor:
    if grid.multiples:
        return (wanted / unit).round_().clamp_(*grid.multiples).mul_(unit)
    return wanted.half().float()
