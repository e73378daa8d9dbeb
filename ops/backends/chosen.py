"""The back end that a block of code has forced: its name, or while a step is traced, a stand-in for it."""

from contextlib import AbstractContextManager
from contextvars import ContextVar

from ..core.variables import holding

_chosen: ContextVar[object] = ContextVar("backend", default=None)


def as_chosen(choice: object) -> AbstractContextManager[None]:
    """A block in which `chosen_backend` is this. None lifts the choice of any `use_backend` around it."""
    return holding(_chosen, choice)


def chosen_backend() -> object:
    """That of the innermost `use_backend` block."""
    return _chosen.get()
