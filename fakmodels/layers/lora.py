"""A low-rank adapter."""

from torch import Tensor, nn

from .. import ops
from .hooks import built_in, is_watched


@built_in
class LoRA(nn.Module):
    """The update scale * b @ a, where a is [rank, in] and b is [out, rank], or stacks of those.

    The op of its matrix usually reads a and b, and the module is called only if it `must_be_called`.
    """

    def __init__(self, a: Tensor, b: Tensor, scale: float, dropout: float = 0.0) -> None:
        super().__init__()
        self.a = nn.Parameter(a)
        self.b = nn.Parameter(b)
        self.scale = scale
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        """What it adds to the output of its projection."""
        dropped = nn.functional.dropout(x, self.dropout, self.training).to(self.a.dtype)
        return ops.linear(ops.linear(dropped, self.a), self.b) * self.scale

    @property
    def must_be_called(self) -> bool:
        """Whether it drops inputs, or runs a user's code."""
        return (self.training and self.dropout > 0) or is_watched(self) or type(self).forward is not _ORIGINAL_FORWARD

    def extra_repr(self) -> str:
        return f"rank={self.a.shape[-2]}, scale={self.scale}"


_ORIGINAL_FORWARD = LoRA.forward
