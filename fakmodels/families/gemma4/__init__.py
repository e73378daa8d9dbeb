"""Gemma 4: per-layer inputs and shared keys in the small sizes, and a mixture beside the MLP in the 26B."""

from . import block, reference, trunk  # noqa: F401  # these register what they implement
from .family import Gemma4

__all__ = ["Gemma4"]
