"""A GGUF file as a checkpoint: an architecture, tensors under our names, and settings for generation."""

import json
import logging
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...origin import Usage
from ...text import Tokenizer
from ...text.gguf_vocabulary import read_token_settings, read_vocabulary
from ...utils.config_reader import ConfigReader
from ...utils.errors import errors_in
from ...utils.validation import validated
from ..architecture import Architecture
from ..draft_head import empty_head
from ..fingerprint import source_fingerprint
from ..notes import GGUF_NOTES, usage_in
from ..safetensors.reading import Stored
from . import ollama
from .container import GgufFile, GgufTensor, block_sizes
from .layout import Contents, GgufLayout
from .settings import layout_named, read_settings
from .slots import Slot, block_order, head_slots, slots

log = logging.getLogger("fakmodels")
ROPE_FREQS = "rope_freqs.weight"
SAMPLING = {  # under general.sampling, by their names in generation_config.json
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}
# Some converters store these as one tensor, with the rows of each after those of the one before.
_FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}
_OTHER_MEDIA = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")


class GgufCheckpoint:
    """Opening one checks the header. What it gives has been checked against the architecture too."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = GgufFile(path)
        self._metadata = ConfigReader(self._file.metadata)
        self._name = str(self._file.metadata.get("general.architecture"))
        self._tensors = ollama.respell_tensors(self._name, self._file.tensors)

    def architecture(self) -> Architecture:
        with errors_in(self.path):
            metadata = self._file.metadata
            layout = self._layout()
            if metadata.get("general.type", "model") != "model":
                raise ValueError(f"its type is {metadata['general.type']!r:.40}, and only a model can be read")
            prefix = f"{self._name}."
            keys = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
            if "rope.scale_linear" in keys:  # its older name
                keys.setdefault("rope.scaling.factor", keys.pop("rope.scale_linear"))
            keys = ollama.respell_keys(self._name, keys, self._tensors)
            shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
            return read_settings(layout, Contents(ConfigReader(keys, prefix), shapes, self._rope_divisors()))

    def tensors(self, architecture: Architecture) -> dict[str, Stored]:
        """Every tensor of the file is accounted for, and each has the shape that the architecture implies."""
        model = architecture.on_meta()
        layout = self._layout()
        wanted = list(slots(model, layout))
        last = len(model.spec.layers)
        if layout.reads_drafts and f"blk.{last}.nextn.eh_proj.weight" in self._tensors:
            wanted += head_slots(empty_head(model.spec), layout, last)
        unmatched = {name: tensor for name, tensor in self._tensors.items() if name != ROPE_FREQS}
        with errors_in(self.path):
            _split_fused(unmatched, {name: slot for slot in wanted for name in slot.names})
            tensors = {slot.name: _take(unmatched, slot) for slot in wanted}
            ours = {theirs: name for name, theirs in layout.tensors.items()}
            for name in unmatched:
                within = re.fullmatch(r"blk\.(\d{1,4})\.(\w+)\..*", name)
                is_draft = within and int(within[1]) >= last
                is_unused = within and model.ignores_tensor(f"model.layers.{within[1]}.{ours.get(within[2])}.weight")
                has_drafts = f"{layout.name}.nextn_predict_layers" in self._file.metadata
                if not (name.startswith(_OTHER_MEDIA) or is_unused or (is_draft and has_drafts)):
                    raise ValueError(f"it holds {name!r}, which this architecture does not have")
        return tensors

    def generation_config(self) -> dict[str, Any]:
        with errors_in(self.path):
            stated = {
                ours: self._metadata.get(f"general.sampling.{key}", kind, None)
                for ours, (key, kind) in SAMPLING.items()
            }
            config = {key: value for key, value in stated.items() if value is not None}
            if config.keys() - {"repetition_penalty"}:
                config["do_sample"] = True
            return config | read_token_settings(self._file.metadata)

    def usage(self) -> Usage:
        with errors_in(self.path):
            notes = json.loads(self._metadata.get(GGUF_NOTES, str, "{}"))
            return usage_in(validated(dict, notes, GGUF_NOTES))

    def fingerprint(self) -> str:
        metadata = self._file.metadata
        return source_fingerprint(
            {key: metadata[key] for key in metadata if key.startswith(f"{self._name}.")}, self._file.tensors
        )

    def tokenizer(self, pre_tokenizer: str | None = None) -> Tokenizer | None:
        with errors_in(self.path):
            published = read_vocabulary(ollama.respell_vocabulary(self._name, self._file.metadata), pre_tokenizer)
        table = self._file.tensors.get("token_embd.weight")
        if published and table and (count := published.backend.get_vocab_size()) > table.shape[0]:
            log.warning("%s lists %d tokens, of which the model can read only %d", self.path, count, table.shape[0])
        return published and Tokenizer(self.path, published)

    def _layout(self) -> GgufLayout:
        return layout_named(ollama.ARCHITECTURES.get(self._name, self._name))

    def _rope_divisors(self) -> list[float] | None:
        tensor = self._file.tensors.get(ROPE_FREQS)
        if tensor and (tensor.packed_as or len(tensor.shape) != 1 or tensor.shape[0] > 4096):
            raise ValueError(f"{ROPE_FREQS} is not a number for each pair of a head's channels")
        return tensor.read().tolist() if tensor else None


def natural_dtype(tensors: dict[str, Stored]) -> torch.dtype:
    """That of the dense matrices if they are most of the file, and else the one that the norms were published in."""
    largest = max(tensors.values(), key=lambda stored: stored.nbytes)
    if largest.dtype and not any(stored.packed_as for stored in tensors.values()):
        return largest.dtype
    norm = tensors["model.norm.weight"].read().float()
    exact = (
        dtype for dtype in (torch.bfloat16, torch.float16) if torch.allclose(norm.to(dtype).float(), norm, 0, 2e-7)
    )
    return next(exact, torch.float32)


def _split_fused(tensors: dict[str, GgufTensor], wanted: dict[str, Slot]) -> None:
    for name in [name for name in tensors if name not in wanted]:
        found = re.fullmatch(r"(blk\.\d+\.)(\w+)(\.weight|\.bias)", name)
        if not found or found[2] not in _FUSED:
            continue
        names = [each for part in _FUSED[found[2]] if (each := found[1] + part + found[3]) in wanted]
        counts = [wanted[each].value.shape[0] for each in names]
        fused = tensors[name]
        if sum(counts) != fused.shape[0] or tensors.keys() & names or (fused.packed_as and len(fused.shape) == 1):
            continue  # and it is refused as a tensor that has no place
        row_bytes = fused.nbytes // fused.shape[0]
        start = tensors.pop(name).start
        for each, count in zip(names, counts, strict=True):
            tensors[each] = replace(fused, start=start, stop=start + count * row_bytes, shape=(count, *fused.shape[1:]))
            start += count * row_bytes


def _take(tensors: dict[str, GgufTensor], slot: Slot) -> Stored:
    names = slot.names
    if slot.leaf.startswith("gate_up_proj"):  # a file may keep the experts' gate and up together or apart
        ending = names[0].rpartition(".")[2]
        together, *apart = (f"blk.{slot.layer}.ffn_{part}_exps.{ending}" for part in ("gate_up", "gate", "up"))
        names = (together,) if together in tensors else tuple(apart)
    parts: list[GgufTensor] = []
    for name, shape in replace(slot, names=names).shapes.items():
        if name not in tensors:
            raise ValueError(f"it lacks {name}")
        part = tensors.pop(name)
        if part.shape[-1] != shape[-1] or _squeezed(part.shape) != _squeezed(shape):
            raise ValueError(f"{name} has shape {list(part.shape)}, but the keys imply {list(shape)}")
        if part.packed_as and not slot.is_matrix:
            raise ValueError(f"{name} is {part.dtype_name}, and only matrices may be packed")
        if parts and part.dtype_name != parts[0].dtype_name and not slot.head_parts:
            raise ValueError(f"{names[0]} is {parts[0].dtype_name} and {name} is {part.dtype_name}: they must be alike")
        parts.append(replace(part, shape=shape))

    first = parts[0]
    our_shape = tuple(getattr(slot.module, slot.leaf).shape)
    if slot.head_parts:
        return _HeadsJoined(first.file, 0, 4 * math.prod(our_shape), "F32", our_shape, slot, parts)
    columns = slot.columns()
    is_plain = len(parts) == 1 and slot.rows() is None and columns is None and not slot.changes_values
    if is_plain and (first.packed_as or not slot.is_transposed):
        return replace(first, shape=first.shape if first.packed_as else our_shape)
    splits_blocks = columns is not None and block_order(columns, block_sizes(first.dtype_name)[0]) is None
    type_name = "F32" if splits_blocks or slot.changes_values else first.dtype_name
    is_packed = first.packed_as and not splits_blocks
    size = 4 * math.prod(our_shape) if type_name == "F32" else sum(part.nbytes for part in parts)
    return _Rearranged(first.file, 0, size, type_name, slot.part_shape(1) if is_packed else our_shape, slot, parts)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


@dataclass(frozen=True)
class _Rearranged(GgufTensor):
    """A tensor that is copied out of the file in our order. The file's own pages for it are not kept."""

    slot: Slot
    parts: list[GgufTensor]

    @property
    def maps(self) -> bool:
        return False

    @property
    def halves(self) -> list[GgufTensor]:
        return self.parts if self.packed_as and len(self.parts) == 2 else []

    def map(self) -> Tensor:
        return self.read()

    def pieces(self) -> Iterator[Tensor]:
        yield self.read()

    def read(self) -> Tensor:
        slot = self.slot
        result = self._joined()
        if (columns := slot.columns()) is not None:
            result = self._with_our_columns(result, columns)
        if self.packed_as:
            return result
        if slot.changes_values:
            result = slot.from_file(result.float())
        return (result.mT if slot.is_transposed else result).contiguous().view(self.shape)

    def _joined(self) -> Tensor:
        axis = self.slot.row_axis
        count = self.slot.value.shape[axis]
        rows = self.slot.rows()
        rows = torch.arange(count, device="cpu") if rows is None else rows
        result = None
        for part, its_rows in zip(self.parts, rows.chunk(len(self.parts)), strict=True):
            values = part.read()
            if result is None:
                shape = list(values.shape)
                shape[axis] = count
                result = values.new_empty(shape)
            result.movedim(axis, 0)[its_rows] = values.movedim(axis, 0)
        assert result is not None
        return result

    def _with_our_columns(self, values: Tensor, columns: Tensor) -> Tensor:
        """Whole blocks move as they are. A matrix whose blocks would be split is widened."""
        stored = self.parts[0]
        blocks = block_order(columns, block_sizes(stored.dtype_name)[0])
        if blocks is None:
            return ops.Packed.from_gguf(values, str(stored.packed_as)).unpack()[:, columns.argsort()]
        return values.unflatten(1, (len(blocks), -1))[:, blocks.argsort()].flatten(1)


class _HeadsJoined(_Rearranged):
    """From its two stacks of heads. The blocks of a transposed one are not ours, so both are widened."""

    def read(self) -> Tensor:
        keys, values = (
            ops.Packed.from_gguf(part.read(), part.packed_as).unpack() if part.packed_as else part.read().float()
            for part in self.parts
        )
        return torch.cat([keys.mT, values], dim=1).flatten(0, 1)
