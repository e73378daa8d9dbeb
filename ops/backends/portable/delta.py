"""The gated delta rule in torch, a chunk of tokens at a time.

A chunk's tokens are the rows of Q, K and V, and S is the state that enters it. D[i, j] is the decay from token j to
token i, e is the decay from S to each token, and f is the last row of D. All three are 0 across examples. A vector
times a matrix scales its rows, and low() keeps what is below the diagonal.

    B = low(K Kᵀ * D)    P = Q Kᵀ * D    R = V - e K S    U = (I + beta B)⁻¹ (beta R)
    out = e Q S + P U    S' = e[-1] S + (f K)ᵀ U

Given G and Z, the gradients of out and S', and with · for a dot product in each row:

    Y = (I + beta B)⁻ᵀ (Pᵀ G + f K Z)    dV = beta Y    dbeta = Y · (R - B U)
    M = G Uᵀ * D    N = -low(dV Uᵀ * D)    dQ = e G Sᵀ + M K
    dK = (N + Nᵀ) K + Mᵀ Q - e dV Sᵀ + f U Zᵀ    dS = e[-1] Z + (e Q)ᵀ G - (e K)ᵀ dV

g[t] is a term of log D[i, j], log e[i] and log f[j] wherever j < t <= i, so dg[t] is the sum of their gradients there:

    dlog D = G Uᵀ * P - dV Uᵀ * B    dlog f = K · f U Zᵀ
    dlog e = Q · e G Sᵀ - K · e dV Sᵀ, and for the last token e[-1] sum(S * Z) more
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.dtypes import widen

NORM_EPS = 1e-6
CHUNK = 64  # tokens
_GPU_SPAN = 32  # chunks. What does not depend on the state is found for so many at once, which saves launches.


class DeltaInputs(NamedTuple):
    """As `ops.gated_delta` describes them."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    normalize: bool


class Tokens(NamedTuple):
    """The inputs, with where each token's example begins and which tokens are real, both [batch, length]."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    normalize: bool
    starts: Tensor | None
    mask: Tensor | None

    def real(self, x: Tensor, span: slice) -> Tensor:
        """Part of x [batch, heads, length, channels], widened, and with zeros for padding."""
        x = widen(x[:, :, span])
        return x if self.mask is None else x.where(self.mask[:, None, span, None], 0)

    def prepared(self, span: slice) -> list[Tensor]:
        """q, k, v, g and beta as the rule takes them, each [batch, heads, tokens, channels or 1]."""
        q, k, v = (self.real(x, span) for x in (self.q, self.k, self.v))
        if self.normalize:
            q = q * _inverse_norm(q) * q.shape[3] ** -0.5
            k = k * _inverse_norm(k)
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
        g, beta = (self.real(x[..., None], span).to(v.dtype) for x in (self.g, self.beta))
        return [q, k, v, g, beta]

    def spans(self) -> Iterator[slice]:
        length = self.q.shape[2]
        size = CHUNK * (1 if self.q.is_cpu else _GPU_SPAN)
        return (slice(start, min(start + size, length)) for start in range(0, length, size))

    def zero_state(self) -> Tensor:
        batch, heads, _, value_dim = self.v.shape
        return widen(self.v.new_zeros(batch, heads, self.k.shape[3], value_dim))


def _inverse_norm(x: Tensor) -> Tensor:
    return (x.square().sum(dim=-1, keepdim=True) + NORM_EPS).rsqrt()


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(dim=-1, keepdim=True)


class _Chunks:
    """The chunks of one span. Tensors are [chunks, batch, heads, tokens, channels or 1], and end in zeros."""

    def __init__(self, tokens: Tokens, span: slice) -> None:
        self.length = span.stop - span.start
        self.size = min(CHUNK, self.length)
        self.q, self.k, self.v, g, self.beta = map(self.split, tokens.prepared(span))

        # Each stretch of g is summed by itself: a difference of running sums would lose the small terms to the large.
        self.decay = g.expand(*g.shape[:-1], self.size).tril(-1).cumsum(dim=-2).exp().tril()
        self.entering = g.cumsum(dim=-2).exp()
        if tokens.starts is not None:
            positions = torch.arange(span.start, span.stop, device=g.device)
            begins = tokens.starts[:, span] == positions
            examples = self.split(begins[:, None, :, None].int()).cumsum(dim=-2)
            self.decay = self.decay.where(examples == examples.mT, 0)
            self.entering = self.entering.where(examples == 0, 0)
        self.leaving = self.decay[..., -1:, :].mT
        self.kept = self.entering[..., -1:, :]

        self.overlaps = (self.k @ self.k.mT * self.decay).tril(-1)
        identity = torch.eye(self.size, dtype=g.dtype, device=g.device).expand_as(self.overlaps)
        self.inverse = torch.linalg.solve_triangular(
            self.beta * self.overlaps, identity, upper=False, unitriangular=True
        )

    def split(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, -self.length % self.size)).unflatten(2, (-1, self.size)).movedim(2, 0)

    def joined(self, x: Tensor) -> Tensor:
        return x.movedim(0, 2).flatten(2, 3)[:, :, : self.length]

    def scores(self) -> Tensor:
        return self.q @ self.k.mT * self.decay

    def sweep(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The state that enters each chunk and then the one that leaves the last, and U."""
        readers = self.entering * self.k
        writers = (self.leaving * self.k).mT
        solver = self.inverse * self.beta.mT
        states = [state]
        updates = []
        for chunk in range(len(self.k)):
            updates.append(solver[chunk] @ (self.v[chunk] - readers[chunk] @ states[-1]))
            states.append(self.kept[chunk] * states[-1] + writers[chunk] @ updates[-1])
        return torch.stack(states), torch.stack(updates)

    def sweep_back(self, grad: Tensor, dstate: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the states that `sweep` gives, and Y."""
        from_scores = self.scores().mT @ grad
        from_queries = (self.entering * self.q).mT @ grad
        readers = (self.entering * self.beta * self.k).mT
        writers = self.leaving * self.k
        dstates = [dstate]
        solved = []
        for chunk in reversed(range(len(self.k))):
            solved.append(self.inverse[chunk].mT @ (from_scores[chunk] + writers[chunk] @ dstates[-1]))
            dstates.append(self.kept[chunk] * dstates[-1] + from_queries[chunk] - readers[chunk] @ solved[-1])
        return torch.stack(dstates[::-1]), torch.stack(solved[::-1])

    def backward(self, grad: Tensor, state: Tensor, dstate: Tensor) -> tuple[list[Tensor], Tensor]:
        """The gradients of what `Tokens.prepared` gives, and that of the entering state."""
        grad = self.split(grad)
        states, updates = self.sweep(state)
        dstates, solved = self.sweep_back(grad, dstate)
        before = states[:-1]

        dv = self.beta * solved
        dbeta = _dot(solved, self.v - self.entering * (self.k @ before) - self.overlaps @ updates)
        dscores = grad @ updates.mT
        doverlaps = -(dv @ updates.mT).tril(-1)
        dq_reading = self.entering * (grad @ before.mT)
        dk_reading = -self.entering * (dv @ before.mT)
        dk_writing = self.leaving * (updates @ dstates[1:].mT)

        dlog_decay = dscores * self.scores() + doverlaps * self.overlaps
        dlog_decay[..., -1:, :] += _dot(self.k, dk_writing).mT
        dlog_entering = _dot(self.q, dq_reading) + _dot(self.k, dk_reading)
        dlog_entering[..., -1:, :] += self.kept * (before * dstates[1:]).sum(dim=(-2, -1), keepdim=True)
        up_to_each = torch.cat((dlog_entering, dlog_decay[..., :-1]), dim=-1).cumsum(dim=-1)
        dg = up_to_each.tril().sum(dim=-2)[..., None]

        dscores *= self.decay
        doverlaps *= self.decay
        dq = dq_reading + dscores @ self.k
        dk = dk_reading + dk_writing + (doverlaps + doverlaps.mT) @ self.k + dscores.mT @ self.q
        return [self.joined(x) for x in (dq, dk, dv, dg, dbeta)], dstates[0]


def forward(tokens: Tokens, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output, and the state after the last token."""
    if state is None:
        state = tokens.zero_state()
    elif tokens.q.shape[2] == 1:
        return _step(tokens, state)
    batch, heads, length, value_dim = tokens.v.shape
    out = tokens.v.new_empty(batch, length, heads, value_dim).transpose(1, 2).detach()
    for span in tokens.spans():
        chunks = _Chunks(tokens, span)
        states, updates = chunks.sweep(state)
        out[:, :, span] = chunks.joined(chunks.entering * (chunks.q @ states[:-1]) + chunks.scores() @ updates)
        state = states[-1]
    return out, state


def _step(tokens: Tokens, state: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, g, beta = tokens.prepared(slice(1))
    state = g.exp() * state
    state = state.addcmul_(k.mT, beta * (v - k @ state))
    return (q @ state).to(tokens.v.dtype), state


def backward(grad: Tensor, tokens: Tokens) -> list[Tensor]:
    """The gradients of q, k, v, g and beta, in float32 or wider."""
    spans = list(tokens.spans())
    entering = [tokens.zero_state()]
    for span in spans[:-1]:
        states, _ = _Chunks(tokens, span).sweep(entering[-1])
        entering.append(states[-1].clone())

    dstate = tokens.zero_state()
    dq, dk, dv, dg, dbeta = (dstate.new_empty(x.shape) for x in (tokens.q, tokens.k, tokens.v, tokens.g, tokens.beta))
    for span in reversed(spans):
        parts, dstate = _Chunks(tokens, span).backward(tokens.real(grad, span), entering.pop(), dstate)
        span_dq, span_dk, dv[:, :, span], span_dg, span_dbeta = parts
        dq[:, :, span] = _key_head_gradient(span_dq, tokens.real(tokens.q, span), tokens.normalize)
        dk[:, :, span] = _key_head_gradient(span_dk, tokens.real(tokens.k, span), tokens.normalize)
        dg[:, :, span] = span_dg[..., 0]
        dbeta[:, :, span] = span_dbeta[..., 0]
    if tokens.normalize:
        dq *= dq.shape[3] ** -0.5
    if tokens.mask is not None:
        dg.masked_fill_(~tokens.mask[:, None], 0)
    return [dq, dk, dv, dg, dbeta]


def _key_head_gradient(grad: Tensor, x: Tensor, normalize: bool) -> Tensor:
    """The sum over the value heads that share x, taken back through its norm."""
    grad = grad.unflatten(1, (x.shape[1], -1)).sum(dim=2)
    if not normalize:
        return grad
    inverse_norm = _inverse_norm(x)
    unit = x * inverse_norm
    return inverse_norm * (grad - unit * _dot(grad, unit))
