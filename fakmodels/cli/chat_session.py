"""The work of `fakmodels generate`: a loaded model that answers on the terminal."""

import copy
import json
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .. import ops
from ..generation import Engine, Request, Stats
from ..text import Reply
from .prompts import Prompt, PromptRow

if TYPE_CHECKING:
    from .generate import Options

_PASSED_ON = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed", "stop")


def note(text: str) -> None:
    print(text, file=sys.stderr)


class ChatSession:
    def __init__(self, options: "Options") -> None:
        self.options, self.model = options, options.load()
        self.tokenizer = options.load_tokenizer()
        self.raw = options.raw or not self.tokenizer.has_chat_template
        self.settings: dict[str, Any] = {name: getattr(options, name) for name in _PASSED_ON}
        self.engine = Engine(self.model, self.tokenizer, max_batch=options.batch_size, exclusive=True)
        if not self.raw:
            thinking = None if options.thinking is None else options.thinking == "on"
            self.settings |= {"thinking": thinking, "reasoning_effort": options.reasoning_effort}
        elif options.system or options.thinking or options.reasoning_effort:
            raise ValueError("--system, --thinking and --reasoning-effort need a chat template, and none is in use")
        elif not options.raw:
            note("This model has no chat template, so it continues the prompt as plain text.")

    def answer(self, prompt: Prompt, **more: Any) -> Reply:
        """Stream one reply: its reasoning to stderr, and its answer to stdout."""
        before = copy.copy(self.engine.stats)
        request, last_file = self.engine.submit(self._request(prompt, more)), None
        for piece in self._pieces(request):
            file, text = sys.stdout if piece.kind == "answer" else sys.stderr, piece.text
            if last_file is sys.stderr and file is sys.stdout:
                note("\n")
            print(
                f"\x1b[2m{text}\x1b[0m" if file is sys.stderr and file.isatty() else text, end="", file=file, flush=True
            )
            last_file = file
        print(file=last_file, flush=True)
        self._report([request.reply], self.engine.stats - before)
        return request.reply

    def _pieces(self, request: Request) -> Any:
        try:
            while request.finish is None:
                for event in self.engine.step():
                    yield from event.pieces
        finally:
            self.engine.cancel(request)

    def answer_all(self, prompts: dict[str, PromptRow]) -> None:
        requests = []
        for index, (where, row) in enumerate(prompts.items()):  # a bad row is found before any is answered
            seed = None if self.options.seed is None else self.options.seed + index
            try:
                requests.append(self.engine.submit(self._request(row.prompt, {"seed": seed})))
            except (ValueError, TypeError) as error:
                raise ValueError(f"{where}: {error}") from None
        for row, request in zip(prompts.values(), requests, strict=True):
            while request.finish is None:
                self.engine.step()
            reply = request.reply
            prompt = row.prompt
            line = {"prompt" if isinstance(prompt, str) else "messages": prompt, "text": reply, "finish": reply.finish}
            line |= {"reasoning": reply.reasoning} if reply.reasoning else {}
            print(json.dumps(line | row.carried(), ensure_ascii=False), flush=True)
        self._report([request.reply for request in requests], self.engine.stats)

    def converse(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing, where there is any)
        note("Type a message. /clear starts afresh, Ctrl-C stops an answer, and Ctrl-D or /exit leaves.")
        history: list[Any] = []
        while (line := _ask()) not in (None, "/exit"):
            if line == "/clear":
                history = []
            elif line:
                message = {"role": "user", "content": line}
                try:
                    reply = self.answer(line if self.raw else [*history, message])
                    history += [message, reply.message]
                except KeyboardInterrupt:
                    note("\nStopped: that turn is forgotten.")
                except ValueError as error:
                    note(f"error: {error} (/clear starts afresh)")

    def _request(self, prompt: Prompt, more: dict[str, Any]) -> Request:
        if self.raw:
            if not isinstance(prompt, str):
                raise ValueError("messages need a chat template, and none is in use")
            return self.engine.text_request(prompt, **self.settings | more)
        system = [] if self.options.system is None else [{"role": "system", "content": self.options.system}]
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self.engine.chat_request(system + messages, **self.settings | more)

    def _report(self, replies: list[Reply], stats: Stats) -> None:
        limits = {
            "length": f"--max-new-tokens {self.options.max_new_tokens}",
            "context": f"the model's context of {self.model.spec.context:,} tokens",
        }
        for finish, limit in limits.items():
            if cut := sum(reply.finish == finish for reply in replies):
                note(f"{'The answer was' if len(replies) == 1 else f'{cut} answers were'} cut off by {limit}.")

        def speed(tokens: int, seconds: float) -> str:
            return f"{tokens / seconds:.1f} tokens/s" if tokens else "no timed step"

        backend = ops.backends.select(self.model.device, self.model.dtype).describe()
        note(
            f"device {self.model.device} | back end {backend} | "
            f"prompt: {stats.prompt_tokens} tokens, {speed(stats.prompt_tokens, stats.prefill_seconds)} | "
            f"answer: {stats.new_tokens} tokens, {speed(stats.decode_tokens, stats.decode_seconds)}"
        )


def _ask() -> str | None:
    try:
        if sys.stdout.isatty():
            return input("> ").strip()
        print("> ", end="", file=sys.stderr, flush=True)  # input() would put it among the answers
        return input().strip()
    except EOFError:
        note("")
        return None
