"""A model that says what a test tells it to."""

import torch


def script(model, ids):
    """Make the model's next tokens these, whatever the prompt."""
    upcoming = iter(ids)

    def force(_, inputs, logits):
        return torch.nn.functional.one_hot(torch.tensor(next(upcoming)), logits.shape[-1]).to(logits).expand_as(logits)

    return model.lm_head.register_forward_hook(force)
