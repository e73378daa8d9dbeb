"""Reading data for a trained model as its run read its own."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..origin import Usage
from .readers import read_rows
from .row import Row
from .shapes import TEXT, Columns
from .sources import Source


def with_recorded_columns(given: Columns, usage: Usage, source: Source, has_reward: bool) -> Columns:
    """What the user left unsaid is as it was in training, as far as the data has those columns."""
    if given.system is None:
        given = replace(given, system=usage.system)
    prompt: dict[str, Any] = {}
    answer: dict[str, Any] = {}
    if not given.prompts and (usage.prompt_column or usage.prompt_template):
        prompt = {"prompt": usage.prompt_column, "template": usage.prompt_template}
    if not given.completions and usage.completion_column:
        answer = {"completion": usage.completion_column}
    if not prompt and not answer:
        return given
    for recorded in (prompt | answer, prompt, answer, {}):
        with suppress(ValueError):  # any real error shows when the rows are read
            columns = replace(given, **recorded)
            keys = _first_keys(source, columns)
            if keys == [TEXT] and not has_reward:  # a corpus, whatever that name meant in training
                return given
            if columns.shapes(keys):
                return columns
    return replace(given, **prompt, **answer)  # so that the error names them


def _first_keys(source: Source, columns: Columns) -> list[str]:
    return next((Row(cells).keys for _, cells in read_rows(source, columns)), [])
