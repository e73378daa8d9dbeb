"""Qwen3.5-0.8B and Gemma 4 E2B against llama.cpp and PEFT, and how the delta rule grows with the length."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from . import generation, training
from .contestants import PROMPT
from .harness import Row, seconds
from .workers import TakeTurn, race, worker

QWEN = ("qwen3.5-0.8b",)
GEMMA = ("gemma-4-e2b",)
FORMATS = ("int4", "bf16")
_HEADS = 16  # of 128 channels, as in Qwen3.5-0.8B
_DIM = 128


def qwen_decode(rounds: int, formats: Sequence[str] = FORMATS) -> Iterator[Row]:
    return generation.decode(rounds, QWEN, formats)


def qwen_prefill(rounds: int, formats: Sequence[str] = FORMATS, tokens: int = PROMPT) -> Iterator[Row]:
    return generation.prefill(rounds, QWEN, formats, tokens)


def qwen_lora(rounds: int, tokens: int = training.TOKENS) -> Iterator[Row]:
    return training.lora(rounds, QWEN, tokens)


def gemma_decode(rounds: int, formats: Sequence[str] = FORMATS) -> Iterator[Row]:
    return generation.decode(rounds, GEMMA, formats)


def gemma_prefill(rounds: int, formats: Sequence[str] = FORMATS, tokens: int = PROMPT) -> Iterator[Row]:
    for row in generation.prefill(rounds, GEMMA, formats, tokens):
        yield replace(row, note="20 of the 35 layers run for the last token alone")


def delta_rule(rounds: int, tokens: int = 1024) -> Iterator[Row]:
    """One layer's forward and backward pass. Memory is the growth of the peak over that of a one-token pass."""
    lengths = {"idle": 1, "short": tokens, "long": 10 * tokens}
    samples = race(3 * rounds, {name: worker(_delta_passes, length) for name, length in lengths.items()})
    idle, short, long = samples.values()
    case = f"delta rule, forward and backward at {10 * tokens:,} tokens"
    yield Row(f"{case}: time", "ms", long["ms"], f"at {tokens:,}", short["ms"])
    short_peak, long_peak = (max(each["peak"]) - max(idle["peak"]) for each in (short, long))
    yield Row(f"{case}: memory", "MiB", [long_peak], f"at {tokens:,}", [short_peak], "inputs and gradients included")


def _delta_passes(take_turn: TakeTurn, length: int) -> None:
    from fakmodels import ops

    q, k, v, grad = (torch.randn(1, length, _HEADS, _DIM).transpose(1, 2) for _ in range(4))
    decay = -0.1 * torch.rand(1, _HEADS, length)
    beta = torch.rand(1, _HEADS, length)
    inputs = [tensor.requires_grad_() for tensor in (q, k, v, decay, beta)]

    def both_passes() -> None:
        torch.autograd.grad(ops.gated_delta(q, k, v, decay, beta, normalize=True), inputs, grad)

    while True:
        take_turn({"ms": 1000 * seconds(both_passes)})
