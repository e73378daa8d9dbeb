"""The step with the best held-out figure so far, and a copy of its weights.

The starting weights do not compete, as the user has them already. Of equal figures the later wins, but is no progress.
All of this goes into each checkpoint, so a resumed run keeps and stops just as one that never stopped.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .run_dir import Line
from .run_settings import RunSettings
from .train_step import TrainStep

log = logging.getLogger("fakmodels")


@dataclass(frozen=True)
class _Lead:
    step: int
    figure: float
    waited: int  # held-out figures since the last that was better than all before it
    latest: int  # the step of the last figure that it was compared with


class Best:
    def __init__(self, train_step: TrainStep, settings: RunSettings) -> None:
        self.optimizer = train_step.optimizer
        self.recipe = train_step.recipe
        self.is_sharded = train_step.processes.shards_state
        self.figure = train_step.objective.shown[0]
        self.sign = -1 if self.figure == "loss" else 1
        self.settings = settings
        self.lead: _Lead | None = None
        self.weights: dict[str, Tensor] = {}  # of the lead's step, as they would be saved; none with --keep last

    @property
    def is_out_of_patience(self) -> bool:
        return bool(self.lead and self.recipe.patience and self.lead.waited >= self.recipe.patience)

    @property
    def earlier_weights(self) -> dict[str, Tensor]:
        """The result's, unless they are the model's own."""
        return self.weights if self.lead and self.lead.step < self.optimizer.steps_taken else {}

    @property
    def kept_step(self) -> int:
        return self.lead.step if self.lead and self.earlier_weights else self.optimizer.steps_taken

    def note(self, line: Line) -> None:
        """Take in the held-out figures of the model as it is now."""
        step = line["step"]
        if step <= (self.lead.latest if self.lead else 0):
            return
        gain = self.sign * (line[self.figure] - self.lead.figure) if self.lead else 1
        waited = self.lead.waited + 1 if self.lead and gain <= 0 else 0
        if self.lead and gain < 0:
            self.lead = replace(self.lead, waited=waited, latest=step)
            return
        self.weights = {}  # first, so that there are never two copies
        self.lead = _Lead(step, line[self.figure], waited, latest=step)
        if self.recipe.keep == "best" and step < self.settings.steps:
            self.weights = self._copy()

    def record(self) -> dict[str, Any] | None:
        """For a checkpoint's header."""
        if self.lead is None:
            return None
        return {"lead": asdict(self.lead), "has_weights": bool(self.earlier_weights), "of": self.settings.yardstick}

    def tensors(self) -> dict[str, Tensor]:
        """For a checkpoint."""
        return {f"best/{name}": weight for name, weight in self.earlier_weights.items()}

    def make_room(self, record: dict[str, Any] | None) -> None:
        """Before a checkpoint with this record is read into `tensors`."""
        self.lead = _Lead(**record["lead"]) if record else None
        if record and record["has_weights"]:
            self.weights = self._copy()

    def resume(self, record: dict[str, Any] | None, held_out: list[Line]) -> None:
        """After it has been read. Where the lead cannot be kept or compared with, the contest begins anew."""
        step = self.optimizer.steps_taken
        if record and record["of"] != self.settings.yardstick:
            log.warning("The held-out data or the rewards have changed, so only the steps from here on can be the best")
            self.lead = None
            self.weights = {}
            return
        if self.recipe.keep == "last":
            self.weights = {}
        elif self.lead and self.lead.step == step:
            self.weights = self._copy()
        elif not self.weights:  # the run kept only its last step
            self.lead = None
        if held_out and held_out[-1]["step"] == step:  # it may have been measured after the checkpoint was written
            self.note(held_out[-1])

    def has_lost_to_start(self, held_out: list[Line]) -> bool:
        figures = [self.sign * line[self.figure] for line in held_out]
        return len(figures) > 1 and held_out[0]["step"] == 0 and max(figures[1:]) < figures[0]

    def put_in_model(self) -> None:
        self._assign(self.earlier_weights)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """For saving an adapter, whose weights are few, and are copied back exactly."""
        own = self._copy() if self.earlier_weights else {}
        try:
            self.put_in_model()
            yield
        finally:
            self._assign(own)

    @torch.no_grad()
    def _assign(self, weights: dict[str, Tensor]) -> None:
        for name, weight in weights.items():
            self.optimizer.parameters[name].copy_(weight)

    def _copy(self) -> dict[str, Tensor]:
        """Whole weights go to the host, to leave the device's memory to the steps."""
        dtype = self.settings.result_dtype
        rounded = ((name, self.optimizer.rounded(name, dtype)) for name in self.optimizer.parameters)
        return {name: each.clone() if self.is_sharded else each.to("cpu", copy=True) for name, each in rounded}
