"""JSON schemas and regular expressions as rules of a grammar.

A strict schema is enforced whole, or refused. OpenAI's API also takes schemas that are not strict, with any keyword.
Of those, we enforce what llguidance can, and leave out the rest.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

# White space is bounded, or a model that is unsure writes nothing else. An answer may still be indented: a model that
# is refused the line break after a number goes on with digits. A call's arguments are on one line, as in templates.
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_IRREGULAR = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")  # in a pattern: look-around, word boundaries and back-references


def json_rule(schema: Schema, strict: bool = True, layout: Mapping[str, Any] = _INDENTED) -> str:
    if not isinstance(schema, Mapping):
        raise ValueError(f"a schema must be a JSON object, not {schema!r:.60}")
    # By default, \u00 could only go on to a control code, and a model that spells é so would write other text.
    options = {**layout, "lenient": not strict, "json_allow_general_unicode_escapes": True}
    return "%json " + json.dumps({**(schema if strict else _enforceable(schema)), "x-guidance": options})


def arguments_rule(function: Mapping[str, Any]) -> str:
    """For a call of this tool, whose schema is strict only if the tool says so."""
    parameters = function.get("parameters") or _NO_PARAMETERS
    if not isinstance(parameters, Mapping):
        raise ValueError(f"the schema of the tool {function['name']!r:.60} must be a JSON object")
    return json_rule({"type": "object", **parameters}, bool(function.get("strict")), _ONE_LINE)


def regex_rule(pattern: str) -> str:
    import llguidance

    return f"/{llguidance.regex_to_lark(pattern, '')}/"


def _enforceable(schema: Any) -> Any:
    """The schema, or a list of them, without what llguidance refuses even when it is lenient."""
    if isinstance(schema, list):
        return [_enforceable(each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    kept = {keyword: value for keyword, value in schema.items() if _can_enforce(keyword, value)}
    if "patternProperties" in schema and "patternProperties" not in kept:
        kept.pop("additionalProperties", None)  # which would now apply to the properties that match a pattern
    for keyword, value in kept.items():
        if keyword in _HOLD_SCHEMAS:
            kept[keyword] = _enforceable(value)
        elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, Mapping):
            kept[keyword] = {name: _enforceable(each) for name, each in value.items()}
    return kept


def _can_enforce(keyword: str, value: Any) -> bool:
    match keyword, value:
        case "pattern", str():
            return not _IRREGULAR.search(value)
        case "patternProperties", dict():  # two patterns may overlap
            return len(value) < 2 and not any(map(_IRREGULAR.search, value))
        case _, int() | float() if keyword in _BOUNDS:  # many tools write their number type's whole range
            return abs(value) <= 2**53
    return keyword != "$schema"  # a draft that llguidance does not know would be fetched
