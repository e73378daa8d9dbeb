"""A decoder's stages, rebuilt from its spec and `ops.reference` on the CPU. Only the weights come from the model.

A stage takes every trace's input twice, as the rows of one batch, so each matrix is unpacked once. The first copies
run in float32. The second copies are rounded wherever their trace was entitled to round, which measures how far
that rounding alone moves this stage of this model.

Each kind of spec has a function under `reference_for`, written with the arithmetic of `ReferenceModel`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from .. import ops
from ..decoder import Decoder
from ..layers.matrices import Matrices
from ..ops import reference
from ..spec import AttentionSpec, FFNSpec, LayerSpec, MoESpec, NormSpec, Spec, SpecPart

_HEAD_ROWS = 8192  # at a time
_QUERIES = 256  # at a time
_INTEGER_TOLERANCE = 0.02
STEPS = 16  # the last tokens: these are decoded one at a time, and their logits are kept


@dataclass(kw_only=True)
class Trace:
    """One run, on the CPU in float32, and the roundings that the run was entitled to."""

    states: list[Tensor]  # [tokens, width]: the embedding's output, then each layer's
    experts: dict[int, Tensor]  # [tokens, k], for each layer that routes
    keys: dict[int, Tensor]  # [tokens, ...] with -1 for none, for each layer whose indexer had to choose
    logits: Tensor  # [STEPS, vocabulary]
    weights: torch.dtype
    activations: torch.dtype
    cache: torch.dtype = torch.float32
    integer_formats: frozenset[str] = frozenset()  # the packed matrices that may meet inputs rounded to 8 bits
    bfloat16_inputs: bool = False  # attention and bfloat16 matrices may meet inputs rounded to bfloat16


def tolerance(trace: Trace) -> float:
    """What any stage may be off by, on top of the rounding that is measured for it."""
    in_float32 = 1e-4 * max(1, len(trace.states[0]) / 256)  # RoPE's float32 angles coarsen with the position
    in_16_bits = 2 * torch.finfo(torch.bfloat16 if trace.bfloat16_inputs else trace.activations).eps
    in_8_bits = _INTEGER_TOLERANCE if trace.integer_formats else 0.0
    return max(in_float32, in_16_bits, in_8_bits)


class ReferenceModel:
    def __init__(self, model: Decoder, ids: Tensor, traces: Sequence[Trace]) -> None:
        self.model = model
        self.spec = model.spec
        self.ids = ids[0]
        self.traces = traces
        self.index = 0  # of the layer that is being computed

    # The stages

    def embedding(self) -> Tensor:
        return self.lookup(self.model.model.embed_tokens, self.spec.embedding_scale).repeat(1, 1, self.spec.streams)

    def layer(self, index: int) -> Tensor:
        self.index = index
        block = self.model.model.layers[index]
        return self.rounded(reference_for(self.spec.layers[index], block, self.inputs(index), self))

    def logits(self) -> Tensor:
        x = reference_for(self.spec, self.model.model, self.inputs(-1)[:, -STEPS:], self)
        head = _weight(self.model.lm_head)
        pieces = []
        for start in range(0, self.spec.vocab_size, _HEAD_ROWS):
            rows = slice(start, start + _HEAD_ROWS)
            lora = None
            if head.lora:
                lora_a, lora_b, scale = head.lora
                lora = lora_a, lora_b[rows], scale
            pieces.append(self._times(x, ops.Weight(head.base[rows], lora=lora)))
        logits = torch.cat(pieces, dim=2)
        cap = self.spec.logit_softcap
        return reference.softcap(logits, cap) if cap else logits

    # Their arithmetic, on [copies, tokens, ...] unless it says otherwise

    def inputs(self, index: int) -> Tensor:
        """What went into this layer."""
        return torch.stack([trace.states[index] for trace in self.traces] * 2)

    def rounded(self, x: Tensor) -> Tensor:
        return self._second_copies(x, lambda trace, row: row.to(trace.activations))

    def in_bfloat16(self, x: Tensor) -> Tensor:
        return self._second_copies(x, lambda trace, row: row.bfloat16() if trace.bfloat16_inputs else row)

    def lookup(self, table: Matrices, scale: float) -> Tensor:
        rows = reference.embedding(self.ids, _on_cpu(table.matrix()), dtype=torch.float32)
        scales = [torch.tensor(scale, dtype=trace.weights) for trace in self.traces]
        return self.rounded(torch.stack([rows * scale for scale in scales * 2]))

    def linear(self, x: Tensor, module: Matrices) -> Tensor:
        return self._times(x, _weight(module))

    def norm(self, x: Tensor, weight: Tensor, spec: NormSpec) -> Tensor:
        return self.rounded(reference.rms_norm(x, weight.cpu(), eps=spec.eps, offset=spec.offset))

    def heads(self, x: Tensor, dim: int) -> Tensor:
        return rearrange(x, "copy token (head dim) -> copy head token dim", dim=dim)

    def rope(self, heads: Tensor, rope: ops.Rope | None, *, interleaved: bool = False) -> Tensor:
        """On [copies, heads, tokens, dim]. Pairs that are `interleaved` come out in halves."""
        if rope is None:
            return heads
        if interleaved:
            heads = rearrange(heads, "... (pair half) -> ... (half pair)", half=2)
        cos, sin = reference.rope_table(rope, torch.arange(heads.shape[2])[None])
        turned = reference.rope(heads[..., : rope.dim], cos, sin)
        return self.rounded(torch.cat([turned, heads[..., rope.dim :]], dim=3))

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        spec: AttentionSpec,
        sinks: Tensor | None = None,
        indices: Tensor | None = None,
    ) -> Tensor:
        """From [copies, heads, tokens, dim], after RoPE, to [copies, tokens, heads * dim]. `choose` gives `indices`."""
        q, k, v = (self.in_bfloat16(heads) for heads in (q, k, v))
        k, v = (self._second_copies(heads, lambda trace, row: row.to(trace.cache)) for heads in (k, v))
        options = {"sinks": _on_cpu(sinks), "window": spec.window, "softcap": spec.softcap, "scale": spec.scale}
        pieces = []
        for start in range(0, q.shape[2], _QUERIES):
            own, seen = slice(start, start + _QUERIES), slice(start + _QUERIES)
            listed = None if indices is None else indices[:, own]
            pieces.append(reference.attention(q[:, :, own], k[:, :, seen], v[:, :, seen], indices=listed, **options))
        return rearrange(self.rounded(torch.cat(pieces, dim=2)), "copy head token dim -> copy token (head dim)")

    @torch.no_grad()
    def choose(self, q: Tensor, k: Tensor, weights: Tensor | None, budget: int, block: int = 1) -> Tensor | None:
        """An indexer's keys for each token, [copies, tokens, ...], or None if no token has more than it may choose.

        q is [copies, heads, tokens, dim], k [copies, finished blocks, dim], and `weights` [copies, tokens, heads].
        """
        copies, heads, tokens, _ = q.shape
        if tokens < budget + block:
            return None
        weights = torch.ones(copies, tokens, heads) if weights is None else weights
        places = torch.arange(tokens)[:, None]
        finished = (places + 1) // block
        is_later = torch.arange(k.shape[1]) >= finished
        unfinished = finished * block + torch.arange(block - 1)
        chosen = []
        for copy, trace in enumerate(self.traces):
            scores, sizes = torch.zeros(2, *is_later.shape)
            for head in range(heads):
                products = q[copy, head] @ k[copy].T
                scores += weights[copy, :, head, None] * products.relu()
                sizes += (weights[copy, :, head, None] * products).abs()
            if self.index in trace.keys:  # as in `route`
                is_own = torch.zeros(tokens, 1 + tokens).scatter(1, trace.keys[self.index] + 1, 1.0)[:, block::block]
                rounding = max(tolerance(trace), torch.finfo(trace.cache).eps)
                scores += is_own * 4 * rounding * sizes.masked_fill(is_later, 0).amax(dim=1, keepdim=True)
            best = scores.masked_fill(is_later, -torch.inf).argsort(descending=True, stable=True)[:, : budget // block]
            keys = (best[..., None] * block + torch.arange(block)).masked_fill((best >= finished)[..., None], -1)
            chosen.append(torch.cat([keys.flatten(1), unfinished.masked_fill(unfinished > places, -1)], dim=1))
        return torch.stack(chosen * 2)

    def gated(self, gate: Tensor, up: Tensor, spec: FFNSpec) -> Tensor:
        hidden = reference.gated_activation(gate, up, activation=spec.activation, alpha=spec.alpha, limit=spec.limit)
        return self.rounded(hidden)

    def route(self, logits: Tensor, spec: MoESpec) -> tuple[Tensor, Tensor]:
        """The weights and the experts, each [copies, tokens, k]."""
        chosen = []
        for trace, row in zip(self.traces, logits, strict=False):
            # Rounding may settle a near tie either way, so the trace's own choices get a head start of that size.
            lead = 4 * tolerance(trace) * row.abs().amax(dim=1, keepdim=True).expand(-1, spec.k)
            favoured = row.scatter_add(1, trace.experts[self.index], lead) if self.index in trace.experts else row
            _, experts = reference.route(favoured, spec.k, renormalize=False)
            chosen.append(experts)
        experts = torch.stack(chosen * 2)
        weights = logits.gather(2, experts).softmax(2) if spec.renormalize else logits.softmax(2).gather(2, experts)
        return weights, experts

    def experts(self, x: Tensor, weights: Tensor, experts: Tensor, stacks: Matrices, spec: MoESpec) -> Tensor:
        gate_up, down = (_weight(stacks, name) for name in ("gate_up_proj", "down_proj"))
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

    def _times(self, x: Tensor, weight: ops.Weight) -> Tensor:
        return self.rounded(reference.linear(self._input_of(weight, x), weight))

    def _input_of(self, weight: ops.Weight, x: Tensor) -> Tensor:
        """x as a matmul with this weight may round it."""
        base = weight.base
        if isinstance(base, ops.Packed):
            return self._second_copies(
                x, lambda trace, row: _in_8_bits(row) if base.format in trace.integer_formats else row
            )
        return self.in_bfloat16(x) if isinstance(base, Tensor) and base.dtype == torch.bfloat16 else x

    def _second_copies(self, x: Tensor, rounding: Callable[[Trace, Tensor], Tensor]) -> Tensor:
        exact, second = x.chunk(2)
        return torch.stack([*exact, *(rounded.float() for rounded in map(rounding, self.traces, second))])


@singledispatch
def reference_for(spec: SpecPart, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    """What the module for this spec should make of x. A kind adds its own with `reference_for.register`."""
    raise TypeError(f"no reference is registered for {type(spec).__name__}")


@reference_for.register
def final_norm(spec: Spec, trunk: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    """From the last layer's output to the head's input."""
    return ref.norm(x, trunk.norm.weight, spec.norm)


@reference_for.register
def block(spec: LayerSpec, module: Any, x: Tensor, ref: ReferenceModel, branch_scale: float = 1.0) -> Tensor:
    def norm(name: str, x: Tensor) -> Tensor:
        return ref.norm(x, getattr(module, f"{name}_layernorm").weight, ref.spec.norm)

    def mixer(x: Tensor) -> Tensor:
        return reference_for(spec.attention, getattr(module, spec.attention.module_name), x, ref)

    def ffn(x: Tensor) -> Tensor:
        return reference_for(spec.ffn, module.mlp, x, ref)

    def joined(x: Tensor, branch: Tensor) -> Tensor:
        return ref.rounded(x + branch_scale * branch)

    match spec.residual:
        case "pre":
            x = joined(x, mixer(norm("input", x)))
            return joined(x, ffn(norm("post_attention", x)))
        case "post":
            x = joined(x, norm("post_attention", mixer(x)))
            return joined(x, norm("post_feedforward", ffn(x)))
        case "sandwich":
            x = joined(x, norm("post_attention", mixer(norm("input", x))))
            return joined(x, norm("post_feedforward", ffn(norm("pre_feedforward", x))))
        case "parallel":
            return joined(x, mixer(norm("input", x)) + ffn(norm("input", x)))


@reference_for.register
def attention(spec: AttentionSpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    q, k, v = (ref.heads(ref.linear(x, each), spec.head_dim) for each in (module.q_proj, module.k_proj, module.v_proj))
    if spec.qk_norm:
        q = ref.norm(q, module.q_norm.weight, spec.qk_norm)
        k = ref.norm(k, module.k_norm.weight, spec.qk_norm)
    out = ref.attend(ref.rope(q, spec.rope), ref.rope(k, spec.rope), v, spec, module.sinks)
    return ref.linear(out, module.o_proj)


@reference_for.register
def feed_forward(spec: FFNSpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    hidden = ref.gated(ref.linear(x, module.gate_proj), ref.linear(x, module.up_proj), spec)
    return ref.linear(hidden, module.down_proj)


@reference_for.register
def mixture(spec: MoESpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    weights, experts = ref.route(ref.linear(x, getattr(module, spec.router_name)), spec)
    return ref.experts(x, weights, experts, module.experts, spec)


def _in_8_bits(x: Tensor) -> Tensor:
    blocks = x.unflatten(-1, (-1, 32))
    step = blocks.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / step).round() * step).flatten(-2)


def _weight(module: Matrices, name: str = "weight") -> Any:
    adapter = module.adapter(name)
    lora = None if adapter is None else (adapter.a.cpu(), adapter.b.cpu(), adapter.scale)
    return ops.Weight(_on_cpu(module.matrix(name)), bias=_on_cpu(module.bias_of(name)), lora=lora)


def _on_cpu(stored: Tensor | ops.Packed | None) -> Any:
    if isinstance(stored, ops.Packed):
        return stored.map(Tensor.cpu)
    return None if stored is None else stored.cpu()
