"""How far quantising has moved a model's predictions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import ops
from ..decoder import Decoder
from .texts import Text, batches, count_tokens

_POSITIONS = 128  # whose logits are held at once


@torch.no_grad()
def divergence(original: Decoder, changed: Decoder, texts: Sequence[Text]) -> float:
    """The mean KL divergence of `changed`'s next token from `original`'s, in nats. Only the weights are rounded."""
    total = 0.0
    with ops.precision("exact"):
        for ids, positions in batches(texts, original.device):
            pieces = (_hidden(model, ids, positions).split(_POSITIONS) for model in (original, changed))
            for before, after in zip(*pieces, strict=True):
                expected = _log_probabilities(original, before)
                actual = _log_probabilities(changed, after).to(expected.device)
                total += float((expected.exp() * (expected - actual)).sum())
    return total / count_tokens(texts)


def _hidden(model: Decoder, ids: Tensor, positions: Tensor) -> Tensor:
    return model.model(ids.to(model.device), position_ids=positions.to(model.device))[0]


def _log_probabilities(model: Decoder, hidden: Tensor) -> Tensor:
    logits = model.lm_head(hidden).float()
    return (ops.softcap(logits, model.spec.logit_softcap) if model.spec.logit_softcap else logits).log_softmax(dim=1)
