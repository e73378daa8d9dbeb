"""A prompt that is made of a row's cells, such as "{Subject}: {Body}".

It is not `str.format`, for which a dot, a colon or a bracket in a column's name would mean something.
"""

import re

from .row import Row, as_answer, is_blank, key_of

_PART = re.compile(r"\{\{|\}\}|\{(?P<column>[^{}]+)\}|(?P<stray>[{}])")


def template_columns(template: str) -> list[str]:
    parts = list(_PART.finditer(template))
    if any(part["stray"] for part in parts):
        raise ValueError("the prompt template has a brace that is around no column's name: write such a brace twice")
    columns = [part["column"] for part in parts if part["column"]]
    if not columns:
        raise ValueError('the prompt template names no column: write each in braces, as in "{Subject}: {Body}"')
    return list(dict.fromkeys(columns))


def fill_template(template: str, row: Row) -> str:
    """The cells go in as they are. If all are blank, so is the prompt."""
    texts = {}
    for column in template_columns(template):
        cell = row.take(key_of(column))
        texts[column] = "" if is_blank(cell) else as_answer(cell, column)
    if not "".join(texts.values()).strip():
        return ""
    return _PART.sub(lambda part: texts[part["column"]] if part["column"] else part[0][0], template)
