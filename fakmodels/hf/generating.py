"""transformers' `generate` on our engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from .. import ops
from ..decoder import Decoder
from ..generation import Engine
from ..generation.request import Request
from ..generation.settings import unimplemented
from ..layers.copies import sharing_copy
from ..layers.linear import Linear, fusable_weight
from ..layers.lora import LoRA
from ..layers.peft_lora import plain_lora
from .mixing import Mix

_LEAST_ROWS = 64  # that run at once, if there are so many
_OUTPUTS = ("output_scores", "output_logits", "output_hidden_states", "output_attentions", "max_time")
Criterion = Callable[[Tensor, None], Any]


def beyond_the_engine(config: GenerationConfig, arguments: dict[str, Any]) -> list[str]:
    """What a call asks for that only transformers' own loop can do."""
    settings = config.to_dict()
    given = [name for name, value in arguments.items() if isinstance(value, Tensor) or value]
    return [*unimplemented(settings), *(name for name in _OUTPUTS if settings.get(name)), *given]


def generate(
    decoder: Decoder,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    config: GenerationConfig,
    criteria: Sequence[Criterion],
    streamer: Any,
    mix: Mix | None,
) -> Tensor:
    """The prompts as they were given, each followed by its answer, its stop token and padding."""
    stop_ids = [] if config.eos_token_id is None else torch.tensor(config.eos_token_id).view(-1).tolist()
    pad_id = next(each for each in (config.pad_token_id, *stop_ids, 0) if each is not None)
    if attention_mask is None:
        attention_mask = torch.ones_like(input_ids) if config.pad_token_id in (*stop_ids, None) else input_ids != pad_id
    copies = config.num_return_sequences or 1
    sequences = input_ids.repeat_interleave(copies, dim=0)
    real = attention_mask.repeat_interleave(copies, dim=0) != 0
    options = _options(config, input_ids.shape[1], decoder.spec.context)

    if mix is None:
        model = decoder.variant(_natively_adapted) if any(map(plain_lora, decoder.modules())) else decoder
        mix = Mix(model, {}, [None] * len(input_ids))
    model, adapters, names = mix
    if len(names) not in (len(input_ids), len(sequences)):
        raise ValueError(f"adapter_names has {len(names)} names for {len(input_ids)} prompts")
    names = [name for name in names for _ in range(len(sequences) // len(names))]
    rows = min(len(sequences), max(_LEAST_ROWS, ops.backends.limits(model.device).requests))
    with closing(Engine(model, adapters=adapters, max_batch=rows)) as engine:
        requests = [
            engine.add(ids[kept], adapter=name, stop_ids=stop_ids, **options)
            for ids, kept, name in zip(sequences, real, names, strict=True)
        ]
        if streamer:
            streamer.put(sequences.cpu())
        stopped = [False] * len(requests)
        for column in _columns(engine, requests, stopped):
            tokens = torch.tensor([pad_id if token is None else token for token in column])
            sequences = torch.cat([sequences, tokens[:, None].to(sequences)], dim=1)
            if streamer:
                streamer.put(tokens)
            for criterion in criteria:
                for row in torch.as_tensor(criterion(sequences, None)).expand(len(requests)).nonzero():
                    stopped[row] = True
                    engine.cancel(requests[row])
    if streamer:
        streamer.end()
    return sequences


def _columns(engine: Engine, requests: list[Request], stopped: list[bool]) -> Iterator[list[int | None]]:
    """Each row's next token, or None once it has ended. Rows run at their own pace, and criteria expect lockstep."""
    written = 0
    while True:
        while any(request.finish is None and len(request.ids) <= written for request in requests):
            for event in engine.step():
                if event.request.error is not None:
                    raise event.request.error
        answers = [[] if is_stopped else each.ids_with_stop for each, is_stopped in zip(requests, stopped, strict=True)]
        if all(len(answer) <= written for answer in answers):
            return
        yield [answer[written] if len(answer) > written else None for answer in answers]
        written += 1


def _options(config: GenerationConfig, width: int, context: int) -> dict[str, Any]:
    """With transformers' defaults, so that nothing is left to the engine's."""

    def setting(name: str, default: Any) -> Any:
        value = getattr(config, name)
        return default if value is None else value

    max_new_tokens = setting("max_new_tokens", setting("max_length", min(width + 20, context)) - width)
    if max_new_tokens < 1:
        raise ValueError(f"the prompts have {width} tokens, which leaves no room for an answer: raise max_new_tokens")
    return {
        "max_new_tokens": max_new_tokens,
        "temperature": setting("temperature", 1.0) if config.do_sample else 0.0,
        "top_k": setting("top_k", 50),
        "top_p": setting("top_p", 1.0),
        "min_p": setting("min_p", 0.0),
        "repetition_penalty": setting("repetition_penalty", 1.0),
        "suppress_tokens": setting("suppress_tokens", []),
    }


def _natively_adapted(module: nn.Module) -> nn.Module:
    """One of PEFT's plain layers as ours, on the same weights. The engine can replay that, and not PEFT's code."""
    adapted = plain_lora(module)
    if adapted is None or fusable_weight(module) is None:
        return module
    linear = sharing_copy(adapted.base, lambda child: child)
    if adapted.pair is not None:
        assert isinstance(linear, Linear)
        linear.adapt("weight", LoRA(*adapted.pair))
    return linear
