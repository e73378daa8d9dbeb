"""Contestants that stay loaded, each in a process of its own, and take short turns.

A machine's speed drifts within a minute, so a fair ratio needs rounds of a few seconds. A contestant is a function
`(take_turn, *arguments)`. It sets itself up, and then calls `take_turn(figures)` for ever. That call hands in the
figures of the round just run, and returns when the next is due. Those of the first call, the warm-up, are dropped.
"""

import multiprocessing
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .harness import Figures, Samples, by_turns, peak_mib

TakeTurn = Callable[[Figures], None]
RunRound = Callable[[], Figures]
Sides = Mapping[str, AbstractContextManager[RunRound] | RunRound]


def race(rounds: int, sides: Sides) -> dict[str, Samples]:
    """Start the workers one by one, and run all sides by turns. A side that needs no worker is a plain function."""
    with ExitStack() as stack:
        ready = {
            name: stack.enter_context(side) if isinstance(side, AbstractContextManager) else side
            for name, side in sides.items()
        }
        return by_turns(rounds, ready)


@contextmanager
def worker(contestant: Callable[..., None], *arguments: Any, source: Path | None = None) -> Iterator[RunRound]:
    """A function that runs one round of the warmed-up contestant. Its figures include the peak resident MiB so far.

    With `source`, the process imports fakmodels from that folder.
    """
    context = multiprocessing.get_context("spawn")
    connection, other_end = context.Pipe()
    process = context.Process(target=_serve, args=(other_end, source, contestant, arguments))
    process.start()
    other_end.close()

    def receive() -> Figures:
        try:
            return connection.recv()
        except EOFError:
            process.join()
            raise ChildProcessError(f"{contestant.__name__} ended with exit status {process.exitcode}") from None

    def run_round() -> Figures:
        connection.send("go")
        return receive()

    try:
        receive()
        yield run_round
    finally:
        process.kill()
        process.join()


def _serve(connection: Connection, source: Path | None, contestant: Callable[..., None], arguments: tuple) -> None:
    def take_turn(figures: Figures) -> None:
        connection.send(figures | {"peak": peak_mib()})
        connection.recv()

    if source is not None:
        _import_release(source)
    contestant(take_turn, *arguments)


def _import_release(source: Path) -> None:
    sys.path.insert(0, str(source))
    import fakmodels

    if not Path(fakmodels.__file__).is_relative_to(source):
        raise ImportError(f"fakmodels came from {fakmodels.__file__}, and not from {source}")
