"""What run.json records for resuming a run, and which changes a resumed run may have."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .. import ops
from ..checkpoint.fingerprint import first_values_fingerprint
from ..checkpoint.packing import quantization
from ..data.rewards import Reward
from ..decoder import Decoder
from ..utils.validation import Count, validated
from .fingerprints import data_fingerprints, files_fingerprint, weights_fingerprint
from .objectives import objective_of
from .order import Order
from .recipe import Recipe
from .run_dir import StoppedRun
from .splits import Splits

log = logging.getLogger("fakmodels")
LORA_SETTINGS = ("rank", "alpha", "targets", "dropout")
_ADJUSTABLE_SETTINGS = ("warmup", "schedule", "weight_decay", "clip_norm")
# What a difference in each hash means.
_HASHES = {
    **dict.fromkeys(("data", "prompt_text", "rows"), "its data has changed, or is read or tokenised in another way"),
    **dict.fromkeys(("base", "base_model"), "its base model has changed"),
    **dict.fromkeys(("reference", "reference_model"), "its reference model has changed: load the one it began with"),
    "teacher_weights": "its teacher has changed: give the one it began with",
}


@dataclass(frozen=True)
class RunSettings:
    """A recipe's choices with their defaults worked out, and hashes of the data and the base."""

    steps: int
    lr: float
    precision: ops.Precision
    fixed: dict[str, Any]  # a resumed run must keep these
    adjustable: dict[str, Any]  # and may change these, like the three above, with a warning
    steps_per_epoch: int
    eval_every: int
    yardstick: list[Any]  # what the held-out figures are of, as JSON has it: those of another are not comparable
    pass_tokens: int | None  # into which batches are split, as the memory that was free when the run began decided

    @property
    def result_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.fixed["dtype"] if self.fixed["method"] == "full" else "float32")
        return dtype

    def as_json(self) -> dict[str, Any]:
        chosen = {"steps": self.steps, "lr": self.lr, "precision": self.precision, "pass_tokens": self.pass_tokens}
        return self.fixed | chosen | self.adjustable


def choose_precision(recipe: Recipe, default: ops.Precision = "fast") -> ops.Precision:
    """The recipe's, or else that of the `ops.precision` block around the call, or else the default."""
    return recipe.precision or ops.current_precision(default)


def settings_of(
    model: Decoder,
    teacher: Decoder | None,
    splits: Splits,
    order: Order,
    recipe: Recipe,
    stopped: StoppedRun | None,
    reward: Reward | None,
) -> RunSettings:
    objective = objective_of(recipe)
    is_lora = recipe.method == "lora"
    fixed = {
        "method": recipe.method,
        "objective": recipe.objective,
        "seed": recipe.seed,
        **{name: getattr(recipe, name) for name in LORA_SETTINGS if is_lora},
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantize": quantization(model),
        "examples_per_step": order.per_step,
        **data_fingerprints(splits.examples, splits.dated_rows),
        # A full fine-tune's checkpoint replaces whatever weights are in memory.
        "base": weights_fingerprint(model, with_adapter=False) if is_lora else files_fingerprint(model),
    }
    if teacher is not None:
        fixed["teacher_quantize"] = quantization(teacher)
        fixed["teacher_weights"] = weights_fingerprint(teacher, with_adapter=True)
    adjustable = {name: getattr(recipe, name) for name in (*_ADJUSTABLE_SETTINGS, *objective.resume_keys)}
    adjustable["beta"] = objective.beta_of(recipe)
    if adjustable["beta"]:  # a resumed run makes its reference from the model that it is given
        fixed["reference"] = weights_fingerprint(model, with_adapter=True)
    yardstick: list[Any] = [data_fingerprints(splits.held_out, splits.dated_rows)]
    if reward:
        adjustable["reward_weight"] = list(reward.weights)
        yardstick += [reward.names, list(reward.weights)]
    if teacher is not None:
        yardstick += [getattr(recipe, name) for name in objective.resume_keys]
    eval_every = recipe.eval_every or max(math.ceil(order.steps / (20 if recipe.patience else 4)), 10)
    precision = choose_precision(recipe, stopped.settings["precision"]) if stopped else choose_precision(recipe)
    lr = objective.default_rate(model, recipe) if recipe.lr is None else recipe.lr
    pass_tokens = (
        validated(Count | None, stopped.settings.get("pass_tokens"), "the run's pass_tokens") if stopped else None
    )
    return RunSettings(
        order.steps, lr, precision, fixed, adjustable, order.per_epoch, eval_every, yardstick, pass_tokens
    )


def check_same_run(model: Decoder, settings: RunSettings, stopped: StoppedRun, path: Path) -> None:
    """Refuse a change that would make it another run, and warn of any other."""
    now = settings.as_json()
    for name, with_adapter in (("base_model", False), ("reference_model", True)):  # as earlier releases stored them
        if stopped.settings.get(name):
            now[name] = first_values_fingerprint(model, with_adapter)
    for name, value in now.items():
        before = stopped.settings.get(name, value)
        if before == value:
            continue
        change = f"{name.replace('_', ' ')} was {before} and is now {value}"
        if name in _HASHES or name in settings.fixed:
            raise ValueError(f"cannot resume the run in {path}: {_HASHES.get(name, f'its {change}')}")
        log.warning("The run's %s, so it does not continue as it would have", change)
    if stopped.step > settings.steps:
        raise ValueError(f"the run in {path} is at step {stopped.step}, past {settings.steps}")
