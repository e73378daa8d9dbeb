"""Decides from a row's keys which column holds the prompt, and which the answer."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..utils.validation import Names, as_tuple
from .prompt_template import template_columns
from .row import Row, key_of

TEXT = "text"
FINISH = "finish"  # beside `text`, in what `generate --prompts-file` writes
# In a shape, these stand for what is made of several columns. No key has a capital letter.
FILLED_TEMPLATE = "The template"
ANSWER_OBJECT = "The answer"
CHAT_KEYS = ("messages", "conversations", "conversation")
# The better of two answers, and the worse.
CHOSEN_KEYS = ("chosen", "chosen_messages", "chosen_response", "preferred_output", "preferred_completion")
REJECTED_KEYS = (
    "rejected",
    "rejected_messages",
    "rejected_response",
    "non_preferred_output",
    "non_preferred_completion",
)
PROMPT_KEYS = ("instruction", "prompt", "question", "input")
_ANSWER_KEYS = ("completion", "output", "response", "answer", "generation", *CHOSEN_KEYS)
_ADVICE = "name other columns with --prompt-column or --prompt-template, and --completion-column"

# Keys of formats that have no shape here.
_UNSUPPORTED = {
    "input_ids": "give the text, so that this model's tokenizer reads it",
    "segments": "write them as one text, or as messages",
    "completions": "steps with labels train a reward model",
}


class Shape(NamedTuple):
    prompt: str | None  # with no answer: a whole chat or text, or a prompt alone
    answer: str | None = None  # with no prompt: a whole chat, of which the last reply is the answer


# The first that fits wins: Alpaca sets often have a `text` column too, and chat sets a `prompt`.
_SHAPES = (
    *(Shape(key) for key in CHAT_KEYS),
    Shape("instruction", "output"),
    Shape("instruction", "response"),
    Shape("prompt", "completion"),
    Shape("prompt", "response"),
    Shape("question", "answer"),
    Shape("input", "output"),
    *(Shape(prompt, chosen) for prompt in PROMPT_KEYS for chosen in CHOSEN_KEYS),
    Shape(TEXT),
    Shape("question", "response"),
    Shape("prompt", "generation"),
    Shape("prompt", "answer"),
    Shape(None, "chosen"),
    Shape(None, "chosen_messages"),
)
_GENERATED_SHAPES = (Shape("prompt", TEXT), Shape("messages", TEXT))
# To generate, `text` comes last: beside a prompt, it is an earlier answer, or the prompt and its answer joined.
_PROMPT_SHAPES = (
    *(shape for shape in _SHAPES if shape.prompt != TEXT),
    *(Shape(key) for key in (*PROMPT_KEYS, TEXT)),
)


@dataclass(frozen=True)
class Columns:
    """How the user said that a row becomes a chat. The usual names stand in for columns that were not named."""

    prompt: str | None = None
    completion: Names = None  # several make one JSON object
    needs_answer: bool = True  # to train; to generate, a prompt is enough
    template: str | None = None  # in place of a prompt's column
    system: str | None = None  # for the chats that have none

    def __post_init__(self) -> None:
        if self.prompt is not None and self.template is not None:
            raise ValueError("give --prompt-column or --prompt-template, not both")
        answers = [key_of(name) for name in self.completions]
        for name in self.prompts:
            if key_of(name) in answers:
                raise ValueError(f"the prompt and the completion cannot both be the column {name!r}")
        if len(set(answers)) < len(answers):
            raise ValueError("a completion column is named twice")

    @cached_property
    def prompts(self) -> Sequence[str]:
        return as_tuple(self.prompt) if self.template is None else template_columns(self.template)

    @cached_property
    def completions(self) -> Sequence[str]:
        return as_tuple(self.completion)

    @cached_property
    def named(self) -> list[str]:
        return [key_of(name) for name in (*self.prompts, *self.completions)]

    @cached_property
    def composed(self) -> set[str]:
        """The keys of the cells that are put into a template or an object."""
        return {key for keys in self._compositions.values() for key in keys}

    def as_options(self) -> dict[str, Any]:
        """By the names of the flags."""
        return {
            "prompt_column": self.prompt,
            "prompt_template": self.template,
            "system": self.system,
            "completion_column": self.completion,
        }

    def shapes(self, keys: Collection[str]) -> list[Shape]:
        """Those that a row with these keys can have, the best first."""
        present = {None, *keys}
        present |= {made for made, parts in self._compositions.items() if parts <= present}
        generated = _GENERATED_SHAPES if FINISH in present and not self.named else ()
        return [shape for shape in (*generated, *self._candidates()) if present.issuperset(shape)]

    def shape_of(self, row: Row) -> Shape:
        shapes = self.shapes(row.keys)
        if not shapes:
            found = ", ".join(row.keys) or "none"
            raise ValueError(f"expected the keys {self.expected()}, but found {found:.200}; {self.advice(row.keys)}")
        # A table has every column in every row, so prefer a shape that is filled in.
        filled = (shape for shape in shapes if row.peek(str(shape.prompt or shape.answer)) not in (None, ""))
        return next(filled, shapes[0])

    def expected(self) -> str:
        if self.named:
            prompt = ", ".join(map(repr, self.prompts)) or "prompt"
            completion = ", ".join(map(repr, self.completions)) or "completion"
            return f"{prompt} and {completion}" if self.needs_answer or self.completions else prompt
        if self.needs_answer:
            return "messages, conversations, prompt and completion, instruction and output, or text"
        return "messages, conversations, prompt, instruction, question or text"

    def advice(self, keys: Collection[str]) -> str:
        """For keys that fit no shape."""
        for key, remedy in _UNSUPPORTED.items():
            if key in keys:
                return f"{key} is not supported: {remedy}"
        for name in self.named:
            nearest = difflib.get_close_matches(name, keys, n=1)
            if nearest and name not in keys:
                return f"did you mean {nearest[0]!r}?"
        return _ADVICE

    @cached_property
    def _compositions(self) -> dict[str, set[str]]:
        made = {}
        if self.template is not None:
            made[FILLED_TEMPLATE] = set(map(key_of, self.prompts))
        if len(self.completions) > 1:
            made[ANSWER_OBJECT] = set(map(key_of, self.completions))
        return made

    def _candidates(self) -> Sequence[Shape]:
        if not self.named:
            return _SHAPES if self.needs_answer else _PROMPT_SHAPES
        prompts = [FILLED_TEMPLATE] if self.template else [*map(key_of, self.prompts)]
        answers: list[str | None] = [ANSWER_OBJECT] if len(self.completions) > 1 else [*map(key_of, self.completions)]
        if not prompts:
            prompts = [key for key in (*CHAT_KEYS, *PROMPT_KEYS, TEXT) if key not in self.named]
        if not answers:
            answers = [key for key in _ANSWER_KEYS if key not in self.named]
            answers += [] if self.needs_answer else [None]
        return [Shape(prompt, answer) for prompt in prompts for answer in answers]
