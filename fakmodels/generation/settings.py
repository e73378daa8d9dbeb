"""How to generate: what the caller asked for, over the model's own defaults."""

import logging
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, TypedDict

from ..cache import Cache
from ..decoder import Decoder
from ..families import Config

log = logging.getLogger("fakmodels")
# Keys of generation_config.json that would change the text, with the value that leaves each one off.
_UNIMPLEMENTED = {"num_beams": 1, "no_repeat_ngram_size": 0, "typical_p": 1, "min_new_tokens": 0, "min_length": 0}
_UNIMPLEMENTED |= dict.fromkeys(("suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings"), 0)


class Options(TypedDict, total=False):
    """Keyword arguments of every generating function. None, or leaving one out, gives the model's default."""

    top_k: int | None  # 0 is off
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    seed: int | None  # by default, drawn from torch's generator
    stop_ids: Collection[int] | None
    batch_size: int  # how many prompts are decoded together
    cache: Cache | None  # from `model.new_cache()`, for one prompt: what it holds of that is not run again


@dataclass(frozen=True, kw_only=True)
class Settings:
    max_new_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    stop_ids: Collection[int]
    seed: int | None = None
    batch_size: int = 16
    cache: Cache | None = None

    def __post_init__(self) -> None:
        limit = self.max_new_tokens
        for name, holds, rule in (
            ("max_new_tokens", limit is None or (isinstance(limit, int) and limit >= 0), "a whole number, 0 or more"),
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", isinstance(self.top_k, int) and self.top_k >= 0, "a whole number, 0 or more"),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "above 0"),
            ("batch_size", self.batch_size >= 1, "1 or more"),
        ):
            if not holds:
                raise ValueError(f"{name} must be {rule}, not {getattr(self, name)}")


def settings_for(
    model: Decoder,
    max_new_tokens: int | None,
    temperature: float | None,
    options: Options,
    more_stop_ids: Collection[int] = (),
) -> Settings:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unknown option {min(unknown)!r}: choose from {', '.join(sorted(Options.__optional_keys__))}")
    published = model.origin.generation_config
    if ignored := [key for key, off in _UNIMPLEMENTED.items() if published.get(key) and published[key] != off]:
        log.warning("Not implemented, and so left out, from generation_config.json: %s", ", ".join(ignored))
    config = Config(published, "generation_config.json: ")
    model_samples = config.get("do_sample", bool, False)
    if temperature is None:
        samples = model_samples or any(options.get(key) is not None for key in ("top_k", "top_p", "min_p"))
        temperature = config.get("temperature", float, 1.0) if samples else 0.0
    defaults: dict[str, Any] = {
        "top_k": config.get("top_k", int, 50 if model_samples else 0),  # configs that omit it mean transformers' 50
        "top_p": config.get("top_p", float, 1.0),
        "min_p": config.get("min_p", float, 0.0),
        "repetition_penalty": config.get("repetition_penalty", float, 1.0),
        "stop_ids": {*_stop_ids(published), *_stop_ids(model.origin.config or {}), *more_stop_ids},
    }
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    return Settings(max_new_tokens=max_new_tokens, temperature=temperature, **(defaults | given))


def _stop_ids(config: dict) -> list[int]:
    found = config.get("eos_token_id")
    ids = [] if found is None else found if isinstance(found, list) else [found]
    if not all(type(token) is int for token in ids):
        raise ValueError(f"eos_token_id must be an id or a list of ids, not {found!r:.60}")
    return ids
