"""A model's provenance."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn


@dataclass(frozen=True)
class Usage:
    """How a run read its data and prompted the model. It is saved with the weights. None is for what was not set."""

    prompt_column: str | None = None
    completion_column: str | None = None
    thinking: bool | None = None
    parse_special_tokens: bool | None = None
    quantize: str | None = None  # the format of the base's weights, which `save_adapter` reads off the model


@dataclass(frozen=True)
class Origin:
    """Where a model came from, and what came with its weights. `load` and `build` set it, as `model.origin`.

    It is frozen at every depth, so models may share one. `dataclasses.replace` gives a changed copy.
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

    def __post_init__(self) -> None:
        object.__setattr__(self, "config", _frozen(self.config))
        object.__setattr__(self, "generation_config", _frozen(self.generation_config))


def _frozen(value: Any) -> Any:
    """A JSON value that still compares and serialises as one."""
    if isinstance(value, Mapping):
        return _FrozenDict({key: _frozen(item) for key, item in value.items()})
    if isinstance(value, list):
        return _FrozenList([_frozen(item) for item in value])
    return value


def _refuse_change(*arguments: object, **options: object) -> NoReturn:
    raise TypeError("a model's origin is frozen: make a changed copy with dataclasses.replace")


class _FrozenDict(dict[str, Any]):
    __setitem__ = __delitem__ = __ior__ = _refuse_change
    clear = pop = popitem = setdefault = update = _refuse_change

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return _FrozenDict, (dict(self),)  # pickle and deepcopy would otherwise set the items one by one


class _FrozenList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        return _FrozenList, (list(self),)
