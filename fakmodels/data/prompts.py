"""Reads a row as a prompt to answer. Any answer in it is held back, for the reward function to compare with."""

from dataclasses import replace

from .dataset import Dataset, Reading, add_examples
from .example import Prompt
from .formats import Chat, read_chat, recognize, refuse_ambiguous
from .row import Row
from .shapes import CHAT_KEYS, TEXT, Shape
from .sources import Place
from .text_files import TextFile


def add_prompt(dataset: Dataset, row: Row, place: Place, reading: Reading) -> None:
    _add_prompt(dataset, row, place, reading)
    for key in row.keys:  # the reward function may read any of them
        row.take(key)


def add_examples_or_prompt(dataset: Dataset, row: Row, place: Place, reading: Reading) -> None:
    """A text, or a chat that ends in a reply, is read as for fine-tuning. Any other row is a prompt."""
    columns = replace(reading.columns, needs_answer=True)
    content = recognize(row, columns) if columns.shapes(row.keys) else Chat([])
    if not isinstance(content, Chat) or content.is_answered:
        add_examples(dataset, row, place, replace(reading, columns=columns))
    else:
        _add_prompt(dataset, row, place, reading)
        dataset.notes["with only a prompt, for the student to answer"] += 1


def _add_prompt(dataset: Dataset, row: Row, place: Place, reading: Reading) -> None:
    if isinstance(row.peek(TEXT), TextFile):
        raise ValueError("prompts must be rows, in a JSONL, JSON, CSV or Parquet file or a workbook")
    shape = reading.columns.shape_of(row)
    chat = read_chat(row, shape, reading.columns)
    if not chat.has_prompt:
        dataset.empty += 1
        return
    prompt = prompt_of(chat, row, shape, place, reading)
    if len(prompt.ids) >= reading.max_length:
        dataset.too_long += 1
    else:
        dataset.examples.append(prompt)


def prompt_of(chat: Chat, row: Row, shape: Shape, place: Place, reading: Reading) -> Prompt:
    refuse_ambiguous(row, reading.columns)
    is_whole_chat = shape.prompt in (None, *CHAT_KEYS)
    if not is_whole_chat and shape.answer is None and chat.turns[-1].role == "assistant":
        raise ValueError(f"{shape.prompt} ends in a reply, and the model can only begin its own")
    asked = chat.prompt if is_whole_chat else row.peek(str(shape.prompt))
    if chat.is_composed:
        asked = chat.prompt[-1]["content"]
    return Prompt(reading.encode_prompt(chat), asked, row.cells, str(place), chat.prompt)
