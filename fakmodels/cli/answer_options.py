"""The flags that say how `fakmodels generate` writes each prompt, and samples its answer."""

from dataclasses import dataclass, field
from typing import Literal

from tyro.conf import DisallowNone, FlagCreatePairsOff, UseAppendAction

from .engine_options import EngineOptions


@dataclass(kw_only=True)
class Sampling:
    """Each goes to a request under the same name."""

    max_new_tokens: int | None = None
    """By default, up to a stop token or a full context."""
    temperature: float | None = None
    """0 is greedy. This and the next four default to the model's own settings."""
    top_k: int | None = None
    """Keep the k likeliest tokens; 0 is off."""
    top_p: float | None = None
    """Keep the likeliest tokens that together reach this probability."""
    min_p: float | None = None
    """Drop tokens less likely than this share of the likeliest."""
    repetition_penalty: float | None = None
    """Above 1, tokens already in the text become less likely."""
    presence_penalty: float | None = None
    """Taken from the logit of each token that the answer already has."""
    frequency_penalty: float | None = None
    """The same, once for each time that the answer has it."""
    logit_bias: dict[int, float] = field(default_factory=dict)
    """Pairs of a token's id and what is added to its logit."""
    seed: int | None = None
    """One seed gives one text."""
    stop: UseAppendAction[list[str]] = field(default_factory=list)
    """End the answer before this text. May be given more than once."""
    logprobs: int | None = None
    """With --prompts-file: write each token's log-probability, with this many of the likeliest tokens."""


@dataclass(kw_only=True)
class AnswerOptions(Sampling, EngineOptions):
    system: DisallowNone[str | None] = None
    """A system prompt. By default the one that the model was trained with."""
    raw: FlagCreatePairsOff[bool] = False
    """Continue the prompt as plain text, without the chat template."""
    thinking: Literal["on", "off"] | None = None
    """For models that can think before they answer. By default as in the run that trained the model."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    """The nearest effort that the model has. For one with only a switch, any but none turns thinking on."""
    parse_special_tokens: DisallowNone[bool | None] = None
    """Read a special token's string in a message as that token. By default as in the run that trained the model."""
