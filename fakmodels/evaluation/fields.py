"""Scores for answers that are classes or JSON objects, field by field, and the interval of a share."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import Any

OTHER = "(no class)"  # in a confusion table: an answer that is missing, or that no row expects
_Z = NormalDist().inv_cdf(0.975)
_LONGEST_CLASS = 60  # characters

Pairs = list[tuple[str, str | None]]  # for each row, the expected value and the model's


def interval(outcomes: Sequence[bool]) -> list[float]:
    """Wilson's 95% interval for the share that are true. It holds even for few rows, and near 0 or 1."""
    count = len(outcomes)
    right = sum(outcomes)
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    radius = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    return [max(centre - radius, 0.0), min(centre + radius, 1.0)]


def field_scores(answers: list[tuple[str, str]], column: str | None) -> tuple[dict[str, Any], list[bool]]:
    """From expected and given answers: each field's scores, and whether each answer that should be an object is one.

    Other answers are one field if they look like classes. It has the name of their `column`, if the user gave one.
    """
    fields: dict[str, Pairs] = defaultdict(list)
    texts: Pairs = []
    parses = []
    for expected, given in answers:
        wanted = _object(expected)
        if wanted is None:
            texts.append((expected.strip(), given.strip()))
            continue
        found = _object(given)
        parses.append(found is not None)
        for name, value in wanted.items():
            fields[name].append((_label(value), _label(found[name]) if found and name in found else None))
    classes = {expected for expected, _ in texts}
    if not fields and texts and _are_short(classes) and (column or len(classes) < len(texts)):
        fields[column or "answer"] = texts
    return {name: _scores(pairs) for name, pairs in fields.items()}, parses


def _scores(pairs: Pairs) -> dict[str, Any]:
    expected = Counter(wanted for wanted, _ in pairs)
    given = Counter(found for _, found in pairs)
    right = Counter(wanted for wanted, found in pairs if wanted == found)
    outcomes = [wanted == found for wanted, found in pairs]
    scores: dict[str, Any] = {
        "accuracy": fmean(outcomes),
        "macro_f1": fmean(2 * right[name] / (expected[name] + given[name]) for name in expected),
        "interval": interval(outcomes),
    }
    if _are_short(set(expected)):
        confusion: dict[str, Counter[str]] = {name: Counter() for name in sorted(expected)}
        for wanted, found in pairs:
            confusion[wanted][found if found is not None and found in expected else OTHER] += 1
        scores["confusion"] = {name: dict(counts) for name, counts in confusion.items()}
    return scores


def _are_short(classes: set[str]) -> bool:
    return all(len(name) <= _LONGEST_CLASS and "\n" not in name for name in classes)


def _object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _label(value: Any) -> str:
    return value.strip() if isinstance(value, str) else json.dumps(value, sort_keys=True, ensure_ascii=False)
