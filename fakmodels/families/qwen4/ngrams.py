"""N-gram embeddings, which are added to the streams before a layer.

A token is hashed together with the one before it, with the two before it, and so on. Each hash picks a row for several
heads, from a table that may be far larger than the rest of the model. A token reads only those few rows, so the table
stays on the host, mapped from its files in the shards that it was published in. The hashing is done there too.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Self

import torch
from torch import Tensor, nn

from ... import ops
from ...cache.keys import new_state
from ...cache.recurrent import RecurrentState
from ...layers import Linear
from ...layers.context import Context
from ...layers.hooks import built_in
from ...layers.linear import project
from ...layers.matrices import Matrices
from ...ops import reference
from ...spec import Length, MixerSpec, NormSpec, Size, Width
from ...utils.validation import MustBe
from ..qwen3_5.gated_delta import CausalConv
from ..reference import ReferenceModel, reference_for
from .streams import StreamNorm, reference_norm


@dataclass(frozen=True, kw_only=True)
class NgramSpec(MixerSpec):
    longest: Annotated[int, MustBe("from 2 to 16", ge=2, le=16)]  # in tokens
    head_rows: tuple[Length, ...]  # the pairs' heads come first
    rows: Length  # of the table, with padding
    shards: Size  # at most
    width: Width  # of all the heads' rows, side by side
    end_id: Annotated[int, MustBe("from 0 to 16,777,215", ge=0, lt=2**24)]
    taps: Annotated[int, MustBe("from 2 to 16", ge=2, le=16)]  # of the convolution. They lie `longest` tokens apart.
    channels: Width  # of all the streams

    def __post_init__(self) -> None:
        super().__post_init__()
        heads = len(self.head_rows)
        if not heads or heads % (self.longest - 1) or self.width % heads:
            raise ValueError(f"{heads} heads cannot share {self.longest - 1} n-grams and {self.width} channels evenly")

    def saved_values(self, copies: bool) -> int:
        return self.width + 7 * self.channels  # the inputs of three norms, of the gate and of the convolution


@new_state.register
def _state(spec: NgramSpec, device: torch.device, dtype: torch.dtype) -> RecurrentState:
    last_inputs = (spec.taps - 1) * spec.longest, spec.channels
    state = RecurrentState([last_inputs], device, torch.promote_types(dtype, torch.float32))
    state.rings += RecurrentState([(spec.longest - 1,)], ops.host_of(device), torch.int64).rings  # the last ids
    return state


@built_in
class Shard(Matrices):
    stays_mapped = True

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width))
        self.reset_parameters()

    def forward(self) -> Tensor | ops.Packed:
        """Its rows, for the one op that reads all the shards."""
        return self.matrix()


@built_in
class ShardedTable(nn.Module):
    def __init__(self, spec: NgramSpec) -> None:
        super().__init__()
        most = math.ceil(spec.rows / spec.shards)
        for number, first in enumerate(range(0, spec.rows, most)):
            self.add_module(f"shard_{number}", Shard(min(most, spec.rows - first), spec.width // len(spec.head_rows)))

    def forward(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        return ops.sharded_embedding(rows, [shard() for shard in self.children()], dtype=dtype)


@built_in
class NgramEmbedding(nn.Module):
    stays_on_host = True
    layer_multipliers: Tensor
    ngram_heads_vocab_sizes: Tensor
    ngram_heads_offsets: Tensor

    def __init__(self, spec: NgramSpec) -> None:
        super().__init__()
        self.spec = spec
        with ops.host_of(torch.get_default_device()):
            self.ngram_embedding = ShardedTable(spec)
            self.register_buffer("layer_multipliers", torch.empty(spec.longest, dtype=torch.int64))
            for name in ("ngram_heads_vocab_sizes", "ngram_heads_offsets"):
                self.register_buffer(name, torch.empty(len(spec.head_rows), dtype=torch.int64))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The multipliers are odd, and no id's product with one overflows."""
        if not self.layer_multipliers.is_meta:
            self.layer_multipliers.random_(2**38).mul_(2).add_(1)
            *offsets, _ = itertools.accumulate(self.spec.head_rows, initial=0)
            self.ngram_heads_vocab_sizes.copy_(torch.tensor(self.spec.head_rows))
            self.ngram_heads_offsets.copy_(torch.tensor(offsets))

    @property
    def hashing(self) -> ops.NgramHash:
        buffers = self.layer_multipliers, self.ngram_heads_vocab_sizes, self.ngram_heads_offsets
        return ops.NgramHash(*buffers, self.spec.end_id)

    def forward(self, ids: Tensor, dtype: torch.dtype, context: Context, cache: RecurrentState | None) -> Tensor:
        """From [batch, length] to [batch, length, width]."""
        on_host = partial(ops.on_host, shape=(*ids.shape, self.spec.width), dtype=dtype)
        wide = dtype if dtype == torch.float64 else torch.float32  # the host replays its work only in float32
        if cache is None or context.batch is None:
            segments = None if context.segments is None else context.segments.starts
            return on_host(partial(self._whole, wide), ids, context.mask, segments)
        _, last_ids = cache.rings
        return on_host(partial(self._cached, wide, last_ids), ids, context.batch.places)

    def _whole(self, dtype: torch.dtype, ids: Tensor, mask: Tensor | None, segments: Tensor | None) -> Tensor:
        return self.ngram_embedding(ops.hash_ngrams(ids, self.hashing, mask=mask, segments=segments), dtype).flatten(2)

    def _cached(self, dtype: torch.dtype, last_ids: Tensor, ids: Tensor, places: ops.Places) -> Tensor:
        def hashed(block: ops.Places, ids: Tensor) -> Tensor:
            return ops.cached_hash_ngrams(ids, self.hashing, last_ids, block)

        return self.ngram_embedding(ops.by_block(hashed, places, ids.flatten()), dtype).view(*ids.shape, -1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A move to a device leaves it where it is. `to_empty` gives it memory on the host."""
        if ops.is_host(fn(torch.empty(0, device="cpu")).device):
            return super()._apply(fn, recurse)
        return super()._apply(lambda each: torch.empty_like(each, device="cpu") if each.is_meta else each, recurse)


@built_in
class Ngrams(nn.Module):
    """The embedding makes one value, and a key for each stream. A stream takes the value as far as its key fits."""

    def __init__(self, width: int, spec: NgramSpec, norm: NormSpec) -> None:
        super().__init__()
        self.shape = spec.channels // width, width
        self.ple_embedding = NgramEmbedding(spec)
        self.key_proj = Linear(spec.width, spec.channels, bias=False)
        self.value_proj = Linear(spec.width, width, bias=False)
        self.norm_key = StreamNorm(*self.shape, norm)
        self.norm_query = StreamNorm(*self.shape, norm)
        self.norm_conv = StreamNorm(*self.shape, norm)
        self.conv1d = CausalConv(spec.channels, spec.taps, dilation=spec.longest)

    def forward(self, x: Tensor, ids: Tensor, context: Context, cache: RecurrentState | None = None) -> Tensor:
        """What is added to the streams x."""
        k, v = project(self.ple_embedding(ids, x.dtype, context, cache), self.key_proj, self.value_proj)
        q, k = self.norm_query(x), self.norm_key(k)
        gated = ops.gate_streams(q.unflatten(2, self.shape), k.unflatten(2, self.shape), v).flatten(2)
        normed = self.norm_conv(gated)
        if cache is None or context.batch is None:
            return ops.add(gated, self.conv1d(normed, mask=context.mask, segments=context.segments))
        return ops.add(gated, cache.advance(self._convolved, context.batch, normed))

    def _convolved(self, rings: list[Tensor], places: ops.Places, x: Tensor) -> Tensor:
        last_inputs, _ = rings
        return self.conv1d(x, last_inputs, places)


@reference_for.register
def _reference(spec: NgramSpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    rows = reference.hash_ngrams(ref.ids[None], module.ple_embedding.hashing)
    shards = [shard.matrix() for shard in module.ple_embedding.ngram_embedding.children()]
    embedded = reference.sharded_embedding(rows, shards, dtype=torch.float32).flatten(2)
    embedded = ref.rounded(embedded.expand(len(x), -1, -1))
    q = reference_norm(x, module.norm_query, ref)
    k = reference_norm(ref.linear(embedded, module.key_proj), module.norm_key, ref)
    gated = ref.rounded(reference.gate_streams(q, k, ref.linear(embedded, module.value_proj))).flatten(2)
    normed = reference_norm(gated, module.norm_conv, ref).flatten(2)
    convolved = reference.causal_conv(normed, module.conv1d.weight[:, 0].cpu(), dilation=spec.longest)
    return ref.rounded(gated + ref.rounded(convolved))
