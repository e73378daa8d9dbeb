"""A gated delta layer's pass through its cache.

The tokens that a pass decodes go to the one kernel of delta_step.py. Chunks of prompts go to the kernels of training,
as runs (see runs.py) that read and write the rings. All the chunks of a pass share their launches, except that a
row's second chunk must wait for its first. So they go in rounds, each with at most one run of a row.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...core.host import upload
from ...core.places import Places
from ...core.recurrence import MixerWeights, by_head
from ..guard import Draw
from ..portable import DeltaInputs
from . import conv, delta, delta_step, recurrences
from .runs import Runs
from .scratch import Arguments


class DeltaMixer(recurrences.Recurrences):
    def cached_delta_mixer(
        self,
        qkv: Tensor,
        z: Tensor,
        a: Tensor,
        b: Tensor,
        weights: MixerWeights,
        windows: Tensor,
        states: Tensor,
        places: Places,
    ) -> Tensor:
        projections = qkv, z, a, b
        layer = weights, windows, states
        (_, length), *chunks = places.shapes
        is_dense = all(weight.is_contiguous() for weight in weights[:4])
        if length != 1 or states.shape[1] == 1 or not is_dense or not _fits(qkv, weights.taps, states):
            return super().cached_delta_mixer(*projections, *layer, places)
        if chunks:
            tokens, singles = places.blocks[0]
            later = places.once("later blocks", lambda: _later_blocks(places))
            first = self.cached_delta_mixer(qkv[tokens], z[tokens], a[tokens], b[tokens], *layer, singles)
            rest = slice(tokens.stop, None)
            return torch.cat((first, self.cached_delta_mixer(qkv[rest], z[rest], a[rest], b[rest], *layer, later)))
        dtypes = tuple(x.dtype for x in (*projections, *weights[:4]))
        variant = qkv.shape[1], a.shape[1], dtypes, weights.round_first, weights.gate
        portable = super().cached_delta_mixer
        return self.run(delta_step.step, portable, _step_scratch, variant, *projections, *layer, places)

    def cached_convolved_delta(
        self, qkv: Tensor, taps: Tensor, g: Tensor, beta: Tensor, windows: Tensor, states: Tensor, places: Places
    ) -> Tensor:
        arguments = qkv, taps, g, beta, windows, states, places
        is_prompt = places.shapes[0][1] > 1 and places.host is not None
        fits = is_prompt and qkv.dtype in recurrences.CHUNKED_DTYPES and _fits(qkv, taps, states)
        if not fits or not _plan(places, states).rounds:
            return super().cached_convolved_delta(*arguments)
        variant = qkv.shape[1], g.shape[1], _columns(places, states), qkv.dtype, taps.dtype, beta.dtype
        return self.run(_read_prompts, super().cached_convolved_delta, _prompts_scratch, variant, *arguments)


def _fits(qkv: Tensor, taps: Tensor, states: Tensor) -> bool:
    return len(qkv) > 0 and taps.shape[1] == conv.TAPS and states.shape[3] == states.shape[4] == delta.DIM.value


def _later_blocks(places: Places) -> Places:
    rest = slice(places.blocks[0][0].stop, None)
    host = None if places.host is None else places.host[:, rest]
    return Places(places.positions[rest], places.rows[rest], places.shapes[1:], host)


class _Plan(NamedTuple):
    real: Tensor | None  # the tokens that are not padding, if any are. The runs count these alone.
    rounds: list[Runs]

    @classmethod
    def of(cls, places: Places, slots: int) -> "_Plan":
        assert places.host is not None
        device = places.positions.device
        positions, rows = places.host
        is_real = positions >= 0
        tables: dict[int, list[tuple[int, ...]]] = {}  # by round
        seen: Counter[int] = Counter()  # runs, by row
        first = start = 0
        for length in (length for entries, length in places.shapes for _ in range(entries)):
            own = positions[start : start + length][is_real[start : start + length]]
            if len(own):
                row = rows[start]
                source = row * slots + (own[0] - 1) % slots if own[0] else -1
                tables.setdefault(seen[row], []).append((first, len(own), source, row * slots + own[-1] % slots))
                seen[row] += 1
            first += len(own)
            start += length
        arrays = [np.array(table, np.int64) for table in tables.values()]
        rounds = [Runs(len(table), int(table[:, 1].max()), upload(table, device)) for table in arrays]
        return cls(None if is_real.all() else upload(np.flatnonzero(is_real), device), rounds)


def _plan(places: Places, states: Tensor) -> _Plan:
    slots = states.shape[1]
    return places.once(("runs", slots), lambda: _Plan.of(places, slots))


def _columns(places: Places, states: Tensor) -> int:
    """The first round has the most runs."""
    return delta.sweep_columns(_plan(places, states).rounds[0].number, states.shape[2], states.device)


def _read_prompts(
    qkv: Tensor, taps: Tensor, g: Tensor, beta: Tensor, windows: Tensor, states: Tensor, places: Places
) -> Tensor:
    _, _, heads, key_dim, value_dim = states.shape
    real, rounds = _plan(places, states)
    qkv, g, beta = (x[None] if real is None else x[None, real] for x in (qkv, g, beta))
    mixed = qkv.new_empty(qkv.shape)
    out = qkv.new_empty(qkv.shape[1], heads, value_dim)
    inputs = DeltaInputs(*by_head(mixed, g, beta, key_dim, value_dim), normalize=True)
    for runs in rounds:
        conv.resume(qkv, taps, windows, runs, mixed)
        delta.resume(inputs, states, runs, _columns(places, states), out)
    return out if real is None else out.new_zeros(len(places.positions), heads, value_dim).index_copy_(0, real, out)


def _places(draw: Draw, positions: list[int], rows: list[int], shapes: list[tuple[int, int]]) -> Places:
    host = np.array([positions, rows], np.int64)
    on_device = upload(host, draw.device)
    return Places(on_device[0], on_device[1], shapes, host)


def _step_scratch(
    draw: Draw,
    qkv: Tensor,
    z: Tensor,
    a: Tensor,
    b: Tensor,
    weights: MixerWeights,
    windows: Tensor,
    states: Tensor,
    places: Places,
) -> Arguments:
    """A row with a draft, a new row, and padding."""
    places = _places(draw, [4, 5, 0, -1], [1, 1, 0, 0], [(4, 1)])
    drawn = MixerWeights._make([*map(draw.like, weights[:4]), *weights[4:]])
    return *(draw.like(x, 4) for x in (qkv, z, a, b)), drawn, draw.like(windows, 2, 3), draw.like(states, 2, 3), places


def _prompts_scratch(
    draw: Draw, qkv: Tensor, taps: Tensor, g: Tensor, beta: Tensor, windows: Tensor, states: Tensor, places: Places
) -> Arguments:
    """A row that goes on for two chunks, and as many new rows as select the same sweep."""
    count = recurrences.fewest_runs(_plan(places, states).rounds[0].number, states.shape[2], draw.device)
    positions = [*range(5, 77), *[0] * (count - 1)]
    rows = [*[0] * 72, *range(1, count)]
    places = _places(draw, positions, rows, [(1, 70), (1, 2), *[(1, 1)] * (count - 1)])
    rule = recurrences.rule_scratch(draw, g, beta, len(rows))
    rings = draw.like(windows, count, 3), draw.like(states, count, 3)
    return draw.like(qkv, len(rows)), draw.like(taps), *rule, *rings, places
