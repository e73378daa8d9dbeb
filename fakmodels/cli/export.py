"""`fakmodels export`."""

from dataclasses import dataclass

from .options import ModelOptions, set_threads


@dataclass(kw_only=True)
class Options(ModelOptions):
    """Write a complete model folder, with any adapter merged in before any quantising, and check it."""

    output: str
    """The folder to write."""
    overwrite: bool = False
    """Replace the model in a folder that is not empty. Other files there are kept."""


def run(options: Options) -> None:
    from ..checkpoint.exporting import export

    set_threads(options.threads)
    passed_on = ("adapter", "quantize", "dtype", "device", "revision", "overwrite")
    export(options.model, options.output, **{name: getattr(options, name) for name in passed_on})
