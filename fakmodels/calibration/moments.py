"""What calibration remembers of a matrix's inputs, and how far it trusts that."""

import torch
from torch import Tensor

from ..ops import backends

_STRIP = 512  # rows of xᵀx that are found together


class Moments:
    """The sum of xᵀx over inputs x. It is symmetric, so only strips that reach the diagonal are found."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.width = width
        self.tokens = 0
        self.strips = {
            start: torch.zeros(min(_STRIP, width - start), min(start + _STRIP, width), device=device)
            for start in range(0, width, _STRIP)
        }

    def add(self, x: Tensor) -> None:
        """Inputs are rounded to bfloat16 for speed, but sums are not: the total must stay positive definite."""
        columns = x.reshape(-1, self.width).bfloat16().T.contiguous()  # [width, tokens]
        backend = backends.select(x.device, torch.float32)
        for start, strip in self.strips.items():
            stop = start + len(strip)
            backend.matmul(columns[start:stop].float(), columns[:stop], into=strip, rounding="fast")
        self.tokens += columns.shape[1]

    def hessian(self) -> Tensor | None:
        """The sum, drawn towards what holds for any text: further, the fewer tokens it has seen. None without any.

        Few tokens miss inputs that other text uses, and show correlations that it lacks. The amounts are those that
        kept SmolLM2's layers best on text of another kind.
        """
        total = self.strips[0].new_zeros(self.width, self.width)
        for start, strip in self.strips.items():
            stop = start + len(strip)
            total[:stop, start:stop] = strip.T
            total[start:stop, :stop] = strip
        strength = total.diagonal()
        if not strength.isfinite().all():
            raise ValueError("its inputs are not finite")
        if not strength.any():
            return None
        typical = strength[strength > 0].median()  # the mean is that of a few huge inputs
        strength += 0.2 * typical + strength.mean() * (16 / self.tokens) ** 2  # a rare expert's inputs all count alike
        strength *= 1.05 + 0.5 * self.width / self.tokens
        return total
