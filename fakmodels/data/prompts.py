"""Reads a row as a prompt to answer. Any answer in it is held back, for the reward function to compare with."""

from .dataset import Dataset, Reading
from .example import Prompt
from .formats import Chat, read_chat, refuse_ambiguous
from .readers import Place
from .row import Row
from .shapes import CHAT_KEYS, TEXT, Shape
from .text_files import TextFile


def add_prompt(dataset: Dataset, row: Row, place: Place, reading: Reading) -> None:
    if isinstance(row.peek(TEXT), TextFile):
        raise ValueError("prompts must be rows, in a JSONL, JSON, CSV or Parquet file or a workbook")
    shape = reading.columns.shape_of(row)
    chat = read_chat(row, shape, reading.columns)
    for key in row.keys:  # the reward function may read any of them
        row.take(key)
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
