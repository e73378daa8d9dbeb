"""Choosing the codes and scales of packed blocks, in torch."""

import torch
from torch import Tensor

# int4 codes run from -8 to 7. Each try maps a block's largest magnitude to minus one of these, then refits the scale.
INT4_SCALE_CANDIDATES = (6.5, 7.0, 7.25, 7.5, 7.75, 8.0, 8.25, 8.5, 8.75, 9.0, 9.5, -7.0, -7.5)
_PIECE = 2**16  # blocks at a time


def quantize(blocks: Tensor, format: str) -> tuple[Tensor, Tensor]:
    pieces = [(_int8 if format == "int8" else _int4)(piece.float()) for piece in blocks.split(_PIECE)]
    return torch.cat([codes for codes, _ in pieces]), torch.cat([scales for _, scales in pieces]).half().squeeze(1)


def _int8(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales = blocks.abs().amax(dim=1, keepdim=True) / 127
    return _codes(blocks, scales, -127, 127).to(torch.int8), scales


def _int4(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Errors count by their value's square. Plain least squares clips the largest values, which matter most."""
    extreme = blocks.gather(1, blocks.abs().argmax(dim=1, keepdim=True))
    scales = extreme / -8
    best = torch.zeros_like(extreme)
    for candidate in INT4_SCALE_CANDIDATES:
        codes = _codes(blocks, extreme / -candidate, -8, 7)
        weighted = codes * blocks.square()
        overlap = (weighted * blocks).sum(dim=1, keepdim=True)
        fitted = overlap / (weighted * codes).sum(dim=1, keepdim=True).clamp(min=1e-30)
        explained = fitted * overlap  # a constant, less the weighted squared error
        scales = torch.where(explained > best, fitted, scales)
        best = torch.maximum(explained, best)
    nibbles = (_codes(blocks, scales, -8, 7) + 8).to(torch.uint8)
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales


def _codes(blocks: Tensor, scales: Tensor, low: int, high: int) -> Tensor:
    """The nearest codes for the scales as they will be stored."""
    stored = scales.half().float()
    return (blocks / stored).masked_fill(stored == 0, 0).round().clamp(low, high)


def nearest_grid(
    values: Tensor, costs: Tensor, feedback: Tensor | None, scales: Tensor, offsets: Tensor, low: int, high: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Every try at once, one weight of each group at a time."""
    scales, offsets = (tries.flatten(0, 1) for tries in torch.broadcast_tensors(scales[:, None], offsets))
    inverses = scales.reciprocal().masked_fill(scales == 0, 0)
    codes = values.new_empty(len(values), *scales.shape)  # [group, tries, count]
    errors = torch.empty_like(codes)
    totals = torch.zeros_like(scales)
    for j in range(len(values)):
        wanted = value = values[j] - offsets
        if feedback is not None:
            wanted = value + torch.tensordot(feedback[j, :j], errors[:j], dims=1)
        codes[j] = (wanted * inverses).round_().clamp_(low, high)
        rounded = codes[j] * scales
        errors[j] = value - rounded
        totals.addcmul_((wanted - rounded).square_(), costs[j])
    best = totals.argmin(dim=0, keepdim=True)
    best_codes = codes.take_along_dim(best[None], dim=1)[:, 0]
    return best_codes, scales.gather(0, best)[0], offsets.gather(0, best)[0]
