"""A matrix as ops see it: a dense or packed base, a bias and a LoRA pair.

Every projection and every expert goes through here, so each format and LoRA are written once.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .backends import Backend
from .checks import check_devices, check_float, check_shape, check_size
from .function import is_autocast
from .packed import Matrix, Packed, matrix_from, storage_of
from .precision import current_precision


@dataclass(frozen=True, eq=False)
class Weight:
    """x @ (base + scale * B @ A).T + bias.

    base is [out, in], bias [out], and lora is (A [rank, in], B [out, rank]) or (A, B, scale). For experts, each has
    one more axis in front, and base may be a list of matrices instead.
    """

    base: Matrix | Sequence[Matrix]
    _: KW_ONLY
    bias: Tensor | None = None
    lora: tuple[Tensor, Tensor] | tuple[Tensor, Tensor, float] | None = None


class Form(NamedTuple):
    """What a Function must know of a weight besides its tensors, which go to `apply` one by one."""

    shape: tuple[int, ...]  # [out, in] or [experts, out, in]
    listed: bool  # one matrix per expert, not a stack
    lora_scale: float
    exact: bool  # False outside autograd, where int8 and int4 may be multiplied in integers

    @property
    def tensor_count(self) -> int:
        return 3 + 2 * (self.shape[0] if self.listed else 1)


def flatten(name: str, weight: Weight | Matrix, x: Tensor, *sizes: int | str) -> tuple[Form, list[Tensor | None]]:
    """Check a weight against the shape it must have, and lay it out as (bias, A, B, data, scales, data, scales...)."""
    if not isinstance(weight, Weight):
        weight = Weight(weight)
    listed = isinstance(weight.base, (list, tuple))
    matrices: Any = weight.base if listed else [weight.base]
    for matrix in matrices:
        _check_base(name, matrix, x)
    if not matrices or any(matrix.shape != matrices[0].shape for matrix in matrices):
        raise ValueError(f"the experts of {name} must be at least one, all of one shape")
    shape = (len(matrices), *matrices[0].shape) if listed else tuple(matrices[0].shape)
    check_shape(name, shape, *sizes)
    *stack, outputs, inputs = shape
    check_size(f"the output of {name}", x.shape[0], outputs)

    a, b, *scale = weight.lora or (None, None)
    if weight.bias is not None:
        check_float(f"the bias of {name}", weight.bias)
        check_shape(f"the bias of {name}", weight.bias.shape, *stack, outputs)
    if weight.lora:
        check_float(f"LoRA A of {name}", weight.lora[0])
        check_float(f"LoRA B of {name}", weight.lora[1])
        check_shape(f"LoRA A of {name}", weight.lora[0].shape, *stack, "rank", inputs)
        check_shape(f"LoRA B of {name}", weight.lora[1].shape, *stack, outputs, weight.lora[0].shape[-2])
    tensors = [weight.bias, a, b, *(tensor for matrix in matrices for tensor in storage_of(matrix))]
    check_devices(x, *tensors)
    return Form(shape, listed, float(scale[0]) if scale else 1.0, _is_exact()), tensors


def _is_exact() -> bool:
    chosen = "auto" if torch.compiler.is_compiling() else current_precision()
    return torch.is_grad_enabled() if chosen == "auto" else chosen == "exact"


def _check_base(name: str, matrix: Matrix, x: Tensor) -> None:
    if isinstance(matrix, Packed):
        if matrix.transposed:
            raise ValueError(f"{name} must be packed along its inputs")
        return
    check_float(name, matrix)
    if matrix.dtype != x.dtype and matrix.element_size() >= x.element_size() and not is_autocast(x):
        raise TypeError(f"{name} is {matrix.dtype}: it must be the input's {x.dtype}, or narrower")


class Projection:
    """A weight inside a Function. It answers x·Wᵀ, g·W and the gradients of its trainable parts.

    With `offsets`, rows offsets[e] to offsets[e + 1] belong to expert e.
    """

    def __init__(self, backend: Backend, form: Form, tensors: Sequence[Any], trainable: Sequence[bool]) -> None:
        self.backend, self.form, self.trainable = backend, form, trainable
        self.bias, self.a, self.b, *base = tensors
        self.matrices = [matrix_from(data, scales) for data, scales in zip(base[::2], base[1::2], strict=True)]

    def forward(self, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        matmul, exact = self.backend.matmul, self.form.exact
        if self.form.listed:
            biases = [None] * len(self.matrices) if self.bias is None else self.bias
            groups = zip(_split(x, offsets), self.matrices, biases, strict=True)
            y = torch.cat([matmul(rows, matrix, bias=bias, exact=exact) for rows, matrix, bias in groups])
        else:
            y = matmul(x, self.matrices[0], offsets, bias=self.bias, exact=exact)
        if self.a is not None:
            y = matmul(matmul(x, self.a, offsets), self.b, offsets, scale=self.form.lora_scale, into=y)
        return y

    def input_grad(self, grad: Tensor, offsets: Tensor | None = None, into: Tensor | None = None) -> Tensor:
        matmul = self.backend.matmul
        if self.form.listed:
            groups = zip(_split(grad, offsets), self.matrices, strict=True)
            dx = torch.cat([matmul(rows, matrix.mT) for rows, matrix in groups])
            dx = dx if into is None else into.add_(dx)
        else:
            dx = matmul(grad, self.matrices[0].mT, offsets, into=into)
        if self.a is not None:
            dx = matmul(matmul(grad, self.b.mT, offsets), self.a.mT, offsets, scale=self.form.lora_scale, into=dx)
        return dx

    def parameter_grads(
        self, grad: Tensor, x: Tensor, offsets: Tensor | None = None, base_total: Tensor | None = None
    ) -> list[Tensor | None]:
        """One entry per tensor, None for the frozen. The base's is added to `base_total`, if given."""
        matmul, outer, scale = self.backend.matmul, self.backend.outer, self.form.lora_scale
        grads: list[Tensor | None] = [None] * self.form.tensor_count
        if self.trainable[0]:
            grads[0] = outer(grad.new_ones(grad.shape[0], 1), grad, offsets).squeeze(-2)
        if self.trainable[1]:
            grads[1] = outer(matmul(grad, self.b.mT, offsets, scale=scale), x, offsets)
        if self.trainable[2]:
            grads[2] = outer(grad, matmul(x, self.a, offsets, scale=scale), offsets)
        if self.form.listed:
            for expert, (rows_grad, rows) in enumerate(zip(_split(grad, offsets), _split(x, offsets), strict=True)):
                if self.trainable[3 + 2 * expert]:
                    grads[3 + 2 * expert] = outer(rows_grad, rows)
        elif self.trainable[3]:
            grads[3] = outer(grad, x, offsets, into=base_total)
        return grads


def projections(ctx: Any, tensors: Sequence[Tensor | None]) -> list[Projection]:
    """The weights described by `ctx.forms`, whose tensors were the last arguments of `apply`."""
    trainable = ctx.needs_input_grad[-len(tensors) :]
    result, start = [], 0
    for form in ctx.forms:
        stop = start + form.tensor_count
        result.append(Projection(ctx.backend, form, tensors[start:stop], trainable[start:stop]))
        start = stop
    return result


def _split(rows: Tensor, offsets: Tensor | None) -> list[Tensor]:
    assert offsets is not None
    return [rows[start:stop] for start, stop in pairwise(offsets.tolist())]
