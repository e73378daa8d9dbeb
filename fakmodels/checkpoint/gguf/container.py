"""The header of a GGUF file, or of the parts of a split one.

The files are not trusted, so every count and offset is checked before it is used. `gguf.GGUFReader` trusts them,
and makes an array of each token, which takes seconds and hundreds of megabytes on a large vocabulary.
"""

import math
import mmap
import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy
from torch import Tensor

from ... import ops
from ...utils.config_reader import ConfigReader
from ...utils.errors import errors_in
from ..mapped_file import MappedFile
from ..safetensors.reading import Stored

MAGIC = b"GGUF"
PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)  # in the name of each part of a split file
DENSE_TYPES = ("F32", "F16", "BF16")
FORMAT_OF = {name.removesuffix("_gguf").upper(): name for name in ops.formats.GGUF}  # by GGUF's name for it
MAX_HEADER_BYTES = 2**26
MAX_KEYS = 2**12
MAX_TENSORS = 2**15
MAX_ITEMS = 2**21  # in all of a file's arrays. Gemma 4's vocabulary has 1.3 million.
MAX_PARTS = 256

# GGUF's value types, by id: struct's codes for the numbers, and the two others.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_LENGTH = struct.Struct("<Q")


def is_gguf(path: Path) -> bool:
    """By its name, or by its first bytes: Ollama names its files after their hashes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(MAGIC)) == MAGIC


def block_sizes(type_name: str) -> tuple[int, int]:
    """How many values a block of this type holds, and in how many bytes."""
    import gguf

    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]


@dataclass(frozen=True)
class GgufTensor(Stored):
    """Its shape counts values, in torch's order. A packed one maps as bytes: [..., rows, bytes per row]."""

    @property
    def packed_as(self) -> str | None:
        return FORMAT_OF.get(self.dtype_name)

    def shaped(self, raw: Tensor) -> Tensor:
        return raw.view(*self.shape[:-1], -1) if self.packed_as else super().shaped(raw)


class GgufFile:
    """`metadata` and `tensors` are those of all the parts, whichever one `path` is."""

    def __init__(self, path: Path) -> None:
        self.path = path
        first = _Part(path)
        count = first.split.get("split.count", int, 0)
        parts = [_Part(each) for each in _part_paths(path, count)] if count > 1 else [first]
        self.metadata = parts[0].metadata
        self.tensors: dict[str, GgufTensor] = {}
        for index, part in enumerate(parts):
            if part.split.get("split.no", int, 0) != index or part.split.get("split.count", int, 0) != count:
                raise ValueError(f"{part.path} is not part {index + 1} of {count}")
            if twice := self.tensors.keys() & part.tensors.keys():
                raise ValueError(f"{min(twice)!r} is in two parts of {path}")
            self.tensors |= part.tensors
        stated = parts[0].split.get("split.tensors.count", int, len(self.tensors))
        if stated != len(self.tensors):
            raise ValueError(f"the parts of {path} hold {len(self.tensors):,} tensors, and should hold {stated:,}")


def _part_paths(path: Path, count: int) -> list[Path]:
    if count > MAX_PARTS:
        raise ValueError(f"{path} is one of {count:,} parts, and the limit is {MAX_PARTS}")
    if not PART.search(path.name):
        raise ValueError(f"{path} is one of {count} parts, so its name must end like -00001-of-{count:05}.gguf")
    paths = [path.with_name(PART.sub(f"-{index + 1:05}-of-{count:05}", path.name)) for index in range(count)]
    for each in paths:
        if not each.is_file():
            raise FileNotFoundError(f"{each} is missing: this model is split into {count} files")
    return paths


class _Part:
    """One file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise ValueError(f"{path} is not a GGUF file")
            cursor = _Cursor(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), len(MAGIC))
        try:
            with errors_in(path):
                self._read(cursor)
        except EOFError:
            raise ValueError(f"{path} is cut off or damaged; fetch it again") from None
        self.split: ConfigReader = ConfigReader(self.metadata, f"{path}: ")

    def _read(self, cursor: "_Cursor") -> None:
        version = cursor.number("I")
        if version not in (2, 3):
            raise ValueError(f"it is GGUF version {version}, and only 2 and 3, little-endian, are read")
        tensor_count = cursor.count("tensors", MAX_TENSORS)
        places: dict[str, int] = {}
        for _ in range(cursor.count("keys", MAX_KEYS)):
            key = cursor.name()
            if key in places:
                raise ValueError(f"it has the key {key!r} twice")
            places[key] = cursor.position
            cursor.skip_value()
        self.metadata = _Metadata(cursor.data, places)

        listed = [_listed_tensor(cursor) for _ in range(tensor_count)]
        alignment = ConfigReader(self.metadata).size("general.alignment", 32)
        if alignment % 8:
            raise ValueError(f"general.alignment must be a multiple of 8, not {alignment}")
        data_start = -(-cursor.position // alignment) * alignment
        mapped = MappedFile(self.path)
        self.tensors: dict[str, GgufTensor] = {}
        for name, shape, type_name, offset in listed:
            if name in self.tensors:
                raise ValueError(f"it holds {name!r} twice")
            if offset % alignment:
                raise ValueError(f"{name!r} is not aligned to {alignment} bytes")
            start = data_start + offset
            stop = start + _size(name, shape, type_name)
            if stop > len(cursor.data):
                raise EOFError
            self.tensors[name] = GgufTensor(mapped, start, stop, type_name, shape)
        in_order = sorted(self.tensors.items(), key=lambda item: item[1].start)
        for (name, tensor), (next_name, next_tensor) in pairwise(in_order):
            if tensor.stop > next_tensor.start:
                raise ValueError(f"{name!r} and {next_name!r} overlap")


def _listed_tensor(cursor: "_Cursor") -> tuple[str, tuple[int, ...], str, int]:
    """Its name, shape, type and offset."""
    import gguf

    name = cursor.name()
    axes = cursor.number("I")
    if not 1 <= axes <= 4:
        raise ValueError(f"{name!r} has {axes:,} axes")
    sizes = [cursor.number("Q") for _ in range(axes)]
    type_id = cursor.number("I")
    try:
        type_name = gguf.GGMLQuantizationType(type_id).name
    except ValueError:
        type_name = f"number {type_id}"
    if type_name not in (*DENSE_TYPES, *FORMAT_OF):
        supported = ", ".join([*DENSE_TYPES, *FORMAT_OF])
        raise ValueError(f"{name!r} has the unsupported type {type_name}: supported are {supported}")
    return name, tuple(reversed(sizes)), type_name, cursor.number("Q")


def _size(name: str, shape: tuple[int, ...], type_name: str) -> int:
    values, block_bytes = block_sizes(type_name)
    if 0 in shape or shape[-1] % values:
        raise ValueError(f"{name!r} has the shape {list(shape)}, which is not whole blocks of {type_name}")
    return math.prod(shape) // values * block_bytes


class _Metadata(Mapping[str, Any]):
    """A value is decoded each time it is asked for, so a vocabulary costs nothing to those who do not need it."""

    def __init__(self, data: mmap.mmap, places: dict[str, int]) -> None:
        self._data = data
        self._places = places

    def __getitem__(self, key: str) -> Any:
        try:
            return _Cursor(self._data, self._places[key]).value()
        except UnicodeDecodeError:
            raise ValueError(f"{key!r} is not UTF-8 text") from None

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class _Cursor:
    """A place in a header. Reading past the file's end raises EOFError."""

    def __init__(self, data: mmap.mmap, position: int) -> None:
        self.data = data
        self.position = position
        self._items = 0  # of the arrays passed so far

    def number(self, code: str) -> Any:
        start = self._advance(struct.calcsize(f"<{code}"))
        return struct.unpack_from(f"<{code}", self.data, start)[0]

    def count(self, what: str, limit: int) -> int:
        count: int = self.number("Q")
        if count > limit:
            raise ValueError(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def name(self) -> str:
        start = self._advance(self.count("bytes in a name", 256))
        return self.data[start : self.position].decode(errors="replace")

    def skip_value(self) -> None:
        kind, count = self._kind_and_count()
        if kind == _STRING:
            for _ in self._strings(1 if count is None else count):
                pass
        else:
            self._advance(struct.calcsize(f"<{_NUMBERS[kind]}") * (1 if count is None else count))

    def value(self) -> Any:
        """One that `skip_value` has checked."""
        kind, count = self._kind_and_count()
        if kind == _STRING:
            texts = [self.data[start:stop].decode() for start, stop in self._strings(1 if count is None else count)]
            return texts[0] if count is None else texts
        if count is not None:
            return list(struct.unpack_from(f"<{count}{_NUMBERS[kind]}", self.data, self.position))
        number = self.number(_NUMBERS[kind])
        return float(str(numpy.float32(number))) if _NUMBERS[kind] == "f" else number  # 1e-05, as it was written

    def _kind_and_count(self) -> tuple[int, int | None]:
        """The count is None for a value that is no array."""
        kind = self.number("I")
        count = None
        if kind == _ARRAY:
            kind = self.number("I")
            count = self.number("Q")
            self._items += count
        if kind != _STRING and kind not in _NUMBERS:
            raise ValueError(f"it has a value of the unknown type {kind}")
        if self._items > MAX_ITEMS:
            raise ValueError(f"its arrays claim {self._items:,} items, and the limit is {MAX_ITEMS:,}")
        return kind, count

    def _strings(self, count: int) -> Iterator[tuple[int, int]]:
        """Where each starts and stops. This loop is most of the time that opening a file takes."""
        last = min(len(self.data), MAX_HEADER_BYTES) - _LENGTH.size
        stop = self.position
        for _ in range(count):
            start = stop + _LENGTH.size
            if stop > last:
                stop = start
                break
            stop = start + _LENGTH.unpack_from(self.data, stop)[0]
            yield start, stop
        self._advance(stop - self.position)

    def _advance(self, size: int) -> int:
        """Returns the position before."""
        start = self.position
        self.position += size
        if self.position > len(self.data):
            raise EOFError
        if self.position > MAX_HEADER_BYTES:
            raise ValueError(f"its header is larger than the limit of {MAX_HEADER_BYTES >> 20} MiB")
        return start
