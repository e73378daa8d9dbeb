"""What the rest of training asks of an objective.

The class says how its rows are read, which options it takes, their defaults and its cost in memory, so no other file
needs to know which objective a run has. An instance computes the losses of one run. It does so in two parts, so that
the second can be a CUDA graph: `prepare` works on the host, and `totals` on the device.
"""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ...data import Example, Item, labelled_tokens, token_count
from ...data.batches import Layout
from ...data.dataset import AddRow
from ...data.rewards import Reward, Rewards
from ...decoder import Decoder
from ...text import Tokenizer
from ..distributed import Processes
from ..passes import Inputs, Pass, lengths_of, model_arguments, shared_prefixes, tokens_in_pass
from ..recipe import Recipe
from ..rollouts import Answer, CacheSize

Totals = dict[str, Tensor]  # of one pass, by figure: "loss", which has a gradient, and any others


@dataclass(frozen=True)
class Setup:
    model: Decoder
    wrapped: nn.Module  # what to call for a loss: the model, or its replica or shard among several processes
    recipe: Recipe
    processes: Processes
    tokenizer: Tokenizer | None
    reward: Reward | None = None
    teacher: Decoder | None = None
    cache_bytes: int | None = None  # that sampling may take
    pass_tokens: int | None = None  # a batch with more is split
    is_bucketed: bool = False  # for CUDA graphs

    def own_batches(self, items: list[Any]) -> list[list[Any]]:
        """This process's, each small enough for one pass. Unless they are split, every process gets the same number.

        So the last may be empty.
        """
        index, count = self.processes.index, self.processes.count
        size = self.recipe.batch_size * count
        batches = [items[start : start + size][index::count] for start in range(0, len(items), size)]
        return [batch[part] for batch in batches for part in self.split(batch)]

    def split(self, batch: Sequence[Item]) -> list[slice]:
        """Into the largest passes that fit, in order. There is at least one, and each has at least one item."""
        if self.pass_tokens is None:
            return [slice(None)]
        starts = [0]
        lengths: list[int] = []  # in the last pass
        for index, own in enumerate(map(lengths_of, batch)):
            lengths += own
            if index and tokens_in_pass(lengths, self.recipe.packing, self.processes.device) > self.pass_tokens:
                starts.append(index)
                lengths = own
        return [slice(start, stop) for start, stop in pairwise([*starts, len(batch)])]

    def new_pass(self, examples: list[Example], *, is_masked: bool = False, shares_prefixes: bool = False) -> Pass:
        """A packed row's padding needs a mask only if something counts its tokens, as the routers' loss does."""
        if self.is_bucketed:
            shares_prefixes &= self.model.model.can_share
            return Pass.bucketed(
                examples, self.model.spec.vocab_size, is_masked=is_masked, shares_prefixes=shares_prefixes
            )
        return Pass(Layout.for_device(examples, self.recipe.packing, self.processes.device))

    def logprobs(self, model: nn.Module, inputs: Inputs, temperature: float = 1.0) -> Tensor:
        """[rows, length]: those of the labels, with 0 where a token has none."""
        shared = shared_prefixes(inputs) or True
        return model(**model_arguments(inputs), logprobs=True, temperature=temperature, share_prefixes=shared)

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """For passes that no backward pass follows. They have no dropout."""
        self.wrapped.eval()
        with torch.no_grad(), self.processes.autocast():
            yield


class Tally:
    """A total and a count for each figure of a step. Their ratio over all processes is what is reported."""

    def __init__(self, figures: Iterable[str]) -> None:
        self.sums: dict[str, list[Any]] = {name: [0.0, 0] for name in ("loss", "tokens", *figures)}

    def add(self, name: str, total: Tensor | float, count: int = 0) -> None:
        self.sums[name][0] += total.detach().sum() if isinstance(total, Tensor) else total
        self.sums[name][1] += count

    def add_examples(self, examples: list[Example]) -> None:
        """For a loss that is the mean over their labelled tokens."""
        self.add("loss", 0.0, labelled_tokens(examples))
        self.add("tokens", token_count(examples))

    def add_answers(self, answers: list[Answer]) -> None:
        self.add("length", labelled_tokens(answer.example for answer in answers), len(answers))
        self.add("cut_off", sum(answer.is_cut_off for answer in answers), len(answers))

    def add_totals(self, totals: Totals) -> None:
        for name, total in totals.items():
            self.add(name, total)

    def pool(self, processes: Processes) -> None:
        totals = processes.total(*(value for pair in self.sums.values() for value in pair))
        self.sums = {name: totals[2 * index : 2 * index + 2] for index, name in enumerate(self.sums)}

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.sums.items() if count}


class Objective(ABC):
    """A step's loss is the sum over its passes, divided by the count that they tallied under "loss"."""

    add_row: ClassVar[AddRow]  # reads a row of the data
    item: ClassVar[type[Item]]  # what a row becomes
    needs_answers: ClassVar[bool] = True  # whether every row must have one
    legend: ClassVar[str]  # for the item that a dry run shows
    options: ClassVar[tuple[str, ...]]  # the recipe's fields that it takes, of those that some objectives do not
    resume_keys: ClassVar[tuple[str, ...]] = ()  # those that are stored, so that a resumed run can tell of a change
    default_beta: ClassVar[float] = 0.0
    figures: tuple[str, ...] = ()  # what it tallies beside the loss
    shown: ClassVar[tuple[str, ...]] = ("loss",)  # those that are printed; the first tells the best step

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.beta = self.beta_of(setup.recipe)
        self.charted = self.shown[:1]

    @staticmethod  # noqa: B027
    def check(recipe: Recipe) -> None:
        """Refuse what it cannot do."""

    @staticmethod  # noqa: B027
    def check_items(items: list[Any], recipe: Recipe) -> None:
        """Likewise, once the data has been read."""

    @classmethod
    def beta_of(cls, recipe: Recipe) -> float:
        """It is 0 if the run has no reference model."""
        return cls.default_beta if recipe.beta is None else recipe.beta

    @staticmethod
    def default_rate(model: Decoder, recipe: Recipe) -> float:
        return 5e-5 if recipe.method == "lora" else 1e-6

    @staticmethod
    def find_reward(recipe: Recipe, function: Rewards | None, items: list[Any]) -> Reward | None:
        if function:
            raise ValueError(f"the objective {recipe.objective} takes no reward")
        return None

    @staticmethod
    def has_several_passes(recipe: Recipe) -> bool:
        """Whether a step may sum the gradients of several, even if no batch is split."""
        return recipe.grad_accum > 1

    @staticmethod
    def extra_bytes(weight: Tensor, recipe: Recipe) -> int:
        """What it holds for each value of a trained weight, beyond the gradient and the optimiser's state."""
        return 0

    @staticmethod
    def largest_batch(items: list[Any], recipe: Recipe) -> list[list[int]]:
        """The one that takes the most memory. For each part that cannot be split, the lengths of its sequences."""
        return heapq.nlargest(recipe.batch_size, map(lengths_of, items), key=sum)

    @staticmethod
    def sampling_cache(model: Decoder, items: list[Any], recipe: Recipe, device: torch.device) -> CacheSize:
        """Nothing, unless it samples from the model."""
        return CacheSize()

    def begin(self, steps: Iterable[list[Any]]) -> None:  # noqa: B027
        """Called before any weight changes or is restored, with the items of the first epoch and those held out."""

    def batches(self, items: list[Any], step: int, tally: Tally) -> list[Any]:
        """What this process is to give to `prepare`, a pass at a time. There is always at least one."""
        return self.setup.own_batches(items)

    @abstractmethod
    def prepare(self, batch: Any, tally: Tally) -> Pass:
        """Lay a batch out, and tally what the host knows of it, such as the figures' counts."""

    @abstractmethod
    def totals(self, inputs: Inputs) -> Totals:
        """The summed loss and figures of a pass. Only `inputs` may vary from call to call, and no value may be read."""

    def evaluate(self, items: list[Any], tally: Tally) -> None:
        self.score(self.setup.own_batches(items), tally)

    def score(self, batches: list[Any], tally: Tally) -> None:
        for batch in batches:
            prepared = self.prepare(batch, tally)
            with prepared.promised():
                tally.add_totals(self.totals(prepared.uploaded(self.setup.processes.device)))
