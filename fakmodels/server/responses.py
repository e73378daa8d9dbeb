"""The bodies of OpenAI's responses, whole or as the chunks of a stream."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence

from ..generation import Event, Request, TokenLogprob
from ..text import Tokenizer
from .protocol import Body, ChatBody
from .spellings import Json

_LEAST_LOGPROB = -9999.0  # JSON has no -inf


class Writer:
    """Writes the response to one body. Subclasses give a choice the shape of their endpoint."""

    ID_PREFIX: str
    WHOLE: str
    CHUNK: str

    def __init__(self, body: Body, requests: Sequence[Request], model: str, tokenizer: Tokenizer) -> None:
        self.body = body
        self.requests = requests
        self.tokenizer = tokenizer
        self.head = {"id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._streamed_tokens = 0

    def whole(self) -> bytes:
        """This may take seconds, so call it in a thread."""
        choices = [{"index": index, **self._choice(index)} for index in range(len(self.requests))]
        usage = self._usage(sum(len(request.ids) for request in self.requests))
        return self._encode({"object": self.WHOLE, "choices": choices, "usage": usage}).encode()

    def chunks(self, index: int, event: Event) -> Iterator[str]:
        if event.finish == "error":
            return
        self._streamed_tokens += event.token is not None
        for change in self._changes(index, event):
            chunk: Json = {"choices": [{"index": index, "logprobs": None, "finish_reason": None} | change]}
            if self.body.stream_options.continuous_usage_stats:
                chunk["usage"] = self._usage(self._streamed_tokens)
            yield self._encode({"object": self.CHUNK, **chunk})

    def usage_chunk(self) -> str:
        return self._encode({"object": self.CHUNK, "choices": [], "usage": self._usage(self._streamed_tokens)})

    def _encode(self, content: Json) -> str:
        """In ASCII, as some clients take U+2028 for the end of a line.

        A token's logprobs get their shape only as they are written. So they take little memory, and other threads
        run between tokens, where the encoder alone would hold the interpreter's lock to the end.
        """
        return json.dumps(self.head | content, default=self._with_alternatives)

    def _usage(self, completion: int) -> Json:
        """A prompt counts once, however many samples it has."""
        firsts = self.requests[:: self.body.n]
        prompt = sum(len(request.prompt) for request in firsts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in firsts)},
        }

    def _finish_reason(self, index: int) -> str:
        return "stop" if self.requests[index].finish == "stop" else "length"

    def _choice(self, index: int) -> Json:
        raise NotImplementedError

    def _changes(self, index: int, event: Event) -> Iterator[Json]:
        raise NotImplementedError

    def _with_alternatives(self, token: TokenLogprob) -> Json:
        raise NotImplementedError


class ChatWriter(Writer):
    ID_PREFIX = "chatcmpl"
    WHOLE = "chat.completion"
    CHUNK = "chat.completion.chunk"

    body: ChatBody

    def __init__(self, body: ChatBody, requests: Sequence[Request], model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, requests, model, tokenizer)
        self._opened: set[int] = set()  # the choices whose first chunk has gone out

    def _choice(self, index: int) -> Json:
        request = self.requests[index]
        message: Json = {"role": "assistant", "content": request.reply.text, "refusal": None}
        message |= self._reasoning(request.reply.reasoning)
        if calls := self._calls(index):
            message |= {"content": request.reply.text or None, "tool_calls": calls}
        logprobs = self._logprobs(request.logprobs) if self.body.logprobs else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self._finish_reason(index)}

    def _changes(self, index: int, event: Event) -> Iterator[Json]:
        if index not in self._opened:
            self._opened.add(index)
            yield {"delta": {"role": "assistant", "content": ""}}
        delta = self._reasoning("".join(piece.text for piece in event.pieces if piece.kind == "reasoning"))
        if answer := "".join(piece.text for piece in event.pieces if piece.kind == "answer"):
            delta["content"] = answer
        if event.logprob:
            yield {"delta": delta, "logprobs": self._logprobs([event.logprob])}
        elif delta:
            yield {"delta": delta}
        if event.finish:
            for position, call in enumerate(self._calls(index)):
                yield {"delta": {"tool_calls": [{"index": position, **call}]}}
            yield {"delta": {}, "finish_reason": self._finish_reason(index)}

    def _finish_reason(self, index: int) -> str:
        reason = super()._finish_reason(index)
        return "tool_calls" if reason == "stop" and self.requests[index].reply.tool_calls else reason

    def _reasoning(self, text: str) -> Json:
        """Under llama.cpp's name and under vLLM's."""
        return {"reasoning_content": text, "reasoning": text} if text and self.body.include_reasoning else {}

    def _calls(self, index: int) -> list[Json]:
        calls = []
        for call in self.requests[index].reply.tool_calls:
            arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            function = {"name": call["function"]["name"], "arguments": arguments}
            calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function})
        return calls if self.body.parallel_tool_calls else calls[:1]

    def _logprobs(self, tokens: Sequence[TokenLogprob]) -> Json:
        return {"content": tokens, "refusal": None}

    def _with_alternatives(self, token: TokenLogprob) -> Json:
        return self._token(token) | {"top_logprobs": [self._token(other) for other in token.top]}

    def _token(self, token: TokenLogprob) -> Json:
        return {"token": token.text, "logprob": _finite(token), "bytes": list(self.tokenizer.token_bytes(token.id))}


class CompletionWriter(Writer):
    ID_PREFIX = "cmpl"
    WHOLE = "text_completion"
    CHUNK = "text_completion"

    def __init__(self, body: Body, requests: Sequence[Request], model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, requests, model, tokenizer)
        self._offsets = [0] * len(requests)  # for each choice, the characters of the tokens that were reported

    def _choice(self, index: int) -> Json:
        request = self.requests[index]
        logprobs = self._logprobs(index, request.logprobs) if request.logprobs else None
        return {"text": request.reply.text, "logprobs": logprobs, "finish_reason": self._finish_reason(index)}

    def _changes(self, index: int, event: Event) -> Iterator[Json]:
        change: Json = {"text": "".join(piece.text for piece in event.pieces)}
        if event.logprob:
            change["logprobs"] = self._logprobs(index, [event.logprob])
        if event.finish:
            change["finish_reason"] = self._finish_reason(index)
        if any(change.values()):
            yield change

    def _logprobs(self, index: int, tokens: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token.text)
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


def _finite(token: TokenLogprob) -> float:
    return max(token.logprob, _LEAST_LOGPROB)
