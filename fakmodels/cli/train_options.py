"""The flags of `fakmodels train`."""

from dataclasses import dataclass, fields

from ..training.recipe import Recipe
from ..utils.validation import Names
from .options import ModelOptions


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

    def as_recipe(self) -> Recipe:
        settings = {field.name: getattr(self, field.name) for field in fields(Recipe)}
        settings["targets"] = tuple(name for target in self.targets for name in target.replace(",", " ").split())
        return Recipe(**settings)
