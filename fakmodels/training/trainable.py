"""Makes a model ready to train: which weights learn, where they lie, and how much a pass may hold."""

import logging
from typing import NamedTuple

import torch
from torch import nn

from .. import ops
from ..checkpoint.packing import formats_held
from ..data import Item
from ..decoder import Decoder
from ..layers.lora import LoRA
from ..layers.matrices import host_modules
from ..lora import add_lora, has_adapter
from .distributed import Processes
from .memory import estimate, may_split
from .recipe import Recipe
from .run_settings import RunSettings

log = logging.getLogger("fakmodels")


class Budget(NamedTuple):
    """None stands for no bound."""

    pass_tokens: int | None = None
    cache_bytes: int | None = None  # for sampling


def make_ready(
    model: Decoder,
    teacher: Decoder | None,
    examples: list[Item],
    recipe: Recipe,
    settings: RunSettings,
    processes: Processes,
    resumes: bool,
) -> Budget:
    had_adapter = has_adapter(model)
    mark_trainable(model, recipe)
    if settings.steps == 0:
        return Budget()
    if had_adapter:
        log.info("Training the model's adapter further, with its own rank, alpha, targets and dropout")
    if recipe.method == "full":
        model.retrained = True

    memory = estimate(model, examples, recipe, processes.device, teacher, processes.count)
    cache_bytes, room = memory.divide(processes.device)
    room = processes.least(room)
    # Other passes would round in another way, so a resumed run keeps its own. Checkpointing changes no result.
    pass_tokens = settings.pass_tokens if may_split(model, recipe) else None
    least_tokens = (pass_tokens or memory.tokens) if resumes else memory.least_tokens
    checkpointing = recipe.activation_checkpointing == "on"
    if recipe.activation_checkpointing == "auto":
        is_short = memory.tokens_that_fit(room, checkpointing=False) < min(least_tokens, memory.tokens)
        checkpointing = model.model.checkpointing or is_short
    model.checkpoint_activations(checkpointing)
    if not resumes and (most := max(least_tokens, memory.tokens_that_fit(room, checkpointing))) < memory.tokens:
        pass_tokens = most

    if not processes.shards_state:  # sharding makes copies of its own
        model.train()  # copies the trained weights out of their file's mapping, before the optimiser takes its memory
    trained = trained_parameters(model).values()
    log.info(
        "Training %s weights on %s for %s steps%s%s",
        f"{sum(parameter.numel() for parameter in trained):,}",
        processes,
        f"{settings.steps:,}",
        f", in passes of up to {pass_tokens:,} tokens" if pass_tokens else "",
        ", with activation checkpointing" if checkpointing else "",
    )
    return Budget(pass_tokens, cache_bytes)


def mark_trainable(model: Decoder, recipe: Recipe) -> None:
    """An adapter that the model has already is trained further, in place of a new one."""
    if recipe.method == "full":
        _check_fully_trainable(model)
        model.requires_grad_(True)
    elif has_adapter(model):
        for module in model.modules():
            module.requires_grad_(isinstance(module, LoRA))
    else:
        add_lora(model, rank=recipe.rank, alpha=recipe.alpha, targets=recipe.targets, dropout=recipe.dropout)
    for module in model.modules():
        if getattr(module, "gets_no_gradient", False):  # as an indexer, which weight decay alone would wear away
            module.requires_grad_(False)
    if recipe.method == "full" and not ops.is_host(model.device):
        for path, module in host_modules(model).items():
            if recipe.shard:
                raise ValueError(f"{path} stays on the host, so a sharded run on GPUs can train only an adapter")
            log.warning("%s stays on the host, where it is not trained", path)
            module.requires_grad_(False)
    if not trained_parameters(model):
        raise ValueError("the loss gives no gradient to any of the adapter's targets")


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _check_fully_trainable(model: Decoder) -> None:
    if has_adapter(model):
        raise ValueError("full fine-tuning takes no adapter: merge it first, with `fakmodels export`")
    if formats_held(model):
        raise ValueError("quantised weights cannot be fully fine-tuned: use LoRA, or the unquantised model")
    if model.dtype == torch.float16:
        raise ValueError("float16 weights cannot be fully fine-tuned: choose the dtype bfloat16 or float32")
