"""The gated activations by name, with their constants."""

from dataclasses import dataclass
from typing import Literal, get_args

from .checks import check_positive

Activation = Literal["silu", "gelu_tanh", "gelu_erf", "clamped_swiglu"]
ACTIVATIONS: tuple[str, ...] = get_args(Activation)  # kernels number them in this order
# gpt-oss's constants
ALPHA = 1.702
LIMIT = 7.0


@dataclass(frozen=True)
class Gating:
    """act(gate) * up. Only clamped_swiglu reads the constants: g * sigmoid(alpha * g) * (u + 1), after clamping."""

    activation: str
    alpha: float = ALPHA
    limit: float = LIMIT

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"unknown activation {self.activation!r}: choose from {', '.join(ACTIVATIONS)}")
        check_positive("alpha", self.alpha)
        check_positive("limit", self.limit)
