"""Choosing the next token. It runs on the host, so every device samples alike, and it never sorts the vocabulary."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from .settings import Settings

_BLOCK = 512  # of the vocabulary


class Sampler:
    """For one request. The steps come in transformers' order: bias, penalties, temperature, top-k, top-p, min-p.

    The random numbers of a draw depend only on the seed and the token's position. So a draft cannot change the text,
    and a draft model, which is given the same numbers, tends to draw the same token.
    """

    def __init__(self, settings: Settings, prompt: Sequence[int]) -> None:
        self.settings = settings
        self._position = len(prompt)
        self._seen = set(prompt) if settings.repetition_penalty != 1 else set()  # the prompt's tokens too
        self._counts: Counter[int] = Counter()  # the answer's alone
        self._biased_ids = np.fromiter(settings.logit_bias, np.int64)
        self._biases = np.fromiter(settings.logit_bias.values(), np.float32)
        self._suppressed = np.fromiter(settings.suppress_tokens, np.int64)

    def choose(self, logits: np.ndarray, ahead: int = 0) -> int:
        """The next token, or a guess at the one `ahead` places after it. This changes nothing."""
        settings = self.settings
        logits = self._adjusted(logits)
        best = int(logits.argmax())  # which is a NaN's place, if there is one
        if not math.isfinite(logits[best]):
            raise FloatingPointError("the model's output is not finite: check its weights, or try dtype float32")
        if settings.temperature == 0 or settings.top_k == 1 or settings.top_p == 0:
            return best
        random = np.random.default_rng([self._position + ahead, settings.seed % 2**64])
        return self._draw(self._weights(logits, logits[best]), random)

    def accept(self, token: int) -> None:
        self._position += 1
        if self.settings.repetition_penalty != 1:
            self._seen.add(token)
        if self.settings.presence_penalty or self.settings.frequency_penalty:
            self._counts[token] += 1

    def _adjusted(self, logits: np.ndarray) -> np.ndarray:
        settings = self.settings
        if not (settings.logit_bias or settings.suppress_tokens or self._seen or self._counts):
            return logits
        logits = logits.copy()
        logits[self._biased_ids] += self._biases
        seen = np.fromiter(self._seen, np.int64)
        logits[seen] *= np.where(logits[seen] < 0, settings.repetition_penalty, 1 / settings.repetition_penalty)
        counts = np.fromiter(self._counts.values(), np.float32)
        logits[np.fromiter(self._counts, np.int64)] -= settings.presence_penalty + settings.frequency_penalty * counts
        logits[self._suppressed[self._suppressed < len(logits)]] = -math.inf  # transformers too skips larger ids
        return logits

    def _weights(self, logits: np.ndarray, peak: float) -> np.ndarray:
        """In proportion to the probabilities after temperature and top-k. The largest is 1."""
        top_k = self.settings.top_k
        kept: np.ndarray | slice = slice(None)
        if 0 < top_k < len(logits):
            kept = np.flatnonzero(logits >= np.partition(logits, -top_k)[-top_k])
        weights = np.zeros_like(logits)
        temperature = np.float32(min(max(self.settings.temperature, 1e-30), 1e30))
        with np.errstate(over="ignore"):
            weights[kept] = np.exp((logits[kept] - peak) / temperature)
        return weights

    def _draw(self, weights: np.ndarray, random: np.random.Generator) -> int:
        """Top-p works by rejection. A token is in the nucleus if those likelier than it weigh less than `top_p`.

        If the one drawn is not, neither is any as unlikely, so we draw again among the likelier ones.
        """
        settings = self.settings
        choice = _pick(weights * (weights >= settings.min_p) if settings.min_p else weights, random)
        if settings.top_p == 1:
            return choice
        nucleus = settings.top_p * float(weights.sum())
        while True:
            likelier = weights * (weights > weights[choice])
            if float(likelier.sum()) < nucleus:
                return choice
            choice = _pick(likelier, random)


def _pick(weights: np.ndarray, random: np.random.Generator) -> int:
    """An index in proportion to its weight: the largest weight over exponential noise wins.

    Blocks race first and then the winner's tokens, which takes far fewer random numbers than one for each token.
    """
    if len(weights) > _BLOCK:
        block = _pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), random)
        start = block * _BLOCK
        return start + _pick(weights[start : start + _BLOCK], random)
    noise = random.standard_exponential(_BLOCK)[: len(weights)]
    return int((weights / (noise + 1e-200)).argmax())


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
