"""Calling the C kernels: at once, or from a recorded list that a whole decode step is replayed from."""

import ctypes
import mmap
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..portable import NotReplayable
from .build import BUILDS, ensure_library

Argument = Tensor | int | float | None


class _ThisThread(threading.local):
    recording: "Recording | None" = None
    scratch: Any = b""


class Kernels:
    """The best build for this processor."""

    def __init__(self) -> None:
        self.build = BUILDS[ctypes.CDLL(str(ensure_library("scalar"))).vector_builds()]
        self._library = ctypes.CDLL(str(ensure_library(self.build)))
        self._library.run.argtypes = ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p
        self._scratch_bytes = self.constant("scratch_bytes")
        self._known: dict[str, tuple[int, struct.Struct]] = {}
        self._thread = _ThisThread()

    def constant(self, name: str) -> int:
        return ctypes.c_int64.in_dll(self._library, name).value

    @property
    def is_recording(self) -> bool:
        return self._thread.recording is not None

    def launch(self, name: str, *arguments: Argument) -> None:
        """The arguments are the fields of the kernel's struct: a tensor is its address, and None a null pointer."""
        kernel, layout = self._known.get(name) or self._find(name, arguments)
        packed = layout.pack(
            *[
                (value.data_ptr() or _no_address(value)) if isinstance(value, Tensor) else value or 0
                for value in arguments
            ]
        )
        if recording := self._thread.recording:
            recording.launches.append((kernel, packed))
            recording.memory += [value.untyped_storage() for value in arguments if isinstance(value, Tensor)]
        else:
            self._run(_table([(kernel, packed)]))

    def _find(self, name: str, arguments: Sequence[Argument]) -> tuple[int, struct.Struct]:
        descriptor = ctypes.c_int64.in_dll(self._library, f"{name}_kernel")  # which begins with its struct's size
        layout = struct.Struct("".join("d" if isinstance(value, float) else "q" for value in arguments))
        assert layout.size == descriptor.value, f"{name} takes {descriptor.value // 8} arguments"
        self._known[name] = ctypes.addressof(descriptor), layout
        return self._known[name]

    def _run(self, table: bytes) -> None:
        threads, thread = torch.get_num_threads(), self._thread
        if len(thread.scratch) < threads * self._scratch_bytes:
            pages = mmap.mmap(-1, threads * self._scratch_bytes, access=mmap.ACCESS_COPY)
            thread.scratch = (ctypes.c_char * len(pages)).from_buffer(pages)
        if not self._library.run(table, len(table) // 16, threads, thread.scratch):
            raise MemoryError("no memory is left to run a kernel")

    def record(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Note the step's launches without running them. It must do nothing else that a replay would miss."""
        recording = self._thread.recording = Recording()
        try:
            with recording, _NoHostReads():
                result = step()
        finally:
            self._thread.recording = None
        table = _table(recording.launches)

        def replay(_keep_alive: Recording = recording) -> Tensor:
            self._run(table)
            return result

        return replay


def _no_address(tensor: Tensor) -> int:
    if tensor.numel():
        raise TypeError(f"the C kernels cannot read a {type(tensor).__name__} that has no memory of its own")
    return 0


def _table(launches: Sequence[tuple[int, bytes]]) -> bytes:
    """C's array of launches. It points into the given bytes, which must outlive it."""
    return b"".join(
        [
            struct.pack("qq", kernel, ctypes.cast(ctypes.c_char_p(packed), ctypes.c_void_p).value)
            for kernel, packed in launches
        ]
    )


class _NoHostReads(TorchFunctionMode):
    """These hand a tensor's values to Python without dispatching, so a replay would freeze them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__):
            raise NotReplayable(f"the step reads a tensor with {func.__name__}()")
        return func(*args, **(kwargs or {}))


class Recording(TorchDispatchMode):
    """Lets torch allocate and make views, and nothing more: only launches are replayed."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[tuple[int, bytes]] = []
        self.memory: list[torch.UntypedStorage] = []  # every buffer lives, and none is used twice

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or func is torch.ops.aten.empty.memory_format):
            raise NotReplayable(f"the step calls torch's {func.overloadpacket.__name__}")
        result = func(*args, **(kwargs or {}))
        # Under inference mode `reshape` and `to` arrive whole, and they may copy.
        if func.is_view and isinstance(result, Tensor) and result.untyped_storage() is not args[0].untyped_storage():
            raise NotReplayable(f"the step calls torch's {func.overloadpacket.__name__}")
        return result
