"""OpenAI's chat completions and completions. Their requests are the server's own forms, so only responses are here."""

import json
from collections.abc import Iterator, Sequence

from ..generation import Event, TokenLogprob
from ..generation.request import token_entry
from .errors import ApiError
from .exchange import Exchange
from .parts import Part, Parts
from .protocol import ChatBody, CompletionBody
from .spellings import Json

_LEAST_LOGPROB = -9999.0  # JSON has no -inf
_DONE = "data: [DONE]\n\n"


class _Choices(Exchange):
    """Subclasses give a choice the shape of their endpoint."""

    ID_PREFIX: str
    WHOLE: str
    CHUNK: str

    _streamed_tokens = 0

    def whole(self) -> str:
        choices = [{"index": index, **self._choice(index)} for index in range(len(self.requests))]
        return self._encode({"object": self.WHOLE, "choices": choices, "usage": self._usage(self.token_counts()[2])})

    def changes(self, index: int, event: Event) -> Iterator[str]:
        self._streamed_tokens += event.token is not None
        for change in self._changes(index, event):
            yield self._chunk(index, change)

    def closing(self) -> str:
        if not self.body.stream_options.include_usage:
            return _DONE
        return self._event({"choices": [], "usage": self._usage(self._streamed_tokens)}) + _DONE

    def failure(self, error: ApiError) -> str:
        return f"data: {json.dumps(error.body())}\n\n{_DONE}"

    def _chunk(self, index: int, change: Json) -> str:
        chunk: Json = {"choices": [{"index": index, "logprobs": None, "finish_reason": None} | change]}
        if self.body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage(self._streamed_tokens)
        return self._event(chunk)

    def _event(self, chunk: Json) -> str:
        return f"data: {self._encode({'object': self.CHUNK, **chunk})}\n\n"

    def _encode(self, content: Json) -> str:
        """A token's logprobs get their shape only as they are written.

        So they take little memory, and other threads run between tokens, where the encoder alone would hold the
        interpreter's lock to the end.
        """
        head = {"id": f"{self.ID_PREFIX}-{self.id}", "created": self.created, "model": self.model}
        return json.dumps(head | content, default=self._with_alternatives)

    def _usage(self, completion: int) -> Json:
        prompt, cached, _ = self.token_counts()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _finish_reason(self, index: int) -> str:
        return "stop" if self.requests[index].finish == "stop" else "length"

    def _choice(self, index: int) -> Json:
        raise NotImplementedError

    def _changes(self, index: int, event: Event) -> Iterator[Json]:
        raise NotImplementedError

    def _with_alternatives(self, token: TokenLogprob) -> Json:
        raise NotImplementedError


class ChatCompletions(_Choices):
    ID_PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    body: ChatBody

    def read(self, given: Json) -> ChatBody:
        body = ChatBody.read(given)
        self._parts = [Parts(body.takes_several_calls) for _ in range(body.n)]
        self._opened: set[int] = set()  # the choices whose first chunk has gone out
        return body

    def _choice(self, index: int) -> Json:
        request = self.requests[index]
        reply = request.reply
        self._parts[index].fill(reply)
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None} | self._reasoning(reply.reasoning)
        if calls := self._parts[index].calls:
            message |= {"content": reply.text or None, "tool_calls": [_call(part) for part in calls]}
        logprobs = self._logprobs(request.logprobs) if self.body.logprobs else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self._finish_reason(index)}

    def _changes(self, index: int, event: Event) -> Iterator[Json]:
        if index not in self._opened:
            self._opened.add(index)
            yield {"delta": {"role": "assistant", "content": ""}}
        parts = self._parts[index]
        texts = {"reasoning": "", "answer": ""}
        calls = []
        for step, part, text in parts.take(event.pieces, is_last=event.finish is not None):
            if part.kind != "call":
                texts[part.kind] += text
            elif step != "close":
                call = _call(part) if step == "open" else {"function": {"arguments": text}}
                calls.append({"index": len(parts.calls) - 1, **call})
        delta = self._reasoning(texts["reasoning"]) | ({"content": texts["answer"]} if texts["answer"] else {})
        if event.logprob:
            yield {"delta": delta, "logprobs": self._logprobs([event.logprob])}
        elif delta:
            yield {"delta": delta}
        for call in calls:
            yield {"delta": {"tool_calls": [call]}}
        if event.finish:
            yield {"delta": {}, "finish_reason": self._finish_reason(index)}

    def _finish_reason(self, index: int) -> str:
        reason = super()._finish_reason(index)
        return "tool_calls" if reason == "stop" and self._parts[index].awaits_results else reason

    def _reasoning(self, text: str) -> Json:
        """Under llama.cpp's name and under vLLM's."""
        return {"reasoning_content": text, "reasoning": text} if text and self.body.include_reasoning else {}

    def _logprobs(self, tokens: Sequence[TokenLogprob]) -> Json:
        return {"content": tokens, "refusal": None}

    def _with_alternatives(self, token: TokenLogprob) -> Json:
        return self._token(token) | {"top_logprobs": [self._token(other) for other in token.top]}

    def _token(self, token: TokenLogprob) -> Json:
        return {"token": token.text, "logprob": _finite(token), "bytes": list(self.tokenizer.token_bytes(token.id))}


class Completions(_Choices):
    """With `echo` and `logprobs`, each request's tag is its prompt's `Scores`."""

    ID_PREFIX = "cmpl"
    WHOLE = "text_completion"
    CHUNK = "text_completion"

    body: CompletionBody

    def read(self, given: Json) -> CompletionBody:
        self._offsets: dict[int, int] = {}  # for each choice, the characters of the tokens that were reported
        return CompletionBody.read(given)

    def opening(self) -> str:
        choices = range(len(self.requests)) if self.body.echo else ()
        return "".join(self._chunk(index, self._echo(index)) for index in choices)

    def _choice(self, index: int) -> Json:
        request = self.requests[index]
        choice: Json = self._echo(index) if self.body.echo else {"text": "", "logprobs": None}
        if tokens := request.logprobs or self._lone_stop(index):
            before = choice["logprobs"] or {}
            choice["logprobs"] = {
                key: [*before.get(key, ()), *new] for key, new in self._logprobs(index, tokens).items()
            }
        return choice | {"text": choice["text"] + request.reply.text, "finish_reason": self._finish_reason(index)}

    def _changes(self, index: int, event: Event) -> Iterator[Json]:
        change: Json = {"text": "".join(piece.text for piece in event.pieces)}
        if tokens := [event.logprob] if event.logprob else self._lone_stop(index):
            change["logprobs"] = self._logprobs(index, tokens)
        if event.finish:
            change["finish_reason"] = self._finish_reason(index)
        if any(change.values()):
            yield change

    def _echo(self, index: int) -> Json:
        request = self.requests[index]
        given = self.body.prompt[index // self.body.n]
        text = given if isinstance(given, str) else self.tokenizer.decode(given)
        if not self.body.scores_prompts:
            return {"text": text, "logprobs": None}
        first = token_entry(self.tokenizer, request.prompt[0], 0.0).text
        self._offsets[index] = len(first) if text.startswith(first) else 0  # the tokenizer may have added it
        logprobs = self._logprobs(index, request.tag.tokens)
        self._offsets[index] = len(text)
        unscored = {"tokens": first, "token_logprobs": None, "top_logprobs": None, "text_offset": 0}
        return {"text": text, "logprobs": {key: [unscored[key], *rest] for key, rest in logprobs.items()}}

    def _lone_stop(self, index: int) -> list[TokenLogprob]:
        """lm-eval asks for one new token and drops the last entry, which therefore must not be the prompt's."""
        request = self.requests[index]
        if not self.body.scores_prompts or request.stop_id is None or request.has_begun:
            return []
        return [request.tag.stops[request.stop_id]]

    def _logprobs(self, index: int, tokens: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets.get(index, 0))
            self._offsets[index] = offsets[-1] + len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [_finite(token) for token in tokens],
            "top_logprobs": tokens,
            "text_offset": offsets,
        }

    def _with_alternatives(self, token: TokenLogprob) -> Json:
        """Parts of characters all read alike. Of such tokens, the first is kept."""
        logprobs: Json = {}
        for each in (*token.top, token):
            logprobs.setdefault(each.text, _finite(each))
        return logprobs


def _call(part: Part) -> Json:
    return {"id": f"call_{part.id}", "type": "function", "function": {"name": part.name, "arguments": part.text}}


def _finite(token: TokenLogprob) -> float:
    return max(token.logprob, _LEAST_LOGPROB)
