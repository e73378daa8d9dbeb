"""The work of `fakmodels generate`: a loaded model that answers on the terminal."""

import json
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .. import ops
from ..generation.chat import Stream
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
        self.settings: dict[str, Any] = {name: getattr(options, name) for name in (*_PASSED_ON, "batch_size")}
        if not self.raw:
            thinking = None if options.thinking is None else options.thinking == "on"
            self.settings |= {"thinking": thinking, "reasoning_effort": options.reasoning_effort}
        elif options.system or options.thinking or options.reasoning_effort:
            raise ValueError("--system, --thinking and --reasoning-effort need a chat template, and none is in use")
        elif not options.raw:
            note("This model has no chat template, so it continues the prompt as plain text.")

    def answer(self, prompt: Prompt, **more: Any) -> Reply:
        """Stream one reply: its reasoning to stderr, and its answer to stdout."""
        stream, last_file = self._stream([prompt], more), None
        for piece in stream:
            file, text = sys.stdout if piece.kind == "answer" else sys.stderr, piece.text
            if last_file is sys.stderr and file is sys.stdout:
                note("\n")
            print(
                f"\x1b[2m{text}\x1b[0m" if file is sys.stderr and file.isatty() else text, end="", file=file, flush=True
            )
            last_file = file
        print(file=last_file, flush=True)
        self._report([stream])
        return stream.reply

    def answer_all(self, prompts: dict[str, PromptRow]) -> None:
        for where, row in prompts.items():  # a bad row is found before any time is spent on the others
            try:
                self._stream([row.prompt], {})
            except (ValueError, TypeError) as error:
                raise ValueError(f"{where}: {error}") from None
        rows, size, streams = list(prompts.values()), self.options.batch_size, []
        for start in range(0, len(rows), size):
            seed = None if self.options.seed is None else self.options.seed + start
            streams.append(self._stream([row.prompt for row in rows[start : start + size]], {"seed": seed}))
            for row, reply in zip(rows[start:], streams[-1]._replies(), strict=False):
                line = {
                    "prompt" if isinstance(row.prompt, str) else "messages": row.prompt,
                    "text": reply,
                    "finish": reply.finish,
                }
                line |= {"reasoning": reply.reasoning} if reply.reasoning else {}
                print(json.dumps(line | row.carried(), ensure_ascii=False), flush=True)
        self._report(streams)

    def converse(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing, where there is any)
        note("Type a message. /clear starts afresh, Ctrl-C stops an answer, and Ctrl-D or /exit leaves.")
        cache = self.model.new_cache()
        history: list[Any] = []
        while (line := _ask()) not in (None, "/exit"):
            if line == "/clear":
                history = []
            elif line:
                message = {"role": "user", "content": line}
                try:
                    reply = self.answer(line if self.raw else [*history, message], cache=cache)
                    history += [message, reply.message]
                except KeyboardInterrupt:
                    note("\nStopped: that turn is forgotten.")
                except ValueError as error:
                    note(f"error: {error} (/clear starts afresh)")

    def _stream(self, prompts: list[Prompt], more: dict[str, Any]) -> Stream:
        if self.raw and not all(isinstance(prompt, str) for prompt in prompts):
            raise ValueError("messages need a chat template, and none is in use")
        if not self.raw:
            system = [] if self.options.system is None else [{"role": "system", "content": self.options.system}]
            prompts = [system + ([{"role": "user", "content": p}] if isinstance(p, str) else p) for p in prompts]
        return Stream(self.model, self.tokenizer, prompts, None, self.settings | more, raw=self.raw)

    def _report(self, streams: list[Stream]) -> None:
        runs, replies = [stream._generation for stream in streams], [r for s in streams for r in s._replies()]
        limits = {
            "length": f"--max-new-tokens {self.options.max_new_tokens}",
            "context": f"the model's context of {self.model.spec.context:,} tokens",
        }
        for finish, limit in limits.items():
            if cut := sum(reply.finish == finish for reply in replies):
                note(f"{'The answer was' if len(replies) == 1 else f'{cut} answers were'} cut off by {limit}.")

        def speed(stage: str) -> str:
            tokens, seconds = (sum(getattr(run, f"{stage}_{what}") for run in runs) for what in ("tokens", "seconds"))
            return f"{tokens / seconds:.1f} tokens/s" if tokens else "no timed step"

        backend = ops.backends.select(self.model.device, self.model.dtype).describe()
        note(
            f"device {self.model.device} | back end {backend} | "
            f"prompt: {sum(run.prefill_tokens for run in runs)} tokens, {speed('prefill')} | "
            f"answer: {sum(len(reply.ids) for reply in replies)} tokens, {speed('step')}"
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
