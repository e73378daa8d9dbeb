"""A model of ours as a transformers model, for `Trainer`, TRL, `pipeline` and lm-eval. It needs transformers."""

from .model import wrap

__all__ = ["wrap"]
