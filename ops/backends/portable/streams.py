"""Several residual streams [tokens, streams, width], in torch."""

from torch import Tensor

from ...core.dtypes import widen

LEAST_SCORE = 1e-6  # below which the root's slope would have no bound


def scores(q: Tensor, k: Tensor) -> Tensor:
    """[tokens, streams], in float32 or wider."""
    return (widen(q) * k).sum(dim=2) * q.shape[2] ** -0.5


def signed_root(scores: Tensor) -> Tensor:
    return scores.sign() * scores.abs().clamp(min=LEAST_SCORE).sqrt()
