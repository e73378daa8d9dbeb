"""The C back end. Its kernels sum in float32, and read weights in place in any stored format.

The source in kernels/ is compiled for each instruction set (build.py), over a small header of vector operations. Builds
may differ in the last bits. A kernel's work is split into tasks, and no sum's order depends on the split, so any number
of threads gives the same bits.

Decoding is limited by the memory's bandwidth, so each weight is fetched once and multiplied with every token of the
step. Prefill and training are limited by arithmetic, so there a panel of weights is rearranged in the processor's cache
for all the tokens. No whole matrix is ever converted.

What has no kernel goes to torch, as do large bfloat16 matmuls on a processor with AMX. Their bits can depend on the
number of threads.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...attention.scoring import AttentionInputs, Scoring
from ...core.activation import ACTIVATIONS, Gating
from ...core.bank import Bank, Takers
from ...core.places import KeyValues, Places
from ...core.precision import Rounding, allows_rounding, resolve_rounding
from ...core.recurrence import NgramHash
from ...core.selection import Selection
from ...quant.packed import Matrix, Packed
from ..portable import AdamWStep, Backend, DeltaInputs, Step
from ..portable.quantize import INT4_SCALE_CANDIDATES
from ..portable.streams import LEAST_SCORE
from . import arguments, attention, cached, recurrences
from .arguments import (
    DENSE_FORMATS,
    ceil_div,
    dense,
    empty,
    empty_heads,
    flat_rows,
    float_rows,
    floats,
    integers,
    readable,
    with_dense_rows,
)
from .launch import Kernels
from .layout import Fields
from .matmul import Input, Matmuls, as_input, choose_arithmetic, suits_amx
from .recording import current_recording

_THIN = 32  # columns, as of a LoRA matrix


class Cpu(Backend):
    name = "cpu"

    def __init__(self) -> None:
        self.kernels = Kernels()
        self.launch = self.kernels.launch
        self._matmuls = Matmuls(self.kernels)
        self._most_channels = self.kernels.constant("most_channels")
        self._most_scored_experts = self.kernels.constant("most_scored_experts")
        self._most_taps = self.kernels.constant("most_taps")
        self._longest_reach = self.kernels.constant("longest_reach")
        self._widest_delta_head = self.kernels.constant("delta_widest_head")
        # glibc keeps freed memory up to twice the largest block it has yet freed (if under 32 MiB). Free a large one,
        # or each layer's activations go back to the system, and the next layer spends a third of its time on faults.
        empty(31 << 20, dtype=torch.uint8)

    def describe(self) -> str:
        return f"cpu ({self.kernels.build}, {torch.get_num_threads()} threads)"

    def capture(self, step: Step, shared: dict[str, Any]) -> Step:
        return self.kernels.record(step)

    def exchange(self, write: Callable[..., None], shape: tuple[int, ...], x: Tensor, *others: Tensor) -> Tensor:
        recording = current_recording()
        if recording is None:
            return super().exchange(write, shape, x, *others)
        out = empty(*shape, dtype=x.dtype)
        recording.pause_for(partial(write, out, x, *others))
        return out

    # Rows

    def checked_indices(self, indices: Tensor, size: int, what: str, lowest: int = 0) -> Tensor:
        return indices if current_recording() else super().checked_indices(indices, size, what, lowest)

    def gather_rows(self, table: Matrix, ids: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
        if isinstance(table, Packed) and table.is_reordered:
            return super().gather_rows(table, ids, dtype, scale)
        out = empty(len(ids), table.shape[1])
        self._gather(table, 0, table.shape[0], ids, scale, out)
        return out.to(dtype)

    def gather_shards(self, shards: Sequence[Matrix], ids: Tensor, dtype: torch.dtype) -> Tensor:
        if any(isinstance(shard, Packed) and shard.is_reordered for shard in shards):
            return super().gather_shards(shards, ids, dtype)
        rows, width = shards[0].shape
        last = len(shards) - 1
        out = empty(len(ids), width)
        # A recording cannot know which shards its ids will be in.
        needed = range(len(shards)) if current_recording() else np.unique((ids.numpy() // rows).clip(0, last)).tolist()
        for index in needed:
            self._gather(shards[index], index * rows, last * rows + shards[last].shape[0], ids, 1.0, out)
        return out.to(dtype)

    def _gather(self, shard: Matrix, first: int, table_rows: int, ids: Tensor, scale: float, out: Tensor) -> None:
        self.launch(
            "gather_rows",
            shard=arguments.matrix(shard),
            first=first,
            shard_rows=shard.shape[0],
            table_rows=table_rows,
            width=shard.shape[1],
            ids=integers(ids),
            count=len(ids),
            scale=scale,
            out=out,
        )

    def scatter_rows(self, grad: Tensor, ids: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
        touched, places = ids.long().unique(return_inverse=True)  # only these rows are summed in float32
        sums = super().scatter_rows(grad, places, len(touched), dtype)
        return self.zeros((rows, grad.shape[1]), sums.dtype, sums).index_copy_(0, touched, sums)

    # Matmuls

    def matmul_input(self, x: Tensor) -> Input:
        return as_input(x)

    def matmul(
        self,
        x: Tensor | Input,
        matrix: Matrix,
        offsets: Tensor | None = None,
        *,
        bias: Tensor | None = None,
        scale: float = 1.0,
        into: Tensor | None = None,
        rounding: Rounding = "none",
    ) -> Tensor:
        input = as_input(x)
        x = input.x
        if offsets is not None and isinstance(matrix, Tensor) and 1 not in matrix.stride()[-2:]:
            # No kernel reads such a view, and one expert at a time is copied rather than all.
            return super().matmul(x, matrix, offsets, bias=bias, scale=scale, into=into)
        if rounding == "fast" and into is None and offsets is None and suits_amx(x, matrix):
            return super().matmul(x.bfloat16(), matrix, bias=bias, scale=scale).to(x.dtype)
        y = self._matmuls.multiply(input, matrix, rounding, into, offsets, bias, scale)
        return y.to(x.dtype) if into is None else y

    def outer(
        self,
        grad: Tensor | Input,
        x: Tensor,
        offsets: Tensor | None = None,
        *,
        into: Tensor | None = None,
        rounding: Rounding = "none",
    ) -> Tensor:
        grad = as_input(grad).narrowest() if self._uses_bf16(rounding) else as_input(grad).x
        if offsets is None:
            if into is None and x.shape[1] <= _THIN < grad.shape[1]:  # let the long side run along the lanes
                return self._matmuls.multiply(as_input(x.mT), grad.mT, rounding, None).mT.contiguous()
            return self._matmuls.multiply(as_input(grad.mT), x.mT, rounding, into)
        total = torch.zeros(len(offsets) - 1, grad.shape[1], x.shape[1], dtype=torch.float32, device="cpu")
        for expert, (start, stop) in enumerate(pairwise(offsets.tolist())):
            if stop > start:
                self.outer(grad[start:stop], x[start:stop], into=total[expert], rounding=rounding)
        return total

    def bank_dtype(self, matrix: Matrix) -> torch.dtype:
        """Reading the pairs is their whole cost. They are narrowed where their matrix's inputs are rounded anyway."""
        arithmetic = choose_arithmetic(matrix, resolve_rounding(allows_rounding(matrix)), self.kernels.has_bf16)
        return torch.float32 if arithmetic == "float32" else torch.bfloat16

    def add_updates(self, x: Tensor, banks: Sequence[Bank], takers: Takers, *outputs: Tensor) -> None:
        for bank, y in zip(banks, outputs, strict=True):
            wide = floats(y)
            self.launch(
                "add_update",
                **float_rows(x),
                a=dense(bank.a),
                b=dense(bank.b),
                experts=1 if takers.offsets is None else len(bank.a),
                ranks=len(bank.scales),
                outputs=y.shape[1],
                scales=bank.scales,
                starts=bank.starts,
                slot_count=len(bank.starts) - 1,
                slots=integers(takers.slots),
                tokens=takers.tokens,
                offsets=takers.offsets,
                y=wide,
            )
            if wide is not y:
                y.copy_(wide)

    def own_ranks(self, low_rank: Tensor, bank: Bank, slots: Tensor) -> Tensor:
        out = empty(*low_rank.shape)
        self.launch(
            "own_ranks",
            **float_rows(low_rank),
            heads=low_rank.shape[1],
            scales=bank.scales,
            starts=bank.starts,
            slot_count=len(bank.starts) - 1,
            slots=integers(slots),
            out=out,
        )
        return out.to(low_rank.dtype)

    def head_matmul(self, x: Tensor, matrix: Matrix, rows: slice, transposed: bool, rounding: Rounding) -> Tensor:
        """Heads are as experts, to which the rows of x are sorted. numpy makes the indices, which a replay keeps."""
        if isinstance(matrix, Packed) and matrix.is_reordered:
            return super().head_matmul(x, matrix, rows, transposed, rounding)
        tokens, heads, _ = x.shape

        def parts(stored: Tensor) -> Tensor:
            return stored.unflatten(0, (heads, -1))[:, rows]

        def swapped(table: Tensor, outer: int, inner: int) -> Tensor:
            if 1 in (outer, inner):
                return table
            order = np.arange(outer * inner, dtype=np.int64).reshape(outer, inner).T.flatten()
            return self.gather_rows(table, torch.from_numpy(order), table.dtype)

        stack = matrix.map(parts) if isinstance(matrix, Packed) else parts(matrix)
        offsets = torch.from_numpy(np.arange(heads + 1, dtype=np.int64) * tokens)
        by_head = swapped(x.flatten(0, 1), tokens, heads)
        y = self.matmul(by_head, stack.mT if transposed else stack, offsets, rounding=rounding)
        return swapped(y, heads, tokens).view(tokens, heads, y.shape[1]).detach()

    def quantize(self, blocks: Tensor, format: str) -> tuple[Tensor, Tensor]:
        packed = Packed.empty(blocks.shape, format, blocks.device)
        assert packed.scales is not None
        self.launch(
            "quantize",
            values=dense(blocks),
            blocks=len(blocks),
            format=format,
            scale_candidates=torch.tensor(INT4_SCALE_CANDIDATES, dtype=torch.float32, device="cpu"),
            candidate_count=len(INT4_SCALE_CANDIDATES),
            codes=packed.blocks,
            scales=packed.scales,
        )
        return packed.blocks[:, 0], packed.scales[:, 0].view(torch.float16)

    def nearest_grid(
        self,
        values: Tensor,
        costs: Tensor,
        feedback: Tensor | None,
        scales: Tensor,
        offsets: Tensor,
        low: int,
        high: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        group, count = values.shape
        codes, best_scales, best_offsets = empty(group, count), empty(count), empty(count)
        self.launch(
            "nearest_grid",
            values=floats(values),
            costs=floats(costs),
            feedback=None if feedback is None else floats(feedback),
            scales=floats(scales),
            offsets=floats(offsets),
            group=group,
            count=count,
            scale_tries=len(scales),
            offset_tries=len(offsets),
            low=low,
            high=high,
            codes=codes,
            best_scales=best_scales,
            best_offsets=best_offsets,
        )
        return codes, best_scales, best_offsets

    # Element by element

    def zeros(self, shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
        return empty(*shape, dtype=dtype).zero_()  # in huge pages, which take far fewer faults

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if x.dtype == dtype:
            return x
        outermost_first = sorted(range(x.dim()), key=x.stride, reverse=True)
        stored = empty(*(x.shape[axis] for axis in outermost_first), dtype=dtype)
        return stored.permute([outermost_first.index(axis) for axis in range(x.dim())]).detach().copy_(x)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        out = empty(*x.shape)
        self.launch("add", x=floats(x), y=floats(y), count=x.numel(), out=out)
        return out.to(x.dtype)

    def multiply(self, x: Tensor, y: Tensor | float) -> Tensor:
        out = empty(*x.shape)
        self.launch("multiply", **float_rows(x), **_factor_arguments(y, x.shape), out=out)
        return out.to(x.dtype)

    def sigmoid(self, x: Tensor) -> Tensor:
        out = empty(*x.shape)
        self.launch("sigmoid", **float_rows(x), out=out)
        return out.to(x.dtype)

    def silu(self, x: Tensor, scale: float) -> Tensor:
        out = empty(*x.shape)
        self.launch("silu", **float_rows(x), scale=scale, out=out)
        return out.to(x.dtype)

    def log_decay(self, x: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
        out = empty(*x.shape)
        self.launch("log_decay", **float_rows(x), log_rate=dense(log_rate), bias=dense(bias), out=out)
        return out

    def softcap(self, x: Tensor, cap: float) -> Tensor:
        out = empty(*x.shape)
        self.launch("softcap", x=floats(x), count=x.numel(), cap=cap, out=out)
        return out.to(x.dtype)

    def gate(self, gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
        out = empty(*gate.shape)
        self.launch("gated", **_gate_arguments(gate, up, gating), grad=None, out=out, up_grad=None)
        return out.to(gate.dtype)

    def gate_backward(self, grad: Tensor, gate: Tensor, up: Tensor, gating: Gating) -> tuple[Tensor, Tensor]:
        dgate = empty(*gate.shape)
        dup = empty(*gate.shape)
        self.launch("gated", **_gate_arguments(gate, up, gating), grad=floats(grad), out=dgate, up_grad=dup)
        return dgate.to(gate.dtype), dup.to(gate.dtype)

    # The optimiser

    def adamw(
        self, weight: Tensor, low: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: AdamWStep
    ) -> None:
        state = {"weight": weight, "low": low, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        if grad.dtype != torch.bfloat16 or not all(tensor.is_contiguous() for tensor in state.values()):
            return super().adamw(weight, low, grad, exp_avg, exp_avg_sq, step)
        self.launch("adamw", **state, grad=grad, count=weight.numel(), **step._asdict())
        torch.autograd.graph.increment_version(weight)  # as torch's own writes do

    def squared_norm(self, x: Tensor) -> Tensor:
        parts = empty(ceil_div(x.numel(), self.kernels.constant("norm_chunk")))
        self.launch("squared_norm", x=dense(x), count=x.numel(), parts=parts)
        return parts.double().sum().float()

    # Row by row

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float, offset: float, round_first: bool) -> Tensor:
        if round_first and x.dtype != torch.float32:
            return super().rms_norm(x, weight, eps, offset, round_first)
        return self._norm(x, weight, eps, offset, grad=None)

    def rms_norm_backward(self, grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
        return self._norm(x, weight, eps, offset, floats(grad))

    def _norm(self, x: Tensor, weight: Tensor | None, eps: float, offset: float, grad: Tensor | None) -> Tensor:
        out = empty(*x.shape)
        gains = {"weight": dense(weight), "streams": x.shape[1] if x.dim() == 3 else 1, "offset": offset}
        self.launch("rms_norm", **float_rows(x), **gains, eps=eps, grad=grad, out=out)
        return out.to(x.dtype)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        out = empty(*x.shape)
        self.launch("layer_norm", **float_rows(x), weight=dense(weight), bias=dense(bias), eps=eps, out=out)
        return out.to(x.dtype)

    def rope_table(
        self, positions: Tensor, frequencies: Tensor, amplitude: float, growth: float, period: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        cos = empty(*positions.shape, len(frequencies))
        sin = empty(*positions.shape, len(frequencies))
        self.launch(
            "rope_table",
            positions=integers(positions),
            frequencies=floats(frequencies),
            count=positions.numel(),
            pairs=len(frequencies),
            amplitude=amplitude,
            growth=growth,
            period=max(int(period), 1),
            cos=cos,
            sin=sin,
        )
        return cos, sin

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        batch, heads, length, dim = x.shape
        source = with_dense_rows(x.float())
        out = empty_heads(*x.shape)
        self.launch(
            "rotate",
            x=source,
            batch_stride=source.stride(0),
            head_stride=source.stride(1),
            position_stride=source.stride(2),
            batch=batch,
            heads=heads,
            length=length,
            dim=dim,
            pairs=cos.shape[2],
            cos=floats(cos),
            sin=floats(sin),
            table_batch=cos.shape[0],
            out=out,
        )
        return out.to(x.dtype)

    def append_rotated(self, still: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        batch, heads, length, channels = still.shape
        out = empty_heads(batch, heads, length, channels + x.shape[3])
        self.launch(
            "append_rotated",
            still=arguments.heads(still.float()),
            x=arguments.heads(x.float()),
            batch=batch,
            heads=heads,
            length=length,
            channels=channels,
            pairs=cos.shape[2],
            interleaved=bool(interleaved),
            cos=floats(cos),
            sin=floats(sin),
            table_batch=cos.shape[0],
            out=out,
        )
        return out.to(x.dtype)

    def cross_entropy(self, logits: Tensor, labels: Tensor, softcap: float | None) -> Tensor:
        rows, width = logits.shape
        wide = floats(logits)
        losses = empty(rows)
        self.launch(
            "cross_entropy",
            logits=wide,
            labels=integers(labels),
            rows=rows,
            width=width,
            cap=softcap or 0,
            losses=losses,
        )
        if wide is not logits:
            logits.copy_(wide)
        return losses

    # Several residual streams

    def copy_streams(self, x: Tensor, count: int) -> Tensor:
        out = empty(len(x), count, x.shape[1])
        self.launch("copy_streams", s=_streams(out.shape, out), x=floats(x))
        return out.to(x.dtype)

    def stream_norm(self, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        return self._norm(x, weight, eps, offset, grad=None)

    def read_streams(self, x: Tensor, logits: Tensor) -> Tensor:
        out = empty(len(x), x.shape[2])
        self.launch("read_streams", s=_streams(x.shape, out), x=floats(x), logits=floats(logits))
        return out.to(x.dtype)

    def write_streams(self, x: Tensor, y: Tensor, logits: Tensor) -> Tensor:
        out = empty(*x.shape)
        self.launch("write_streams", s=_streams(x.shape, out), x=floats(x), y=floats(y), logits=floats(logits))
        return out.to(x.dtype)

    def gate_streams(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = empty(*q.shape)
        self.launch(
            "gate_streams", s=_streams(q.shape, out), q=floats(q), k=floats(k), v=floats(v), least_score=LEAST_SCORE
        )
        return out.to(q.dtype)

    # Experts

    def route(self, logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
        tokens, experts = logits.shape
        weights = empty(tokens, k)
        chosen = empty(tokens, k, dtype=torch.int64)
        self.launch(
            "route",
            logits=floats(logits),
            tokens=tokens,
            experts=experts,
            k=k,
            renormalize=bool(renormalize),
            weights=weights,
            chosen=chosen,
        )
        return weights.to(logits.dtype), chosen

    def sigmoid_route(
        self, logits: Tensor, bias: Tensor, selection: Selection, renormalize: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        tokens, experts = logits.shape
        if experts > self._most_scored_experts:
            return super().sigmoid_route(logits, bias, selection, renormalize, scale)
        weights = empty(tokens, selection.k)
        chosen = empty(tokens, selection.k, dtype=torch.int64)
        self.launch(
            "sigmoid_route",
            logits=floats(logits),
            bias=floats(bias),
            tokens=tokens,
            experts=experts,
            **selection._asdict(),
            renormalize=bool(renormalize),
            scale=scale,
            weights=weights,
            chosen=chosen,
        )
        return weights.to(logits.dtype), chosen

    def group(self, experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
        tokens = empty(experts.numel(), dtype=torch.int64)
        slots = empty(*experts.shape, dtype=torch.int64)
        offsets = empty(count + 1, dtype=torch.int64)
        self.launch(
            "group",
            chosen=integers(experts),
            choices=experts.numel(),
            k=experts.shape[1],
            experts=count,
            tokens=tokens,
            slots=slots,
            offsets=offsets,
        )
        return tokens, slots, offsets

    def combine(self, rows: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
        tokens, k = slots.shape
        width = rows.shape[1]
        out = empty(tokens, width)
        self.launch(
            "combine", rows=floats(rows), slots=slots, weights=floats(weights), tokens=tokens, k=k, width=width, out=out
        )
        return out.to(rows.dtype)

    # Attention. Heads too wide for the kernels' scratch space go to the portable code.

    def finite_attention(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        q, v = inputs.q, inputs.v
        if max(q.shape[3], v.shape[3]) > self._most_channels:
            return super().finite_attention(inputs)
        out = empty_heads(*q.shape[:3] + v.shape[3:])
        lse = empty(*q.shape[:3])
        self.launch("attention", attention=self._attention_fields(inputs, out), lse=lse)
        return out.to(q.dtype), lse

    def attention_backward(self, grad: Tensor, inputs: AttentionInputs, out: Tensor, lse: Tensor) -> Sequence[Tensor]:
        if max(inputs.q.shape[3], inputs.v.shape[3]) > self._most_channels:
            return super().attention_backward(grad, inputs, out, lse)
        grads = attention.backward(self.kernels, self._attention_fields(inputs, out), grad, lse)
        return [x.to(inputs.q.dtype) for x in grads]

    def _attention_fields(self, inputs: AttentionInputs, out: Tensor) -> Fields:
        q, k, v, sinks, starts, mask, scoring, rounding = inputs
        pairs = self._uses_bf16(rounding)
        return attention.shared_arguments(q, k, v, out, scoring, pairs=pairs, sinks=sinks, starts=starts, mask=mask)

    def store(self, k: Tensor, v: Tensor, held: KeyValues, places: Places) -> None:
        cached.store(self.kernels, k, v, held, places)

    def cached_attention(
        self, q: Tensor, held: KeyValues, places: Places, sinks: Tensor | None, scoring: Scoring, rounding: Rounding
    ) -> Tensor:
        if q.shape[2] > self._most_channels and any(length > 1 for _, length in places.shapes):
            return super().cached_attention(q, held, places, sinks, scoring, rounding)
        return cached.attend(self.kernels, q, held, places, sinks, scoring, self._uses_bf16(rounding)).to(q.dtype)

    def store_keys(self, k: Tensor, held: KeyValues, places: Places, block: int = 1) -> None:
        cached.store(self.kernels, k, None, held, places, block)

    def block_means(
        self, index: KeyValues, places: Places, positions: Tensor, block: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        if index.keys.shape[3] > self._most_channels:
            return super().block_means(index, places, positions, block, dtype)
        means, firsts = cached.block_means(self.kernels, index, places, positions, block)
        return means.to(dtype), firsts

    def choose_keys(self, q: Tensor, *arguments: Any) -> Tensor:
        if q.shape[2] > self._most_channels:
            return super().choose_keys(q, *arguments)
        return cached.choose(self.kernels, q, *arguments)

    def listed_attention(self, q: Tensor, held: KeyValues, *arguments: Any) -> tuple[Tensor, Tensor]:
        places, listed, sinks, scoring, rounding = arguments
        if listed.shape[1] > 1 or max(q.shape[2], held.values.shape[3]) > self._most_channels:  # or a list a head
            return super().listed_attention(q, held, *arguments)
        pairs = self._uses_bf16(rounding)
        out, lse = cached.attend_to_listed(self.kernels, q, held, places, listed[:, 0], sinks, scoring, pairs)
        return out.to(q.dtype), lse

    def sample(self, logits: Tensor, draws: np.ndarray) -> Tensor:
        rows, vocabulary = logits.shape
        is_greedy = not np.count_nonzero(draws["temperature"])
        if is_greedy and rows == 1 and logits.dtype == torch.float32:  # this takes less time than preparing a launch
            row = logits.numpy(force=True)[0]
            token = row.argmax()  # or the first NaN
            return torch.from_numpy(np.array([[token], [math.isfinite(row[token])]], np.int64))
        out = empty(2, rows, dtype=torch.int64)
        space = None if is_greedy else empty(rows, 2, vocabulary)
        settings = torch.from_numpy(np.ascontiguousarray(draws).view(np.uint8))
        self.launch("sample", **float_rows(logits), draws=settings, space=space, out=out)
        return out

    def _uses_bf16(self, rounding: Rounding) -> bool:
        return rounding == "fast" and self.kernels.has_bf16

    # Recurrences. Sizes beyond the kernels' scratch space go to the portable code.

    def causal_conv(
        self, x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None, dilation: int = 1
    ) -> Tensor:
        if self._is_too_long(weight, dilation):
            return super().causal_conv(x, weight, starts, mask, dilation)
        sequences = recurrences.uncached(x, starts, mask)
        return recurrences.convolve(self.kernels, x.float(), weight, dilation, sequences).to(x.dtype)

    def causal_conv_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None, dilation: int = 1
    ) -> tuple[Tensor, Tensor]:
        channels, taps = weight.shape
        if self._is_too_long(weight, dilation) or not grad.numel():  # an empty gradient would seem absent
            return super().causal_conv_backward(grad, x, weight, starts, mask, dilation)
        each_entry = empty(x.shape[0], taps * channels)
        sequences = recurrences.uncached(x, starts, mask)
        dx = recurrences.convolve(
            self.kernels, self.cast(x, torch.float32), weight, dilation, sequences, grad, each_entry
        )
        return dx.to(grad.dtype), self.sum_rows(each_entry).view(taps, channels).mT.to(weight.dtype)

    def cached_causal_conv(
        self, x: Tensor, weight: Tensor, windows: Tensor, places: Places, dilation: int = 1
    ) -> Tensor:
        if self._is_too_long(weight, dilation):
            return super().cached_causal_conv(x, weight, windows, places, dilation)
        sequences = recurrences.cached(x, windows, places)
        return recurrences.convolve(self.kernels, x.float(), weight, dilation, sequences).to(x.dtype)

    def _is_too_long(self, weight: Tensor, dilation: int) -> bool:
        taps = weight.shape[1]
        return taps > self._most_taps or (taps - 1) * dilation > self._longest_reach

    def hash_ngrams(self, ids: Tensor, hashing: NgramHash, starts: Tensor | None, mask: Tensor | None) -> Tensor:
        return recurrences.hash_ngrams(self.kernels, ids, hashing, recurrences.uncached(ids[..., None], starts, mask))

    def cached_hash_ngrams(self, ids: Tensor, hashing: NgramHash, windows: Tensor, places: Places) -> Tensor:
        sequences = recurrences.cached(ids[..., None], windows.view(torch.float32), places)
        return recurrences.hash_ngrams(self.kernels, ids, hashing, sequences)

    def gated_delta(self, inputs: DeltaInputs, starts: Tensor | None, mask: Tensor | None) -> Tensor:
        if self._is_too_wide(inputs):
            return super().gated_delta(inputs, starts, mask)
        return recurrences.delta_forward(self.kernels, inputs, recurrences.uncached(inputs.v, starts, mask))

    def gated_delta_backward(
        self, grad: Tensor, inputs: DeltaInputs, starts: Tensor | None, mask: Tensor | None
    ) -> list[Tensor]:
        if self._is_too_wide(inputs):
            return super().gated_delta_backward(grad, inputs, starts, mask)
        return recurrences.delta_backward(self.kernels, grad, inputs, recurrences.uncached(inputs.v, starts, mask))

    def cached_gated_delta(self, inputs: DeltaInputs, states: Tensor, places: Places) -> Tensor:
        if self._is_too_wide(inputs):
            return super().cached_gated_delta(inputs, states, places)
        return recurrences.delta_forward(self.kernels, inputs, recurrences.cached(inputs.v, states, places))

    def _is_too_wide(self, inputs: DeltaInputs) -> bool:
        return max(inputs.k.shape[3], inputs.v.shape[3]) > self._widest_delta_head


def _streams(shape: torch.Size, out: Tensor) -> Fields:
    """`Streams` in streams.c."""
    tokens, streams, width = shape
    return {"tokens": tokens, "streams": streams, "width": width, "out": out}


def _factor_arguments(y: Tensor | float, shape: torch.Size) -> Fields:
    if not isinstance(y, Tensor):
        return {"y": dense(None), "y_row_stride": 0, "y_step": 0, "factor": y}
    rows = flat_rows(readable(y).expand(shape))
    if rows.stride(1) > 1:
        rows = with_dense_rows(rows)
    stored = {"data": rows, "format": DENSE_FORMATS[rows.dtype]}
    return {"y": stored, "y_row_stride": rows.stride(0), "y_step": min(rows.stride(1), 1), "factor": 1}


def _gate_arguments(gate: Tensor, up: Tensor, gating: Gating) -> Fields:
    gate = readable(gate)
    up = up.to(gate.dtype)
    if gate.stride() != up.stride():
        gate = gate.contiguous()
        up = up.contiguous()
    return {
        "gate": gate,
        "up": up,
        "format": DENSE_FORMATS[gate.dtype],
        "rows": gate.shape[0],
        "width": gate.shape[1],
        "row_stride": gate.stride(0),
        "step": gate.stride(1),
        "activation": ACTIVATIONS.index(gating.activation),
        "alpha": gating.alpha,
        "limit": gating.limit,
    }
