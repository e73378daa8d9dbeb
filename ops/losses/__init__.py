"""Losses that include the model's head, so that they never hold all the logits."""
