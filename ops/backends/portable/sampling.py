"""`ops.sample` in torch. The host knows the settings, so it skips whatever no row asks for."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.draws import BLOCK, noise
from ...core.host import upload


def sample(logits: Tensor, draws: np.ndarray) -> Tensor:
    peaks, chosen = logits.max(dim=1)  # NaN, if there is one
    is_sampled = draws["temperature"] > 0
    if is_sampled.any():
        drawn = _race(_weights(logits.float(), peaks.float(), draws, is_sampled), draws["key"])
        chosen = drawn if is_sampled.all() else torch.where(upload(is_sampled, logits.device), drawn, chosen)
    return torch.stack([chosen, peaks.isfinite().long()])


def _weights(logits: Tensor, peaks: Tensor, draws: np.ndarray, is_sampled: np.ndarray) -> Tensor:
    """[rows, vocabulary], with 0 for each token that a filter drops."""
    vocabulary = logits.shape[1]
    has_top_k = is_sampled & (draws["top_k"] > 0) & (draws["top_k"] < vocabulary)
    has_top_p = is_sampled & (draws["top_p"] < 1)
    top_k = np.where(has_top_k, draws["top_k"], 0)
    settings = np.stack([np.where(is_sampled, draws["temperature"], 1), draws["top_p"], draws["min_p"], top_k])
    temperature, top_p, min_p, ranks = upload(settings.astype(np.float32)[..., None], logits.device)
    weights = (logits - peaks[:, None]).div_(temperature).exp_()

    count = int(top_k.max())
    if (has_top_p & ~has_top_k).any():
        count = max(count, _most_in_nucleus(weights, top_p))
    if count:
        likeliest, ids = logits.topk(count, dim=1)
    if has_top_k.any():
        lowest = likeliest.gather(1, (ranks.long() - 1).clamp(min=0))
        weights.masked_fill_(logits < lowest.masked_fill(ranks == 0, -torch.inf), 0)
    if has_top_p.any():
        in_order = weights.gather(1, ids)
        is_inside = in_order.cumsum(dim=1) - in_order < top_p * weights.sum(dim=1, keepdim=True)
        lightest = in_order.masked_fill(~is_inside, 1).amin(dim=1, keepdim=True)
        min_p = torch.maximum(min_p, lightest * (top_p < 1))
    return weights.masked_fill_(weights < min_p, 0)


def _most_in_nucleus(weights: Tensor, top_p: Tensor) -> int:
    """A bound that spares a CPU the sorting of the whole vocabulary. A device's host would have to wait for it."""
    if not weights.is_cpu:
        return weights.shape[1]
    negligible = (1 - top_p) * weights.mean(dim=1, keepdim=True)  # all such tokens together are outside the nucleus
    counts = (weights >= negligible).count_nonzero(dim=1)
    return max(1, int(counts[top_p[:, 0] < 1].max()))


def _race(weights: Tensor, keys: np.ndarray) -> Tensor:
    rows, vocabulary = weights.shape
    blocks = F.pad(weights, (0, -vocabulary % BLOCK)).view(rows, -1, BLOCK)
    times = upload(noise(keys, BLOCK + blocks.shape[1]), weights.device)
    block = (blocks.sum(dim=2) / times[:, BLOCK:]).argmax(dim=1)
    tokens = blocks.take_along_dim(block[:, None, None], dim=1)[:, 0]
    lane = (tokens / times[:, :BLOCK]).argmax(dim=1)
    return (block * BLOCK + lane).clamp_(max=vocabulary - 1)
