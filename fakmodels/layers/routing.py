"""What the routers chose in one pass, and the loss that keeps their experts evenly used."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .. import ops


class Routing(NamedTuple):
    logits: Tensor  # [tokens, experts]
    chosen: Tensor  # [tokens, k]
    is_sigmoid: bool = False  # an expert's probability is then its share of all the sigmoids


_collecting: ContextVar[list[Routing] | None] = ContextVar("routing", default=None)


def collecting_through_wrapper(routing: list[Routing]) -> AbstractContextManager[None]:
    """A user's wrapper hands its MoE no context, so the list reaches the MoE this way."""
    if torch.compiler.is_compiling():
        raise ValueError("router_loss_weight cannot see into a replaced feed-forward block under torch.compile")
    return ops.holding(_collecting, routing)


def routing_of_wrapper() -> list[Routing] | None:
    return None if torch.compiler.is_compiling() else _collecting.get()


def balancing_loss(routing: list[Routing], counted: Tensor) -> Tensor:
    """experts * sum over e of (picks of e per token) * (mean probability of e), pooled over layers; k if even.

    `counted` [tokens] is False for padding.
    """
    logits = torch.cat([logsigmoid(layer.logits) if layer.is_sigmoid else layer.logits for layer in routing])
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    chosen = torch.cat([layer.chosen for layer in routing])
    experts = logits.shape[1]
    shares = counted.repeat(len(routing))[:, None].to(logits.dtype)  # of each token in the means
    shares = shares / shares.sum().clamp(min=1)
    probabilities, order = ops.route(logits, experts, renormalize=False)  # the whole softmax, best first
    picks = (torch.zeros_like(logits).scatter(1, chosen, 1.0) * shares).sum(dim=0)
    return experts * (probabilities * shares * picks[order]).sum()
