"""A step as a CUDA graph. This needs no Triton, so older GPUs and Windows can have it too.

A step runs once as a warm-up, in which its kernels compile and the guard compares each with the portable path. It is
then captured, and the graph is kept only if a replay gives what the warm-up gave. So a step must give the same result
when it runs again on the same inputs.
"""

import functools
import threading
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...core.host import is_for_graph, run_for_graph
from ...core.places import KeyValues
from ..guard import Guard, mismatch, summary
from ..portable import Backend, NotReplayable, Step

# In a graph, portable attention copies and reads each entry's whole row of the cache. Outside one it reads the keys
# in use. So a graph pays only for short rows.
_MOST_PORTABLE_SLOTS = 8192
_WAITS = {"tolist", "item", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
_capturing = threading.Lock()  # torch allows one capture at a time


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
            reason = str(error) if isinstance(error, NotReplayable) else f"its capture failed ({summary(error)})"
        replay = super().capture(step, shared)  # only now is the failed capture's memory free
        if reason:
            self.guard.note(reason.partition("(")[0], f"A step is replayed without a CUDA graph, since {reason}.")
        return replay

    def _graph(self, step: Step, shared: dict[str, Any]) -> Step:
        graphs = shared.setdefault("graphs", WeakSet())  # a pool of memory lives as long as any graph in it
        with _capturing, torch.cuda.device(self.device):
            graph = torch.cuda.CUDAGraph()
            stream = _side_stream(self.device)
            stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(stream):  # a capture that fails does not switch back by itself
                    with run_for_graph():
                        expected = step().clone()
                    # Not `torch.cuda.graph`, which first waits for the GPU and empties torch's cache of memory.
                    neighbour = next(iter(graphs), None)
                    graph.capture_begin(neighbour and neighbour.pool(), capture_error_mode="thread_local")
                    try:
                        with run_for_graph(), _NoWaiting():
                            result = step()
                    finally:
                        graph.capture_end()
                    graphs.add(graph)
                    graph.replay()
                    if problem := mismatch(result, expected):
                        raise NotReplayable(f"its graph {problem}")
            finally:
                torch.cuda.current_stream().wait_stream(stream)

        def replay(_owner_of_the_inputs: Step = step) -> Tensor:
            graph.replay()
            return result

        return replay

    def cached_attention(self, q: Tensor, held: KeyValues, *arguments: Any) -> Tensor:
        if len(q) * held.capacity > _MOST_PORTABLE_SLOTS and is_for_graph():
            raise _CacheTooLarge("the cache is too large for portable attention in a graph")
        return super().cached_attention(q, held, *arguments)


class _NoWaiting(TorchFunctionMode):
    """Refuses to read a value from the device before CUDA does, whose refusal would leave the capture broken."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _WAITS and not arguments[0].is_cpu:
            raise NotReplayable(f"the step waits for the GPU, in torch's {name}")
        return function(*arguments, **(options or {}))


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for each stream that it has run on."""
    return torch.cuda.Stream(device)
