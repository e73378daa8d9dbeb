"""Turn a dense matrix into a packed one."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from .. import backends
from ..backends import Backend
from ..core.checks import check_devices, check_float, check_shape
from . import block_writers
from .formats import BLOCK, FORMATS
from .gptq import ErrorFeedback, round_alone
from .grids import GRIDS, units_of
from .packed import Packed

# Rows are worked on in pieces of about this many weights: few enough for a CPU's cache, or enough for long matmuls.
_CACHED_PIECE = 2**18
_LARGE_PIECE = 2**24
_LARGEST_E4M3 = 448


def quantize(matrix: Tensor, format: str, *, hessian: Tensor | None = None) -> Packed:
    """Pack [out, in] or [experts, out, in] as int8, int4 or fp8, or as GGUF's q8_0, q4_0, q5_0, q5_1 or q4_k to q6_k.

    `in` must be a multiple of 32, or of 256 for the K formats. A positive definite `hessian` [in, in], such as xᵀx for
    typical inputs x, has the codes chosen to keep the matrix's output on those. Otherwise they keep its values.
    """
    check_float("matrix", matrix)
    if format not in (*GRIDS, "fp8"):
        raise ValueError(f"unknown quantisation {format!r}: choose from {', '.join(GRIDS)}, fp8")
    block = FORMATS[format].block
    if matrix.dim() not in (2, 3) or matrix.shape[-1] % block:
        raise ValueError(f"{format} needs a matrix whose width is a multiple of {block}, not {list(matrix.shape)}")
    if hessian is not None:
        if format == "fp8":
            raise ValueError("fp8 is not calibrated: its steps are uneven. Choose int8, or leave the calibration out")
        check_shape("hessian", check_float("hessian", hessian).shape, matrix.shape[-1], matrix.shape[-1])
        check_devices(matrix, hessian)
    if matrix.is_meta or not matrix.numel():
        return Packed.empty(matrix.shape, format, matrix.device)

    matrix = matrix.detach()
    if format == "fp8":
        pieces = matrix.flatten(0, -2).split(max(1, _piece_size(matrix, None) // matrix.shape[-1]))
        return _joined([_to_fp8(rows) for rows in pieces], matrix.shape[:-1])
    if hessian is None and format in ("int8", "int4"):
        return _in_one_pass(backends.select(matrix.device, matrix.dtype), matrix, format)
    with torch.autocast(matrix.device.type, enabled=False):
        backend = backends.select(matrix.device, torch.float32)
        return _joined(list(_pieces(backend, matrix.flatten(0, -2), format, hessian)), matrix.shape[:-1])


def _to_fp8(rows: Tensor) -> Packed:
    """Each group's largest magnitude becomes E4M3's."""
    groups = rows.float().unflatten(1, (-1, FORMATS["fp8"].group_for(rows.shape[1])))
    scales = groups.abs().amax(dim=2, keepdim=True) / _LARGEST_E4M3
    _check_finite("fp8", scales)
    scaled = groups / scales.clamp(min=torch.finfo(torch.float32).tiny)
    codes = (scaled.cpu() if rows.is_mps else scaled).to(torch.float8_e4m3fn).view(torch.uint8).to(rows.device)
    return Packed(codes.reshape(len(rows), -1, BLOCK), scales[..., 0].view(torch.int32), format="fp8")


def _piece_size(matrix: Tensor, hessian: Tensor | None) -> int:
    return _CACHED_PIECE if hessian is None and matrix.is_cpu else _LARGE_PIECE


def _in_one_pass(backend: Backend, matrix: Tensor, format: str) -> Packed:
    """Quick enough for loading. int8 scales a block's largest magnitude to 127, and int4 tries a few scales."""
    blocks, scales = backend.quantize(matrix.reshape(-1, BLOCK), format)
    _check_finite(format, scales)
    shape = (*matrix.shape[:-1], matrix.shape[-1] // BLOCK)
    return Packed(blocks.view(*shape, blocks.shape[-1]), scales.view(torch.int16).view(shape))


def _pieces(backend: Backend, matrix: Tensor, format: str, hessian: Tensor | None) -> Iterator[Packed]:
    grid = GRIDS[format]
    round_rows = partial(round_alone, grid) if hessian is None else ErrorFeedback(grid, hessian.detach().float()).round
    for rows in matrix.split(max(1, _piece_size(matrix, hessian) // matrix.shape[1])):
        rows = rows.float()
        units = units_of(grid, rows)
        codes, scales, offsets = round_rows(backend, rows, units)
        _check_finite(format, scales + offsets)
        yield block_writers.write(format, codes, scales, offsets, units)


def _joined(pieces: list[Packed], rows: Sequence[int]) -> Packed:
    blocks = torch.cat([piece.blocks for piece in pieces]).unflatten(0, rows)
    scales = [piece.scales for piece in pieces if piece.scales is not None]
    return Packed(blocks, torch.cat(scales).unflatten(0, rows) if scales else None, format=pieces[0].format)


def _check_finite(format: str, scales: Tensor) -> None:
    if not scales.isfinite().all():
        raise ValueError(f"the matrix holds a value that is not finite or is too large for {format}")
