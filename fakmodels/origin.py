"""A model's provenance."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Start:
    """What a run began from, as `load` takes it, with hashes by which to tell that it is still the same."""

    source: str
    fingerprint: str | None = None
    revision: str | None = None
    quantize: Literal["int8", "int4", "fp8"] | None = None
    adapter: str | None = None
    adapter_fingerprint: str | None = None


@dataclass(frozen=True)
class Usage:
    """How a run read its data and prompted the model. It is saved with the weights. None is for what was not set."""

    prompt_column: str | None = None
    completion_column: str | tuple[str, ...] | None = None
    thinking: bool | None = None
    parse_special_tokens: bool | None = None
    quantize: str | None = None  # the format of the base's weights, which `save_adapter` reads off the model
    prompt_template: str | None = None
    system: str | None = None
    start: Start | None = None


@dataclass(frozen=True)
class Origin:
    """Where a model came from, and what came with its weights. `load` and `build` set it, as `model.origin`.

    Models may share one, so nothing edits it or its configs: `dataclasses.replace` gives a changed copy.
    """

    config: Mapping[str, Any] | None = None  # the published config.json; None for a model built from a spec
    generation_config: Mapping[str, Any] = field(default_factory=dict)
    source: str | None = None  # of the weights: a hub id or an absolute path; None if they were drawn at random
    revision: str | None = None  # the branch, tag or commit that was asked for
    folder: Path | None = None  # where the weights lie, which for a hub model is in the cache
    adapter: Path | None = None  # the folder of the adapter that it was loaded with
    adapter_tensors: tuple[str, ...] = ()  # the parameters that the adapter brought whole, in place of the base's
    file: Path | None = None  # the GGUF file that holds the weights, in place of a folder
    fingerprint: str | None = None  # of the source's files as they were loaded; it sees no change made in memory
    usage: Usage = Usage()  # of the run that made the adapter, or else the weights

    @property
    def stop_ids(self) -> list[int]:
        """The ids that its configs end a text with: first those of generation_config.json."""
        return list(dict.fromkeys([*_eos_ids(self.generation_config), *_eos_ids(self.config or {})]))


def _eos_ids(config: Mapping[str, Any]) -> list[int]:
    found = config.get("eos_token_id")
    if found is None:
        return []
    ids = found if isinstance(found, list) else [found]
    if not all(type(token) is int for token in ids):
        raise ValueError(f"eos_token_id must be an id or a list of ids, not {found!r:.60}")
    return ids
