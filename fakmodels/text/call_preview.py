"""A call's arguments as JSON, while the model is still writing them.

The parsers in `calls.py` need the whole call, and have the last word. A preview only runs ahead of them: it writes the
start of what `json.dumps` will make of their result, with each value of the type that the tool's schema names. At
anything unusual it stops, and the rest comes with the whole call. It never writes the last brace, so the arguments of a
call that turns out not to parse are not valid JSON.

The scanners are generators that are sent one character at a time, so they keep their place between tokens.
"""

import json
import re
from collections.abc import Callable, Collection, Generator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from .calls import Schemas
from .typed_arguments import BareValue, Expected, typed

T = TypeVar("T")
Scan = Generator[None, str, T]
Sink = Callable[[str], object]

_PARAMETER = "<parameter="
_KEY = "<arg_key>"
_GEMMA_QUOTES = ('<|"|>', "<escape>")
_LONGEST_HEAD = 256
# What comes before the first argument. The group is the tool's name.
_HEADS = [
    re.compile(pattern)
    for pattern in (
        r"(?:<\|?tool_call\|?>|\[TOOL_CALLS\]|functools)?[\s\[]*"
        r'\{\s*"name": ?"([^"]+)",\s*"(?:arguments|parameters)": ?\{',
        rf"(?:<tool_call>\s*)?<function=([^>\s]+)>\s*(?:\{{|{_PARAMETER})",
        r"\[TOOL_CALLS\]([^\s\[{]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*\{",
        r"(?:<\|tool_call>|<start_function_call>)call:([^\s{]+)\{",
        rf"<tool_call>\s*([\w.:/-]+)\s*{_KEY}",
        r"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?([^\s<]+)(?:<｜tool▁sep｜>|\s*```json)\s*\{",
    )
]


class _Markup(NamedTuple):
    """Around an argument that is an element."""

    opener: str
    after_key: str
    ends: tuple[str, ...]
    odd_ends: tuple[str, ...] = ()  # slips, at which a preview stops
    margin: str = ""  # before the value


_GLM = _Markup(_KEY, "</arg_key><arg_value>", ("</arg_value>",))
_QWEN = _Markup(
    _PARAMETER,
    ">",
    ends=("\n</parameter>", "</parameter>"),
    odd_ends=(f"\n{_PARAMETER}", f"\n\n{_PARAMETER}", "\n</function>", "</function>"),
    margin="\n",
)


def arguments_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class CallPreview:
    """Feed it a call from its opener on. `recipient` is the tool's name, if that came before the call."""

    def __init__(self, schemas: Schemas, recipient: str = "") -> None:
        self.name = ""  # known once any arguments are
        self._written: list[str] = []
        self._write = self._written.append
        self._scan = self._call(schemas, recipient)
        next(self._scan)

    def feed(self, text: str) -> str:
        """What this text adds to the arguments."""
        with suppress(StopIteration, ValueError, RecursionError):
            for character in text:
                self._scan.send(character)
        written = "".join(self._written)
        self._written.clear()
        return written

    def _call(self, schemas: Schemas, recipient: str) -> Scan[None]:
        head = name = ""
        while not name and len(head) < _LONGEST_HEAD:
            head += yield
            if recipient:
                name = recipient if head.lstrip() == "{" else ""
            elif head.endswith(("{", _PARAMETER, _KEY)):
                name = next((found[1] for pattern in _HEADS if (found := pattern.fullmatch(head))), "")
        if name in schemas:
            self.name = name
            expected = Expected([schemas[name]], root=schemas[name])
            if head.endswith("{"):
                yield from self._members(expected)
            else:
                yield from self._elements(expected, _GLM if head.endswith(_KEY) else _QWEN)

    def _members(self, expected: Expected) -> Scan[None]:
        """An object of JSON or of Gemma's, from after its first brace. The caller writes the last."""
        self._write("{")
        separator = ""
        character = yield from _visible()
        while character != "}":
            key = yield from _key(character)
            self._write(f"{separator}{arguments_json(key)}: ")
            separator = ", "
            character = yield from self._entry((yield from _visible()), expected.at(key), "}")

    def _items(self, expected: Expected) -> Scan[None]:
        self._write("[")
        separator = ""
        character = yield from _visible()
        while character != "]":
            self._write(separator)
            separator = ", "
            character = yield from self._entry(character, expected.item, "]")

    def _entry(self, first: str, expected: Expected, closer: str) -> Scan[str]:
        """A value and its comma. Returns the first character of the next entry, or the closer."""
        following = yield from self._value(first, expected)
        if following not in (",", closer):
            raise ValueError("not JSON")
        return (yield from _visible()) if following == "," else following

    def _value(self, first: str, expected: Expected) -> Scan[str]:
        """Returns the character that follows it."""
        held: list[str] = []
        if first == "{":
            yield from self._members(expected)
            self._write("}")
        elif first == "[":
            yield from self._items(expected)
            self._write("]")
        elif first in '"<' and ("string" in expected.types or not expected.types):
            self._write('"')
            yield from _string(first, self._write_text)
            self._write('"')
        elif first in '"<':
            yield from _string(first, held.append)
            self._write(arguments_json(typed("".join(held), expected)))
        else:
            following = yield from _until(",}]", held.append)
            self._write(arguments_json(typed(json.loads(first + "".join(held)), expected)))
            return following
        return (yield from _visible())

    def _elements(self, expected: Expected, markup: _Markup) -> Scan[None]:
        """Bare values between tags. A value may hold its end tag, so it has only ended once the next has begun."""
        self._write("{")
        while True:
            key: list[str] = []
            yield from _until([markup.after_key], key.append)
            if "<" in key:  # as where GLM puts a line break before the value
                return
            self._write(f"{arguments_json(''.join(key))}: ")
            value = expected.at("".join(key))
            is_text = "string" in value.types and "null" not in value.types
            held: list[str] = []
            self._write('"' if is_text else "")
            first = yield
            sink = self._write_text if is_text else held.append
            end = yield from _until((*markup.ends, *markup.odd_ends), sink, first.removeprefix(markup.margin))
            if end not in markup.ends:
                return
            yield from _until([markup.opener], _only_space)
            self._write('"' if is_text else arguments_json(typed(BareValue("".join(held)), value)))
            self._write(", ")

    def _write_text(self, text: str) -> None:
        self._write(arguments_json(text)[1:-1])


def _visible() -> Scan[str]:
    """The next character that is not white space."""
    while (character := (yield)).isspace():
        pass
    return character


def _only_space(character: str) -> None:
    if not character.isspace():
        raise ValueError("unexpected text")


def _until(ends: Collection[str], sink: Sink, held: str = "") -> Scan[str]:
    """Gives `sink` each character before the first of `ends`, and returns that."""
    while True:
        while not any(end.startswith(held) for end in ends):
            sink(held[0])
            held = held[1:]
        if held and held in ends:
            return held
        held += yield


def _key(first: str) -> Scan[str]:
    """With its colon."""
    key: list[str] = []
    if first == '"':
        yield from _string(first, key.append)
        yield from _until(":", _only_space)
        return "".join(key)
    yield from _until(":", key.append, first)
    if not re.fullmatch(r"[\w-]+", "".join(key)):
        raise ValueError("not a key")
    return "".join(key)


def _string(first: str, sink: Sink) -> Scan[None]:
    """Gives `sink` the text between the quotes."""
    if first == "<":
        quote = yield from _until(_GEMMA_QUOTES, _only_space, first)
        yield from _until([quote], sink)
        return
    while (yield from _until('"\\', sink)) == "\\":
        escape = "\\" + (yield)
        length = 6 if escape == "\\u" else 2
        while len(escape) < length:
            escape += yield
            if re.fullmatch(r"\\u[dD][89abAB]", escape):  # the first half of a surrogate pair
                length = 12
        sink(json.loads(f'"{escape}"'))
