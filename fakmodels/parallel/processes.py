"""The processes of one model. The user's own leads: it starts the others, tells them what to do, and ends them.

Tensors go through torch.distributed, whose processes meet through a private file and listen on loopback alone. Orders
go through pipes, on which a follower may wait for days.

Processes that are out of step cannot go on, so any failure ends them all. The leader watches for a follower that dies
or reports a problem, says so in one line, and exits. Followers watch the leader, and exit when it is gone. One that
fails stays until it is killed, or the others would report that they had lost it.
"""

import logging
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn, Self

import psutil
import torch
import torch.distributed as dist

from .. import ops
from ..utils.devices import free_memory

log = logging.getLogger("fakmodels")
_LONGEST_WAIT = timedelta(hours=1)  # for the others, in an exchange
_NOTICE_SECONDS = 0.5  # a broken connection may show before the death that caused it


class Member:
    """One of the processes."""

    def __init__(self, rank: int, size: int, device: torch.device, folder: Path) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self._folder = folder  # where they meet
        if device.type == "cuda":
            torch.cuda.set_device(device)

    def begin(self) -> None:
        """Once the model is known to divide."""

    def join(self) -> ops.Group:
        """Waits for all the others."""
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = _loopback()
        is_cuda = self.device.type == "cuda"
        dist.init_process_group(
            "nccl" if is_cuda else "gloo",
            store=dist.FileStore(str(self._folder / "store"), self.size),
            rank=self.rank,
            world_size=self.size,
            timeout=_LONGEST_WAIT,
            device_id=self.device if is_cuda else None,
        )
        return ops.Group(self.rank, self.size, self.device, dist.group.WORLD)

    def fail(self, error: BaseException) -> NoReturn:
        raise NotImplementedError


class Link(Member):
    """A follower's view of the team."""

    def __init__(self, orders: Connection, problems: Connection, *place: Any) -> None:
        self._orders = orders
        self._problems = problems
        super().__init__(*place)

    def join(self) -> ops.Group:
        self._orders.send(free_memory(self.device))
        return super().join()

    def listen(self) -> bytes:
        """The next thing that the leader tells."""
        return self._orders.recv_bytes()

    def fail(self, error: BaseException) -> NoReturn:
        with suppress(OSError):  # the leader may be gone
            self._problems.send(_failure(self, error))
        _stay()


class Team(Member):
    """The leader's view, as a context. Each follower calls `follow` with its `Link`."""

    def __init__(self, size: int, first: torch.device, follow: Callable[[Link], object]) -> None:
        self._devices = _devices(first, size)
        super().__init__(0, size, self._devices[0], Path(tempfile.mkdtemp(prefix="fakmodels-")))
        self.free_memory = 0  # what each process may still take, once they have joined
        self.before_leaving = ExitStack()  # NCCL would wait for ever for any graph that holds its kernels
        self._follow = follow
        self._processes: list[Any] = []
        self._orders: list[Any] = []
        self._ending = threading.Lock()  # taken once, by whoever ends the team

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._ending.acquire()
        if isinstance(error, Exception) and (death := self._death()):
            self._exit(death)
        self.before_leaving.close()
        if dist.is_initialized() and self.device.type == "cuda":
            dist.group.WORLD.abort()  # type: ignore[union-attr]  # a tidy end would wait for the followers
        if dist.is_initialized():
            dist.destroy_process_group()
        self._kill_followers()

    def begin(self) -> None:
        spawning = multiprocessing.get_context("spawn")
        problems, reporter = spawning.Pipe(duplex=False)
        with _on_interrupt(signal.SIG_IGN):  # they inherit this, and so leave Ctrl-C to the leader
            for rank in range(1, self.size):
                ours, theirs = spawning.Pipe()
                arguments = self._follow, theirs, reporter, rank, self.size, self._devices[rank], self._folder
                process = spawning.Process(target=_run_follower, args=arguments, daemon=True)
                process.start()
                theirs.close()
                self._processes.append(process)
                self._orders.append(ours)
        threading.Thread(target=self._watch, args=[problems, reporter], name="watch", daemon=True).start()

    def join(self) -> ops.Group:
        free = min([*(orders.recv() for orders in self._orders), free_memory(self.device)])  # Ctrl-C can end this wait
        self.free_memory = free // self.size if self.device.type == "cpu" else free
        return super().join()

    def tell(self, message: bytes) -> None:
        for orders in self._orders:
            orders.send_bytes(message)

    def fail(self, error: BaseException) -> NoReturn:
        self._ending.acquire()
        self._exit(self._death() or _failure(self, error))

    def _watch(self, problems: Connection, _kept_open: Connection) -> None:
        wait([problems, *(process.sentinel for process in self._processes)])
        if self._ending.acquire(blocking=False):
            self._exit(self._death() or problems.recv())

    def _death(self) -> str | None:
        sentinels = [process.sentinel for process in self._processes]
        if not sentinels or not (ended := wait(sentinels, _NOTICE_SECONDS)):
            return None
        index = sentinels.index(ended[0])
        self._processes[index].join()
        code = self._processes[index].exitcode
        how = f"was ended by signal {-code}" if code < 0 else f"ended with status {code}"
        return f"process {index + 2} of {self.size} {how}"

    def _exit(self, problem: str) -> NoReturn:
        """At once, since the other threads may be waiting in an exchange."""
        log.error("error: %s, so all have stopped", problem)
        self._kill_followers()
        os._exit(1)

    def _kill_followers(self) -> None:
        for process in self._processes:
            process.kill()
        shutil.rmtree(self._folder, ignore_errors=True)
        for process in self._processes:
            process.join()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C waits for the end of this block."""
    pressed = []
    with _on_interrupt(lambda *_: pressed.append(True)):
        yield
    if pressed:
        signal.raise_signal(signal.SIGINT)


@contextmanager
def _on_interrupt(handler: Any) -> Iterator[None]:
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # which alone has handlers
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handler))
        yield


def _run_follower(follow: Callable[[Link], object], *arguments: Any) -> None:
    def leave_with_the_leader() -> None:
        leader = multiprocessing.parent_process()
        assert leader is not None
        leader.join()
        shutil.rmtree(arguments[-1], ignore_errors=True)
        os._exit(1)

    threading.Thread(target=leave_with_the_leader, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    log.disabled = True  # the leader gives the same notices
    link = Link(*arguments)
    try:
        follow(link)
    except BaseException as error:  # a panic in Rust is no Exception
        link.fail(error)


def _stay() -> NoReturn:
    while True:
        threading.Event().wait()


def _failure(member: Member, error: BaseException) -> str:
    cause = " ".join(str(error).split()) or type(error).__name__
    return f"process {member.rank + 1} of {member.size} failed ({cause:.400})"


def _devices(first: torch.device, size: int) -> list[torch.device]:
    if not dist.is_available() or first.type not in ("cpu", "cuda"):
        raise ValueError(f"--tensor-parallel is for NVIDIA GPUs and CPUs, and this torch cannot do it on {first.type}")
    if first.type == "cpu":
        return [first] * size
    if not dist.is_nccl_available():
        raise ValueError("--tensor-parallel needs NCCL on GPUs, and this torch has none")
    indices = range(first.index or 0, torch.cuda.device_count())
    if len(indices) < size:
        raise ValueError(f"--tensor-parallel {size} needs {size} GPUs, and there are {len(indices)} from {first} on")
    return [torch.device("cuda", index) for index in indices[:size]]


def _loopback() -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == "127.0.0.1" for each in addresses):
            return name
    raise OSError("this machine has no loopback interface, on which the processes would meet")
