"""`evaluate`: checks what it is asked for, has every row scored, and sums them up."""

import json
import logging
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated

from .. import ops
from ..checkpoint import own_tokenizer
from ..data.dataset import Reading
from ..data.example import check_vocabulary
from ..data.readers import Source
from ..data.rewards import Reward, RewardFunction, find_function
from ..data.shapes import Columns
from ..decoder import Decoder
from ..layers.lora import LoRA
from ..lora import has_adapter
from ..text import Tokenizer
from ..training.splits import default_max_length
from ..utils.files import written_aside
from ..utils.validation import Count, MustBe, validated
from .questions import WHOLE, Question, read_questions, with_recorded_columns
from .scorer import Figures, Scorer

log = logging.getLogger("fakmodels")
Window = Annotated[int, MustBe("at least 4 tokens", ge=4)]
_LARGEST_EXPONENT = 700  # that a float can hold


def evaluate(
    model: Decoder,
    data: Source,
    *,
    tokenizer: Tokenizer | None = None,
    reward: RewardFunction | str | None = None,
    output: str | Path | None = None,
    base: bool = False,
    generate: bool = True,
    max_new_tokens: int | None = None,
    thinking: bool | None = None,
    window: int | None = None,
    batch_size: int | None = None,
    prompt_column: str | None = None,
    completion_column: str | None = None,
    parse_special_tokens: bool | None = None,
    precision: ops.Precision | None = None,
    progress: bool = True,
) -> Figures:
    """What `fakmodels eval` prints, for a file or a list of rows. A figure that no row allows is None.

    The columns, `thinking` and `parse_special_tokens` are by default those of the run that trained the model.
    """
    tokenizer = tokenizer or own_tokenizer(model)
    if tokenizer is None:
        raise ValueError("this model came with no tokenizer: pass one")
    window = validated(Window | None, window, "window") or default_max_length(model.spec)
    if window > model.spec.context:
        raise ValueError(f"a window of {window:,} tokens is past the model's context of {model.spec.context:,}")
    base_model = _without_adapter(model) if base else None

    usage = model.origin.usage
    if not isinstance(data, str | Path | Mapping):  # an iterator would lose its first row, which is read twice
        data = list(data)
    columns = Columns(prompt_column, completion_column, needs_answer=False)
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
    if not reward and not output and not any(question.answer for question in questions):
        raise ValueError("the rows have no answers to score: name --completion-column, or give --reward or --output")
    scorer = Scorer(
        model=model.variant(lambda module: module).eval(),  # which leaves the caller's in its own mode
        tokenizer=tokenizer,
        window=window,
        reward=Reward(find_function(reward), prompts) if reward else None,
        generate=generate,
        max_new_tokens=validated(Count | None, max_new_tokens, "max_new_tokens"),
        batch_size=validated(Count | None, batch_size, "batch_size") or ops.backends.limits(model.device).requests,
        progress=progress,
    )
    path = None if output is None else _checked_output(output, data)

    lines: list[Figures] = [{} for _ in questions]
    try:
        with ops.precision(precision or ops.current_precision()):
            scorer.fill(questions, lines)
            figures = _summary(lines) | {"window": window}
            if base_model is not None:
                base_lines = [line.setdefault("base", {}) for line in lines]
                replace(scorer, model=base_model).fill(questions, base_lines)
                figures["base"] = _summary(base_lines)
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


def _summary(lines: list[Figures]) -> Figures:
    def mean(name: str) -> float | None:
        values = [line[name] for line in lines if name in line]
        return fmean(values) if values else None

    tokens = sum(line.get("tokens", 0) for line in lines)
    loss = sum(line["loss"] * line["tokens"] for line in lines if "loss" in line) / tokens if tokens else None
    perplexity = None if loss is None else math.exp(min(loss, _LARGEST_EXPONENT))
    figures = {"rows": len(lines), "tokens": tokens, "loss": loss, "perplexity": perplexity}
    occasional = {"preference_accuracy": mean("prefers_chosen"), "reward": mean("reward"), "cut_off": mean("cut_off")}
    occasional["failed"] = sum("error" in line for line in lines) or None
    figures["exact_match"] = mean("exact_match")
    return figures | {name: value for name, value in occasional.items() if value is not None}


def _about(question: Question) -> Figures:
    about: Figures = {"place": question.place}
    if question.prompt is not None:
        about["row"] = json.loads(json.dumps(question.prompt.cells, default=str), parse_constant=lambda _: None)
    if question.expected is not None:
        about["expected"] = question.expected
    return about


def _without_adapter(model: Decoder) -> Decoder:
    if not has_adapter(model):
        raise ValueError("the base can be shown only beside an adapter, and this model has none")
    if model.origin.adapter_tensors:
        raise ValueError(
            f"this adapter replaces the base's {model.origin.adapter_tensors[0]}: score the base by itself"
        )
    return model.variant(lambda module: None if isinstance(module, LoRA) else module).eval()


def _checked_output(output: str | Path, data: Source) -> Path:
    path = Path(output).expanduser()
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"the output must be a file in a folder that exists and can be written to, and {path} is not")
    if isinstance(data, str | Path) and Path(data).expanduser().resolve() == path.resolve():
        raise ValueError(f"the output would replace the data, {path}")
    return path
