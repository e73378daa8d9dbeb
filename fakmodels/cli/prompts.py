"""Reading a file of prompts: lines of text, or the rows of a training file with their answers held back."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..data.dataset import Reading
from ..data.formats import VERDICT_KEYS, read_chat
from ..data.readers import read_rows
from ..data.recorded import with_recorded_columns
from ..data.row import Row
from ..data.shapes import CHAT_KEYS, Columns
from ..data.sources import ROW_FILES, find_file
from ..data.text_files import read_lines
from ..evaluation.questions import WHOLE
from ..origin import Usage
from ..text import Tokenizer
from ..utils.validation import Names

Prompt = str | list[Any]  # a user's message, or a whole chat


@dataclass(frozen=True)
class PromptRow:
    prompt: Prompt
    expected: str | dict[str, Any] | None = None  # the row's own answer; its whole message, if it calls tools
    columns: dict[str, Any] = field(default_factory=dict)  # those that are part of neither

    def carried(self) -> dict[str, Any]:
        """What is written beside the model's answer."""
        fields: dict[str, Any] = {}
        if self.expected is not None:
            fields["expected"] = self.expected
        if self.columns:
            fields["row"] = self.columns
        return fields


def read_prompts(
    path: Path,
    tokenizer: Tokenizer,
    prompt_column: str | None = None,
    completion_column: Names = None,
    usage: Usage | None = None,
    template: str | None = None,
) -> dict[str, PromptRow]:
    """The prompts by where they stand, as "file:line". Blank lines are skipped."""
    # The engine supplies any system prompt.
    columns = Columns(prompt_column, completion_column, needs_answer=False, template=template, system="")
    found = find_file(path).path
    if found.is_dir() or found.suffix.lower() in ROW_FILES:
        if usage:
            columns = with_recorded_columns(columns, usage, path, has_reward=False)
        prompts = _from_rows(path, Reading(tokenizer, WHOLE, columns))
    elif columns.named:
        raise ValueError(f"{path} is read as one prompt a line, so it has no columns")
    else:
        prompts = _from_lines(path)
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts


def _from_lines(path: Path) -> dict[str, PromptRow]:
    lines = enumerate(read_lines(path), 1)
    return {f"{path}:{number}": PromptRow(line.removesuffix("\n")) for number, line in lines if line.strip()}


def _from_rows(path: Path, reading: Reading) -> dict[str, PromptRow]:
    prompts: dict[str, PromptRow] = {}
    for place, cells in read_rows(path, reading.columns):
        where = f"{place.source}:{place.number}"
        if where in prompts:  # a JSON array on one line
            where += f", row {len(prompts) + 1}"
        try:
            prompts[where] = PromptRow(cells) if isinstance(cells, str) else _from_cells(cells, reading)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where}: {error}") from None
    return prompts


def _from_cells(cells: object, reading: Reading) -> PromptRow:
    """The prompt is the one that training would make of the row."""
    row = Row(cells)
    shape = reading.columns.shape_of(row)
    chat = read_chat(row, shape, reading.columns)
    if chat.tools:
        raise ValueError("tools are taken only from Python, by fakmodels.chat")
    if chat.variables:
        raise ValueError("chat_template_kwargs cannot differ by row: use --thinking or --reasoning-effort")

    messages = chat.prompt
    was_text = shape.prompt not in (None, *CHAT_KEYS) and not isinstance(row.peek(str(shape.prompt)), list | dict)
    prompt = messages[0]["content"] if was_text and len(messages) == 1 else messages

    verdicts = {key: row.peek(key) for key in VERDICT_KEYS if row.was_read(key) and key not in shape}
    return PromptRow(prompt, reading.expected(chat), _as_json(row.unread | verdicts))


def _as_json(columns: dict[str, Any]) -> dict[str, Any]:
    """Parquet has dates and NaN, which JSON lacks. What cannot be printed fails here, before any answer is made."""
    encoded = json.dumps(columns, ensure_ascii=False, default=str).encode()
    plain: dict[str, Any] = json.loads(encoded, parse_constant=lambda _: None)
    return plain
