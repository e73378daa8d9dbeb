"""A weight that `flatten` (weight.py) has checked and taken apart, as Functions and back ends are given it."""

from typing import NamedTuple

from torch import Tensor

from ..quant.packed import Matrix, matrix_from
from .bank import Bank
from .precision import Rounding


class WeightTensors(NamedTuple):
    """The tensors of a weight in the order in which a Function takes them, or their gradients."""

    base: Tensor | None  # the dense matrix, or the blocks of a packed one
    scales: Tensor | None  # of a packed matrix that keeps them apart
    bias: Tensor | None
    lora_a: Tensor | None
    lora_b: Tensor | None


PER_WEIGHT = len(WeightTensors._fields)


class NeedsGrad(NamedTuple):
    """Which of a weight's tensors get a gradient. None does while autograd is off."""

    base: bool
    scales: bool
    bias: bool
    lora_a: bool
    lora_b: bool


class WeightMeta(NamedTuple):
    """What a Function must know of a weight besides its tensors."""

    shape: tuple[int, ...]  # [out, in] or [experts, out, in]
    lora_scale: float
    rounding: Rounding
    needs_grad: NeedsGrad
    format: str | None  # of a packed base
    bank: Bank | None = None
    slots: Tensor | None = None  # of each token, in the bank


class FlatWeight(NamedTuple):
    meta: WeightMeta
    tensors: WeightTensors

    @property
    def matrix(self) -> Matrix:
        assert self.tensors.base is not None
        return matrix_from(self.tensors.base, self.tensors.scales, self.meta.format)
