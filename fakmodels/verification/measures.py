"""How a trial measures: a result's distance from the portable one, and the time that a call takes."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

_WORST = 1e9  # the error of a value that is not finite


def row_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Each row's error, so that one wrong row among many shows. A row near zero is measured by the others' size."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return torch.tensor([_WORST])
    sizes = expected.float().norm(dim=-1).flatten()
    sizes = sizes.clamp(min=sizes.square().mean().sqrt() + 1e-30)
    errors = (actual.float() - expected.float()).norm(dim=-1).flatten() / sizes
    return errors.nan_to_num(_WORST, _WORST)


def limit(dtype: torch.dtype) -> float:
    """Both sides round a few times to this dtype, and add in their own order."""
    return max(4 * torch.finfo(dtype).eps, 1e-4)


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 4) -> float:
    """One call's share of the quickest of three runs."""
    synchronize = torch.get_device_module(device).synchronize
    runs = []
    for _ in range(3):
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        synchronize()
        runs.append(time.perf_counter() - start)
    return min(runs) / repeats
