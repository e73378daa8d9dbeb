"""Saying where a fault was found."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def errors_in(place: object) -> Iterator[None]:
    """Put the place before any ValueError, which is cut short, since it may quote an untrusted file."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error!s:.250}") from None
