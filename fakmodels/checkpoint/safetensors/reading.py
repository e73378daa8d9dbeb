"""The tensors of a safetensors checkpoint, mapped from their files rather than read."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from ...utils.files import read_settings
from ..mapped_file import MappedFile

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_SHARDS = 1024
MAX_LISTING_BYTES = 2**25  # a listing of tensors is an index or a file's header
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PIECE_BYTES = 2**23
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "U32": torch.uint32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
}


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. The mapping is private: writing to the tensor never changes the file."""

    file: MappedFile
    start: int
    stop: int
    dtype_name: str
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype | None:
        return _DTYPES.get(self.dtype_name)

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    @property
    def is_float_matrix(self) -> bool:
        return self.dtype in FLOATS and len(self.shape) == 2 and 0 not in self.shape

    @property
    def packed_as(self) -> str | None:
        """The format, if this one tensor is a whole packed matrix, as in a GGUF file."""
        return None

    @property
    def maps(self) -> bool:
        """Whether `map` takes no memory."""
        return True

    @property
    def halves(self) -> Sequence["Stored"]:
        """The experts' gate and up, if this is the two together and a file has them packed and apart."""
        return ()

    def map(self) -> Tensor:
        return self.shaped(self.file.view(self.start, self.stop))

    def read(self) -> Tensor:
        """To use and drop, which gives its pages back."""
        return self.shaped(self.file.window(self.start, self.stop))

    def pieces(self) -> Iterator[Tensor]:
        row_bytes = self.nbytes // self.shape[0]
        step = max(1, _PIECE_BYTES // row_bytes) * row_bytes
        for start in range(self.start, self.stop, step):
            raw = self.file.window(start, min(start + step, self.stop))
            yield _typed(raw, _DTYPES[self.dtype_name]).view(-1, *self.shape[1:])

    def unbind(self) -> list["Stored"]:
        """The entries along its first axis, if it holds any."""
        if not self.shape or self.start == self.stop:
            return []
        size = self.nbytes // self.shape[0]
        starts = range(self.start, self.stop, size or self.stop)
        return [replace(self, start=start, stop=start + size, shape=self.shape[1:]) for start in starts]

    def shaped(self, raw: Tensor) -> Tensor:
        return _typed(raw, _DTYPES[self.dtype_name]).view(self.shape)

    def release(self) -> None:
        self.file.release()


def pieces(*parts: Stored) -> Iterator[Tensor]:
    """The tensors in slices of their first axis. Each slice's pages are given back once it is dropped."""
    for stored in parts:
        yield from stored.pieces()


def _typed(raw: Tensor, dtype: torch.dtype) -> Tensor:
    aligned = raw.clone() if raw.data_ptr() % dtype.itemsize else raw
    return aligned.view(dtype)


def has_weights(folder: Path) -> bool:
    return all((folder / name).exists() for name in weight_files(folder))


def weight_files(folder: Path) -> list[str]:
    """The names of a checkpoint's safetensors files."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    shards = read_settings(folder / INDEX, MAX_LISTING_BYTES).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise ValueError(f"{folder / INDEX} has no weight_map from tensors to files")
    names = sorted(set(shards.values()))
    if len(names) > MAX_SHARDS:
        raise ValueError(f"{folder / INDEX} names more than {MAX_SHARDS:,} files")
    for name in names:
        if not re.fullmatch(r"[\w .()+-]{1,200}\.safetensors", name):  # no path, and no pattern for the hub to expand
            raise ValueError(f"{folder / INDEX} names {name!r:.80}, which is not a safetensors file in its own folder")
    return names


def open_tensors(folder: Path) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for name in weight_files(folder):
        found = open_file(folder / name)
        if twice := tensors.keys() & found.keys():
            raise ValueError(f"{min(twice)} is in two shards of {folder}")
        tensors |= found
    return tensors


def open_file(path: Path) -> dict[str, Stored]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing (only safetensors weights are read)")
    with path.open("rb") as file:
        data_start = 8 + int.from_bytes(file.read(8), "little")
        if MAX_LISTING_BYTES < data_start <= path.stat().st_size:
            raise ValueError(f"the header of {path} is larger than the limit of {MAX_LISTING_BYTES >> 20} MiB")
        try:
            safetensors.safe_open(path, "np")  # checks the header against the file's size
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is cut off or damaged; fetch it again ({error!s:.200})") from None
        header = json.loads(file.read(data_start - 8))
    mapped = MappedFile(path)
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        tensors[name] = Stored(mapped, data_start + start, data_start + stop, entry["dtype"], tuple(entry["shape"]))
    return tensors
