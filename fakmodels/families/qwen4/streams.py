"""Hyper-connections: how a body reads from several residual streams, and writes back to them.

Between modules the streams lie side by side, as [batch, length, streams * width]. There is no layer norm. A body's
input is a gated mean of the normed streams, and small projections of those make the gates.
"""

from dataclasses import dataclass
from typing import Annotated, Any

from torch import Tensor, nn

from ... import ops
from ...layers import Linear, RMSNorm
from ...layers.branch import Branch, may_fuse
from ...layers.context import Context
from ...layers.hooks import built_in
from ...layers.linear import project, router
from ...ops import reference
from ...spec import NormSpec, SpecPart, Width
from ...utils.validation import MustBe
from ..reference import ReferenceModel


@dataclass(frozen=True, kw_only=True)
class StreamsSpec(SpecPart):
    count: Annotated[int, MustBe("from 2 to 64", ge=2, le=64)]
    rank: Width  # through which the gates for reading are made

    def saved_values(self, width: int) -> int:
        """Of one hyper-connection: the streams, their norm, the gates' logits, and the body's output."""
        return 3 * self.count * width + 2 * self.rank + width


@built_in
class StreamNorm(RMSNorm):
    """Each stream is normed by itself, with its own part of the weight."""

    def __init__(self, streams: int, width: int, spec: NormSpec) -> None:
        super().__init__(streams * width, spec.eps, offset=spec.offset)
        self.streams = streams

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.view(self.streams, -1)
        return ops.stream_norm(x.unflatten(-1, weight.shape), weight, eps=self.eps, offset=self.offset).flatten(-2)


@built_in
class StreamMixer(nn.Module):
    """Reads the streams. After the last layer, one takes the place of the final norm."""

    def __init__(self, width: int, spec: StreamsSpec, norm: NormSpec) -> None:
        super().__init__()
        self.shape = spec.count, width
        self.hc_norm = StreamNorm(spec.count, width, norm)
        self.input_mix_weight_down = Linear(spec.count * width, spec.rank, bias=False)
        self.input_mix_weight_up = Linear(spec.rank, spec.count * width, bias=False)

    @property
    def weight(self) -> Tensor:
        """As a final norm's does, it tells the model's device and dtype."""
        return self.hc_norm.weight

    def forward(self, x: Tensor) -> Any:
        """[batch, length, width]"""
        (mixed,) = self.read(x, None)
        return mixed

    def read(self, x: Tensor, context: Context | None, *others: nn.Module) -> list[Tensor]:
        """The mean, and then each of the other projections of the normed streams."""
        is_fused = may_fuse(x, context, self)
        normed = self.hc_norm(x)
        low_rank, *projected = project(Branch(normed) if is_fused else normed, self.input_mix_weight_down, *others)
        hidden = ops.silu(low_rank, 1 / self.shape[0])
        (logits,) = project(Branch(hidden) if is_fused else hidden, self.input_mix_weight_up)
        return [ops.read_streams(normed.unflatten(-1, self.shape), logits.unflatten(-1, self.shape)), *projected]


@built_in
class HyperConnection(StreamMixer):
    def __init__(self, width: int, spec: StreamsSpec, norm: NormSpec) -> None:
        super().__init__(width, spec, norm)
        self.block_inject_weight = router(spec.count * width, spec.count)

    def forward(self, x: Tensor, context: Context | None = None) -> Any:
        """The body's input, and the logits [batch, length, streams] with which to write its output."""
        return tuple(self.read(x, context, self.block_inject_weight))


def written(x: Tensor, y: Tensor, logits: Tensor) -> Tensor:
    """The streams x, once they have taken a body's output y."""
    return ops.write_streams(x.unflatten(2, (logits.shape[2], y.shape[2])), y, logits).flatten(2)


def reference_norm(x: Tensor, module: Any, ref: ReferenceModel) -> Tensor:
    """[copies, tokens, streams, width], from the streams side by side."""
    shape = -1, ref.spec.width
    return ref.norm(x.unflatten(2, shape), module.weight.view(shape), ref.spec.norm)


def reference_read(normed: Tensor, module: Any, ref: ReferenceModel) -> Tensor:
    hidden = reference.silu(ref.linear(normed.flatten(2), module.input_mix_weight_down) / normed.shape[2])
    logits = ref.linear(ref.rounded(hidden), module.input_mix_weight_up)
    return ref.rounded(reference.read_streams(normed, logits.view(normed.shape)))
