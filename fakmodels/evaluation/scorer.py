"""Measures one model on each row: the loss on its answer, and what the model would answer itself."""

import logging
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from ..data import Example, labelled_tokens, token_count
from ..data.batches import collate
from ..data.rewards import Reward, RewardError, read_completion
from ..decoder import Decoder
from ..generation import Engine
from ..generation.request import Request
from ..text import Reply, Tokenizer
from ..utils.escaping import one_line
from .questions import Question, windows

log = logging.getLogger("fakmodels")
Figures = dict[str, Any]
_SPARE_TOKENS = 256  # that an answer may have beyond the right one's length, unless a limit is given


@dataclass(frozen=True)
class Scorer:
    model: Decoder
    tokenizer: Tokenizer
    window: int
    reward: Reward | None
    generate: bool
    max_new_tokens: int | None
    batch_size: int
    progress: bool

    def fill(self, questions: list[Question], lines: list[Figures]) -> None:
        """Add each row's figures to its line as they are found, so that an interruption loses none."""
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not (self.progress and console.is_terminal)) as bar:
            if self.generate:  # first, so that a fault in the user's function shows early
                self._add_answers(questions, lines, bar)
            self._add_losses(questions, lines, bar)

    def _add_losses(self, questions: list[Question], lines: list[Figures], bar: Progress) -> None:
        logprobs = self._logprobs([side for each in questions for side in (each.answer, each.rejected)], bar)
        for question, line, answer, rejected in zip(questions, lines, logprobs[::2], logprobs[1::2], strict=True):
            if not math.isfinite(answer + rejected):  # a NaN spreads to the rows that are packed with its own
                answer, rejected = self._logprobs([question.answer, question.rejected], Progress(disable=True))
            if not math.isfinite(answer + rejected):
                _note_failure(line, f"{question.place}: the loss is not finite; try dtype float32")
                continue
            if tokens := labelled_tokens(question.answer):
                line |= {"tokens": tokens, "loss": -answer / tokens}
            if question.rejected:
                line |= {"chosen_logprob": answer, "rejected_logprob": rejected, "prefers_chosen": answer > rejected}

    @torch.no_grad()
    def _logprobs(self, sides: list[list[Example]], bar: Progress) -> list[float]:
        """For each list of examples, the sum over all of its labels."""
        sums = [0.0] * len(sides)
        task = bar.add_task("scoring", total=len(sides))
        for batch in self._batches(sides):
            pieces = [piece for _, piece in batch]
            logprobs = self.model(**collate(pieces, True, self.model.device), logprobs=True)[0].cpu().double()
            parts = logprobs[: token_count(pieces)].split([len(piece.ids) for piece in pieces])
            for (index, _), part in zip(batch, parts, strict=True):
                sums[index] += float(part.sum())
            bar.update(task, completed=batch[-1][0])
        return sums

    def _batches(self, sides: list[list[Example]]) -> Iterator[list[tuple[int, Example]]]:
        """Pieces, each with its side's index, packed up to a window's length."""
        bos = self.tokenizer.encode("")[:1]
        batch: list[tuple[int, Example]] = []
        length = 0
        for index, examples in enumerate(sides):
            for piece in (piece for example in examples for piece in windows(example, self.window, bos)):
                if length + len(piece.ids) > self.window:
                    yield batch
                    batch = []
                    length = 0
                batch.append((index, piece))
                length += len(piece.ids)
        if batch:
            yield batch

    def _add_answers(self, questions: list[Question], lines: list[Figures], bar: Progress) -> None:
        asked = [(index, question.prompt) for index, question in enumerate(questions) if question.prompt]
        if not asked:
            return
        task = bar.add_task("answering", total=len(asked))
        engine = Engine(self.model, self.tokenizer, max_batch=min(self.batch_size, len(asked)), exclusive=True)
        with closing(engine):
            for index, prompt in asked:
                with _failing_alone(questions[index], lines[index]):
                    if len(prompt.ids) > self.model.spec.context:  # which leaves no room at all
                        self._judge(questions[index], Reply("", "", [], "context", []), [], lines[index])
                    else:
                        engine.submit(self._request(engine, questions[index], tag=index))
            while engine.busy:
                for request in (event.request for event in engine.step() if event.finish):
                    with _failing_alone(questions[request.tag], lines[request.tag]):
                        self._judge(questions[request.tag], request.reply, request.ids_with_stop, lines[request.tag])
                    bar.advance(task)

    def _request(self, engine: Engine, question: Question, tag: int) -> Request:
        assert question.prompt is not None
        limit = self.max_new_tokens or labelled_tokens(question.answer) + _SPARE_TOKENS
        return engine.reply_request(question.prompt.ids, question.tools, max_new_tokens=limit, temperature=0, tag=tag)

    def _judge(self, question: Question, reply: Reply, ids: list[int], line: Figures) -> None:
        line |= {"answer": reply.text, "cut_off": reply.finish != "stop"}
        line |= {key: value for key, value in reply.message.items() if key in ("reasoning", "tool_calls")}
        if isinstance(question.expected, str):
            line["exact_match"] = reply.text.strip() == question.expected.strip() and not reply.tool_calls
        elif question.expected is not None:
            line["exact_match"] = _calls(reply.message) == _calls(question.expected)
        if self.reward is not None and question.prompt is not None:
            written = read_completion(self.tokenizer, question.prompt.ids, reply.ids)
            (score,) = self.reward.of(question.prompt, [written], [ids])
            if score.total is not None:
                line["reward"] = score.total
            if score.parts:
                line["rewards"] = score.parts


@contextmanager
def _failing_alone(question: Question, line: Figures) -> Iterator[None]:
    """What is wrong with one row goes into its line, and the others are still scored."""
    try:
        yield
    except RewardError as error:
        _note_failure(line, str(error))
    except (ValueError, FloatingPointError, MemoryError, torch.OutOfMemoryError) as error:
        _note_failure(line, one_line(f"{question.place}: {error}"))


def _note_failure(line: Figures, message: str) -> None:
    log.warning("%s", message)
    line.setdefault("error", message)


def _calls(message: dict[str, Any]) -> list[tuple[str, Any]]:
    """Without their ids, which are arbitrary."""
    return [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
