"""`fakmodels generate`. The answer goes to stdout, and everything else to stderr."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tyro.conf import DisallowNone, FlagCreatePairsOff, UseAppendAction

from .options import ModelOptions
from .prompts import read_prompts

BUILT_IN_PROMPT = "Explain in two sentences why the sky is blue."


@dataclass(kw_only=True)
class Options(ModelOptions):
    """Answer a prompt. With none: chat on a terminal, or else read it from stdin."""

    prompt: DisallowNone[str | None] = None
    """The user's message."""
    prompts_file: Path | None = None
    """One prompt a line, or rows as for training, whose answers are held back. Answers come as JSON lines."""
    prompt_column: str | None = None
    """The file's column that holds the prompt, where its name is not a usual one."""
    completion_column: str | None = None
    """The file's column that holds the expected answer."""
    system: DisallowNone[str | None] = None
    """A system prompt."""
    raw: FlagCreatePairsOff[bool] = False
    """Continue the prompt as plain text, without the chat template."""
    thinking: Literal["on", "off"] | None = None
    """For models that can think before they answer."""
    reasoning_effort: Literal["low", "medium", "high"] | None = None
    """For gpt-oss."""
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
    seed: int | None = None
    """One seed gives one text."""
    stop: UseAppendAction[list[str]] = field(default_factory=list)
    """End the answer before this text. May be given more than once."""
    batch_size: int = 16
    """How many prompts of the file are decoded together."""


def run(options: Options) -> None:
    if options.prompt is not None and options.prompts_file:
        raise ValueError("give --prompt or --prompts-file, not both")
    prompts = None
    if options.prompts_file:
        prompts = read_prompts(options.prompts_file, options.prompt_column, options.completion_column)
    elif options.prompt_column or options.completion_column:
        raise ValueError("--prompt-column and --completion-column need --prompts-file")
    prompt = options.prompt
    if prompt is None and prompts is None and not (sys.stdin and sys.stdin.isatty()):
        piped = sys.stdin.buffer.read().decode("utf-8-sig") if sys.stdin else ""
        prompt = piped.replace("\r\n", "\n").removesuffix("\n") if piped.strip() else BUILT_IN_PROMPT
        if not piped.strip():
            print(f"No prompt was given, so asking: {prompt}", file=sys.stderr)

    from .chat_session import ChatSession

    session = ChatSession(options)
    if prompts is not None:
        session.answer_all(prompts)
    elif prompt is not None:
        session.answer(prompt)
    else:
        session.converse()
