"""Calling the C kernels: at once, or from a recorded list that a whole decode step is replayed from."""

import ctypes
import logging
import mmap
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..portable import Step
from . import build
from .layout import Layout, Word
from .recording import LaunchList, current_recording

_OUT_OF_MEMORY, _REFUSED = 1, 2  # what `run` in threads.c returns


class _Descriptor(ctypes.Structure):  # how `Kernel` in kernel.h begins
    _fields_ = (("arguments_name", ctypes.c_char_p), ("arguments_size", ctypes.c_int64))


class _Launch(ctypes.Structure):  # as in threads.c
    _fields_ = (("kernel", ctypes.c_void_p), ("arguments", ctypes.c_char_p))


class _Kernel(NamedTuple):
    address: int
    layout: Layout


class _Scratch(threading.local):
    memory: Any = b""


class Kernels:
    """The best build for this processor."""

    def __init__(self) -> None:
        self.features = build.processor_features()
        self.build = build.choose(self.features)
        self._library = ctypes.CDLL(str(build.ensure_library(self.build)))
        self._library.run.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
        self._scratch_bytes = self.constant("scratch_bytes")
        self._scratch = _Scratch()
        self._known: dict[str, _Kernel] = {}
        self._lost_threads = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._leave_threads)

    @property
    def has_bf16(self) -> bool:
        """Whether `dot_pairs` is one instruction. Without it, rounding to bfloat16 would gain nothing."""
        return self.build == "avx512" and "avx512_bf16" in self.features

    def constant(self, name: str) -> int:
        return ctypes.c_int64.in_dll(self._library, name).value

    def launch(self, name: str, /, **arguments: Any) -> None:
        """Run a kernel, or note it if a step is being recorded. The arguments are the fields of its struct."""
        kernel = self._known.get(name) or self._find(name)
        self.submit(name, kernel.layout.words(arguments))

    def submit(self, name: str, words: list[Word]) -> None:
        kernel = self._known[name]
        launch = kernel.address, kernel.layout.pack(words)
        if recording := current_recording():
            recording.add(launch, [word for word in words if isinstance(word, Tensor)])
        else:
            self._run(_table([launch]))

    def record(self, step: Step) -> Step:
        """Note the step's launches without running them. It must do nothing else that a replay would miss."""
        recording = LaunchList()
        result = recording.watch(step)
        pauses = [(_table(launches), call) for launches, call in recording.pauses]
        table = _table(recording.launches)

        def replay(_keep_alive: LaunchList = recording) -> Tensor:
            for earlier, call in pauses:
                self._run(earlier)
                call()
            self._run(table)
            return result

        return replay

    def _find(self, name: str) -> _Kernel:
        descriptor = _Descriptor.in_dll(self._library, f"{name}_kernel")
        layout = Layout(self._library, descriptor.arguments_name.decode())
        if layout.size != descriptor.arguments_size:
            raise TypeError(f"{layout.name} has {descriptor.arguments_size} bytes in C, not {layout.size}")
        self._known[name] = _Kernel(ctypes.addressof(descriptor), layout)
        return self._known[name]

    def _run(self, table: ctypes.Array[_Launch]) -> None:
        if self._lost_threads:
            self._lost_threads = False
            logging.getLogger("fakmodels").warning("A forked process runs on one thread: spawn it to use more")
        threads = torch.get_num_threads()
        if len(self._scratch.memory) < threads * self._scratch_bytes:
            pages = mmap.mmap(-1, threads * self._scratch_bytes, access=mmap.ACCESS_COPY)
            self._scratch.memory = (ctypes.c_char * len(pages)).from_buffer(pages)
        status = self._library.run(table, len(table), threads, self._scratch.memory)
        if status == _OUT_OF_MEMORY:
            raise MemoryError("no memory is left to run a kernel")
        if status == _REFUSED:
            raise ValueError("a C kernel was given a format that it does not take")

    def _leave_threads(self) -> None:
        """OpenMP's threads do not survive a fork, and a child that asked for them would wait for ever."""
        self._lost_threads = torch.get_num_threads() > 1
        torch.set_num_threads(1)


def _table(launches: Sequence[tuple[int, bytes]]) -> ctypes.Array[_Launch]:
    return (_Launch * len(launches))(*(_Launch(*launch) for launch in launches))
