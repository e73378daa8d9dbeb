"""Reads each row as all that can be measured on it: tokens to predict, a preference, a prompt and its right answer."""

import logging
import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..data import Dataset, Example, Prompt, sequences_of
from ..data.dataset import AddRow, Reading, add_examples, blamed_on, describe_unread
from ..data.formats import read_chat
from ..data.pairs import add_pair, pair_keys
from ..data.prompts import prompt_of
from ..data.readers import read_rows
from ..data.row import Row
from ..data.shapes import TEXT
from ..data.sources import Place, Source
from ..ops import IGNORED

log = logging.getLogger("fakmodels")
WHOLE = sys.maxsize  # as a length: nothing is cut


@dataclass
class Question:
    place: str
    answer: list[Example] = field(default_factory=list)  # the text, or the chat with its right or chosen reply
    rejected: list[Example] = field(default_factory=list)
    prompt: Prompt | None = None
    expected: str | dict[str, Any] | None = None  # a text, or a message that calls tools
    tools: Any = None


def read_questions(source: Source, reading: Reading, has_reward: bool) -> list[Question]:
    questions = []
    blank = 0
    unread: Counter[str] = Counter()
    for place, cells in read_rows(source, reading.columns):
        with blamed_on(place):
            row = Row(cells)
            question = _question(row, place, reading)
        unread.update(row.unread_names)
        if question.answer or question.prompt:
            questions.append(question)
        else:
            blank += 1
    if not questions:
        raise ValueError("the data has no row to score")
    if blank:
        log.warning("Rows that were skipped because they are blank, or pairs with nothing to compare: %d", blank)
    if unread and not has_reward:  # which may read any column
        log.warning("%s", describe_unread(unread, reading.columns))
    return questions


def _question(row: Row, place: Place, reading: Reading) -> Question:
    def items(add_row: AddRow) -> list[Any]:
        dataset = Dataset(WHOLE)
        add_row(dataset, row, place, reading)
        return dataset.examples

    question = Question(str(place))
    if pair_keys(row) and not reading.columns.completions:
        for pair in items(add_pair):  # one, or none if the row is blank
            question.answer = pair.chosen
            question.rejected = pair.rejected
        return question
    shape = reading.columns.shape_of(row)
    if shape.prompt == TEXT and not reading.columns.named:
        question.answer = sequences_of(items(add_examples))
        return question

    chat = read_chat(row, shape, reading.columns)
    if any(turn.is_learnt for turn in chat.turns):
        question.answer = sequences_of(items(add_examples))
    if chat.has_prompt:
        question.prompt = prompt_of(chat, row, shape, place, reading)
        question.expected = reading.expected(chat)
        question.tools = chat.tools
    return question


def windows(example: Example, window: int, bos: list[int]) -> list[Example]:
    """Pieces of at most `window` tokens, in which each label is scored once.

    Each after the first starts with any BOS, and scores its second half only, so that no token has too little context.
    """
    ids, labels = example.ids, example.labels
    pieces = [Example(ids[:window], labels[:window])]
    stride = window // 2
    context = window - stride - len(bos)
    for start in range(window, len(ids), stride):
        scored = labels[start : start + stride]
        unscored = [IGNORED] * (window - stride)
        pieces.append(Example(bos + ids[start - context : start + stride], unscored + scored))
    return [piece for piece in pieces if any(label != IGNORED for label in piece.labels)]
