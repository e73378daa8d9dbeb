"""Choosing each row's next token where its logits are, with its own settings.

Every back end makes the same draw. A token's weight is exp((logit - the largest) / temperature). Top-k, top-p and
min-p, in that order, each set the weights below some threshold to 0, and ties with the last token kept are kept too.
Then comes a race, which the largest weight over exponential noise wins with a chance in proportion to that weight.
Blocks of the vocabulary race first, and then the winner's tokens, which takes few random numbers. Those are a hash of
the row's key, so the draw depends on nothing else in the batch. See core/draws.py.
"""

import numpy as np
from torch import Tensor

from .backends import select
from .core.checks import check_float, check_shape
from .core.draws import DRAW


def sample(logits: Tensor, draws: np.ndarray) -> Tensor:
    """[2, rows] in int64: each row's token, and 1 if its largest logit was finite and none was NaN, or else 0.

    logits is [rows, vocabulary], and `draws` has a DRAW for each row. The token is in the vocabulary either way, so a
    next step may use it before the host has looked. Nothing here waits for the device.
    """
    check_shape("logits", check_float("logits", logits).shape, len(draws), "vocabulary")
    if draws.dtype != DRAW or not logits.numel():
        raise ValueError("sample needs logits, and an array of DRAW with an entry for each of their rows")
    return select(logits.device, logits.dtype).sample(logits, draws)
