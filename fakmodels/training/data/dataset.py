"""Turns rows into labelled examples, and counts what it had to cut, skip or leave unread."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from fakmodels.escaping import one_line
from fakmodels.ops import IGNORED
from fakmodels.text import Tokenizer, label_chat

from .example import Example, labelled_tokens
from .formats import Chat, recognize
from .readers import Source, read_rows
from .row import Row, is_blank
from .shapes import Columns
from .text_files import TextFile
from .texts import text_pieces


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
    masked: int = 0  # skipped: every reply is marked as not to be learnt
    notes: Counter[str] = field(default_factory=Counter)  # what labelling found, each with its number of rows
    unread_columns: Counter[str] = field(default_factory=Counter)  # each with the number of rows that fill it
    unread_message_keys: Counter[str] = field(default_factory=Counter)
    # Some templates need several examples for one chat. These are the indices of all but each chat's first.
    continuations: set[int] = field(default_factory=set, repr=False)

    @property
    def skipped(self) -> int:
        return self.empty + self.too_long + self.masked

    @property
    def tokens(self) -> int:
        return sum(len(example.ids) for example in self.examples)

    @property
    def labelled_tokens(self) -> int:
        return labelled_tokens(self.examples)

    @property
    def has_warnings(self) -> bool:
        """Whether something in the data is not learnt as it stands."""
        unread = self.unread_columns or self.unread_message_keys
        return bool(self.cut or self.skipped or self.lost_reasoning or self.notes or unread)

    def summary(self) -> str:
        """A line of totals, then one for the rows that did not go in whole, and one for each kind of unread key."""
        counts = [_count(self.rows, "row"), _count(len(self.examples), "example"), _count(self.tokens, "token")]
        lines = [f"{', '.join(counts)} ({self.labelled_tokens:,} labelled)", self.changes()]
        if self.unread_columns:
            advice = "--prompt-column and --completion-column choose what is read"
            lines.append(f"Unread columns: {_listed(self.unread_columns)}; {advice}")
        if self.unread_message_keys:
            lines.append(f"Keys of messages that only a chat template could read: {_listed(self.unread_message_keys)}")
        return "\n".join(one_line(line) for line in lines if line)

    def changes(self) -> str:
        """The rows that did not go in whole, by cause."""
        limit = f"{self.max_length:,} tokens"
        causes = {
            f"cut to {limit}": self.cut,
            f"split into pieces of {limit}": self.split,
            f"skipped because the prompt fills the limit of {limit}": self.too_long,
            "skipped for a blank text, prompt or reply": self.empty,
            "skipped because weight, train, label or kto_tag leaves no reply to learn": self.masked,
            "with reasoning that the chat template leaves out": self.lost_reasoning,
            **self.notes,
        }
        return "; ".join(f"{_count(rows, 'row')} {cause}" for cause, rows in causes.items() if rows)


def load_examples(
    source: Source,
    tokenizer: Tokenizer,
    *,
    max_length: int,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    parse_special_tokens: bool = False,
) -> Dataset:
    """Read a file, a hub data set (`hf:OWNER/NAME`) or a list of rows. No example exceeds `max_length` tokens."""
    if max_length < 2:
        raise ValueError(f"the maximum length must be at least 2 tokens, not {max_length}")
    columns = Columns(prompt_column, completion_column)
    dataset = Dataset(max_length)
    for place, cells in read_rows(source, columns):
        try:
            row = Row(cells)
            content = recognize(row, columns)
            if isinstance(content, Chat):
                _add_chat(dataset, content, tokenizer, parse_special_tokens)
            else:
                _add_text(dataset, content, tokenizer)
        except (ValueError, RecursionError) as error:
            raise ValueError(one_line(f"{place}: {error}")) from None
        dataset.rows += 1
        dataset.unread_columns.update(name for name, value in row.unread.items() if not is_blank(value))
    if not dataset.examples:
        name = source if isinstance(source, str | Path) else "the data"
        raise ValueError(one_line(f"{name} has no token to learn from: {dataset.changes() or 'there are no rows'}"))
    return dataset


def _add_text(dataset: Dataset, text: str | TextFile, tokenizer: Tokenizer) -> None:
    has_content = text.length if isinstance(text, TextFile) else text.strip()
    pieces = list(text_pieces(text, tokenizer, dataset.max_length)) if has_content else []
    dataset.examples += pieces
    if not pieces:
        dataset.empty += 1
    elif len(pieces) > 1:
        dataset.split += 1


def _add_chat(dataset: Dataset, chat: Chat, tokenizer: Tokenizer, parse_special_tokens: bool) -> None:
    dataset.unread_message_keys.update(list(dict.fromkeys(key for turn in chat.turns for key in turn.unread)))
    replies = [turn for turn in chat.turns if turn.role == "assistant" and not turn.is_blank]
    has_prompt = any(turn.role != "assistant" and not turn.is_blank for turn in chat.turns)
    is_masked = not any(reply.is_learnt for reply in replies)
    if replies and is_masked and len(chat.turns) == 1:
        raise ValueError("the chat has no prompt, and weight, train or label marks its one reply as not to be learnt")
    if not replies or not has_prompt or (is_masked and any(turn.is_learnt for turn in chat.turns)):
        dataset.empty += 1
        return
    if is_masked:
        dataset.masked += 1
        return

    labelled = label_chat(
        tokenizer,
        chat.messages,
        tools=chat.tools,
        learn=[turn.is_learnt for turn in chat.turns],
        max_length=dataset.max_length,
        parse_special_tokens=parse_special_tokens,
        variables=chat.variables,
    )
    if not labelled.sequences:
        dataset.too_long += 1
        return
    first = len(dataset.examples)
    dataset.examples += [_example(ids, learnt) for ids, learnt in labelled.sequences]
    dataset.continuations.update(range(first + 1, len(dataset.examples)))
    dataset.cut += labelled.cut
    dataset.lost_reasoning += labelled.lost_reasoning
    dataset.notes.update(labelled.notes)


def _example(ids: list[int], learnt: list[bool]) -> Example:
    labels = [token if is_learnt else IGNORED for token, is_learnt in zip(ids, learnt, strict=True)]
    return Example(ids, [IGNORED, *labels[1:]])


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _listed(rows_by_name: Counter[str]) -> str:
    return ", ".join(f"{name:.60} ({_count(rows, 'row')})" for name, rows in rows_by_name.items())
