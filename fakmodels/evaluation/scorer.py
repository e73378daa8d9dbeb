"""Measures one model on each row: the loss on its answer, and what the model would answer itself."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from ..data import Example, labelled_tokens, token_count
from ..data.batches import collate
from ..data.dataset import blamed_on
from ..data.rewards import Reward, read_completion
from ..decoder import Decoder
from ..generation import Engine
from ..generation.functions import events_until_idle
from ..generation.request import Request
from ..text import Reply, Tokenizer
from .questions import Question, windows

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

    def lines(self, questions: list[Question]) -> list[Figures]:
        """Each row's figures."""
        lines: list[Figures] = [{} for _ in questions]
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not (self.progress and console.is_terminal)) as bar:
            if self.generate:  # first, since the user's function or a long prompt may end the run
                self._add_answers(questions, lines, bar)
            self._add_losses(questions, lines, bar)
        return lines

    def _add_losses(self, questions: list[Question], lines: list[Figures], bar: Progress) -> None:
        logprobs = self._logprobs([side for each in questions for side in (each.answer, each.rejected)], bar)
        for question, line, answer, rejected in zip(questions, lines, logprobs[::2], logprobs[1::2], strict=True):
            if not math.isfinite(answer + rejected):
                raise FloatingPointError(f"{question.place}: the loss is not finite; try dtype float32")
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
        asked = []
        for index, question in enumerate(questions):
            if question.prompt and len(question.prompt.ids) > self.model.spec.context:  # which leaves no room at all
                lines[index] |= self._judged(question, Reply("", "", [], "context", []))
            elif question.prompt:
                asked.append(index)
        if not asked:
            return
        engine = Engine(self.model, self.tokenizer, max_batch=min(self.batch_size, len(asked)), exclusive=True)
        for index in asked:
            engine.submit(self._request(engine, questions[index], tag=index))
        task = bar.add_task("answering", total=len(asked))
        for event in events_until_idle(engine):
            if event.finish:
                index = event.request.tag
                lines[index] |= self._judged(questions[index], event.request.reply)
                bar.advance(task)

    def _request(self, engine: Engine, question: Question, tag: int) -> Request:
        assert question.prompt is not None
        limit = self.max_new_tokens or labelled_tokens(question.answer) + _SPARE_TOKENS
        with blamed_on(question.place):
            return engine.reply_request(
                question.prompt.ids, question.tools, max_new_tokens=limit, temperature=0, tag=tag
            )

    def _judged(self, question: Question, reply: Reply) -> Figures:
        line: Figures = {"answer": reply.text, "cut_off": reply.finish != "stop"}
        line |= {key: value for key, value in reply.message.items() if key in ("reasoning", "tool_calls")}
        if isinstance(question.expected, str):
            line["exact_match"] = reply.text.strip() == question.expected.strip() and not reply.tool_calls
        elif question.expected is not None:
            line["exact_match"] = _calls(reply.message) == _calls(question.expected)
        if self.reward is not None and question.prompt is not None:
            written = read_completion(self.tokenizer, question.prompt.ids, reply.ids)
            (line["reward"],) = self.reward.of(question.prompt, [written])
        return line


def _calls(message: dict[str, Any]) -> list[tuple[str, Any]]:
    """Without their ids, which are arbitrary."""
    return [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])]
