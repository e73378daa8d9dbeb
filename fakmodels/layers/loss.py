"""The training loss of a decoder: which token each position must predict, and what the sum is divided by."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..ops import IGNORED
from .routing import Routing, balancing_loss


def next_tokens(labels: Tensor, hidden: Tensor, position_ids: Tensor | None) -> Tensor:
    """What each position must predict: the label one place on."""
    if labels.shape != hidden.shape[:2]:
        raise ValueError(f"labels must have shape {list(hidden.shape[:2])}, not {list(labels.shape)}")
    if position_ids is not None:  # nothing predicts the first token of a packed example
        labels = labels.masked_fill(position_ids == 0, IGNORED)
    return nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


def next_token_loss(
    summed_loss: Callable[[Tensor, Tensor], Tensor],
    hidden: Tensor,
    labels: Tensor,
    *,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    num_items: int | Tensor | None,
    routing: list[Routing] | None,
    router_loss_weight: float,
) -> Tensor:
    """`summed_loss(hidden, targets)` stands for the head. The other arguments are `Decoder.forward`'s."""
    targets = next_tokens(labels, hidden, position_ids)
    labelled = (targets != IGNORED).sum()
    total = summed_loss(hidden, targets)
    if routing:
        real = torch.ones_like(labels) if attention_mask is None else attention_mask
        total = total + router_loss_weight * labelled * balancing_loss(routing, real.flatten() != 0)
    count = labelled if num_items is None else num_items
    return total / (count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1))
