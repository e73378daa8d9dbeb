"""The training loop: steps, held-out figures, and the ways in which it stops."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..data import Item
from ..data.rewards import RewardError
from .checkpointer import Checkpointer
from .display import Display
from .interrupts import Interrupts
from .metrics import MetricsLog
from .order import Order
from .recipe import rate_factor
from .run_settings import RunSettings
from .train_step import TrainStep


@dataclass
class Trainer:
    """It knows nothing of the loss, which is `train_step`'s, nor of files, which are `checkpointer`'s."""

    train_step: TrainStep
    order: Order
    held_out: list[Item]
    settings: RunSettings
    checkpointer: Checkpointer
    metrics: MetricsLog
    progress: bool

    def __post_init__(self) -> None:
        self.recipe = self.train_step.recipe
        self.processes = self.train_step.processes
        self.best = self.checkpointer.best
        self.interrupts = Interrupts(impatient=self.processes.count == 1)
        is_shown = self.progress and self.processes.is_first
        figures = self.train_step.objective.shown
        self.display = Display(self.settings.steps, figures, is_shown, self.interrupts.note_closed_stream)

    @property
    def step(self) -> int:
        """The last one that was taken."""
        return self.train_step.optimizer.steps_taken

    def run(self) -> None:
        with self.interrupts:
            with self.display, self._advice_if_not_finite():
                self._evaluate_if_due()
                while self.step < self.settings.steps:
                    if self.best.is_out_of_patience:
                        self.display.say(
                            f"Stopping after step {self.step}: the held-out {self.best.figure} no longer improves"
                        )
                        break
                    self._save_or_stop_if_due()
                    with self._saving_on_error():
                        self._take_step()
                        self._evaluate_if_due()
            self.checkpointer.finish(self.step)

    def _take_step(self) -> None:
        started = time.perf_counter()
        step = self.step + 1
        lr = self.settings.lr * rate_factor(self.recipe, step, self.settings.steps)
        measured = self.train_step.take(self.order[step], lr)
        # One line of metrics.jsonl.
        line = {"step": step, **measured, "seconds": time.perf_counter() - started}
        self.metrics.add_step(line)
        self.display.step(line)

    def _evaluate_if_due(self) -> None:
        is_due = self.step % self.settings.eval_every == 0 or self.step == self.settings.steps
        if is_due and self.held_out and not self.metrics.has_held_out(self.step):
            line = {"step": self.step, **self.train_step.held_out_figures(self.held_out)}
            self.best.note(line)
            self.metrics.add_held_out(line)
            self.display.held_out(line)

    def _save_or_stop_if_due(self) -> None:
        # Each process has its own signals and its own clock, and all must decide alike.
        stopping, saving = self.processes.total(self.interrupts.pending, self.checkpointer.is_due(self.step))
        if stopping:
            self.checkpointer.stop(self.step)
            advice = "; --resume continues" if self.checkpointer.saved_step else ""
            self.display.say(f"Stopped after step {self.step}{advice}")
            raise self.interrupts.exception()
        if saving:
            self.checkpointer.save(self.step)

    @contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """A batch that does not fit in memory, or a tracker that fails, must not cost the steps before it."""
        try:
            yield
        except FloatingPointError:
            raise
        except Exception as error:
            all_failed = self.processes.count == 1 or isinstance(error, RewardError)  # saving needs every process
            if all_failed and not self.train_step.optimizer.is_mid_step:
                self.checkpointer.stop(self.step)
            raise

    @contextmanager
    def _advice_if_not_finite(self) -> Iterator[None]:
        try:
            yield
        except FloatingPointError as error:
            if not self.checkpointer.saved_step:  # an earlier checkpoint is worth more: these weights may be the cause
                self.checkpointer.save(self.step)
            saved_step = self.checkpointer.saved_step
            kept = f" The checkpoint of step {saved_step} is kept." if saved_step else ""
            raise FloatingPointError(f"{error} after step {self.step}: try a lower --lr.{kept}") from None
