"""Gated attention to only some keys. A small indexer scores blocks of keys, and all heads share its choice."""

from dataclasses import dataclass
from typing import Any

import torch
from einops import reduce
from torch import Tensor, nn

from ... import ops
from ...cache.keys import KVPages, new_state
from ...layers import RMSNorm
from ...layers.branch import Input
from ...layers.context import Context
from ...layers.division import Division, Share
from ...layers.hooks import built_in
from ...layers.indexing import block_means, choose_keys
from ...layers.linear import project, router
from ...layers.registry import implements
from ...ops import Rope, reference
from ...spec import NormSpec, Size, Width
from ..qwen3_5.gated_attention import GatedAttention, GatedAttentionSpec, gated_attention
from ..reference import ReferenceModel, reference_for


@dataclass(frozen=True, kw_only=True)
class IndexedAttentionSpec(GatedAttentionSpec):
    rope: Rope
    qk_norm: NormSpec  # the indexer's too
    index_heads: Size
    index_dim: Size
    budget: Width  # keys that a token may choose. It also sees the block that is not yet finished.
    block: Size

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.budget % self.block:
            raise ValueError(f"the indexer's budget of {self.budget} keys is no multiple of its blocks of {self.block}")
        if self.rope.dim > self.index_dim:
            raise ValueError(f"RoPE is for heads of {self.rope.dim} channels, but the indexer's have {self.index_dim}")

    @property
    def most_chosen(self) -> int:
        return self.budget + self.block - 1


@new_state.register
def _state(spec: IndexedAttentionSpec, device: torch.device, dtype: torch.dtype) -> KVPages:
    return KVPages(spec, device, dtype, index_dim=spec.index_dim)


@built_in
class Indexer(nn.Module):
    """A block's key is the mean of its tokens' keys, normed, and turned as at its first position."""

    gets_no_gradient = True

    def __init__(self, width: int, spec: IndexedAttentionSpec) -> None:
        super().__init__()
        self.spec = spec
        self.index_qk_proj = router(width, (spec.index_heads + 1) * spec.index_dim)
        self.q_layernorm = RMSNorm(spec.index_dim, **vars(spec.qk_norm))
        self.k_layernorm = RMSNorm(spec.index_dim, **vars(spec.qk_norm))

    @torch.no_grad()
    def forward(self, x: Input, context: Context, cache: KVPages | None = None) -> Tensor | None:
        """The keys that each token sees, or None if that is all before it."""
        spec = self.spec
        (projected,) = project(x, self.index_qk_proj)
        heads = projected.unflatten(2, (-1, spec.index_dim))
        means, first_positions = block_means(heads[:, :, -1], context, cache, block=spec.block)
        k = ops.rope(self.k_layernorm(means)[:, None], *spec.rope.table(first_positions, means.dtype), partial=True)
        # The key is normed along with the queries, which could not be taken without a copy.
        q = context.rotated(self.q_layernorm(heads)[:, :, :-1].transpose(1, 2), spec.rope)
        return choose_keys(q, k[:, 0], None, context, cache, budget=spec.budget, block=spec.block)


@built_in
@implements(IndexedAttentionSpec)
class IndexedAttention(GatedAttention):
    def __init__(self, width: int, spec: IndexedAttentionSpec) -> None:
        super().__init__(width, spec)
        self.indexer = Indexer(width, spec)

    def chosen_keys(self, x: Input, context: Context, cache: KVPages | None) -> Tensor | None:
        return self.indexer(x, context, cache)

    def divide(self, share: Share) -> Division:
        """Each process has the whole indexer, and makes the same choice."""
        return super().divide(share)


@reference_for.register
def _reference(spec: IndexedAttentionSpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    indexer = module.indexer
    heads = ref.heads(ref.linear(x, indexer.index_qk_proj), spec.index_dim)
    q = ref.rope(ref.norm(heads[:, :-1], indexer.q_layernorm.weight, spec.qk_norm), spec.rope)
    firsts = torch.arange(x.shape[1] // spec.block) * spec.block
    finished = heads[:, -1:, : len(firsts) * spec.block]
    means = reduce(finished, "copy head (block token) dim -> copy head block dim", "mean", token=spec.block)
    k = ref.norm(ref.rounded(means), indexer.k_layernorm.weight, spec.qk_norm)
    k = ref.rounded(reference.rope(k, *reference.rope_table(spec.rope, firsts[None]), partial=True))
    return gated_attention(spec, module, x, ref, ref.choose(q, k[:, 0], None, spec.budget, spec.block))
