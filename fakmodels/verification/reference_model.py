"""A decoder's stages, rebuilt from its spec and `ops.reference` on the CPU. Only the weights come from the model.

A stage takes every trace's input twice, as the rows of one batch, so each matrix is unpacked once. The first copies
run in float32. The second copies are rounded wherever their trace was entitled to round, which measures how far
that rounding alone moves this stage of this model.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from .. import ops
from ..decoder import Decoder
from ..layers.matrices import Matrices
from ..ops import reference
from ..spec import AttentionSpec, FFNSpec, MoESpec, NormSpec
from .traces import STEPS, Trace

_HEAD_ROWS = 8192  # at a time
_QUERIES = 256  # at a time
_INTEGER_TOLERANCE = 0.02


def tolerance(trace: Trace) -> float:
    """What any stage may be off by, on top of the rounding that is measured for it."""
    in_float32 = 1e-4 * max(1, len(trace.states[0]) / 256)  # RoPE's float32 angles coarsen with the position
    in_16_bits = 2 * torch.finfo(torch.bfloat16 if trace.bfloat16_inputs else trace.activations).eps
    in_8_bits = _INTEGER_TOLERANCE if trace.integer_formats else 0.0
    return max(in_float32, in_16_bits, in_8_bits)


class ReferenceModel:
    def __init__(self, model: Decoder, traces: Sequence[Trace]) -> None:
        self.model = model
        self.spec = model.spec
        self.traces = traces

    def embedding(self, ids: Tensor) -> Tensor:
        rows = reference.embedding(ids[0], _on_cpu(self.model.model.embed_tokens.matrix()), dtype=torch.float32)
        scales = [torch.tensor(self.spec.embedding_scale, dtype=trace.weights) for trace in self.traces]
        return self._rounded(torch.stack([rows * scale for scale in scales * 2]))

    def layer(self, index: int) -> Tensor:
        spec = self.spec.layers[index]
        x = self._inputs(index)
        block: Any = self.model.model.layers[index]

        def norm(name: str, x: Tensor) -> Tensor:
            return self._norm(x, getattr(block, f"{name}_layernorm").weight, self.spec.norm)

        def attention(x: Tensor) -> Tensor:
            return self._attention(x, block.self_attn, spec.attention)

        def ffn(x: Tensor) -> Tensor:
            if isinstance(spec.ffn, MoESpec):
                return self._moe(x, block.mlp, spec.ffn, index)
            return self._ffn(x, block.mlp, spec.ffn)

        match spec.residual:
            case "pre":
                x = self._rounded(x + attention(norm("input", x)))
                x = x + ffn(norm("post_attention", x))
            case "post":
                x = self._rounded(x + norm("post_attention", attention(x)))
                x = x + norm("post_feedforward", ffn(x))
            case "sandwich":
                x = self._rounded(x + norm("post_attention", attention(norm("input", x))))
                x = x + norm("post_feedforward", ffn(norm("pre_feedforward", x)))
            case "parallel":
                x = x + attention(norm("input", x)) + ffn(norm("input", x))
        return self._rounded(x)

    def logits(self) -> Tensor:
        x = self._norm(self._inputs(-1)[:, -STEPS:], self.model.model.norm.weight, self.spec.norm)
        head = _weight(self.model.lm_head)
        pieces = []
        for start in range(0, self.spec.vocab_size, _HEAD_ROWS):
            rows = slice(start, start + _HEAD_ROWS)
            lora = None
            if head.lora:
                lora_a, lora_b, scale = head.lora
                lora = lora_a, lora_b[rows], scale
            pieces.append(self._linear(x, ops.Weight(head.base[rows], lora=lora)))
        logits = torch.cat(pieces, dim=2)
        cap = self.spec.logit_softcap
        return reference.softcap(logits, cap) if cap else logits

    def _attention(self, x: Tensor, module: Any, spec: AttentionSpec) -> Tensor:
        def heads_of(projection: Matrices) -> Tensor:
            projected = self._linear(x, _weight(projection))
            return rearrange(projected, "copy token (head dim) -> copy head token dim", dim=spec.head_dim)

        q = heads_of(module.q_proj)
        k = heads_of(module.k_proj)
        v = heads_of(module.v_proj)
        if spec.qk_norm:
            q = self._norm(q, module.q_norm.weight, spec.qk_norm)
            k = self._norm(k, module.k_norm.weight, spec.qk_norm)
        if spec.rope:
            table = reference.rope_table(spec.rope, torch.arange(x.shape[1])[None])
            q, k = (self._rounded(reference.rope(heads, *table)) for heads in (q, k))
        q, k, v = (self._in_bfloat16(heads) for heads in (q, k, v))
        k, v = (self._second_copies(heads, lambda trace, row: row.to(trace.cache)) for heads in (k, v))
        options = {"sinks": _on_cpu(module.sinks), "window": spec.window, "softcap": spec.softcap, "scale": spec.scale}
        pieces = [
            reference.attention(q[:, :, stop - _QUERIES : stop], k[:, :, :stop], v[:, :, :stop], **options)
            for stop in range(_QUERIES, x.shape[1] + _QUERIES, _QUERIES)
        ]
        out = rearrange(self._rounded(torch.cat(pieces, dim=2)), "copy head token dim -> copy token (head dim)")
        return self._linear(out, _weight(module.o_proj))

    def _ffn(self, x: Tensor, module: Any, spec: FFNSpec) -> Tensor:
        gate = self._linear(x, _weight(module.gate_proj))
        up = self._linear(x, _weight(module.up_proj))
        hidden = reference.gated_activation(gate, up, activation=spec.activation, alpha=spec.alpha, limit=spec.limit)
        return self._linear(self._rounded(hidden), _weight(module.down_proj))

    def _moe(self, x: Tensor, module: Any, spec: MoESpec, index: int) -> Tensor:
        logits = self._linear(x, _weight(getattr(module, spec.router_name)))
        chosen = []
        for trace, row in zip(self.traces, logits, strict=False):
            # Rounding may settle a near tie either way, so the trace's own choices get a head start of that size.
            lead = 4 * tolerance(trace) * row.abs().amax(dim=1, keepdim=True).expand(-1, spec.k)
            favoured = row.scatter_add(1, trace.experts[index], lead) if index in trace.experts else row
            _, experts = reference.route(favoured, spec.k, renormalize=False)
            chosen.append(experts)
        experts = torch.stack(chosen * 2)
        weights = logits.gather(2, experts).softmax(2) if spec.renormalize else logits.softmax(2).gather(2, experts)
        gate_up, down = (_weight(module.experts, name, f"{name}_bias") for name in ("gate_up_proj", "down_proj"))
        return reference.moe(
            self._input_of(gate_up, x),
            weights,
            experts,
            gate_up,
            None,
            down,
            interleaved=spec.interleaved,
            activation=spec.expert.activation,
            alpha=spec.expert.alpha,
            limit=spec.expert.limit,
        )

    def _norm(self, x: Tensor, weight: Any, spec: NormSpec) -> Tensor:
        return self._rounded(reference.rms_norm(x, weight.cpu(), eps=spec.eps, offset=spec.offset))

    def _linear(self, x: Tensor, weight: ops.Weight) -> Tensor:
        return self._rounded(reference.linear(self._input_of(weight, x), weight))

    def _input_of(self, weight: ops.Weight, x: Tensor) -> Tensor:
        """x as a matmul with this weight may round it."""
        base = weight.base
        if isinstance(base, ops.Packed):
            return self._second_copies(
                x, lambda trace, row: _in_8_bits(row) if base.format in trace.integer_formats else row
            )
        return self._in_bfloat16(x) if isinstance(base, Tensor) and base.dtype == torch.bfloat16 else x

    def _in_bfloat16(self, x: Tensor) -> Tensor:
        return self._second_copies(x, lambda trace, row: row.bfloat16() if trace.bfloat16_inputs else row)

    def _inputs(self, index: int) -> Tensor:
        return torch.stack([trace.states[index] for trace in self.traces] * 2)

    def _rounded(self, x: Tensor) -> Tensor:
        return self._second_copies(x, lambda trace, row: row.to(trace.activations))

    def _second_copies(self, x: Tensor, rounding: Callable[[Trace, Tensor], Tensor]) -> Tensor:
        exact, second = x.chunk(2)
        return torch.stack([*exact, *(rounded.float() for rounded in map(rounding, self.traces, second))])


def _in_8_bits(x: Tensor) -> Tensor:
    blocks = x.unflatten(-1, (-1, 32))
    step = blocks.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / step).round() * step).flatten(-2)


def _weight(module: Matrices, name: str = "weight", bias: str = "bias") -> Any:
    adapter = module.adapter(name)
    lora = None if adapter is None else (adapter.a.cpu(), adapter.b.cpu(), adapter.scale)
    return ops.Weight(_on_cpu(module.matrix(name)), bias=_on_cpu(getattr(module, bias)), lora=lora)


def _on_cpu(stored: Tensor | ops.Packed | None) -> Any:
    if isinstance(stored, ops.Packed):
        return ops.Packed(stored.blocks.cpu(), stored.scales.cpu())
    return None if stored is None else stored.cpu()
