"""`fakmodels models`: the named models, and the memory that their weights need."""

from dataclasses import dataclass


@dataclass
class Options:
    """List the named models, with the memory of their weights as published and under --quantize."""


def run(options: Options) -> None:
    from ..checkpoint.packing import weight_bytes
    from ..checkpoint.sources.catalog import CONFIGS, model_names, read_entry
    from ..utils.devices import gibibytes

    line = "{:20}{:37}{:>16}{:>11}{:>10}{:>10}"
    print(line.format("name", "repository", "parameters", "published", "int8", "int4"))
    for name in model_names():
        entry = read_entry(CONFIGS / f"{name}.toml")
        repository = entry.repository
        model = entry.architecture.on_meta()
        count = sum(parameter.numel() for parameter in model.parameters())
        sizes = [gibibytes(weight_bytes(model, mode)) if repository else "-" for mode in (None, "int8", "int4")]
        print(line.format(name, repository or "none: random weights", f"{count:,}", *sizes))
