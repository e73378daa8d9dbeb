"""The numbers by which one engine suits each kind of device."""

from bisect import bisect_left
from typing import NamedTuple

import torch


class Limits(NamedTuple):
    """The defaults are a CPU's."""

    requests: int = 16  # that run at once, unless the user says
    pass_tokens: int = 512  # of prompts, in one pass
    pass_tokens_while_decoding: int = 256  # fewer, since every answer stalls for that long
    step_tokens: int = 32  # up to which short prompts fill a replayed step, which spares them a pass through Python
    step_sizes: tuple[int, ...] = (1, 2, 4, 6, 8, 12, 16, 24, 32)  # and then multiples of half the last
    recorded_tokens: int = 128  # over all sizes that are kept. Each keeps its logits, and a layer's activations.
    free_share: float | None = None  # of the device's free memory that a cache may take, unless the user says
    is_queued: bool = False  # work is queued, so the host prepares a step while the one before it runs

    # Drafts. Costs are in steps of one token, which read the weights anyway.
    longest_draft: int = 7
    largest_drafted_step: int = 16  # past this, a step is bound by arithmetic, and a guess costs as much as a token
    token_cost: float = 0.06  # of one more token, with 16-bit weights
    token_cost_in_a_mixture: float = 0.3  # where it also wakes other experts
    draft_cost: float = 0.0  # of having any draft

    def padded(self, tokens: int) -> int:
        """Recording takes longer than a step, so steps are padded to a few sizes."""
        if tokens > self.step_sizes[-1]:
            return tokens + -tokens % (self.step_sizes[-1] // 2)
        return self.step_sizes[bisect_left(self.step_sizes, tokens)]


_BY_DEVICE = {
    "mps": Limits(free_share=0.5),
    "cuda": Limits(
        requests=256,
        pass_tokens=8192,
        pass_tokens_while_decoding=8192,
        step_tokens=128,
        step_sizes=(1, 2, 4, 8, 16, 32, 64, 128),
        recorded_tokens=4096,
        free_share=0.8,
        is_queued=True,
        largest_drafted_step=32,
        token_cost=0.02,
        token_cost_in_a_mixture=0.15,
        draft_cost=0.8,  # the host must wait for the token before, and the kernels for one token no longer serve
    ),
}


def limits(device: torch.device) -> Limits:
    return _BY_DEVICE.get(device.type, Limits())
