"""How many guessed tokens a step should check. It goes by counts and a model of cost, never by a clock."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Literal

from torch import nn

from ..decoder import Decoder
from .drafters import Drafter, Guess, ModelDrafter, NgramDrafter
from .replay import padded_size
from .request import Request
from .runner import Runner

Draft = Decoder | Literal["ngram", "off"] | None

_LONGEST_DRAFT = 7
_LARGEST_STEP = 16  # past this, a step is bound by arithmetic, and a guess costs as much as a token
_LEAST_GAIN = 1.05
# What one more token adds to a step of one, which reads the weights anyway. In a mixture it also wakes other experts.
_TOKEN_COST_IN_16_BITS = 0.06
_TOKEN_COST_IN_A_MIXTURE = 0.3
_MOST_DRAFT_SHARE = 0.25  # a draft model that was asked for gets its chance, however large it is


def check_draft(model: Decoder, draft: Draft) -> None:
    if draft is None or draft in ("ngram", "off"):
        return
    if not hasattr(draft, "spec"):
        raise ValueError(f'draft must be a loaded model, "ngram" or "off", not {draft!r:.60}')
    ours = model.spec.vocab_size
    theirs = draft.spec.vocab_size
    if abs(ours - theirs) > ours // 100:  # models of one family may pad their tables differently
        raise ValueError(f"the draft model must share the vocabulary, but has {theirs:,} tokens for {ours:,}")


class Speculation:
    """Drafts with the model of `draft`, or else with n-grams."""

    def __init__(self, main: Runner, draft: Runner | None) -> None:
        model = main.model
        self._cache = main.cache
        self._step_cost = partial(_step_cost, _token_cost(model))
        self._guesses: dict[Request, tuple[Guess, int]] = {}  # of this step, with each request's length before it
        self._drafter: Drafter = NgramDrafter()
        # Each size of step is recorded once, which on a small model takes as long as twenty steps. N-grams often gain
        # too little to pay for many, so they keep to every fourth size.
        self._size_multiple = 4 if draft is None else 1
        if draft is not None:
            share = min(_MOST_DRAFT_SHARE, 1.3 * _weight_bytes(draft.model) / _weight_bytes(model))
            self._drafter = ModelDrafter(draft, model.spec.vocab_size, self._step_cost, share)

    def drafts(self, requests: Mapping[int, Request], others: int) -> dict[int, list[int]]:
        """The tokens to check after each row's own, in a step that has `others` tokens besides."""
        self._guesses = {}
        size = len(requests) + others
        if size >= _LARGEST_STEP or not requests:
            return {}
        longest = int(min(_LONGEST_DRAFT, self._cache.longest_step - 1, _LARGEST_STEP - size))
        limits = {row: min(longest, self._room(request)) for row, request in requests.items()}
        guesses = self._drafter.guess(requests, limits, others)
        self._guesses = {requests[row]: (guess, len(requests[row].tokens)) for row, guess in guesses.items()}
        counts = self._counts(guesses, size)
        return {row: guesses[row].tokens[:count] for row, count in counts.items()}

    def learn(self) -> None:
        """After the step."""
        for request, (guess, length) in self._guesses.items():
            self._drafter.learn(request, guess, request.tokens[length:])
        self._guesses = {}

    def _room(self, request: Request) -> int:
        """How many drafted tokens the request's row can take."""
        length = len(request.tokens)
        return int(min(request.most_tokens_read, self._cache.capacity, self._cache.reach(length))) - length

    def _counts(self, guesses: Mapping[int, Guess], size: int) -> dict[int, int]:
        """Take the likeliest guessed tokens of all rows, as many as give the most tokens per unit of time."""
        candidates = sorted(((chance, row) for row, guess in guesses.items() for chance in guess.chances), reverse=True)
        expected = float(size)
        best_rate = _LEAST_GAIN * expected / self._step_cost(padded_size(size))
        best_count = 0
        for count, (chance, _) in enumerate(candidates[: _LARGEST_STEP - size], 1):
            expected += chance
            padded = padded_size(size + count)
            rate = expected / self._step_cost(padded)
            if rate > best_rate and (padded % self._size_multiple == 0 or padded == padded_size(size)):
                best_rate = rate
                best_count = count
        return Counter(row for _, row in candidates[:best_count])


def _step_cost(per_token: float, tokens: int) -> float:
    """In steps of one token."""
    return 1 + per_token * (tokens - 1)


def _token_cost(model: Decoder) -> float:
    if any(layer.has_experts for layer in model.spec.layers):
        return _TOKEN_COST_IN_A_MIXTURE
    # Narrower weights are read sooner, which leaves the arithmetic a larger share of the step.
    bits = 8 * _weight_bytes(model.lm_head) / (model.spec.vocab_size * model.spec.width)
    return _TOKEN_COST_IN_16_BITS * max(1, 16 / bits)


def _weight_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
