"""Which calls of the gated delta rule and its convolution have kernels, and the inputs on which the guard tries them.

The convolution's take four neighbouring taps. The rule's take bfloat16 heads of 128 channels, for keys and for values.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ..guard import Draw
from ..portable import DeltaInputs
from . import conv, decay, delta
from .guarded import Guarded
from .scratch import Arguments, by_rows

CHUNKED_DTYPES = (torch.bfloat16,)  # float16 lacks the range for a state, and float32 tiles do not fit a program
_LENGTH = 150  # of a scratch row: two chunks and a part


class Recurrences(Guarded):
    def log_decay(self, x: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
        variant = x.shape[1], x.dtype, log_rate.dtype, bias.dtype
        return self.run(decay.forward, super().log_decay, by_rows, variant, x, log_rate, bias)

    def log_decay_backward(self, grad: Tensor, x: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
        variant = x.shape[1], x.dtype, log_rate.dtype, bias.dtype
        return self.run(decay.backward, super().log_decay_backward, by_rows, variant, grad, x, log_rate, bias)

    def causal_conv(
        self, x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None, dilation: int = 1
    ) -> Tensor:
        arguments = x, weight, starts, mask
        if weight.shape[1] != conv.TAPS or dilation != 1 or not x.numel():
            return super().causal_conv(*arguments, dilation)
        return self.run(conv.forward, super().causal_conv, _conv_scratch, _conv_variant(*arguments), *arguments)

    def causal_conv_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None, dilation: int = 1
    ) -> tuple[Tensor, Tensor]:
        arguments = x, weight, starts, mask
        if weight.shape[1] != conv.TAPS or dilation != 1 or not x.numel():
            return super().causal_conv_backward(grad, *arguments, dilation)
        variant = grad.dtype, _conv_variant(*arguments)
        return self.run(conv.backward, super().causal_conv_backward, _conv_backward_scratch, variant, grad, *arguments)

    def gated_delta(self, inputs: DeltaInputs, starts: Tensor | None, mask: Tensor | None) -> Tensor:
        arguments = inputs, starts, mask
        if not _fits(inputs):
            return super().gated_delta(*arguments)
        return self.run(delta.forward, super().gated_delta, _delta_scratch, _delta_variant(*arguments), *arguments)

    def gated_delta_backward(
        self, grad: Tensor, inputs: DeltaInputs, starts: Tensor | None, mask: Tensor | None
    ) -> list[Tensor]:
        arguments = inputs, starts, mask
        portable = super().gated_delta_backward
        if not _fits(inputs) or grad.dtype != inputs.v.dtype:
            return portable(grad, *arguments)
        return self.run(delta.backward, portable, _delta_backward_scratch, _delta_variant(*arguments), grad, *arguments)


def _fits(inputs: DeltaInputs) -> bool:
    _, k, v, *_ = inputs
    return v.dtype in CHUNKED_DTYPES and k.shape[3] == v.shape[3] == delta.DIM.value and v.numel() > 0


def _conv_variant(x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None) -> Hashable:
    return x.shape[2], x.dtype, weight.dtype, starts is None, mask is None


def _delta_variant(inputs: DeltaInputs, starts: Tensor | None, mask: Tensor | None) -> Hashable:
    _, k, v, g, beta, normalize = inputs
    batch, heads, _, _ = v.shape
    columns = delta.sweep_columns(batch, heads, v.device)
    return k.shape[1], heads, columns, v.dtype, g.dtype, beta.dtype, normalize, starts is None


def fewest_runs(runs: int, heads: int, device: torch.device) -> int:
    """As many as select the same sweep."""
    columns = delta.sweep_columns(runs, heads, device)
    return next(count for count in range(1, runs + 1) if delta.sweep_columns(count, heads, device) == columns)


def rule_scratch(draw: Draw, g: Tensor, beta: Tensor, *leading: int) -> tuple[Tensor, Tensor]:
    """A decay that lets a state outlast a chunk, and a beta from 0 to 1."""
    return draw.like(g, *leading).abs_().div_(-50), draw.like(beta, *leading).sigmoid_()


def _packing(draw: Draw, batch: int, starts: Tensor | None, mask: Tensor | None) -> Arguments:
    return (
        None if starts is None else (draw.arange(0, _LENGTH) // 100 * 100).repeat(batch, 1),
        None if mask is None else draw.indices(8, batch, _LENGTH) > 0,
    )


def _conv_scratch(draw: Draw, x: Tensor, weight: Tensor, starts: Tensor | None, mask: Tensor | None) -> Arguments:
    return draw.like(x, 2, _LENGTH), draw.like(weight), *_packing(draw, 2, starts, mask)


def _conv_backward_scratch(draw: Draw, grad: Tensor, *arguments: Any) -> Arguments:
    return draw.like(grad, 2, _LENGTH), *_conv_scratch(draw, *arguments)


def _delta_scratch(draw: Draw, inputs: DeltaInputs, starts: Tensor | None, mask: Tensor | None) -> Arguments:
    heads = inputs.v.shape[1]
    batch = fewest_runs(len(inputs.v), heads, draw.device)
    q, k, v = (draw.like(x, batch, x.shape[1], _LENGTH) for x in inputs[:3])
    k /= k.shape[3] ** 0.5  # long keys would make the state grow without bound
    g, beta = rule_scratch(draw, inputs.g, inputs.beta, batch, heads, _LENGTH)
    return DeltaInputs(q, k, v, g, beta, inputs.normalize), *_packing(draw, batch, starts, mask)


def _delta_backward_scratch(draw: Draw, grad: Tensor, *arguments: Any) -> Arguments:
    inputs, starts, mask = _delta_scratch(draw, *arguments)
    return draw.like(grad, *inputs.v.shape), inputs, starts, mask
