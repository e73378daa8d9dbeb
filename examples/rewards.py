"""A reward for `train.py --objective grpo` and `fakmodels eval`, on examples/data/sums.jsonl."""

import re


def right_and_brief(completions: list[str], total: list[int]) -> list[float]:
    """1 for an answer of at most 12 words whose last number is the row's `total`, and otherwise 0."""
    rewards = []
    for text, wanted in zip(completions, total, strict=True):
        numbers = re.findall(r"\d+", text)
        rewards.append(float(numbers[-1:] == [str(wanted)] and len(text.split()) <= 12))
    return rewards
