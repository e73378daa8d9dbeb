"""Choosing the next tokens of a pass on the device that has their logits.

Each request has its own settings, which apply in transformers' order: the schema and the biases, the penalties, and
then what `ops.sample` does. The host knows who asks for what, so a pass pays only for what its requests use. Only the
chosen ids, and any log-probabilities that were asked for, go to the host.

The random numbers of a draw depend only on the seed and the token's position. So a draft cannot change the text, and a
draft model, which is given the same numbers, tends to draw the same token.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import ops
from .request import Choice, Request


class Pick(NamedTuple):
    """Rows of logits for one request: one for its next token, and one after each token of a draft."""

    request: Request
    row: int  # of the cache
    position: int  # of the first token to choose
    draft: Sequence[int] = ()
    guessed: Sequence[int] = ()  # a draft model's tokens between the request's own and `position`


class Choices:
    """What was chosen for each row of logits. `tokens` is on the device, and the rest on its way to the host."""

    def __init__(self, chosen: Tensor, scored: list[int], scores: Sequence[Tensor], errors: dict[Request, Exception]):
        self.tokens = chosen[0]
        self.errors = errors  # of schemas that could not be followed
        self._scored = scored
        self._wait: Callable[[], list[Tensor]] = ops.download(chosen, *scores)

    def wait(self) -> list[Choice]:
        (tokens, are_finite), *scores = (tensor.tolist() for tensor in self._wait())
        choices: list[Choice] = [(token if ok else None, None) for token, ok in zip(tokens, are_finite, strict=True)]
        for index, ids, logprobs in zip(self._scored, *scores, strict=True):
            choices[index] = choices[index][0], list(zip(ids, logprobs, strict=True))
        return choices


class Sampler:
    """For one model's passes. A draft model's sampler `scores_all` its choices, and after every adjustment."""

    def __init__(self, *, scores_all: bool = False) -> None:
        self._scores_all = scores_all
        self._texts = _Texts()

    def choose(self, logits: Tensor, picks: Sequence[Pick]) -> Choices:
        entries = [(pick.request, pick.row, pick.position + at) for pick in picks for at in range(1 + len(pick.draft))]
        errors: dict[Request, Exception] = {}
        raw = logits
        penalised = []
        if any(pick.request.adjusts_logits for pick in picks):
            logits = logits.to(torch.float32, copy=True)
            penalised = [index for index, (request, _, _) in enumerate(entries) if request.has_penalties]
            _add_biases(logits, entries)
            if penalised:
                self._texts.update([pick for pick in picks if pick.request.has_penalties], logits.device)
                self._texts.penalise(logits, penalised, [entries[index] for index in penalised])
            _apply_schemas(logits, picks, errors)
        chosen = ops.sample(logits, _draws(entries))
        if penalised:
            self._texts.append(chosen[0], penalised, [entries[index] for index in penalised])

        if self._scores_all:
            scored = list(range(len(entries)))
            return Choices(chosen, scored, _scores(logits, chosen[0], scored, 0), errors)
        scored = [index for index, (request, _, _) in enumerate(entries) if request.settings.logprobs is not None]
        alternatives = max((entries[index][0].settings.logprobs or 0 for index in scored), default=0)
        return Choices(chosen, scored, _scores(raw, chosen[0], scored, alternatives) if scored else (), errors)


_Entry = tuple[Request, int, int]  # of a row of logits: the request, its row of the cache and the position to choose


def _draws(entries: Sequence[_Entry]) -> np.ndarray:
    draws = np.frombuffer(bytearray().join([request.draw for request, _, _ in entries]), ops.DRAW)
    if np.count_nonzero(draws["temperature"]):
        positions = np.array([position for _, _, position in entries], np.uint64)
        draws["key"] = ops.draw_keys(draws["key"], positions)  # a request's own has its seed there
    return draws


def _add_biases(logits: Tensor, entries: Sequence[_Entry]) -> None:
    vocabulary = logits.shape[1]
    places = []
    amounts = []
    for index, (request, _, position) in enumerate(entries):
        if request.adjusts_logits:
            ids, biases = request.biases(position)
            is_known = ids < vocabulary  # transformers too skips larger ids
            places.append(index * vocabulary + ids[is_known])
            amounts.append(biases[is_known])
    if any(map(len, places)):
        logits.view(-1).index_add_(0, *(ops.upload(np.concatenate(each), logits.device) for each in (places, amounts)))


def _apply_schemas(logits: Tensor, picks: Sequence[Pick], errors: dict[Request, Exception]) -> None:
    """Each mask goes to the device as one bit a token."""
    vocabulary = logits.shape[1]
    indices: list[int] = []
    masks: list[np.ndarray] = []
    start = 0
    for request, _, _, draft, guessed in picks:
        if request.constraint and request.finish is None:
            try:
                masks += request.constraint.masks(vocabulary, guessed, draft)
                indices += range(start, start + len(masks) - len(indices))
            except Exception as error:
                errors[request] = error
        start += 1 + len(draft)
    if masks:
        device = logits.device
        bits = ops.upload(1 << np.arange(8, dtype=np.uint8), device)
        is_barred = (ops.upload(np.stack(masks), device)[..., None] & bits).flatten(1)[:, :vocabulary] == 0
        rows = _rows(indices, logits)
        logits[rows] = logits[rows].masked_fill_(is_barred, -math.inf)


def _scores(logits: Tensor, tokens: Tensor, indices: list[int], alternatives: int) -> tuple[Tensor, Tensor]:
    """Ids and log-probabilities [rows, 1 + alternatives]: the chosen token's, and then the likeliest ones'."""
    rows = _rows(indices, logits)
    logprobs = logits[rows].float().log_softmax(dim=1)
    ids = tokens[rows, None]
    if alternatives:
        ids = torch.cat([ids, logprobs.topk(min(alternatives, logits.shape[1])).indices], dim=1)
    return ids, logprobs.gather(1, ids)


def _rows(indices: list[int], of: Tensor) -> slice | Tensor:
    return slice(None) if len(indices) == len(of) else ops.upload(np.array(indices, np.int64), of.device)


class _Texts:
    """The tokens of the requests that have penalties, on the device, where the latest is before the host sees it."""

    def __init__(self) -> None:
        self._ids = torch.zeros(0, 0, dtype=torch.long, device="cpu")  # [rows, positions]
        self._known: dict[int, tuple[Request, int]] = {}  # by row: whose text it is, and how much of it is final

    def update(self, picks: Sequence[Pick], device: torch.device) -> None:
        """Write what the host knows and the device does not."""
        rows = max(pick.row for pick in picks) + 1
        self._grow(rows, max(pick.position + len(pick.draft) for pick in picks) + 1, device)
        places: list[int] = []
        ids: list[int] = []
        for request, row, _, draft, guessed in picks:
            owner, known = self._known.get(row, (None, 0))
            known = known if owner is request else 0
            new = [*request.tokens[known:], *guessed, *draft]
            start = row * self._ids.shape[1] + known
            places += range(start, start + len(new))
            ids += new
            self._known[row] = request, len(request.tokens)
        if ids:
            where, what = ops.upload(np.array([places, ids], np.int64), device)
            self._ids.view(-1)[where] = what

    def penalise(self, logits: Tensor, indices: list[int], entries: Sequence[_Entry]) -> None:
        """The repetition penalty is for the prompt's tokens too, and the other two for the answer's alone."""
        device = logits.device
        spans = np.array([(row, len(request.prompt), position) for request, row, position in entries], np.int64)
        rows, prompts, lengths = ops.upload(spans.T.copy(), device)[..., None]
        amounts = np.array([request.penalties for request, _, _ in entries], np.float32)
        repetition, presence, frequency = ops.upload(amounts.T.copy(), device)[..., None]

        columns = torch.arange(int(spans[:, 2].max()), device=device)
        columns = columns * (columns < lengths)  # past its end, a text repeats its first token
        seen = self._ids[rows, columns]
        in_answer = (columns >= prompts).float()
        counts = logits.new_zeros(len(entries), logits.shape[1]).scatter_add_(1, seen, in_answer).gather(1, seen)
        lines = ops.upload(np.array(indices, np.int64), device)[:, None]
        values = logits[lines, seen]
        values = torch.where(values < 0, values * repetition, values / repetition)
        logits[lines, seen] = values - (counts > 0) * presence - counts * frequency

    def append(self, tokens: Tensor, indices: list[int], entries: Sequence[_Entry]) -> None:
        places = np.array([row * self._ids.shape[1] + position for _, row, position in entries], np.int64)
        self._ids.view(-1)[ops.upload(places, tokens.device)] = tokens[_rows(indices, tokens)]

    def _grow(self, rows: int, length: int, device: torch.device) -> None:
        old = self._ids
        if rows > len(old) or length > old.shape[1]:
            shape = max(rows, len(old)), old.shape[1] if length <= old.shape[1] else 2 * length
            with torch.inference_mode(False):
                self._ids = torch.zeros(shape, dtype=torch.long, device=device)
            self._ids[: len(old), : old.shape[1]] = old
