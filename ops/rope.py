"""Rotary position embedding: the frequencies, with their scalings, and the rotation."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from . import backends
from .backends import Backend
from .core.checks import check_devices, check_float, check_integer, check_positive, check_shape
from .core.dtypes import wide_dtype
from .core.function import Gradients, Op, apply, manual_backward

Scaling = Literal["default", "linear", "llama3", "yarn"]


@dataclass(frozen=True)
class Rope:
    """Channel i of a head is paired with i + dim/2, and turns at theta ** (-2i / dim) before scaling."""

    dim: int
    theta: float = 10_000.0
    scaling: Scaling = "default"
    factor: float = 1.0
    original_context: int = 8192  # llama3 and yarn
    slow_turns: float = 1.0  # pairs that turn less often than this in the original context are divided by factor,
    fast_turns: float = 32.0  # those that turn more often than this are left alone, and those between are blended
    truncate: bool = True  # yarn: widen the blend to whole channels
    amplitude: float = 1.0  # multiplies cos and sin (yarn's attention factor)
    growth: float = 0.0  # at position p, the amplitude is times 1 + growth * ln(1 + p // original_context)
    turning: float = 1.0  # the share of the pairs that turn at all: the fastest ones
    divisors: tuple[float, ...] | None = None  # of each pair's frequency, before scaling (LongRoPE's factors)

    def __post_init__(self) -> None:
        if self.scaling not in get_args(Scaling):
            raise ValueError(f"unsupported RoPE type {self.scaling!r}: choose from {', '.join(get_args(Scaling))}")
        if self.dim <= 0 or self.dim % 2:
            raise ValueError(f"RoPE needs an even head size, not {self.dim}")
        for name in ("theta", "factor", "original_context", "slow_turns", "fast_turns", "amplitude"):
            check_positive(f"RoPE's {name}", getattr(self, name))
        if self.theta <= 1 or self.fast_turns <= self.slow_turns:
            raise ValueError("RoPE's theta must exceed 1, and its high frequency bound its low one")
        if not (0 <= self.turning <= 1 and 0 <= self.growth < math.inf):
            raise ValueError("RoPE's turning share must be from 0 to 1, and its growth finite and not negative")
        if self.divisors is not None:
            object.__setattr__(self, "divisors", tuple(self.divisors))  # a list could not be hashed
            if len(self.divisors) != self.dim // 2:
                raise ValueError(f"RoPE needs a divisor for each of {self.dim // 2} pairs, not {len(self.divisors)}")
            for divisor in self.divisors:
                check_positive("each of RoPE's divisors", divisor)

    def frequencies(self) -> Tensor:
        """[dim / 2], in float32 on the CPU."""
        pairs = torch.arange(self.dim // 2, dtype=torch.float32, device="cpu")
        plain = 1.0 / self.theta ** (2 * pairs / self.dim)
        if self.divisors is not None:
            plain = plain / torch.tensor(self.divisors, dtype=torch.float32, device="cpu")
        plain[int(self.turning * self.dim // 2) :] = 0
        if self.scaling == "default":
            return plain
        if self.scaling == "linear":
            return plain / self.factor
        if self.scaling == "llama3":
            turns = self.original_context * plain / (2 * math.pi)
            kept = ((turns - self.slow_turns) / (self.fast_turns - self.slow_turns)).clamp(0, 1)
        else:
            low = self._pair_that_turns(self.fast_turns)
            high = self._pair_that_turns(self.slow_turns)
            if self.truncate:
                low = math.floor(low)
                high = math.ceil(high)
            low = max(low, 0)
            high = min(high, self.dim - 1)
            kept = 1 - ((pairs - low) / ((high - low) or 0.001)).clamp(0, 1)
        return kept * plain + (1 - kept) * plain / self.factor

    def _pair_that_turns(self, turns: float) -> float:
        return self.dim * math.log(self.original_context / (2 * math.pi * turns)) / (2 * math.log(self.theta))

    def table(self, positions: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """cos and sin for positions [batch, length], each [batch, length, dim / 2], for inputs of `dtype`."""
        check_integer("positions", positions)
        check_shape("positions", positions.shape, "batch", "length")
        backend = backends.select(positions.device, dtype)
        frequencies = self._frequencies_beside(positions)
        return backend.rope_table(
            positions, frequencies, self.amplitude, self.growth, self.original_context, wide_dtype(dtype)
        )

    def _frequencies_beside(self, positions: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or type(positions) is not Tensor:  # traced tensors must not be kept
            return self.frequencies().to(positions.device)
        key = self, positions.device
        if key not in _frequencies:
            _frequencies[key] = self.frequencies().to(positions.device)
        return _frequencies[key]


# Kept here and not in a module's buffer, which `Module.to(dtype)` would round.
_frequencies: dict[tuple[Rope, torch.device], Tensor] = {}


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, partial: bool = False) -> Tensor:
    """Rotate x [batch, heads, length, dim] by a `Rope.table`, whose batch may be 1. The table gets no gradient.

    With `partial`, the table may be that of a narrower head. The first channels turn, and the others stay as they are.
    """
    check_shape("x", check_float("x", x).shape, "batch", "heads", "length", "dim")
    dim = x.shape[3]
    if partial and check_float("cos", cos).dim() == 3:
        dim = min(dim, 2 * cos.shape[2])
    check_table(x, cos, sin, dim)
    return apply(Rotation, x, cos, sin)


def check_table(x: Tensor, cos: Tensor, sin: Tensor, dim: int) -> None:
    """That it can turn `dim` channels of x."""
    check_float("cos", cos)
    check_float("sin", sin)
    batch, _, length, _ = x.shape
    if dim % 2:
        raise ValueError(f"RoPE needs an even head size, not {dim}")
    check_shape("cos", cos.shape, 1 if cos.shape[:1] == (1,) else batch, length, dim // 2)
    check_shape("sin", sin.shape, *cos.shape)
    check_devices(x, cos, sin)
    if cos.requires_grad or sin.requires_grad:
        raise ValueError("rope has no gradient for cos and sin: detach them")


class Rotation(Op):
    """(a, b) becomes (a cos - b sin, b cos + a sin), where a and b are the halves of x [batch, heads, length, dim].

    cos and sin are [batch or 1, length, dim / 2]. dx is g turned the other way. Any further channels of x are kept.
    """

    @staticmethod
    def forward(ctx: Any, backend: Backend, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(cos, sin)
        return backend.rotate(x, cos, sin)

    @staticmethod
    @manual_backward
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        cos, sin = ctx.saved_tensors
        return None, ctx.backend.rotate(grad, cos, -sin), None, None
