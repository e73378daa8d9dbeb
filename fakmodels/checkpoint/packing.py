"""Which of a model's matrices are packed, in what format, and the memory that its weights then take."""

import logging

import torch

from .. import ops
from ..decoder import Decoder
from ..layers.feed_forward import Experts
from ..layers.matrices import Matrices, named_matrices
from .quantized.methods import importer_for
from .safetensors.names import HEAD, TABLE
from .safetensors.reading import Stored

log = logging.getLogger("fakmodels")


def formats_held(model: Decoder) -> list[str]:
    """The format of each packed matrix."""
    matrices = (module.matrix(name) for _, module, name in named_matrices(model))
    return [matrix.format for matrix in matrices if isinstance(matrix, ops.Packed)]


def quantization(model: Decoder) -> str | None:
    """The method of an imported checkpoint, or the format of most quantised matrices. MXFP4 was published so."""
    if importer := importer_for(model.origin.config):
        return importer.label
    formats = [format for format in formats_held(model) if not format.startswith("mxfp4")]
    return max(formats, key=formats.count, default=None)


def is_foreign(model: Decoder) -> bool:
    """Whether it came from a GGUF file or another tool's quantised folder. Export starts by dequantising those."""
    return model.origin.file is not None or importer_for(model.origin.config) is not None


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
            if quantize not in (None, whole.packed_as):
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


def expected_packing(model: Decoder, quantize: str | None) -> dict[str, ops.Packed]:
    """Of a model built on the meta device, the matrices that would be packed once it is loaded, as they would be.

    Only its tensors tell how a checkpoint mixes formats, so the smallest that its config lists stands for all.
    """
    importer = importer_for(model.origin.config)
    has_mxfp4 = not importer and (model.origin.config or {}).get("quantization_config")
    chosen, _ = to_quantize(model) if quantize or importer else ({}, [])
    expected = {}
    for path, module, name in named_matrices(model):
        key, shape = f"{path}.{name}", module.matrix(name).shape
        if has_mxfp4 and isinstance(module, Experts):
            expected[key] = ops.Packed.empty(shape, "mxfp4", torch.device("meta"))
        elif key in chosen and importer:
            if (importer.packs_vocabulary or key not in (TABLE, HEAD)) and not importer.skips(path):
                expected[key] = importer.smallest(shape)
        elif key in chosen and quantize:
            expected[key] = ops.Packed.empty(shape, quantize, torch.device("meta"))
    return expected


def weight_bytes(model: Decoder, quantize: str | None, dense_bytes: int = 2) -> int:
    """What such a model would hold, with `dense_bytes` for each weight that is not packed."""
    packed = expected_packing(model, quantize)
    dense = sum(parameter.numel() for name, parameter in model.named_parameters() if name not in packed)
    return dense * dense_bytes + sum(matrix.nbytes for matrix in packed.values())
