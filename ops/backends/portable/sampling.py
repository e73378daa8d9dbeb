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
        drawn = _race(logits.float(), peaks.float(), draws, is_sampled)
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
    return weights.masked_fill_(weights < min_p, 0) if has_top_p.any() or draws["min_p"].any() else weights


def _most_in_nucleus(weights: Tensor, top_p: Tensor) -> int:
    """A bound that spares a CPU the sorting of the whole vocabulary. A device's host would have to wait for it."""
    if not weights.is_cpu:
        return weights.shape[1]
    negligible = (1 - top_p) * weights.mean(dim=1, keepdim=True)  # all such tokens together are outside the nucleus
    counts = (weights >= negligible).count_nonzero(dim=1)
    return max(1, int(counts[top_p[:, 0] < 1].max()))


def _race(logits: Tensor, peaks: Tensor, draws: np.ndarray, is_sampled: np.ndarray) -> Tensor:
    rows, vocabulary = logits.shape
    blocks = F.pad(logits, (0, -vocabulary % BLOCK), value=-torch.inf).view(rows, -1, BLOCK)
    count = blocks.shape[1]
    lane_times, block_times = upload(noise(draws["key"], BLOCK + count), logits.device).split([BLOCK, count], dim=1)
    numbers = torch.arange(count, device=logits.device)
    top_k = draws["top_k"][is_sampled]
    if logits.is_cpu and top_k.min() > 0 and top_k.max() < count:  # a device's host would have to wait for them
        numbers = _blocks_in_top_k(blocks, int(top_k.max()))
        blocks, block_times = blocks[:, numbers], block_times[:, numbers]

    weights = _weights(blocks.flatten(1), peaks, draws, is_sampled).view(blocks.shape)
    winner = (weights.sum(dim=2) / block_times).argmax(dim=1)
    tokens = weights.take_along_dim(winner[:, None, None], dim=1)[:, 0]
    lane = (tokens / lane_times).argmax(dim=1)
    return (numbers[winner] * BLOCK + lane).clamp_(max=vocabulary - 1)


def _blocks_in_top_k(blocks: Tensor, k: int) -> Tensor:
    """Those that may hold one of any row's k best tokens. The k-th best is at least the peak of the k-th best block."""
    peaks = blocks.amax(dim=2)
    is_out = peaks < peaks.topk(k, dim=1).values[:, -1:]
    return (~is_out.all(dim=0)).nonzero()[:, 0]
