"""Guessing a request's next tokens: from its own text so far, or with a smaller model."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakKeyDictionary

from torch import Tensor

from .. import ops
from ..cache import Row, Run
from .request import Request
from .runner import Runner
from .sampling import Pick, Sampler


class AcceptanceRates:
    """How often one request's guesses were right, by their grade: how much evidence the drafter had for them."""

    _PRIOR_WEIGHT = 3  # guesses
    _MEMORY = 0.95  # what an outcome still counts for after the next one

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._right = [0.0] * len(priors)
        self._tried = [0.0] * len(priors)

    def chance(self, grade: int) -> float:
        prior_right = self._PRIOR_WEIGHT * self._priors[grade]
        return (self._right[grade] + prior_right) / (self._tried[grade] + self._PRIOR_WEIGHT)

    def note(self, grade: int, right: bool) -> None:
        self.fade(grade)
        self._right[grade] += right
        self._tried[grade] += 1

    def fade(self, grade: int) -> None:
        self._right[grade] *= self._MEMORY
        self._tried[grade] *= self._MEMORY


@dataclass
class Guess:
    """Tokens that may come next in one request."""

    rates: AcceptanceRates
    tokens: list[int] = field(default_factory=list)
    grades: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that a token is right, and so are all before it

    @property
    def chance(self) -> float:
        """That it is right so far."""
        return self.chances[-1] if self.chances else 1.0

    def extend(self, token: int, grade: int) -> None:
        self.chances.append(self.chance * self.rates.chance(grade))
        self.tokens.append(token)
        self.grades.append(grade)

    def compare(self, actual: Sequence[int]) -> list[bool]:
        """Learn from what came, up to the first wrong token. A guess teaches this even if it was not worth a step."""
        outcomes = []
        for token, grade, drawn in zip(self.tokens, self.grades, actual, strict=False):
            outcomes.append(token == drawn)
            self.rates.note(grade, token == drawn)
            if token != drawn:
                break
        return outcomes


class Drafter(Protocol):
    def guess(self, requests: Mapping[int, Request], limits: Mapping[int, int], others: int) -> dict[int, Guess]:
        """At most `limits[row]` tokens for the request in each row. The step has `others` tokens besides theirs."""

    def learn(self, request: Request, guess: Guess, actual: Sequence[int]) -> None: ...


class NgramDrafter:
    """Finds where the text's last tokens stood before, and guesses that what followed there follows again."""

    _PRIORS = (0.2, 0.35, 0.5, 0.6, 0.7, 0.75, 0.85)  # for matches of 2, 3, ... tokens, and 8 or more
    _LONGEST_MATCH = 8
    _PLACES_TRIED = 8

    def __init__(self, is_trusted: bool) -> None:
        """Unless it `is_trusted`, a guess has no chance until earlier ones of its request have come true."""
        self._priors = self._PRIORS if is_trusted else [0.0] * len(self._PRIORS)
        self._indexes: WeakKeyDictionary[Request, _PairIndex] = WeakKeyDictionary()

    def guess(self, requests: Mapping[int, Request], limits: Mapping[int, int], others: int) -> dict[int, Guess]:
        return {row: self._guess(request, limits[row]) for row, request in requests.items()}

    def learn(self, request: Request, guess: Guess, actual: Sequence[int]) -> None:
        guess.compare(actual)
        if request.finish is not None:
            self._indexes.pop(request, None)

    def _guess(self, request: Request, limit: int) -> Guess:
        if request not in self._indexes:
            self._indexes[request] = _PairIndex(AcceptanceRates(self._priors))
        index = self._indexes[request]
        tokens = request.tokens
        guess = Guess(index.rates)
        places = index.places_after_last_pair(tokens)[-self._PLACES_TRIED :]
        if places:
            matched, place = max((self._match_length(tokens, place), place) for place in places)
            period = len(tokens) - place  # a text that runs into its own end is taken to repeat
            for ahead in range(limit):
                guess.extend(tokens[place + ahead % period], min(matched + ahead, self._LONGEST_MATCH) - 2)
        return guess

    def _match_length(self, tokens: list[int], place: int) -> int:
        length = 2
        while length < min(place, self._LONGEST_MATCH) and tokens[place - 1 - length] == tokens[-1 - length]:
            length += 1
        return length


class _PairIndex:
    def __init__(self, rates: AcceptanceRates) -> None:
        self.rates = rates
        self._places: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # of the token after each pair
        self._indexed = 2

    def places_after_last_pair(self, tokens: list[int]) -> list[int]:
        for place in range(self._indexed, len(tokens)):
            self._places[tokens[place - 2], tokens[place - 1]].append(place)
        self._indexed = max(self._indexed, len(tokens))
        return self._places.get(tuple(tokens[-2:]), [])


class ModelDrafter:
    """A smaller model writes ahead, for as long as one more of its steps is likely to pay."""

    _ANY = 5  # grades 0 to 4 are fifths of the probability that the draft model gave its token; this one is for all
    _PRIORS = (0.3, 0.5, 0.7, 0.85, 0.95, 0.75)

    def __init__(self, draft: Runner, vocab_size: int, step_cost: Callable[[int], float], share: float) -> None:
        """`step_cost(tokens)` is the main model's, and a step of the draft model takes `share` of that."""
        self._runner = draft
        self._vocab_size = vocab_size
        self._step_cost = step_cost
        self._share = share
        self._sampler = Sampler(scores_all=True)
        self._pass_tokens = ops.backends.limits(draft.model.device).pass_tokens
        self._rows: dict[Request, Row] = {}  # that have guessed in this step
        self._rates: WeakKeyDictionary[Request, AcceptanceRates] = WeakKeyDictionary()

    def guess(self, requests: Mapping[int, Request], limits: Mapping[int, int], others: int) -> dict[int, Guess]:
        guesses = {row: self._empty_guess(request) for row, request in requests.items()}
        limits = {row: self._limit(request, limits[row]) for row, request in requests.items()}
        self._rows = {}
        active = list(requests)
        spent = 0.0
        while True:
            active = [row for row in active if len(guesses[row].tokens) < limits[row]]
            active = self._worth_a_step(active, guesses, others, spent)
            runs = [run for row in active if (run := self._next_run(row, requests[row], guesses[row]))]
            if not runs:
                return guesses
            picks = []
            for run in runs:
                request, guessed = requests[run.row.index], guesses[run.row.index].tokens
                self._rows[request] = run.row
                picks.append(Pick(request, run.row.index, len(request.tokens) + len(guessed), guessed=guessed))
            choices = self._sampler.choose(self._logits(runs, [pick.request for pick in picks]), picks)
            spent += self._share * self._step_cost(len(runs))
            active = []
            for run, pick, (token, scores) in zip(runs, picks, choices.wait(), strict=True):
                if token is None or scores is None:
                    self._runner.cache.release(run.row, is_spoiled=True)
                elif token not in pick.request.settings.stop_ids and pick.request not in choices.errors:
                    probability = math.exp(scores[0][1])
                    guesses[pick.row].extend(token, min(int(5 * probability), 4))
                    active.append(pick.row)

    def learn(self, request: Request, guess: Guess, actual: Sequence[int]) -> None:
        outcomes = guess.compare(actual)
        for right in outcomes:
            guess.rates.note(self._ANY, right)
        if not guess.tokens:
            guess.rates.fade(self._ANY)  # so that drafting is tried again after a while
        if request in self._rows:
            self._take_back(self._rows.pop(request), request, len(actual) - sum(outcomes))

    def _take_back(self, row: Row, request: Request, unforeseen: int) -> None:
        """Leave in the row only the request's own tokens, of which the last are `unforeseen`."""
        self._runner.cache.rewind(row, len(request.tokens) - max(1, unforeseen))

    def _logits(self, runs: Sequence[Run], requests: Sequence[Request]) -> Tensor:
        return self._runner.run(runs)[:, : self._vocab_size]

    def _empty_guess(self, request: Request) -> Guess:
        return Guess(self._rates.setdefault(request, AcceptanceRates(self._PRIORS)))

    def _limit(self, request: Request, limit: int) -> int:
        spec = self._runner.model.spec
        if spec.vocab_size < self._vocab_size and max(request.tokens) >= spec.vocab_size:
            return 0
        cache = self._runner.cache
        length = len(request.tokens)
        reach = min(spec.context, cache.short_context if length <= cache.short_context else math.inf)
        return int(min(limit, cache.longest_step - 1, reach - length))

    def _worth_a_step(self, rows: list[int], guesses: dict[int, Guess], others: int, spent: float) -> list[int]:
        """The rows whose next guess is expected to raise the step's tokens per unit of time."""
        size = others + sum(1 + len(guess.tokens) for guess in guesses.values())
        expected = others + sum(1 + sum(guess.chances) for guess in guesses.values())
        rate = expected / (self._step_cost(size) + spent)
        checking = self._step_cost(size + 1) - self._step_cost(size)
        gains = {row: guesses[row].chance * guesses[row].rates.chance(self._ANY) - rate * checking for row in rows}
        rows = [row for row in rows if gains[row] > 0]
        drafting = self._share * self._step_cost(len(rows))
        return rows if sum(gains[row] for row in rows) > rate * drafting else []

    def _next_run(self, index: int, request: Request, guess: Guess) -> Run | None:
        """What the draft model reads for its next guess, or None if it has no memory for that."""
        cache = self._runner.cache
        row = cache.rows[index]
        if not guess.tokens and not self._catch_up(row, request):
            return None
        ids = guess.tokens[-1:] or request.tokens[row.length :]
        return Run(row, ids) if cache.make_room(row, row.length + len(ids)) else None

    def _catch_up(self, row: Row, request: Request) -> bool:
        """Read what the draft model has missed of a request, but for the last few tokens."""
        cache = self._runner.cache
        tokens = request.tokens
        is_its_own = row.reads(tokens)
        can_go_on = is_its_own and row.floor <= row.length < len(tokens) and row.is_long == cache.text(tokens).is_long
        if not can_go_on:
            cache.rewind(row, len(tokens) - 1 if is_its_own else row.length)
            cache.release(row)
            text = cache.text(tokens, request.salt)
            if not cache.start(row, text, cache.match(text)):
                return False
        while len(tokens) - row.length > min(4, cache.longest_step):
            stop = row.length + sum(cache.pieces(row, min(self._pass_tokens, len(tokens) - 1 - row.length)))
            if not cache.make_room(row, stop):
                return False
            self._runner.run([Run(row, tokens[row.length : stop], wanted=0, is_chunk=True)])
        return True
