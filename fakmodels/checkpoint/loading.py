"""`load`, `build` and `load_tokenizer`."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from ..decoder import Decoder
from ..devices import check_fits, choose_device, choose_dtype
from ..files import read_settings
from ..origin import Origin
from ..spec import Spec
from ..text import TOKENIZER_FILES
from .adapter import ADAPTER_NOTES, ADAPTER_WEIGHTS, load_adapter
from .architecture import Architecture, read_architecture
from .catalog import config_file, read_entry
from .load_weights import by_our_names, drop_repeated_head, fill
from .peft_config import ADAPTER_CONFIG
from .safetensors_io import open_tensors
from .sources import find_base, find_model

log = logging.getLogger("fakmodels")


def load(
    source: str | Path,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    quantize: Literal["int8", "int4"] | None = None,
    adapter: str | Path | None = None,
    *,
    revision: str | None = None,
) -> Decoder:
    """A model from its name, a hub id or a folder, which may be an adapter's. It is in eval mode.

    By default the device is the best one here, and the dtype is the file's.
    """
    device = choose_device(device)
    dtype = None if dtype is None else choose_dtype(dtype, device)
    if quantize not in (None, "int8", "int4"):
        raise ValueError(f"unknown quantisation {quantize!r}: choose int8 or int4")
    found, adapter_source = find_model(source, adapter, revision)

    folder = found.fetch("config.json")
    architecture = _folder_architecture(folder)
    if (path := config_file(source)) and path.is_file() and (entry := read_entry(path)).changed:
        architecture = entry.architecture
    tensors = by_our_names(architecture.cls, open_tensors(found.fetch_weights()))
    if architecture.spec.tied and not drop_repeated_head(tensors):
        log.warning("The config ties the head to the embedding, but the checkpoint's two differ: keeping both")
        architecture = architecture._replace(spec=replace(architecture.spec, tied=False))
    model = architecture.on_meta()
    fill(model, tensors, device, dtype, quantize)

    # Asked for again, since fetching the weights may have been the first look at the hub's list of files.
    generation = found.fetch("config.json", optional=("generation_config.json",)) / "generation_config.json"
    generation_config = read_settings(generation) if generation.exists() else {}
    adapter_folder = None
    if adapter_source:
        others = (ADAPTER_CONFIG, ADAPTER_NOTES, *TOKENIZER_FILES)
        adapter_folder = adapter_source.fetch(ADAPTER_WEIGHTS, optional=others)
        load_adapter(model, adapter_folder)
    model.origin = Origin(
        architecture.config, generation_config, found.location, found.revision, folder, adapter_folder
    )
    return model.eval()


def build(
    config: str | Path | Spec, *, device: torch.device | str | None = None, dtype: torch.dtype | str | None = None
) -> Decoder:
    """A model with random weights, from a name, a config file (our TOML, or a config.json) or a spec.

    The device and dtype default to torch's, so `with torch.device("meta")` works.
    """
    model = find_architecture(config).on_meta()
    device = choose_device(device or torch.get_default_device())
    dtype = choose_dtype(dtype or torch.get_default_dtype(), device)
    model.to(dtype)
    if device.type != "meta":
        count = sum(parameter.numel() for parameter in model.parameters())
        check_fits(count * dtype.itemsize, 0, device, fixed=count * dtype.itemsize)
        for module in model.to_empty(device=device).modules():
            if callable(reset := getattr(module, "reset_parameters", None)):
                reset()
    return model


def find_architecture(config: str | Path | Spec, revision: str | None = None) -> Architecture:
    """The architecture of whatever `build` or `load` takes, without fetching any weights."""
    if isinstance(config, Spec):
        return Architecture(Decoder, config, None)
    path = Path(config).expanduser()
    if path.suffix.lower() == ".json":
        return _folder_architecture(path.parent, path.name)
    if not (path / "config.json").is_file() and (toml := config_file(config)):
        return read_entry(toml).architecture
    return _folder_architecture(find_base(config, revision)[0].fetch("config.json"))


def _folder_architecture(folder: Path, name: str = "config.json") -> Architecture:
    config = read_settings(folder / name)
    try:
        return read_architecture(config)
    except ValueError as error:
        raise ValueError(f"{folder / name}: {error!s:.250}") from None
