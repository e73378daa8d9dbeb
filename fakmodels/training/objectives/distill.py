"""Distillation: at each token of an answer, the student learns the teacher's whole distribution over the next one.

A row's own answer is learnt by the forward KL (Hinton et al., 2015), which spreads the student over all that the
teacher might say. A row with no answer gets one from the student, so that it is corrected where it really goes
(Agarwal et al., 2024). That is learnt by the reverse KL, which punishes what the teacher would not say.

These are TRL's `DistillationTrainer` with a beta of 0 and of 1. The temperature divides both models' logits, and the
loss is not multiplied by its square.
"""

import heapq
from functools import partial

import torch
from torch import Tensor

from ... import ops
from ...data import Example, Prompt
from ...data.prompts import add_examples_or_prompt
from ...decoder import Decoder
from ...layers.linear import fusable_weight
from ..passes import Inputs, Pass, model_arguments, shared_prefixes
from ..recipe import Recipe
from ..rollouts import WHY_NOT_SHARDED, CacheSize, cache_size, draw_seeds, sample
from .objective import Objective, Setup, Tally, Totals
from .sft import Sft


class Sampled(Example):
    """A prompt with an answer that was sampled for it."""


class Distill(Objective):
    add_row = add_examples_or_prompt
    item = Example
    needs_answers = False
    legend = "with what is learnt between [[ and ]], unless the student is to answer it"
    resume_keys = ("divergence", "max_new_tokens", "temperature")
    options = ("completion_column", "teacher", "teacher_quantize", *resume_keys)
    figures = ("length", "cut_off")
    default_rate = staticmethod(Sft.default_rate)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert setup.teacher is not None
        self.teacher = setup.processes.runnable(setup.teacher)
        self.student = setup.wrapped if isinstance(setup.wrapped, Decoder) else setup.model  # whose head is gathered
        self.shares_prefixes = setup.model.model.can_share and self.teacher.model.can_share
        self.vocabulary = min(setup.model.spec.vocab_size, self.teacher.spec.vocab_size)  # the rest is padding
        self.held_out: list[list[Example]] | None = None

    @staticmethod
    def check(recipe: Recipe) -> None:
        if not recipe.teacher:
            raise ValueError("distill needs a model to learn from: give --teacher MODEL")

    @staticmethod
    def check_items(items: list[Example | Prompt], recipe: Recipe) -> None:
        if recipe.shard and any(isinstance(item, Prompt) for item in items):
            advice = "give every row an answer, or use replicas"
            raise ValueError(f"distill on rows with no answer cannot be sharded, since {WHY_NOT_SHARDED}: {advice}")

    @staticmethod
    def largest_batch(items: list[Example | Prompt], recipe: Recipe) -> list[list[int]]:
        lengths = (len(item.ids) + (recipe.max_new_tokens if isinstance(item, Prompt) else 0) for item in items)
        return [[length] for length in heapq.nlargest(recipe.batch_size, lengths)]

    @staticmethod
    def sampling_cache(
        model: Decoder, items: list[Example | Prompt], recipe: Recipe, device: torch.device
    ) -> CacheSize:
        prompts = [item for item in items if isinstance(item, Prompt)]
        return cache_size(model, prompts, recipe, device, group_size=1) if prompts else CacheSize()

    def batches(self, items: list[Example | Prompt], step: int, tally: Tally) -> list[list[Example]]:
        return self._answered_by(self.setup.model, items, f"step {step}", tally)

    def prepare(self, batch: list[Example], tally: Tally) -> Pass:
        tally.add_examples(batch)
        prepared = self.setup.new_pass(batch, shares_prefixes=self.shares_prefixes)
        chosen = self.setup.recipe.divergence
        reverse = ([chosen == "reverse" if chosen else isinstance(each, Sampled)] * len(each.ids) for each in batch)
        prepared.inputs["reverse"] = prepared.layout.spread(reverse, 0).bool()
        return prepared

    def totals(self, inputs: Inputs) -> Totals:
        arguments = model_arguments(inputs)
        labels = arguments.pop("labels")
        shared = shared_prefixes(inputs) or self.shares_prefixes
        with torch.no_grad():  # first, so that its activations are gone before the student's are kept
            teacher_hidden = self.teacher.model(**arguments, share_prefixes=shared)
        loss = partial(self._summed_divergence, teacher_hidden, inputs["reverse"])
        return {"loss": self.setup.wrapped(**arguments, labels=labels, share_prefixes=shared, loss=loss, num_items=1)}

    def evaluate(self, items: list[Example | Prompt], tally: Tally) -> None:
        """The teacher answers the prompts, once. The student's answers would change, and hide its progress in noise."""
        if self.held_out is None:
            self.held_out = self._answered_by(self.teacher, items, "held out", Tally(self.figures))
        self.score(self.held_out, tally)

    def _answered_by(
        self, model: Decoder, items: list[Example | Prompt], occasion: str, tally: Tally
    ) -> list[list[Example]]:
        """This process's passes."""
        setup = self.setup
        seeds = draw_seeds(items, 1, setup.recipe, occasion)
        batches = setup.own_batches(items)
        prompts = [item for batch in batches for item in batch if isinstance(item, Prompt)]
        answers = iter(self._answers(model, prompts, [seeds[id(each)] for each in prompts], tally) if prompts else ())
        answered = [[next(answers) if isinstance(item, Prompt) else item for item in batch] for batch in batches]
        return [batch[part] for batch in answered for part in setup.split(batch)]

    def _answers(self, model: Decoder, prompts: list[Prompt], seeds: list[list[int]], tally: Tally) -> list[Sampled]:
        setup = self.setup
        assert setup.tokenizer is not None
        padding = range(self.vocabulary, model.spec.vocab_size)
        settings = setup.recipe.temperature, setup.recipe, setup.cache_bytes
        with setup.scoring():
            groups = sample(model, setup.tokenizer, prompts, seeds, *settings, group_size=1, suppressed=padding)
        answers = [answer for (answer,) in groups]
        tally.add_answers(answers)
        return [Sampled(answer.example.ids, answer.example.labels) for answer in answers]

    def _summed_divergence(self, teacher_hidden: Tensor, reverse: Tensor, hidden: Tensor, targets: Tensor) -> Tensor:
        student, teacher = self.student, self.teacher
        temperature = self.setup.recipe.temperature
        mask = targets != ops.IGNORED
        head, teacher_head = fusable_weight(student.lm_head), fusable_weight(teacher.lm_head)
        if head is None or teacher_head is None:  # a head that is hooked or replaced must be called
            logits = student.logits_of(hidden), teacher.logits_of(teacher_hidden)
            log_q, log_p = ((each[..., : self.vocabulary].float() / temperature).log_softmax(-1) for each in logits)
            terms = torch.where(reverse[..., None], log_q.exp(), -log_p.exp()) * (log_q - log_p)
            return terms.sum(dim=-1).masked_fill(~mask, 0).sum()
        return ops.linear_kl(
            hidden,
            head,
            teacher_hidden,
            teacher_head,
            mask=mask,
            reverse=reverse,
            temperature=temperature,
            softcap=student.spec.logit_softcap,
            teacher_softcap=teacher.spec.logit_softcap,
            reduction="sum",
        )
