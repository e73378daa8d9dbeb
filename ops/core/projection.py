"""The arithmetic of one weight, in both directions.

Every projection and every expert is a `Projection`, so each format and LoRA are written once. Ops hand those that share
an input to the back end's `project` and `project_backward`. By default these call the methods here, one matmul at a
time, and a back end may fuse them instead. The functions at the end carry weights from one pass to the other.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..backends.portable import Backend
from ..quant.packed import matrix_from
from .flat_weight import PER_WEIGHT, WeightMeta, WeightTensors
from .precision import saved_dtype


class Projection:
    """y = x Wᵀ + bias + s (x Aᵀ) Bᵀ, for x [rows, in], W [out, in], A [rank, in] and B [out, rank].

    For the gradient g [rows, out] of y:
        dx = g W + s (g B) A      dW = gᵀ x      dA = s (g B)ᵀ x      dB = s gᵀ (x Aᵀ)      dbias = sum of g's rows

    With `offsets` every tensor is a stack, and rows offsets[e] to offsets[e + 1] belong to expert e.
    """

    def __init__(
        self, backend: Backend, meta: WeightMeta, tensors: WeightTensors, low_rank: Tensor | None = None
    ) -> None:
        assert tensors.base is not None
        self.backend = backend
        self.meta = meta
        self.tensors = tensors
        self.matrix = matrix_from(tensors.base, tensors.scales, meta.format)
        self.low_rank = low_rank  # x Aᵀ [rows, rank], which the forward pass leaves for the backward pass
        self.base_total: Tensor | None = None  # if set, the base's gradient is added to it in place
        self.tokens: Tensor | None = None  # of experts that have a bank: the token of each sorted row

    @property
    def needs_input(self) -> bool:
        """Whether the backward pass reads x."""
        return self.meta.needs_grad.base or self.meta.needs_grad.lora_a

    def find_low_rank(self, x: Any, offsets: Tensor | None = None) -> None:
        """Keep x Aᵀ in `low_rank`, if the weight has a LoRA pair."""
        if self.tensors.lora_a is not None:
            self.low_rank = self.backend.matmul(x, self.tensors.lora_a, offsets, rounding=self.meta.rounding)

    def output(self, x: Any, offsets: Tensor | None = None) -> Tensor:
        """y, after `find_low_rank`. x may be what `Backend.matmul_input` made of it."""
        matmul = self.backend.matmul
        y = matmul(x, self.matrix, offsets, bias=self.tensors.bias, rounding=self.meta.rounding)
        if self.low_rank is None or self.tensors.lora_b is None:
            return y
        scale = self.meta.lora_scale
        return matmul(self.low_rank, self.tensors.lora_b, offsets, scale=scale, into=y, rounding=self.meta.rounding)

    def backward(
        self, grad: Tensor, x: Tensor | None, offsets: Tensor | None, needs_dx: bool, dx: Tensor | None
    ) -> tuple[Tensor | None, WeightTensors]:
        """The gradients of x and of the weight. That of x is added to `dx`, if given."""
        matmul = self.backend.matmul  # matmul(a, M) is a Mᵀ, so g W is matmul(g, W.mT)
        outer = self.backend.outer  # outer(a, b) is aᵀ b. In both, `into` is a tensor to add the result to.
        rounding = self.meta.rounding
        needs = self.meta.needs_grad
        scale = self.meta.lora_scale
        lora_a = self.tensors.lora_a
        lora_b = self.tensors.lora_b
        g = self.backend.matmul_input(grad)  # rounded at most once for all the matmuls below
        dlora_a = dlora_b = None

        if needs_dx:
            dx = matmul(g, self.matrix.mT, offsets, into=dx, rounding=rounding)
        base_grads = self.base_grads(grad, g, x, offsets)

        if lora_a is not None and lora_b is not None and (needs_dx or needs.lora_a):
            low_rank_grad = matmul(g, lora_b.mT, offsets, rounding=rounding)  # g B
            if needs_dx:
                dx = matmul(low_rank_grad, lora_a.mT, offsets, scale=scale, into=dx, rounding=rounding)
            if needs.lora_a:
                assert x is not None
                dlora_a = outer(low_rank_grad * scale, x, offsets, rounding=rounding)
        if needs.lora_b:
            assert self.low_rank is not None
            dlora_b = outer(g, self.low_rank * scale, offsets, rounding=rounding)
        return dx, base_grads._replace(lora_a=dlora_a, lora_b=dlora_b)

    def base_grads(self, grad: Tensor, g: Any, x: Tensor | None, offsets: Tensor | None = None) -> WeightTensors:
        """Those of the base and the bias alone. g is `grad`, or what `Backend.matmul_input` made of it."""
        outer = self.backend.outer
        dbase = dbias = None
        if self.meta.needs_grad.base:
            assert x is not None
            dbase = outer(g, x, offsets, into=self.base_total, rounding=self.meta.rounding)
        if self.meta.needs_grad.bias:
            dbias = outer(grad.new_ones(grad.shape[0], 1), grad, offsets).squeeze(-2)  # a sum in a fixed order
        return WeightTensors(base=dbase, scales=None, bias=dbias, lora_a=None, lora_b=None)


def unflatten(backend: Backend, metas: Sequence[WeightMeta], tensors: Sequence[Tensor | None]) -> list[Projection]:
    """The weights that `as_arguments` laid out."""
    return [
        Projection(backend, meta, WeightTensors(*tensors[index * PER_WEIGHT : (index + 1) * PER_WEIGHT]))
        for index, meta in enumerate(metas)
    ]


def narrowed(projections: Sequence[Projection], activation: Tensor) -> Tensor:
    """An input or an output of these projections, as it is saved for the backward pass."""
    if any(projection.meta.rounding != "fast" for projection in projections):
        return activation
    return projections[0].backend.cast(activation, saved_dtype(activation, "fast"))


def saved_input(projections: Sequence[Projection], x: Tensor) -> Tensor | None:
    """What the backward pass needs of the input of these projections. Frozen ones need nothing."""
    return narrowed(projections, x) if any(projection.needs_input for projection in projections) else None


def save(ctx: Any, projections: Sequence[Projection], *activations: Tensor | None) -> None:
    """`ctx.save_for_backward`, for a Function with weights."""
    ctx.backend = projections[0].backend
    ctx.metas = [projection.meta for projection in projections]
    low_ranks = [projection.low_rank for projection in projections]
    tensors = [tensor for projection in projections for tensor in projection.tensors]
    ctx.save_for_backward(*tensors, *low_ranks, *activations)


def restore(ctx: Any) -> tuple[list[Projection], Sequence[Any]]:
    """The projections and the activations that `save` was given."""
    saved = ctx.saved_tensors
    projections = unflatten(ctx.backend, ctx.metas, saved)
    after_weights = saved[len(projections) * PER_WEIGHT :]
    for index, projection in enumerate(projections):
        projection.low_rank = after_weights[index]
    return projections, after_weights[len(projections) :]
