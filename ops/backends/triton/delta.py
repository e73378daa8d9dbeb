"""The gated delta rule, 64 tokens at a time: two kernels forward and four backward.

../portable/delta.py has the equations and their letters. Here T is (I + beta B)⁻¹, and a block is one chunk of one
value head. Only the state ties a chunk to the one before it, so the work is split by whether it needs that state:

    prepare      all blocks at once: T, P, and the vectors that scale rows
    sweep        along each run (see runs.py): U, the output and the next state
    sweep_back   from each run's end: Y and the state's gradient
    gradients    all blocks at once: everything else

The backward pass runs the first two again. q and k enter the products as they come, and their norms scale the results
in float32. Padding is made zeros, which leave the state alone and give zeros.
"""

# Triton gives a meaning of its own to the annotations of a kernel.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from ..portable import DeltaInputs, delta
from .common import capability, dot, get, launch, program, put, rounded
from .runs import Runs, dense_channels, flag, run_slots, run_tokens

DIM = tl.constexpr(128)  # of a head's keys and of its values
CHUNK = tl.constexpr(64)
NORM_EPS = tl.constexpr(delta.NORM_EPS)

# Each block's `scales`: the factors that make Q, K, e Q, e K and f K of q and k; beta; e; and g summed within examples.
Q, K, EQ, EK, FK, BETA, E, TOTAL = map(tl.constexpr, range(8))


@triton.jit
def _tile(x, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return x + (tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def _head(x, xs, run, head):
    """Where a head's token 0 would be, if the run's row followed the earlier ones with no gap."""
    return x + run * xs[0] + head * xs[1]


@triton.jit
def _block(origin, run, chunk, head, HEADS: tl.constexpr):
    """Its place in the buffers. A run has at most one chunk more than there are multiples of CHUNK in it."""
    return (origin // CHUNK + run + chunk) * HEADS + head


@triton.jit
def _chunk(origin, length, chunk):
    """Its first token, and which of its tokens are inside the run."""
    return origin + chunk * CHUNK, tl.arange(0, CHUNK) < length - chunk * CHUNK


@triton.jit
def _starts(starts, origin, length, chunk):
    """Where each token's example begins, counted from the chunk's first token. The last goes on beyond the run."""
    if starts is None:
        start = tl.full([CHUNK], -1, tl.int32)
    else:
        tokens = tl.minimum(chunk * CHUNK + tl.arange(0, CHUNK), length - 1)
        start = tl.load(starts + origin + tokens).to(tl.int32) - chunk * CHUNK
    return start


@triton.jit
def _get(x, stride, first, inside, COLUMNS: tl.constexpr):
    return tl.load(_tile(x + first * stride, stride, CHUNK, COLUMNS), inside[:, None], 0.0)


@triton.jit
def _put(x, stride, first, inside, values):
    put(_tile(x + first * stride, stride, CHUNK, values.shape[1]), values, inside[:, None])


@triton.jit
def _square(squares, block, which):
    """Where T (0) or P (1) is."""
    return _tile(squares + (block * 2 + which) * CHUNK * CHUNK, CHUNK, CHUNK, CHUNK)


@triton.jit
def _columns(states, block, column, COLUMNS: tl.constexpr):
    """Where some columns of S or Z are. They are kept transposed."""
    return _tile(states + (block * DIM + column) * DIM, DIM, COLUMNS, DIM)


@triton.jit
def _scale(scales, block, which):
    return tl.load(scales + (block * 8 + which) * CHUNK + tl.arange(0, CHUNK))


@triton.jit
def _kept(scales, block):
    """e[-1]."""
    return tl.load(scales + (block * 8 + E + 1) * CHUNK - 1)


@triton.jit
def _last(x):
    return tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, x, 0), 0)


@triton.jit
def _dots(a, b):
    return tl.sum(a.to(tl.float32) * b.to(tl.float32), 1)


@triton.jit
def _add_within(a, a_start, b, b_start):
    return tl.where(a_start == b_start, a + b, b), b_start


@triton.jit
def _decay(total, start):
    """D."""
    i = tl.arange(0, CHUNK)
    sees = (i[None, :] <= i[:, None]) & (i[None, :] >= start[:, None])
    return tl.exp(tl.where(sees, total[:, None] - total[None, :], -float("inf")))


@triton.jit
def _inverse(lower):
    """(I - lower)⁻¹, from diagonal blocks that double in size. A power series would blow up on repeated keys."""
    i = tl.arange(0, CHUNK)
    apart = i[:, None] ^ i[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, lower, 0.0)).to(lower.dtype)
    for level in tl.static_range(1, 6):
        corners = tl.dot(tl.dot(inverse, lower).to(lower.dtype), inverse)
        inverse = tl.where(apart >> level == 1, corners.to(lower.dtype), inverse)
    return inverse.to(tl.float32)


@triton.jit(do_not_specialize=["length"])
def prepare_kernel(
    q, qs, k, ks, g, beta, starts, runs, squares, scales, length,
    HEADS: tl.constexpr, GROUP: tl.constexpr, NORMALIZE: tl.constexpr,
):  # fmt: skip
    """A block's T, P and scales."""
    dtype: tl.constexpr = k.dtype.element_ty
    head, chunk, run = program(0), tl.program_id(1), program(2)
    origin, length = run_tokens(runs, run, length)
    if chunk * CHUNK >= length:
        return
    i = tl.arange(0, CHUNK)
    block = _block(origin, run, chunk, head, HEADS)
    first, inside = _chunk(origin, length, chunk)
    queries = _get(_head(q, qs, run, head // GROUP), qs[2], first, inside, DIM)
    keys = _get(_head(k, ks, run, head // GROUP), ks[2], first, inside, DIM)
    beta = get(beta + (first + i) * HEADS + head, inside)
    g = get(g + (first + i) * HEADS + head, inside)
    start = _starts(starts, origin, length, chunk)

    g = tl.where(g < -64.0, -64.0, g)  # the state is gone by then, and the sums stay precise
    total, _start = tl.associative_scan((g, start), 0, _add_within)
    e = tl.where(start < 0, tl.exp(total), 0.0)
    f = tl.exp(tl.where(i >= _last(start), _last(total) - total, -float("inf")))
    if NORMALIZE:
        q_scale = tl.rsqrt((_dots(queries, queries) + NORM_EPS) * DIM)
        k_scale = tl.rsqrt(_dots(keys, keys) + NORM_EPS)
    else:
        q_scale = tl.full([CHUNK], 1.0, tl.float32)
        k_scale = q_scale
    vectors = q_scale, k_scale, e * q_scale, e * k_scale, f * k_scale, beta, e, total
    for which in tl.static_range(8):
        tl.store(scales + (block * 8 + which) * CHUNK + i, vectors[which])

    decay = _decay(total, start) * k_scale[None, :]
    put(_square(squares, block, 1), dot(queries, keys.T, None, dtype) * q_scale[:, None] * decay, None)
    overlaps = dot(keys, keys.T, None, dtype) * -(beta * k_scale)[:, None] * decay
    lower = tl.where(i[:, None] > i[None, :], overlaps, 0.0)
    if NORMALIZE and dtype != tl.float32:
        lower = lower.to(tl.float16)  # T is then bounded by 1, so it needs digits and not range
    put(_square(squares, block, 0), _inverse(lower), None)


@triton.jit(do_not_specialize=["length"])
def sweep_kernel(
    q, qs, k, ks, v, vs, runs, ring, squares, scales, out, states, updates, length,
    HEADS: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Carries some columns of S along a run. Stores `out`, or else each block's S and U."""
    dtype: tl.constexpr = k.dtype.element_ty
    column, head, run = tl.program_id(0) * COLUMNS, program(1), program(2)
    origin, length = run_tokens(runs, run, length)
    own = head * DIM + column
    q = _head(q, qs, run, head // GROUP)
    k = _head(k, ks, run, head // GROUP)
    v = _head(v, vs, run, head) + column
    if runs is None:
        state = tl.zeros([DIM, COLUMNS], tl.float32)
    else:
        source, target = run_slots(runs, run)
        state = get(_tile(ring + (source * HEADS + head) * DIM * DIM + column, DIM, DIM, COLUMNS), flag(source >= 0))
    for chunk in tl.range(tl.cdiv(length, CHUNK), num_stages=STAGES):
        block = _block(origin, run, chunk, head, HEADS)
        first, inside = _chunk(origin, length, chunk)
        keys = _get(k, ks[2], first, inside, DIM)
        values = _get(v, vs[2], first, inside, COLUMNS)
        before = rounded(state, dtype)
        errors = values.to(tl.float32) - _scale(scales, block, EK)[:, None] * dot(keys, before, None, dtype)
        u = dot(tl.load(_square(squares, block, 0)), _scale(scales, block, BETA)[:, None] * errors, None, dtype)
        if out is None:
            put(_columns(states, block, column, COLUMNS), before.T, None)
            _put(updates + own, HEADS * DIM, first, inside, u)
        else:
            read = _scale(scales, block, EQ)[:, None] * dot(_get(q, qs[2], first, inside, DIM), before, None, dtype)
            _put(out + own, HEADS * DIM, first, inside, dot(tl.load(_square(squares, block, 1)), u, read, dtype))
        state = dot(keys.T, _scale(scales, block, FK)[:, None] * u, _kept(scales, block) * state, dtype)
    if runs is not None:
        tl.store(_tile(ring + (target * HEADS + head) * DIM * DIM + column, DIM, DIM, COLUMNS), state)


@triton.jit(do_not_specialize=["length"])
def sweep_back_kernel(
    q, qs, k, ks, grad, ds, squares, scales, dstates, solved, length,
    HEADS: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Carries some columns of Z from a run's end to its start. Stores each block's Z and Y."""
    dtype: tl.constexpr = k.dtype.element_ty
    column, head, run = tl.program_id(0) * COLUMNS, program(1), program(2)
    origin = run * length
    q = _head(q, qs, run, head // GROUP)
    k = _head(k, ks, run, head // GROUP)
    grad = _head(grad, ds, run, head) + column
    dstate = tl.zeros([DIM, COLUMNS], tl.float32)
    chunks = tl.cdiv(length, CHUNK)
    for done in tl.range(chunks, num_stages=STAGES):
        chunk = chunks - 1 - done
        block = _block(origin, run, chunk, head, HEADS)
        first, inside = _chunk(origin, length, chunk)
        queries = _get(q, qs[2], first, inside, DIM)
        keys = _get(k, ks[2], first, inside, DIM)
        grads = _get(grad, ds[2], first, inside, COLUMNS)
        after = rounded(dstate, dtype)
        put(_columns(dstates, block, column, COLUMNS), after.T, None)
        du = _scale(scales, block, FK)[:, None] * dot(keys, after, None, dtype)
        du = dot(tl.load(_square(squares, block, 1)).T, grads, du, dtype)
        y = dot(tl.load(_square(squares, block, 0)).T, du, None, dtype)
        _put(solved + head * DIM + column, HEADS * DIM, first, inside, y)
        y *= -(_scale(scales, block, EK) * _scale(scales, block, BETA))[:, None]
        dstate = dot(keys.T, y, _kept(scales, block) * dstate, dtype)
        dstate = dot(queries.T, _scale(scales, block, EQ)[:, None] * grads.to(tl.float32), dstate, dtype)


@triton.jit(do_not_specialize=["length"])
def gradients_kernel(
    q, qs, k, ks, v, vs, grad, ds, starts, scales, states, dstates, updates, solved, dq, dk, dv, dg, dbeta,
    length, HEADS: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
    NORMALIZE: tl.constexpr,
):  # fmt: skip
    """A block's gradients. dq and dk are one value head's share."""
    dtype: tl.constexpr = k.dtype.element_ty
    head, chunk, run = program(0), tl.program_id(1), program(2)
    i = tl.arange(0, CHUNK)
    own = head * DIM
    block = _block(run * length, run, chunk, head, HEADS)
    first, inside = _chunk(run * length, length, chunk)

    # These are loaded early, so that the loop hides the wait.
    q_scale, k_scale, beta = _scale(scales, block, Q), _scale(scales, block, K), _scale(scales, block, BETA)
    eq, ek, fk = _scale(scales, block, EQ), _scale(scales, block, EK), _scale(scales, block, FK)
    total, kept = _scale(scales, block, TOTAL), _kept(scales, block)
    start = _starts(starts, run * length, length, chunk)
    queries = _get(_head(q, qs, run, head // GROUP), qs[2], first, inside, DIM)
    keys = _get(_head(k, ks, run, head // GROUP), ks[2], first, inside, DIM)

    # The sums over value columns: G Uᵀ, Y Uᵀ, G Sᵀ, Y Sᵀ, U Zᵀ, Y · V and S · Z.
    square, wide = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, DIM], tl.float32)
    gu, yu, gs, ys, uz = square, square, wide, wide, wide
    yv, sz = tl.zeros([CHUNK], tl.float32), tl.zeros([COLUMNS], tl.float32)
    for column in tl.range(0, DIM, COLUMNS, num_stages=STAGES):
        y = _get(solved + own + column, HEADS * DIM, first, inside, COLUMNS)
        grads = _get(_head(grad, ds, run, head) + column, ds[2], first, inside, COLUMNS)
        u = _get(updates + own + column, HEADS * DIM, first, inside, COLUMNS)
        before = tl.load(_columns(states, block, column, COLUMNS))
        yv += _dots(y, _get(_head(v, vs, run, head) + column, vs[2], first, inside, COLUMNS))
        _put(dv + own + column, HEADS * DIM, first, inside, beta[:, None] * y.to(tl.float32))
        gu, yu, gs = dot(grads, u.T, gu, dtype), dot(y, u.T, yu, dtype), dot(grads, before, gs, dtype)
        after = tl.load(_columns(dstates, block, column, COLUMNS))
        ys, uz = dot(y, before, ys, dtype), dot(u, after, uz, dtype)
        sz += _dots(before, after)

    # m and n have both norms in them. The diagonal of dlog D would only cancel, and drown what strong decays leave.
    below = i[:, None] > i[None, :]
    decay = _decay(total, start) * k_scale[None, :]
    m = gu * decay * q_scale[:, None]
    n = tl.where(below, yu * decay * k_scale[:, None], 0.0)
    overlaps = n * dot(keys, keys.T, None, dtype)
    ybu = tl.sum(overlaps, 1)
    dlog_decay = tl.where(below, m * dot(queries, keys.T, None, dtype), 0.0) - beta[:, None] * overlaps
    dtotal = tl.sum(dlog_decay, 1) - tl.sum(dlog_decay, 0)
    m = rounded(m, dtype)
    n = rounded(-beta[:, None] * n, dtype)

    # A norm's derivative takes away the part along the vector itself.
    gs *= eq[:, None]
    dtotal += _dots(queries, gs)
    dqueries = dot(m, keys, gs, dtype)
    if NORMALIZE:
        dqueries -= queries.to(tl.float32) * (_dots(queries, dqueries) * q_scale * q_scale * DIM)[:, None]
    _put(dq + own, HEADS * DIM, first, inside, dqueries)

    ys, uz = ys * ek[:, None], uz * fk[:, None]
    yks, dlog_f = _dots(keys, ys), _dots(keys, uz)
    dkeys = dot(n, keys, uz - beta[:, None] * ys, dtype)
    dkeys = dot(m.T, queries, dot(n.T, keys, dkeys, dtype), dtype)
    if NORMALIZE:
        dkeys -= keys.to(tl.float32) * (_dots(keys, dkeys) * k_scale * k_scale)[:, None]
    _put(dk + own, HEADS * DIM, first, inside, dkeys)

    put(dbeta + (first + i) * HEADS + head, yv - yks - ybu, inside)
    later = tl.where(i[None, :] >= start[:, None], (dtotal - beta * yks)[:, None], 0.0)
    terms = tl.where(i[:, None] >= i[None, :], later, dlog_f[:, None])
    put(dg + (first + i) * HEADS + head, kept * tl.sum(sz, 0) + tl.sum(terms, 0), inside)


class _Card(NamedTuple):
    processors: int
    stages: int  # of prefetching, as many as its shared memory holds
    warps: int  # for a wide tile. Before sm_90 the factors of a product take registers too.


def _card(device: torch.device) -> _Card:
    return {(9, 0): _Card(132, 3, 4), (8, 0): _Card(108, 3, 8)}.get(capability(device), _Card(80, 2, 8))


def sweep_columns(runs: int, heads: int, device: torch.device) -> int:
    """A sweep is bound by latency, so it takes the narrowest columns whose programs all run at once."""
    processors = _card(device).processors
    return next((columns for columns in (16, 32) if runs * heads * DIM.value // columns <= processors), 64)


class _Prepared:
    """The blocks of some runs after `prepare_kernel`, and the arguments that the later kernels share."""

    def __init__(self, inputs: DeltaInputs, starts: Tensor | None, runs: Runs, columns: int) -> None:
        q, k, v, g, beta, normalize = inputs
        batch, heads, length, _ = v.shape
        _, self.stages, self.warps = _card(v.device)
        self.runs = runs
        self.columns = columns
        self.qk = *_by_head(q), *_by_head(k)
        self.v = _by_head(v)
        self.starts = None if starts is None else starts.contiguous()
        self.sizes = length, heads, heads // k.shape[1]
        self.block_grid = heads, cdiv(runs.longest, CHUNK.value), runs.number
        self.sweep_grid = DIM.value // columns, heads, runs.number
        self.blocks = (batch * length // CHUNK.value + runs.number) * heads
        self.squares = v.new_empty(self.blocks, 2, CHUNK.value, CHUNK.value)
        self.scales = v.new_empty(self.blocks, 8, CHUNK.value, dtype=torch.float32)
        tokens = *self.qk, g.mT.contiguous(), beta.mT.contiguous(), self.starts, runs.table
        arguments = *tokens, self.squares, self.scales, *self.sizes, normalize
        launch(prepare_kernel, self.block_grid, *arguments, num_warps=self.warps)

    def sweep(self, ring: Tensor | None, out: Tensor | None, states: Tensor | None, updates: Tensor | None) -> None:
        inputs = *self.qk, *self.v, self.runs.table, ring, self.squares, self.scales
        arguments = *inputs, out, states, updates, *self.sizes, self.columns, self.stages
        launch(sweep_kernel, self.sweep_grid, *arguments, num_warps=self.warps if self.columns == 64 else 4)


def _of_rows(inputs: DeltaInputs, starts: Tensor | None, mask: Tensor | None) -> _Prepared:
    batch, heads, length, _ = inputs.v.shape
    inputs = DeltaInputs._make([*(_without_padding(x, mask) for x in inputs[:5]), inputs.normalize])
    return _Prepared(inputs, starts, Runs(batch, length), sweep_columns(batch, heads, inputs.v.device))


def _without_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """x [batch, heads, length, ...] with zeros for it. A mask in the kernels would cost them their prefetching."""
    return x if mask is None else x.where(mask.view(len(x), 1, -1, *[1] * (x.dim() - 3)), 0)


def _by_head(x: Tensor) -> tuple[Any, ...]:
    """x [batch, heads, length, DIM], and the gap between its rows, its heads' stride and its tokens'."""
    x = dense_channels(x)
    gap = x.stride(0) - x.shape[2] * x.stride(2) if len(x) > 1 else 0
    return x, (gap, x.stride(1), x.stride(2))


def _by_token(x: Tensor) -> Tensor:
    """Room for a tensor like x [batch, heads, length, ...], in which each token's heads are together."""
    return torch.empty_permuted(x.shape, (0, 2, 1, 3)[: x.dim()], dtype=x.dtype, device=x.device)


def forward(inputs: DeltaInputs, starts: Tensor | None, mask: Tensor | None) -> Tensor:
    out = _by_token(inputs.v)
    _of_rows(inputs, starts, mask).sweep(None, out, None, None)
    return out


def resume(inputs: DeltaInputs, ring: Tensor, runs: Runs, columns: int, out: Tensor) -> None:
    """Fills these runs' part of out [tokens, heads, DIM]. The inputs are a batch of one."""
    _Prepared(inputs, None, runs, columns).sweep(ring, out, None, None)


def backward(grad: Tensor, inputs: DeltaInputs, starts: Tensor | None, mask: Tensor | None) -> list[Tensor]:
    _, k, v, g, beta, normalize = inputs
    batch, heads, length, dim = v.shape
    ready = _of_rows(inputs, starts, mask)
    grads = _by_head(_without_padding(grad, mask))
    states, dstates = v.new_empty(2, ready.blocks, dim, dim)
    updates, solved = v.new_empty(2, batch, length, heads, dim)
    ready.sweep(None, None, states, updates)

    arguments = *ready.qk, *grads, ready.squares, ready.scales, dstates, solved, *ready.sizes
    warps = {16: 4, 32: ready.warps, 64: 8}[ready.columns]
    launch(sweep_back_kernel, ready.sweep_grid, *arguments, ready.columns, ready.stages, num_warps=warps)

    shares = v.new_empty(2, batch, length, heads, dim)
    dv, dg, dbeta = map(_by_token, (v, g, beta))
    tokens = *ready.qk, *ready.v, *grads, ready.starts, ready.scales
    arguments = *tokens, states, dstates, updates, solved, *shares, dv, dg, dbeta, *ready.sizes
    launch(gradients_kernel, ready.block_grid, *arguments, 32, ready.stages, normalize, num_warps=8)
    if heads > k.shape[1]:
        shares = shares.unflatten(3, (k.shape[1], -1)).sum(dim=4)
    return [*shares.transpose(2, 3), dv, _without_padding(dg, mask), dbeta]
