"""MXFP4's two layouts, which hold the same values.

Safetensors files keep the scales apart, and inputs 2b and 2b + 1 in byte b. A GGUF block is its scale, and then inputs
b and b + 16 in byte b.
"""

import torch

from ... import ops


def for_gguf(matrix: ops.Packed) -> ops.Packed:
    """A matrix in any other format is returned as it is."""
    if matrix.format != "mxfp4" or matrix.scales is None:
        return matrix
    codes = torch.stack((matrix.blocks & 15, matrix.blocks >> 4), dim=-1).flatten(-2)
    blocks = torch.cat([matrix.scales[..., None], codes[..., :16] | codes[..., 16:] << 4], dim=-1)
    return ops.Packed.from_gguf(blocks.flatten(-2), "mxfp4_gguf")


def for_safetensors(matrix: ops.Packed) -> ops.Packed:
    """A matrix in any other format is returned as it is."""
    if matrix.format != "mxfp4_gguf":
        return matrix
    pairs = matrix.blocks[..., 1:]
    codes = torch.cat([pairs & 15, pairs >> 4], dim=-1)
    return ops.Packed(codes[..., 0::2] | codes[..., 1::2] << 4, matrix.blocks[..., 0].contiguous())
