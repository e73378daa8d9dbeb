"""`train`: the loop, with its logs, checkpoints and ways of stopping."""

import hashlib
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from .. import ops
from ..checkpoint import adapters_tokenizer, own_tokenizer, save, save_adapter
from ..decoder import Decoder
from ..text import Tokenizer
from .data import Example
from .display import Display, loss_curve
from .distributed import Processes, gathered, launched_with_fsdp
from .fingerprints import fingerprints
from .lora import has_adapter
from .memory import estimate
from .optimizer import local
from .order import Order
from .recipe import Recipe, rate_factor
from .run_dir import CURVE, HELD_OUT, METRICS, RunFolder
from .splits import Data, prepare
from .train_step import Learner, mark_trainable

log = logging.getLogger("fakmodels")
_SAVE_SECONDS = 300


@dataclass
class History:
    """The lines of metrics.jsonl and held_out.jsonl."""

    metrics: list[dict[str, Any]] = field(default_factory=list)
    held_out: list[dict[str, Any]] = field(default_factory=list)


def train(
    model: Decoder,
    data: Data,
    output: str | Path | None = None,
    recipe: Recipe | None = None,
    *,
    eval_data: Data | None = None,
    tokenizer: Tokenizer | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    precision: ops.Precision | None = None,
) -> History:
    """Train the model in place, where it is, and leave it in eval mode. With no `output`, nothing is written.

    `data` is a file or a list of rows. The tokenizer is the model's own by default.
    """

    @cache
    def find_tokenizer() -> Tokenizer:
        if found := tokenizer or own_tokenizer(model):
            return found
        raise ValueError("this model came with no tokenizer: pass one")

    if not isinstance(model, Decoder):
        raise TypeError(f"train takes a model from fakmodels.load or fakmodels.build, not a {type(model).__name__}")
    recipe = recipe or Recipe()
    recipe = replace(recipe, shard=recipe.shard or launched_with_fsdp(), precision=precision or recipe.precision)
    folder = None if output is None else RunFolder(output, resume, overwrite, input_folders(model, tokenizer))
    examples, held_out = prepare(data, eval_data, recipe, model.spec, find_tokenizer)
    processes = Processes(recipe, model.device, folder.path if folder else None)
    return Run(model, examples, held_out, recipe, processes, folder, tokenizer).run(progress)


def input_folders(model: Decoder, tokenizer: Tokenizer | None) -> list[Path | None]:
    """What a run reads from, and so must not write over."""
    return [model.origin.folder, model.origin.adapter, tokenizer.folder if tokenizer else None]


class Run:
    def __init__(
        self,
        model: Decoder,
        examples: list[Example],
        held_out: list[Example],
        recipe: Recipe,
        processes: Processes,
        folder: RunFolder | None,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.model, self.held_out, self.recipe, self.processes = model, held_out, recipe, processes
        self.folder, self.tokenizer, self.dtype = folder, tokenizer, model.dtype
        self.order, self.history = Order(examples, recipe, processes.count), History()
        default_lr = 3e-4 if recipe.method == "lora" else 2e-5 if model.origin.source else 1e-3
        self.lr = default_lr if recipe.lr is None else recipe.lr
        self.precision = recipe.precision or ops.current_precision(folder.precision() if folder else "fast")
        self.step = self.saved_step = 0
        self.is_first = processes.index == 0

    def run(self, progress: bool = True) -> History:
        device = self.processes.device
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.manual_seed(self.recipe.seed)
            self._begin()
            try:
                with _caught_signals(impatient=self.processes.count == 1) as signals, torch.enable_grad():
                    with (
                        Display(self.order.steps, progress and self.is_first) as self.display,
                        ops.precision(self.precision),
                    ):
                        self._loop(signals)
                    self._finish()
            finally:
                self.model.eval()
                for tracker in self.processes.accelerator.trackers:
                    tracker.finish()
        return self.history

    def _begin(self) -> None:
        model, recipe, processes, folder = self.model, self.recipe, self.processes, self.folder
        if recipe.method == "lora" and has_adapter(model):
            log.info("Training the model's adapter further, with its own rank, alpha, targets and dropout")
        fixed, adjustable = self._settings()
        if folder:
            folder.check_same_run(fixed, adjustable)
        mark_trainable(model, recipe)
        model.retrained |= recipe.method == "full"
        memory = estimate(model, self.order.examples, recipe, processes.device)
        wanted = memory.wants_checkpointing(recipe, processes.device)
        wanted |= model.model.checkpointing and recipe.activation_checkpointing == "auto"
        checkpointing = processes.total(wanted)[0] > 0
        model.checkpoint_activations(checkpointing)
        log.info(
            "Training %s weights on %s for %s steps%s",
            f"{sum(each.numel() for each in model.parameters() if each.requires_grad):,}",
            processes.device
            if processes.count == 1
            else f"{processes.count} {'shards' if processes.sharded else 'replicas'}",
            f"{self.order.steps:,}",
            ", with activation checkpointing" * checkpointing,
        )
        self.learner = Learner(model, recipe, processes)
        if folder:
            self.step = self.saved_step = folder.restore(self.learner.state())
            if self.step > self.order.steps:
                raise ValueError(f"the run in {folder.path} is at step {self.step}, past {self.order.steps}")
            self.history = History(folder.lines(METRICS, self.step), folder.lines(HELD_OUT, self.step))
            processes.accelerator.wait_for_everyone()
            if self.is_first:
                folder.begin(fixed | adjustable, self.step)
            if self.step:
                log.info("Resuming after step %d", self.step)
        processes.accelerator.init_trackers("fakmodels", {key: str(each) for key, each in (fixed | adjustable).items()})

    def _settings(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What a resumed run must keep, and what it may change with a warning."""
        recipe, given = self.recipe, vars(self.recipe)
        data, prompt_text = fingerprints(self.order.examples)
        fixed = {
            **{name: given[name] for name in ("method", "seed")},
            **{name: given[name] for name in ("rank", "alpha", "targets", "dropout") if recipe.method == "lora"},
            "dtype": str(self.dtype).removeprefix("torch."),
            "examples_per_step": self.order.per_step,
            "data": data,
            "base_model": _base_fingerprint(self.model) if recipe.method == "lora" else None,
        }
        adjustable = {
            name: given[name] for name in ("warmup", "schedule", "weight_decay", "clip_norm", "router_loss_weight")
        }
        return fixed, {
            "steps": self.order.steps,
            "lr": self.lr,
            "precision": self.precision,
            "prompt_text": prompt_text,
            **adjustable,
        }

    def _loop(self, signals: list[int]) -> None:
        recipe, steps, saved_at = self.recipe, self.order.steps, time.monotonic()
        eval_every = recipe.eval_every or max(math.ceil(steps / 4), 10)
        while True:
            try:
                if self.step % eval_every == 0 or self.step == steps:
                    self._evaluate()
                if self.step == steps:
                    return
                overdue = time.monotonic() > saved_at + _SAVE_SECONDS
                stopping, saving = self.processes.total(bool(signals), overdue)  # all processes must decide alike
                if stopping or (self.step % recipe.save_every == 0 if recipe.save_every else saving):
                    self._save_checkpoint()
                    saved_at = time.monotonic()
                if stopping:
                    self.display.say(f"Stopped after step {self.step}{'; --resume continues' if self.folder else ''}")
                    raise KeyboardInterrupt if signal.SIGINT in signals else SystemExit(128 + signal.SIGTERM)
                self._take_step()
            except FloatingPointError as error:
                if not self.saved_step:  # an earlier checkpoint is worth more: these weights may be the cause
                    self._save_checkpoint()
                kept = f" The checkpoint of step {self.saved_step} is kept." if self.saved_step else ""
                raise FloatingPointError(f"{error} after step {self.step}: try a lower --lr.{kept}") from None

    def _take_step(self) -> None:
        started, step = time.perf_counter(), self.step + 1
        examples, lr = self.order[step], self.lr * rate_factor(self.recipe, step, self.order.steps)
        loss, grad_norm = self.learner.step(step, examples, lr)
        if self.processes.device.type != "cpu":
            torch.accelerator.synchronize(self.processes.device)
        tokens, seconds = sum(len(each.ids) for each in examples), time.perf_counter() - started
        line = {"step": step, "loss": loss, "grad_norm": grad_norm, "lr": lr, "tokens": tokens, "seconds": seconds}
        self.step = step
        self._record(METRICS, self.history.metrics, line, "train")
        self.display.step(line)

    def _evaluate(self) -> None:
        lines = self.history.held_out
        if not self.held_out or (lines and lines[-1]["step"] == self.step):
            return
        if not math.isfinite(loss := self.learner.held_out_loss(self.held_out)):
            raise FloatingPointError("the held-out loss is not finite")
        self._record(HELD_OUT, lines, {"step": self.step, "loss": loss}, "held_out")
        self.display.say(f"held-out loss {loss:.4f} at step {self.step}")

    def _record(self, file: str, lines: list[dict[str, Any]], line: dict[str, Any], group: str) -> None:
        lines.append(line)
        if self.folder and self.is_first:
            self.folder.append(file, line)
        self.processes.accelerator.log({f"{group}/{key}": line[key] for key in line if key != "step"}, line["step"])

    def _save_checkpoint(self) -> None:
        """An adapter is small, so one that can be used goes with each checkpoint."""
        if self.folder is None or self.step == self.saved_step:
            return
        state = self.learner.state()
        if self.processes.total(sum(not _is_finite(each) for each in self.learner.optimizer.parameters.values()))[0]:
            raise FloatingPointError("the weights are not finite")
        tensors = gathered(state, keep=self.is_first) if self.is_first or self.processes.sharded else {}
        if self.is_first:
            self.folder.save(self.step, tensors)
            if self.recipe.method == "lora":
                self._save_adapter(self.folder.path)
        self.processes.accelerator.wait_for_everyone()
        self.saved_step = self.step

    def _save_adapter(self, path: Path) -> None:
        if tokenizer := self.tokenizer or adapters_tokenizer(self.model):
            tokenizer.save(path)
        save_adapter(self.model, path)

    def _finish(self) -> None:
        if self.folder is None:
            return
        self._save_checkpoint()
        model, path = self.model, self.folder.path
        if self.recipe.method == "full" and self.processes.count > 1:
            weights = gathered(model.state_dict(), keep=self.is_first)
            with torch.device("meta"):
                model = Decoder(model.spec)
            model.load_state_dict(
                {key: each.to(self.dtype) for key, each in weights.items()}, self.is_first, assign=True
            )
            model.origin = self.model.origin
        if self.is_first:
            if self.recipe.method == "full":
                save(model, path, tokenizer=self.tokenizer)
            else:
                self._save_adapter(path)
            (path / CURVE).write_text(loss_curve(self.history.metrics, self.history.held_out), encoding="utf-8")
            log.info(
                "Saved the %s to %s, with its loss curve in %s",
                "model" if self.recipe.method == "full" else "adapter",
                path,
                CURVE,
            )
        self.processes.accelerator.wait_for_everyone()


def _is_finite(tensor: torch.Tensor) -> bool:
    part = local(tensor.detach())
    return not part.numel() or all(map(math.isfinite, part.aminmax()))


def _base_fingerprint(model: Decoder) -> str:
    """From the start of each tensor of the base: enough to tell another model or quantisation, wherever it lies."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        if "_lora." not in name:
            digest.update(tensor.flatten()[:64].cpu().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


@contextmanager
def _caught_signals(impatient: bool) -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are noted, to be acted on between steps. If `impatient`, a second Ctrl-C stops at once."""
    caught: list[int] = []

    def note(number: int, _: object) -> None:
        if impatient and number == signal.SIGINT and number in caught:
            raise KeyboardInterrupt
        if not caught:  # not through a stream, which the interrupted code may be in the middle of
            os.write(2, b"\nStopping once this step is done and saved\n")
        caught.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
