"""Triton's kernels and CUDA graphs become a GPU's default once a child process has proved them on it.

plan.py    says what to try: a small model with the kinds of layer that the user's has
child.py   runs verification/trial.py on that, and outlives any crash or hang
result.py  holds what was found, and keeps it between runs
"""

import dataclasses
import importlib.util
import logging
import threading
from typing import Any

import torch
from filelock import FileLock, Timeout

from .. import ops
from . import child, result
from .plan import Plan, Use, plan_for
from .result import STEP, Result

log = logging.getLogger("fakmodels")
_DEVICE_TYPE = "cuda"
_LONGEST_WAIT = 900  # seconds, for the trials of other processes
_results: dict[torch.device, dict[str, Result]] = {}  # of this process's models, by their plans' keys
_lock = threading.Lock()


def ensure(model: Any, use: Use) -> None:
    """Before a decoder is used on a GPU: find what is proved for it, by a trial if need be, and turn that on."""
    if torch.compiler.is_compiling() or not applies_to(model) or ops.backends.forced_backend():
        return
    settled = "proof", use, torch.is_autocast_enabled(_DEVICE_TYPE)
    if settled not in model.kept:
        try:
            settle(model, use)
        except (TypeError, ValueError) as error:  # a user's own spec may refuse to be made smaller
            log.warning("Faster kernels cannot be tried for this model: %s", error)
        model.kept[settled] = True


def applies_to(model: Any) -> bool:
    weight = next(model.parameters())
    return weight.device.type == _DEVICE_TYPE and weight.dtype != torch.float64


def settle(model: Any, use: Use, *, afresh: bool = False) -> Result:
    """`afresh` runs the trial even if its result is known."""
    plan = plan_for(model, use)
    with _lock:
        known = _results.setdefault(plan.device, {})
        if afresh or plan.key not in known:
            known[plan.key] = _kept_or_tried(plan, afresh)
            _adopt(plan.device, list(known.values()))
            _announce(known[plan.key])
        return known[plan.key]


def _kept_or_tried(plan: Plan, afresh: bool) -> Result:
    """One trial runs at a time, or they would spoil each other's timings. Whoever waited then reads its result."""
    blank = Result(result.system(plan.device), plan.key, plan.title)
    if not afresh and (kept := result.read(blank)):
        return kept
    if plan.use == "training" and (reason := _why_triton_is_absent(plan.device)):  # it has no graph to try
        return dataclasses.replace(blank, without_triton=reason)
    log.warning("Trying faster kernels for %s on this GPU. This is done once, and may take a few minutes.", plan.use)
    found = None
    try:
        result.folder().mkdir(parents=True, exist_ok=True)
        with FileLock(result.folder() / "lock", timeout=_LONGEST_WAIT):
            if not afresh and (kept := result.read(blank)):
                return kept
            found = child.run(plan, blank)
            if found.is_worth_keeping:
                result.write(found)
    except Timeout:
        return blank.failed(f"another process has been at its own trial for {_LONGEST_WAIT // 60} minutes")
    except OSError as error:
        log.warning("The trial's result cannot be kept, so each run will repeat it: %s", error)
    return found or child.run(plan, blank)


def _why_triton_is_absent(device: torch.device) -> str | None:
    """Without importing it: a broken install may crash only the child."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "Triton needs compute capability 8.0 or later"
    return None


def _adopt(device: torch.device, results: list[Result]) -> None:
    """A device has one default, so what failed for one of its models is off for all."""
    verdicts = [verdict for each in results for verdict in each.verdicts]
    kinds = {each.kind for each in verdicts if each.is_on} - {each.kind for each in verdicts if each.fault}
    if any(each.veto for each in results):
        kinds = set()
    ops.backends.set_default(device, ops.backends.proved(device, kinds - {STEP}, STEP in kinds))


def _announce(found: Result) -> None:
    if found.fault:
        log.warning("%s. `fakmodels verify --model NAME` tries again, and prints a report.", found.fault)
    else:
        log.info("%s.", found.outcome)
