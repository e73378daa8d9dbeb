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
from ..passes import Inputs, Pass
from ..recipe import Recipe
from .objective import Objective, Setup, Tally, Totals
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
        is_lora = setup.recipe.method == "lora"
        # With LoRA the reference costs no memory. Without, its values are found beforehand, in place of a second model.
        self.reference = setup.processes.runnable(frozen_reference(setup.model)) if is_lora else None
        self.found: dict[int, Tensor] = {}  # on the host, by the id of each pair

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
                prepared = self._new_pass(batch)
                with prepared.promised():
                    logprobs = self._logprobs(setup.wrapped, prepared.uploaded(setup.processes.device))
                own |= zip(map(id, batch), logprobs, strict=False)
            others = torch.zeros(2, device=setup.processes.device)  # a later epoch may give a pair to any process
            pooled = setup.processes.summed(torch.stack([own.get(id(pair), others) for pair in pairs]))
            self.found |= zip(map(id, pairs), pooled.cpu(), strict=True)

    def prepare(self, batch: list[Pair], tally: Tally) -> Pass:
        for name in ("loss", "accuracy", "margin", "chosen_reward", "rejected_reward"):
            tally.add(name, 0.0, len(batch))
        tally.add("chosen_length", sum(labelled_tokens(pair.chosen) for pair in batch), len(batch))
        tally.add("rejected_length", sum(labelled_tokens(pair.rejected) for pair in batch), len(batch))
        tally.add("tokens", token_count(sequences_of(batch)))
        prepared = self._new_pass(batch)
        if self.reference is None:
            padding = [torch.zeros(2)] * (len(prepared.inputs["is_pair"]) - len(batch))
            prepared.inputs["reference"] = torch.stack([self.found[id(pair)] for pair in batch] + padding)
        return prepared

    def totals(self, inputs: Inputs) -> Totals:
        with torch.no_grad():
            reference = inputs["reference"] if self.reference is None else self._logprobs(self.reference, inputs)
        rewards = self.beta * (self._logprobs(self.setup.wrapped, inputs) - reference)  # 0 for the padding
        chosen, rejected = rewards.unbind(dim=1)
        margins = chosen - rejected
        loss = -(nn.functional.logsigmoid(margins) * inputs["is_pair"]).sum()
        return {
            "loss": loss,
            "accuracy": (margins > 0).sum(),
            "margin": margins.sum(),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
        }

    def _new_pass(self, pairs: list[Pair]) -> Pass:
        """A bucket has room for a whole batch of pairs."""
        prepared = self.setup.new_pass(sequences_of(pairs), shares_prefixes=True)
        lengths = [token_count(side) for pair in pairs for side in (pair.chosen, pair.rejected)]
        room = self.setup.recipe.batch_size if self.setup.is_bucketed else max(1, len(pairs))
        prepared.inputs["replies"] = prepared.layout.spread(([reply] * n for reply, n in enumerate(lengths)), -1)
        prepared.inputs["is_pair"] = torch.arange(room) < len(pairs)
        return prepared

    def _logprobs(self, model: nn.Module, inputs: Inputs) -> Tensor:
        """[pairs, 2]: of the whole chosen reply, and of the whole rejected one."""
        logprobs = self.setup.logprobs(model, inputs).flatten()
        replies = torch.arange(2 * len(inputs["is_pair"]), device=logprobs.device).view(-1, 2, 1)
        # A GPU would scatter the terms in any order, and the policy would not begin as the reference's equal.
        return logprobs.where(inputs["replies"].flatten() == replies, 0).sum(dim=2)
