"""Turns rows into labelled examples, and counts what it had to cut or skip."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from fakmodels.ops import IGNORED
from fakmodels.text import Tokenizer

from .example import Example
from .formats import Chat, recognize
from .readers import Source, read_rows


@dataclass
class Dataset:
    """The examples, and what became of the rows they came from."""

    max_length: int
    examples: list[Example] = field(default_factory=list, repr=False)
    rows: int = 0
    cut: int = 0  # chats that lost their end
    split: int = 0  # texts that became several examples
    empty: int = 0  # skipped: no text, no prompt or no reply
    too_long: int = 0  # skipped: no reply starts within max_length
    lost_reasoning: int = 0  # chats with reasoning that the template does not write

    @property
    def skipped(self) -> int:
        return self.empty + self.too_long

    @property
    def tokens(self) -> int:
        return sum(len(example.ids) for example in self.examples)

    @property
    def labelled_tokens(self) -> int:
        return self.tokens - sum(example.labels.count(IGNORED) for example in self.examples)

    def summary(self) -> str:
        """One line of totals, and a second if any row did not go in whole."""
        totals = f"{_count(self.rows, 'row')}, {_count(len(self.examples), 'example')}, {_count(self.tokens, 'token')}"
        return f"{totals} ({self.labelled_tokens:,} labelled)\n{self._changes()}".rstrip()

    def _changes(self) -> str:
        limit = f"{self.max_length:,} tokens"
        changes = [
            (self.cut, f"cut to {limit}"),
            (self.split, f"split into pieces of {limit}"),
            (self.too_long, f"skipped because the prompt fills the limit of {limit}"),
            (self.empty, "skipped for a blank text, prompt or reply"),
            (self.lost_reasoning, "with reasoning that the chat template leaves out"),
        ]
        return "; ".join(f"{_count(rows, 'row')} {what}" for rows, what in changes if rows)


def load_examples(source: Source, tokenizer: Tokenizer, *, max_length: int) -> Dataset:
    """Read a file, a hub data set (`hf:OWNER/NAME`) or a list of rows. No example exceeds `max_length` tokens."""
    if max_length < 2:
        raise ValueError(f"the maximum length must be at least 2 tokens, not {max_length}")
    dataset = Dataset(max_length)
    for place, row in read_rows(source):
        dataset.rows += 1
        try:
            content = recognize(row)
            if _is_empty(content):
                dataset.empty += 1
            elif isinstance(content, str):
                _add_text(dataset, content, tokenizer)
            else:
                _add_chat(dataset, content, tokenizer)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{place}: {error}") from None
    if not dataset.examples:
        name = source if isinstance(source, str | Path) else "the data"
        raise ValueError(f"{name} has no token to learn from: {dataset._changes() or 'there are no rows'}")
    return dataset


def _is_empty(content: str | Chat) -> bool:
    if isinstance(content, str):
        return not content.strip()
    speakers = {
        message["role"] for message in content.messages if message["content"].strip() or "tool_calls" in message
    }
    return "assistant" not in speakers or speakers == {"assistant"}


def _add_text(dataset: Dataset, text: str, tokenizer: Tokenizer) -> None:
    """A piece's first token cannot be learnt, so each starts with BOS, or else repeats the token before it."""
    ids, bos = _with_eos(tokenizer.encode(text), tokenizer), tokenizer.encode("")[:1]
    starts = range(1, len(ids), dataset.max_length - 1)
    for start in starts:
        learnt = ids[start : start + dataset.max_length - 1]
        dataset.examples.append(Example((bos or [ids[start - 1]]) + learnt, [IGNORED, *learnt]))
    dataset.split += len(starts) > 1
    dataset.empty += not starts


def _add_chat(dataset: Dataset, chat: Chat, tokenizer: Tokenizer) -> None:
    if tokenizer.has_chat_template:
        ids, in_reply = tokenizer.encode_replies(chat.messages, tools=chat.tools)
    else:
        ids, in_reply = _join_plainly(chat, tokenizer)
    labels = [IGNORED] + [ids[at] if in_reply[at] else IGNORED for at in range(1, len(ids))]
    example = Example(ids[: dataset.max_length], labels[: dataset.max_length])
    if set(example.labels) == {IGNORED}:
        dataset.too_long += 1
        return
    dataset.examples.append(example)
    dataset.cut += len(ids) > dataset.max_length
    dataset.lost_reasoning += _loses_reasoning(chat, tokenizer)


def _join_plainly(chat: Chat, tokenizer: Tokenizer) -> tuple[list[int], list[bool]]:
    """The prompt is encoded alone, as it will be when the model is asked to continue it."""
    roles = [message["role"] for message in chat.messages]
    prompt, reply = chat.messages[0], chat.messages[-1]
    if roles != ["user", "assistant"] or chat.tools or reply.keys() & {"tool_calls", "reasoning"}:
        raise ValueError("this model has no chat template, so a row can hold only text, or one prompt and its answer")
    given = tokenizer.encode(prompt["content"])
    learnt = _with_eos(tokenizer.encode(reply["content"], add_special_tokens=False), tokenizer)
    return given + learnt, [False] * len(given) + [True] * len(learnt)


def _with_eos(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    return ids if tokenizer.eos_id is None or ids[-1:] == [tokenizer.eos_id] else [*ids, tokenizer.eos_id]


def _loses_reasoning(chat: Chat, tokenizer: Tokenizer) -> bool:
    """Templates drop the reasoning of earlier turns, and some have no place for any."""
    thoughts = []
    for reply in (message for message in chat.messages if message["role"] == "assistant"):
        thoughts += re.findall("(?s)<think>(.*?)</think>", reply["content"])
        thoughts += [reply.get("reasoning", ""), reply["content"] if "tool_calls" in reply else ""]
    if not any(thoughts) or not tokenizer.has_chat_template:
        return False
    text = tokenizer.render_chat(chat.messages, tools=chat.tools, add_generation_prompt=False)
    return any(thought.strip() not in text for thought in thoughts)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
