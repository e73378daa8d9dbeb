"""When and what a run saves: its checkpoints, and its result, which is an adapter or a model.

A checkpoint holds the optimiser's state too, and is three or four times the size of the result. So on a disk that is
short of room, the result comes first: a run starts only if that will fit, and goes on without a checkpoint that won't.
"""

import logging
import math
import shutil
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..checkpoint import adapters_tokenizer, save, save_adapter
from ..checkpoint.replaced import check_matches_spec
from ..checkpoint.safetensors.names import HEAD, TABLE
from ..checkpoint.safetensors.reading import open_file
from ..decoder import Decoder
from ..layers.matrices import float32_names
from ..text import Tokenizer
from ..utils.devices import gibibytes
from ..utils.files import written_aside
from .best import Best
from .distributed import local_part
from .loss_curve import loss_curve
from .metrics import History
from .run_dir import CURVE, HELD_OUT, JOINED, METRICS, RunFolder
from .run_settings import RunSettings
from .sharded_files import write_sharded
from .train_step import TrainStep

log = logging.getLogger("fakmodels")
_SAVE_SECONDS = 300


class Checkpointer:
    """With no folder it saves nothing. Every process of a run must make the same calls."""

    def __init__(
        self, folder: RunFolder | None, train_step: TrainStep, settings: RunSettings, tokenizer: Tokenizer | None
    ) -> None:
        self.folder = folder
        self.model = train_step.objective.setup.model
        self.optimizer = train_step.optimizer
        self.best = Best(train_step, settings)
        self.charted = train_step.objective.charted
        self.history = History()
        self.settings = settings
        self.tokenizer = tokenizer  # if it is not the model's own
        self.recipe = train_step.recipe
        self.processes = train_step.processes
        self.saved_step = 0
        self.saved_at = time.monotonic()

    def begin(self, description: dict[str, Any]) -> History:
        """Restore the checkpoint if the run is resumed, and return what was measured up to it."""
        folder = self.folder
        if folder is None:
            return self.history
        check_matches_spec(self.model)  # or the result would be refused once the work is done
        replaced = sum(path.stat().st_size for path in folder.path.glob("*.safetensors")) if folder.overwrite else 0
        if self.processes.any(folder.room() + replaced < self._result_bytes()):
            raise OSError(f"the disk of {folder.path} has no room for the result, of {gibibytes(self._result_bytes())}")
        self.history = History(folder.lines(METRICS), folder.lines(HELD_OUT))
        if folder.stopped:
            self.saved_step = folder.stopped.step
            self.optimizer.steps_taken = self.saved_step
            self.best.make_room(folder.stopped.best)
            folder.restore(self.optimizer.state | self.best.tensors())
            self.best.resume(folder.stopped.best, self.history.held_out)
            log.info("Resuming after step %d", self.saved_step)
        self.processes.wait_for_all()
        if self.processes.is_first:
            folder.begin(description, self.settings.as_json())
        self.saved_at = time.monotonic()
        return self.history

    def is_due(self, step: int) -> bool:
        """By this process's clock, unless the recipe counts steps."""
        if self.recipe.save_every:
            return step % self.recipe.save_every == 0
        return time.monotonic() > self.saved_at + _SAVE_SECONDS

    def save(self, step: int, is_last: bool = False) -> None:
        """Write a checkpoint if the disk takes it. An adapter is small, so one that can be used goes with each."""
        if self.folder is None or step == self.saved_step:
            return
        self._check_finite()
        state = self.optimizer.state | self.best.tensors()
        needed = sum(tensor.numel() * tensor.element_size() for tensor in state.values())
        if not is_last and not self.saved_step:  # a later one gives back the room of the one that it replaces
            needed += self._result_bytes()
        try:
            if self.processes.any(self.folder.room() < needed):
                raise OSError(f"the disk needs {gibibytes(needed)} free")
            if self.processes.shards_state:
                write_sharded(self.folder.shards(step), state)
            with self.processes.failing_together(OSError):
                if self.processes.is_first:
                    self.folder.save(step, None if self.processes.shards_state else state, self.best.record())
            self.saved_step = step
            if self.recipe.method == "lora":
                self._save_result(self.folder)
        except OSError as error:
            log.warning("Step %d could not be saved: %s", step, error)
        self.saved_at = time.monotonic()

    def stop(self, step: int) -> None:
        """Keep an unfinished run: as a checkpoint, or failing that as its result so far."""
        self.save(step, is_last=True)
        if self.folder and step != self.saved_step:
            self._save_result(self.folder)
            kept = self.best.kept_step
            log.warning("Saved the weights of step %d to %s, without the optimiser's state", kept, self.folder.path)

    def finish(self, step: int) -> None:
        """Write the result, the last checkpoint and the loss curve, and leave the result's weights in the model."""
        if self.folder:
            self._write_all(self.folder, step)
        if self.processes.is_first:
            self._report(step)
        self.optimizer.settle(self.settings.result_dtype)
        self.best.put_in_model()

    def _report(self, step: int) -> None:
        figure = self.best.figure
        if self.best.kept_step != step:
            message = "Kept step %d of %d, whose held-out %s is the best; --keep last keeps the last"
            log.info(message, self.best.kept_step, step, figure)
        if self.best.has_lost_to_start(self.history.held_out):
            log.warning("The held-out %s was better before training than at any step: try a lower --lr", figure)

    def _write_all(self, folder: RunFolder, step: int) -> None:
        path = folder.path
        self._check_finite()
        try:
            self._save_result(folder)
        finally:
            self.save(step, is_last=True)
        if self.processes.is_first:
            with written_aside(path / CURVE) as aside:
                aside.write_text(loss_curve(self.history, self.charted), encoding="utf-8")
            result = "model" if self.recipe.method == "full" else "adapter"
            log.info("Saved the %s to %s, with its %s curve in %s", result, path, self.best.figure, CURVE)
        self.processes.wait_for_all()

    def _check_finite(self) -> None:
        weights = self.optimizer.parameters.values()
        if self.processes.any(not all(map(_is_finite, weights))):
            raise FloatingPointError("the weights are not finite")

    def _result_bytes(self) -> int:
        count = sum(weight.numel() for weight in self.optimizer.parameters.values())
        copies = 3 if self.processes.shards_state else 1  # the shards, the file that joins them, and the model
        return count * self.settings.result_dtype.itemsize * copies

    def _save_result(self, folder: RunFolder) -> None:
        with self.processes.failing_together(OSError):
            if self.recipe.method == "full":
                self._save_model(folder.path)
            elif self.processes.is_first:
                self._save_adapter(folder.path)
            if self.processes.is_first:
                step = self.best.kept_step
                line = next((line for line in self.history.held_out if line["step"] == step), {})
                figures = {name: value for name, value in line.items() if name != "step"}
                folder.note_result({"step": step, "steps_taken": self.optimizer.steps_taken, "held_out": figures})

    def _save_adapter(self, path: Path) -> None:
        tokenizer = self.tokenizer or adapters_tokenizer(self.model)
        if tokenizer:
            tokenizer.save(path)
        with self.best.swapped_in():
            save_adapter(self.model, path)

    def _save_model(self, path: Path) -> None:
        # Several processes hold float32 weights, perhaps in shards. What is saved is whole, and of the first dtype.
        dtype = self.settings.result_dtype
        weights = dict(self.best.earlier_weights)
        if not weights:
            weights = {name: self.optimizer.rounded(name, dtype) for name in self.optimizer.parameters}
        state = self.model.state_dict(keep_vars=True)
        in_float32 = float32_names(self.model)
        for name, fixed in (*self.model.named_buffers(), *self.model.named_parameters()):
            if name in state and name not in weights:  # a persistent buffer, or a frozen weight
                narrows = fixed.is_floating_point() and name not in in_float32
                weights[name] = fixed.detach().to(dtype if narrows else fixed.dtype)
        if not self.processes.shards_state:
            if self.processes.is_first:
                self._save_as_model(weights, path)
            return
        joined = path / JOINED
        split = {name: each for name, each in weights.items() if local_part(each) is not each}  # buffers are whole
        write_sharded(joined, split, joined=True)
        if self.processes.is_first:  # which maps the joined file, and so need not hold it
            (file,) = joined.glob("*.safetensors")
            self._save_as_model(weights | {name: stored.map() for name, stored in open_file(file).items()}, path)
            shutil.rmtree(joined)

    def _save_as_model(self, weights: dict[str, Tensor], path: Path) -> None:
        with torch.device("meta"):
            whole = Decoder(self.model.spec)
        whole.origin = self.model.origin
        whole.retrained = True
        head = {HEAD: weights[TABLE]} if whole.spec.tied else {}
        whole.load_state_dict(weights | head, assign=True)
        save(whole, path, tokenizer=self.tokenizer)


def _is_finite(tensor: Tensor) -> bool:
    part = local_part(tensor.detach())
    return part.numel() == 0 or all(map(math.isfinite, part.aminmax()))
