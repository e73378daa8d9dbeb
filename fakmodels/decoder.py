"""The decoder that every family is: an embedding, layers as the spec describes them, a norm and a head."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import ops
from .cache import Cache
from .layers import Block, Embedding, Linear, RMSNorm
from .layers.context import Context
from .layers.feed_forward import balancing_loss
from .layers.matrices import fusable_weight
from .origin import Origin
from .spec import Spec

IGNORED = -100


@dataclass
class _PeftConfig:
    model_type: str
    vocab_size: int
    tie_word_embeddings: bool


class Trunk(nn.Module):
    """The decoder without its head: `model.model(ids)` gives the final hidden states."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.embed_tokens = Embedding(
            spec.vocab_size, spec.width, padding_idx=spec.padding_idx, scale=spec.embedding_scale
        )
        self.layers = nn.ModuleList(Block(spec.width, layer, spec.norm) for layer in spec.layers)
        self.norm = RMSNorm(spec.width, **vars(spec.norm))
        self.ropes = tuple(dict.fromkeys(layer.attention.rope for layer in spec.layers if layer.attention.rope))
        self.checkpointing = False

    def forward(
        self,
        input_ids: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: Cache | None = None,
        _routing: list[tuple[Tensor, Tensor]] | None = None,
    ) -> Tensor:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("pass either input_ids or inputs_embeds")
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if x.dim() != 3 or x.shape[2] != self.embed_tokens.embedding_dim or 0 in x.shape:
            raise ValueError(
                "input_ids must be [batch, length], or inputs_embeds [batch, length, width], and not empty"
            )
        if x.is_cpu and x.element_size() < 4:
            x = x.float()
        context = self._context(x, attention_mask, position_ids, cache)
        context.routing = _routing
        for index, layer in enumerate(self.layers):
            if self.checkpointing and cache is None and torch.is_grad_enabled():
                x = ops.checkpoint(layer, x, context)
            else:
                x = layer(x, context, None if cache is None else cache._layers[index])
        return self.norm(x)

    def _context(self, x: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache | None) -> Context:
        batch, length, _ = x.shape
        if mask is not None:
            if cache is not None and mask.dim() == 2:  # the mask may cover the cached tokens too
                mask = mask[:, -length:]
            if mask.shape != (batch, length):
                raise ValueError(f"attention_mask must have shape [{batch}, {length}], not {list(mask.shape)}")
            mask = mask != 0
        if positions is not None and tuple(positions.shape) not in ((1, length), (batch, length)):
            raise ValueError(f"position_ids must have shape [{batch}, {length}], not {list(positions.shape)}")
        if cache is not None:
            stored = cache._advance(batch, length, mask)
            return Context(stored if positions is None else positions, self.ropes, x.dtype, cache_positions=stored)
        segments = None
        if positions is not None:  # a packed example begins wherever a real token's position is 0
            begins = positions == 0 if mask is None else (positions == 0) & mask
            segments = begins.cumsum(dim=1).expand(batch, length)
        else:
            positions = torch.arange(length, device=x.device)[None]
            if mask is not None:  # count from each row's first real token
                positions = positions - (mask.cumsum(dim=1) == 0).sum(dim=1, keepdim=True)
        return Context(positions, self.ropes, x.dtype, mask=mask, segments=segments)


class Decoder(nn.Module):
    """A causal language model with random weights. `fakmodels.load` and `fakmodels.build` are the usual ways to one."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.origin = Origin()
        self.retrained = False  # whether the weights are no longer those of the origin
        self.model = Trunk(spec)
        with torch.device("meta" if spec.tied else torch.get_default_device()):
            self.lm_head = Linear(spec.width, spec.vocab_size, bias=False)
        if spec.tied:
            self.tie_weights()

    def forward(
        self,
        input_ids: Tensor | None = None,
        *,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache: Cache | None = None,
        logits_to_keep: int = 0,
        labels: Tensor | None = None,
        num_items: int | Tensor | None = None,
        router_loss_weight: float = 0.0,
        **unset: None,  # PEFT passes transformers' output flags, as None
    ) -> Tensor:
        """Logits [batch, length, vocabulary], or only the last `logits_to_keep`; with `labels`, the loss.

        Labels are shifted here, and -100 is ignored. The loss is their mean, or their sum over `num_items`. The
        routers' balancing loss is added in the same proportion: it counts as much as these labels do.
        """
        if unknown := [name for name, value in unset.items() if value is not None]:
            raise TypeError(f"the model takes no argument {unknown[0]}; hooks give hidden states")
        routing: list[tuple[Tensor, Tensor]] | None = [] if router_loss_weight else None
        hidden = self.model(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            cache=cache,
            _routing=routing,
        )
        if labels is None:
            return self._logits(hidden[:, -logits_to_keep:])
        if labels.shape != hidden.shape[:2]:
            raise ValueError(f"labels must have shape {list(hidden.shape[:2])}, not {list(labels.shape)}")
        if position_ids is not None:  # nothing predicts the first token of a packed example
            labels = labels.masked_fill(position_ids == 0, IGNORED)
        targets = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
        labelled = (targets != IGNORED).sum()
        total = self._summed_loss(hidden, targets)
        if routing:
            real = torch.ones_like(labels) if attention_mask is None else attention_mask
            total = total + router_loss_weight * labelled * balancing_loss(routing, real.flatten() != 0)
        count = labelled if num_items is None else num_items
        return total / (count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1))

    def _logits(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden)
        return ops.softcap(logits, self.spec.logit_softcap) if self.spec.logit_softcap else logits

    def _summed_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        head = fusable_weight(self.lm_head)
        if head is None:
            logits = self._logits(hidden).flatten(0, 1)
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            return nn.functional.cross_entropy(logits, targets.flatten().long(), reduction="sum")
        return ops.linear_cross_entropy(hidden, head, targets, softcap=self.spec.logit_softcap, num_items=1)

    @property
    def device(self) -> torch.device:
        return self.model.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """How the dense weights are stored."""
        return self.model.norm.weight.dtype

    @property
    def config(self) -> "_PeftConfig":
        """With the attribute below, what PEFT expects of a causal language model. `spec` describes this one."""
        model_type = (self.origin.config or {}).get("model_type", "fakmodels")
        return _PeftConfig(model_type, self.spec.vocab_size, self.spec.tied)

    prepare_inputs_for_generation = None

    def checkpoint_activations(self, enabled: bool = True) -> Self:
        """Keep only each layer's input for the backward pass, and run the layer again there."""
        self.model.checkpointing = enabled
        return self

    def new_cache(self, batch: int = 1) -> Cache:
        """An empty key/value cache. On a CPU, 16-bit weights get float16, which is eight times finer than bfloat16."""
        dtype = torch.float16 if self.device.type == "cpu" and self.dtype.itemsize == 2 else self.dtype
        return Cache([layer.attention for layer in self.spec.layers], batch, self.device, dtype)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        result = super().load_state_dict(state_dict, strict, assign)
        if assign and self.spec.tied:  # the head and the table each got a parameter of their own
            self.tie_weights()
        return result

    def tie_weights(self) -> None:
        table = self.model.embed_tokens.matrix()
        if isinstance(table, ops.Packed):
            self.lm_head.pack("weight", table)
        else:
            self.lm_head.weight = self.model.embed_tokens.weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moving a model replaces its buffers one by one, and on some devices its parameters: tie the head again."""
        head, table = self.lm_head.state_dict(keep_vars=True), self.model.embed_tokens.state_dict(keep_vars=True)
        tied = any(name in head and head[name] is table.get(name) for name in ("weight", "weight_blocks"))
        del head, table
        super()._apply(fn, recurse)
        if tied:
            self.tie_weights()
        return self
