"""Supervised fine-tuning: the cross-entropy of the labelled tokens."""

from ...data import Example
from ...data.dataset import add_examples
from ...decoder import Decoder
from ..passes import Inputs, Pass
from ..recipe import Recipe
from .objective import Objective, Tally, Totals


class Sft(Objective):
    add_row = add_examples
    item = Example
    legend = "with what is learnt between [[ and ]]"
    options = ("completion_column", "router_loss_weight")
    resume_keys = ("router_loss_weight",)

    @staticmethod
    def default_rate(model: Decoder, recipe: Recipe) -> float:
        if recipe.method == "lora":
            return 3e-4
        is_pretrained = model.origin.source is not None
        return 2e-5 if is_pretrained else 1e-3

    def prepare(self, batch: list[Example], tally: Tally) -> Pass:
        tally.add_examples(batch)
        return self.setup.new_pass(batch, is_masked=self.setup.recipe.router_loss_weight > 0)

    def totals(self, inputs: Inputs) -> Totals:
        setup = self.setup
        router_loss_weight = setup.recipe.router_loss_weight if setup.wrapped.training else 0.0
        return {"loss": setup.wrapped(**inputs, num_items=1, router_loss_weight=router_loss_weight)}  # the sum
