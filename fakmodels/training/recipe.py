"""How to train. Each field is also a flag of `train.py` and a key of a recipe file."""

import math
import os
from dataclasses import dataclass
from typing import Annotated, Literal

from ..utils.validation import Count, MustBe, Names, Positive, WholeNumber, as_targets, check_fields

Length = Annotated[int, MustBe("at least 2 and a whole number below 2**31", ge=2, lt=2**31)]
Share = Annotated[float, MustBe("at least 0 and below 1", ge=0, lt=1)]
NonNegative = Annotated[float, MustBe("at least 0 and finite", ge=0, allow_inf_nan=False)]


@dataclass(kw_only=True)
class Recipe:
    """The settings of a training run. The defaults give a good adapter."""

    method: Literal["lora", "full"] = "lora"
    """Train a LoRA adapter, or every weight."""
    objective: Literal["sft", "dpo", "grpo", "distill"] = "sft"
    """Learn from answers (sft), chosen and rejected ones (dpo), rewards for its own (grpo), or a teacher (distill)."""
    rank: Count = 16
    """LoRA's rank."""
    alpha: Positive | None = None
    """LoRA's scale is alpha / rank. By default twice the rank."""
    targets: tuple[str, ...] = ()
    """The modules that get LoRA, such as q_proj, self_attn or experts. By default every projection and expert."""
    dropout: Share = 0.0
    """Dropout on LoRA's inputs."""
    lr: NonNegative | None = None
    """The peak learning rate. By default 3e-4 for LoRA and 2e-5 for full; with dpo and grpo, 5e-5 and 1e-6."""
    steps: WholeNumber | None = None
    """Optimiser steps, in place of epochs."""
    epochs: Positive | None = None
    """Passes over the data. By default 3."""
    batch_size: Count = 4
    """Examples, pairs or grpo's prompts per batch, in each process. A batch that does not fit in memory is split."""
    grad_accum: Count = 1
    """Batches per optimiser step."""
    max_length: Length | None = None
    """The most tokens in an example. By default 2048, or the model's context if that is shorter."""
    prompt_column: str | None = None
    """The column of prompts, unless it has a usual name such as prompt or question."""
    prompt_template: str | None = None
    """A prompt made of any columns, such as "{Subject}: {Body}", in place of one column."""
    system: str | None = None
    """A system prompt, for the chats that have none. The trained model is given it too."""
    completion_column: Names = None
    """The column of answers to learn, unless it has a usual name such as answer. Several make one JSON object."""
    parse_special_tokens: bool = False
    """Read a special token's string in the data, such as <|im_end|>, as that token and not as plain text."""
    packing: bool = True
    """Lay a batch's examples end to end instead of padding them. The result is the same."""
    warmup: Share = 0.05
    """The share of the steps over which the learning rate rises."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warmup."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay. It applies to matrices, and not to norms or biases."""
    clip_norm: NonNegative = 1.0
    """The largest gradient norm; 0 for no clipping."""
    router_loss_weight: NonNegative = 0.0
    """The weight of the load-balancing loss, in a mixture of experts."""
    beta: NonNegative | None = None
    """How firmly dpo and grpo hold the model to what it was. By default 0.1 for dpo and 0 for grpo."""
    reward: Names = None
    """For grpo: FILE.py:NAME, a function from `completions` and the rows' columns to numbers. Several are added up."""
    reward_weight: float | tuple[float, ...] | None = None
    """For grpo: one for each reward, in their order. By default 1."""
    trl_rewards: bool = False
    """For grpo: the rewards were written for TRL, and take each prompt and completion as a list of messages."""
    group_size: Length = 8
    """For grpo: the answers that are sampled for each prompt."""
    max_new_tokens: Count = 256
    """For grpo and distill: the longest answer that is sampled."""
    temperature: Positive = 1.0
    """For grpo and distill: the temperature at which answers are sampled, and at which the models are compared."""
    teacher: str | None = None
    """For distill: the model to learn from, named as --model is. It must have the student's tokenizer."""
    teacher_quantize: Literal["int8", "int4", "fp8", "none"] | None = None
    """For distill: quantise the teacher's weights as they load."""
    divergence: Literal["forward", "reverse"] | None = None
    """For distill: which KL is the loss. By default forward on the rows' answers, and reverse on the student's own."""
    thinking: Literal["on", "off"] | None = None
    """Prompt a model that can think before it answers to do so, or not to."""
    activation_checkpointing: Literal["auto", "on", "off"] = "auto"
    """Run each layer again in the backward pass, to save memory. auto does so if to split batches is not enough."""
    precision: Literal["fast", "exact"] | None = None
    """Whether a CPU's matmuls may round their inputs to suit the weights. By default fast, or a resumed run's own."""
    mixed_precision: bool = False
    """On a GPU, multiply float32 weights in bfloat16."""
    shard: bool = False
    """Under `accelerate launch`, split the model's weights, and a teacher's, between the processes (FSDP2)."""
    eval_fraction: Share | None = None
    """The share of the data to hold out. By default a tenth, up to 100 examples."""
    eval_every: Count | None = None
    """Steps between held-out losses. By default a quarter of the run, or a twentieth with patience; at least 10."""
    keep: Literal["best", "last"] = "best"
    """The result: the weights of the step with the best held-out loss or reward, or those of the last step."""
    patience: Count | None = None
    """Stop once this many held-out figures in a row have not improved on the best."""
    save_every: Count | None = None
    """Steps between checkpoints. By default one is written every five minutes."""
    trackers: tuple[str, ...] = ()
    """accelerate's trackers to log to, such as tensorboard or wandb."""
    seed: WholeNumber = 0
    """Seeds the new weights, the held-out part, the order of the data and dropout."""

    def __post_init__(self) -> None:
        self.targets = as_targets(self.targets)
        if isinstance(self.teacher, os.PathLike):
            self.teacher = os.fspath(self.teacher)
        check_fields(self)
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give steps or epochs, not both")


def rate_factor(recipe: Recipe, step: int, steps: int) -> float:
    """The share of the peak rate at a step, counted from 1. Neither the first step nor the last gets zero."""
    rising = math.ceil(recipe.warmup * steps)
    if step <= rising:
        return step / rising
    done = (step - 1 - rising) / (steps - rising)
    if recipe.schedule == "cosine":
        return (1 + math.cos(math.pi * done)) / 2
    return 1 - done if recipe.schedule == "linear" else 1.0
