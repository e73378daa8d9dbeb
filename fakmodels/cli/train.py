"""`fakmodels train`."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_type_hints

from ..training.recipe import Recipe
from .options import ModelOptions, parse_options, set_threads

if TYPE_CHECKING:
    import torch

    from ..decoder import Decoder
    from ..text import Tokenizer
    from ..training.data import Example

log = logging.getLogger("fakmodels")
_EITHER = (("steps", "epochs"), ("eval_data", "eval_fraction"))


@dataclass(kw_only=True)
class Job:
    data: str | None = None
    """A JSONL, JSON, CSV, text or Parquet file, or hf:OWNER/NAME."""
    output: str | None = None
    """The folder for the adapter or model, its metrics and its checkpoint."""
    recipe: str | None = None
    """A TOML file of these options, or the name of one in configs/recipes. Flags override it."""
    eval_data: str | None = None
    """Held-out data, in place of a share of the training data."""
    tokenizer: str | None = None
    """The model whose tokenizer to use. By default the trained model's own."""
    from_scratch: bool = False
    """Train every weight, from random ones. A config file that names no weights implies it."""
    eval_only: bool = False
    """Print the held-out loss, and train nothing."""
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
    """A name from `fakmodels models`, a hub id, a model's or an adapter's folder, or a config file."""

    def __post_init__(self) -> None:
        """Checked later, as a Recipe: a flag and a file's key may clash until the flag has won."""


def parse(arguments: Sequence[str]) -> Options:
    flags = parse_options(Options, "train", arguments)
    if flags.recipe is None:
        return flags
    settings = _read_recipe(flags.recipe)
    for pair in _EITHER:
        if any(getattr(flags, name) is not None for name in pair):
            settings = {key: value for key, value in settings.items() if key not in pair}
    return parse_options(Options, "train", arguments, default=Options(**settings))


def _read_recipe(name: str) -> dict[str, Any]:
    import pydantic

    from ..checkpoint.catalog import CONFIGS
    from ..files import read_settings
    from ..validation import refuse_unknown

    shipped = {path.stem: path for path in sorted((CONFIGS / "recipes").glob("*.toml"))}
    path = shipped.get(name.lower(), Path(name).expanduser())
    if not path.is_file() or path.suffix.lower() != ".toml":
        raise FileNotFoundError(f"the recipe {name} is neither a .toml file nor one of {', '.join(shipped)}")
    kinds, settings = get_type_hints(Options), {}
    del kinds["recipe"]
    for written, value in read_settings(path).items():
        key = written.lower().replace("-", "_")
        try:
            refuse_unknown([key], kinds)
            if key in settings:
                raise ValueError(f"{key} is set twice")
            listed = tuple(value) if isinstance(value, list) else value
            settings[key] = pydantic.TypeAdapter(kinds[key]).validate_python(listed, strict=True)
        except pydantic.ValidationError as error:
            reason = error.errors()[0]["msg"].replace("tuple", "list")
            raise ValueError(f"{path}: {written} = {value!r}: {reason}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    return settings


def run(options: Options) -> None:
    recipe = _checked_recipe(options)

    import torch

    from ..checkpoint import load_tokenizer
    from ..checkpoint.loading import find_architecture
    from ..checkpoint.output_dir import check_output
    from ..training import init_model, splits
    from ..training.data import labelled_tokens
    from ..training.distributed import Processes, launched_with_fsdp, process_device
    from ..training.run_dir import RunFolder
    from ..training.train_step import held_out_loss
    from ..training.trainer import Run, input_folders

    if os.environ.get("RANK", "0") != "0":
        log.setLevel(logging.ERROR)
    set_threads(options.threads)
    device, folder = process_device(options.device), None
    if options.output and not (options.dry_run or options.eval_only):
        config_folder = Path(options.model).parent if options.model.lower().endswith(".json") else None
        inputs = options.model, options.adapter, options.tokenizer, config_folder
        folder = RunFolder(options.output, options.resume, options.overwrite, inputs)

    config_only = init_model.is_config_only(options.model)
    from_scratch = options.from_scratch or config_only
    if config_only and not options.tokenizer:
        raise ValueError(
            f"{options.model} has no weights or tokenizer: to train it from scratch, add --tokenizer MODEL"
        )
    if from_scratch and (options.adapter or options.quantize):
        raise ValueError("training from scratch takes no --adapter or --quantize")
    architecture = find_architecture(options.model, options.revision)
    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else options.load_tokenizer()
    if from_scratch:
        log.info("Starting from random weights, and training all of them")
        architecture, recipe = init_model.fitted_to(tokenizer, architecture), replace(recipe, method="full")
    recipe = replace(recipe, shard=(options.shard or launched_with_fsdp()) and not options.eval_only)
    examples, held_out = splits.prepare(options.data, options.eval_data, recipe, architecture.spec, lambda: tokenizer)
    if options.dry_run:
        model = init_model.outline(
            architecture, options.dtype or ("float32" if from_scratch else None), options.quantize
        )
        return _show_plan(model, tokenizer, examples, held_out, recipe, device)

    processes = Processes(recipe, device, folder.path if folder else None)
    home = torch.device("cpu") if recipe.shard else device  # sharding moves one layer at a time
    if from_scratch:
        model = init_model.random_model(architecture, recipe.seed, home, options.dtype)
    else:
        model = replace(options, device=str(home)).load()
    if options.eval_only:
        chosen = held_out or examples
        loss = held_out_loss(model, chosen, recipe, processes)
        if not math.isfinite(loss):
            raise FloatingPointError("the held-out loss is not finite")
        if processes.index == 0:
            print(f"held-out loss {loss:.4f} on {labelled_tokens(chosen):,} tokens of {len(chosen):,} examples")
    else:
        if folder:
            check_output(folder.path, True, input_folders(model, tokenizer))
        saved_tokenizer = tokenizer if options.tokenizer or recipe.method == "full" else None
        Run(model, examples, held_out, recipe, processes, folder, saved_tokenizer).run()
    processes.accelerator.state.destroy_process_group()


def _checked_recipe(options: Options) -> Recipe:
    needed = {
        "model": options.model,
        "data": options.data or (options.eval_only and options.eval_data),
        "output": options.output or options.eval_only or options.dry_run,
    }
    if missing := [f"--{name}" for name, given in needed.items() if not given]:
        raise ValueError(f"give {' and '.join(missing)}; --help lists the options")
    if options.eval_only and options.dry_run:
        raise ValueError("give --eval-only or --dry-run, not both")
    settings = {field.name: getattr(options, field.name) for field in fields(Recipe) if field.name != "shard"}
    settings["targets"] = tuple(name for target in options.targets for name in target.replace(",", " ").split())
    return Recipe(**settings)


def _show_plan(
    model: "Decoder",
    tokenizer: "Tokenizer",
    examples: list["Example"],
    held_out: list["Example"],
    recipe: Recipe,
    device: "torch.device",
) -> None:
    from ..devices import free_memory, gibibytes
    from ..training.data import labelled_tokens, show
    from ..training.memory import estimate
    from ..training.order import Order
    from ..training.train_step import mark_trainable

    mark_trainable(model, recipe)
    order = Order(examples, recipe, processes=1)
    print(f"The first example, with what is learnt between [[ and ]]:\n\n{show(examples[0], tokenizer)}\n")
    for title, part in (("Training", examples), ("Held out", held_out)):
        tokens = sum(len(each.ids) for each in part)
        print(f"{title}: {len(part):,} examples, {tokens:,} tokens ({labelled_tokens(part):,} labelled)")
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    print(f"Plan: {order.steps:,} steps of {order.per_step:,} examples, training {trained:,} weights")
    print(f"Memory: {estimate(model, examples, recipe, device)}; {device} has {gibibytes(free_memory(device))} free")
