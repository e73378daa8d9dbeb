"""Quantising a model so as to keep what its layers give on some text, and measuring how far it has moved."""

from .layerwise import calibrate
from .measure import divergence
from .texts import split_texts

__all__ = ["calibrate", "divergence", "split_texts"]
