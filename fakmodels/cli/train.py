"""`fakmodels train`."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_type_hints

from ..training.recipe import Recipe
from ..utils.validation import Names, refuse_unknown, validated
from .options import ModelOptions, parse_options

if TYPE_CHECKING:
    from ..checkpoint.architecture import Architecture
    from ..checkpoint.sharding import Sharding
    from ..data.sources import Source
    from ..decoder import Decoder
    from ..origin import Usage
    from ..training.run import ModelSource

log = logging.getLogger("fakmodels")
# A flag of a pair drops both from a recipe file.
_ALTERNATIVES = (("steps", "epochs"), ("eval_data", "eval_fraction"), ("prompt_column", "prompt_template"))


@dataclass(kw_only=True)
class Job:
    data: Names = None
    """One or more workbooks, folders, JSONL, JSON, CSV, text or Parquet files, or hf:OWNER/NAME on the hub."""
    output: str | None = None
    """The folder for the adapter or model, its metrics and its checkpoint."""
    recipe: str | None = None
    """A TOML file of these options, or the name of one in configs/recipes. Flags override it."""
    eval_data: Names = None
    """Held-out data, in place of a share of the training data."""
    from_scratch: bool = False
    """Train every weight, from random ones. A config file that names no weights implies it."""
    eval_only: bool = False
    """Print the loss or reward on the held-out part of --data, or on all of --eval-data, and train nothing."""
    dry_run: bool = False
    """Show an example, the token counts and a memory estimate, and load no weights."""
    resume: bool = False
    """Continue from the output folder's checkpoint."""
    overwrite: bool = False
    """Replace the run or model in an output folder that is not empty. Other files there are kept."""


@dataclass(kw_only=True)
class Options(Recipe, Job, ModelOptions):
    """Fine-tune a model. `--model M --data FILE --output DIR` is enough."""

    model: str = ""
    """A name from `fakmodels models`, a hub id, a model's or an adapter's folder, a GGUF file, or a config file."""

    def __post_init__(self) -> None:
        """Checked later, as a Recipe: a flag and a file's key may clash until the flag has won."""


def parse(arguments: Sequence[str]) -> Options:
    flags = parse_options(Options, "train", arguments)
    if flags.recipe is None:
        return flags
    settings = _read_recipe(flags.recipe)
    for alternatives in _ALTERNATIVES:
        if any(getattr(flags, name) is not None for name in alternatives):
            settings = {key: value for key, value in settings.items() if key not in alternatives}
    return parse_options(Options, "train", arguments, default=Options(**settings))


def _read_recipe(name: str) -> dict[str, Any]:
    """A recipe file's settings, by the names of the fields of `Options`."""
    from ..checkpoint.sources.catalog import CONFIGS
    from ..utils.files import read_settings

    shipped = {path.stem: path for path in sorted((CONFIGS / "recipes").glob("*.toml"))}
    path = shipped.get(name.lower(), Path(name).expanduser())
    if not path.is_file() or path.suffix.lower() != ".toml":
        raise FileNotFoundError(f"the recipe {name} is neither a .toml file nor one of {', '.join(shipped)}")
    kinds = get_type_hints(Options)
    del kinds["recipe"]
    settings = {}
    for written, value in read_settings(path).items():
        key = written.lower().replace("-", "_")
        try:
            refuse_unknown([key], kinds)
            if key in settings:
                raise ValueError(f"{key} is set twice")
            settings[key] = _recipe_value(kinds[key], value, written)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    return settings


def _recipe_value(kind: Any, value: Any, key: str) -> Any:
    """TOML has types of its own, so none is converted: `rank = true` is a mistake, and not a rank of 1."""
    name = f"{key} = {value!r:.60}: the value"
    return validated(kind, tuple(value) if isinstance(value, list) else value, name, strict=True)


def run(options: Options) -> None:
    from ..training.distributed import leave_process_group
    from ..training.run import run_training
    from ..training.run_dir import RunFolder

    if not _is_first_process():
        log.setLevel(logging.ERROR)
    recipe = _recipe_of(options)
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


def check(options: Options) -> None:
    satisfied = {
        "--model": options.model,
        "--data": options.data or (options.eval_only and options.eval_data),
        "--output": options.output or options.eval_only or options.dry_run,
    }
    missing = [flag for flag, given in satisfied.items() if not given]
    if missing:
        raise ValueError(f"give {' and '.join(missing)}; --help lists the options")
    if options.eval_only and options.dry_run:
        raise ValueError("give --eval-only or --dry-run, not both")
    _recipe_of(options)


def _recipe_of(options: Options) -> Recipe:
    settings = {field.name: getattr(options, field.name) for field in fields(Recipe)}
    settings["targets"] = tuple(name for target in options.targets for name in target.replace(",", " ").split())
    return Recipe(**settings)


def _from_scratch(options: Options) -> bool:
    from ..training.init_model import is_config_only

    return options.from_scratch or is_config_only(options.model)


def _find_model(options: Options, seed: int) -> tuple["Architecture", "ModelSource"]:
    """All that can be known of the model without its weights."""
    import torch

    from ..checkpoint.building import random_model
    from ..checkpoint.loading import find_architecture, load
    from ..training import init_model
    from ..training.distributed import process_device
    from ..training.run import ModelSource

    device = process_device(options.device)
    from_scratch = _from_scratch(options)
    if init_model.is_config_only(options.model) and not options.tokenizer:
        raise ValueError(
            f"{options.model} has no weights or tokenizer: to train it from scratch, add --tokenizer MODEL"
        )
    if from_scratch and (options.adapter or options.quantize):
        raise ValueError("training from scratch takes no --adapter or --quantize")
    architecture = find_architecture(options.model, options.revision, options.adapter)
    tokenizer = options.load_tokenizer()
    if from_scratch:
        log.info("Starting from random weights, and training all of them")
        architecture = init_model.fitted_to(tokenizer, architecture)

    def load_model(sharding: "Sharding | None") -> "Decoder":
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


def _show_held_out(options: Options, recipe: Recipe, source: "ModelSource") -> None:
    """A run of no steps. An adapter of the least rank costs next to nothing, and changes no answer."""
    from ..training.objectives import objective_of
    from ..training.run import run_training

    model = source.load(None)
    source = replace(source, load=lambda sharding: model)
    recipe = _as_trained(recipe, model.origin.usage, options.eval_data or options.data or ())
    recipe = replace(
        recipe, steps=0, epochs=None, method="lora", rank=1, targets=(), shard=False, trackers=(), patience=None
    )
    (line,) = run_training(source, options.data, options.eval_data, recipe, None, progress=False).held_out
    if _is_first_process():
        print("held-out", ", ".join(f"{name} {line[name]:.4f}" for name in objective_of(recipe).shown))


def _as_trained(recipe: Recipe, usage: "Usage", data: "Source") -> Recipe:
    """The run that made the model says how the data is read, where no flag does."""
    from ..data.recorded import with_recorded_columns
    from ..training.splits import columns_of

    given = replace(columns_of(recipe), needs_answer=False)
    columns = with_recorded_columns(given, usage, data, has_reward=bool(recipe.reward))
    if recipe.thinking is None and usage.thinking is not None:
        recipe = replace(recipe, thinking="on" if usage.thinking else "off")
    parses = recipe.parse_special_tokens or bool(usage.parse_special_tokens)
    return replace(recipe, parse_special_tokens=parses, **columns.as_options())


def _show_plan(options: Options, recipe: Recipe, architecture: "Architecture", source: "ModelSource") -> None:
    import torch

    from ..checkpoint.building import meta_model
    from ..data import labelled_tokens, sequences_of, show, token_count
    from ..training.distributed import launched_count
    from ..training.memory import estimate
    from ..training.objectives import objective_of
    from ..training.order import Order
    from ..training.splits import prepare
    from ..training.teacher import find_teacher
    from ..training.trainable import mark_trainable, trained_parameters
    from ..utils.devices import free_memory, gibibytes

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
