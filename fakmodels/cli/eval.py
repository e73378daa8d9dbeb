"""`fakmodels eval`."""

import json
from dataclasses import dataclass, fields
from typing import Literal

from tyro.conf import DisallowNone

from ..utils.validation import Names
from .options import ModelOptions


@dataclass(kw_only=True)
class Scoring:
    data: str | tuple[str, ...]
    """Workbooks, folders, JSON, CSV, text or Parquet files, or hf:OWNER/NAME on the hub. Every row is scored."""
    output: str | None = None
    """A JSONL file for each row's answer and figures."""
    reward: Names = None
    """FILE.py:NAME, a function from `completions` and the rows' columns to a list of numbers. Several are added up."""
    reward_weight: float | tuple[float, ...] | None = None
    """One for each reward, in their order. By default 1."""
    trl_rewards: bool = False
    """The rewards were written for TRL, and take each prompt and completion as a list of messages."""
    base: bool = False
    """Also score the model that the run began from, on the same prompts, to show what fine-tuning gained."""
    generate: bool = True
    """Answer each prompt greedily, for the exact match. --no-generate gives the loss alone, much sooner."""
    max_new_tokens: int | None = None
    """The longest answer. By default 256 tokens more than the row's own. `cut_off` is the share that did not end."""
    window: int | None = None
    """The most tokens that are read at once. By default 2048, or the model's context if that is shorter."""
    batch_size: int | None = None
    """Prompts that are answered together. By default 16, or 256 on an NVIDIA GPU."""
    prompt_column: str | None = None
    """The column of prompts. By default the one that the model was trained on, or a usual one such as question."""
    prompt_template: str | None = None
    """A prompt made of columns, such as "{Subject}: {Body}". By default the one that the model was trained with."""
    system: DisallowNone[str | None] = None
    """A system prompt, for the chats that have none. By default as in training; an empty one turns that off."""
    completion_column: Names = None
    """The column of right answers, or several for a JSON object. By default as in training, or a usual one."""
    parse_special_tokens: DisallowNone[bool | None] = None
    """Read a special token's string in the data, such as <|im_end|>, as that token. By default as in training."""
    precision: Literal["fast", "exact"] | None = None
    """exact keeps the inputs of every matmul in floats; fast, the default, rounds them wherever that saves time."""


@dataclass(kw_only=True)
class Options(Scoring, ModelOptions):
    """Score a model on a data file, and print the figures as one JSON object."""

    thinking: Literal["on", "off"] | None = None
    """For models that can think before they answer. By default as in training."""


def run(options: Options) -> int:
    from ..evaluation import evaluate
    from .score_tables import show_scores

    scoring = {field.name: getattr(options, field.name) for field in fields(Scoring)}
    thinking = None if options.thinking is None else options.thinking == "on"
    tokenizer = options.load_tokenizer()
    figures = evaluate(options.load(), tokenizer=tokenizer, thinking=thinking, **scoring)
    print(json.dumps(figures), flush=True)
    show_scores(figures)
    return int("failed" in figures or "failed" in figures.get("base", ()))
