"""Named models: the TOML files in configs/, and files of the same form that users write."""

import difflib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, get_args

from ... import ops
from ...spec import AttentionSpec, FFNSpec, LayerSpec, MoESpec, Residual
from ...utils.config_reader import ConfigReader
from ...utils.errors import errors_in
from ...utils.files import read_settings
from ...utils.validation import refuse_unknown
from ..architecture import Architecture, read_architecture

CONFIGS = Path(ops.__file__).parents[1] / "configs"  # beside ops/, in a checkout and in the wheel
_CHANGES = {"residual": str, "activation": str, "qkv_bias": bool, "out_bias": bool, "ffn_bias": bool}
_CHOICES = {"residual": get_args(Residual), "activation": get_args(ops.Activation)}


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
    with errors_in(path):
        refuse_unknown(settings, ("repository", "architecture", "changes"))
        reader = ConfigReader(settings)
        architecture = read_architecture(reader.get("architecture", dict), strict=True)
        changes = _read_changes(reader.table("changes"))
        spec = replace(architecture.spec, layers=tuple(_changed(layer, changes) for layer in architecture.spec.layers))
        repository = reader.get("repository", str, None)
        return Entry(architecture._replace(spec=spec), repository, changed=spec != architecture.spec)


def _read_changes(table: ConfigReader) -> dict[str, Any]:
    refuse_unknown(table.values, _CHANGES)
    changes = {key: table.get(key, _CHANGES[key]) for key in table.values}
    for key, choices in _CHOICES.items():
        if key in changes and changes[key] not in choices:
            raise ValueError(f"unknown {key} {changes[key]!r}: choose from {', '.join(choices)}")
    return changes


def _changed(layer: LayerSpec, changes: dict[str, Any]) -> LayerSpec:
    attention = layer.attention
    if isinstance(attention, AttentionSpec):
        qkv_bias = changes.get("qkv_bias", attention.qkv_bias)
        attention = replace(attention, qkv_bias=qkv_bias, out_bias=changes.get("out_bias", attention.out_bias))
    ffn = _changed_ffn(layer.ffn, changes)
    return replace(layer, attention=attention, ffn=ffn, residual=changes.get("residual", layer.residual))


def _changed_ffn(ffn: FFNSpec | MoESpec, changes: dict[str, Any]) -> FFNSpec | MoESpec:
    if isinstance(ffn, FFNSpec):
        activation = changes.get("activation", ffn.activation)
        return replace(ffn, activation=activation, bias=changes.get("ffn_bias", ffn.bias))
    experts: dict[str, Any] = {  # the routed ones, and any that is shared
        name: _changed_ffn(part, changes) for name, part in vars(ffn).items() if isinstance(part, FFNSpec)
    }
    return replace(ffn, **experts)
