"""Choosing the next token. It runs on the host, so every device samples alike, and it never sorts the vocabulary."""

import math
import random
from collections.abc import Iterable

import numpy as np

from .settings import Settings


class Sampler:
    """For one row. The steps come in transformers' order: penalty, temperature, top-k, top-p, min-p."""

    def __init__(self, settings: Settings, prompt: Iterable[int], seed: str) -> None:
        self.settings, self.random = settings, random.Random(seed)
        self.seen = set(prompt) if settings.repetition_penalty != 1 else None

    def __call__(self, logits: np.ndarray) -> int:
        settings = self.settings
        if self.seen:
            ids, logits = np.fromiter(self.seen, np.int64), logits.copy()
            logits[ids] *= np.where(logits[ids] < 0, settings.repetition_penalty, 1 / settings.repetition_penalty)
        token = int(logits.argmax())  # which is a NaN's place, if there is one
        if not math.isfinite(logits[token]):
            raise FloatingPointError("the model's output is not finite: check its weights, or try dtype float32")
        if settings.temperature > 0 and settings.top_k != 1 and settings.top_p > 0:
            token = self._draw(logits, logits[token])
        if self.seen is not None:
            self.seen.add(token)
        return token

    def _draw(self, logits: np.ndarray, peak: float) -> int:
        settings, ids = self.settings, None
        if 0 < settings.top_k < len(logits):
            ids = np.flatnonzero(logits >= np.partition(logits, -settings.top_k)[-settings.top_k])
            logits = logits[ids]
        with np.errstate(over="ignore"):
            weights = np.exp((logits - peak) / np.float32(max(settings.temperature, 1e-30)))  # the largest is 1
        nucleus = settings.top_p * float(weights.sum())
        # Top-p by rejection: a token is kept if those likelier than it weigh less than the nucleus. If the one drawn
        # is not, neither is any as unlikely, so draw again among the likelier ones.
        allowed = weights * (weights >= settings.min_p) if settings.min_p else weights
        while True:
            choice = self._pick(allowed)
            if settings.top_p == 1 or float((allowed := weights * (weights > weights[choice])).sum()) < nucleus:
                return choice if ids is None else int(ids[choice])

    def _pick(self, weights: np.ndarray) -> int:
        """An index in proportion to its weight: first a block, then a place in it, as a running sum is slow."""
        if len(weights) > 1024:
            starts = np.arange(0, len(weights), 1024)
            start = int(starts[self._pick(np.add.reduceat(weights, starts))])
            return start + self._pick(weights[start : start + 1024])
        running = weights.cumsum(dtype=np.float64)
        return int(running.searchsorted((1 - self.random.random()) * running[-1]))  # above 0: never a zero weight
