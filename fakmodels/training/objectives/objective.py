"""What the rest of training asks of an objective.

The class says how its rows are read, which options it takes, their defaults and its cost in memory, so no other file
needs to know which objective a run has. An instance computes the losses of one run.
"""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...data import Example, Item, sequences_of, token_count
from ...data.batches import collate
from ...data.dataset import AddRow
from ...data.rewards import Reward, RewardFunction
from ...decoder import Decoder
from ...text import Tokenizer
from ..distributed import Processes
from ..recipe import Recipe
from ..rollouts import CacheSize


@dataclass(frozen=True)
class Setup:
    model: Decoder
    wrapped: nn.Module  # what to call for a loss: the model, or its replica or shard among several processes
    recipe: Recipe
    processes: Processes
    tokenizer: Tokenizer | None
    reward: Reward | None = None
    cache_bytes: int | None = None  # that sampling may take

    def own_batches(self, items: list[Any]) -> list[list[Any]]:
        """This process's. Every process gets the same number, so the last may be empty."""
        index, count = self.processes.index, self.processes.count
        size = self.recipe.batch_size * count
        return [items[start : start + size][index::count] for start in range(0, len(items), size)]

    def logprobs(self, model: nn.Module, examples: list[Example], temperature: float = 1.0) -> Tensor:
        """[tokens]: those of the examples' labels, end to end, with 0 where a token has none."""
        arguments = collate(examples, self.recipe.packing, self.processes.device)
        logprobs = model(**arguments, logprobs=True, temperature=temperature, share_prefixes=True).flatten()
        if "attention_mask" in arguments:
            logprobs = logprobs[arguments["attention_mask"].flatten()]
        return logprobs[: token_count(examples)]  # which leaves out the placeholder of an empty batch


class Tally:
    """A total and a count for each figure of a step. Their ratio over all processes is what is reported."""

    def __init__(self, figures: Iterable[str]) -> None:
        self.sums: dict[str, list[Any]] = {name: [0.0, 0] for name in ("loss", "tokens", *figures)}

    def add(self, name: str, total: Tensor | float, count: int = 0) -> None:
        self.sums[name][0] += total.detach().sum() if isinstance(total, Tensor) else total
        self.sums[name][1] += count

    def pool(self, processes: Processes) -> None:
        totals = processes.total(*(value for pair in self.sums.values() for value in pair))
        self.sums = {name: totals[2 * index : 2 * index + 2] for index, name in enumerate(self.sums)}

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.sums.items() if count}


class Objective(ABC):
    """A step's loss is the sum over its passes, divided by the count that they tallied under "loss"."""

    add_row: ClassVar[AddRow]  # reads a row of the data
    item: ClassVar[type[Item]]  # what a row becomes
    legend: ClassVar[str]  # for the item that a dry run shows
    options: ClassVar[tuple[str, ...]]  # the recipe's fields that it takes, of those that some objectives do not
    resume_keys: ClassVar[tuple[str, ...]] = ()  # those that are stored, so that a resumed run can tell of a change
    default_beta: ClassVar[float] = 0.0
    figures: ClassVar[tuple[str, ...]] = ()  # what it tallies beside the loss
    shown: ClassVar[tuple[str, ...]] = ("loss",)  # those that are printed; the first is charted too

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.beta = self.beta_of(setup.recipe)

    @staticmethod  # noqa: B027
    def check(recipe: Recipe) -> None:
        """Refuse what it cannot do."""

    @classmethod
    def beta_of(cls, recipe: Recipe) -> float:
        """It is 0 if the run has no reference model."""
        return cls.default_beta if recipe.beta is None else recipe.beta

    @staticmethod
    def default_rate(model: Decoder, recipe: Recipe) -> float:
        return 5e-5 if recipe.method == "lora" else 1e-6

    @staticmethod
    def find_reward(recipe: Recipe, function: RewardFunction | None, items: list[Any]) -> Reward | None:
        if function:
            raise ValueError(f"the objective {recipe.objective} takes no reward")
        return None

    @staticmethod
    def extra_bytes(weight: Tensor, recipe: Recipe) -> int:
        """What it holds for each value of a trained weight, beyond the gradient and the optimiser's state."""
        return 0

    @staticmethod
    def largest_pass(items: list[Any], recipe: Recipe) -> list[int]:
        """The lengths of the sequences in the pass that takes the most memory."""
        largest: list[Item] = heapq.nlargest(recipe.batch_size, items, key=lambda item: token_count(item.sequences))
        return [len(sequence.ids) for sequence in sequences_of(largest)]

    @staticmethod
    def sampling_cache(model: Decoder, items: list[Any], recipe: Recipe, device: torch.device) -> CacheSize:
        """Nothing, unless it samples from the model."""
        return CacheSize()

    def begin(self, steps: Iterable[list[Any]]) -> None:  # noqa: B027
        """Called before any weight changes or is restored, with the items of the first epoch and those held out."""

    def passes(self, items: list[Any], step: int, tally: Tally) -> list[Any]:
        """What this process is to give to `loss`, a forward pass at a time. There is always at least one."""
        return self.setup.own_batches(items)

    @abstractmethod
    def loss(self, batch: Any, tally: Tally) -> Tensor:
        """The summed loss of one pass."""

    def evaluate(self, items: list[Any], tally: Tally) -> None:
        for batch in self.setup.own_batches(items):
            self.loss(batch, tally)
