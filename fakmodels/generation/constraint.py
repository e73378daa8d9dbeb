"""Holding a reply to a JSON schema, or to a call of a tool, token by token. llguidance follows the grammar."""

import copy
import weakref
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from ..text import Tokenizer
from ..text.messages import Tools
from .grammar import PROSE, Schema, is_marker, json_rule, reply_grammar

if TYPE_CHECKING:
    import llguidance

MAX_SCHEMA_CHARACTERS = 128 * 1024


class Constraint:
    """Which tokens may come next in one reply. A stop id is allowed once the reply is complete."""

    def __init__(self, tokenizer: Tokenizer, grammar: str, stop_ids: Collection[int]) -> None:
        if not stop_ids:
            raise ValueError("a constrained reply must end with a stop token, and there is none")
        self._tokenizer = tokenizer
        self._matcher = _compile(tokenizer, grammar)
        self._stop_ids = list(stop_ids)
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
            return cls(tokenizer, f"start: {json_rule(schema)}", stop_ids)
        return cls(tokenizer, reply_grammar(tokenizer, prompt_ids, json_rule(schema), tools, parallel), stop_ids)

    @classmethod
    def for_call(
        cls,
        tokenizer: Tokenizer,
        tools: Tools,
        prompt_ids: Sequence[int],
        stop_ids: Collection[int],
        *,
        parallel: bool = True,
        required: bool = True,
    ) -> Self:
        """A call of one of the tools, after any reasoning; or, unless `required`, a free answer.

        With `parallel` there may be several calls, where the markup has a way to write them.
        """
        if not tools:
            raise ValueError("tool_choice asks for a call, and there are no tools")
        answer = None if required else PROSE
        return cls(tokenizer, reply_grammar(tokenizer, prompt_ids, answer, tools, parallel), stop_ids)

    def mask(self, logits: np.ndarray) -> np.ndarray:
        """A copy of the logits [vocabulary], with -inf at each token that cannot come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_any_error()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        allowed[self._tokenizer.vocab_size :] = False  # llguidance's own end, which a padded model may have a row for
        if self._matcher.is_accepting():
            allowed[[token for token in self._stop_ids if token < len(logits)]] = True
        return np.where(allowed, logits, -np.inf)

    def accept(self, token: int) -> None:
        """Move past a token of the reply. The stop id is not one."""
        self._matcher.consume_token(token)
        self._raise_any_error()

    def copy(self) -> Self:
        """One that goes on from here by itself, without compiling the grammar again."""
        twin: Self = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def _raise_any_error(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0].rpartition("compile JSON schema: ")[2]
            raise ValueError(f"the schema cannot be followed: {cause:.300}")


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
        self.special_token_ids = [token for token in range(tokenizer.vocab_size) if is_marker(tokenizer, token)]
        # Stop ids differ between requests, so the end that llguidance knows is one more token.
        self.eos_token_id = len(self.tokens)
        self.tokens.append(b"<end of grammar>")
        self.special_token_ids.append(self.eos_token_id)
        special = set(self.special_token_ids)
        self._ids = {data: token for token, data in enumerate(self.tokens) if token not in special}

    def __call__(self, data: bytes) -> list[int]:
        """The ids of text that the grammar forces: those that the model is used to, if they spell it exactly."""
        ids = self._tokenizer.vocabulary.encode_continuation(data.decode())
        if b"".join(self.tokens[token] for token in ids) == data and all(self.tokens[t] in self._ids for t in ids):
            return ids
        return self._longest_first(data)  # the tokenizer normalised the text, or saw a special token

    def _longest_first(self, data: bytes) -> list[int]:
        ids = []
        while data:
            length = next(length for length in range(min(len(data), 32), 0, -1) if data[:length] in self._ids)
            ids.append(self._ids[data[:length]])
            data = data[length:]
        return ids
