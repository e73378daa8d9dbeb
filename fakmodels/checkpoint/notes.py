"""What we store beside weights, and other tools' configs have no key for: a `Usage`, and an adapter's base."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from ..origin import Usage
from ..utils.files import read_settings
from ..utils.validation import validated

ADAPTER_NOTES = "adapter_notes.json"
MODEL_NOTES = "model_notes.json"
GGUF_NOTES = "fakmodels.notes"  # the key that holds the same JSON in a GGUF file
_VERSION = 1


def notes_of(usage: Usage) -> dict[str, Any]:
    return {"format_version": _VERSION} | {name: value for name, value in asdict(usage).items() if value is not None}


def read_optional(path: Path) -> dict[str, Any]:
    return read_settings(path) if path.exists() else {}


def usage_in(notes: Mapping[str, Any]) -> Usage:
    version = notes.get("format_version", _VERSION)
    if version != _VERSION:
        raise ValueError(f"its notes have format_version {version!r}; this release reads {_VERSION}")
    usage: Usage = validated(Usage, {field.name: notes.get(field.name) for field in fields(Usage)}, "notes")
    return usage
