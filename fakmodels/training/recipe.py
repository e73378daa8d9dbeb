"""How to train. Each field is also a flag of `train.py` and a key of a recipe file."""

import math
from dataclasses import dataclass
from typing import Literal

_COUNTS = ("rank", "steps", "batch_size", "grad_accum", "eval_every", "save_every")
_RANGES = {  # the least value, and the first that is too large
    **dict.fromkeys(_COUNTS, (1, 2**31)),
    **dict.fromkeys(("dropout", "eval_fraction", "warmup"), (0, 1)),
    **dict.fromkeys(("lr", "weight_decay", "clip_norm", "router_loss_weight"), (0, math.inf)),
    **dict.fromkeys(("alpha", "epochs"), (1e-9, 2**31)),
    "max_length": (2, 2**31),
    "seed": (0, 2**63),
}
_CHOICES = {
    "method": ("lora", "full"),
    "schedule": ("cosine", "linear", "constant"),
    "activation_checkpointing": ("auto", "on", "off"),
}


@dataclass(kw_only=True)
class Recipe:
    """The settings of a training run. The defaults give a good adapter."""

    method: Literal["lora", "full"] = "lora"
    """Train a LoRA adapter, or every weight."""
    rank: int = 16
    """LoRA's rank."""
    alpha: float | None = None
    """LoRA's scale is alpha / rank. By default twice the rank."""
    targets: tuple[str, ...] = ()
    """Parts of names, such as q_proj, self_attn or experts. By default every projection and expert."""
    dropout: float = 0.0
    """On the adapters' inputs."""
    lr: float | None = None
    """AdamW's peak rate. By default 3e-4 for LoRA, 2e-5 for full fine-tuning and 1e-3 from random weights."""
    steps: int | None = None
    """Optimiser steps, in place of epochs."""
    epochs: float | None = None
    """Passes over the data. By default 3."""
    batch_size: int = 4
    """Examples per forward pass, in each process."""
    grad_accum: int = 1
    """Forward passes per optimiser step."""
    max_length: int | None = None
    """Tokens per example. By default 2,048, or the model's context if that is shorter."""
    packing: bool = True
    """Lay a batch's examples end to end instead of padding them. The result is the same."""
    warmup: float = 0.05
    """The share of the steps over which the rate rises."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate then falls."""
    weight_decay: float = 0.0
    """On matrices, not on norms or biases."""
    clip_norm: float = 1.0
    """The largest gradient norm; 0 for no clipping."""
    router_loss_weight: float = 0.0
    """Of the loss that balances a mixture's experts."""
    activation_checkpointing: Literal["auto", "on", "off"] = "auto"
    """Run each layer again in the backward pass, to save memory. auto does so if memory looks short."""
    mixed_precision: bool = False
    """On a GPU, multiply float32 weights in bfloat16."""
    shard: bool = False
    """Under `accelerate launch`, split a full fine-tune's weights between the processes (FSDP2)."""
    eval_fraction: float | None = None
    """The share of the data to hold out. By default a tenth, up to 100 examples."""
    eval_every: int | None = None
    """Steps between held-out losses. By default a quarter of the run, and at least 10."""
    save_every: int | None = None
    """Steps between checkpoints. By default one is written every five minutes."""
    trackers: tuple[str, ...] = ()
    """accelerate's trackers to log to, such as tensorboard or wandb."""
    seed: int = 0
    """Of the new weights, the held-out part, the order of the data and dropout."""

    def __post_init__(self) -> None:
        for name, (least, beyond) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not least <= value < beyond:
                lower = "above 0" if 0 < least < 1 else f"at least {least}"
                upper = "finite" if beyond == math.inf else f"below {beyond:,}"
                raise ValueError(f"{name} must be {lower} and {upper}, not {value}")
        for name in (*_COUNTS, "max_length", "seed"):
            if not isinstance(value := getattr(self, name), int | None):
                raise ValueError(f"{name} must be a whole number, not {value!r}")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        if self.steps is not None and self.epochs is not None:
            raise ValueError("give steps or epochs, not both")
        if self.shard and self.method != "full":
            raise ValueError("only full fine-tuning can be sharded")


def rate_factor(recipe: Recipe, step: int, steps: int) -> float:
    """The share of the peak rate at a step, counted from 1. Neither the first step nor the last gets zero."""
    rising = math.ceil(recipe.warmup * steps)
    if step <= rising:
        return step / rising
    done = (step - 1 - rising) / (steps - rising)
    return {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[recipe.schedule]
