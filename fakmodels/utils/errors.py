"""Saying where a fault was found, and a fault that several parts can find."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def errors_in(place: object) -> Iterator[None]:
    """Put the place before any ValueError, which is cut short, since it may quote an untrusted file."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error!s:.250}") from None


def not_finite() -> FloatingPointError:
    return FloatingPointError("the model's output is not finite: check its weights, or try dtype float32")
