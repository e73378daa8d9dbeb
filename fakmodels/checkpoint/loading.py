"""`load`: from a source to a model that is ready to run."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from .. import ops
from ..decoder import Decoder
from ..layers.matrices import mapped_tables
from ..lora import Pairs
from ..origin import Origin
from ..spec import Spec
from ..text import TOKENIZER_FILES
from ..utils.devices import check_fits, choose_device, choose_dtype, free_memory, gibibytes
from ..utils.files import read_settings
from .architecture import CONFIG, OWN_TYPE, Architecture, read_config_file
from .draft_head import attach_head, take_head_tensors
from .fingerprint import source_fingerprint
from .gguf.reading import GgufCheckpoint, natural_dtype
from .load_weights import fill, holders, stored_dtype
from .notes import ADAPTER_NOTES, MODEL_NOTES, read_optional, usage_in
from .packing import expected_packing, is_quantized, quantization, weight_bytes
from .peft.config import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from .peft.loading import Adapter
from .quantized.matrices import import_matrices, with_own_matrices
from .quantized.methods import importer_for
from .quantized.mlx import with_conversion_undone
from .safetensors.names import by_our_names, drop_repeated_head
from .safetensors.reading import Stored, open_tensors
from .sentence_folders import disable_head, is_headless, under_the_trunk
from .sharding import Sharding
from .slicing import Slicing
from .sources.catalog import config_file, read_entry
from .sources.source import GENERATION_CONFIG, Source, find_adapter, find_model
from .users_blocks import restore_constants

log = logging.getLogger("fakmodels")


def load(
    source: str | Path,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    quantize: Literal["int8", "int4", "fp8", "none"] | None = None,
    adapter: str | Path | None = None,
    *,
    revision: str | None = None,
    sharding: Sharding | None = None,
    slicing: Slicing | None = None,
) -> Decoder:
    """A model from its name, a hub id, a GGUF file or a folder, which may be an adapter's. It is in eval mode.

    By default the device is the best one here, and the dtype is the file's. An adapter's base is quantised as it was
    in training, unless `quantize` is given. If that base has changed since, it must be named as the source.
    `sharding` is for a sharded run and `slicing` for tensor parallelism, whose processes each keep part of the weights.
    """
    device = choose_device(device)
    dtype = None if dtype is None else choose_dtype(dtype, device)
    if quantize is not None and quantize != "none":
        ops.formats.quantizable(quantize)
    base, adapter_source = find_model(source, adapter, revision)

    shards = holders(device, sharding, slicing)
    if base.is_gguf:
        found = _open_gguf(base, adapter_source, partial(_check_file_will_fit, device, shards))
    else:
        check_fit = partial(_check_will_fit, device, shards, slicing, dtype, quantize)
        found = _open_folder(source, base, adapter_source, quantize, check_fit)
    architecture, tensors, adaptation, origin = found
    head_tensors = take_head_tensors(tensors)
    if architecture.ignored:
        what = "Ignoring the file's keys" if origin.file else "Left out of config.json, as transformers leaves it out"
        log.warning("%s: %.200s", what, ", ".join(architecture.ignored))
    mixed = origin.file is not None and dtype is None
    dtype = dtype or choose_dtype(natural_dtype(tensors) if origin.file else stored_dtype(tensors), device)
    if architecture.spec.tied and not drop_repeated_head(tensors):
        log.warning("The config ties the head to the embedding, but the checkpoint's two differ: keeping both")
        architecture = architecture.untied()
    lacks_head = not architecture.spec.tied and is_headless(origin, tensors)
    if lacks_head:
        architecture = architecture._replace(spec=replace(architecture.spec, tied=True))
    replacements: dict[str, torch.Tensor] = {}
    if adaptation:
        architecture, replacements = adaptation.replace_tensors(architecture, tensors)

    origin = replace(
        origin,
        config=architecture.config,
        source=base.location,
        revision=base.revision,
        adapter=adaptation.folder if adaptation else None,
        adapter_tensors=tuple(replacements),
        usage=adaptation.usage if adaptation else origin.usage,
    )
    model = architecture.on_meta(origin)
    format = _format_for(quantize, None if is_quantized(tensors) else adaptation)
    fill(model, tensors, replacements, device, dtype, format, mixed=mixed, sharding=sharding, slicing=slicing)
    restore_constants(model, device)
    if not sharding:
        attach_head(model, head_tensors, format, mixed=mixed)
    if adaptation:
        if adapter is None and adapter_source != base:  # the adapter chose the base
            adaptation.check_base(model)
        if quantize is None:
            _report_other_format(adaptation, model)
        adaptation.attach(model)
    if lacks_head:
        disable_head(model)
    return model.eval()


def load_pairs(model: Decoder, source: str | Path) -> tuple[Adapter, Pairs]:
    """An adapter for a model that is loaded already, and is not changed."""
    adapter = Adapter(_fetch_adapter(find_adapter(source)), type(model))
    folder = model.origin.folder
    tensors = by_our_names(type(model), open_tensors(folder)) if folder and adapter.holds_whole_tensors else {}
    pairs = adapter.only_pairs(model, tensors)
    _report_other_format(adapter, model)
    return adapter, pairs


def _report_other_format(adapter: Adapter, model: Decoder) -> None:
    if adapter.usage.quantize not in (None, quantization(model)):
        trained = adapter.usage.quantize
        log.warning("The adapter in %s was trained on %s weights, and is used here on others", adapter.folder, trained)


def _format_for(quantize: str | None, adapter: Adapter | None) -> str | None:
    """What to quantise to as the weights load. The types of a GGUF file or an import come only with those."""
    format = quantize or (adapter.usage.quantize if adapter else None)
    return format if format in ops.formats.QUANTIZABLE else None


class _Opened(NamedTuple):
    architecture: Architecture
    tensors: dict[str, Stored]  # by our names
    adapter: Adapter | None
    origin: Origin  # with the place, and the settings for generation


def _open_folder(
    source: str | Path,
    base: Source,
    adapter: Source | None,
    quantize: str | None,
    check_fit: Callable[[Adapter | None, Path, int], None],
) -> _Opened:
    """Whatever is wrong with the config or the adapter shows before the weights are downloaded."""
    architecture = _architecture(source, base.fetch(CONFIG))
    if quantize not in (None, "none") and (importer := importer_for(architecture.config)):
        raise ValueError(f"this model is already {importer.label}: make {quantize} from the original weights")
    adaptation = Adapter(_fetch_adapter(adapter), architecture.cls) if adapter else None
    folder = base.fetch_weights(partial(check_fit, adaptation))
    _report_adapter_in_base(base, folder, adapter)
    architecture = _architecture(source, folder)
    stored = open_tensors(folder)
    origin = Origin(
        generation_config=read_optional(folder / GENERATION_CONFIG),
        folder=folder,
        fingerprint=source_fingerprint(read_settings(_changed_config(source) or folder / CONFIG), stored),
        usage=usage_in(read_optional(folder / MODEL_NOTES)),
    )
    tensors = with_own_matrices(with_conversion_undone(by_our_names(architecture.cls, under_the_trunk(stored))))
    if importer := importer_for(architecture.config):
        tensors = import_matrices(architecture.on_meta(), tensors, importer)
        if not is_quantized(tensors):
            advice = "If these weights were dequantised, remove quantization_config"
            raise ValueError(f"the config says {importer.label}, but no matrix is stored so. {advice}")
    return _Opened(architecture, tensors, adaptation, origin)


def _open_gguf(base: Source, adapter: Source | None, check_fit: Callable[[int], None]) -> _Opened:
    adapter_folder = _fetch_adapter(adapter) if adapter else None
    file = GgufCheckpoint(base.fetch_gguf(before_download=check_fit))
    architecture = file.architecture()
    adaptation = Adapter(adapter_folder, architecture.cls) if adapter_folder else None
    origin = Origin(
        generation_config=file.generation_config(), file=file.path, fingerprint=file.fingerprint(), usage=file.usage()
    )
    return _Opened(architecture, file.tensors(architecture), adaptation, origin)


def find_architecture(
    config: str | Path | Spec, revision: str | None = None, adapter: str | Path | None = None
) -> Architecture:
    """The architecture of whatever `build` or `load` takes, without fetching the base's weights."""
    if isinstance(config, Spec):
        return Architecture(Decoder, config, None)
    path = Path(config).expanduser()
    if path.suffix.lower() == ".json":
        return read_config_file(path)
    toml = None if (path / CONFIG).is_file() else config_file(config)
    if toml and not adapter:
        return read_entry(toml).architecture
    base, adapter_source = find_model(config, adapter, revision)
    if base.is_gguf:  # whose settings come only with its weights
        architecture = GgufCheckpoint(base.fetch_gguf()).architecture()
    else:
        architecture = _architecture(config, base.fetch(CONFIG))
    if adapter_source:
        return Adapter(_fetch_adapter(adapter_source), architecture.cls).resized(architecture)
    return architecture


def _architecture(source: str | Path, folder: Path) -> Architecture:
    """The folder's own, unless the source is a config file that changes it."""
    architecture = read_config_file(folder / CONFIG)
    toml = _changed_config(source)
    return read_entry(toml).architecture if toml else architecture


def _changed_config(source: str | Path) -> Path | None:
    toml = config_file(source)
    return toml if toml and toml.is_file() and read_entry(toml).changed else None


def _fetch_adapter(source: Source) -> Path:
    return source.fetch(ADAPTER_WEIGHTS, optional=(ADAPTER_CONFIG, ADAPTER_NOTES, *TOKENIZER_FILES))


def _check_will_fit(
    device: torch.device,
    shards: int,
    slicing: Slicing | None,
    dtype: torch.dtype | None,
    quantize: str | None,
    adapter: Adapter | None,
    folder: Path,
    file_bytes: int,
) -> None:
    """From the config alone. Weights that would be mapped count too: from disk they would run very slowly."""
    architecture = read_config_file(folder / CONFIG)
    model = architecture.on_meta()
    if slicing:
        slicing.cuts(model, ())  # heads that do not divide are refused before the download
    dense_bytes = (dtype or architecture.published_dtype).itemsize
    seldom_read = sum(torch.Size(table.shape).numel() for table in mapped_tables(model, device).values())
    format = None if importer_for(architecture.config) else _format_for(quantize, adapter)
    needed = weight_bytes(model, format, dense_bytes) - seldom_read * dense_bytes
    if read_settings(folder / CONFIG).get("model_type") == OWN_TYPE:  # which does not say whether it is packed
        needed = min(needed, file_bytes)
    published_packed = expected_packing(model, None)
    dense_weights = sum(each.numel() for name, each in model.named_parameters() if name not in published_packed)
    shrinkable, fixed = dense_weights - seldom_read, weight_bytes(model, None, dense_bytes=0)
    if importer_for(architecture.config):  # which cannot be quantised further
        shrinkable, fixed = 0, needed
    try:
        check_fits(needed, shrinkable, device, fixed, shards)
    except MemoryError as error:
        raise MemoryError(f"{error}. No weights were downloaded; `hf download` gets them regardless") from None


def _check_file_will_fit(device: torch.device, shards: int, file_bytes: int) -> None:
    file_bytes //= shards
    free = free_memory(device)
    if file_bytes > free:
        sizes = f"the weights need {gibibytes(file_bytes)}, but {device} has {gibibytes(free)} free"
        raise MemoryError(f"{sizes}: choose a smaller tag. Nothing was downloaded; `hf download` gets it regardless")


def _report_adapter_in_base(base: Source, folder: Path, applied: Source | None) -> None:
    """Nothing tells whether the weights beside an adapter have it merged in already, so say what is done."""
    found = sorted(base.file_names(folder) & {ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin"})
    if applied == base:
        advice = f"If they have it merged in already, remove {ADAPTER_CONFIG}"
        log.warning("%s also holds an adapter, which is applied to its weights. %s", base.location, advice)
    elif found:
        reason = "another is used" if applied else f"it takes both {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}"
        log.warning("The adapter in %s (%s) is not applied: %s", base.location, ", ".join(found), reason)
