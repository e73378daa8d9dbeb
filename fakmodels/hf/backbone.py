"""The trunk, with the arguments and outputs of a transformers base model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import MoeModelOutputWithPast

from .. import ops
from ..cache import Cache
from ..decoder import Decoder
from ..layers.routing import Routing
from .mixing import adapter_names

# What transformers' callers pass along, and which changes nothing here. Packed examples are found from position_ids.
_WITHOUT_EFFECT = {
    "cache_position",
    "cu_seq_lens_k",
    "cu_seq_lens_q",
    "max_length_k",
    "max_length_q",
    "num_items_in_batch",
    "return_dict",
    "seq_idx",
    "token_type_ids",
}
# Newer releases of transformers say `cache` for `past_key_values`. Both are taken, and outputs use the release's own.
_CACHE_FIELD = "cache" if "cache" in MoeModelOutputWithPast.__dataclass_fields__ else "past_key_values"


class Backbone(nn.Module):
    """`model.base_model`. TRL calls it, and then applies the head in its own way."""

    def __init__(self, decoder: Decoder, precision: ops.Precision | None) -> None:
        super().__init__()
        self.model = decoder.model
        self.decoder = [decoder]  # in a list, so that it is no submodule
        self.precision = precision

    def forward(self, *arguments: Any, **options: Any) -> MoeModelOutputWithPast:
        (decoder,) = self.decoder
        with arithmetic(decoder, self.precision):
            output, _ = run_trunk(decoder, *arguments, **options)
        output.last_hidden_state = as_stock(decoder, output.last_hidden_state)
        return output


@contextmanager
def arithmetic(decoder: Decoder, precision: ops.Precision | None) -> Iterator[None]:
    """On a CPU the precision does for 16-bit weights what autocast is meant to, and keeps float32 in between."""
    with ExitStack() as stack:
        stack.enter_context(ops.precision(precision or ops.current_precision()))
        if decoder.device.type == "cpu" and decoder.dtype.itemsize == 2:
            stack.enter_context(torch.autocast("cpu", enabled=False))
        yield


def as_stock(decoder: Decoder, hidden: Tensor) -> Tensor:
    """The trunk's output as transformers has it: in the weights' dtype, and before Granite's division."""
    divisor = getattr(decoder.spec, "logit_divisor", None)
    return (hidden * divisor if divisor else hidden).to(decoder.dtype)


def run_trunk(
    decoder: Decoder,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_values: Cache | None = None,
    inputs_embeds: Tensor | None = None,
    use_cache: bool | None = None,
    output_hidden_states: bool | None = None,
    output_router_logits: bool | None = None,
    cache: Cache | None = None,
    **others: Any,
) -> tuple[MoeModelOutputWithPast, list[Routing]]:
    """The last hidden state is the head's input. Padding is not computed where that can be helped, and gives zeros."""
    unknown = [name for name, value in others.items() if name not in _WITHOUT_EFFECT and _is_set(value)]
    if unknown:
        raise TypeError(f"a model of fakmodels does not support {unknown[0]}")
    given = past_key_values if cache is None else cache
    cache = _cache_for(decoder, given, use_cache, inputs_embeds if input_ids is None else input_ids)
    real = None  # [batch, length], if the real tokens are laid end to end
    is_padded = cache is None and position_ids is None and _has_padding(attention_mask, input_ids)
    if is_padded and adapter_names(decoder) is None:
        assert input_ids is not None and attention_mask is not None
        real = attention_mask != 0
        has_begun = real.cumsum(dim=1) > 0  # positions count from each row's first real token
        position_ids = (has_begun.cumsum(dim=1) - 1)[real][None]
        input_ids = input_ids[real][None]
        attention_mask = None

    def padded(values: Tensor) -> Tensor:
        if real is None:
            return values
        return values.new_zeros(*real.shape, values.shape[-1]).index_put((real,), values.flatten(0, -2))

    routing: list[Routing] = []
    with _layer_inputs(decoder, bool(output_hidden_states)) as states:
        hidden = decoder.model(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            cache=cache,
            routing=routing if output_router_logits else None,
        )
    hidden = padded(hidden)
    routing = [
        Routing(padded(logits).flatten(0, -2), padded(chosen).flatten(0, -2), is_sigmoid)
        for logits, chosen, is_sigmoid in routing
    ]
    earlier = [padded(state).to(decoder.dtype) for state in states]
    output = MoeModelOutputWithPast(
        last_hidden_state=hidden,
        hidden_states=(*earlier, as_stock(decoder, hidden)) if output_hidden_states else None,
        router_logits=tuple(layer.logits for layer in routing) if output_router_logits else None,
        **{_CACHE_FIELD: cache},
    )
    return output, routing


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def _has_padding(mask: Tensor | None, ids: Tensor | None) -> bool:
    if mask is None or ids is None:
        return False
    return mask.shape == ids.shape and 0 < int(mask.count_nonzero()) < mask.numel()


def _cache_for(decoder: Decoder, given: object, use_cache: bool | None, inputs: Tensor | None) -> Cache | None:
    """A new one only if it is asked for by name, and no gradient is."""
    if isinstance(given, Cache):
        return given
    if given is not None:
        raise TypeError("the cache (past_key_values) must be what this model returned, and not one of transformers'")
    if use_cache and inputs is not None and not (torch.is_grad_enabled() and decoder.training):
        return decoder.new_cache(len(inputs))
    return None


@contextmanager
def _layer_inputs(decoder: Decoder, wanted: bool) -> Iterator[list[Tensor]]:
    states: list[Tensor] = []
    with ExitStack() as stack:
        for layer in decoder.model.layers if wanted else ():
            stack.enter_context(layer.register_forward_pre_hook(lambda _, arguments: states.append(arguments[0])))
        yield states
