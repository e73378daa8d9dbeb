"""How to generate: what the caller asked for, over the model's own defaults."""

import logging
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypedDict

import torch

from ..decoder import Decoder
from ..families import Config
from ..utils.validation import MustBe, WholeNumber, check_fields

log = logging.getLogger("fakmodels")
MOST_LOGPROBS = 100
# Keys of generation_config.json that would change the text, with the value that leaves each one off.
_UNIMPLEMENTED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "min_new_tokens": 0,
    "min_length": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "top_h": None,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "begin_suppress_tokens": None,
    "bad_words_ids": None,
    "sequence_bias": None,
    "stop_strings": None,
    "watermarking_config": None,
}

Share = Annotated[float, MustBe("from 0 to 1", ge=0, le=1)]
Offset = Annotated[float, MustBe("a number from -1e30 to 1e30", ge=-1e30, le=1e30)]


class SamplingOptions(TypedDict, total=False):
    """Keyword arguments of every request. None, or leaving one out, gives the model's default."""

    top_k: int | None  # 0 is off
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None  # taken from the logit of each token that the answer already has
    frequency_penalty: float | None  # the same, for each time that it has it
    logit_bias: Mapping[int, float] | None  # added to these ids' logits
    suppress_tokens: Collection[int] | None  # ids that are never chosen
    seed: int | None  # by default, drawn from torch's generator
    stop_ids: Collection[int] | None


class SettingsOptions(SamplingOptions, total=False):
    max_new_tokens: int | None  # by default, none: up to a stop token or a full context
    min_tokens: int | None  # no stop id is chosen before the answer has this many tokens
    temperature: float | None
    logprobs: int | None  # give each token's log-probability, and those of this many likeliest tokens
    cache_salt: str | None  # a cached prefix is shared only between requests with the same salt


@dataclass(frozen=True, kw_only=True)
class Settings:
    max_new_tokens: WholeNumber | None = None
    min_tokens: WholeNumber = 0
    temperature: Annotated[float, MustBe("0 or more", ge=0, allow_inf_nan=False)]
    top_k: WholeNumber
    top_p: Share
    min_p: Share
    repetition_penalty: Annotated[float, MustBe("above 0", gt=0, allow_inf_nan=False)]
    presence_penalty: Offset = 0.0
    frequency_penalty: Offset = 0.0
    logit_bias: dict[int, Offset] = field(default_factory=dict)
    suppress_tokens: frozenset[Annotated[int, MustBe("a token id", ge=0, lt=2**63)]] = frozenset()
    stop_ids: frozenset[int]
    seed: int = 0
    logprobs: Annotated[int, MustBe(f"from 0 to {MOST_LOGPROBS}", ge=0, le=MOST_LOGPROBS)] | None = None
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        check_fields(self)


def settings_for(model: Decoder, options: Mapping[str, Any], more_stop_ids: Collection[int] = ()) -> Settings:
    """The `SettingsOptions` among these options, over the defaults of the model's generation_config.json."""
    given = {key: options[key] for key in SettingsOptions.__optional_keys__ if options.get(key) is not None}
    for key in given.keys() & {"stop_ids", "suppress_tokens"}:
        given[key] = frozenset(map(operator.index, given[key]))
    published = model.origin.generation_config
    if ignored := unimplemented(published):
        notice_once(model, f"Not implemented, and so left out, from generation_config.json: {', '.join(ignored)}")

    config = Config(published, "generation_config.json: ")
    model_samples = config.get("do_sample", bool, False)
    samples = model_samples or any(key in given for key in ("top_k", "top_p", "min_p"))
    defaults: dict[str, Any] = {
        "top_k": config.get("top_k", int, 50 if model_samples else 0),  # configs that omit it mean transformers' 50
        "top_p": config.get("top_p", float, 1.0),
        "min_p": config.get("min_p", float, 0.0),
        "repetition_penalty": config.get("repetition_penalty", float, 1.0),
        "suppress_tokens": config.get("suppress_tokens", list, []),
        "stop_ids": {*model.origin.stop_ids, *more_stop_ids},
    }
    if "temperature" not in given:
        given["temperature"] = config.get("temperature", float, 1.0) if samples else 0.0
    if "seed" not in given and given["temperature"] != 0:
        given["seed"] = int(torch.randint(2**62, (), device="cpu"))
    settings = Settings(**(defaults | given))

    for token in settings.logit_bias:
        if not 0 <= token < model.spec.vocab_size:
            raise ValueError(f"logit_bias has the id {token}, outside the vocabulary of {model.spec.vocab_size:,}")
    return settings


def unimplemented(generation_config: Mapping[str, Any]) -> list[str]:
    """Its keys that would change the text, and that the engine lacks."""
    return [key for key, off in _UNIMPLEMENTED.items() if generation_config.get(key) not in (off, None, [], {})]


def refuse_unknown_options(options: Mapping[str, Any], known: Collection[str]) -> None:
    unknown = options.keys() - known
    if unknown:
        raise TypeError(f"unknown option {min(unknown)!r}: choose from {', '.join(sorted(known))}")


def notice_once(model: Decoder, message: str, level: int = logging.WARNING) -> None:
    noticed = model.kept.setdefault("notices", set())
    if message not in noticed:
        noticed.add(message)
        log.log(level, "%s", message)
