"""The gated delta rule: linear attention whose state decays, and is corrected by each key before it is written."""

from typing import Any

import torch
from torch import Tensor

from .backends import Backend
from .backends.portable import DeltaInputs
from .core.checks import as_rows, check_devices, check_float, check_same_dtype, check_shape
from .core.function import Gradients, Op, apply, autocast_input, manual_backward, needs_grad
from .core.places import Places
from .core.precision import resolve_rounding, saved_dtype
from .core.recurrence import MixerWeights, ThroughCache, check_block, check_ring
from .core.segments import Segments, checked_starts, quarantined


def gated_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    normalize: bool = False,
    mask: Tensor | None = None,
    segments: Tensor | Segments | None = None,
    allow_rounding: bool = False,
) -> Tensor:
    """Each value head has a state S [key_dim, value_dim] that starts as zeros. For each token in turn:

        S = exp(g) * S;   S += k (beta * (v - Sᵀ k))ᵀ;   out = Sᵀ q

    q, k       [batch, key_heads, length, key_dim]; neighbouring value heads share a key head
    v          [batch, heads, length, value_dim], which is also the result's shape
    g, beta    [batch, heads, length]; g, the logarithm of the decay, is not positive
    normalize  first divide q and k by sqrt(Σ x² + 1e-6), and q by sqrt(key_dim) as well
    mask       [batch, length], bool: False marks padding, which leaves the state alone and gives zeros
    segments   [batch, length], integers: each run of equal values is one packed example, which starts from zeros

    `allow_rounding` lets the "fast" precision keep q, k and v in bfloat16 for the backward pass.
    """
    q, k, v = _checked(q, k, v, g, beta)
    starts = checked_starts(q, q.shape[0], q.shape[2], mask, segments)
    saved_as = saved_dtype(q, resolve_rounding(allow_rounding)) if needs_grad(q, k, v, g, beta) else q.dtype
    return apply(GatedDelta, q, k, v, g, beta, bool(normalize), starts, mask, saved_as)


def cached_gated_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    places: Places,
    *,
    normalize: bool = False,
) -> Tensor:
    """Go on from a stored state, and store the new one. There is no backward pass.

    states [rows, slots, heads, key_dim, value_dim] is a contiguous ring in float32 (float64 for float64 inputs): the
    state after position p is in slot p % slots. `places` is one block [batch, length], whose rows must
    exist. An entry reads the state before its first position, which for position 0 is zeros, and stores only the
    state after its last.

    Up to slots - 1 entries of length 1 may share a row, in rising order
    of position. The state before them then survives, so the step can be run again or taken back.
    """
    q, k, v = _checked(q, k, v, g, beta)
    check_block(q, places)
    check_ring("states", states, (v.shape[1], k.shape[3], v.shape[3]), q, places)
    return apply(CachedGatedDelta, q, k, v, g, beta, bool(normalize), states, places)


def cached_delta_mixer(
    qkv: Tensor, z: Tensor, a: Tensor, b: Tensor, weights: MixerWeights, windows: Tensor, states: Tensor, places: Places
) -> Tensor:
    """All of a gated delta layer that lies between its projections, for a whole pass. There is no backward pass.

        q, k, v = cached_causal_conv(qkv)
        out = gate(z) * rms_norm(cached_gated_delta(q, k, v, log_decay(a), sigmoid(b), normalize=True))

    qkv is [tokens, channels], a and b are [tokens, heads], and z and the result [tokens, heads * value_dim].
    """
    tensors = {"qkv": qkv, "z": z, "a": a, "b": b} | dict(zip(weights._fields[:4], weights[:4], strict=True))
    for name, tensor in tensors.items():
        check_float(name, tensor)
    check_devices(*tensors.values())
    qkv, z = autocast_input(qkv), autocast_input(z)
    check_same_dtype(qkv=qkv, z=z)
    check_ring("states", states, ("heads", "key_dim", "value_dim"), qkv, places)
    _, _, heads, key_dim, value_dim = states.shape
    tokens = len(places.positions)
    check_shape("qkv", qkv.shape, tokens, "channels")
    channels = qkv.shape[1]
    check_shape("z", z.shape, tokens, heads * value_dim)
    check_shape("a", a.shape, tokens, heads)
    check_shape("b", b.shape, tokens, heads)
    check_shape("taps", weights.taps.shape, channels, "taps")
    check_shape("log_rate", weights.log_rate.shape, heads)
    check_shape("bias", weights.bias.shape, heads)
    check_shape("gain", weights.gain.shape, value_dim)
    check_ring("windows", windows, (weights.taps.shape[1] - 1, channels), qkv, places)
    check_shape("windows", windows.shape[:2], *states.shape[:2])
    key_heads, unused = divmod(channels - heads * value_dim, 2 * max(key_dim, 1))
    if unused or min(key_heads, heads, key_dim, value_dim) < 1 or heads % key_heads:
        raise ValueError(f"{channels} channels are not the q, k and v of states of shape {list(states.shape[2:])}")
    return apply(CachedDeltaMixer, qkv, z, a, b, windows, states, places, *weights)


def log_decay(x: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
    """The rule's g, -exp(log_rate) * softplus(x + bias), in float32 or wider. x is [..., heads], the others [heads]."""
    rows = as_rows("x", x)
    for name, tensor in (("log_rate", log_rate), ("bias", bias)):
        check_float(name, tensor)
        check_shape(name, tensor.shape, x.shape[-1])
    check_devices(x, log_rate, bias)
    return apply(LogDecay, rows, log_rate, bias).view(x.shape)


def _checked(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v, in autocast's dtype if it is on."""
    for name, tensor in (("q", q), ("k", k), ("v", v), ("g", g), ("beta", beta)):
        check_float(name, tensor)
    q = autocast_input(q)
    k = autocast_input(k)
    v = autocast_input(v)
    check_shape("q", q.shape, "batch", "key_heads", "length", "key_dim")
    batch, key_heads, length, key_dim = q.shape
    check_shape("k", k.shape, *q.shape)
    check_shape("v", v.shape, batch, "heads", length, "value_dim")
    _, heads, _, value_dim = v.shape
    check_shape("g", g.shape, batch, heads, length)
    check_shape("beta", beta.shape, batch, heads, length)
    check_same_dtype(q=q, k=k, v=v)
    check_devices(q, k, v, g, beta)
    if 0 in (key_heads, heads, key_dim, value_dim):
        raise ValueError("the delta rule needs at least one head and one channel")
    if heads % key_heads:
        raise ValueError(f"{heads} value heads cannot share {key_heads} key heads evenly")
    return q, k, v


class GatedDelta(Op):
    """Both passes take a chunk of tokens at a time, with matmuls; backends/portable/delta.py has the equations.

    Only the inputs are saved. The backward pass first finds again the state that enters each chunk, and then carries
    the state's gradient from the last chunk to the first.
    """

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        normalize: bool,
        starts: Tensor | None,
        mask: Tensor | None,
        saved_as: torch.dtype,
    ) -> Tensor:
        ctx.backend = backend
        ctx.normalize = normalize
        ctx.save_for_backward(*[backend.cast(x, saved_as) for x in (q, k, v)], g, beta, starts, mask)
        (k, v, g, beta), is_spoilt = quarantined((k, v, g, beta), q.shape[2], starts, mask)
        out = backend.gated_delta(DeltaInputs(q, k, v, g, beta, normalize), starts, mask)
        return out if is_spoilt is None else out.masked_fill_(is_spoilt, torch.nan)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        q, k, v, g, beta, starts, mask = ctx.saved_tensors
        backend: Backend = ctx.backend
        inputs = DeltaInputs(q, k, v, g, beta, ctx.normalize)
        dq, dk, dv, dg, dbeta = backend.gated_delta_backward(grad, inputs, starts, mask)
        return None, dq, dk, dv, dg, dbeta, None, None, None, None


class CachedGatedDelta(ThroughCache):
    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        normalize: bool,
        states: Tensor,
        places: Places,
    ) -> Tensor:
        return backend.cached_gated_delta(DeltaInputs(q, k, v, g, beta, normalize), states, places)


class CachedDeltaMixer(ThroughCache):
    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        qkv: Tensor,
        z: Tensor,
        a: Tensor,
        b: Tensor,
        windows: Tensor,
        states: Tensor,
        places: Places,
        *weights: Any,
    ) -> Tensor:
        return backend.cached_delta_mixer(qkv, z, a, b, MixerWeights(*weights), windows, states, places)


class LogDecay(Op):
    """y = -exp(log_rate) * softplus(x + bias) for x [rows, heads].

    dx = -g * exp(log_rate) * sigmoid(x + bias). dbias is the sum of dx over the rows, and dlog_rate that of g * y.
    """

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(x, log_rate, bias)
        return backend.log_decay(x, log_rate, bias)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, log_rate, bias = ctx.saved_tensors
        backend: Backend = ctx.backend
        _backend, _dx, needs_dlog_rate, needs_dbias = ctx.needs_input_grad
        dx = backend.log_decay_backward(grad, x, log_rate, bias)
        dlog_rate = backend.sum_rows(grad * backend.log_decay(x, log_rate, bias)) if needs_dlog_rate else None
        return None, dx, dlog_rate, backend.sum_rows(dx) if needs_dbias else None
