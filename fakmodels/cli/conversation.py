"""The chat on a terminal: reading what the user types, and keeping the turns."""

import re
import sys
from collections.abc import Callable
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from .chat_session import ChatSession
from .terminal import note, note_error

_LEAVING = ("/bye", "/exit", "/quit")
_HELP = """\
/clear      Start afresh
/bye        Leave; so do /exit and Ctrl-D
Enter       Send the message. Pasted lines are one message.
Alt-Enter   Begin a new line
Up, Ctrl-R  Recall or search earlier messages
Ctrl-C      Stop an answer, or drop what is typed"""


def converse(session: ChatSession) -> None:
    note("Type a message. /help lists the commands, and /bye leaves.")
    read = _editor() if sys.stderr.isatty() else _read_plainly
    turns: list[Any] = []
    while True:
        try:
            text = read().rstrip()
        except EOFError:
            return
        command = text.strip().lower()
        if command in _LEAVING:
            return
        if command == "/clear":
            turns = []
        elif command in ("/help", "/?"):
            note(_HELP)
        elif re.fullmatch("/[a-z]+", command):
            note_error(f"unknown command {command}: /help lists them")
        elif text:
            turns += _take_turn(session, turns, text)


def _take_turn(session: ChatSession, turns: list[Any], text: str) -> list[Any]:
    """The message and its reply; or nothing, if the reply was not finished."""
    message = {"role": "user", "content": text}
    try:
        reply = session.answer(text if session.raw else [*turns, message])
    except KeyboardInterrupt:
        note("\nStopped: that turn is forgotten.")
        return []
    except ValueError as error:
        note_error(f"{error} (/clear starts afresh)")
        return []
    return [message, reply.message]


def _editor() -> Callable[[], str]:
    """It draws on stderr, so that stdout holds the answers alone. Its history ends with the chat."""
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def begin_a_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("c-c")
    def drop_the_text_or_leave(event: KeyPressEvent) -> None:
        if event.current_buffer.text:
            event.current_buffer.reset()
        else:
            event.app.exit(exception=KeyboardInterrupt)

    editor: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=create_output(sys.stderr))
    return editor.prompt


def _read_plainly() -> str:
    """With stderr redirected, there is nowhere to draw an editor."""
    print("> ", end="", file=sys.stdout if sys.stdout.isatty() else sys.stderr, flush=True)
    return input()
