"""The causal convolution in torch. Real tokens are first moved to the front of their row, so that a tap is a shift."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.dtypes import widen


class Taps:
    """What each tap of each token meets. `window` [batch, reach, channels] is what came before x, if not zeros."""

    def __init__(
        self, x: Tensor, taps: int, dilation: int, starts: Tensor | None, mask: Tensor | None, window: Tensor | None
    ) -> None:
        self.count = taps
        self.dilation = dilation
        self.reach = (taps - 1) * dilation
        self.length = x.shape[1]
        self.mask = mask
        self.order = None if mask is None else mask.int().argsort(dim=1, descending=True, stable=True)
        real = self.compacted(x)
        self.inputs = F.pad(real, (0, 0, self.reach, 0)) if window is None else torch.cat((window, real), dim=1)
        if starts is not None and self.order is not None:
            starts = starts.gather(1, self.order)
        self.examples = None if starts is None else F.pad(starts, (self.reach, 0))

    def compacted(self, x: Tensor) -> Tensor:
        if self.mask is None or self.order is None:
            return x
        return x.where(self.mask[..., None], 0).gather(1, self.order[..., None].expand_as(x))

    def restored(self, x: Tensor) -> Tensor:
        if self.mask is None or self.order is None:
            return x
        return x.gather(1, self.order.argsort(dim=1)[..., None].expand_as(x)).where(self.mask[..., None], 0)

    def places_of(self, tap: int) -> slice:
        """Among `inputs`."""
        return slice(tap * self.dilation, tap * self.dilation + self.length)

    def within_example(self, tap: int, x: Tensor) -> Tensor:
        """x, with zeros for the tokens whose tap would reach into another example."""
        if self.examples is None:
            return x
        is_same = self.examples[:, self.places_of(tap)] == self.examples[:, self.reach :]
        return x.where(is_same[..., None], 0)

    def met_by(self, tap: int) -> Tensor:
        return self.within_example(tap, self.inputs[:, self.places_of(tap)])

    def window_after(self) -> Tensor:
        """The window that follows the last real token."""
        if self.mask is None:
            return self.inputs[:, self.length :]
        latest = self.mask.sum(dim=1, keepdim=True) + torch.arange(self.reach, device=self.mask.device)
        return self.inputs.gather(1, latest[..., None].expand(-1, -1, self.inputs.shape[2]))

    def sums(self, weight: Tensor) -> Tensor:
        weight = weight.to(self.inputs.dtype)
        total = self.met_by(0) * weight[:, 0]
        for tap in range(1, self.count):
            total.addcmul_(self.met_by(tap), weight[:, tap])
        return total


def forward(x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None, dilation: int) -> Tensor:
    taps = Taps(widen(x), weight.shape[1], dilation, starts, mask, None)
    return taps.restored(F.silu(taps.sums(weight))).to(x.dtype)


def resume(x: Tensor, weight: Tensor, mask: Tensor | None, window: Tensor, dilation: int) -> tuple[Tensor, Tensor]:
    """The output, and the window after the last real token."""
    taps = Taps(widen(x), weight.shape[1], dilation, None, mask, window)
    return taps.restored(F.silu(taps.sums(weight))).to(x.dtype), taps.window_after()


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None, dilation: int
) -> tuple[Tensor, Tensor]:
    taps = Taps(widen(x), weight.shape[1], dilation, starts, mask, None)
    sums = taps.sums(weight)
    step = sums.sigmoid()
    dsums = taps.compacted(widen(grad)) * step * (1 + sums * (1 - step))
    dinputs = torch.zeros_like(taps.inputs)
    for tap in range(taps.count):
        dinputs[:, taps.places_of(tap)].addcmul_(taps.within_example(tap, dsums), weight[:, tap].to(dsums.dtype))
    dweight = torch.stack([(dsums * taps.met_by(tap)).sum(dim=(0, 1)) for tap in range(taps.count)], dim=1)
    return taps.restored(dinputs[:, taps.reach :]).to(grad.dtype), dweight.to(weight.dtype)
