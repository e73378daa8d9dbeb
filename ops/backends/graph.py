"""A step as a CUDA graph. This needs no Triton, so older cards and Windows can have it too."""

import functools
import threading

import torch
from torch import Tensor

from .portable import Backend, NotReplayable, Step

_capturing = threading.Lock()  # torch allows one capture at a time


class Graphed(Backend):
    """The portable primitives, with steps that are replayed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def describe(self) -> str:
        return "portable, with CUDA graphs"

    def capture(self, step: Step) -> Step:
        if self.device.type != "cuda":
            raise NotReplayable(f"{self.device} has no CUDA graphs, even in Triton's interpreter")
        with _capturing, torch.cuda.device(self.device):
            graph = torch.cuda.CUDAGraph()
            stream = _side_stream(self.device)
            stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(stream):  # a capture that fails does not switch back by itself
                    step()  # compiles kernels and fills caches, which cannot happen inside a graph
                    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                        result = step()
            except RuntimeError as error:
                raise NotReplayable(f"CUDA could not capture one ({summary(error)})") from error
            finally:
                torch.cuda.current_stream().wait_stream(stream)

        def replay(_owner_of_the_inputs: Step = step) -> Tensor:
            graph.replay()
            return result

        return replay


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since cuBLAS keeps a workspace for each stream that it has run on."""
    return torch.cuda.Stream(device)


def summary(error: BaseException) -> str:
    """An error in one short line."""
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line:.160}"
