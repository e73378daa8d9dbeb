"""Which examples make up each step. It follows from the seed alone, so a checkpoint stores nothing of it."""

import math
import random
from collections.abc import Iterator

from ..data import Item
from .recipe import Recipe

_DEFAULT_EPOCHS = 3


class Order:
    """The examples of each step, counted from 1. Every epoch is shuffled anew, and its last step may be short."""

    def __init__(self, examples: list[Item], recipe: Recipe, processes: int) -> None:
        self.examples = examples
        self.seed = recipe.seed
        self.per_step = recipe.batch_size * recipe.grad_accum * processes
        self.per_epoch = math.ceil(len(examples) / self.per_step)
        epochs = recipe.epochs or _DEFAULT_EPOCHS
        self.steps = math.ceil(epochs * self.per_epoch) if recipe.steps is None else recipe.steps
        self._epoch: int | None = None
        self._permutation: list[int] = []  # of that epoch

    def __getitem__(self, step: int) -> list[Item]:
        epoch, step_in_epoch = divmod(step - 1, self.per_epoch)
        if epoch != self._epoch:
            self._permutation = shuffled(len(self.examples), f"{self.seed} epoch {epoch}")
            self._epoch = epoch
        start = step_in_epoch * self.per_step
        return [self.examples[index] for index in self._permutation[start : start + self.per_step]]

    def first_epoch(self) -> Iterator[list[Item]]:
        """Its steps, or as many as the run has."""
        return (self[step] for step in range(1, min(self.steps, self.per_epoch) + 1))


def shuffled(count: int, seed: str) -> list[int]:
    """The numbers below `count`, in an order that is the same in every version of Python."""
    draw = random.Random(seed).random  # Python promises to keep this sequence, and not that of `shuffle`
    return sorted(range(count), key=lambda _: draw())
