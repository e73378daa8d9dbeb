"""Holding a reply to a JSON schema, or to a call of a tool. llguidance follows the grammar that is written here."""

import copy
import json
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..text import Tokenizer
from ..text.messages import Tools, normalize_tools

if TYPE_CHECKING:
    import llguidance

Schema = Mapping[str, Any]

MAX_SCHEMA_CHARACTERS = 128 * 1024
# One line, as json.dumps writes it. Given free white space, a model that is unsure writes nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
_TAGS = (b"<think>", b"</think>", b"<tool_call>", b"</tool_call>")  # read as text, even where they are special tokens


class Constraint:
    """Which tokens may come next in one reply. A stop id is allowed once the reply is complete."""

    def __init__(self, tokenizer: Tokenizer, grammar: str, stop_ids: Collection[int]) -> None:
        if not stop_ids:
            raise ValueError("a constrained reply must end with a stop token, and there is none")
        self._tokenizer = tokenizer
        self._matcher = _compile(tokenizer, grammar)
        self._stop_ids = list(stop_ids)
        self._past_the_end = 0  # accepted tokens from the stop id on, which the matcher does not see
        self._raise_any_error()

    @classmethod
    def for_schema(
        cls,
        tokenizer: Tokenizer,
        schema: Schema,
        prompt_ids: Sequence[int],
        stop_ids: Collection[int],
        *,
        raw: bool = False,
        tools: Tools | None = None,
        parallel: bool = True,
    ) -> Self:
        """JSON that fits the schema, after any reasoning; or, if `raw`, at once. A call of a tool may stand for it."""
        if raw:
            return cls(tokenizer, f"start: {_json(schema)}", stop_ids)
        return cls(tokenizer, _reply_grammar(tokenizer, prompt_ids, schema, tools, parallel), stop_ids)

    @classmethod
    def for_call(
        cls,
        tokenizer: Tokenizer,
        tools: Tools,
        prompt_ids: Sequence[int],
        stop_ids: Collection[int],
        *,
        parallel: bool = True,
    ) -> Self:
        """A call of one of the tools, after any reasoning. With `parallel`, several, where the markup has a way."""
        if not tools:
            raise ValueError("a call is required, and there are no tools")
        return cls(tokenizer, _reply_grammar(tokenizer, prompt_ids, None, tools, parallel), stop_ids)

    def mask(self, logits: np.ndarray) -> np.ndarray:
        """A copy of the logits [vocabulary], with -inf at each token that cannot come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_any_error()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        allowed[self._tokenizer.vocab_size :] = False  # llguidance's own end, which a padded model may have a row for
        if self._matcher.is_accepting():
            allowed[[token for token in self._stop_ids if token < len(logits)]] = True
        return np.where(allowed, logits, -np.inf)

    def allows(self, token: int) -> bool:
        if self._ends(token):
            return True
        return token < self._tokenizer.vocab_size and self._matcher.validate_tokens([token]) == 1

    def accept(self, token: int) -> None:
        if self._past_the_end or self._ends(token):
            self._past_the_end += 1
        else:
            self._matcher.consume_token(token)
            self._raise_any_error()

    def rewind(self, count: int) -> None:
        """Take back the last `count` tokens that were accepted."""
        unseen = min(count, self._past_the_end)
        self._past_the_end -= unseen
        self._matcher.rollback(count - unseen)
        self._raise_any_error()

    def copy(self) -> Self:
        """For another reply to the same prompt, without compiling the grammar again."""
        twin = copy.copy(self)
        self._matcher = self._matcher.deep_copy()  # the twin keeps the old one
        return twin

    def _ends(self, token: int) -> bool:
        return token in self._stop_ids and self._matcher.is_accepting()

    def _raise_any_error(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0].rpartition("compile JSON schema: ")[2]
            raise ValueError(f"the schema cannot be followed: {cause:.300}")


def _reply_grammar(
    tokenizer: Tokenizer, prompt_ids: Sequence[int], schema: Schema | None, tools: Tools | None, parallel: bool
) -> str:
    """In llguidance's dialect of Lark."""
    functions = [tool["function"] for tool in normalize_tools(tools) or []]
    arguments = {function["name"]: _json(_parameters(function)) for function in functions}
    answers = [] if schema is None else [_json(schema)]
    prompt = tokenizer.decode(prompt_ids).rstrip()
    if tokenizer.token_id("<|channel|>") is not None:
        return _harmony_grammar(tokenizer, prompt, answers, arguments)
    return _tagged_grammar(tokenizer, prompt, answers, arguments, parallel)


def _tagged_grammar(
    tokenizer: Tokenizer, prompt: str, answers: list[str], arguments: dict[str, str], parallel: bool
) -> str:
    """Reasoning lies in <think> tags. A call is a JSON object: in <tool_call> tags if the model knows them."""
    tagged = tokenizer.token_id("<tool_call>") is not None or "<tool_call>" in prompt
    key = "arguments" if tagged else "parameters"
    calls = []
    for name, value in arguments.items():
        opening = f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": '
        calls.append(f'{_literal(opening)} {value} "}}"')

    rules = [r'thought[lazy]: /(?s:.*)/ "</think>"', r"GAP: /\n{1,2}/"]
    if calls and tagged:
        rules.append(rf'call: "<tool_call>\n" ({" | ".join(calls)}) "\n</tool_call>"')
        calls = [r'call ("\n" call)*' if parallel else "call"]

    if prompt.endswith("<think>"):
        reasoning = "thought GAP?"
    elif tokenizer.token_id("<think>") is not None and not prompt.endswith("</think>"):
        reasoning = '("<think>" thought GAP?)?'
    else:
        reasoning = ""
    return "\n".join([f"start: {reasoning} ({' | '.join(answers + calls)})", *rules])


def _harmony_grammar(tokenizer: Tokenizer, prompt: str, answers: list[str], arguments: dict[str, str]) -> str:
    """gpt-oss writes messages to channels: reasoning to "analysis", a call to "commentary", the answer to "final"."""
    start, channel, constrain, message, end = (
        f"<[{tokenizer.token_id(f'<|{name}|>')}]>" for name in ("start", "channel", "constrain", "message", "end")
    )
    if prompt.endswith("final<|message|>") and not arguments:  # the template has chosen the channel
        return f"start: {answers[0]}"
    endings = [f'{channel} "final" (" " {constrain} "json")? {message} {answer}' for answer in answers]
    for name, value in arguments.items():
        recipient = _literal(f" to=functions.{name}")
        header = f'({channel} "commentary" {recipient} | {recipient} {channel} "commentary")'
        endings.append(f'{header} " " {constrain}? "json" {message} {value}')
    reasoning = f'{channel} "analysis" {message} /(?s:.*)/ {end} {start} "assistant"'
    return f"start: ({reasoning})? ({' | '.join(endings)})"


def _parameters(function: Mapping[str, Any]) -> Any:
    parameters = function.get("parameters") or _NO_PARAMETERS
    return {"type": "object", **parameters} if isinstance(parameters, Mapping) else parameters


def _json(schema: Schema) -> str:
    if not isinstance(schema, Mapping):
        raise ValueError(f"a schema must be a JSON object, not {schema!r:.60}")
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _compile(tokenizer: Tokenizer, grammar: str) -> "llguidance.LLMatcher":
    import llguidance

    if len(grammar) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"the schema has {len(grammar):,} characters, past the limit of {MAX_SCHEMA_CHARACTERS:,}")
    if tokenizer not in _VOCABULARIES:
        _VOCABULARIES[tokenizer] = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokenizer)))
    limits = llguidance.LLParserLimits(verbose_errors=False)
    return llguidance.LLMatcher(_VOCABULARIES[tokenizer], grammar, log_level=0, limits=limits)


_VOCABULARIES: "weakref.WeakKeyDictionary[Tokenizer, llguidance.LLTokenizer]" = weakref.WeakKeyDictionary()


class _Vocabulary:
    """A tokenizer as llguidance reads one, with the same bytes for each token that the reply's reader sees."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = weakref.proxy(tokenizer)
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)]
        self.special_token_ids = [
            token for token, data in enumerate(self.tokens) if tokenizer.is_special(token) and data not in _TAGS
        ]
        # Stop ids differ between requests, so the end that llguidance knows is one more token.
        self.eos_token_id = len(self.tokens)
        self.tokens.append(b"<end of grammar>")
        self.special_token_ids.append(self.eos_token_id)
        special = set(self.special_token_ids)
        self._ids = {data: token for token, data in enumerate(self.tokens) if token not in special}

    def __call__(self, data: bytes) -> list[int]:
        """The ids of text that the grammar forces: those that the model is used to, if they spell it exactly."""
        ids = self._tokenizer.encode(data.decode(), add_special_tokens=False)
        if b"".join(self.tokens[token] for token in ids) == data and all(self.tokens[t] in self._ids for t in ids):
            return ids
        return self._longest_first(data)  # the tokenizer added a space, normalised, or saw a special token

    def _longest_first(self, data: bytes) -> list[int]:
        ids = []
        while data:
            length = next(length for length in range(min(len(data), 32), 0, -1) if data[:length] in self._ids)
            ids.append(self._ids[data[:length]])
            data = data[length:]
        return ids
