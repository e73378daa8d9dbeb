"""Direct preference optimisation (Rafailov et al., 2023).

A reply's reward is beta * (its log-probability under the policy - that under the reference). A pair's loss is
-log sigmoid(the chosen reply's reward - the rejected one's).
"""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ...data import Pair, labelled_tokens, sequences_of, token_count
from ...data.pairs import add_pair
from ..recipe import Recipe
from .objective import Objective, Setup, Tally
from .reference import frozen_reference

log = logging.getLogger("fakmodels")


class Dpo(Objective):
    add_row = add_pair
    item = Pair
    legend = "chosen and then rejected, with what is compared between [[ and ]]"
    options = ("beta",)
    default_beta = 0.1
    figures = ("accuracy", "margin", "chosen_reward", "rejected_reward", "chosen_length", "rejected_length")
    shown = ("loss", "accuracy", "margin")

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # With LoRA the reference costs no memory. Without, its values are found beforehand, in place of a second model.
        self.reference = frozen_reference(setup.model) if setup.recipe.method == "lora" else None
        self.found: dict[int, Tensor] = {}  # by the id of each pair

    @staticmethod
    def check(recipe: Recipe) -> None:
        if recipe.beta == 0:
            raise ValueError("dpo needs a beta above 0")
        if recipe.steps == 0:
            raise ValueError("until a step is taken, dpo's loss is ln 2 for any model: `fakmodels eval` scores pairs")

    def begin(self, steps: Iterable[list[Pair]]) -> None:
        if self.reference is not None:
            return
        log.info("Finding the reference's log-probabilities")
        setup = self.setup
        for pairs in steps:
            own: dict[int, Tensor] = {}
            for batch in setup.own_batches(pairs):
                own |= zip(map(id, batch), self._logprobs(setup.wrapped, batch), strict=True)
            others = torch.zeros(2, device=setup.processes.device)  # a later epoch may give a pair to any process
            pooled = setup.processes.summed(torch.stack([own.get(id(pair), others) for pair in pairs]))
            self.found |= zip(map(id, pairs), pooled, strict=True)

    def loss(self, batch: list[Pair], tally: Tally) -> Tensor:
        reference = self._reference_logprobs(batch)
        rewards = self.beta * (self._logprobs(self.setup.wrapped, batch) - reference)
        chosen, rejected = rewards.unbind(dim=1)
        margins = chosen - rejected
        loss = -nn.functional.logsigmoid(margins).sum()

        pairs = len(batch)
        tally.add("loss", loss, pairs)
        tally.add("accuracy", margins > 0, pairs)
        tally.add("margin", margins, pairs)
        tally.add("chosen_reward", chosen, pairs)
        tally.add("rejected_reward", rejected, pairs)
        tally.add("chosen_length", sum(labelled_tokens(pair.chosen) for pair in batch), pairs)
        tally.add("rejected_length", sum(labelled_tokens(pair.rejected) for pair in batch), pairs)
        tally.add("tokens", token_count(sequences_of(batch)))
        return loss

    @torch.no_grad()
    def _reference_logprobs(self, pairs: list[Pair]) -> Tensor:
        if not pairs:
            return torch.zeros(0, 2, device=self.setup.processes.device)
        if self.reference is None:
            return torch.stack([self.found[id(pair)] for pair in pairs])
        return self._logprobs(self.reference, pairs)

    def _logprobs(self, model: nn.Module, pairs: list[Pair]) -> Tensor:
        """[pairs, 2]: of the whole chosen reply, and of the whole rejected one."""
        logprobs = self.setup.logprobs(model, sequences_of(pairs))
        lengths = [token_count(side) for pair in pairs for side in (pair.chosen, pair.rejected)]
        if not pairs:  # it must still take part in the backward pass
            return logprobs.view(0, 2)
        return torch.stack([reply.sum() for reply in logprobs.split(lengths)]).view(-1, 2)
