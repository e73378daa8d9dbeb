"""Losses that include the model's head, so that they never hold all the logits.

The logits of a batch, [rows, vocabulary], would be the largest tensor of a training step. So these ops take the head's
input and its weight, and loop over chunks of rows. For each chunk they find the logits, the loss and the logits'
gradient, take that back through the head, and drop the logits. Rows without a label are not computed, except
a few under `at_most_labels`.

A row's logits are compared with a label, or with the logits that a teacher's head gives for the same row. Both kinds
of loss go through the same loop, and the same two Functions: one for their sum, and one for each row's own.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from . import backends
from .backends import Backend
from .core.checks import as_rows, check_devices, check_integer, check_positive, check_shape
from .core.dtypes import wide_dtype
from .core.flat_weight import FlatWeight, NeedsGrad, WeightMeta, WeightTensors
from .core.function import Gradients, Op, apply, autocast_input, manual_backward, needs_grad
from .core.precision import as_rounding
from .core.projection import Projection, restore, save
from .core.weight import Weight, flatten
from .quant.packed import Matrix

IGNORED = -100  # the label of a row that is skipped
# Logits held at once. Each chunk reads the whole head twice, which takes hundreds of rows to repay; more on a GPU.
_CPU_CHUNK = 40 * 2**20
_GPU_CHUNK = 2**27
_SCALED_ROWS = 128  # of a gradient, few enough to stay in the processor's cache
_CPU_COMPARED = 2**18  # logits that are compared with a teacher's at once, which takes several copies of them
_GPU_COMPARED = 2**24
_PER_WEIGHT = len(WeightTensors._fields)
_NO_GRADS = NeedsGrad(base=False, scales=False, bias=False, lora_a=False, lora_b=False)
_most_labels: ContextVar[int | None] = ContextVar("most_labels", default=None)


def linear_cross_entropy(
    x: Tensor,
    weight: Weight | Matrix,
    labels: Tensor,
    *,
    softcap: float | None = None,
    num_items: int | Tensor | None = None,
) -> Tensor:
    """The cross-entropy of softcap(x @ weight.T) against labels [...], where -100 marks a row to skip.

    x is the hidden states [..., width], and the weight [vocabulary, width]. Labels are not shifted here: to predict the
    next token, pass x[:, :-1] and ids[:, 1:].

    The sum is divided by `num_items`, or else by the number of labelled rows. With no labels the loss is 0.
    """
    rows, (meta, tensors) = _checked(x, weight, labels, softcap)
    total = apply(SummedLoss, rows, labels.reshape(-1).long(), _Scoring(softcap), needs_grad(rows), meta, *tensors)
    count = (labels != IGNORED).sum() if num_items is None else num_items
    return total / (count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1))


def token_logprobs(x: Tensor, weight: Weight | Matrix, labels: Tensor, *, softcap: float | None = None) -> Tensor:
    """log softmax(softcap(x @ weight.T))[label] for labels [...], in float32 or wider; 0 for a label of -100."""
    rows, (meta, tensors) = _checked(x, weight, labels, softcap)
    losses = apply(RowLosses, rows, labels.reshape(-1).long(), _Scoring(softcap), meta, *tensors)
    return 0 - losses.view(labels.shape)  # negating would give -0.0 for a row without a label


def linear_kl(
    x: Tensor,
    weight: Weight | Matrix,
    teacher_x: Tensor,
    teacher_weight: Weight | Matrix,
    *,
    mask: Tensor | None = None,
    reverse: bool | Tensor = False,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    reduction: Literal["none", "sum"] = "none",
) -> Tensor:
    """KL(p ‖ q) for each row, where q = softmax(softcap(x @ weight.T) / temperature) and p is the teacher's likewise.

    x is [..., width] and teacher_x [..., teacher's width]. The teacher gets no gradient. If one head has more rows than
    the other, those are padding, and are left out of its softmax.

    `reverse` gives KL(q ‖ p), for all rows or as booleans [...]. A row whose `mask` [...] is false gives 0, and counts
    as having no label. The "sum" finds each chunk of logits once, where a sum of the rows' results would do so twice.
    """
    if reduction not in ("none", "sum"):
        raise ValueError(f"reduction must be 'none' or 'sum', not {reduction!r}")
    check_positive("temperature", temperature)
    check_positive("teacher_softcap", teacher_softcap)
    teacher_rows = autocast_input(as_rows("teacher_x", teacher_x))
    check_shape("teacher_x", teacher_x.shape, *x.shape[:-1], "width")
    check_devices(x, teacher_x)
    labels = _directions(x, mask, reverse)
    rows, (meta, tensors) = _checked(x, weight, labels, softcap)
    teacher = flatten("teacher_weight", teacher_weight, teacher_rows, "vocabulary", teacher_x.shape[-1])

    scoring = _Scoring(softcap, teacher.meta._replace(needs_grad=_NO_GRADS), teacher_softcap, float(temperature))
    constants = [None if tensor is None else tensor.detach() for tensor in (teacher_rows, *teacher.tensors)]
    if reduction == "sum":
        return apply(SummedLoss, rows, labels.reshape(-1), scoring, needs_grad(rows), meta, *tensors, *constants)
    return apply(RowLosses, rows, labels.reshape(-1), scoring, meta, *tensors, *constants).view(labels.shape)


@contextmanager
def at_most_labels(count: int) -> Iterator[None]:
    """A promise that no loss in this block has more labelled rows. Each then computes just so many, and never waits."""
    token = _most_labels.set(count)
    try:
        yield
    finally:
        _most_labels.reset(token)


def _checked(x: Tensor, weight: Weight | Matrix, labels: Tensor, softcap: float | None) -> tuple[Tensor, FlatWeight]:
    rows = autocast_input(as_rows("x", x))
    check_integer("labels", labels)
    check_shape("labels", labels.shape, *x.shape[:-1])
    check_devices(x, labels)
    check_positive("softcap", softcap)
    return rows, flatten("weight", weight, rows, "vocabulary", x.shape[-1])


def _directions(x: Tensor, mask: Tensor | None, reverse: bool | Tensor) -> Tensor:
    """The labels of a divergence: 0 for a row whose KL is forward, 1 for reverse, and -100 for one that is skipped."""
    for name, flags in (("mask", mask), ("reverse", reverse)):
        if isinstance(flags, Tensor):
            check_shape(name, flags.shape, *x.shape[:-1])
            check_devices(x, flags)
    labels = x.new_zeros(x.shape[:-1], dtype=torch.int64) + (reverse != 0)
    return labels if mask is None else labels.masked_fill(mask == 0, IGNORED)


class _Scoring(NamedTuple):
    """How logits become losses. With a teacher, its x and its head's tensors follow the tensors of the head."""

    softcap: float | None
    teacher: WeightMeta | None = None
    teacher_softcap: float | None = None
    temperature: float = 1.0


class SummedLoss(Op):
    """loss = Σ (logsumexp(z) - z[label]) over the labelled rows of the logits z = x Wᵀ [rows, vocabulary].

    dz = softmax(z) - onehot(label), dx = dz W and dW = dzᵀ x. These are found in the forward pass, while each chunk of
    logits is at hand, and the backward pass only scales them.

    With a teacher's probabilities p, and q = softmax(z), a row's loss is Σ p log(p / q) and dz = q - p. In reverse, it
    is Σ q log(q / p) and dz = q (log(q / p) - loss).
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        x: Tensor,
        labels: Tensor,
        scoring: _Scoring,
        needs_dx: bool,
        meta: WeightMeta,
        *tensors: Tensor | None,
    ) -> Tensor:
        weight, teacher = WeightTensors(*tensors[:_PER_WEIGHT]), tensors[_PER_WEIGHT:]
        # For x and each tensor: the dtype of its gradient, or None if it gets none.
        needed = zip((x, *tensors), (needs_dx, *meta.needs_grad, *[False] * len(teacher)), strict=True)
        ctx.grad_dtypes = [tensor.dtype if is_needed and tensor is not None else None for tensor, is_needed in needed]
        losses, *grads = _losses_and_grads(Projection(backend, meta, weight), x, labels, scoring, teacher, needs_dx)
        ctx.backend = backend
        ctx.save_for_backward(*grads)
        return losses.sum()

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        saved = iter(ctx.saved_tensors)
        dx, *weight_grads = [
            None if dtype is None else _scaled(ctx.backend, next(saved), grad, dtype) for dtype in ctx.grad_dtypes
        ]
        return None, dx, None, None, None, None, *weight_grads


def _scaled(backend: Backend, total: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """total * factor in `dtype`. A head's gradient is large, so it is narrowed with no second copy in float32."""
    if total.dtype == dtype or not total.is_cpu or torch.compiler.is_compiling():
        return (total * factor).to(dtype)
    scaled = backend.zeros(total.shape, dtype, total)
    for source, target in zip(total.split(_SCALED_ROWS), scaled.split(_SCALED_ROWS), strict=True):
        target.copy_(source * factor)
    return scaled


class RowLosses(Op):
    """y = the loss of each labelled row, as in `SummedLoss`, whose dz is here multiplied by dy.

    Each row has its own dy, which is not known until the backward pass. So that finds each chunk of logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        x: Tensor,
        labels: Tensor,
        scoring: _Scoring,
        meta: WeightMeta,
        *tensors: Tensor | None,
    ) -> Tensor:
        weight, teacher = WeightTensors(*tensors[:_PER_WEIGHT]), tensors[_PER_WEIGHT:]
        ctx.scoring = scoring
        save(ctx, [Projection(backend, meta, weight)], x, labels, *teacher)
        frozen = Projection(backend, meta._replace(needs_grad=_NO_GRADS), weight)
        (losses,) = _losses_and_grads(frozen, x, labels, scoring, teacher, needs_dx=False)
        return losses

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (head,), (x, labels, *teacher) = restore(ctx)
        needs_dx = ctx.needs_input_grad[1]
        _, *grads = _losses_and_grads(head, x, labels, ctx.scoring, teacher, needs_dx, factors=grad)
        found = iter(grads)
        dx, *weight_grads = [next(found) if is_needed else None for is_needed in (needs_dx, *head.meta.needs_grad)]
        return None, dx, None, None, None, *weight_grads, *[None] * len(teacher)


def _losses_and_grads(
    head: Projection,
    x: Tensor,
    labels: Tensor,
    scoring: _Scoring,
    teacher: Sequence[Tensor | None],
    needs_dx: bool,
    factors: Tensor | None = None,
) -> list[Tensor]:
    """The losses [rows], and then the needed gradients of Σ factors * losses: x's first, then the head's in order."""
    if not torch.compiler.is_compiling():
        return _in_chunks(head, x, labels, scoring, teacher, needs_dx, factors)
    metas = [head.meta] if scoring.teacher is None else [head.meta, scoring.teacher]
    return _opaque(
        x,
        [*head.tensors, *teacher],
        needs_dx,
        list(head.meta.needs_grad),
        labels,
        factors,
        scoring.softcap,
        scoring.teacher_softcap,
        scoring.temperature,
        [size for meta in metas for size in meta.shape],
        [meta.lora_scale for meta in metas],
        " ".join([meta.rounding for meta in metas]),
        " ".join([meta.format or "" for meta in metas]),
    )


class _Teacher(NamedTuple):
    x: Tensor
    head: Projection
    scoring: _Scoring

    @classmethod
    def of(cls, scoring: _Scoring, tensors: Sequence[Tensor | None], unread: Tensor | None) -> "_Teacher":
        x, *weight = tensors
        assert x is not None and scoring.teacher is not None
        head = Projection(backends.running(x.device, x.dtype), scoring.teacher, WeightTensors(*weight))
        return cls(x if unread is None else x.masked_fill(unread[:, None], 0), head, scoring)

    def divergences(self, logits: Tensor, rows: Tensor, is_reverse: Tensor) -> Tensor:
        """Those of a student's logits for these rows, which are overwritten with their gradient."""
        backend, scoring = self.head.backend, self.scoring
        (wanted,) = backend.project([self.head], self.x[rows])
        shared = min(logits.shape[1], wanted.shape[1])
        logits[:, shared:] = 0
        size = max(1, (_CPU_COMPARED if logits.is_cpu else _GPU_COMPARED) // max(shared, 1))
        parts = zip(logits[:, :shared].split(size), wanted[:, :shared].split(size), is_reverse.split(size), strict=True)
        settings = scoring.softcap, scoring.teacher_softcap, scoring.temperature
        return torch.cat([backend.kl_divergence(*part, *settings) for part in parts])


class _Results(NamedTuple):
    """What the chunks fill in. None for a gradient that is not needed."""

    losses: Tensor
    dx: Tensor | None
    weight_grads: WeightTensors

    @classmethod
    def zeroed(
        cls, backend: Backend, x: Tensor, tensors: Sequence[Tensor | None], needs_dx: bool, needs_grad: Sequence[bool]
    ) -> "_Results":
        wide = wide_dtype(x.dtype)
        weight_grads = [
            backend.zeros(tensor.shape, wide, x) if needed and tensor is not None else None
            for tensor, needed in zip(tensors, needs_grad, strict=True)
        ]
        dx = x.new_zeros(x.shape) if needs_dx else None
        return cls(x.new_zeros(x.shape[0], dtype=wide), dx, WeightTensors(*weight_grads))

    def add_gradients(self, head: Projection, dlogits: Tensor, hidden: Tensor, rows: Tensor) -> None:
        """Those of one chunk, where `hidden` is x[rows]."""
        dhidden, parts = head.backend.project_backward([head], [dlogits], hidden, needs_dx=self.dx is not None)
        if self.dx is not None and dhidden is not None:
            self.dx[rows] = dhidden
        for total, part in zip(self.weight_grads, parts, strict=True):
            if total is not None and part is not None and part is not total:  # the base's was added in place
                total += part

    def without_nones(self) -> list[Tensor]:
        return [tensor for tensor in (self.losses, self.dx, *self.weight_grads) if tensor is not None]


def _in_chunks(
    head: Projection,
    x: Tensor,
    labels: Tensor,
    scoring: _Scoring,
    teacher_tensors: Sequence[Tensor | None],
    needs_dx: bool,
    factors: Tensor | None,
) -> list[Tensor]:
    results = _Results.zeroed(head.backend, x, head.tensors, needs_dx, head.meta.needs_grad)
    head.base_total = results.weight_grads.base
    is_ignored = labels == IGNORED
    labels = labels.masked_fill(is_ignored, 0)
    # Unlabelled rows fill a promised count. As zeros they add nothing to the head's gradients, but for a bias's.
    count = None if head.meta.needs_grad.bias else _most_labels.get()
    if count is not None:
        x = x.masked_fill(is_ignored[:, None], 0)
    if scoring.teacher is None:
        teacher = None
        head.backend.checked_indices(labels, head.meta.shape[0], "label")
    else:
        teacher = _Teacher.of(scoring, teacher_tensors, None if count is None else is_ignored)
    for rows in _chunks(head, scoring, _labelled_rows(is_ignored, count)):
        hidden = x[rows]
        (logits,) = head.backend.project([head], hidden)  # they then become their gradient
        if teacher is None:
            results.losses[rows] = head.backend.cross_entropy(logits, labels[rows], scoring.softcap)
        else:
            results.losses[rows] = teacher.divergences(logits, rows, labels[rows] == 1)
        if factors is not None:
            logits.mul_(factors[rows, None])
        results.add_gradients(head, logits, hidden, rows)
        del logits
    if count is not None:
        results.losses.masked_fill_(is_ignored, 0)
        if results.dx is not None:
            results.dx.masked_fill_(is_ignored[:, None], 0)
    return results.without_nones()


@torch.library.custom_op("fakmodels::head_losses", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _opaque(
    x: Tensor,
    tensors: list[Tensor | None],
    needs_dx: bool,
    needs_grad: list[bool],
    labels: Tensor,
    factors: Tensor | None,
    softcap: float | None,
    teacher_softcap: float | None,
    temperature: float,
    shapes: list[int],
    lora_scales: list[float],
    roundings: str,
    formats: str,
) -> list[Tensor]:
    """`_in_chunks` for torch.compile, which cannot trace a loop whose length depends on the labels.

    The last four arguments hold the fields of the head's meta, and then those of any teacher's.
    """
    fields = zip(shapes[::2], shapes[1::2], lora_scales, roundings.split(" "), formats.split(" "), strict=True)
    meta, *teacher = [
        WeightMeta((vocabulary, width), lora_scale, as_rounding(rounding), _NO_GRADS, format or None)
        for vocabulary, width, lora_scale, rounding, format in fields
    ]
    meta = meta._replace(needs_grad=NeedsGrad(*needs_grad))
    head = Projection(backends.running(x.device, x.dtype), meta, WeightTensors(*tensors[:_PER_WEIGHT]))
    scoring = _Scoring(softcap, teacher[0] if teacher else None, teacher_softcap, temperature)
    return _in_chunks(head, x, labels, scoring, tensors[_PER_WEIGHT:], needs_dx, factors)


@_opaque.register_fake
def _(x: Tensor, tensors: list[Tensor | None], needs_dx: bool, needs_grad: list[bool], *others: Any) -> list[Tensor]:
    return _Results.zeroed(backends.PORTABLE, x, tensors[:_PER_WEIGHT], needs_dx, needs_grad).without_nones()


def most_logits(device: torch.device) -> int:
    return _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK


def _labelled_rows(is_ignored: Tensor, count: int | None) -> Tensor:
    """Their indices, and after them those of other rows up to a `count`."""
    if count is not None or is_ignored.is_meta:
        return is_ignored.byte().argsort(stable=True)[:count]
    return (~is_ignored).nonzero().squeeze(1)


def _chunks(head: Projection, scoring: _Scoring, rows: Tensor) -> tuple[Tensor, ...]:
    per_row = sum(meta.shape[0] for meta in (head.meta, scoring.teacher) if meta is not None)
    logits = most_logits(rows.device)
    if rows.is_cpu and head.meta.rounding == "fast":  # a rounded copy of their gradient takes half as much again
        logits = logits * 2 // 3
    size = max(1, logits // max(per_row, 1))
    if rows.device.type == "mps":
        return rows.split(few_sizes(len(rows), size))
    return rows.split(size)


def few_sizes(total: int, largest: int) -> list[int]:
    """Powers of four that add up to `total`. MPS compiles, and keeps, a graph for each shape that it meets."""
    size = 4 ** ((largest.bit_length() - 1) // 2)
    sizes: list[int] = []
    while size:
        count, total = divmod(total, size)
        sizes += [size] * count
        size //= 4
    return sizes or [0]
