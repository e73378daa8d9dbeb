"""Gives a call's arguments the types that the tool's JSON schema names. What cannot be converted stays as written."""

import ast
import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

Schema = Mapping[str, Any]

_JSON_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class BareValue(str):
    """A value from a form that has no quotes, where only the schema can tell 2 from "2"."""


class Expected:
    """What some schemas allow at one place. Each place is worked out once, however long the lists that reach it."""

    def __init__(self, schemas: list[object], root: Schema) -> None:
        self._root = root
        self._choices = _choices(schemas, root)
        self._by_key: dict[str, Expected] = {}
        self.types = {name for choice in self._choices for name in _types(choice)}

    @cached_property
    def item(self) -> "Expected":
        return Expected([choice.get("items") for choice in self._choices], self._root)

    def at(self, key: str) -> "Expected":
        if key not in self._by_key:
            self._by_key[key] = Expected([_part(each, "properties").get(key) for each in self._choices], self._root)
        return self._by_key[key]


def typed_arguments(arguments: dict[str, Any], schema: Schema) -> dict[str, Any]:
    return dict(typed(arguments, Expected([schema], root=schema)))


def typed(value: Any, expected: Expected) -> Any:
    types = expected.types
    if isinstance(value, str):
        value = _from_text(value, types)

    if isinstance(value, dict):
        return {key: typed(item, expected.at(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item, expected.item) for item in value]
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        return int(value)
    if type(value) is int and types - {"null"} == {"string"}:
        return str(value)
    return value


def _from_text(text: str, types: set[str]) -> Any:
    """What the text spells, where the schema asks for that and not for a string."""
    is_bare = isinstance(text, BareValue)
    if "string" in types:
        return None if is_bare and "null" in types and text in ("null", "None") else str(text)
    if not types and not is_bare:
        return text
    try:
        value = _literal(text)
        json.dumps(value, allow_nan=False)
    except (ValueError, SyntaxError, TypeError):
        return str(text)
    found = _JSON_TYPES.get(type(value), "string")
    fits = not types or found in types or (found in ("integer", "number") and types & {"integer", "number"})
    return value if fits and found != "string" else str(text)


def _literal(text: str) -> Any:
    """JSON, or Python as a template prints it: True, None or ['a']."""
    try:
        return json.loads(text)
    except ValueError:
        if text.strip() not in ("True", "False", "None") and not text.lstrip().startswith(("[", "{")):
            raise
        return ast.literal_eval(text.strip())


def _choices(schemas: list[object], root: Schema) -> list[Schema]:
    """Some schemas and those that they lead to. Each comes once, since references may form cycles."""
    found: dict[int, Schema] = {}
    pending = list(schemas)
    while pending:
        choice = pending.pop()
        if isinstance(choice, Mapping) and id(choice) not in found:
            found[id(choice)] = choice
            pending += reversed(_alternatives(choice, root))
    return list(found.values())


def _alternatives(schema: Schema, root: Schema) -> list[object]:
    """What a schema offers in its place, or refers to."""
    others: list[object] = []
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(schema.get(key), list):
            others += schema[key]
    if isinstance(schema.get("$ref"), str):
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = _part(target, key)
        others.append(target)
    return others


def _types(schema: Schema) -> list[str]:
    match schema:
        case {"type": str(name)}:
            return [name]
        case {"type": [*names]}:
            return [str(name) for name in names]
        case {"enum": [*values]}:
            return [_JSON_TYPES.get(type(value), "string") for value in values]
        case {"const": value}:
            return [_JSON_TYPES.get(type(value), "string")]
    return []


def _part(schema: Schema, key: str) -> Schema:
    part = schema.get(key)
    return part if isinstance(part, Mapping) else {}
