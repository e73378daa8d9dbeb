"""Which of a model's matrices are packed, in what format, and the memory that its weights then take."""

import logging

import torch

from .. import ops
from ..decoder import Decoder
from ..layers.feed_forward import Experts
from ..layers.matrices import Matrices, named_matrices
from .safetensors.names import HEAD
from .safetensors.reading import Stored

log = logging.getLogger("fakmodels")


def formats_held(model: Decoder) -> list[str]:
    """The format of each packed matrix."""
    matrices = (module.matrix(name) for _, module, name in named_matrices(model))
    return [matrix.format for matrix in matrices if isinstance(matrix, ops.Packed)]


def quantization(model: Decoder) -> str | None:
    """The format of most of the model's quantised matrices. Those in MXFP4 were published so."""
    formats = [format for format in formats_held(model) if not format.startswith("mxfp4")]
    return max(formats, key=formats.count, default=None)


def is_quantized(tensors: dict[str, Stored]) -> bool:
    """Whether a checkpoint is. A folder's MXFP4, whose scales are bytes, leaves the other matrices to quantise."""
    return any(
        each.packed_as or (name.endswith("_scales") and each.dtype != torch.uint8) for name, each in tensors.items()
    )


def expect_packed(module: Matrices, name: str, format: str) -> None:
    """Replace a dense matrix on the meta device with a packed one."""
    module.pack(name, ops.Packed.empty(module.matrix(name).shape, format, torch.device("meta")))


def adopt_stored_formats(model: Decoder, tensors: dict[str, Stored], quantize: str | None) -> None:
    """Where the checkpoint has a packed matrix, make the model expect one."""
    for path, module, name in named_matrices(model):
        whole = tensors.get(f"{path}.{name}")
        if whole and whole.packed_as:
            if quantize:
                raise ValueError(f"this model is already quantised: make {quantize} from the original weights")
            expect_packed(module, name, whole.packed_as)
        blocks = tensors.get(f"{path}.{name}_blocks")
        scales = tensors.get(f"{path}.{name}_scales")
        if blocks is None and scales is None:
            continue
        if blocks is None or scales is None:
            raise ValueError(f"the checkpoint lacks {path}.{name}_{'scales' if blocks else 'blocks'}")
        try:
            format = ops.formats.stored_as(blocks.dtype, scales.dtype)
        except TypeError:
            dtypes = f"{blocks.dtype_name} blocks and {scales.dtype_name} scales"
            raise ValueError(f"{path}.{name} has {dtypes}, which is no packed format") from None
        if quantize and format.quantizable and format.name != quantize:
            raise ValueError(f"this model is already {format.name}: make {quantize} from the original weights")
        if not is_packable(module, name):
            raise ValueError(f"{path}.{name} is packed, but its width is no multiple of {ops.formats.BLOCK}")
        expect_packed(module, name, format.name)


def is_packable(module: Matrices, name: str) -> bool:
    return module.matrix(name).shape[-1] % ops.formats.BLOCK == 0


def to_quantize(model: Decoder) -> tuple[dict[str, Matrices], list[str]]:
    """The dense matrices to pack, and those whose width forbids it.

    Routers stay, as their errors change what runs. So does what an adapter brought, whose training would be lost.
    """
    dense = {name for name, _ in model.named_parameters() if not (model.spec.tied and name == HEAD)}
    dense -= set(model.origin.adapter_tensors)
    chosen: dict[str, Matrices] = {}
    awkward: list[str] = []
    for path, module, name in named_matrices(model):
        if f"{path}.{name}" not in dense or module.is_router or module.stays_mapped:
            continue
        if is_packable(module, name):
            chosen[f"{path}.{name}"] = module
        else:
            awkward.append(f"{path}.{name}")
    return chosen, awkward


def report_awkward(names: list[str]) -> None:
    if names:
        reason = f"their width is no multiple of {ops.formats.BLOCK}"
        log.warning("Not quantised, as %s: %d matrices, from %s", reason, len(names), names[0])


def packed_formats(model: Decoder, quantize: str | None) -> dict[str, str]:
    """Of a model built on the meta device, the matrices that would be packed once it is loaded."""
    formats = {}
    if quantize:
        chosen, _ = to_quantize(model)
        formats = dict.fromkeys(chosen, quantize)
    if (model.origin.config or {}).get("quantization_config"):
        experts = (f"{path}.{name}" for path, module, name in named_matrices(model) if isinstance(module, Experts))
        formats |= dict.fromkeys(experts, "mxfp4")
    return formats


def weight_bytes(model: Decoder, quantize: str | None, dense_bytes: int = 2) -> int:
    """What such a model would hold, with `dense_bytes` for each weight that is not packed."""
    formats = packed_formats(model, quantize)
    sizes = {name: ops.formats.named(format).bytes_per_weight for name, format in formats.items()}
    return round(sum(parameter.numel() * sizes.get(name, dense_bytes) for name, parameter in model.named_parameters()))
