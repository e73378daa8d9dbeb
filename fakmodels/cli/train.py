"""`fakmodels train`: reading its flags, and any recipe file beneath them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_type_hints

from ..utils.files import read_settings
from ..utils.validation import refuse_unknown, validated
from .options import parse_options
from .train_options import Options

# A flag of a pair drops both from a recipe file.
_ALTERNATIVES = (("steps", "epochs"), ("eval_data", "eval_fraction"), ("prompt_column", "prompt_template"))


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
    options.as_recipe()


def run(options: Options) -> None:
    from .train_job import run_job

    run_job(options)
