"""A back end that runs a model on the portable primitives, and tries Triton's kernel on each new call's arguments.

A kernel's results go nowhere else, so errors do not pile up and a fault has a name.
"""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import ops
from ..proof.result import Verdict
from . import measures

if TYPE_CHECKING:
    from ops.backends.triton.backend import T, Triton, kind_of
else:
    from ..ops.backends.triton.backend import T, Triton, kind_of

Step = Callable[[], Tensor]
_CALLS_PER_GRAPH = 8  # so that launching the graph is little of its time


class Comparing(Triton):
    def __init__(self, device: torch.device, begin: Callable[[str], None]) -> None:
        super().__init__(device)
        self._begin = begin
        self._tried: set[tuple[Any, ...]] = set()
        self._calls: dict[str, list[tuple[Verdict, Verdict]]] = defaultdict(list)  # timed from Python, and replayed
        self._is_in_step = False

    def verdicts(self, replayed: bool) -> list[Verdict]:
        """For each kind, with the calls of steps timed as a graph would run them, or as Python would."""
        return [_combined([pair[replayed] for pair in calls]) for _, calls in sorted(self._calls.items())]

    def capture(self, step: Step) -> Step:
        """Each replay runs the step through Python, and so has the very calls that a graph would hold."""

        def replay() -> Tensor:
            self._is_in_step = True
            logits = step()
            self._is_in_step = False
            return logits

        return replay

    def run(self, label: str, kernel: Callable[..., T], portable: Callable[..., T], *args: Any, **options: Any) -> T:
        kind = kind_of(label, args)
        call = kind, *(getattr(each, "shape", each is None) for each in (*args, *options.values()))
        if call not in self._tried:
            self._tried.add(call)
            self._begin(kind)
            sides = _on_copies(kernel, args, options), _on_copies(portable, args, options)
            self._calls[kind].append(self._try(kind, *sides))
        return portable(*args, **options)

    def _try(self, kind: str, kernel: partial[Any], portable: partial[Any]) -> tuple[Verdict, Verdict]:
        expected = _outcome(portable)
        limit = max(measures.limit(each.dtype) for each in expected)
        try:
            pairs = zip(_outcome(kernel), expected, strict=True)
            error = max(measures.row_errors(*pair).max().item() for pair in pairs)
            seconds = measures.seconds(kernel, self.device)
        except Exception as raised:
            failed = Verdict(kind, 0.0, limit, 0.0, 0.0, ops.backends.summary(raised))
            return failed, failed
        eager = Verdict(kind, error, limit, seconds, measures.seconds(portable, self.device), None)
        if not self._is_in_step:
            return eager, eager
        try:
            seconds, portable_seconds = map(self._replayed_seconds, (kernel, portable))
        except ops.backends.NotReplayable:  # the trial of the whole step will say why
            return eager, eager
        return eager, dataclasses.replace(eager, seconds=seconds, portable_seconds=portable_seconds)

    def _replayed_seconds(self, call: partial[Any]) -> float:
        """Python takes longer to launch a small kernel than the GPU to run it, and a graph saves that."""
        # The host knows nothing of a copy's values, as it knows nothing of a graph's positions.
        arguments = [each.clone() if _is_indices(each) else each for each in call.args]

        def calls() -> Any:
            for _ in range(_CALLS_PER_GRAPH):
                call.func(*arguments, **call.keywords)

        return measures.seconds(self.graph(calls), self.device) / _CALLS_PER_GRAPH


def _on_copies(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> partial[Any]:
    """The call, on float tensors of its own with the same strides."""

    def copied(value: Any) -> Any:
        return copy.deepcopy(value.detach()) if _is_floats(value) else value

    return partial(function, *map(copied, args), **{name: copied(value) for name, value in options.items()})


def _outcome(call: partial[Any]) -> list[Tensor]:
    """What it returns, and its float arguments afterwards: some are written to, and the rest must not be."""
    result = call()
    values: Iterable[Any] = (*(result if isinstance(result, tuple) else [result]), *call.args, *call.keywords.values())
    return [each for each in values if _is_floats(each) and each.numel()]


def _is_floats(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _is_indices(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point()


def _combined(calls: list[Verdict]) -> Verdict:
    """The worst error, and the total time."""
    worst = max(calls, key=lambda call: (call.failure is not None, call.error / call.limit))
    seconds = sum(call.seconds for call in calls)
    return dataclasses.replace(worst, seconds=seconds, portable_seconds=sum(call.portable_seconds for call in calls))
