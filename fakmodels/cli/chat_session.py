"""The work of `fakmodels generate`: a loaded model that answers on the terminal."""

import copy
import dataclasses
import json
import sys
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .. import ops
from ..generation import Request, Stats
from ..text import Piece, Reply
from .answer_options import AnswerOptions, Sampling
from .prompts import Prompt, PromptRow
from .terminal import escaped, note

if TYPE_CHECKING:
    from ..parallel import Team


class ChatSession:
    """One engine serves every prompt, so a beginning that it has read before is not read again."""

    def __init__(
        self,
        options: AnswerOptions,
        schema: Mapping[str, Any] | None,
        max_batch: int | None,
        team: "Team | None" = None,
    ) -> None:
        self.options = options
        self.model = options.load(team)
        self.tokenizer = tokenizer = options.load_tokenizer()
        self.raw = options.raw or not tokenizer.has_chat_template
        if self.raw and (options.system or options.thinking or options.reasoning_effort):
            raise ValueError("--system, --thinking and --reasoning-effort need a chat template, and none is in use")
        if self.raw and not options.raw:
            note("This model has no chat template, so it continues the prompt as plain text.")
        self.settings = {flag.name: getattr(options, flag.name) for flag in dataclasses.fields(Sampling)}
        self.settings["schema"] = schema
        self.engine = options.start_engine(self.model, tokenizer, team, max_batch=max_batch)

    def answer(self, prompt: Prompt) -> Reply:
        """Stream one reply: its reasoning to stderr, and its answer to stdout."""
        before = copy.copy(self.engine.stats)
        request = self._add(prompt)
        try:
            _print_pieces(self._pieces())
        finally:
            if request.finish is None:  # Ctrl-C
                self.engine.cancel(request)
        reply = request.reply
        self._report([reply], self.engine.stats - before)
        return reply

    def answer_all(self, rows: Mapping[str, PromptRow]) -> None:
        """One JSON line for each row, in order, as soon as the rows before it are done."""
        pending: deque[tuple[PromptRow, Request]] = deque()
        for index, (where, row) in enumerate(rows.items()):  # a bad row is found before any time is spent on others
            try:
                pending.append((row, self._add(row.prompt, index)))
            except (ValueError, TypeError) as error:
                raise ValueError(f"{where}: {error}") from None
        replies = []
        while pending:
            row, request = pending.popleft()
            while request.finish is None:
                self.engine.step()
            replies.append(request.reply)
            print(json.dumps(_line(row, request.reply), ensure_ascii=False, default=str), flush=True)
        self._report(replies, self.engine.stats)

    def _add(self, prompt: Prompt, index: int = 0) -> Request:
        """Queue a prompt. `index` is its place in a file of prompts, which gives each a seed of its own."""
        options = self.options
        settings = self.settings if options.seed is None else self.settings | {"seed": options.seed + index}
        if self.raw:
            if not isinstance(prompt, str):
                raise ValueError("messages need a chat template, and none is in use")
            return self.engine.add_text(prompt, **settings)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if options.system is not None:
            messages = [{"role": "system", "content": options.system}, *messages]
        return self.engine.add_chat(
            messages,
            thinking=None if options.thinking is None else options.thinking == "on",
            reasoning_effort=options.reasoning_effort,
            parse_special_tokens=options.parse_special_tokens,
            **settings,
        )

    def _pieces(self) -> Iterator[Piece]:
        while self.engine.busy:
            for event in self.engine.step():
                yield from event.pieces

    def _report(self, replies: list[Reply], stats: Stats) -> None:
        limits = {
            "length": f"--max-new-tokens {self.options.max_new_tokens}",
            "context": f"the model's context of {self.engine.context:,} tokens",
        }
        finishes = Counter(reply.finish for reply in replies)
        for finish, count in finishes.items():
            if finish in limits:
                subject = "The answer was" if len(replies) == 1 else f"{count} of {len(replies)} answers were"
                note(f"{subject} cut off by {limits[finish]}.")

        answer_tokens = sum(len(reply.ids) for reply in replies)
        parts = [
            f"device {self.model.device}",
            f"back end {ops.backends.select(self.model.device, self.model.dtype).describe()}",
            f"prompt: {stats.prompt_tokens} tokens, {_speed(stats.prompt_tokens, stats.prefill_seconds)}",
            f"answer: {answer_tokens} tokens, {_speed(stats.decode_tokens, stats.decode_seconds)}",
        ]
        if stats.drafted:
            parts.append(f"draft: {stats.accepted} of {stats.drafted} tokens kept")
        if self.engine.replay_obstacle:
            parts.append(f"steps not replayed: {self.engine.replay_obstacle}")
        note(" | ".join(parts))


def _print_pieces(pieces: Iterator[Piece]) -> None:
    file = sys.stdout
    for piece in pieces:
        is_reasoning = piece.kind == "reasoning"
        if file is sys.stderr and not is_reasoning:
            note("\n")
        file = sys.stderr if is_reasoning else sys.stdout
        text = piece.text
        if file.isatty():  # a pipe gets the model's text as it is
            text = f"\x1b[2m{escaped(text)}\x1b[0m" if is_reasoning else escaped(text)  # reasoning is dimmed
        print(text, end="", file=file, flush=True)
    print(file=file, flush=True)


def _line(row: PromptRow, reply: Reply) -> dict[str, Any]:
    prompt_key = "prompt" if isinstance(row.prompt, str) else "messages"
    line = {prompt_key: row.prompt, "text": reply.text, "finish": reply.finish}
    if reply.reasoning:
        line["reasoning"] = reply.reasoning
    if reply.logprobs:
        line["logprobs"] = [dataclasses.asdict(token) for token in reply.logprobs]
    return line | row.carried()


def _speed(tokens: int, seconds: float) -> str:
    return f"{tokens / seconds:.1f} tokens/s" if tokens and seconds else "no timed step"
