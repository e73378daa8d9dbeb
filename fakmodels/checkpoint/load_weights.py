"""Fill a model on the meta device from a checkpoint: strictly, and with no second copy of anything in memory."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..decoder import Decoder
from ..devices import PACKED_BYTES, check_fits, choose_dtype
from ..families import Family
from ..layers import MoE
from ..layers.feed_forward import Experts
from ..layers.matrices import Matrices, named_matrices
from .safetensors_io import Stored

log = logging.getLogger("fakmodels")
HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_PIECE_BYTES = 2**23  # converted at a time


def by_our_names(cls: type[Decoder], tensors: dict[str, Stored]) -> dict[str, Stored]:
    rename = cls.tensor_name if issubclass(cls, Family) else Family.tensor_name
    renamed: dict[str, Stored] = {}
    for stored_name, stored in tensors.items():
        if (name := rename(stored_name)) in renamed:
            raise ValueError(f"the checkpoint holds {name} twice, under two names")
        if name is not None:
            renamed[name] = stored
    return renamed


def drop_repeated_head(tensors: dict[str, Stored]) -> bool:
    """A tied checkpoint may store its table twice, or as the head alone. False if the two differ."""
    if HEAD not in tensors:
        return True
    head, table = tensors[HEAD], tensors.setdefault(TABLE, tensors[HEAD])
    if (
        (head.shape, head.dtype) != (table.shape, table.dtype)
        or head.dtype is None
        or len(head.shape) != 2
        or 0 in head.shape
    ):
        return False
    if not all(torch.equal(a, b) for a, b in zip(_pieces(head), _pieces(table), strict=True)):
        return False
    del tensors[HEAD]
    return True


def per_expert_names(path: str, experts: Experts, name: str) -> list[str]:
    """The tensors of a checkpoint that keeps each expert apart, in the order in which they make up the stack."""
    parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else ("down_proj",)
    return [f"{path}.{expert}.{part}.weight" for expert in range(experts.spec.experts) for part in parts]


def fill(
    model: Decoder, tensors: dict[str, Stored], device: torch.device, dtype: torch.dtype | str | None, quantize: Any
) -> None:
    """`tensors` must be exactly the model's. Each is mapped if it can be used as stored, and otherwise converted."""
    _adopt_packed(model, tensors, quantize)
    sources = _match(model, dict(tensors))
    floats = [stored for stored in tensors.values() if stored.dtype in _FLOATS]
    dtype = choose_dtype(dtype or max(floats, key=lambda stored: stored.stop - stored.start).dtype or "", device)
    packing, left = _to_quantize(model) if quantize else ({}, [])
    if left:
        log.warning("Not quantised, as their width is no multiple of 32: %d matrices, from %s", len(left), left[0])
    state = model.state_dict(keep_vars=True)

    def is_mapped(name: str) -> bool:
        first, *others = sources[name]
        # Among quantised matrices even a norm's weight is copied: reading it would map megabytes of its neighbours.
        as_stored = not state[name].is_floating_point() or (first.dtype == dtype and not packing)
        return device.type == "cpu" and not others and as_stored

    copied = [name for name in sources if not is_mapped(name)]
    dense = sum(state[name].numel() for name in copied if state[name].is_floating_point())
    packed = sum(state[name].nbytes for name in copied if not state[name].is_floating_point())
    check_fits(packed + dense * PACKED_BYTES.get(quantize, dtype.itemsize), dense, device, packed)

    for name, parts in sources.items():
        path, _, leaf = name.rpartition(".")
        module, like = model.get_submodule(path), state[name]
        if name in packing:
            packing[name].pack(leaf, _quantized(name, parts, like, packing[name].inputs_first, quantize, device))
            continue
        wanted = dtype if like.is_floating_point() else like.dtype
        tensor = parts[0].map() if is_mapped(name) else _converted(parts, like, wanted, device)
        setattr(module, leaf, nn.Parameter(tensor) if isinstance(like, nn.Parameter) else tensor)
    model.model.embed_tokens.model_dtype = dtype
    if model.spec.tied:
        model.tie_weights()


def _adopt_packed(model: Decoder, tensors: dict[str, Stored], quantize: str | None) -> None:
    """Where the checkpoint has a packed matrix, make the model expect one."""
    for path, module, name in named_matrices(model):
        blocks, scales = tensors.get(f"{path}.{name}_blocks"), tensors.get(f"{path}.{name}_scales")
        if blocks is None and scales is None:
            continue
        if blocks is None or scales is None:
            raise ValueError(f"the checkpoint lacks {path}.{name}_{'scales' if blocks else 'blocks'}")
        format = "int8" if blocks.dtype == torch.int8 else "mxfp4" if scales.dtype == torch.uint8 else "int4"
        if quantize and format not in (quantize, "mxfp4"):
            raise ValueError(f"this model is already {format}: make {quantize} from the original weights")
        if (shape := module.matrix(name).shape)[-1] % 32:
            raise ValueError(f"{path}.{name} is packed, but its width of {shape[-1]} is no multiple of 32")
        module.pack(name, ops.Packed.empty(shape, format, torch.device("meta")))


def _match(model: Decoder, tensors: dict[str, Stored]) -> dict[str, list[Stored]]:
    """For each of the model's tensors, the stored ones that make it up."""
    sources: dict[str, list[Stored]] = {}
    for name, like in model.state_dict().items():
        if model.spec.tied and name.startswith("lm_head."):
            continue
        path, _, leaf = name.rpartition(".")
        module, names, shape = model.get_submodule(path), [name], tuple(like.shape)
        if isinstance(module, Experts) and leaf in module.matrix_names and not (module.inputs_first or name in tensors):
            names = per_expert_names(path, module, leaf)
            shape = (like.shape[0] * like.shape[1] // len(names), like.shape[2])
        for part in names:
            if (stored := tensors.pop(part, None)) is None:
                raise ValueError(f"the checkpoint lacks {part}")
            if stored.shape != shape:
                raise ValueError(f"{part} has shape {list(stored.shape)}, but the config implies {list(shape)}")
            if stored.dtype not in (_FLOATS if like.is_floating_point() else (like.dtype,)):
                raise ValueError(f"{part} has the unsupported dtype {stored.dtype_name}")
            sources.setdefault(name, []).append(stored)
    if tensors:
        more = f" and {len(tensors) - 1} more" if len(tensors) > 1 else ""
        raise ValueError(f"the checkpoint holds {min(tensors)}{more}, which this architecture does not have")
    return sources


def _to_quantize(model: Decoder) -> tuple[dict[str, Matrices], list[str]]:
    """The dense matrices to pack, and those whose width forbids it. Routers stay: their errors change what runs."""
    routers = {getattr(module, module.spec.router_name) for module in model.modules() if isinstance(module, MoE)}
    dense = {name for name, _ in model.named_parameters() if not (model.spec.tied and name == HEAD)}
    chosen, awkward = {}, []
    for path, module, name in named_matrices(model):
        if f"{path}.{name}" in dense and module not in routers:
            if module.matrix(name).shape[-1] % 32:
                awkward.append(f"{path}.{name}")
            else:
                chosen[f"{path}.{name}"] = module
    return chosen, awkward


def packed_formats(model: Decoder, quantize: str | None) -> dict[str, str]:
    """Of a model built on the meta device, the matrices that would be packed once it is loaded."""
    formats = dict.fromkeys(_to_quantize(model)[0], quantize) if quantize else {}
    if (model.origin.config or {}).get("quantization_config"):
        experts = (f"{path}.{name}" for path, module, name in named_matrices(model) if isinstance(module, Experts))
        formats |= dict.fromkeys(experts, "mxfp4")
    return formats


def weight_bytes(model: Decoder, quantize: str | None) -> int:
    """What such a model would hold, from a 16-bit or MXFP4 checkpoint."""
    sizes = {name: PACKED_BYTES[format] for name, format in packed_formats(model, quantize).items()}
    return round(sum(parameter.numel() * sizes.get(name, 2) for name, parameter in model.named_parameters()))


def _pieces(*parts: Stored) -> Iterator[Tensor]:
    """The tensors in slices of their first axis. Each slice's pages are given back once it has been used."""
    for stored in parts:
        whole = stored.map()
        for piece in whole.split(max(1, _PIECE_BYTES * len(whole) // whole.nbytes)):
            yield piece
            stored.release()


def _converted(parts: list[Stored], like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    result = torch.empty(like.shape, dtype=dtype, device=device)
    flat, start = result.view(-1), 0
    for piece in _pieces(*parts):
        flat[start : start + piece.numel()] = piece.view(-1)
        start += piece.numel()
    return result


def _quantized(
    name: str, parts: list[Stored], like: Tensor, inputs_first: bool, format: Any, device: torch.device
) -> ops.Packed:
    result = ops.Packed.empty((like.mT if inputs_first else like).shape, format, device)
    blocks, scales = result.blocks, result.scales
    start = 0
    for piece in _pieces(*parts):
        try:
            packed = ops.quantize((piece.mT if inputs_first else piece).to(device), format)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        done = slice(start, start + packed.scales.numel())
        blocks.flatten(0, -2)[done], scales.view(-1)[done] = packed.blocks.flatten(0, -2), packed.scales.view(-1)
        start = done.stop
    return result
