"""How many guessed tokens a step should check. It goes by counts and a model of cost, never by a clock."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal

from torch import nn

from .. import ops
from ..cache import Row, Run
from ..decoder import Decoder
from .drafters import Drafter, Guess, ModelDrafter, NgramDrafter
from .head_drafter import HeadDrafter
from .request import Request
from .runner import Runner
from .scheduler import Plan, Turn

Draft = Decoder | Literal["mtp", "ngram", "off"] | None

_LEAST_GAIN = 1.05
_MOST_DRAFT_SHARE = 0.25  # a draft model that was asked for gets its chance, however large it is


def check_draft(model: Decoder, draft: Draft) -> None:
    if draft == "mtp" and model.draft_head is None:
        raise ValueError('this model has no draft head (mtp): choose "ngram", or a smaller model')
    if draft is None or draft in ("mtp", "ngram", "off"):
        return
    if not hasattr(draft, "spec"):
        raise ValueError(f'draft must be a loaded model, "mtp", "ngram" or "off", not {draft!r:.60}')
    ours = model.spec.vocab_size
    theirs = draft.spec.vocab_size
    if abs(ours - theirs) > ours // 100:  # models of one family may pad their tables differently
        raise ValueError(f"the draft model must share the vocabulary, but has {theirs:,} tokens for {ours:,}")


class Speculation:
    """Drafts with the model of `draft`, which may be the main one's own head, or else with n-grams."""

    def __init__(self, main: Runner, draft: Runner | None, limits: ops.backends.Limits) -> None:
        model = main.model
        self._cache = main.cache
        self._limits = limits
        self._step_cost = partial(_step_cost, _token_cost(model, limits))
        self._guesses: dict[Request, tuple[Guess, int]] = {}  # of this step, with each request's length before it
        # Where a draft has a price, each request's guesses must first prove right without being checked.
        self._drafter: Drafter = NgramDrafter(is_trusted=not limits.draft_cost)
        # Each size of step is recorded once, which on a small model takes as long as twenty steps. N-grams often gain
        # too little to pay for many, so they keep to every fourth size.
        self._size_multiple = 4 if draft is None else 1
        self._has_model = draft is not None
        if draft is not None:
            is_head = draft.model is model.draft_head
            draft_bytes = _weight_bytes(draft.model) + (_head_bytes(model) if is_head else 0)
            share = min(_MOST_DRAFT_SHARE, 1.3 * draft_bytes / model.group.largest(_weight_bytes(model)))
            if is_head:
                self._drafter = HeadDrafter(main, draft, self._step_cost, share)
            else:
                self._drafter = ModelDrafter(draft, model.spec.vocab_size, self._step_cost, share)

    def observe(self, runs: Sequence[Run], running: Mapping[Row, Turn]) -> None:
        """After each pass of the model's. A batch that is too large for drafts spares the head its work."""
        if isinstance(self._drafter, HeadDrafter) and len(running) < self._limits.largest_drafted_step:
            self._drafter.observe(runs, running)

    def would_draft(self, running: Mapping[Row, Turn]) -> bool:
        """Whether to wait for the tokens in flight, so as to draft after them. It guesses at those very tokens."""
        if len(running) >= self._limits.largest_drafted_step:
            return False
        answering = {row: turn for row, turn in running.items() if row.length == len(turn.request.tokens)}
        return self._has_model or bool(self._drafts(answering, len(running) - len(answering)))

    def with_drafts(self, plan: Plan, running: Mapping[Row, Turn]) -> list[Run]:
        """The plan's decoding runs, each with the tokens to check after its own."""
        others = sum([len(run.ids) for run in plan.reading])
        if not 0 < len(plan.decoding) < self._limits.largest_drafted_step - others:
            return plan.decoding
        drafts = self._drafts({run.row: running[run.row] for run in plan.decoding}, others)
        runs = []
        for run in plan.decoding:
            draft = drafts.get(run.row.index)
            if draft and self._cache.make_room(run.row, run.row.length + 1 + len(draft)):
                run = Run(run.row, [*run.ids, *draft], 1 + len(draft))
            runs.append(run)
        return runs

    def _drafts(self, turns: Mapping[Row, Turn], others: int) -> dict[int, list[int]]:
        """By row, in a step that has `others` tokens besides these rows' own."""
        size = len(turns) + others
        most = min(self._limits.longest_draft, self._cache.longest_step - 1, self._limits.largest_drafted_step - size)
        requests = {row.index: turn.request for row, turn in turns.items()}
        limits = {row.index: int(min(most, turn.reach - len(turn.request.tokens))) for row, turn in turns.items()}
        guesses = self._drafter.guess(requests, limits, others)
        self._guesses = {requests[row]: (guess, len(requests[row].tokens)) for row, guess in guesses.items()}
        return {row: guesses[row].tokens[:count] for row, count in self._counts(guesses, size).items()}

    def learn(self) -> None:
        """After the step."""
        for request, (guess, length) in self._guesses.items():
            self._drafter.learn(request, guess, request.tokens[length:])
        self._guesses = {}

    def _counts(self, guesses: Mapping[int, Guess], size: int) -> dict[int, int]:
        """Take the likeliest guessed tokens of all rows, as many as give the most tokens per unit of time."""
        candidates = sorted(((chance, row) for row, guess in guesses.items() for chance in guess.chances), reverse=True)
        if not candidates:
            return {}
        limits = self._limits
        expected = float(size)
        best_rate = _LEAST_GAIN * expected / self._step_cost(limits.padded(size))
        overhead = 0 if self._has_model else limits.draft_cost  # with a draft model, the host waits anyway
        best_count = 0
        for count, (chance, _) in enumerate(candidates[: limits.largest_drafted_step - size], 1):
            expected += chance
            padded = limits.padded(size + count)
            rate = expected / (self._step_cost(padded) + overhead)
            if rate > best_rate and (padded % self._size_multiple == 0 or padded == limits.padded(size)):
                best_rate = rate
                best_count = count
        return Counter(row for _, row in candidates[:best_count])


def _step_cost(per_token: float, tokens: int) -> float:
    """In steps of one token."""
    return 1 + per_token * (tokens - 1)


def _token_cost(model: Decoder, limits: ops.backends.Limits) -> float:
    if any(layer.has_experts for layer in model.spec.layers):
        return limits.token_cost_in_a_mixture
    # Narrower weights are read sooner, which leaves the arithmetic a larger share of the step.
    bits = 8 * model.group.size * _head_bytes(model) / (model.spec.vocab_size * model.spec.width)
    return limits.token_cost * max(1, 16 / bits)


def _head_bytes(model: Decoder) -> int:
    """In one process. If there are several, all must draft alike."""
    return model.group.largest(_weight_bytes(model.lm_head))


def _weight_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
