"""Check a loaded model, stage by stage, against the plain reference.

Every stage of the reference starts from the run's own input to that stage, so errors do not pile up and the first
stage that departs is the one at fault. transformers is held to the same reference, which checks the config's reading.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..decoder import Decoder
from ..families.reference import STEPS, ReferenceModel, Trace, tolerance
from . import gradients
from .traces import in_transformers, replayed, through_cache, whole_text

MIN_TOKENS = 2 * STEPS
MAX_TOKENS = 8192
_GRADIENT_TOKENS = 256  # the reference keeps every score of attention for its backward pass
_MARGIN = 4  # a run may be off by this many times what the reference's own rounding does


class Stage(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.limit  # False for NaN


def verify(
    model: Decoder, ids: Sequence[int], *, transformers: bool = True, precision: ops.Precision | None = None
) -> dict[str, list[Stage] | str]:
    """For each way of running the model, its stages in order, or the reason why it was skipped.

    The model runs in `precision`, by default that of the `ops.precision` block around the call. Each limit allows for
    the rounding that this precision permits, and for no more.
    """
    most = min(MAX_TOKENS, model.spec.context)
    if not MIN_TOKENS <= len(ids) <= most:
        raise ValueError(f"verify needs from {MIN_TOKENS} to {most} tokens, not {len(ids)}")
    text = torch.tensor([ids], device="cpu")
    with ops.precision(precision or ops.current_precision()):
        whole = whole_text(model, text)
        cached = through_cache(model, text)
        replayed_logits = replayed(model, text)
        backward = gradients.lack_of_memory(model) or _gradient_stages(model, text[:, :_GRADIENT_TOKENS])
    runs = {
        "whole text": whole,
        "cached": cached,
        "transformers": in_transformers(model, text) if transformers else "not asked for",
    }
    traces = {name: run for name, run in runs.items() if isinstance(run, Trace)}
    stages = defaultdict(list)
    with torch.no_grad():
        for run_name, stage in _stages(model, text, traces):
            stages[run_name].append(stage)
    results = {name: run if isinstance(run, str) else stages[name] for name, run in runs.items()}
    replay_error = _error(replayed_logits, cached.logits, torch.zeros_like(cached.logits))
    results["replayed step"] = [Stage("logits", replay_error, tolerance(cached))]
    results["gradients"] = backward
    return results


def _stages(model: Decoder, ids: Tensor, traces: dict[str, Trace]) -> Iterator[tuple[str, Stage]]:
    """Each stage of each run, with the run's name."""
    reference = ReferenceModel(model, ids, list(traces.values()))

    def paired(results: Tensor) -> Iterator[tuple[str, Trace, Tensor, Tensor]]:
        """Each run and its trace, with the reference's exact and rounded results for it."""
        exact, rounded = results.chunk(2)
        return zip(traces.keys(), traces.values(), exact, rounded, strict=True)

    for run, trace, exact, rounded in paired(reference.embedding()):
        yield run, _compare("embedding", trace, trace.states[0], exact, rounded)
    for index in range(len(model.spec.layers)):
        for run, trace, exact, rounded in paired(reference.layer(index)):
            yield run, _compare(f"layer {index}", trace, trace.states[index + 1], exact, rounded, trace.states[index])
    for run, trace, exact, rounded in paired(reference.logits()):
        yield run, _compare("logits", trace, trace.logits, exact, rounded)


@torch.enable_grad()
def _gradient_stages(model: Decoder, ids: Tensor) -> list[Stage]:
    """Each stage is as good as the worst of its gradients."""
    trace = whole_text(model, ids)
    base = tolerance(trace) + torch.finfo(model.dtype).eps  # a gradient is rounded to its parameter's dtype
    stages = []
    for name, found in gradients.by_stage(model, ids, trace):
        # A gradient that should cancel to nothing, as that of the keys' bias does, is measured by the largest.
        floor = max(exact.square().mean().sqrt().item() for exact in found.exact) / 100
        compared = [
            Stage(name, _gradient_error(actual, exact, floor), base + _MARGIN * _gradient_error(rounded, exact, floor))
            for actual, exact, rounded in zip(*found, strict=True)
        ]
        stages.append(max(compared, key=lambda stage: (not stage.agrees, stage.error / stage.limit)))
    return stages


def _gradient_error(actual: Tensor, exact: Tensor, floor: float) -> float:
    size = exact.norm() + floor * len(exact) ** 0.5
    return ((actual - exact).norm() / size.clamp(min=1e-30)).item()


def _compare(
    name: str, trace: Trace, actual: Tensor, exact: Tensor, rounded: Tensor, before: Tensor | None = None
) -> Stage:
    """`before` is the residual stream that the stage adds to."""
    if before is None:
        before = torch.zeros_like(exact)
    limit = tolerance(trace) + _MARGIN * _error(rounded, exact, before)
    return Stage(name, _error(actual, exact, before), limit)


def _error(actual: Tensor, exact: Tensor, before: Tensor) -> float:
    """The worst token's error, relative to what the stage changed: a large residual stream must not hide it.

    A hundredth of the stream is counted in, since adding to it rounds.
    """
    size = (exact - before).norm(dim=1) + before.norm(dim=1) / 100
    return ((actual - exact).norm(dim=1) / size.clamp(min=1e-30)).max().item()
