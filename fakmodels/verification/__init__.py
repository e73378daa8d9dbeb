"""Check a loaded model, stage by stage, against the plain reference.

Every stage of the reference starts from the run's own input to that stage, so errors do not pile up and the first
stage that departs is the one at fault. transformers is held to the same reference, which checks the config's reading.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..decoder import Decoder
from .reference_model import Plain, tolerance
from .traces import STEPS, Trace, in_transformers, replayed, through_cache, whole_text

MIN_TOKENS, MAX_TOKENS = 2 * STEPS, 8192


class Stage(NamedTuple):
    name: str
    error: float
    limit: float

    @property
    def agrees(self) -> bool:
        return self.error <= self.limit  # False for NaN


def verify(model: Decoder, ids: Sequence[int], *, transformers: bool = True) -> dict[str, list[Stage] | str]:
    """For each way of running the model, its stages in order, or the reason why it was skipped."""
    if not MIN_TOKENS <= len(ids) <= (most := min(MAX_TOKENS, model.spec.context)):
        raise ValueError(f"verify needs from {MIN_TOKENS} to {most} tokens, not {len(ids)}")
    text = torch.tensor([ids], device="cpu")
    runs = {
        "whole text": whole_text(model, text),
        "cached": through_cache(model, text),
        "transformers": in_transformers(model, text) if transformers else "not asked for",
    }
    traces = {name: run for name, run in runs.items() if isinstance(run, Trace)}
    with torch.no_grad():
        stages = dict(zip(traces, zip(*_stages(model, text, list(traces.values())), strict=True), strict=True))
    results = {name: run if isinstance(run, str) else list(stages[name]) for name, run in runs.items()}
    cached = traces["cached"]
    error = _error(replayed(model, text), cached.logits, torch.zeros_like(cached.logits))
    return results | {"replayed step": [Stage("logits", error, tolerance(cached))]}


def _stages(model: Decoder, ids: Tensor, traces: list[Trace]) -> Iterator[list[Stage]]:
    def compare(name: str, results: Tensor, outputs: list[Tensor], inputs: list[Tensor] | None = None) -> list[Stage]:
        stages = []
        for row, (trace, exact, rounded) in enumerate(zip(traces, *results.chunk(2), strict=True)):
            before = inputs[row] if inputs else torch.zeros_like(exact)
            limit = tolerance(trace) + 4 * _error(rounded, exact, before)
            stages.append(Stage(name, _error(outputs[row], exact, before), limit))
        return stages

    plain, states = Plain(model, traces), [list(each) for each in zip(*(t.states for t in traces), strict=True)]
    yield compare("embedding", plain.embedding(ids), states[0])
    for index in range(len(model.spec.layers)):
        yield compare(f"layer {index}", plain.layer(index), states[index + 1], states[index])
    yield compare("logits", plain.logits(), [trace.logits for trace in traces])


def _error(actual: Tensor, exact: Tensor, before: Tensor) -> float:
    """The worst token's error, relative to what the stage changed: a large residual stream must not hide it.

    A hundredth of the stream is counted in, since adding to it rounds.
    """
    size = (exact - before).norm(dim=1) + before.norm(dim=1) / 100
    return ((actual - exact).norm(dim=1) / size.clamp(min=1e-30)).max().item()
