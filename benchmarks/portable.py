"""Decoding without the C kernels, as where there is no compiler, against transformers in either dtype."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from . import contestants
from .harness import Row, seconds
from .models import folder_of
from .workers import TakeTurn, race, worker

MODELS = ("smollm2-135m",)
_NEW_TOKENS = 32
_PROMPT = 8  # the prefill rate that the contestants also give is not used here
_DTYPES = ("bfloat16", "float32")


def decode(rounds: int, models: Sequence[str] = MODELS, new: int = _NEW_TOKENS) -> Iterator[Row]:
    """The peer is whichever dtype is faster on this processor."""
    for name in models:
        folder = folder_of(name)
        sides = {dtype: worker(contestants.transformers_generating, folder, dtype, new, _PROMPT) for dtype in _DTYPES}
        samples = race(2 * rounds, {"fakmodels": worker(_ours_decoding, folder, new), **sides})
        speeds = {side: figures["decode"] for side, figures in samples.items()}
        slower, faster = sorted(_DTYPES, key=lambda dtype: median(speeds[dtype]))
        note = f"in {slower}: {median(speeds[slower]):.3g}"
        case = f"{name}, bf16, portable back end: decode"
        yield Row(case, "tokens/s", speeds["fakmodels"], f"transformers {faster}", speeds[faster], note)


def _ours_decoding(take_turn: TakeTurn, folder: Path, new: int) -> None:
    os.environ["FAKMODELS_BACKEND"] = "portable"
    import fakmodels

    model = fakmodels.load(folder, "cpu")

    def run(count: int) -> float:
        return seconds(fakmodels.generate, model, [[1]], count, temperature=0, stop_ids=(), draft="off")

    while True:  # as for the peer, the rate is that of the extra tokens
        take_turn({"decode": new / (run(2 + new) - run(2))})
