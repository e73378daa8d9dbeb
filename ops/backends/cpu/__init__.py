"""The C back end. Its kernels compute in float32, and read weights in place in any stored format."""

import functools
from itertools import pairwise

import torch
from torch import Tensor

from ...activation import ACTIVATIONS, Gating
from ...packed import Matrix, Packed
from ...precision import Rounding
from ...scoring import Scoring
from ..portable import Backend, Step
from ..portable.quantize import INT4_REACHES
from . import arguments, matmul
from .arguments import Arguments, dense, empty, empty_heads, floats, heads, integers, with_dense_rows
from .launch import Kernels


class Cpu(Backend):
    name = "cpu"

    def __init__(self) -> None:
        self.kernels = Kernels()
        self.launch = self.kernels.launch
        self._most_channels = self.kernels.constant("most_channels")
        self._split_keys = self.kernels.constant("split_keys")
        # glibc keeps freed memory up to twice the largest block it has yet freed (if under 32 MiB). Free a large one,
        # or each layer's activations go back to the system, and the next layer spends a third of its time on faults.
        empty(31 << 20, dtype=torch.uint8)

    def describe(self) -> str:
        return f"cpu ({self.kernels.build}, {torch.get_num_threads()} threads)"

    def capture(self, step: Step) -> Step:
        return self.kernels.record(step)

    # Rows

    def checked_indices(self, indices: Tensor, size: int, what: str, lowest: int = 0) -> Tensor:
        return indices if self.kernels.is_recording else super().checked_indices(indices, size, what, lowest)

    def gather_rows(self, table: Matrix, ids: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
        out = empty(ids.shape[0], table.shape[1])
        self.launch(
            "gather_rows", *arguments.matrix(table), *table.shape, integers(ids), ids.shape[0], float(scale), out
        )
        return out.to(dtype)

    def scatter_rows(self, grad: Tensor, ids: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
        touched, places = ids.long().unique(return_inverse=True)  # only these rows are summed in float32
        sums = super().scatter_rows(grad, places, len(touched), dtype)
        return sums.new_zeros(rows, grad.shape[1]).index_copy_(0, touched, sums)

    # Products

    def matmul(
        self,
        x: Tensor,
        matrix: Matrix,
        offsets: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        scale: float = 1.0,
        into: Tensor | None = None,
        rounding: Rounding = "none",
    ) -> Tensor:
        if not isinstance(matrix, Packed) and 1 not in matrix.stride()[-2:] and offsets is not None:
            # No kernel reads such a view, and one expert at a time is copied rather than all.
            return super().matmul(x, matrix, offsets, bias=bias, scale=scale, into=into)
        exact = rounding == "none"
        if not exact and into is None and offsets is None and matmul.suits_amx(x, matrix):
            return super().matmul(x.bfloat16(), matrix, bias=bias, scale=scale).to(x.dtype)
        y = empty(x.shape[0], matrix.shape[-2]) if into is None else floats(into)
        matmul.matmul(self.kernels, x, matrix, offsets, bias, scale, y, into is not None, exact)
        if into is None:
            return y.to(x.dtype)
        return into if y is into else into.copy_(y)

    def outer(
        self,
        grad: Tensor,
        x: Tensor,
        offsets: Tensor | None = None,
        *,
        into: Tensor | None = None,
        rounding: Rounding = "none",
    ) -> Tensor:
        if offsets is None:
            if into is None and x.shape[1] <= 32 < grad.shape[1]:  # LoRA's B: let the long side run along the lanes
                return self.matmul(x.float().mT, grad.mT).mT.contiguous()
            return self.matmul(grad.float().mT, x.mT, into=into)
        total = torch.zeros(len(offsets) - 1, grad.shape[1], x.shape[1], dtype=torch.float32, device="cpu")
        for expert, (start, stop) in enumerate(pairwise(offsets.tolist())):
            if stop > start:
                self.outer(grad[start:stop], x[start:stop], into=total[expert])
        return total

    def quantize(self, blocks: Tensor, format: str) -> tuple[Tensor, Tensor]:
        packed = Packed.empty(blocks.shape, format, blocks.device)
        reaches = torch.tensor(INT4_REACHES, dtype=torch.float32, device="cpu")
        settings = len(blocks), arguments.FORMATS[format], reaches, len(reaches)
        self.launch("quantize", *dense(blocks), *settings, packed.blocks, packed.scales)
        return packed.blocks[:, 0], packed.scales[:, 0].view(torch.float16)

    # Element by element

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        out = empty(*x.shape)
        self.launch("add", floats(x), floats(y), out, x.numel())
        return out.to(x.dtype)

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        out = empty(*x.shape)
        self.launch("softcap", floats(x), out, x.numel(), float(cap))
        return out.to(x.dtype)

    def gate(self, gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
        out = empty(*gate.shape)
        self.launch("gated", *_gate_arguments(gate, up, gating), None, out, None)
        return out.to(gate.dtype)

    def gate_backward(self, grad: Tensor, gate: Tensor, up: Tensor, gating: Gating) -> tuple[Tensor, Tensor]:
        dgate, dup = empty(*gate.shape), empty(*gate.shape)
        self.launch("gated", *_gate_arguments(gate, up, gating), floats(grad), dgate, dup)
        return dgate.to(gate.dtype), dup.to(gate.dtype)

    # Row by row

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, offset: float, round_first: bool) -> Tensor:
        if round_first and x.dtype != torch.float32:
            return super().rms_norm(x, weight, eps, offset, round_first)
        out = empty(*x.shape)
        self.launch("rms_norm", floats(x), *dense(weight), *x.shape, float(eps), float(offset), None, out)
        return out.to(x.dtype)

    def rms_norm_backward(self, grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        dx = empty(*x.shape)
        self.launch("rms_norm", floats(x), *dense(weight), *x.shape, float(eps), float(offset), floats(grad), dx)
        return dx.to(x.dtype)

    def rope_table(
        self, positions: Tensor, frequencies: Tensor, amplitude: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        pairs = frequencies.shape[0]
        cos, sin = empty(*positions.shape, pairs), empty(*positions.shape, pairs)
        self.launch(
            "rope_table", integers(positions), floats(frequencies), positions.numel(), pairs, float(amplitude), cos, sin
        )
        return cos, sin

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        source, out = with_dense_rows(x.float()), empty_heads(*x.shape)
        shape = *x.shape[:3], cos.shape[2]
        self.launch("rotate", source, *source.stride()[:3], *shape, floats(cos), floats(sin), cos.shape[0], out)
        return out.to(x.dtype)

    def cross_entropy(self, logits: Tensor, labels: Tensor, softcap: float | None) -> Tensor:
        wide, losses = floats(logits), empty(logits.shape[0])
        self.launch("cross_entropy", wide, integers(labels), *logits.shape, float(softcap or 0), losses)
        if wide is not logits:
            logits.copy_(wide)
        return losses

    # Experts

    def route(self, logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        weights, experts = empty(logits.shape[0], k), empty(logits.shape[0], k, dtype=torch.int64)
        self.launch("route", floats(logits), *logits.shape, k, bool(renormalize), weights, experts)
        return weights.to(logits.dtype), experts

    def group(self, experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        tokens, slots, offsets = (
            empty(*shape, dtype=torch.int64) for shape in ((experts.numel(),), experts.shape, (count + 1,))
        )
        self.launch("group", integers(experts), experts.numel(), experts.shape[1], count, tokens, slots, offsets)
        return tokens, slots, offsets

    def combine(self, rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        out = empty(slots.shape[0], rows.shape[1])
        self.launch("combine", floats(rows), slots, floats(weights), *slots.shape, rows.shape[1], out)
        return out.to(rows.dtype)

    # Attention. Heads too wide for the kernels' scratch space go to the portable code.

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        starts: Tensor | None,
        mask: Tensor | None,
        scoring: Scoring,
        rounding: Rounding = "none",
    ) -> tuple[Tensor, Tensor]:
        if max(q.shape[3], v.shape[3]) > self._most_channels:
            return super().attention(q, k, v, sinks, starts, mask, scoring)
        out, lse = empty_heads(*q.shape[:3] + v.shape[3:]), empty(*q.shape[:3])
        self.launch("attention", *_attention_arguments(q, k, v, out, scoring, sinks, None, starts, mask), lse)
        return out.to(q.dtype), lse

    def attention_backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        starts: Tensor | None,
        mask: Tensor | None,
        scoring: Scoring,
        rounding: Rounding = "none",
    ) -> tuple[Tensor, Tensor, Tensor]:
        if max(q.shape[3], v.shape[3]) > self._most_channels:
            return super().attention_backward(grad, q, k, v, out, lse, starts, mask, scoring)
        batch, kv_heads, keys, _ = k.shape
        dq = empty_heads(*q.shape)
        # One for each query head, so that heads can run side by side; 16 channels make a tile.
        dk, dv = (
            empty(batch, kv_heads, q.shape[1] // kv_heads, keys, -(-x.shape[3] // 16) * 16).zero_() for x in (k, v)
        )
        shared = _attention_arguments(q, k, v, out.float(), scoring, None, None, starts, mask)
        self.launch("attention_backward", *shared, floats(lse), *heads(grad.float()), *heads(dq), dk, dv)
        dk, dv = (functools.reduce(torch.add, d[..., : x.shape[3]].unbind(2)) for d, x in ((dk, k), (dv, v)))
        return dq.to(q.dtype), dk.to(q.dtype), dv.to(q.dtype)

    def store(self, k: Tensor, v: Tensor, keys: Tensor, values: Tensor, positions: Tensor, rows: Tensor | None) -> None:
        tensors = *heads(k.float()), *heads(v.float()), *heads(keys), *heads(values)
        return self.launch(
            "store", *tensors, integers(positions), integers(rows), keys.shape[0], *k.shape[:3], *keys.shape[2:]
        )

    def cached_attention(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        positions: Tensor,
        rows: Tensor | None,
        sinks: Tensor | None,
        scoring: Scoring,
    ) -> Tensor:
        batch, query_heads, length, dim = q.shape
        if length != 1 and dim > self._most_channels:
            return super().cached_attention(q, keys, values, positions, rows, sinks, scoring)
        out = empty_heads(*q.shape)
        shared = _attention_arguments(q, keys, values, out, scoring, sinks, positions, None, None, rows)
        if length == 1:
            splits = -(-keys.shape[2] // self._split_keys)
            partials = empty(batch, query_heads, splits, dim + 2)
            self.launch("attend_splits", *shared, partials, splits)
            self.launch("merge_splits", *shared, partials, splits)
        else:
            self.launch("attention", *shared, None)
        return out.to(q.dtype)


def _gate_arguments(gate: Tensor, up: Tensor, gating: Gating) -> Arguments:
    gate, up = gate.float(), up.float()
    if gate.stride() != up.stride():
        gate, up = gate.contiguous(), up.contiguous()
    constants = ACTIVATIONS.index(gating.activation), float(gating.alpha), float(gating.limit)
    return gate, up, *gate.shape, *gate.stride(), *constants


def _attention_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    scoring: Scoring,
    sinks: Tensor | None,
    positions: Tensor | None,
    starts: Tensor | None,
    mask: Tensor | None,
    rows: Tensor | None = None,
) -> Arguments:
    batch, query_heads, length, dim = q.shape
    return (
        *(*heads(q.float()), *heads(k), *heads(v), *heads(out)),
        *(batch, query_heads, k.shape[1], length, k.shape[2], dim, v.shape[3]),
        *(float(scoring.scale), float(scoring.softcap or 0), scoring.window, *dense(sinks)),
        *(integers(positions), integers(starts), None if mask is None else mask.contiguous()),
        *(integers(rows), k.shape[0]),
    )
