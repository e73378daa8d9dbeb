"""A decoder without its head: the embedding, the blocks and the final norm."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..cache import Batch, Cache
from ..spec import AttentionSpec, LayerSpec, Spec
from .context import Context
from .embedding import Embedding
from .hooks import built_in, users_code
from .norm import RMSNorm
from .registry import implements, module_for
from .routing import Routing
from .shared_prefixes import SharedPrefixes


@built_in
@implements(Spec)
class Trunk(nn.Module):
    """`model.model(ids)` gives the final hidden states."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.width = spec.width
        self.embed_tokens = Embedding(
            spec.vocab_size, spec.width, padding_idx=spec.padding_idx, scale=spec.embedding_scale
        )
        self.layers = nn.ModuleList(module_for(layer)(spec.width, layer, spec.norm) for layer in spec.layers)
        self.norm = RMSNorm(spec.width, **vars(spec.norm))
        # Each distinct RoPE once, so that a pass finds its table once for all the layers that share it.
        self.ropes = tuple(dict.fromkeys(rope for layer in spec.layers for rope in layer.attention.ropes))
        self.checkpointing = False
        # A family's own layers may mix tokens in other ways than by attention.
        self.can_share = all((type(each), type(each.attention)) == (LayerSpec, AttentionSpec) for each in spec.layers)

    def forward(
        self,
        input_ids: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: Cache | Batch | None = None,
        routing: list[Routing] | None = None,
        share_prefixes: bool | SharedPrefixes = False,
    ) -> Tensor:
        """Routers add their choices to `routing`. Positions that a `Batch` does not keep may be dropped."""
        batch, length = _shape_of(input_ids, inputs_embeds)
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if x.shape[2] != self.width:
            raise ValueError(f"inputs_embeds must be [batch, length, {self.width}]")
        if x.is_cpu and x.element_size() < 4:  # on a CPU, activations are float32 even beside 16-bit weights
            x = x.float()
        if position_ids is not None and tuple(position_ids.shape) not in ((1, length), (batch, length)):
            raise ValueError(f"position_ids must have shape [{batch}, {length}], not {list(position_ids.shape)}")

        is_packed_row = batch == 1 and attention_mask is None and cache is None and routing is None
        if share_prefixes and is_packed_row and input_ids is not None and position_ids is not None:
            shared = share_prefixes if isinstance(share_prefixes, SharedPrefixes) else None
            if shared is None and self.can_share:
                shared = SharedPrefixes.find(input_ids, position_ids)
            if shared is not None and not users_code(self):  # a hook would miss the repeated tokens
                segments = (position_ids == 0).cumsum(dim=1)
                context = Context(shared.once(position_ids), self.ropes, x.dtype, segments=segments, shared=shared)
                return shared.whole(self.norm(self.run_layers(shared.once(x), shared.once(input_ids), context)))

        if cache is None:
            context = self._context(x, _checked_mask(attention_mask, batch, length), position_ids)
            context.routing = routing
            return self.norm(self.run_layers(x, input_ids, context))

        with placed(cache, input_ids, inputs_embeds, attention_mask) as placement:
            positions = placement.positions if position_ids is None else position_ids
            context = Context(positions, self.ropes, x.dtype, batch=placement)
            context.routing = routing
            return self.norm(self.run_layers(x, input_ids, context))

    def run_layers(self, x: Tensor, input_ids: Tensor | None, context: Context) -> Tensor:
        """From the embeddings to the last layer's output, both [batch, length, width].

        A trunk whose layers take more than x replaces this, and may need `input_ids`, as Gemma 4's does.
        """
        for index, layer in enumerate(self.layers):
            if index == len(self.layers) - 1 and self.may_drop_positions(context, index):
                x = layer(x, context, context.state(index), is_last=True)
            else:
                x = self.call(layer, x, context, context.state(index))
        return x

    def call(self, layer: nn.Module, x: Tensor, context: Context, *others: Any) -> Any:
        """Run a layer, under activation checkpointing if that is on. Whatever needs a gradient must be an argument."""
        if self.checkpointing and torch.is_grad_enabled() and context.batch is None:
            return ops.checkpoint(layer, x, context, *others)
        return layer(x, context, *others)

    def may_drop_positions(self, context: Context, first: int) -> bool:
        """Whether only some positions are kept, and nobody would miss the others from this layer on."""
        if context.batch is None or context.batch.kept is None or torch.compiler.is_compiling():
            return False
        return not (users_code(self, recurse=False) or any(map(users_code, [*self.layers[first:], self.norm])))

    def _context(self, x: Tensor, mask: Tensor | None, positions: Tensor | None) -> Context:
        batch, length, _ = x.shape
        segments = None
        if positions is not None:  # a packed example begins wherever a real token's position is 0
            begins = positions == 0 if mask is None else (positions == 0) & mask
            segments = begins.cumsum(dim=1).expand(batch, length)
        else:
            positions = torch.arange(length, device=x.device)[None]
            if mask is not None:  # count from each row's first real token
                positions = positions - (mask.cumsum(dim=1) == 0).sum(dim=1, keepdim=True)
        return Context(positions, self.ropes, x.dtype, mask=mask, segments=segments)


def placed(
    cache: Cache | Batch, input_ids: Tensor | None, inputs_embeds: Tensor | None, mask: Tensor | None, keep: int = 0
) -> AbstractContextManager[Batch]:
    """A block around one pass, which yields the rows and positions that its tokens take in the cache.

    A `Cache` chooses them, and grows its lengths if the pass succeeds. Whoever gives a `Batch` does both itself.
    """
    if isinstance(cache, Batch):
        return nullcontext(cache)
    batch, length = _shape_of(input_ids, inputs_embeds)
    if mask is not None and mask.dim() == 2:  # it may cover the cached tokens too
        mask = mask[:, -length:]
    return cache.placing((batch, length), _checked_mask(mask, batch, length), keep)


def _shape_of(input_ids: Tensor | None, inputs_embeds: Tensor | None) -> tuple[int, int]:
    given = [tensor for tensor in (input_ids, inputs_embeds) if tensor is not None]
    if len(given) != 1:
        raise ValueError("pass either input_ids or inputs_embeds")
    if not isinstance(given[0], Tensor):
        raise TypeError(f"the model takes a tensor, not a {type(given[0]).__name__}")
    shape = given[0].shape
    if len(shape) != (2 if inputs_embeds is None else 3) or 0 in shape:
        raise ValueError("input_ids must be [batch, length], or inputs_embeds [batch, length, width], and not empty")
    return shape[0], shape[1]


def _checked_mask(mask: Tensor | None, batch: int, length: int) -> Tensor | None:
    if mask is None:
        return None
    if mask.shape != (batch, length):
        raise ValueError(f"attention_mask must have shape [{batch}, {length}], not {list(mask.shape)}")
    return mask != 0
