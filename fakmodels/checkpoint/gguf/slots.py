"""Where each of a model's tensors lies in a file, and how it is rearranged on the way there and back."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from ... import ops
from ...decoder import Decoder
from ...families.draft_head import stored_name
from ...layers import RMSNorm
from ...layers.feed_forward import Experts
from ...layers.matrices import Matrices
from .layout import GgufLayout, HeadParts

_HEAD_TENSORS = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "model.norm": "shared_head_norm",
}


@dataclass(frozen=True)
class Slot:
    """One of our tensors. A file may hold its rows in another order, and split between two tensors."""

    name: str
    module: nn.Module
    names: tuple[str, ...]  # in the file
    layer: int | None
    row_order: Callable[[Tensor], Tensor] | None
    column_order: Callable[[Tensor], Tensor] | None
    head_parts: HeadParts | None

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def is_matrix(self) -> bool:
        return isinstance(self.module, Matrices) and self.leaf in self.module.matrix_names

    @property
    def is_transposed(self) -> bool:
        """Whether our dense tensor is [..., in, out]."""
        return self.is_matrix and bool(self.module.inputs_first)

    @property
    def value(self) -> Tensor | ops.Packed:
        """With the axes that the file has, and our order along each."""
        if isinstance(self.module, Matrices) and self.is_matrix:
            return self.module.matrix(self.leaf)
        tensor: Tensor = getattr(self.module, self.leaf)
        return tensor.squeeze(1) if tensor.dim() == 3 else tensor  # a convolution's taps

    @property
    def row_axis(self) -> int:
        """Experts' biases are the one thing with two axes whose outputs run along the last."""
        return -1 if len(self.value.shape) == 1 or self.leaf.endswith("_bias") else -2

    def part_shape(self, parts: int) -> tuple[int, ...]:
        shape = list(self.value.shape)
        shape[self.row_axis] //= parts
        return tuple(shape)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its tensors in the file, by their names."""
        if self.head_parts is None:
            return dict.fromkeys(self.names, self.part_shape(len(self.names)))
        parts = self.split(torch.empty(self.value.shape, device="meta"))
        return {name: tuple(part.shape) for name, part in zip(self.names, parts, strict=True)}

    def split(self, rows: Tensor) -> list[Tensor]:
        """Into its tensors in the file."""
        if self.head_parts is None:
            return list(rows.chunk(len(self.names), self.row_axis))
        keys, values = rows.unflatten(0, (self.head_parts.heads, -1)).tensor_split([self.head_parts.key_rows], dim=1)
        return [keys.mT, values]

    def rows(self) -> Tensor | None:
        """Our index of each of the file's rows, through all its parts. None if they are in our order."""
        return _unless_plain(self.row_order, self.value.shape[self.row_axis])

    def columns(self) -> Tensor | None:
        return _unless_plain(self.column_order, self.value.shape[-1])

    @property
    def changes_values(self) -> bool:
        return bool(self._offset) or self.leaf == "A_log"

    def to_file(self, values: Tensor) -> Tensor:
        """A file has the 1 of Gemma's norms added in, and a recurrent head's decay without its logarithm."""
        return -values.exp() if self.leaf == "A_log" else values + self._offset

    def from_file(self, values: Tensor) -> Tensor:
        return values.neg().log() if self.leaf == "A_log" else values - self._offset

    @property
    def _offset(self) -> float:
        return self.module.offset if isinstance(self.module, RMSNorm) else 0.0


def slots(model: Decoder, layout: GgufLayout) -> Iterator[Slot]:
    """A tied head has none. The model has no adapter, and its matrices may be packed."""
    for path, module in model.named_modules():
        if module is model.lm_head and model.spec.tied:
            continue
        matrices = module.matrix_names if isinstance(module, Matrices) else ()
        buffers = module.float32_buffers if isinstance(module, Matrices) else dict(module.named_buffers(recurse=False))
        for leaf in dict.fromkeys([*matrices, *dict(module.named_parameters(recurse=False)), *buffers]):
            yield _slot(model, layout, f"{path}.{leaf}", module)


def head_slots(head: Decoder, layout: GgufLayout, layer: int) -> Iterator[Slot]:
    """A draft head is the file's last layer, which has this number. Its slots have a checkpoint's names."""
    own = {name: f"blk.0.nextn.{theirs}" for name, theirs in _HEAD_TENSORS.items()}
    for slot in slots(head, replace(layout, tensors={**layout.tensors, **own})):
        names = tuple(f"blk.{layer}.{name.removeprefix('blk.0.')}" for name in slot.names)
        yield replace(slot, name=stored_name(slot.name), names=names, layer=layer)


def _slot(model: Decoder, layout: GgufLayout, name: str, module: nn.Module) -> Slot:
    within = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)
    layer = int(within[1]) if within else None
    key = within[2] if within else name
    suffix = ""
    if key not in layout.tensors:
        key, _, leaf = key.rpartition(".")
        suffix = f".{leaf}"
    prefix = "" if layer is None else f"blk.{layer}."
    names = tuple(prefix + each + suffix for each in layout.tensors[key].split())

    mixer = model.spec.layers[layer or 0].attention
    rows = partial(layout.rows[key], mixer) if key in layout.rows else None
    columns = partial(layout.columns[key], mixer) if key in layout.columns else None
    is_interleaved = isinstance(module, Experts) and module.spec.interleaved and "gate_up" in key
    head_parts = layout.by_head[key](mixer) if key in layout.by_head else None
    return Slot(name, module, names, layer, _even_then_odd if is_interleaved else rows, columns, head_parts)


def _even_then_odd(rows: Tensor) -> Tensor:
    return torch.cat([rows[0::2], rows[1::2]])


def _unless_plain(order: Callable[[Tensor], Tensor] | None, count: int) -> Tensor | None:
    if order is None:
        return None
    plain = torch.arange(count, device="cpu")
    return None if order(plain).equal(plain) else order(plain)


def block_order(columns: Tensor, block: int) -> Tensor | None:
    """The same order of columns as one of whole blocks, if it splits none."""
    blocks = columns.view(-1, block)
    firsts = blocks[:, :1]
    is_whole = not (firsts % block).any() and (blocks - firsts == torch.arange(block, device="cpu")).all()
    return firsts.flatten() // block if is_whole else None
