"""A step as a CUDA graph. This needs no Triton, so older GPUs and Windows can have it too.

A step runs once as a warm-up, in which its kernels compile and the guard compares each with the portable path. It is
then captured, and the graph is kept only if a replay gives what the warm-up gave. So a step must give the same result
when it runs again on the same inputs. Training's passes add to the gradients, so it uses `GraphPool` in its own way.

A step with work for the host in its middle (`ops.on_host`) becomes a graph before that work and another after it.
"""

import functools
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...core.host import is_for_graph, run_for_graph
from ...core.places import KeyValues
from ...core.variables import holding
from ..guard import Guard, T, mismatch, summary
from ..portable import Backend, NotReplayable, Step

# In a graph, portable attention copies and reads each entry's whole row of the cache. Outside one it reads the keys
# in use. So a graph pays only for short rows.
_MOST_PORTABLE_SLOTS = 8192
_WAITS = {"tolist", "item", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
_capturing = threading.Lock()  # torch allows one capture at a time
_under_way: ContextVar["_Capture | None"] = ContextVar("capture", default=None)


class _CacheTooLarge(NotReplayable):
    pass


class Graphed(Backend):
    """The portable primitives, with steps that are replayed as graphs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.guard = Guard(device)

    def describe(self) -> str:
        return "portable, with CUDA graphs"

    def capture(self, step: Step, shared: dict[str, Any]) -> Step:
        """A step that fails to become a graph is traced instead."""
        if self.device.type != "cuda":  # Triton's interpreter
            return super().capture(step, shared)
        reason = None
        try:
            return self._graph(step, shared)
        except _CacheTooLarge:
            pass
        except Exception as error:
            reason = str(error) if isinstance(error, NotReplayable) else f"its warm-up failed ({summary(error)})"
        replay = super().capture(step, shared)  # only now is the failed capture's memory free
        if reason:
            self.guard.note(reason.partition("(")[0], f"A step is replayed without a CUDA graph, since {reason}.")
        return replay

    def _graph(self, step: Step, shared: dict[str, Any]) -> Step:
        pool = shared.setdefault("graphs", GraphPool(self.device))
        expected = pool.rehearse(step).clone()
        replay = pool.capture(step)
        pool.check(replay(), expected)
        return replay

    def on_host(
        self, round_trip: Callable[..., Tensor], shape: Sequence[int], dtype: torch.dtype, *arguments: Any
    ) -> Tensor:
        capture = _under_way.get()
        if capture is None:
            return round_trip(*arguments)
        with torch.inference_mode(False):  # or it could not be written outside that mode
            result = torch.empty(shape, dtype=dtype, device=self.device)
        capture.interrupt(torch.no_grad()(lambda: result.copy_(round_trip(*arguments))))
        return result

    def cached_attention(self, q: Tensor, held: KeyValues, *arguments: Any) -> Tensor:
        if len(q) * held.capacity > _MOST_PORTABLE_SLOTS and is_for_graph():
            raise _CacheTooLarge("the cache is too large for portable attention in a graph")
        return super().cached_attention(q, held, *arguments)


class GraphPool:
    """Makes graphs that share their memory, so each result must be used before the next of them runs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()  # the memory lives as long as any of them

    def rehearse(self, step: Callable[[], T]) -> T:
        """Run a step as its graph will."""
        with self._on_side_stream(), run_for_graph():
            return step()

    def capture(self, step: Callable[[], T]) -> Callable[[], T]:
        """Nothing runs until the result is called. Raises NotReplayable, with the reason, if there can be no graph."""

        def without_waiting() -> T:
            with run_for_graph(), _NoWaiting():
                return step()

        try:
            with self._on_side_stream(), _no_collection():
                with suppress(torch.OutOfMemoryError):
                    return self._captured(without_waiting)
                torch.cuda.empty_cache()  # which torch does not do by itself during a capture
                return self._captured(without_waiting)
        except NotReplayable:
            raise
        except Exception as error:
            raise NotReplayable(f"its capture failed ({summary(error)})") from error

    @staticmethod
    def check(replayed: Any, rehearsed: Any) -> None:
        if problem := mismatch(replayed, rehearsed):
            raise NotReplayable(f"its graph {problem}")

    def _captured(self, step: Callable[[], T]) -> Callable[[], T]:
        capture = _Capture(self._graphs)
        capture.begin()
        try:
            with holding(_under_way, capture):
                result = step()
        finally:
            capture.end()

        def replay(_owner_of_the_inputs: Callable[[], T] = step) -> T:
            for piece in capture.pieces:
                piece()
            return result

        return replay

    @contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        """CUDA captures only there."""
        with _capturing, torch.cuda.device(self.device):
            stream = _side_stream(self.device)
            stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(stream):
                    yield
            finally:
                torch.cuda.current_stream().wait_stream(stream)


class _Capture:
    """Not by `torch.cuda.graph`, which first waits for the GPU and empties torch's cache of memory."""

    def __init__(self, neighbours: WeakSet[torch.cuda.CUDAGraph]) -> None:
        self.pieces: list[Callable[[], object]] = []  # the launches of graphs, with the host's work between them
        self._neighbours = neighbours

    def begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        pool = next((neighbour.pool() for neighbour in self._neighbours), None)
        self._generator = torch.cuda.default_generators[torch.cuda.current_device()]
        self._random_state = self._generator.clone_state()
        with torch.inference_mode(False):  # the generator makes tensors here, which later captures write to
            self._graph.capture_begin(pool, capture_error_mode="thread_local")

    def end(self) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:  # the generator still takes itself to be in a capture, and would refuse every draw
            self._generator.graphsafe_set_state(self._random_state)
            raise
        self._neighbours.add(self._graph)
        self.pieces.append(self._graph.replay)

    def interrupt(self, work: Callable[[], object]) -> None:
        self.end()
        self.pieces.append(work)
        self.begin()


class _NoWaiting(TorchFunctionMode):
    """Refuses to read a value from the device before CUDA does, whose refusal would leave the capture broken."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _WAITS and not arguments[0].is_cpu:
            raise NotReplayable(f"the step waits for the GPU, in torch's {name}")
        return function(*arguments, **(options or {}))


@contextmanager
def _no_collection() -> Iterator[None]:
    """The collector could free an older graph, which would break the capture under way."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for each stream that it has run on."""
    return torch.cuda.Stream(device)
