"""Each quantised matrix of a checkpoint, gathered from its tensors into one entry that repacks it when asked."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from ... import ops
from ...decoder import Decoder
from ...layers.division import Cut
from ...layers.matrices import Matrices, float32_names, named_matrices
from ...utils.config_reader import ConfigReader
from ...utils.errors import errors_in
from ..safetensors.reading import FLOATS, Stored
from ..slicing import of_each_half, sliced_packed, sliced_shape
from . import repacking
from .fp8 import Fp8
from .importer import Importer, Layer

Layers = dict[str, dict[str, Stored]]  # each stored layer's tensors, by the ends of their names

# Scales for rounding activations and the cache, which we keep in 16 bits or more.
_FOR_ACTIVATIONS = re.compile(r"(input|input_global|output|[qkv]|kv|prob|(\w+_proj_)?activation)_(scale|zero_point)")


@dataclass(frozen=True)
class Repacked(Stored):
    """A whole matrix. `stop` is about its size in memory."""

    format: str  # or one of those that it may turn out to have
    repack: Callable[[bool, Cut | None], ops.Packed]  # on the CPU: may codes stay in their file, and which are wanted

    @property
    def packed_as(self) -> str:
        return self.format

    @property
    def maps(self) -> bool:
        return False


def import_matrices(model: Decoder, tensors: dict[str, Stored], importer: Importer) -> dict[str, Stored]:
    """The same tensors, with a `Repacked` under its matrix's name in place of those of each quantised layer."""
    found = {name: tensors[name] for name in float32_names(model) & tensors.keys()}  # these are no matrix's scales
    layers = _by_layer({name: stored for name, stored in tensors.items() if name not in found})
    in_fp8 = _share_table_scales(model, layers)
    for path, module, name in named_matrices(model):
        parts = _parts_of(path, module, name, layers)
        if any(_is_quantized(layers.get(part, {})) for part in parts):
            taken = {part: _take_layer(part, layers, module.bias_of(name) is not None) for part in parts}
            reader = Fp8(ConfigReader({})) if path in in_fp8 else importer
            found[f"{path}.{name}"] = _entry(f"{path}.{name}", module.matrix(name).shape, taken, reader)
    return found | {
        f"{layer}.{end}" if layer else end: stored for layer, own in layers.items() for end, stored in own.items()
    }


def _by_layer(tensors: dict[str, Stored]) -> Layers:
    layers: Layers = defaultdict(dict)
    for name, stored in tensors.items():
        layer, nested, end = name.partition(".weight.")  # as bitsandbytes names its scales
        layer, _, end = (layer, nested, f"weight.{end}") if nested else name.rpartition(".")
        if not _FOR_ACTIVATIONS.fullmatch(end):
            layers[layer][end] = stored
    return dict(layers)


def _share_table_scales(model: Decoder, layers: Layers) -> set[str]:
    """A table in shards may be in FP8 with one scale for all, whatever the config says. Gives each shard that scale."""
    tables = {path: path.rpartition(".")[0] for path, module, _ in named_matrices(model) if module.stays_mapped}
    scaled = {shard: table for shard, table in tables.items() if layers.get(table, {}).keys() == {"weight_scale"}}
    for shard, table in scaled.items():
        layers[shard] = layers.get(shard, {}) | layers[table]
    for table in set(scaled.values()):
        del layers[table]
    return set(scaled)


def _parts_of(path: str, module: Matrices, name: str, layers: Layers) -> list[str]:
    """The stored layers whose rows make up a matrix. A stack that is stored whole is first cut into its experts."""
    if name == "weight":
        return [path]
    own = layers.get(path, {})
    if module.inputs_first and (name not in own or own[name].dtype not in FLOATS):
        raise ValueError(f"{path} can be read only unquantised, or in MXFP4 as it was published")
    if f"{name}_scale_inv" not in own or name not in own:
        return [part.removesuffix(".weight") for part in module.expert_tensors(path, name)]
    weights, scales = own.pop(name).unbind(), own.pop(f"{name}_scale_inv").unbind()
    experts = module.matrix(name).shape[0]
    if not len(weights) == len(scales) == experts:
        raise ValueError(f"{path}.{name} and its scales must each have {experts} experts")
    for index in range(experts):
        layers[f"{path}.{name}[{index}]"] = {"weight": weights[index], "weight_scale_inv": scales[index]}
    return [f"{path}.{name}[{index}]" for index in range(experts)]


def _is_quantized(own: dict[str, Stored]) -> bool:
    return any(end != "bias" and (end != "weight" or stored.dtype not in FLOATS) for end, stored in own.items())


def _take_layer(name: str, layers: Layers, has_bias: bool) -> dict[str, Stored]:
    """All but the bias. AutoGPTQ gave every layer one, of zeros where the model has none."""
    if name not in layers:
        raise ValueError(f"the checkpoint lacks {name}")
    own = layers.pop(name)
    bias = own.pop("bias", None)
    if bias and (has_bias or bias.dtype not in FLOATS or 0 in bias.shape or bias.read().any()):
        layers[name] = {"bias": bias}
    return own


def _entry(name: str, shape: tuple[int, ...], parts: Layers, importer: Importer) -> Repacked:
    if shape[-1] % ops.formats.BLOCK:
        raise ValueError(f"{name} is quantised, but its width of {shape[-1]} is no multiple of {ops.formats.BLOCK}")
    stored = [each for own in parts.values() for each in own.values()]
    likely = importer.smallest(shape)
    size = max(likely.nbytes, sum(each.nbytes for each in stored))
    repack = partial(_repack, name, tuple(shape), parts, importer)
    return Repacked(stored[0].file, 0, size, importer.label, tuple(shape), likely.format, repack)


def _repack(
    name: str, shape: tuple[int, ...], parts: Layers, importer: Importer, may_map: bool, cut: Cut | None
) -> ops.Packed:
    rows = math.prod(shape[:-1]) // len(parts)
    its_cut = of_each_half(cut) if cut and cut.axis == -2 and rows < shape[-2] else cut

    def each_part() -> Iterator[ops.Packed]:
        for part, own in parts.items():
            layer = Layer(part, own, rows, shape[-1], maps=may_map and len(shape) == 2, cut=its_cut)
            packed = importer.repack(layer)
            if layer.unused:
                raise ValueError(f"nothing uses {part}.{min(layer.unused)}, and to ignore it could change the weights")
            yield packed

    with errors_in(f"cannot import {name}"):
        packed = next(each_part()) if len(shape) == 2 else repacking.stacked(each_part(), sliced_shape(shape, cut))
        repacking.check_values(packed)
    return repacking.narrowest(packed)


def with_own_matrices(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """`save` names a format that dtypes cannot tell: NAME.FORMAT.blocks and NAME.FORMAT.scales become one entry."""
    tensors = dict(tensors)
    for key in [key for key in tensors if key.endswith(".blocks")]:
        name, _, format = key.removesuffix(".blocks").rpartition(".")
        if format in ops.formats.FORMATS and format not in (*ops.formats.UNNAMED, *ops.formats.GGUF):
            if f"{name}.{format}.scales" not in tensors:
                raise ValueError(f"the checkpoint lacks {name}.{format}.scales")
            blocks, scales = tensors.pop(key), tensors.pop(f"{name}.{format}.scales")
            size = sum(each.nbytes for each in (blocks, scales))
            read = partial(_read_own, name, format, blocks, scales)
            tensors[name] = Repacked(blocks.file, 0, size, format, blocks.shape, format, read)
    return tensors


def _read_own(name: str, format: str, blocks: Stored, scales: Stored, may_map: bool, cut: Cut | None) -> ops.Packed:
    with errors_in(name):
        dtypes = torch.uint8, ops.formats.named(format).scale_dtype
        if (blocks.dtype, scales.dtype) != dtypes or 0 in (*blocks.shape, *scales.shape) or not scales.shape:
            raise ValueError(f"its tensors are not those of {format}")
        codes, factors = (each.map() if may_map else each.read() for each in (blocks, scales))
        packed = sliced_packed(ops.Packed(codes, factors, format=format), cut)
        repacking.check_values(packed)
    return packed
