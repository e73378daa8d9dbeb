"""The causal convolution in torch. Real tokens are first moved to the front of their row, so that a tap is a shift."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.dtypes import widen


class _Taps:
    """What each tap of each token meets. `window` [batch, taps - 1, channels] is what came before x, if not zeros."""

    def __init__(self, x: Tensor, taps: int, starts: Tensor | None, mask: Tensor | None, window: Tensor | None) -> None:
        self.count = taps
        self.length = x.shape[1]
        self.mask = mask
        self.order = None if mask is None else mask.int().argsort(dim=1, descending=True, stable=True)
        real = self.compacted(widen(x))
        self.inputs = F.pad(real, (0, 0, taps - 1, 0)) if window is None else torch.cat((window, real), dim=1)
        if starts is not None and self.order is not None:
            starts = starts.gather(1, self.order)
        self.examples = None if starts is None else F.pad(starts, (taps - 1, 0))

    def compacted(self, x: Tensor) -> Tensor:
        if self.mask is None or self.order is None:
            return x
        return x.where(self.mask[..., None], 0).gather(1, self.order[..., None].expand_as(x))

    def restored(self, x: Tensor) -> Tensor:
        if self.mask is None or self.order is None:
            return x
        return x.gather(1, self.order.argsort(dim=1)[..., None].expand_as(x)).where(self.mask[..., None], 0)

    def within_example(self, tap: int, x: Tensor) -> Tensor:
        """x, with zeros for the tokens whose tap would reach into another example."""
        if self.examples is None:
            return x
        is_same = self.examples[:, tap : tap + self.length] == self.examples[:, self.count - 1 :]
        return x.where(is_same[..., None], 0)

    def met_by(self, tap: int) -> Tensor:
        return self.within_example(tap, self.inputs[:, tap : tap + self.length])

    def sums(self, weight: Tensor) -> Tensor:
        weight = weight.to(self.inputs.dtype)
        total = self.met_by(0) * weight[:, 0]
        for tap in range(1, self.count):
            total.addcmul_(self.met_by(tap), weight[:, tap])
        return total


def forward(x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None) -> Tensor:
    taps = _Taps(x, weight.shape[1], starts, mask, None)
    return taps.restored(F.silu(taps.sums(weight))).to(x.dtype)


def resume(x: Tensor, weight: Tensor, mask: Tensor | None, window: Tensor) -> tuple[Tensor, Tensor]:
    """The output, and the window after the last real token."""
    taps = _Taps(x, weight.shape[1], None, mask, window)
    if mask is None:
        after = taps.inputs[:, taps.length :]
    else:
        latest = mask.sum(dim=1, keepdim=True) + torch.arange(taps.count - 1, device=x.device)
        after = taps.inputs.gather(1, latest[..., None].expand_as(window))
    return taps.restored(F.silu(taps.sums(weight))).to(x.dtype), after


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    taps = _Taps(x, weight.shape[1], starts, mask, None)
    sums = taps.sums(weight)
    step = sums.sigmoid()
    dsums = taps.compacted(widen(grad)) * step * (1 + sums * (1 - step))
    dinputs = torch.zeros_like(taps.inputs)
    for tap in range(taps.count):
        dinputs[:, tap : tap + taps.length].addcmul_(taps.within_example(tap, dsums), weight[:, tap].to(dsums.dtype))
    dweight = torch.stack([(dsums * taps.met_by(tap)).sum(dim=(0, 1)) for tap in range(taps.count)], dim=1)
    return taps.restored(dinputs[:, taps.count - 1 :]).to(grad.dtype), dweight.to(weight.dtype)
