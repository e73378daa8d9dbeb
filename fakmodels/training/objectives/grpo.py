"""Group relative policy optimisation (Shao et al., 2024).

The model answers each prompt several times. An answer's advantage is how many standard deviations its reward lies above
its group's mean. Each token's loss is -advantage * ratio, plus beta times an estimate of the KL from the reference.
Every sample is used for one step, so the ratio of the policy to the sampler is 1, needs no clipping, and only carries
the gradient. The step's loss is the mean over all of its answers' tokens.
"""

import logging
from statistics import fmean, stdev
from typing import NamedTuple

import torch
from torch import Tensor

from ...data import Example, Prompt, labelled_tokens
from ...data.prompts import add_prompt
from ...data.rewards import Reward, RewardError, Rewards
from ...decoder import Decoder
from ...ops import IGNORED
from ..passes import Inputs, Pass
from ..recipe import Recipe
from ..rollouts import WHY_NOT_SHARDED, Answer, CacheSize, cache_size, draw_seeds, sample
from .objective import Objective, Setup, Tally, Totals
from .reference import frozen_reference

log = logging.getLogger("fakmodels")
_PATIENCE = 20  # groups in a row with equal rewards, after which the user is told
_LEAST_SPREAD = 1e-4  # added to a group's standard deviation


class Group(NamedTuple):
    examples: list[Example]
    advantages: list[float]


class Grpo(Objective):
    add_row = add_prompt
    item = Prompt
    needs_answers = False
    legend = "as the model will read it"
    resume_keys = ("group_size", "max_new_tokens", "temperature")
    options = ("completion_column", "beta", "reward", "reward_weight", "trl_rewards", *resume_keys)
    figures: tuple[str, ...] = ("reward", "reward_std", "length", "cut_off", "kl")
    shown = ("reward", "length")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.reference = frozen_reference(setup.model) if self.beta else None
        self.idle_groups = 0
        if setup.reward and len(setup.reward.names) > 1:
            parts = [f"reward/{name}" for name in setup.reward.names]
            self.figures = (*self.figures, *parts)
            self.charted = (*self.charted, *parts)

    @staticmethod
    def check(recipe: Recipe) -> None:
        if recipe.shard:
            raise ValueError(f"grpo cannot be sharded, since {WHY_NOT_SHARDED}: use replicas")

    @staticmethod
    def find_reward(recipe: Recipe, function: Rewards | None, items: list[Prompt]) -> Reward:
        given = function or recipe.reward
        if not given:
            raise ValueError("grpo needs a reward function: give --reward FILE.py:NAME")
        return Reward(given, items, recipe.reward_weight, recipe.trl_rewards)

    @staticmethod
    def has_several_passes(recipe: Recipe) -> bool:
        return True

    @staticmethod
    def extra_bytes(weight: Tensor, recipe: Recipe) -> int:
        return weight.element_size() if recipe.beta else 0  # the reference

    @staticmethod
    def largest_batch(items: list[Prompt], recipe: Recipe) -> list[list[int]]:
        return [[max(len(prompt.ids) for prompt in items) + recipe.max_new_tokens]] * recipe.group_size

    @staticmethod
    def sampling_cache(model: Decoder, items: list[Prompt], recipe: Recipe, device: torch.device) -> CacheSize:
        return cache_size(model, items, recipe, device)

    def batches(self, items: list[Prompt], step: int, tally: Tally) -> list[Group]:
        """A pass for each group, if it fits. Without the KL, one whose rewards are all equal needs none."""
        recipe = self.setup.recipe
        seeds = draw_seeds(items, recipe.group_size, recipe, f"step {step}")
        with self.setup.scoring():
            rewarded = self._rewarded(items, seeds, recipe.temperature, tally)
        groups = []
        for answers, rewards in rewarded:
            examples = [answer.example for answer in answers]
            given = [each for each in rewards if each is not None] or [0.0]  # an answer with none has no advantage
            spread = stdev(given) if len(given) > 1 else 0.0
            self._note_spread(spread, given[0])
            tally.add("reward_std", spread, 1)
            tally.add_examples(examples)
            if spread > 0 or self.reference is not None:
                leads = [0.0 if each is None else each - fmean(given) for each in rewards]
                advantages = [lead / (spread + _LEAST_SPREAD) for lead in leads]
                groups += [Group(examples[part], advantages[part]) for part in self.setup.split(examples)]
        return groups or [Group([], [])]

    def prepare(self, batch: Group, tally: Tally) -> Pass:
        prepared = self.setup.new_pass(batch.examples, shares_prefixes=True)
        advantages = (
            [0.0 if label == IGNORED else advantage for label in example.labels]
            for example, advantage in zip(batch.examples, batch.advantages, strict=True)
        )
        prepared.inputs["advantages"] = prepared.layout.spread(advantages, 0.0).float()
        if self.reference is not None:
            tally.add("kl", 0.0, labelled_tokens(batch.examples))
        return prepared

    def totals(self, inputs: Inputs) -> Totals:
        setup = self.setup
        logprobs = setup.logprobs(setup.wrapped, inputs, setup.recipe.temperature)
        ratio = (logprobs - logprobs.detach()).exp()
        losses = -inputs["advantages"]
        if self.reference is None:
            return {"loss": (ratio * losses).sum()}
        with torch.no_grad():
            reference = setup.logprobs(self.reference, inputs, setup.recipe.temperature)
        difference = reference - logprobs  # 0 in the prompt and the padding, where both are
        kl = difference.exp() - difference - 1
        return {"loss": (ratio * (losses + self.beta * kl)).sum(), "kl": kl.sum()}

    def evaluate(self, items: list[Prompt], tally: Tally) -> None:
        """One greedy answer to each prompt."""
        self._rewarded(items, {id(prompt): [0] for prompt in items}, 0.0, tally)

    def _note_spread(self, spread: float, reward: float) -> None:
        self.idle_groups = 0 if spread else self.idle_groups + 1
        if self.idle_groups == _PATIENCE:
            message = "In each of the last %d groups all answers got the same reward (lately %g), which teaches nothing"
            log.warning(message, _PATIENCE, reward)

    def _rewarded(
        self, items: list[Prompt], seeds: dict[int, list[int]], temperature: float, tally: Tally
    ) -> list[tuple[list[Answer], list[float | None]]]:
        """For each of this process's prompts, an answer for each of its seeds, and their rewards."""
        setup = self.setup
        assert setup.reward is not None and setup.tokenizer is not None
        prompts = [prompt for batch in setup.own_batches(items) for prompt in batch]
        own_seeds = [seeds[id(prompt)] for prompt in prompts]
        groups = sample(setup.model, setup.tokenizer, prompts, own_seeds, temperature, setup.recipe, setup.cache_bytes)
        rewarded = []
        with setup.processes.failing_together(RewardError):
            for prompt, answers in zip(prompts, groups, strict=True):
                written = [answer.example.ids[len(prompt.ids) :] for answer in answers]
                scores = setup.reward.of(prompt, [answer.text for answer in answers], written)
                for score in scores:
                    if score.total is not None:
                        tally.add("reward", score.total, 1)
                    for name, part in score.parts.items():
                        tally.add(f"reward/{name}", part, 1)
                tally.add_answers(answers)
                rewarded.append((answers, [score.total for score in scores]))
        return rewarded
