"""What a pass finds once, before its layers: the rows of an embedding, and RoPE's table."""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ...quant.packed import Matrix
from ..guard import Draw
from .common import COLUMNS, block, get, launch_dependent, program, put, rounded, span, strided, wait_for_inputs
from .guarded import Guarded


class Lookups(Guarded):
    def gather_rows(self, table: Matrix, ids: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
        if not isinstance(table, Tensor):
            return super().gather_rows(table, ids, dtype, scale)
        variant = table.shape[1], table.dtype, dtype
        return self.run(gather_rows, super().gather_rows, _scratch_rows, variant, table, ids, dtype, scale)

    def rope_table(
        self, positions: Tensor, frequencies: Tensor, amplitude: float, growth: float, period: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        arguments = positions, frequencies, amplitude, growth, period, dtype
        return self.run(rope_table, super().rope_table, _scratch_angles, (len(frequencies), not growth), *arguments)


@triton.jit(do_not_specialize=["ids", "id_stride"])
def gather_kernel(table, ts, ids, id_stride, out, width, scale, COLUMNS: tl.constexpr, PDL: tl.constexpr):
    columns = span(program(1) * COLUMNS, COLUMNS)
    wait_for_inputs(PDL)
    row = get(table + tl.load(ids + program(0) * id_stride).to(tl.int64) * ts[0] + columns * ts[1], columns < width)
    put(out + program(0) * width + columns, rounded(row, out.dtype.element_ty).to(tl.float32) * scale, columns < width)


def gather_rows(table: Tensor, ids: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    width = table.shape[1]
    out = table.new_empty((len(ids), width), dtype=dtype)
    grid = len(ids), cdiv(width, COLUMNS)
    launch_dependent(gather_kernel, grid, *strided(table), ids, ids.stride(0), out, width, float(scale), COLUMNS)
    return out


@triton.jit(do_not_specialize=["positions", "count"])
def rope_table_kernel(
    positions, frequencies, cos, sin, count, pairs, amplitude, growth, period,
    TOKENS: tl.constexpr, PAIRS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = span(program(0) * TOKENS, TOKENS)[:, None]
    pair = tl.arange(0, PAIRS)[None, :]
    inside = (token < count) & (pair < pairs)
    wait_for_inputs(PDL)
    position = tl.load(positions + token, token < count, 0)
    angles = position.to(tl.float32) * get(frequencies + pair, pair < pairs)
    if growth is not None:
        amplitude *= 1 + growth * tl.log(1 + (tl.maximum(position, 0) // period).to(tl.float32))
    tl.store(cos + token * pairs + pair, tl.cos(angles) * amplitude, inside)
    tl.store(sin + token * pairs + pair, tl.sin(angles) * amplitude, inside)


def rope_table(
    positions: Tensor, frequencies: Tensor, amplitude: float, growth: float, period: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    count = positions.numel()
    pairs = len(frequencies)
    cos, sin = (positions.new_empty((*positions.shape, pairs), dtype=dtype) for _ in range(2))
    tokens = max(1, 256 // block(pairs))
    scaling = float(amplitude), float(growth) or None, max(int(period), 1)
    arguments = positions.contiguous(), frequencies, cos, sin, count, pairs, *scaling
    launch_dependent(rope_table_kernel, (cdiv(count, tokens),), *arguments, tokens, block(pairs))
    return cos, sin


def _scratch_rows(draw: Draw, table: Tensor, ids: Tensor, dtype: torch.dtype, scale: float) -> tuple[Any, ...]:
    return draw.like(table, 8), draw.indices(8, 5), dtype, 1.5


def _scratch_angles(draw: Draw, positions: Tensor, frequencies: Tensor, *settings: Any) -> tuple[Any, ...]:
    return draw.indices(2**17, 2, 5), draw.like(frequencies), *settings
