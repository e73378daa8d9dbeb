"""The fused gates and the FFN block against plain torch, at Qwen3-0.6B's sizes."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F

from fakmodels import ops

from .harness import Row, limits, seconds, share


def _clamped_swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


PLAIN: dict[ops.Activation, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "silu": lambda gate, up: F.silu(gate) * up,
    "gelu_tanh": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
    "gelu_erf": lambda gate, up: F.gelu(gate) * up,
    "clamped_swiglu": _clamped_swiglu,
}


def ffn_operations(tokens: int, width: int, inner: int) -> int:
    """Three matmuls, and three operations for each gated element."""
    return 3 * 2 * tokens * width * inner + 3 * tokens * inner


def _rates(amount: float, repeats: int, *contestants: Callable[[], object]) -> list[list[float]]:
    turns = [[amount / seconds(contestant) / 1e9 for contestant in contestants] for _ in range(repeats + 2)]
    return [list(rates) for rates in zip(*turns[2:], strict=True)]


@torch.no_grad()
def against_torch(rounds: int) -> Iterator[Row]:
    width, inner = 1024, 3072
    for tokens in (512, 4096):
        gate, up = torch.randn(2, tokens, inner)
        for name, plain in PLAIN.items():
            fused = partial(ops.gated_activation, gate, up, activation=name)
            ours, peer = _rates(3 * gate.nbytes, 10 * rounds, fused, partial(plain, gate, up))
            yield Row(f"{name} gate, {tokens:,} x {inner:,}", "GB/s", ours, "torch", peer)

    x = torch.randn(512, width)
    w_gate, w_up = torch.randn(2, inner, width) / 32
    w_down = torch.randn(width, inner) / 32
    for dtype in (torch.float32, torch.bfloat16):
        ours, peer = _rates(
            ffn_operations(512, width, inner),
            5 * rounds,
            partial(ops.gated_ffn, x, w_gate.to(dtype), w_up.to(dtype), w_down.to(dtype), activation="silu"),
            lambda: F.linear(F.silu(F.linear(x, w_gate)) * F.linear(x, w_up), w_down),
        )
        note = share(median(ours) * 1e9, [limits()["flops"]], "GFLOP/s")
        yield Row(f"FFN block, 512 tokens, {str(dtype)[6:]} weights", "GFLOP/s", ours, "torch float32", peer, note)
