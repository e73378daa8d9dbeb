"""The one style of validation: annotate the type, and let pydantic check it. Each failure is a one-line ValueError.

@dataclass
class Sampling:
    top_p: Annotated[float, MustBe("from 0 to 1", ge=0, le=1)]

    def __post_init__(self) -> None:
        check_fields(self)
"""

import dataclasses
import difflib
import functools
from collections.abc import Iterable
from typing import Annotated, Any, get_type_hints


class MustBe:
    """Bounds on an annotated type, as `pydantic.Field` takes them, with the words that an error has for them."""

    def __init__(self, words: str, **bounds: Any) -> None:
        self.words = words
        self.bounds = bounds

    def __get_pydantic_core_schema__(self, kind: Any, handler: Any) -> Any:
        from pydantic import Field
        from pydantic_core import core_schema

        bounded = handler.generate_schema(Annotated[kind, Field(**self.bounds)])
        return core_schema.custom_error_schema(bounded, "must_be", custom_error_message=f"must be {self.words}")


Count = Annotated[int, MustBe("1 or more, and a whole number below 2**63", ge=1, lt=2**63)]
WholeNumber = Annotated[int, MustBe("a whole number, 0 or more, and below 2**63", ge=0, lt=2**63)]
Positive = Annotated[float, MustBe("positive and finite", gt=0, lt=3.4e38)]  # in float32
Names = str | tuple[str, ...] | None  # one, several or none


def validated(kind: Any, value: Any, name: str, *, strict: bool = False) -> Any:
    """The value as a `kind`. Unless `strict`, whatever converts without loss is taken, such as a list for a tuple."""
    import pydantic  # slow to import, and `--help` does not need it

    try:
        return _adapter(kind).validate_python(value, strict=strict)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
    place = ".".join(str(part) for part in (name, *first["loc"]))
    rule = first["msg"].replace("Input should", "must", 1)
    if rule.startswith("must"):
        raise ValueError(f"{place} {rule}, not {first['input']!r:.60}")
    raise ValueError(f"{place}: {rule}")


def check_fields(instance: Any) -> None:
    """For a dataclass's `__post_init__`: hold each field to its annotation, and keep the converted value."""
    kinds = _annotations(instance.__class__)
    for field in dataclasses.fields(instance):
        value = validated(kinds[field.name], getattr(instance, field.name), field.name)
        object.__setattr__(instance, field.name, value)  # the class may be frozen


def refuse_unknown(keys: Iterable[str], known: Iterable[str]) -> None:
    """Raise for the first key that is not known, and suggest the nearest one that is."""
    known = sorted(known)
    for key in keys:
        if key not in known:
            nearest = difflib.get_close_matches(key.lower(), known, n=1)
            advice = f": did you mean {nearest[0]!r}?" if nearest else ""
            raise ValueError(f"unknown key {key!r}{advice}")


@functools.cache
def _adapter(kind: Any) -> Any:
    import pydantic

    return pydantic.TypeAdapter(kind)


@functools.cache
def _annotations(cls: Any) -> dict[str, Any]:
    return get_type_hints(cls, include_extras=True)


def as_tuple(given: Any) -> tuple[Any, ...]:
    """Of an argument that may be None, one value or several."""
    if isinstance(given, list | tuple):
        return tuple(given)
    return () if given is None else (given,)


def as_targets(targets: Iterable[str] | str | None) -> tuple[str, ...]:
    """LoRA's targets, from any form that `add_lora` takes."""
    if not targets:
        return ()
    return validated(tuple[str, ...], [targets] if isinstance(targets, str) else targets, "targets")
