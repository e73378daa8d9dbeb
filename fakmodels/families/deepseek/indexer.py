"""The indexer of sparse attention: a few narrow heads that share one key, and choose what each token attends to.

A choice has no gradient, so fine-tuning leaves the indexer as it is.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ... import ops
from ...cache.keys import KVPages
from ...layers.branch import Input
from ...layers.context import Context
from ...layers.hooks import built_in
from ...layers.indexing import choose_keys
from ...layers.linear import project, router
from ...ops import reference
from ...spec import Length, Size, SpecPart
from ..reference import ReferenceModel

_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class IndexerSpec(SpecPart):
    heads: Size
    head_dim: Size  # of which the layer's RoPE turns the first
    budget: Length  # the keys that a token attends to
    interleaved: bool  # RoPE's pairs are neighbours


@built_in
class LayerNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, eps=_EPS)


@built_in
class Indexer(nn.Module):
    gets_no_gradient = True

    def __init__(self, width: int, query_rank: int, spec: IndexerSpec, rope: ops.Rope) -> None:
        super().__init__()
        self.spec = spec
        self.rope = rope
        self.wq_b = router(query_rank, spec.heads * spec.head_dim)
        self.wk = router(width, spec.head_dim)
        self.k_norm = LayerNorm(spec.head_dim)
        self.weights_proj = router(width, spec.heads)

    def forward(self, x: Input, narrow_query: Input, context: Context, cache: KVPages | None) -> Tensor | None:
        """The `indices` for attention, from the layer's input and what its queries are made of."""
        with torch.no_grad():
            (q,) = project(narrow_query, self.wq_b)
            k, weights = project(x, self.wk, self.weights_proj)
            q = self._turned(q, context)
            k = self._turned(self.k_norm(k), context)[:, 0]
            return choose_keys(q, k, weights, context, cache, budget=self.spec.budget)

    def _turned(self, projected: Tensor, context: Context) -> Tensor:
        """[batch, heads, length, head_dim], with the turning channels moved to the end in both q and k."""
        heads = projected.unflatten(2, (-1, self.spec.head_dim)).transpose(1, 2)
        turning, still = heads[..., : self.rope.dim], heads[..., self.rope.dim :]
        table = context.rope_table(self.rope, heads.dtype)
        return ops.append_rope(still, turning, *table, interleaved=self.spec.interleaved)


def reference_choices(module: Any, x: Tensor, narrow_query: Tensor, ref: ReferenceModel) -> Tensor | None:
    spec, rope = module.spec, module.rope

    def turned(projected: Tensor) -> Tensor:
        turning, still = ref.heads(projected, spec.head_dim).tensor_split([rope.dim], dim=3)
        return torch.cat([ref.rope(turning, rope, interleaved=spec.interleaved), still], dim=3)

    q = turned(ref.linear(narrow_query, module.wq_b))
    k = reference.layer_norm(ref.linear(x, module.wk), module.k_norm.weight.cpu(), module.k_norm.bias.cpu(), eps=_EPS)
    return ref.choose(q, turned(k)[:, 0], ref.linear(x, module.weights_proj), spec.budget)
