"""Requests to stop a run. They are only noted, so that the loop can finish its step and save."""

import errno
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self


class Interrupts:
    """Catches Ctrl-C, SIGTERM and a closed terminal's SIGHUP. If `impatient`, a second Ctrl-C stops at once."""

    def __init__(self, impatient: bool) -> None:
        self.impatient = impatient
        self._signals: list[int] = []
        self._stream_closed = False
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in _signals_to_catch():
            self._earlier_handlers[number] = signal.signal(number, self._note_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)

    @property
    def pending(self) -> bool:
        return bool(self._signals) or self._stream_closed

    def note_closed_stream(self) -> None:
        self._stream_closed = True

    def exception(self) -> BaseException:
        """What ends the program as the request would have."""
        if signal.SIGINT in self._signals:
            return KeyboardInterrupt()
        if self._signals:
            return SystemExit(128 + self._signals[0])
        if self._stream_closed:
            return BrokenPipeError(errno.EPIPE, "the run stopped because its terminal or pipe was closed")
        return SystemExit(128 + signal.SIGTERM)  # another process of the run was asked

    def _note_signal(self, number: int, _frame: object) -> None:
        if self.impatient and number == signal.SIGINT and number in self._signals:
            raise KeyboardInterrupt
        if not self._signals:
            with suppress(OSError):  # the terminal may be gone
                # Not through a stream, which the interrupted code may be in the middle of.
                os.write(2, b"\nStopping once this step is done and saved\n")
        self._signals.append(number)


def _signals_to_catch() -> Iterator[int]:
    if threading.current_thread() is not threading.main_thread():  # which alone may set handlers
        return
    yield signal.SIGINT
    yield signal.SIGTERM
    # Windows has no SIGHUP. `nohup` ignores it so that the run goes on.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        yield signal.SIGHUP
    if hasattr(signal, "SIGBREAK"):  # Windows' Ctrl-Break
        yield signal.SIGBREAK
