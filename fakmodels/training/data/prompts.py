"""Reads a row as a prompt to answer. Any answer in it is held back, for the reward function to compare with."""

from .dataset import Dataset, Reading
from .example import Prompt
from .formats import read_chat
from .readers import Place
from .row import Row
from .shapes import TEXT
from .text_files import TextFile


def add_prompt(dataset: Dataset, row: Row, place: Place, reading: Reading) -> None:
    if isinstance(row.peek(TEXT), TextFile):
        raise ValueError("prompts must be rows, in a JSONL, JSON, CSV or Parquet file")
    chat = read_chat(row, reading.columns.shape_of(row), reading.columns)
    for key in row.keys:  # the reward function may read any of them
        row.take(key)
    if not chat.has_prompt:
        dataset.empty += 1
        return
    ids = reading.encode_prompt(chat)
    if len(ids) >= reading.max_length:
        dataset.too_long += 1
    else:
        dataset.examples.append(Prompt(ids, row.cells, str(place)))
