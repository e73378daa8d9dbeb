"""Activation checkpointing that repeats a function with the arithmetic that it first had."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint as torch_checkpoint

from ..backends import as_chosen, chosen_backend
from .precision import current_precision, precision


def checkpoint(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """torch's `checkpoint`. The second run keeps the precision and the back end, wherever backward is called."""
    if torch.compiler.is_compiling():  # both runs are traced now
        return torch_checkpoint.checkpoint(function, *arguments, use_reentrant=False)
    first_precision = current_precision()
    first_backend = chosen_backend()

    def as_at_first(*arguments: Any) -> Tensor:
        with precision(first_precision), as_chosen(first_backend):
            return function(*arguments)

    return torch_checkpoint.checkpoint(as_at_first, *arguments, use_reentrant=False)
