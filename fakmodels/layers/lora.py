"""A low-rank adapter's parameters."""

from torch import Tensor, nn

from .hooks import built_in


@built_in
class LoRA(nn.Module):
    """The update scale * b @ a, where a is [rank, in] and b is [out, rank], or stacks of those."""

    def __init__(self, a: Tensor, b: Tensor, scale: float, dropout: float = 0.0) -> None:
        super().__init__()
        self.a = nn.Parameter(a)
        self.b = nn.Parameter(b)
        self.scale = scale
        self.dropout = dropout

    def extra_repr(self) -> str:
        return f"rank={self.a.shape[-2]}, scale={self.scale}"
