"""Latent attention, dense or sparse.

Each token is pressed into one short vector, its latent, from which `kv_b_proj` makes every head's key and value. Keys
have a few more channels, which RoPE turns and all heads share. The same numbers can be found in two ways:

expanded  Make the keys and values, and attend as usual. Its heads are narrow, so it suits a whole text.
folded    Multiply the queries by the key rows of `kv_b_proj`, attend to the latents themselves, and multiply the
          results by its value rows. All heads then read one key, so it suits a cache, and keys that must be gathered.
"""

from copy import copy
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from ... import ops
from ...cache.keys import KeyShape, KVPages, new_state
from ...layers import Linear, RMSNorm
from ...layers.branch import Input, entering, tensor_of
from ...layers.context import Context
from ...layers.division import Division, Share
from ...layers.hooks import built_in
from ...layers.linear import allows_rounding, fusable_weight, project, project_back
from ...layers.registry import implements
from ...layers.torch_internals import hooks_of
from ...spec import MAX_LAYERS, AttentionSpec, MixerSpec, NormSpec, Size, Width
from ...utils.validation import MustBe, Positive
from ..reference import ReferenceModel, reference_for
from .indexer import Indexer, IndexerSpec, reference_choices


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(MixerSpec):
    heads: Size
    query_rank: Width | None  # queries too are made from a narrow vector, if this is its width
    latent_dim: Size
    still_dim: Size  # the channels of a head's query and key that RoPE does not turn. Those that it does come after.
    value_dim: Size
    rope: ops.Rope
    interleaved: bool = True  # RoPE's pairs are neighbours
    scale: Positive
    bias: bool = False
    norm: NormSpec  # of the latent, and of the queries' narrow vector
    indexer: IndexerSpec | None = None
    # Where several layers attend to the same keys, the number of the one whose indexer chooses them.
    chooser: Annotated[int, MustBe("a layer's number", ge=0, lt=MAX_LAYERS)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.indexer and (self.query_rank is None or self.indexer.head_dim < self.rope.dim):
            raise ValueError(f"an indexer needs a q_lora_rank, and heads of at least RoPE's {self.rope.dim} channels")

    @property
    def ropes(self) -> tuple[ops.Rope, ...]:
        return (self.rope,)

    @property
    def most_chosen(self) -> int:
        return self.indexer.budget if self.indexer else 0

    @property
    def key_dim(self) -> int:
        return self.still_dim + self.rope.dim

    def saved_values(self, copies: bool) -> int:
        narrow = 2 * ((self.query_rank or 0) + self.latent_dim)  # before and after their norms
        if self.indexer is None and self.chooser is None:
            per_head = 2 * self.key_dim + self.still_dim + (3 if copies else 2) * self.value_dim
            return narrow + self.heads * per_head
        per_head = self.key_dim + self.rope.dim + (3 if copies else 2) * self.latent_dim + self.value_dim
        return narrow + self.heads * per_head + (self.indexer.budget if self.indexer else 0)


@new_state.register
def _state(spec: LatentAttentionSpec, device: torch.device, dtype: torch.dtype) -> KVPages:
    shape = KeyShape(1, spec.latent_dim + spec.rope.dim)
    index_dim = spec.indexer.head_dim if spec.indexer else None
    return KVPages(shape, device, dtype, latent_dim=spec.latent_dim, index_dim=index_dim)


@built_in
@implements(LatentAttentionSpec)
class LatentAttention(nn.Module):
    def __init__(self, width: int, spec: LatentAttentionSpec) -> None:
        super().__init__()
        self.spec = spec
        if spec.query_rank is None:
            self.q_proj = Linear(width, spec.heads * spec.key_dim, bias=False)
        else:
            self.q_a_proj = Linear(width, spec.query_rank, bias=spec.bias)
            self.q_a_layernorm = RMSNorm(spec.query_rank, **vars(spec.norm))
            self.q_b_proj = Linear(spec.query_rank, spec.heads * spec.key_dim, bias=False)
        self.kv_a_proj_with_mqa = Linear(width, spec.latent_dim + spec.rope.dim, bias=spec.bias)
        self.kv_a_layernorm = RMSNorm(spec.latent_dim, **vars(spec.norm))
        self.kv_b_proj = Linear(spec.latent_dim, spec.heads * (spec.still_dim + spec.value_dim), bias=False)
        self.o_proj = Linear(spec.heads * spec.value_dim, width, bias=spec.bias)
        if spec.indexer and spec.query_rank:
            self.indexer = Indexer(width, spec.query_rank, spec.indexer, spec.rope)

    def forward(self, x: Input, context: Context | None = None, cache: KVPages | None = None) -> Tensor:
        """[batch, length, width] to the same. With no context, positions count from 0."""
        spec = self.spec
        context = context or Context.counting_from_zero(tensor_of(x))
        cache = None if context.batch is None else cache
        if spec.query_rank is None:
            narrow_query = x
            q, pressed = project(x, self.q_proj, self.kv_a_proj_with_mqa)
        else:
            q, pressed = project(x, self.q_a_proj, self.kv_a_proj_with_mqa)
            narrow_query = entering(q, self.q_a_layernorm, self, context)
            (q,) = project(narrow_query, self.q_b_proj)
        q = q.unflatten(2, (spec.heads, spec.key_dim))
        latent = self.kv_a_layernorm(pressed[..., : spec.latent_dim])
        turning_key = pressed[:, :, None, spec.latent_dim :]

        indices = self._chosen_keys(x, narrow_query, context, cache)
        weight = self._foldable_weight(cache is not None) if cache is not None or indices is not None else None
        if weight is None:
            out = self._expanded(q, latent, turning_key, indices, context)
        else:
            out = self._folded(q, latent, turning_key, indices, context, cache, weight)
        return project_back(x, out.flatten(2), self.o_proj)

    def divide(self, share: Share) -> Division:
        """Every process makes the same latents, and chooses the same keys."""
        spec = self.spec
        heads = share.part(spec.heads, "attention heads")
        outputs = {
            "q_proj" if spec.query_rank is None else "q_b_proj": heads * spec.key_dim,
            "kv_b_proj": heads * (spec.still_dim + spec.value_dim),
        }
        return Division(replace(spec, heads=heads.count), outputs, {"o_proj": heads * spec.value_dim})

    def _chosen_keys(self, x: Input, narrow_query: Input, context: Context, cache: KVPages | None) -> Tensor | None:
        chooser = self.spec.chooser
        if self.spec.indexer:
            indices = self.indexer(x, narrow_query, context, cache)
            if chooser is not None:
                context.chosen_keys[chooser] = indices
            return indices
        if chooser is not None and chooser not in context.chosen_keys:
            raise ValueError(f"this layer attends to the keys that layer {chooser} chooses, which must run before it")
        return None if chooser is None else context.chosen_keys[chooser]

    def _foldable_weight(self, is_needed: bool) -> ops.Weight | None:
        """None if `kv_b_proj` is to be called. A cache leaves no such choice, so there global hooks miss it."""
        module = self.kv_b_proj
        weight = fusable_weight(module)
        if weight is not None or not is_needed:
            return weight
        if type(module) is not Linear or any(hooks_of(module)) or "forward" in vars(module):
            raise ValueError(
                "with a cache, kv_b_proj is folded into attention and never called: "
                "remove its hook or its wrapper, or merge its adapter"
            )
        return module.as_weight("weight", None)

    # Both take q [batch, length, heads, key_dim], the latents and the keys' turning channels [batch, length, 1, ...].
    # They return [batch, length, heads, value_dim].

    def _expanded(
        self, q: Tensor, latent: Tensor, turning_key: Tensor, indices: Tensor | None, context: Context
    ) -> Tensor:
        heads, still = self.spec.heads, self.spec.still_dim
        keys_and_values = self.kv_b_proj(latent).unflatten(2, (heads, -1))
        q = self._head(q[..., :still], q[..., still:], context)
        k = self._head(keys_and_values[..., :still], turning_key.expand(-1, -1, heads, -1), context)
        return self._attend_without_cache(q, k, keys_and_values[..., still:].transpose(1, 2), indices, context)

    def _folded(
        self,
        q: Tensor,
        latent: Tensor,
        turning_key: Tensor,
        indices: Tensor | None,
        context: Context,
        cache: KVPages | None,
        weight: ops.Weight,
    ) -> Tensor:
        still = self.spec.still_dim
        q = self._head(ops.head_linear(q[..., :still], weight, slice(still), transposed=True), q[..., still:], context)
        k = self._head(latent[:, :, None], turning_key, context)
        if cache is None or context.batch is None:
            out = self._attend_without_cache(q, k, k[..., : self.spec.latent_dim], indices, context)
        else:
            out = cache.attend(q, k, None, context.batch, indices=indices, **self._scoring()).transpose(1, 2)
        return ops.head_linear(out, weight, slice(still, None))

    def _head(self, still: Tensor, turning: Tensor, context: Context) -> Tensor:
        """From its two parts [batch, length, heads, ...] to [batch, heads, length, ...]."""
        table = context.rope_table(self.spec.rope, turning.dtype)
        parts = still.transpose(1, 2), turning.transpose(1, 2)
        return ops.append_rope(*parts, *table, interleaved=self.spec.interleaved)

    def _attend_without_cache(
        self, q: Tensor, k: Tensor, v: Tensor, indices: Tensor | None, context: Context
    ) -> Tensor:
        out = ops.attention(q, k, v, indices=indices, mask=context.mask, segments=context.segments, **self._scoring())
        return out.transpose(1, 2)

    def _scoring(self) -> dict[str, Any]:
        return {"scale": self.spec.scale, "allow_rounding": allows_rounding(self.o_proj)}


@reference_for.register
def _reference(spec: LatentAttentionSpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    """Always expanded."""
    if spec.query_rank is None:
        q = ref.linear(x, module.q_proj)
    else:
        q = ref.linear(_reference_narrow_query(module, x, ref), module.q_b_proj)
    q, turning_query = ref.heads(q, spec.key_dim).tensor_split([spec.still_dim], dim=3)
    latent, turning_key = ref.linear(x, module.kv_a_proj_with_mqa).tensor_split([spec.latent_dim], dim=2)
    latent = ref.norm(latent, module.kv_a_layernorm.weight, spec.norm)
    keys_and_values = ref.heads(ref.linear(latent, module.kv_b_proj), spec.still_dim + spec.value_dim)
    k, v = keys_and_values.tensor_split([spec.still_dim], dim=3)
    q = torch.cat([q, ref.rope(turning_query, spec.rope, interleaved=spec.interleaved)], dim=3)
    turning_key = ref.rope(turning_key[:, None], spec.rope, interleaved=spec.interleaved)
    k = torch.cat([k, turning_key.expand(-1, spec.heads, -1, -1)], dim=3)
    plain = AttentionSpec(heads=spec.heads, kv_heads=spec.heads, head_dim=spec.key_dim, scale=spec.scale)
    return ref.linear(ref.attend(q, k, v, plain, indices=_reference_indices(spec, ref)), module.o_proj)


def _reference_narrow_query(module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    return ref.norm(ref.linear(x, module.q_a_proj), module.q_a_layernorm.weight, module.spec.norm)


@torch.no_grad()
def _reference_indices(spec: LatentAttentionSpec, ref: ReferenceModel) -> Tensor | None:
    """Chosen anew, from what went into the layer that chooses."""
    if spec.indexer is None and spec.chooser is None:
        return None
    if spec.chooser is not None:
        ref = copy(ref)
        ref.index = spec.chooser
    block: Any = ref.model.model.layers[ref.index]
    x = ref.norm(ref.inputs(ref.index), block.input_layernorm.weight, ref.spec.norm)
    return reference_choices(block.self_attn.indexer, x, _reference_narrow_query(block.self_attn, x, ref), ref)
