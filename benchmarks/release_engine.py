"""The engine against the last release's, on the C back end and on the portable one, from prompts to answers."""

import os
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from . import release
from .contestants import random_ids
from .harness import Row, seconds
from .workers import TakeTurn, race, worker

# Each has a number of requests, and the lengths of their prompts and answers.
_WORK = {"one request": (1, 16, 32), "a prompt": (1, 512, 1), "sixteen requests": (16, 40, 16)}


def against_release(
    rounds: int, models: Sequence[str] = ("smollm2-135m",), formats: Sequence[str] = ("bf16",)
) -> Iterator[Row]:
    from .models import folder_of  # it imports fakmodels, which the release's worker must do first

    for name, format, backend in product(models, formats, ("cpu", "portable")):
        settings = _generating, folder_of(name), format, backend
        sides = {"fakmodels": worker(*settings), release.COMMIT: worker(*settings, source=release.source())}
        ours, peer = race(rounds, sides).values()
        for work in _WORK:
            yield Row(
                f"{name}, {format}, {backend} back end: {work}", "tokens/s", ours[work], release.COMMIT, peer[work]
            )


def _generating(take_turn: TakeTurn, folder: Path, format: str, backend: str) -> None:
    os.environ["FAKMODELS_BACKEND"] = backend
    import fakmodels

    model = fakmodels.load(folder, "cpu", quantize=None if format == "bf16" else format)
    settings = {"temperature": 0.7, "top_k": 20, "top_p": 0.95, "stop_ids": (), "draft": "off"}

    def rate(requests: int, prompt: int, new: int) -> float:
        prompts = [random_ids(prompt) for _ in range(requests)]
        return (prompt if new == 1 else requests * new) / seconds(fakmodels.generate, model, prompts, new, **settings)

    while True:
        take_turn({work: rate(*sizes) for work, sizes in _WORK.items()})
