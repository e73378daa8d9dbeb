"""Decides from a row's keys which column holds the prompt, and which the answer."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .row import Row, key_of

TEXT = "text"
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
_ADVICE = "name other columns with --prompt-column and --completion-column"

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
# To generate, `text` comes last: beside a prompt, it is an earlier answer, or the prompt and its answer joined.
_PROMPT_SHAPES = (
    *(shape for shape in _SHAPES if shape.prompt != TEXT),
    *(Shape(key) for key in (*PROMPT_KEYS, TEXT)),
)


@dataclass(frozen=True)
class Columns:
    """The columns that the user named, if any. The usual names stand in for the others."""

    prompt: str | None = None
    completion: str | None = None
    needs_answer: bool = True  # to train; to generate, a prompt is enough

    def __post_init__(self) -> None:
        if self.prompt is not None and key_of(self.prompt) == key_of(self.completion):
            raise ValueError(f"the prompt and the completion cannot both be the column {self.prompt!r}")

    @property
    def named(self) -> list[str]:
        return [key_of(name) for name in (self.prompt, self.completion) if name is not None]

    def shapes(self, keys: Collection[str]) -> list[Shape]:
        """Those that a row with these keys can have, the best first."""
        return [shape for shape in self._candidates() if all(key is None or key in keys for key in shape)]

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
            prompt = repr(self.prompt) if self.prompt is not None else "prompt"
            completion = repr(self.completion) if self.completion is not None else "completion"
            return f"{prompt} and {completion}" if self.needs_answer or self.completion else prompt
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

    def _candidates(self) -> Sequence[Shape]:
        if not self.named:
            return _SHAPES if self.needs_answer else _PROMPT_SHAPES
        prompts = (*CHAT_KEYS, *PROMPT_KEYS, TEXT) if self.prompt is None else (key_of(self.prompt),)
        answers: list[str | None] = [*_ANSWER_KEYS] if self.completion is None else [key_of(self.completion)]
        if self.completion is None and not self.needs_answer:
            answers.append(None)
        return [Shape(prompt, answer) for prompt in prompts for answer in answers if prompt != answer]
