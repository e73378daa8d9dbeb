"""What run.json records of a run, and which changes a resumed run may have."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .. import ops
from ..decoder import Decoder
from .fingerprints import READING_VERSION, fingerprints
from .order import Order
from .recipe import Recipe
from .run_dir import StoppedRun

log = logging.getLogger("fakmodels")
_LORA_SETTINGS = ("rank", "alpha", "targets", "dropout")
_ADJUSTABLE_SETTINGS = ("warmup", "schedule", "weight_decay", "clip_norm", "router_loss_weight")
_GRPO_SETTINGS = ("group_size", "max_new_tokens", "temperature")
_HASHES = ("data", "prompt_text", "base_model", "reference_model")


@dataclass(frozen=True)
class RunSettings:
    """A recipe's choices with their defaults worked out, and hashes of the data and the base."""

    steps: int
    lr: float
    precision: ops.Precision
    fixed: dict[str, Any]  # a resumed run must keep these
    adjustable: dict[str, Any]  # and may change these, like the three above, with a warning

    def as_json(self) -> dict[str, Any]:
        return {**self.fixed, "steps": self.steps, "lr": self.lr, "precision": self.precision, **self.adjustable}

    def as_stored(self) -> dict[str, Any]:
        return {**self.as_json(), "reading_version": READING_VERSION}


def choose_precision(recipe: Recipe, default: ops.Precision = "fast") -> ops.Precision:
    """The recipe's, or else that of the `ops.precision` block around the call, or else the default."""
    return recipe.precision or ops.current_precision(default)


def settings_of(model: Decoder, order: Order, recipe: Recipe, stopped: StoppedRun | None) -> RunSettings:
    is_lora = recipe.method == "lora"
    hashes = fingerprints(order.examples)
    fixed = {
        "method": recipe.method,
        "objective": recipe.objective,
        "seed": recipe.seed,
        **{name: getattr(recipe, name) for name in _LORA_SETTINGS if is_lora},
        "dtype": str(model.dtype).removeprefix("torch."),
        "examples_per_step": order.per_step,
        "data": hashes.labelled,
        "base_model": _fingerprint(model, with_adapter=False) if is_lora else None,
    }
    adjustable = {"prompt_text": hashes.unlabelled, **{name: getattr(recipe, name) for name in _ADJUSTABLE_SETTINGS}}
    if recipe.objective != "sft":
        adjustable["beta"] = recipe.kl_weight
    if recipe.objective == "grpo":
        adjustable |= {name: getattr(recipe, name) for name in _GRPO_SETTINGS}
    if recipe.kl_weight:  # a resumed run makes its reference from the model that it is given
        fixed["reference_model"] = _fingerprint(model, with_adapter=True)
    steps = order.steps
    if stopped and recipe.steps is None and _may_read_differently(stopped, hashes.labelled):
        steps = max(steps, stopped.step)  # with fewer examples, the epochs may be over already
    precision = choose_precision(recipe, stopped.settings["precision"]) if stopped else choose_precision(recipe)
    return RunSettings(steps, _peak_rate(model, recipe), precision, fixed, adjustable)


def check_same_run(settings: RunSettings, stopped: StoppedRun, path: Path) -> None:
    """Refuse a change that would make it another run, and warn of any other."""
    for name, value in settings.as_json().items():
        before = stopped.settings.get(name, value)
        if before == value:
            continue
        words = name.replace("_", " ")
        change = "has changed" if name in _HASHES else f"was {before} and is now {value}"
        if name == "data" and _may_read_differently(stopped, value):
            log.warning(
                "The run's data has changed, or this release reads it differently from the one that began the run. "
                "It resumes on the data as it reads now, and some held-out examples may have been trained on"
            )
        elif name == "reference_model":
            raise ValueError(
                f"cannot resume the run in {path}: its {words} {change}; load the model that it began with"
            )
        elif name in settings.fixed:
            raise ValueError(f"cannot resume the run in {path}: its {words} {change}")
        else:
            log.warning("The run's %s %s, so it does not continue as it would have", words, change)
    if stopped.step > settings.steps:
        raise ValueError(f"the run in {path} is at step {stopped.step}, past {settings.steps}")


def _may_read_differently(stopped: StoppedRun, data_hash: str) -> bool:
    """A run stores a hash of its tokens and not of its file, so an edit and a new way of reading look alike."""
    stored = stopped.settings
    return stored["reading_version"] != READING_VERSION and stored.get("data", data_hash) != data_hash


def _peak_rate(model: Decoder, recipe: Recipe) -> float:
    if recipe.lr is not None:
        return recipe.lr
    if recipe.objective != "sft":
        return 5e-5 if recipe.method == "lora" else 1e-6
    if recipe.method == "lora":
        return 3e-4
    is_pretrained = model.origin.source is not None
    return 2e-5 if is_pretrained else 1e-3


def _fingerprint(model: Decoder, with_adapter: bool) -> str:
    """From the start of each tensor: enough to tell another model or quantisation, wherever it lies."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        if with_adapter or "_lora." not in name:
            start = tensor.flatten()[:64].cpu()
            digest.update(start.view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
