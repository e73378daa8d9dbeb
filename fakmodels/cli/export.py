"""`fakmodels export`."""

from dataclasses import dataclass

from .options import ModelOptions, set_threads


@dataclass(kw_only=True)
class Options(ModelOptions):
    """Write a complete model folder, with any adapter merged in before any quantising, and check it."""

    output: str
    """The folder to write. GGUF cannot be written."""
    overwrite: bool = False
    """Replace the model in a folder that is not empty. Other files there are kept."""


def run(options: Options) -> None:
    from ..checkpoint.exporting import export

    set_threads(options.threads)
    export(
        options.model,
        options.output,
        adapter=options.adapter,
        quantize=options.quantize,
        dtype=options.dtype,
        device=options.device,
        revision=options.revision,
        overwrite=options.overwrite,
    )
