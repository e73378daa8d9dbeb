"""`wrap` fits a model to `Trainer`, TRL, `pipeline` and lm-eval. It needs the extra `fakmodels[hf]`."""

from .model import wrap

__all__ = ["wrap"]
