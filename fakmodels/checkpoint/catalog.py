"""Named models: the TOML files in configs/, and files of the same form that users write."""

import difflib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from .. import ops
from ..families import Config
from ..files import read_settings
from ..spec import LayerSpec, MoESpec
from ..validation import refuse_unknown
from .architecture import Architecture, read_architecture

CONFIGS = Path(ops.__file__).parents[1] / "configs"  # beside ops/, in a checkout and in the wheel
_CHANGES = {"residual": str, "activation": str, "qkv_bias": bool, "out_bias": bool, "ffn_bias": bool}


class Entry(NamedTuple):
    architecture: Architecture
    repository: str | None  # where its weights are
    changed: bool  # it has a [changes] table, which no published weights fit


def model_names() -> list[str]:
    return sorted(path.stem for path in CONFIGS.glob("*.toml"))


def config_file(source: str | Path) -> Path | None:
    """The TOML file that a source stands for, if it is a model's name or such a file."""
    if isinstance(source, str) and source.lower() in model_names():
        return CONFIGS / f"{source.lower()}.toml"
    return Path(source).expanduser() if Path(source).suffix.lower() == ".toml" else None


def unknown_model(source: str | Path) -> FileNotFoundError:
    nearest = difflib.get_close_matches(str(source).lower(), model_names(), n=1, cutoff=0.5)
    advice = f"Did you mean {nearest[0]}?" if nearest else "`fakmodels models` lists the names."
    return FileNotFoundError(f"{str(source)!r} is not a model's name, a folder or a hub id. {advice}")


def read_entry(path: Path) -> Entry:
    settings = read_settings(path)
    try:
        refuse_unknown(settings, ("repository", "architecture", "changes"))
        reader = Config(settings)
        architecture = read_architecture(reader.get("architecture", dict), strict=True)
        table = reader.get("changes", dict, {})
        refuse_unknown(table, _CHANGES)
        changes = {key: Config(table, "changes.").get(key, _CHANGES[key]) for key in table}
        spec = replace(architecture.spec, layers=tuple(_changed(layer, changes) for layer in architecture.spec.layers))
        return Entry(architecture._replace(spec=spec), reader.get("repository", str, None), spec != architecture.spec)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _changed(layer: LayerSpec, changes: dict[str, Any]) -> LayerSpec:
    def chosen(**fields: str) -> dict[str, Any]:
        return {field: changes[key] for field, key in fields.items() if key in changes}

    ffn = replace(
        layer.ffn.expert if isinstance(layer.ffn, MoESpec) else layer.ffn,
        **chosen(activation="activation", bias="ffn_bias"),
    )
    return replace(
        layer,
        attention=replace(layer.attention, **chosen(qkv_bias="qkv_bias", out_bias="out_bias")),
        ffn=replace(layer.ffn, expert=ffn) if isinstance(layer.ffn, MoESpec) else ffn,
        **chosen(residual="residual"),
    )
