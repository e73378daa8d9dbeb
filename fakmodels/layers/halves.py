"""A stack of experts' gate and up that lies in two tensors, as a GGUF file has it."""

from functools import cached_property

import torch
from torch import Tensor

from .. import ops


def halves_of(rows: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    """Views of the gate's and the up's part of [experts or tokens, 2 * inner, ...]."""
    return (rows[:, 0::2], rows[:, 1::2]) if interleaved else rows.chunk(2, dim=1)


def joined(gate: Tensor, up: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([gate, up], dim=2 if interleaved else 1).flatten(1, 2)


class Joined(ops.Packed):
    """The two as one packed stack. Its shape and format are free, and only reading its blocks copies them."""

    halves: tuple[ops.Packed, ops.Packed]
    interleaved: bool

    def __init__(self, gate: ops.Packed, up: ops.Packed, interleaved: bool) -> None:
        vars(self).update(halves=(gate, up), interleaved=interleaved, scales=None, format=gate.format)  # it is frozen

    @cached_property
    def blocks(self) -> Tensor:
        gate, up = self.halves
        return joined(gate.blocks, up.blocks, self.interleaved)

    @property
    def shape(self) -> tuple[int, ...]:
        experts, inner, width = self.halves[0].shape
        return experts, 2 * inner, width

    @property
    def nbytes(self) -> int:
        return sum(half.nbytes for half in self.halves)
