"""Text from files or from a model must not be able to steer the terminal that shows it."""

import re

# Control characters but the tab and the line feed, the marks that reorder a line, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    """With each control character written as Python would write it."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """The same, with tabs and line feeds escaped too."""
    return escaped(text).replace("\n", r"\n").replace("\t", r"\t")
