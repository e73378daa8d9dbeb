"""Qwen4, dense and mixture: Qwen3.5's layers on several residual streams, with sparse attention and n-gram tables."""

from . import block  # noqa: F401  # it registers what it implements
from .family import Qwen4

__all__ = ["Qwen4"]
