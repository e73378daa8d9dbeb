"""What every importer is given, and what it says about a checkpoint."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ... import ops
from ...layers.division import Cut
from ...utils.config_reader import ConfigReader
from ..safetensors.reading import Stored
from ..slicing import sliced, sliced_scales

FLOATS = ("BF16", "F16", "F32")
E4M3 = "F8_E4M3"


class Scheme(NamedTuple):
    """One way in which a config says that layers are stored."""

    kind: str  # "int", "fp8", "nvfp4" or "nf4"
    bits: int
    group: int | None  # inputs that share a scale; None for all
    rows: int | None = 1  # outputs that do
    symmetric: bool = True

    def scales_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        return math.ceil(outputs / (self.rows or outputs)), math.ceil(inputs / (self.group or inputs))

    def on_meta(self, shape: Sequence[int]) -> ops.Packed:
        """What a matrix in this scheme becomes."""
        format = self.kind if self.kind != "int" else "affine4" if self.bits <= 4 else "affine8"
        if format == "affine4" and self.symmetric and self.bits == 4 and (self.group or shape[-1]) <= 128:
            format = "int4"
        return ops.Packed.empty(shape, format, torch.device("meta"), max(self.group or shape[-1], ops.formats.BLOCK))


class Layer:
    """The tensors of one stored matrix [outputs, inputs], by the ends of their names. Taking one checks it."""

    def __init__(
        self, name: str, tensors: dict[str, Stored], outputs: int, inputs: int, *, maps: bool, cut: Cut | None
    ) -> None:
        self.name = name
        self.unused = dict(tensors)
        self.outputs = outputs
        self.inputs = inputs
        self.cut = cut  # if only a slice of the matrix is wanted
        self._maps = maps  # whether codes that need no repacking may stay in their file

    def __contains__(self, end: str) -> bool:
        return end in self.unused

    def __getitem__(self, end: str) -> Stored:
        if end not in self.unused:
            raise ValueError(f"the checkpoint lacks {self.name}.{end}")
        return self.unused[end]

    def take(self, end: str, dtypes: Sequence[str], *shape: int, as_stored: bool = False) -> Tensor:
        """Axes of length one may be left out in the file, or added. With `as_stored`, the result is kept as it is."""
        stored = self[end]
        if stored.dtype_name not in dtypes:
            raise ValueError(f"{self.name}.{end} is {stored.dtype_name}, not {' or '.join(dtypes)}")
        if [size for size in stored.shape if size != 1] != [size for size in shape if size != 1] or 0 in shape:
            raise ValueError(f"{self.name}.{end} has shape {list(stored.shape)}, but the config implies {list(shape)}")
        del self.unused[end]
        return (stored.map() if as_stored and self._maps else stored.read()).view(shape)

    def take_scales(
        self, end: str, scheme: Scheme, dtypes: Sequence[str] = FLOATS, *, transposed: bool = False
    ) -> Tensor:
        """A number for each of the scheme's blocks, as [outputs' blocks, inputs' groups], however it is stored."""
        rows, groups = scheme.scales_shape(self.outputs, self.inputs)
        return self.take(end, dtypes, groups, rows).T if transposed else self.take(end, dtypes, rows, groups)

    def wanted(self, codes: Tensor, *, transposed: bool = False) -> Tensor:
        """The slice of codes [outputs, inputs], which may lie several to a word. The others are then never read."""
        if self.cut is None:
            return codes
        axis, part = self.cut.transposed if transposed else self.cut
        return sliced(codes, Cut(axis, part * codes.shape[axis] // part.whole))

    def packed(self, codes: Tensor, scales: Tensor, format: str) -> ops.Packed:
        """From the bytes of the `wanted` codes, and the whole matrix's scales."""
        blocks = codes.unflatten(1, (-1, ops.formats.named(format).block_bytes))
        return ops.Packed(blocks, sliced_scales(scales, format, self.cut), format=format)

    def bits_in(self, end: str) -> float:
        """For each weight, in the tensor of the codes."""
        return 8 * self[end].nbytes / (self.outputs * self.inputs)


class Importer(ABC):
    """It reads its settings when it is made, and refuses by name those that it does not implement."""

    label: ClassVar[str]
    packs_vocabulary: ClassVar[bool] = False  # whether the embedding and the head are usually quantised too
    schemes: list[Scheme]
    skipped: Sequence[object] = ()  # names and globs of the modules that are left as they were

    @abstractmethod
    def __init__(self, settings: ConfigReader) -> None: ...

    @abstractmethod
    def repack(self, layer: Layer) -> ops.Packed: ...

    def scheme_of(self, layer: Layer, kind: str, bits: float, scales: str, symmetric: bool | None = None) -> Scheme:
        """A layer's tensors decide how it is read, and the config must list that way. `scales` names that tensor."""
        count = math.prod(layer[scales].shape)
        fitting = [
            scheme
            for scheme in self.schemes
            if (scheme.kind, scheme.bits) == (kind, bits)
            and symmetric in (None, scheme.symmetric)
            and math.prod(scheme.scales_shape(layer.outputs, layer.inputs)) == count
        ]
        if not fitting:
            zeros = {None: "", True: " and no zero points", False: " and zero points"}[symmetric]
            found = f"{kind} of {bits:g} bits, with {count:,} scales{zeros}"
            raise ValueError(f"as [{layer.outputs}, {layer.inputs}], {layer.name} is {found}: not what the config says")
        return fitting[0]

    def smallest(self, shape: Sequence[int]) -> ops.Packed:
        """On the meta device, a matrix in the smallest of the schemes."""
        return min((scheme.on_meta(shape) for scheme in set(self.schemes)), key=lambda each: (each.nbytes, each.format))

    def skips(self, path: str) -> bool:
        """Only estimates ask. Lists give a module's whole name, its end or its parent's, with or without nesting."""
        patterns = (str(name).replace("language_model.", "") for name in self.skipped)
        return any(fnmatchcase(f".{path}.", f"*.{pattern}.*") for pattern in patterns)


def refuse_others(settings: ConfigReader, key: str, implemented: Sequence[object], default: object) -> None:
    value = settings.values.get(key)
    value = default if value is None else value
    if (value.lower() if isinstance(value, str) else value) not in implemented:
        names = ", ".join(map(str, implemented))
        raise ValueError(f"{settings.within}{key} = {value!r:.60} is not implemented, only {names}")


def refuse_if_set(settings: ConfigReader, *keys: str) -> None:
    for key in keys:
        if settings.values.get(key):
            raise ValueError(f"{settings.within}{key} is not implemented")


def group_size(settings: ConfigReader, default: int | None = None) -> int | None:
    """-1 stands for the whole row."""
    size = settings.get("group_size", int, default)
    if size in (None, -1):
        return None
    if size < 1 or size % ops.formats.BLOCK:
        raise ValueError(f"{settings.within}group_size = {size} is not implemented, only multiples of 32")
    return int(size)


def block_scheme(settings: ConfigReader, key: str) -> Scheme:
    """FP8 in blocks of [outputs, inputs]."""
    block = settings.get(key, list)
    if len(block) != 2 or not all(type(size) is int and size > 0 for size in block) or block[1] % ops.formats.BLOCK:
        raise ValueError(f"{settings.within}{key} = {block!r:.60} is not implemented, only [rows, a multiple of 32]")
    return Scheme("fp8", 8, group=block[1], rows=block[0])
