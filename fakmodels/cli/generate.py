"""`fakmodels generate`. The answer goes to stdout, and everything else to stderr."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import DisallowNone, Positional

from ..utils.files import read_settings
from ..utils.validation import Names
from .answer_options import AnswerOptions
from .terminal import note

BUILT_IN_PROMPT = "Explain in two sentences why the sky is blue."
_SCHEMA_KEYWORDS = {"type", "properties", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


@dataclass(kw_only=True)
class Options(AnswerOptions):
    """Answer a prompt. With none: chat on a terminal, or else read it from stdin."""

    message: Positional[DisallowNone[str | None]] = None
    """The prompt, in quotes."""
    prompt: DisallowNone[str | None] = None
    """The same, as a flag."""
    prompts_file: Path | None = None
    """One prompt a line, or rows as in a training file, whose answers are held back. Answers come as JSON lines."""
    prompt_column: str | None = None
    """The column of that file that holds the prompt. By default the one that the model was trained on."""
    prompt_template: str | None = None
    """A prompt made of that file's columns, such as "{Subject}: {Body}". By default as in training."""
    completion_column: Names = None
    """The columns of that file that hold the expected answer. By default those that the model was trained on."""
    schema: Path | None = None
    """A file with a JSON schema. The answer, after any reasoning, is JSON that fits it."""
    batch_size: int | None = None
    """How many prompts of the file are decoded together. By default 16, or 256 on an NVIDIA GPU."""


def run(options: Options) -> None:
    """Inputs are looked for first, so that a mistyped name does not wait for the model."""
    schema = _read_schema(options.schema) if options.schema else None
    prompt = options.message if options.prompt is None else options.prompt
    if options.prompts_file:
        from ..data.sources import find_file

        find_file(options.prompts_file)
    elif prompt is None and not (sys.stdin and sys.stdin.isatty()):
        prompt = _piped_prompt()

    from .chat_session import ChatSession
    from .prompts import read_prompts

    with options.team() as team:
        session = ChatSession(options, schema, options.batch_size if options.prompts_file else 1, team)
        if options.prompts_file:
            columns = options.prompt_column, options.completion_column
            usage = session.model.origin.usage
            session.answer_all(
                read_prompts(options.prompts_file, session.tokenizer, *columns, usage, options.prompt_template)
            )
        elif prompt is not None:
            session.answer(prompt)
        else:
            from .conversation import converse

            converse(session)


def check(options: Options) -> None:
    if options.batch_size is not None and options.batch_size < 1:
        raise ValueError(f"--batch-size must be 1 or more, not {options.batch_size}")
    if options.message is not None and options.prompt is not None:
        raise ValueError(f"{options.message!r:.60} is a second prompt: put a prompt of several words in quotes")
    if options.prompts_file and (options.prompt, options.message) != (None, None):
        raise ValueError("give --prompt or --prompts-file, not both")
    for_a_file = options.prompt_column or options.prompt_template or options.completion_column
    if not options.prompts_file and (for_a_file or options.logprobs is not None):
        raise ValueError("--prompt-template, --prompt-column, --completion-column and --logprobs need --prompts-file")


def _piped_prompt() -> str:
    piped = sys.stdin.buffer.read().decode("utf-8-sig") if sys.stdin else ""
    if piped.strip():
        return piped.replace("\r\n", "\n").removesuffix("\n")
    note(f"No prompt was given, so asking: {BUILT_IN_PROMPT}")
    return BUILT_IN_PROMPT


def _read_schema(path: Path) -> dict[str, Any]:
    """The schema itself, or one in the wrapping of OpenAI's `response_format`."""
    match read_settings(path):
        case {"json_schema": {"schema": dict(schema)}} | {"schema": dict(schema)} | schema:
            if schema and not schema.keys() & _SCHEMA_KEYWORDS:  # as a schema, it would allow any JSON
                raise ValueError(f'{path} is not a JSON schema: it has no "type", "properties", "enum" or the like')
            return schema
