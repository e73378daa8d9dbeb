"""Turns rows into labelled examples, and counts what it had to cut, skip or leave unread."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..text import ReplyReader, Tokenizer, label_chat
from ..text.labels import LabelledChat, label_text
from ..text.messages import Message
from ..utils.escaping import one_line
from ..utils.validation import Names
from .example import Item, labelled_example, labelled_tokens, sequences_of, token_count
from .formats import Chat, recognize
from .readers import read_rows
from .row import Row
from .shapes import Columns
from .sources import Place, Source, names_in
from .templated import as_templated
from .text_files import TextFile
from .texts import text_pieces

log = logging.getLogger("fakmodels")
Group = list[Item]  # the examples of one chat, which must not be on both sides of a split
_ROWS_A_NOTICE = 20_000


@dataclass
class Dataset:
    """The examples, and what became of the rows they came from."""

    max_length: int
    columns: Columns = field(default_factory=Columns, compare=False)
    examples: list[Item] = field(default_factory=list, repr=False)
    rows: int = 0
    cut: int = 0  # chats that lost their end
    split: int = 0  # texts that became several examples
    empty: int = 0  # skipped: no text, no prompt or no reply
    too_long: int = 0  # skipped: no reply starts within max_length
    lost_reasoning: int = 0  # chats with reasoning that the template does not write
    masked: int = 0  # skipped: every reply is marked as not to be learnt
    cut_off: int = 0  # skipped: a generated answer that did not end
    notes: Counter[str] = field(default_factory=Counter)  # what labelling found, each with its number of rows
    unread_columns: Counter[str] = field(default_factory=Counter)  # each with the number of rows that fill it
    unread_message_keys: Counter[str] = field(default_factory=Counter)
    # Some templates need several examples for one chat. These are the indices of all but each chat's first.
    continuations: set[int] = field(default_factory=set, repr=False)

    @property
    def skipped(self) -> int:
        return self.empty + self.too_long + self.masked + self.cut_off

    @property
    def tokens(self) -> int:
        return token_count(sequences_of(self.examples))

    @property
    def labelled_tokens(self) -> int:
        return labelled_tokens(sequences_of(self.examples))

    def groups(self) -> list[Group]:
        groups: list[Group] = []
        for index, example in enumerate(self.examples):
            if index in self.continuations:
                groups[-1].append(example)
            else:
                groups.append([example])
        return groups

    def note(self, *labelled: LabelledChat) -> None:
        """Count what labelling found in the chats of one row."""
        self.cut += any(each.cut for each in labelled)
        self.lost_reasoning += any(each.lost_reasoning for each in labelled)
        self.notes.update(list(dict.fromkeys(note for each in labelled for note in each.notes)))

    def summary(self) -> str:
        """A line of totals, then one for the rows that did not go in whole, and one for each kind of unread key."""
        counts = [_count(self.rows, "row"), _count(len(self.examples), "example"), _count(self.tokens, "token")]
        lines = [f"{', '.join(counts)} ({self.labelled_tokens:,} labelled)", self.changes()]
        if self.unread_columns:
            lines.append(describe_unread(self.unread_columns, self.columns))
        if self.unread_message_keys:
            lines.append(f"Keys of messages that only a chat template could read: {_listed(self.unread_message_keys)}")
        return "\n".join(one_line(line) for line in lines if line)

    def log_summary(self, title: str) -> None:
        unread = self.unread_columns or self.unread_message_keys
        has_losses = self.cut or self.skipped or self.lost_reasoning or self.notes or unread
        log.log(logging.WARNING if has_losses else logging.INFO, "%s: %s", title, self.summary())

    def changes(self) -> str:
        """The rows that did not go in whole, by cause."""
        limit = f"{self.max_length:,} tokens"
        causes = {
            f"cut to {limit}": self.cut,
            f"split into pieces of {limit}": self.split,
            f"skipped because the prompt fills the limit of {limit}": self.too_long,
            "skipped for a blank text, prompt or reply": self.empty,
            "skipped because weight, train, label or kto_tag leaves no reply to learn": self.masked,
            "skipped because the generated answer was cut off": self.cut_off,
            "with reasoning that the chat template leaves out": self.lost_reasoning,
            **self.notes,
        }
        return "; ".join(f"{_count(rows, 'row')} {cause}" for cause, rows in causes.items() if rows)


@dataclass(frozen=True)
class Reading:
    """How rows become tokens."""

    tokenizer: Tokenizer
    max_length: int
    columns: Columns
    parse_special_tokens: bool = False
    thinking: bool | None = None

    def label(self, chat: Chat) -> LabelledChat:
        if templated := as_templated(chat, self.tokenizer):
            return label_text(self.tokenizer, *templated, self.max_length)
        return label_chat(
            self.tokenizer,
            chat.messages,
            tools=chat.tools,
            learn=[turn.is_learnt for turn in chat.turns],
            max_length=self.max_length,
            parse_special_tokens=self.parse_special_tokens,
            thinking=self.thinking,
            variables=chat.variables,
        )

    def expected(self, chat: Chat) -> str | Message | None:
        """The answer to compare with. A templated one may have a header and a stop token, which no answer has."""
        templated = as_templated(chat, self.tokenizer)
        if templated is None or chat.expected is None:
            return chat.expected
        ids = self.tokenizer.vocabulary.encode_continuation(templated.reply.rstrip())
        reader = ReplyReader(self.tokenizer, self.tokenizer.encode(templated.prompt))
        for token in ids:
            reader.feed(token)
        return reader.reply("stop").text

    def encode_prompt(self, chat: Chat) -> list[int]:
        """The ids that the chat's last reply follows. A model with no template continues the prompt's text."""
        if templated := as_templated(chat, self.tokenizer):
            return self.tokenizer.encode(templated.prompt)
        messages = chat.prompt
        if not self.tokenizer.has_chat_template and len(messages) == 1:
            return self.tokenizer.encode(messages[0]["content"])
        return self.tokenizer.encode_chat(
            messages,
            tools=chat.tools,
            thinking=self.thinking,
            variables=chat.variables,
            parse_special_tokens=self.parse_special_tokens,
        )


AddRow = Callable[[Dataset, Row, Place, Reading], None]


def load_examples(
    source: Source,
    tokenizer: Tokenizer,
    *,
    max_length: int,
    prompt_column: str | None = None,
    completion_column: Names = None,
    prompt_template: str | None = None,
    system: str | None = None,
    parse_special_tokens: bool = False,
) -> Dataset:
    """Read files, a hub data set (`hf:OWNER/NAME`) or a list of rows. No example exceeds `max_length` tokens."""
    columns = Columns(prompt_column, completion_column, template=prompt_template, system=system)
    return load_rows(source, Reading(tokenizer, max_length, columns, parse_special_tokens), add_examples)


def load_rows(source: Source, reading: Reading, add_row: AddRow, held_out: object = None) -> Dataset:
    if reading.max_length < 2:
        raise ValueError(f"the maximum length must be at least 2 tokens, not {reading.max_length}")
    dataset = Dataset(reading.max_length, reading.columns)
    for place, cells in read_rows(source, reading.columns, held_out):
        with blamed_on(place):
            row = Row(cells)
            add_row(dataset, row, place, reading)
        dataset.rows += 1
        if dataset.rows % _ROWS_A_NOTICE == 0:
            log.info("%s rows are tokenised", f"{dataset.rows:,}")
        dataset.unread_columns.update(row.unread_names)
    if not dataset.examples:
        name = ", ".join(names_in(source)) or "the data"
        raise ValueError(one_line(f"{name} has no token to learn from: {dataset.changes() or 'there are no rows'}"))
    return dataset


@contextmanager
def blamed_on(place: Place | str) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise ValueError(one_line(f"{place}: {error}")) from None


def add_examples(dataset: Dataset, row: Row, place: Place, reading: Reading) -> None:
    content = recognize(row, reading.columns)
    if isinstance(content, Chat):
        _add_chat(dataset, content, reading)
    else:
        _add_text(dataset, content, reading.tokenizer)
        if reading.columns.system:
            dataset.notes["read as plain text, which has no system prompt"] += 1


def _add_text(dataset: Dataset, text: str | TextFile, tokenizer: Tokenizer) -> None:
    has_content = text.length if isinstance(text, TextFile) else text.strip()
    pieces = list(text_pieces(text, tokenizer, dataset.max_length)) if has_content else []
    dataset.examples += pieces
    if not pieces:
        dataset.empty += 1
    elif len(pieces) > 1:
        dataset.split += 1


def _add_chat(dataset: Dataset, chat: Chat, reading: Reading) -> None:
    dataset.unread_message_keys.update(list(dict.fromkeys(key for turn in chat.turns for key in turn.unread)))
    if chat.is_cut_off:
        dataset.cut_off += 1
        return
    replies = [turn for turn in chat.turns if turn.role == "assistant" and not turn.is_blank]
    is_masked = not any(reply.is_learnt for reply in replies)
    if replies and is_masked and len(chat.turns) == 1:
        raise ValueError("the chat has no prompt, and weight, train or label marks its one reply as not to be learnt")
    if not replies or not chat.has_prompt or (is_masked and any(turn.is_learnt for turn in chat.turns)):
        dataset.empty += 1
        return
    if is_masked:
        dataset.masked += 1
        return

    labelled = reading.label(chat)
    if not labelled.sequences:
        dataset.too_long += 1
        return
    first = len(dataset.examples)
    dataset.examples += [labelled_example(*sequence) for sequence in labelled.sequences]
    dataset.continuations.update(range(first + 1, len(dataset.examples)))
    dataset.note(labelled)


def describe_unread(rows_by_name: Counter[str], columns: Columns) -> str:
    line = one_line(f"Unread columns: {_listed(rows_by_name)}")
    if not columns.prompts or not columns.completions:
        return f"{line}; --prompt-column and --completion-column choose what is read"
    return line


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _listed(rows_by_name: Counter[str]) -> str:
    return ", ".join(f"{name:.60} ({_count(rows, 'row')})" for name, rows in rows_by_name.items())
