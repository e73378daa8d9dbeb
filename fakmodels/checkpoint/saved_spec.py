"""A spec as JSON. A part whose class is not the one that its place implies says which it is, under "kind"."""

import dataclasses
from typing import Any

from ..spec import KINDS, AttentionSpec, Spec, SpecPart
from ..utils.validation import validated

_DEEPEST = 8  # tables and lists within each other


def spec_to_json(part: Any) -> Any:
    if isinstance(part, tuple):
        return [spec_to_json(each) for each in part]
    if not dataclasses.is_dataclass(part):
        return part
    fields = {field.name: spec_to_json(getattr(part, field.name)) for field in dataclasses.fields(part)}
    is_usual = not isinstance(part, SpecPart) or type(part).__module__ == Spec.__module__
    return fields if is_usual else {"kind": type(part).__name__} | fields


def spec_from_json(saved: dict[str, Any]) -> Spec:
    return validated(Spec, _with_kinds(saved, "spec", _DEEPEST), "spec")


def _with_kinds(saved: Any, place: str, depth: int) -> Any:
    """Build the parts whose class pydantic could not tell from the annotations, and leave it the rest."""
    if depth == 0 or not isinstance(saved, list | dict):
        return saved
    if isinstance(saved, list):
        return [_with_kinds(each, f"{place}.{index}", depth - 1) for index, each in enumerate(saved)]
    fields = {key: _with_kinds(each, f"{place}.{key}", depth - 1) for key, each in saved.items() if key != "kind"}
    if "kind" not in saved:
        return validated(AttentionSpec, fields, place) if place.endswith(".attention") else fields
    kind = saved["kind"]
    if not isinstance(kind, str) or kind not in KINDS:
        advice = "import its class or give its file as --plugin, or else upgrade fakmodels"
        raise ValueError(f"{place} is of the unknown kind {kind!r:.60}: {advice}")
    return validated(KINDS[kind], fields, place)
