"""The work of `fakmodels train`: a run, or its plan, or only its held-out loss."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import torch

from ..checkpoint.architecture import Architecture
from ..checkpoint.building import meta_model, random_model
from ..checkpoint.loading import find_architecture, load
from ..checkpoint.sharding import Sharding
from ..data import labelled_tokens, sequences_of, show, token_count
from ..data.recorded import with_recorded_columns
from ..data.sources import Source
from ..decoder import Decoder
from ..origin import Usage
from ..training.distributed import launched_count, leave_process_group, process_device
from ..training.init_model import fitted_to, is_config_only
from ..training.memory import estimate
from ..training.objectives import objective_of
from ..training.order import Order
from ..training.recipe import Recipe
from ..training.run import ModelSource, run_training
from ..training.run_dir import RunFolder
from ..training.splits import columns_of, prepare
from ..training.teacher import find_teacher
from ..training.trainable import mark_trainable, trained_parameters
from ..utils.devices import free_memory, gibibytes
from .train_options import Options

log = logging.getLogger("fakmodels")


def run_job(options: Options) -> None:
    if not _is_first_process():
        log.setLevel(logging.ERROR)
    recipe = options.as_recipe()
    architecture, source = _find_model(options, recipe.seed)
    if _from_scratch(options):
        recipe = replace(recipe, method="full")

    if options.dry_run:
        _show_plan(options, recipe, architecture, source)
    elif options.eval_only:
        _show_held_out(options, recipe, source)
    else:
        folder = RunFolder(str(options.output), options.resume, options.overwrite)
        run_training(source, options.data, options.eval_data, recipe, folder)
    leave_process_group()


def _is_first_process() -> bool:
    """Under `accelerate launch`, it speaks for all."""
    return os.environ.get("RANK", "0") == "0"


def _from_scratch(options: Options) -> bool:
    return options.from_scratch or is_config_only(options.model)


def _find_model(options: Options, seed: int) -> tuple[Architecture, ModelSource]:
    """All that can be known of the model without its weights."""
    device = process_device(options.device)
    from_scratch = _from_scratch(options)
    if is_config_only(options.model) and not options.tokenizer:
        raise ValueError(
            f"{options.model} has no weights or tokenizer: to train it from scratch, add --tokenizer MODEL"
        )
    if from_scratch and (options.adapter or options.quantize):
        raise ValueError("training from scratch takes no --adapter or --quantize")
    architecture = find_architecture(options.model, options.revision, options.adapter)
    tokenizer = options.load_tokenizer()
    if from_scratch:
        log.info("Starting from random weights, and training all of them")
        architecture = fitted_to(tokenizer, architecture)

    def load_model(sharding: Sharding | None) -> Decoder:
        if from_scratch:
            torch.manual_seed(seed)
            model = random_model(architecture, dtype=options.dtype, sharding=sharding)
            return model if sharding else model.to(device)
        how = device, options.dtype, options.quantize, options.adapter
        return load(options.model, *how, revision=options.revision, sharding=sharding)

    config_folder = Path(options.model).parent if options.model.lower().endswith(".json") else None
    return architecture, ModelSource(
        spec=architecture.spec,
        device=device,
        folders=[options.model, options.adapter, options.tokenizer, config_folder],
        load=load_model,
        tokenizer=tokenizer,
        is_own_tokenizer=not options.tokenizer and not from_scratch,  # random weights have none
    )


def _show_held_out(options: Options, recipe: Recipe, source: ModelSource) -> None:
    """A run of no steps. An adapter of the least rank costs next to nothing, and changes no answer."""
    model = source.load(None)
    source = replace(source, load=lambda sharding: model)
    recipe = _as_trained(recipe, model.origin.usage, options.eval_data or options.data or ())
    recipe = replace(
        recipe, steps=0, epochs=None, method="lora", rank=1, targets=(), shard=False, trackers=(), patience=None
    )
    (line,) = run_training(source, options.data, options.eval_data, recipe, None, progress=False).held_out
    if _is_first_process():
        print("held-out", ", ".join(f"{name} {line[name]:.4f}" for name in objective_of(recipe).shown))


def _as_trained(recipe: Recipe, usage: Usage, data: Source) -> Recipe:
    """The run that made the model says how the data is read, where no flag does."""
    given = replace(columns_of(recipe), needs_answer=False)
    columns = with_recorded_columns(given, usage, data, has_reward=bool(recipe.reward))
    if recipe.thinking is None and usage.thinking is not None:
        recipe = replace(recipe, thinking="on" if usage.thinking else "off")
    parses = recipe.parse_special_tokens or bool(usage.parse_special_tokens)
    return replace(recipe, parse_special_tokens=parses, **columns.as_options())


def _show_plan(options: Options, recipe: Recipe, architecture: Architecture, source: ModelSource) -> None:
    examples, held_out, *_ = prepare(options.data, options.eval_data, recipe, source.spec, source.tokenizer)
    objective = objective_of(recipe)
    objective.find_reward(recipe, None, examples + held_out)
    dtype = options.dtype or ("float32" if _from_scratch(options) else None)
    model = meta_model(architecture, dtype, options.quantize)
    teacher = find_teacher(recipe, source.spec, source.tokenizer, torch.device("meta"))
    mark_trainable(model, recipe)
    trained = sum(parameter.numel() for parameter in trained_parameters(model).values())
    processes = launched_count()
    if recipe.shard and processes == 1:  # plan for the launch that is yet to come
        processes = max(2, torch.cuda.device_count())
    order = Order(examples, recipe, processes)
    device = source.device

    noun = objective.item.__name__.lower()
    print(f"The first {noun}, {objective.legend}:\n")
    assert source.tokenizer is not None
    for sequence in examples[0].sequences:
        print(show(sequence, source.tokenizer), end="\n\n")
    for title, part in (("Training", examples), ("Held out", held_out)):
        sequences = sequences_of(part)
        tokens = f"{token_count(sequences):,} tokens ({labelled_tokens(sequences):,} labelled)"
        print(f"{title}: {len(part):,} {noun}s, {tokens}")
    print(f"Plan: {order.steps:,} steps of {order.per_step:,} {noun}s, training {trained:,} weights")
    memory = estimate(model, examples, recipe, device, teacher, processes)
    print(f"Memory: {memory}; {device} has {gibibytes(free_memory(device))} free")
