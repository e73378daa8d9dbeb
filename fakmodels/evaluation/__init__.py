"""Scores a model on the rows of a data file."""

from .scores import evaluate

__all__ = ["evaluate"]
