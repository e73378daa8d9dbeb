"""A forward and a backward pass as one CUDA graph, for each bucket that a run meets.

Python takes far longer to launch a pass's kernels than a GPU takes to run them, unless the batch is very large. A graph
launches them all at once. It reads its inputs from fixed tensors, and adds to gradients that keep their place. Only one
graph runs at a time, so they all share one pool of memory, which is as large as the largest pass needs.
"""

import logging
from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..decoder import Decoder
from ..layers.hooks import users_code
from ..layers.torch_internals import has_gradient_hook
from .distributed import Processes
from .objectives import Objective, Totals
from .optimizer import AdamW
from .passes import Inputs, Pass
from .recipe import Recipe

log = logging.getLogger("fakmodels")
_MOST_GATHERED = 2**28  # bytes of gradients that are held at once, so that a few launches add them all
_COMPARED_VALUES = 2**16  # of a flat gradient


def uses_graphs(model: Decoder, recipe: Recipe, processes: Processes) -> bool:
    """Whether a run's passes are bucketed and replayed. If they could be but for the run, a notice says why not."""
    if not ops.backends.has_graphs(model.device, model.dtype) or recipe.steps == 0 or processes.sharded:
        return False
    obstacle = users_code(model) if recipe.packing else "packing is off"
    hooked = (f"{name} has a hook" for name, weight in model.named_parameters() if has_gradient_hook(weight))
    if obstacle := obstacle or next(hooked, None):
        give_notice(obstacle)
    return not processes.any(obstacle is not None)


def give_notice(obstacle: str) -> None:
    log.warning("Training is slower without CUDA graphs, which it cannot use since %s.", obstacle)


class _Graph(NamedTuple):
    inputs: Inputs
    replay: Callable[[], Totals]
    size: tuple[int, int]


class Graphs:
    """The optimiser must be flat, and the model in training mode."""

    def __init__(self, objective: Objective, optimizer: AdamW) -> None:
        self._objective = objective
        self._optimizer = optimizer
        self._processes = objective.setup.processes
        self._pool = ops.backends.GraphPool(self._processes.device)
        self._graphs: dict[Hashable, _Graph] = {}  # by bucket

    def record(self, passes: list[Pass]) -> None:
        """Make the graphs that these lack, or raise NotReplayable. It spoils the gradients and draws random numbers."""
        passes = sorted(passes, key=lambda each: each.size, reverse=True)
        # A larger pass would not fit the pieces into which smaller ones have cut the pool. So that starts anew.
        if all(passes[0].size > graph.size for graph in self._graphs.values()):
            self.release()
        for each in passes:
            if each.bucket not in self._graphs:
                self._graphs[each.bucket] = self._recorded(each)

    def replay(self, recorded: Pass) -> Totals:
        """Add to the gradients. The totals last until the next replay."""
        graph = self._graphs[recorded.bucket]
        for name, fixed in graph.inputs.items():
            ops.upload(recorded.inputs[name], fixed)
        return graph.replay()

    def release(self) -> None:
        """Give back the pool's memory."""
        self._graphs.clear()

    def _recorded(self, first: Pass) -> _Graph:
        """A rehearsal compiles the kernels, and gives the result that the graph must repeat."""
        inputs = {name: tensor.to(self._processes.device, copy=True) for name, tensor in first.inputs.items()}
        both_passes = partial(self._both_passes, first, inputs)
        try:
            expected = self._outcome(partial(self._pool.rehearse, both_passes))
        except torch.OutOfMemoryError:
            if not self._graphs:
                raise
            expected = None  # there is no room beside the pool, whose first graph has been checked
        torch.cuda.empty_cache()  # a capture cannot free what the rehearsal has left cached
        replay = self._pool.capture(both_passes)
        if expected is not None:
            self._pool.check(self._outcome(replay), expected)
        return _Graph(inputs, replay, first.size)

    def _outcome(self, run: Callable[[], Totals]) -> list[Tensor]:
        """The totals and a sample of the gradients. As bfloat16, they may differ as sums in another order do."""
        self._optimizer.zero_grad()
        torch.manual_seed(0)
        totals = [total.reshape(1) for total in run().values()]
        samples = [grad[:: len(grad) // _COMPARED_VALUES | 1] for grad in self._optimizer.flat_gradients]
        return [each.to(torch.bfloat16, copy=True) for each in (*totals, *samples)]

    def _both_passes(self, first: Pass, inputs: Inputs) -> Totals:
        weights = list(self._optimizer.parameters.values())
        # The backward pass stays on this thread, so that it sees the promises and the rules of a capture.
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False), first.promised():
            with self._processes.autocast():
                totals = self._objective.totals(inputs)
            if sum(grad.nbytes for grad in self._optimizer.flat_gradients) > _MOST_GATHERED:
                totals["loss"].backward()
            else:
                grads = torch.autograd.grad(totals["loss"], weights, materialize_grads=True)
                torch._foreach_add_([weight.grad for weight in weights], grads)  # type: ignore[arg-type, misc]
        return {name: total.detach() for name, total in totals.items()}
