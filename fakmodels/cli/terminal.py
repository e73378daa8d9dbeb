"""Showing text that came from files or from a model, which must not be able to steer the terminal."""

import logging
import re
import sys

# Control characters but the tab and the line feed, the marks that reorder a line, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    """With each control character written as Python would write it."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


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
