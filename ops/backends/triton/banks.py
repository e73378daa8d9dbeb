"""Each token's own LoRA pair, out of a bank, in two launches for all the projections of one input.

The first finds x Aᵀ, and the second adds its product with B to the outputs. A program serves one row and reads only
that row's pair, so the cost does not grow with the bank. A long prompt would read its pair again for each token, so it
takes the portable form, whose matmuls run over all the pairs.

`Banks` comes first among the back end's classes, and the fused kernels after it are never given a weight with a bank.
"""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ...core.activation import Gating
from ...core.bank import Bank, Takers
from ...core.flat_weight import FlatWeight
from ...core.fusion import Fusion, Norm, Residual
from ..guard import Draw
from ..portable import Backend
from .common import block, get, launch_dependent, program, put, span, wait_for_inputs
from .guarded import PORTABLE, Guarded
from .one_token import norm_argument
from .scratch import Arguments, drawn_norm, drawn_offsets

_MOST_TOKENS = 512
_SHRINK_TILE = 4, 1024  # ranks and inputs
_EXPAND_TILE = 16, 256  # ranks and outputs


class Part(NamedTuple):
    """One bank in a launch."""

    a: Tensor
    b: Tensor
    scales: Tensor
    starts: Tensor
    y: Tensor
    ranks: int
    outputs: int


# The kernels


@triton.jit
def _own_ranks(part, takers, row, slot_count, experts, EXPERTS: tl.constexpr):
    """Where the row's pair starts, among the scales and among the stacked rows of A or B, and its rank."""
    slot = tl.load(takers.slots + (row if takers.tokens is None else tl.load(takers.tokens + row)))
    is_known = (slot >= 0) & (slot < slot_count)
    first = tl.load(part.starts + slot, is_known, 0)
    rank = tl.load(part.starts + slot + 1, is_known, 0) - first
    stacked = first
    if takers.offsets is not None:
        later = span(1, EXPERTS)
        has_begun = tl.load(takers.offsets + later, later < experts, row + 1) <= row
        stacked += tl.sum(has_begun.to(tl.int64)) * part.ranks
    return first, stacked, rank


@triton.jit
def shrink(
    x, norm, parts, takers, low_rank, widest, slot_count, experts,
    INPUTS: tl.constexpr, EXPERTS: tl.constexpr, R: tl.constexpr, K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """low_rank [parts, rows, widest] = scale * norm(x) Aᵀ, as far as each row's rank goes."""
    wait_for_inputs(PDL)
    row = program(0)
    r = span(program(1) * R, R)
    for i in tl.static_range(len(parts)):
        if tl.program_id(2) == i:
            first, stacked, rank = _own_ranks(parts[i], takers, row, slot_count, experts, EXPERTS)
            if program(1) * R < rank:
                total = tl.zeros((R, K), tl.float32)
                squares = tl.zeros((K,), tl.float32)
                for start in range(0, INPUTS, K):
                    k = start + tl.arange(0, K)
                    values = get(x + row * INPUTS + k, k < INPUTS)
                    if norm is not None:
                        squares += values * values
                        values *= get(norm.weight + k, k < INPUTS) + norm.offset
                    a = get(parts[i].a + (stacked + r[:, None]) * INPUTS + k, (r[:, None] < rank) & (k < INPUTS))
                    total += a * values
                sums = tl.sum(total, 1) * get(parts[i].scales + first + r, r < rank)
                if norm is not None:
                    sums *= tl.rsqrt(tl.sum(squares) / INPUTS + norm.eps)
                tl.store(low_rank + (i * tl.num_programs(0) + row) * widest + r, sums, r < rank)


@triton.jit
def expand(
    low_rank, parts, biases, takers, widest, slot_count, experts,
    IN_PLACE: tl.constexpr, EXPERTS: tl.constexpr, R: tl.constexpr, N: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """y = low_rank Bᵀ, plus what y held if `IN_PLACE`, or else plus any bias."""
    wait_for_inputs(PDL)
    row = program(0)
    n = span(program(1) * N, N)
    for i in tl.static_range(len(parts)):
        if (tl.program_id(2) == i) & (program(1) * N < parts[i].outputs):
            _, stacked, rank = _own_ranks(parts[i], takers, row, slot_count, experts, EXPERTS)
            real = n < parts[i].outputs
            total = tl.zeros((R, N), tl.float32)
            for start in range(0, rank, R):
                r = span(start, R)[:, None]
                b = get(parts[i].b + (stacked + r) * parts[i].outputs + n, (r < rank) & real)
                total += b * get(low_rank + (i * tl.num_programs(0) + row) * widest + r, r < rank)
            sums = tl.sum(total, 0)
            y = parts[i].y + row * parts[i].outputs + n
            if IN_PLACE:
                sums += get(y, real)
            elif biases[i] is not None:
                sums += get(biases[i] + n, real)
            put(y, sums, real)


# Their launches


def add_updates(x: Tensor, banks: Sequence[Bank], takers: Takers, *outputs: Tensor) -> None:
    _launch(x, None, banks, takers, outputs, None)


def updated_biases(
    x: Tensor, norm: Norm | None, banks: Sequence[Bank], takers: Takers, biases: Sequence[Tensor | None]
) -> list[Tensor]:
    """To one token, its pair's update is just another bias."""
    outputs = [x.new_empty(bank.b.shape[-1]) for bank in banks]
    _launch(x, norm, banks, takers, outputs, tuple(None if bias is None else bias.contiguous() for bias in biases))
    return outputs


def _plain_updated_biases(
    x: Tensor, norm: Norm | None, banks: Sequence[Bank], takers: Takers, biases: Sequence[Tensor | None]
) -> list[Tensor]:
    updates = [x.new_zeros(1, bank.b.shape[-1]) for bank in banks]
    PORTABLE.add_updates(x if norm is None else PORTABLE.rms_norm(x, *norm), banks, takers, *updates)
    return [y[0] if bias is None else y[0].add_(bias) for y, bias in zip(updates, biases, strict=True)]


def _launch(
    x: Tensor,
    norm: Norm | None,
    banks: Sequence[Bank],
    takers: Takers,
    outputs: Sequence[Tensor],
    biases: tuple[Tensor | None, ...] | None,
) -> None:
    rows, inputs = x.shape
    parts = tuple(Part(*bank[:4], y, *bank.b.shape[-2:]) for bank, y in zip(banks, outputs, strict=True))
    widest = max(bank.widest for bank in banks)
    experts = 1 if takers.offsets is None else len(takers.offsets) - 1
    sizes = widest, len(banks[0].starts) - 1, experts
    takers = takers._replace(slots=takers.slots.contiguous())
    norm = norm_argument(norm)
    low_rank = x.new_empty(len(parts), rows, widest, dtype=torch.float32)

    ranks, columns = _SHRINK_TILE
    launch_dependent(
        shrink, (rows, cdiv(widest, ranks), len(parts)), x.contiguous(), norm, parts, takers, low_rank, *sizes,
        inputs, block(experts), ranks, block(inputs, most=columns),
    )  # fmt: skip
    ranks, columns = _EXPAND_TILE
    launch_dependent(
        expand, (rows, cdiv(max(part.outputs for part in parts), columns), len(parts)), low_rank, parts, biases, takers,
        *sizes, biases is None, block(experts), ranks, columns,
    )  # fmt: skip


# Which calls they serve


class Banks(Guarded):
    def add_updates(self, x: Tensor, banks: Sequence[Bank], takers: Takers, *outputs: Tensor) -> None:
        if len(takers.slots) > _MOST_TOKENS or not all(y.is_contiguous() for y in outputs):
            return super().add_updates(x, banks, takers, *outputs)
        variant = _variant(x, banks), takers.offsets is None
        self.run(add_updates, PORTABLE.add_updates, _updates_scratch, variant, x, banks, takers, *outputs)

    def fused_project(self, x: Tensor, weights: Sequence[FlatWeight], fusion: Fusion) -> list[Tensor]:
        banked = {index: weight for index, weight in enumerate(weights) if weight.meta.bank is not None}
        if not banked:
            return super().fused_project(x, weights, fusion)
        banks: list[Any] = [weight.meta.bank for weight in banked.values()]
        slots: Any = weights[min(banked)].meta.slots
        bare = [FlatWeight(meta._replace(bank=None, slots=None), tensors) for meta, tensors in weights]
        norm, _, residual = fusion
        if len(x) == 1:
            biases = [weight.tensors.bias for weight in banked.values()]
            variant = _variant(x, banks), norm is None, *[bias is None for bias in biases]
            arguments = x, norm, banks, Takers(slots), biases
            biases = self.run(updated_biases, _plain_updated_biases, _biases_scratch, variant, *arguments)
            for index, bias in zip(banked, biases, strict=True):
                bare[index] = bare[index]._replace(tensors=bare[index].tensors._replace(bias=bias))
            return super().fused_project(x, bare, fusion)
        is_plain_sum = residual is not None and residual.norm is None and residual.scale == 1
        if norm is None and residual and residual.is_spare and is_plain_sum:  # the updates go straight into the stream
            self.add_updates(x, banks, Takers(slots), residual.stream)
            return super().fused_project(x, bare, fusion)
        return Backend.fused_project(self, x, weights, fusion)

    def mix(
        self,
        x: Tensor,
        shares: Tensor,
        experts: Tensor,
        weights: Sequence[FlatWeight],
        gating: Gating,
        interleaved: bool,
        residual: Residual | None,
    ) -> Tensor:
        if any(weight.meta.bank is not None for weight in weights):
            return Backend.mix(self, x, shares, experts, weights, gating, interleaved, residual)
        return super().mix(x, shares, experts, weights, gating, interleaved, residual)


def _variant(x: Tensor, banks: Sequence[Bank]) -> Hashable:
    return x.shape[1], x.dtype, *[(bank.b.shape, bank.b.dtype, bank.widest, len(bank.starts)) for bank in banks]


def _updates_scratch(draw: Draw, x: Tensor, banks: Sequence[Bank], takers: Takers, *outputs: Tensor) -> Arguments:
    rows = 16
    drawn = Takers(draw.arange(0, rows) % (len(banks[0].starts) - 1))
    if takers.offsets is not None:
        offsets = drawn_offsets(draw, rows, experts=len(takers.offsets) - 1)
        drawn = Takers(drawn.slots, draw.indices(rows, rows), offsets)
    return draw.like(x, rows), _drawn_banks(draw, banks), drawn, *[draw.like(y, rows) / 8 for y in outputs]


def _biases_scratch(
    draw: Draw, x: Tensor, norm: Norm | None, banks: Sequence[Bank], takers: Takers, biases: Sequence[Tensor | None]
) -> Arguments:
    norm = drawn_norm(draw, norm)
    slots = banks[0].starts.diff().argmax()[None]  # one that has a pair
    return draw.like(x), norm, _drawn_banks(draw, banks), Takers(slots), [draw.like(bias) for bias in biases]


def _drawn_banks(draw: Draw, banks: Sequence[Bank]) -> list[Bank]:
    """A real pair's update may be too small to show a fault."""
    return [
        bank._replace(
            a=draw.like(bank.a).div_(bank.a.shape[-1] ** 0.5), b=draw.like(bank.b), scales=draw.like(bank.scales)
        )
        for bank in banks
    ]
