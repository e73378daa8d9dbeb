"""The decoder that every family is: a trunk as the spec describes it, a head, and the next-token loss."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import ops
from .cache import Batch, Cache
from .layers.copies import sharing_copy
from .layers.hooks import built_in
from .layers.linear import Linear, fusable_weight
from .layers.loss import next_token_loss, next_tokens
from .layers.registry import module_for
from .layers.routing import Routing
from .layers.shared_prefixes import SharedPrefixes
from .layers.trunk import Trunk, placed
from .origin import Origin
from .spec import Spec


@dataclass
class _PeftConfig:
    model_type: str
    vocab_size: int
    tie_word_embeddings: bool


class _Kept(dict[str, Any]):
    """What generation keeps between calls, such as recorded steps. A copy of the model starts without any."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Kept, ()


@built_in
class Decoder(nn.Module):
    """A causal language model with random weights. `fakmodels.load` and `fakmodels.build` are the usual ways to one."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.origin = Origin()
        self.retrained = False  # whether the weights are no longer those of the origin
        self.kept = _Kept()
        self.group = ops.Group()  # the processes that each hold a part of the model
        self.draft_head: Decoder | None = None
        self.model: Trunk = module_for(spec)(spec)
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
        cache: Cache | Batch | None = None,
        logits_to_keep: int = 0,
        labels: Tensor | None = None,
        num_items: int | Tensor | None = None,
        router_loss_weight: float = 0.0,
        logprobs: bool = False,
        temperature: float = 1.0,
        share_prefixes: bool | SharedPrefixes = False,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        **unset: None,  # PEFT passes transformers' output flags, as None
    ) -> Tensor:
        """Logits [batch, length, vocabulary], or only the last `logits_to_keep`; with `labels`, the loss.

        `attention_mask` [batch, length] is 0 for padding, and positions count from each row's first real token. Without
        a cache, each 0 in `position_ids` begins a packed example. `inputs_embeds` takes the place of the ids.

        Labels are shifted here, and -100 is ignored. The loss is their mean, or their sum over `num_items`. The
        routers' balancing loss is added in the same proportion: it counts as much as these labels do.
        `loss(final states, shifted labels)` gives that sum in place of the head and the cross-entropy.
        With `logprobs`, the result is each label's log-probability at this `temperature`, in the labels' shape.
        `share_prefixes` lets packed examples that start alike share that work, which changes only the rounding.
        Generation passes a `Batch` as the cache, since it chooses the rows, the positions and the logits itself.
        """
        unknown = [name for name, value in unset.items() if value is not None]
        if unknown:
            raise TypeError(f"the model takes no argument {unknown[0]}; hooks give hidden states")
        if logprobs and labels is None:
            raise ValueError("logprobs are those of the labels: pass labels too")
        routing: list[Routing] | None = [] if router_loss_weight else None
        keep = logits_to_keep if labels is None else 0
        with nullcontext() if cache is None else placed(cache, input_ids, inputs_embeds, attention_mask, keep) as batch:
            hidden = self.model(
                input_ids,
                attention_mask=attention_mask,
                position_ids=position_ids,
                inputs_embeds=inputs_embeds,
                cache=batch,
                routing=routing,
                share_prefixes=share_prefixes,
            )
            if labels is None:
                return self.logits_of(hidden[:, -keep:] if batch is None else batch.keep(hidden))  # 0 keeps them all
            if logprobs:
                predicted = self._logprobs(hidden, next_tokens(labels, hidden, position_ids), temperature)
                return predicted.roll(1, dims=1)  # from the position that predicts a label to the label's own
            return next_token_loss(
                loss or self._summed_loss,
                hidden,
                labels,
                attention_mask=attention_mask,
                position_ids=position_ids,
                num_items=num_items,
                routing=routing,
                router_loss_weight=router_loss_weight,
            )

    def logits_of(self, hidden: Tensor) -> Tensor:
        """From final states [batch, length, width]."""
        if not hidden.shape[1]:
            return hidden.new_empty(len(hidden), 0, self.spec.vocab_size)
        logits = self.lm_head(hidden)
        return ops.softcap(logits, self.spec.logit_softcap) if self.spec.logit_softcap else logits

    def _summed_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The head and the cross-entropy, summed over tokens: `num_items=1` leaves the division to the caller."""
        head = fusable_weight(self.lm_head)
        if head is None:
            logits = self.logits_of(hidden).flatten(0, 1)
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
            return nn.functional.cross_entropy(logits, targets.flatten().long(), reduction="sum")
        return ops.linear_cross_entropy(hidden, head, targets, softcap=self.spec.logit_softcap, num_items=1)

    def _logprobs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        head = fusable_weight(self.lm_head)
        if head is None:
            logits = self.logits_of(hidden)
            logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature
            return -nn.functional.cross_entropy(logits.mT, targets.long(), reduction="none")
        # The head is linear, so dividing its input and its cap divides the logits.
        softcap = self.spec.logit_softcap and self.spec.logit_softcap / temperature
        return ops.token_logprobs(hidden / temperature, head, targets, softcap=softcap)

    @property
    def device(self) -> torch.device:
        return self.model.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """How the dense weights are stored."""
        return self.model.norm.weight.dtype

    @property
    def config(self) -> _PeftConfig:
        """With the attribute below, what PEFT expects of a causal language model. `spec` describes this one."""
        model_type = (self.origin.config or {}).get("model_type", "fakmodels")
        return _PeftConfig(model_type, self.spec.vocab_size, self.spec.tied)

    prepare_inputs_for_generation = None

    def train(self, mode: bool = True) -> Self:
        """Weights that will learn leave their file's mapping, which drops all changes if that file is written anew."""
        for parameter in self.parameters() if mode else ():
            if parameter.requires_grad and type(parameter) is nn.Parameter and _is_mapped(parameter):
                parameter.data = parameter.data.clone()
        return super().train(mode)

    def checkpoint_activations(self, enabled: bool = True) -> Self:
        """Keep only each layer's input for the backward pass, and run the layer again there."""
        self.model.checkpointing = enabled
        return self

    def variant(self, substitute: Callable[[nn.Module], nn.Module | None]) -> Self:
        """Another model on the same weights, with each module replaced by what `substitute` gives, or dropped."""
        twin = sharing_copy(self, substitute)
        twin.kept = _Kept()
        return twin

    def use_draft_head(self, head: "Decoder | None") -> None:
        """It moves with the model, but is no submodule."""
        vars(self)["draft_head"] = head

    def new_cache(self, batch: int = 1) -> Cache:
        """An empty key/value cache. On a CPU, 16-bit weights get float16, which is eight times finer than bfloat16.

        A layer whose keys or values pass float16's range then moves to float32.
        """
        dtype = torch.float16 if self.device.type == "cpu" and self.dtype.itemsize == 2 else self.dtype
        return Cache(self.spec.mixers, batch, self.device, dtype)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if assign:
            self.kept.clear()
        result = super().load_state_dict(state_dict, strict, assign)
        if assign and self.spec.tied:  # the head and the table each got a parameter of their own
            self.tie_weights()
        return result

    def ignores_tensor(self, name: str) -> bool:
        """Whether a checkpoint may hold this tensor, by our name for it, although the model has no use for it."""
        return False

    def tie_weights(self) -> None:
        table = self.model.embed_tokens.matrix()
        if isinstance(table, ops.Packed):
            self.lm_head.pack("weight", table)
        else:
            self.lm_head.weight = self.model.embed_tokens.weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moving a model replaces its buffers one by one, and on some devices its parameters: tie the head again."""
        self.kept.clear()  # recordings would hold on to the old weights
        head = self.lm_head.state_dict(keep_vars=True)
        table = self.model.embed_tokens.state_dict(keep_vars=True)
        tied = any(name in head and head[name] is table.get(name) for name in ("weight", "weight_blocks"))
        del head, table
        super()._apply(fn, recurse)
        if tied:
            self.tie_weights()
        if self.draft_head is not None:
            self.draft_head._apply(fn)  # noqa: SLF001
        return self


def _is_mapped(tensor: Tensor) -> bool:
    return tensor.is_cpu and not tensor.untyped_storage().resizable() and not tensor.is_shared()
