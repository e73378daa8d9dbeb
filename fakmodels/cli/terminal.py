"""Showing text that came from files or from a model, which must not be able to steer the terminal."""

import logging
import re
import sys

from ..utils.escaping import escaped


def note(text: str) -> None:
    print(escaped(text), file=sys.stderr)


def note_error(error: object) -> None:
    """On one line, whichever library wrote the message."""
    note("error: " + re.sub(r"\s*\n\s*", " ", str(error).strip()))


def show_notices() -> None:
    """Send the library's log to stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    logger = logging.getLogger("fakmodels")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escaped(super().format(record))
