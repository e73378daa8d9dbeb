"""The projections of one token, with the norm before them and the gate or the residual sum after them.

One token reads each weight once, so these kernels run at the speed of memory, and what is left to save is the time
between launches. A program takes a few rows of a matrix. It asks for their first tile before it waits for the kernel
that makes x. The norm's factor is one number, so each program finds it for itself and applies it to its sums.
Nothing is rounded between x and a projection's result.
"""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="assignment"

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ...core.activation import Gating
from ...core.flat_weight import FlatWeight
from ...core.fusion import Fusion, Norm, Residual
from ...quant.packed import Matrix
from .common import block, get, launch, launch_dependent, put, rounded, wait_for_inputs
from .gates import gated
from .stored import Stored, chunk_sums, fetch_inputs, fetch_weights, singles, stored

_LEAST_TILE = 2048  # weights. A narrow matrix gives each program more rows.
_FEW_OUTPUTS = 256  # as of a router or of LoRA's A, whose every row gets a program


class Part(NamedTuple):
    """One weight in a launch."""

    w: Stored
    bias: Tensor | None
    low_rank: Tensor | None  # x Aᵀ
    lora_b: Tensor | None
    lora_scale: float
    RANK: Any  # constexpr


class Tile(NamedTuple):
    """Each field is constexpr."""

    ROWS: Any
    CHUNKS: Any


# The sums of a few rows


@triton.jit
def _add_tile(sums, x, norm, w, n, up, up_n, start, C: tl.constexpr, PDL: tl.constexpr):
    total, up_total, squares = sums
    chunk = start + tl.arange(0, C)[None, :]
    live = chunk < w.INPUTS // w.CHUNK if w.INPUTS // w.CHUNK % C else None
    weights = fetch_weights(w, n[:, None], chunk, live)
    if up_n is not None:  # Triton 3.6 cannot compare a tuple that holds a None
        up_weights = fetch_weights(up, up_n[:, None], chunk, live)
    if norm is not None:
        gains = fetch_inputs(norm.weight, w, chunk, live)
    wait_for_inputs(PDL)
    values = fetch_inputs(x, w, chunk, live)
    inputs = ()
    for i in tl.static_range(w.CHUNK):
        value = values[i].to(tl.float32)
        if norm is not None:
            squares += value * value
            value *= gains[i].to(tl.float32) + norm.offset
        inputs += (value,)
    total += chunk_sums(weights, inputs, w)
    if up_n is not None:
        up_total += chunk_sums(up_weights, inputs, up)
    return total, up_total, squares


@triton.jit
def _row_sums(x, norm, w, n, up, up_n, C: tl.constexpr, PDL: tl.constexpr):
    """The rows n of w times norm(x), and likewise those of `up`, if there is one."""
    zeros = tl.zeros((n.numel, C), tl.float32)
    sums = zeros, zeros, tl.zeros((1, C), tl.float32)
    if w.FORMAT == "dense":
        for start in tl.static_range(0, w.INPUTS // w.CHUNK, C):
            sums = _add_tile(sums, x, norm, w, n, up, up_n, start, C, PDL and start == 0)
    else:  # a step has too much code to unroll. Any wait after the first returns at once.
        for start in range(0, w.INPUTS // w.CHUNK, C):
            sums = _add_tile(sums, x, norm, w, n, up, up_n, start, C, PDL)
    total, up_total, squares = sums
    inverse_rms = 1.0 if norm is None else tl.rsqrt(tl.sum(squares, 1) / w.INPUTS + norm.eps)
    return tl.sum(total, 1) * inverse_rms, tl.sum(up_total, 1) * inverse_rms


@triton.jit
def _with_bias_and_lora(sums, part, n):
    if part.bias is not None:
        sums += tl.load(part.bias + n).to(tl.float32)
    if part.lora_b is not None:
        r = tl.arange(0, triton.next_power_of_2(part.RANK))[None, :]
        terms = get(part.lora_b + n[:, None] * part.RANK + r, r < part.RANK) * get(part.low_rank + r, r < part.RANK)
        sums += part.lora_scale * tl.sum(terms, 1)
    return sums


@triton.jit
def _rows(tile, ROWS: tl.constexpr, COUNT: tl.constexpr):
    """A tile's rows, and which of them exist. Past the end it reads the last again, so that no load needs a mask."""
    n = tile * ROWS + tl.arange(0, ROWS)
    return tl.minimum(n, COUNT - 1) if COUNT % ROWS else n, n < COUNT


@triton.jit
def _put_output(y, n, real, sums, stream, scale):
    """The output is rounded before it joins the stream, as it is where the sum has a launch of its own."""
    if stream is not None:
        dtype: tl.constexpr = y.dtype.element_ty
        sums = get(stream + n, real) + rounded(scale * rounded(sums, dtype).to(tl.float32), dtype).to(tl.float32)
    put(y + n, sums, real)


# The kernels


@triton.jit
def _project_part(x, norm, part, y, stream, scale, tile, shape, PDL: tl.constexpr):
    n, real = _rows(tile, shape.ROWS, part.w.OUTPUTS)
    sums, _ = _row_sums(x, norm, part.w, n, None, None, shape.CHUNKS, PDL)
    _put_output(y, n, real, _with_bias_and_lora(sums, part, n), stream, scale)


@triton.jit
def project_one(x, norm, parts, ys, shapes, stream, scale, PDL: tl.constexpr):
    """The parts' tiles follow one another in the grid. Each part has code of its own, so their formats may differ."""
    tile = tl.program_id(0)
    for i in tl.static_range(len(ys)):  # Triton 3.6 cannot take the length of a tuple that holds a None
        tiles = tl.cdiv(parts[i].w.OUTPUTS, shapes[i].ROWS)
        if (tile >= 0) & (tile < tiles):
            _project_part(x, norm, parts[i], ys[i], stream, scale, tile, shapes[i], PDL)
        tile -= tiles


@triton.jit
def gate_one(
    x, norm, gate, up, experts, y, shape, alpha, limit,
    ACTIVATION: tl.constexpr, INNER: tl.constexpr, STEP: tl.constexpr, APART: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Output i has the gate's row STEP * i, and the up's that is APART further. Each chosen expert gets a row of y."""
    i, real = _rows(tl.program_id(0), shape.ROWS, INNER)
    n = STEP * i
    if experts is not None:
        wait_for_inputs(PDL)
        n += tl.load(experts + tl.program_id(1)).to(tl.int32) * gate.w.OUTPUTS
    gates, ups = _row_sums(x, norm, gate.w, n, up.w, n + APART, shape.CHUNKS, PDL and experts is None)
    gates = _with_bias_and_lora(gates, gate, n)
    ups = _with_bias_and_lora(ups, up, n + APART)
    put(y + tl.program_id(1) * INNER + i, gated(gates, ups, alpha, limit, ACTIVATION), real)


@triton.jit
def mix_one(hidden, w, bias, experts, shares, y, shape, stream, scale, K: tl.constexpr, PDL: tl.constexpr):
    """The K experts' rows, end to end, are one long row. So their sum needs neither atomics nor another launch."""
    wait_for_inputs(PDL)
    EACH: tl.constexpr = w.INPUTS // w.CHUNK
    C: tl.constexpr = shape.CHUNKS
    n, real = _rows(tl.program_id(0), shape.ROWS, w.OUTPUTS)
    total = tl.zeros((shape.ROWS, C), tl.float32)
    for start in range(0, K * EACH, C):
        chunk = start + tl.arange(0, C)[None, :]
        live = chunk < K * EACH if K * EACH % C else None
        slot = tl.minimum(chunk // EACH, K - 1)
        rows = singles(experts, slot, None).to(tl.int32) * w.OUTPUTS + n[:, None]
        weights = fetch_weights(w, rows, chunk % EACH, live)
        values = fetch_inputs(hidden, w, chunk, live)
        inputs = ()
        for i in tl.static_range(w.CHUNK):
            inputs += (values[i].to(tl.float32),)
        total += singles(shares, slot, None).to(tl.float32) * chunk_sums(weights, inputs, w)
    sums = tl.sum(total, 1)
    if bias is not None:
        for j in tl.static_range(K):
            own = tl.load(bias + tl.load(experts + j) * w.OUTPUTS + n)
            sums += tl.load(shares + j).to(tl.float32) * own.to(tl.float32)
    _put_output(y, n, real, sums, stream, scale)


# Their launches


def variant(weights: Sequence[FlatWeight], gated: int) -> tuple[Any, ...] | None:
    """What tells the kernels' code apart for these weights, or None if they have no kernel.

    The first `gated` are a gate and an up, which must read x in one order.
    """
    found, orders = [], []
    for weight in weights:
        _, _, bias, lora_a, lora_b = weight.tensors
        w = stored(weight.matrix)
        if w is None or not all(each is None or each.is_contiguous() for each in (bias, lora_b)):
            return None
        if lora_a is not None and (lora_a.dim() > 2 or stored(lora_a) is None):
            return None
        found.append((w.variant, bias is None, None if lora_a is None else (lora_a.shape, lora_a.dtype)))
        orders.append(w.order)
    return tuple(found) if len(set(orders[:gated])) <= 1 else None


def project(x: Tensor, weights: Sequence[FlatWeight], fusion: Fusion) -> list[Tensor]:
    """`Backend.fused_project` in one launch, or with LoRA in two. The residual must have no norm."""
    x = x.contiguous()
    norm = norm_argument(fusion.norm)
    parts = _parts(x, norm, weights)
    if fusion.gating is not None:
        return [_gate(x, norm, parts, fusion.gating, False, None)]
    ys = [x.new_empty(1, part.w.OUTPUTS.value) for part in parts]
    _project(x, norm, parts, ys, fusion.residual)
    return ys


def matmul(x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
    """Without dependent launch, since the kernel before may have made this matrix."""
    y = x.new_empty(1, matrix.shape[0])
    _project(x.contiguous(), None, [_part(matrix, bias)], [y], None, is_dependent=False)
    return y


def mix(
    x: Tensor,
    shares: Tensor,
    experts: Tensor,
    weights: Sequence[FlatWeight],
    gating: Gating,
    interleaved: bool,
    residual: Residual | None,
) -> Tensor:
    """`Backend.mix` in two launches, with no sort. The residual must have no norm."""
    *first, down = _parts(x, None, weights)
    experts = experts.contiguous()
    hidden = _gate(x.contiguous(), None, first, gating, interleaved, experts)
    y = x.new_empty(1, down.w.OUTPUTS.value)
    warps = _warps(down.w, hidden.numel())
    shape = _tile(down.w, hidden.numel(), warps, is_pair=True)
    launch_dependent(
        mix_one, (cdiv(y.numel(), shape.ROWS.value),), hidden, down.w, down.bias, experts, shares.contiguous(), y,
        shape, *_stream_and_scale(residual), len(hidden), num_warps=warps, num_stages=1,
    )  # fmt: skip
    return y


def _parts(x: Tensor, norm: Norm | None, weights: Sequence[FlatWeight]) -> list[Part]:
    """With LoRA, this launches the projections by every A."""
    parts, downs, low_ranks = [], [], []
    for weight in weights:
        _, _, bias, lora_a, lora_b = weight.tensors
        part = _part(weight.matrix, bias)
        if lora_a is not None:
            rank = len(lora_a)
            downs.append(_part(lora_a, None))
            low_ranks.append(x.new_empty(1, rank, dtype=torch.float32))
            part = Part(part.w, bias, low_ranks[-1], lora_b, weight.meta.lora_scale, tl.constexpr(rank))
        parts.append(part)
    if downs:
        _project(x, norm, downs, low_ranks, None)
    return parts


def _part(matrix: Matrix, bias: Tensor | None) -> Part:
    w = stored(matrix)
    assert w is not None
    return Part(w, None if bias is None else bias.contiguous(), None, None, 0.0, tl.constexpr(0))


def _project(
    x: Tensor,
    norm: Norm | None,
    parts: Sequence[Part],
    ys: Sequence[Tensor],
    residual: Residual | None,
    is_dependent: bool = True,
) -> None:
    warps = _warps(parts[0].w, x.shape[1])
    shapes = tuple(_tile(part.w, x.shape[1], warps) for part in parts)
    grid = (sum(cdiv(y.shape[1], shape.ROWS.value) for y, shape in zip(ys, shapes, strict=True)),)
    arguments = x, norm, tuple(parts), tuple(ys), shapes, *_stream_and_scale(residual)
    if is_dependent:
        launch_dependent(project_one, grid, *arguments, num_warps=warps, num_stages=1)
    else:
        launch(project_one, grid, *arguments, PDL=False, num_warps=warps, num_stages=1)


def _gate(
    x: Tensor, norm: Norm | None, parts: Sequence[Part], gating: Gating, interleaved: bool, experts: Tensor | None
) -> Tensor:
    gate, up = parts[0], parts[-1]
    inner = sum(part.w.OUTPUTS.value for part in parts) // 2
    step, apart = (1, 0) if len(parts) == 2 else (2, 1) if interleaved else (1, inner)
    y = x.new_empty(1 if experts is None else experts.numel(), inner)
    is_alone = experts is not None and gate.w.CHUNK.value == 32  # there are so many programs that one warp each is best
    warps = 1 if is_alone else _warps(gate.w, x.shape[1])
    shape = _tile(gate.w, x.shape[1], warps, is_pair=True)
    launch_dependent(
        gate_one, (cdiv(inner, shape.ROWS.value), len(y)), x, norm, gate, up, experts, y, shape,
        float(gating.alpha), float(gating.limit), gating.activation, tl.constexpr(inner), step, apart,
        num_warps=warps, num_stages=1,
    )  # fmt: skip
    return y


# The tiles are those that were measured on an H100. They hold no shared memory, so they suit every card.


def _warps(w: Stored, inputs: int) -> int:
    """Each thread needs a chunk."""
    most = 8 if w.FORMAT.value == "dense" and inputs > 4096 else 4
    return block(inputs // w.CHUNK.value, 32, 32 * most) // 32


def _tile(w: Stored, inputs: int, warps: int, is_pair: bool = False) -> Tile:
    """With `is_pair`, half the rows, as of each of two matrices. The fewer bits, the more rows share the work on x."""
    format, chunk = w.FORMAT.value, w.CHUNK.value
    chunks = block(inputs // chunk, 1, 32 * warps)
    if format == "dense":
        rows = 8 if inputs > 4096 else 4
        idle_inputs = -inputs % 2048  # in the last tile, if each thread takes two chunks
        if warps == 4 and idle_inputs < 1024:
            chunks *= 2
    elif chunk == 16:  # of eight bits
        rows = 2
    else:
        rows = 4 if format in ("q5_k", "q6_k") else 8
    if w.OUTPUTS.value <= _FEW_OUTPUTS:
        rows = 1
    elif is_pair:
        rows //= 2
    return Tile(tl.constexpr(max(rows, _LEAST_TILE // (chunks * chunk))), tl.constexpr(chunks))


def norm_argument(norm: Norm | None) -> Norm | None:
    """As the kernels that norm their own input take it."""
    if norm is None:
        return None
    assert norm.weight is not None
    return Norm(norm.weight.contiguous(), float(norm.eps), float(norm.offset), False)


def _stream_and_scale(residual: Residual | None) -> tuple[Tensor | None, float]:
    return (None, 1.0) if residual is None else (residual.stream.contiguous(), float(residual.scale))
