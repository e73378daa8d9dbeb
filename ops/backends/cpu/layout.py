"""A kernel's arguments by name. Names, types and places come from the C declarations, which the library exports."""

import ctypes
import re
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

Fields = Mapping[str, Any]  # the values of one struct, by name; a struct inside it is another such mapping
Word = Tensor | int | float | None  # eight bytes: a tensor is its address, and None a null pointer

_POINTEES = {"float": torch.float32, "i64": torch.int64, "int16_t": torch.int16, "char": None, "void": None}


class _Field(NamedTuple):
    name: str
    type: str  # in C, without `const` or `*`
    is_pointer: bool
    inner: "Layout | None"  # of a struct


class Layout:
    """One struct that the kernels declare with ARGUMENTS."""

    def __init__(self, library: ctypes.CDLL, name: str) -> None:
        self.name = name
        self.fields = _parse(library, _exported_text(library, f"{name}_declaration"))
        self._names = {field.name for field in self.fields}
        self._formats = {name: number for number, name in enumerate(_exported_text(library, "format_names").split())}
        self.codes: str = "".join(_code(field) for field in self.fields)
        self._struct = struct.Struct(self.codes)

    @property
    def size(self) -> int:
        return self._struct.size

    def words(self, values: Fields) -> list[Word]:
        """The values in C's order. Every field must be given, and a tensor must hold what its pointer points to."""
        if values.keys() != self._names:
            raise TypeError(f"{self.name} was given the wrong fields: {', '.join(sorted(self._names ^ set(values)))}")
        words: list[Word] = []
        for name, kind, is_pointer, inner in self.fields:
            value = values[name]
            if inner is not None:
                words += inner.words(value)
            elif is_pointer:
                if value is not None and _POINTEES[kind] not in (None, value.dtype):
                    raise TypeError(f"{self.name}.{name} points to {kind}, not to {value.dtype}")
                words.append(value)
            elif kind == "Format":
                if value not in self._formats:
                    raise ValueError(f"the C kernels know no format {value!r}")
                words.append(self._formats[value])
            else:
                words.append(float(value) if kind == "double" else value)
        return words

    def pack(self, words: list[Word]) -> bytes:
        return self._struct.pack(*[_address(word) if isinstance(word, Tensor) else word or 0 for word in words])


def _exported_text(library: ctypes.CDLL, symbol: str) -> str:
    return ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(library, symbol))).decode()


def _parse(library: ctypes.CDLL, declaration: str) -> list[_Field]:
    """Reads such text as `const float *x, *y; i64 count; Dense weight;`."""
    fields = []
    for kind, declarators in re.findall(r"(?:const )?(\w+) ([^;]+);", declaration):
        for star, name in re.findall(r"(\*?)(\w+)", declarators):
            is_struct = not star and kind not in ("i64", "double", "Format")
            fields.append(_Field(name, kind, bool(star), Layout(library, kind) if is_struct else None))
    return fields


def _code(field: _Field) -> str:
    """For the struct module."""
    if field.inner is not None:
        return field.inner.codes
    return "d" if field.type == "double" else "q"


def _address(tensor: Tensor) -> int:
    address = tensor.data_ptr()
    if not address and tensor.numel():
        raise TypeError(f"the C kernels cannot read a {type(tensor).__name__} that has no memory of its own")
    return address
