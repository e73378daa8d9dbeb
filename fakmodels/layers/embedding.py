"""The table of token embeddings."""

import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from .. import ops
from .division import Division, Share
from .hooks import built_in
from .matrices import Matrices


@built_in
class Embedding(Matrices, nn.Embedding):
    """An `nn.Embedding` on `ops.embedding`, times a fixed scale. It returns the dtype that activations have."""

    def __init__(self, vocab_size: int, width: int, *, padding_idx: int | None = None, scale: float = 1.0) -> None:
        super().__init__(vocab_size, width, padding_idx)
        # The scale is rounded to the weights' dtype, as the models that have one were trained.
        dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64
        self.scales = {dtype: _rounded(scale, dtype) for dtype in dtypes}
        self.model_dtype = self.weight.dtype  # which a packed table cannot tell

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.model_dtype = fn(torch.empty(0, dtype=self.model_dtype, device="cpu")).dtype  # follow `Module.to`
        return super()._apply(fn, recurse)

    def forward(self, input: Tensor) -> Tensor:
        table = self.matrix()
        stored = table.dtype if isinstance(table, Tensor) and not self.stays_mapped else self.model_dtype
        dtype = torch.float32 if input.is_cpu and stored != torch.float64 else stored
        return ops.embedding(input, table, scale=self.scales[stored], padding_idx=self.padding_idx, dtype=dtype)

    def divide(self, share: Share) -> Division:
        return Division(None, {"weight": share.part(self.num_embeddings, "tokens")})


def _rounded(value: float, dtype: torch.dtype) -> float:
    bits = 1 - round(math.log2(torch.finfo(dtype).eps))
    fraction, exponent = math.frexp(value)
    return math.ldexp(round(fraction * 2**bits), exponent - bits)
