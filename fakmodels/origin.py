"""A model's provenance."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Origin:
    """Where a model came from, and what came with its weights."""

    config: dict[str, Any] | None = None  # config.json
    generation_config: dict[str, Any] = field(default_factory=dict)
    source: str | None = None  # a hub id or an absolute path
    revision: str | None = None
    folder: Path | None = None
    adapter: Path | None = None  # the folder of the adapter that it was loaded with
