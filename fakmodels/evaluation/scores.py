"""`evaluate`: checks what it is asked for, has every row scored, and sums them up."""

import json
import logging
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, cast

from .. import ops
from ..checkpoint import own_tokenizer
from ..data.dataset import Reading
from ..data.example import check_vocabulary
from ..data.recorded import with_recorded_columns
from ..data.rewards import Reward, Rewards, Weights
from ..data.shapes import Columns
from ..data.sources import Source, files_in
from ..decoder import Decoder
from ..text import Tokenizer
from ..training.splits import default_max_length
from ..utils.files import written_aside
from ..utils.validation import Count, MustBe, Names, validated
from .base import base_of
from .fields import field_scores, interval
from .questions import WHOLE, Question, read_questions
from .scorer import Figures, Scorer

log = logging.getLogger("fakmodels")
Window = Annotated[int, MustBe("at least 4 tokens", ge=4)]
# Each share, with the key of the rows' lines that it is the mean of.
_SHARES = {"exact_match": "exact_match", "preference_accuracy": "prefers_chosen", "cut_off": "cut_off"}
_LARGEST_EXPONENT = 700  # that a float can hold


def evaluate(
    model: Decoder,
    data: Source,
    *,
    tokenizer: Tokenizer | None = None,
    reward: Rewards | None = None,
    reward_weight: Weights = None,
    trl_rewards: bool = False,
    output: str | Path | None = None,
    base: bool = False,
    generate: bool = True,
    max_new_tokens: int | None = None,
    thinking: bool | None = None,
    window: int | None = None,
    batch_size: int | None = None,
    prompt_column: str | None = None,
    completion_column: Names = None,
    prompt_template: str | None = None,
    system: str | None = None,
    parse_special_tokens: bool | None = None,
    precision: ops.Precision | None = None,
    progress: bool = True,
) -> Figures:
    """What `fakmodels eval` prints, for files or a list of rows. A figure that no row allows is None.

    How rows are read and the model is prompted is by default as in the run that trained it.
    """
    tokenizer = tokenizer or own_tokenizer(model)
    if tokenizer is None:
        raise ValueError("this model came with no tokenizer: pass one")
    window = validated(Window | None, window, "window") or default_max_length(model.spec)
    if window > model.spec.context:
        raise ValueError(f"a window of {window:,} tokens is past the model's context of {model.spec.context:,}")

    usage = model.origin.usage
    if not isinstance(data, str | Path | Mapping):  # an iterator would lose its first row, which is read twice
        data = list(cast(Any, data))
    columns = Columns(prompt_column, completion_column, needs_answer=False, template=prompt_template, system=system)
    columns = with_recorded_columns(columns, usage, data, has_reward=bool(reward))
    if parse_special_tokens is None:
        parse_special_tokens = bool(usage.parse_special_tokens)
    if thinking is None:
        thinking = usage.thinking
    reading = Reading(tokenizer, WHOLE, columns, parse_special_tokens, thinking)
    questions = read_questions(data, reading, has_reward=bool(reward))
    scored = (example.ids for each in questions for example in (*each.answer, *each.rejected))
    check_vocabulary(scored, model.spec.vocab_size)
    prompts = [question.prompt for question in questions if question.prompt]
    if reward and not (prompts and generate):
        raise ValueError("a reward judges generated answers, so it needs rows with prompts, and generation on")
    if not reward and (reward_weight is not None or trl_rewards):
        raise ValueError("--reward-weight and --trl-rewards need --reward")
    if not reward and not output and not any(question.answer for question in questions):
        raise ValueError("the rows have no answers to score: name --completion-column, or give --reward or --output")
    scorer = Scorer(
        model=model.variant(lambda module: module).eval(),  # which leaves the caller's in its own mode
        tokenizer=tokenizer,
        window=window,
        reward=Reward(reward, prompts, reward_weight, trl_rewards) if reward else None,
        generate=generate,
        max_new_tokens=validated(Count | None, max_new_tokens, "max_new_tokens"),
        batch_size=validated(Count | None, batch_size, "batch_size") or ops.backends.limits(model.device).requests,
        progress=progress,
    )
    path = None if output is None else _checked_output(output, data)
    base_model = base_of(model) if base else None

    lines: list[Figures] = [{} for _ in questions]
    try:
        with ops.precision(precision or ops.current_precision()):
            scorer.fill(questions, lines)
            figures = _summary(questions, lines, columns) | {"window": window}
            if base_model is not None:
                base_lines = [line.setdefault("base", {}) for line in lines]
                replace(scorer, model=base_model).fill(questions, base_lines)
                figures["base"] = _summary(questions, base_lines, columns)
    except BaseException:
        if path and any(lines):
            unfinished = path.with_stem(f"{path.stem}.unfinished")
            _write_lines(unfinished, questions, lines)
            log.warning("What was found so far is in %s", unfinished)
        raise
    try:
        if path:
            _write_lines(path, questions, lines)
    except OSError:
        log.warning("The rows could not be written. Their scores are %s", json.dumps(figures))
        raise
    return figures


def _write_lines(path: Path, questions: list[Question], lines: list[Figures]) -> None:
    with written_aside(path) as aside, aside.open("w", encoding="utf-8") as file:
        for question, line in zip(questions, lines, strict=True):
            print(json.dumps(_about(question) | line, ensure_ascii=False, default=str), file=file)


def _summary(questions: list[Question], lines: list[Figures], columns: Columns) -> Figures:
    tokens = sum(line.get("tokens", 0) for line in lines)
    loss = sum(line["loss"] * line["tokens"] for line in lines if "loss" in line) / tokens if tokens else None
    perplexity = None if loss is None else math.exp(min(loss, _LARGEST_EXPONENT))
    figures: Figures = {"rows": len(lines), "tokens": tokens, "loss": loss, "perplexity": perplexity}

    answers = [
        (question.expected, line["answer"])
        for question, line in zip(questions, lines, strict=True)
        if isinstance(question.expected, str) and "answer" in line
    ]
    fields, parses = field_scores(answers, next(iter(columns.completions), None))
    outcomes = {share: _values(lines, key) for share, key in _SHARES.items()} | {"parsed": parses}
    outcomes = {share: values for share, values in outcomes.items() if values}
    figures |= {"exact_match": None} | {share: fmean(values) for share, values in outcomes.items()}

    if rewards := _values(lines, "reward"):
        figures["reward"] = fmean(rewards)
    parts = _values(lines, "rewards")
    occasional = {
        "rewards": {name: fmean(_values(parts, name)) for name in dict.fromkeys(chain.from_iterable(parts))},
        "failed": len(_values(lines, "error")),
        "intervals": {share: interval(values) for share, values in outcomes.items()},
        "fields": fields,
    }
    return figures | {name: value for name, value in occasional.items() if value}


def _values(lines: list[Figures], key: str) -> list[Any]:
    return [line[key] for line in lines if key in line]


def _about(question: Question) -> Figures:
    about: Figures = {"place": question.place}
    if question.prompt is not None:
        about["row"] = json.loads(json.dumps(question.prompt.cells, default=str), parse_constant=lambda _: None)
    if question.expected is not None:
        about["expected"] = question.expected
    return about


def _checked_output(output: str | Path, data: Source) -> Path:
    path = Path(output).expanduser()
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"the output must be a file in a folder that exists and can be written to, and {path} is not")
    if path.exists() and any(file.path.samefile(path) for file in files_in(data)):
        raise ValueError(f"the output would replace the data, {path}")
    return path
