"""Holding a reply to a JSON schema, or to a call of a tool, token by token.

`schemas` turns each schema into a rule, and `grammar` sets the rules in the markup of the model's replies. llguidance
compiles that grammar into a matcher, which says at each step which tokens may come next. A matcher is large, so all the
requests with one grammar share it until they begin to answer, and only then does each take a copy.
"""

import copy
import functools
import re
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from ..text import Tokenizer
from ..text.messages import Tools, normalize_tools
from .grammar import PROSE, is_marker, reply_grammar
from .schemas import arguments_rule
from .trial_compile import first_failure

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_SCHEMA_CHARACTERS = 2**20
MAX_FORCED_BYTES = 8192  # text that a grammar leaves no choice about is tokenised again at every step
_MOST_ALTERNATIVES = 20_000  # at one place in a reply. Each optional property counts four times.


class Constraint:
    """Which tokens may come next in one reply. A stop id is allowed once the reply is complete.

    Whatever part of `grammar` came from a client must have passed `first_failure`.
    """

    def __init__(self, tokenizer: Tokenizer, grammar: str, stop_ids: Collection[int]) -> None:
        if not stop_ids:
            raise ValueError("a constrained reply must end with a stop token, and there is none")
        self.grammar = grammar
        self._tokenizer = tokenizer
        self._matcher = _compiler(tokenizer)(grammar)
        self._is_shared = True  # then the matcher is only ever copied
        self._stop_ids = list(stop_ids)
        self._raise_any_error()

    @classmethod
    def for_reply(
        cls,
        tokenizer: Tokenizer,
        answer: str | None,
        prompt_ids: Sequence[int],
        stop_ids: Collection[int],
        *,
        raw: bool = False,
        tools: Tools | None = None,
        parallel: bool = True,
    ) -> Self:
        """Any reasoning, and then an answer that fits this rule or a call of a tool. If `raw`, the answer alone.

        The rule PROSE leaves the answer free, and None requires a call. With `parallel` there may be several calls,
        where the markup has a way to write them.
        """
        functions = [] if raw else [tool["function"] for tool in normalize_tools(tools) or []]
        arguments = {function["name"]: arguments_rule(function) for function in functions}
        rules = {f"the schema of the tool {name!r:.60}": rule for name, rule in arguments.items()}
        if answer and answer != PROSE:
            rules["the schema"] = answer
        _check_rules(rules)
        if raw:
            return cls(tokenizer, f"start: {answer}", stop_ids)
        return cls(tokenizer, reply_grammar(tokenizer, prompt_ids, answer, tools, arguments, parallel), stop_ids)

    def masks(self, vocabulary: int, guessed: Sequence[int] = (), draft: Sequence[int] = ()) -> list[np.ndarray]:
        """`mask` after these guessed tokens, and then after each token of a draft for as long as that is allowed."""
        self._own_matcher()
        ahead = self.copy() if guessed or draft else self
        for token in guessed:
            ahead.accept(token)
        masks = [ahead.mask(vocabulary)]
        for token in draft:
            if token in self._stop_ids or not masks[-1][token // 8] >> token % 8 & 1:
                break
            ahead.accept(token)
            masks.append(ahead.mask(vocabulary))
        return masks

    def mask(self, vocabulary: int) -> np.ndarray:
        """A bit for each token, eight to a byte and the lowest first, which is set if it can come next."""
        self._own_matcher()
        if len(self._matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
            raise ValueError(f"the schema fixes a run of text that is past the limit of {MAX_FORCED_BYTES:,} bytes")
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_any_error()
        allowed = np.unpackbits(bits, count=vocabulary, bitorder="little").view(bool)
        allowed[self._tokenizer.vocab_size :] = False  # llguidance's own end, which a padded model may have a row for
        if self._matcher.is_accepting():
            allowed[[token for token in self._stop_ids if token < vocabulary]] = True
        return np.packbits(allowed, bitorder="little")

    def accept(self, token: int) -> None:
        """Move past a token of the reply. The stop id is not one."""
        self._own_matcher()
        self._matcher.consume_token(token)
        self._raise_any_error()

    def copy(self) -> Self:
        """One that goes on from here by itself, without compiling the grammar again."""
        twin: Self = copy.copy(self)
        if not self._is_shared:
            twin._matcher = self._matcher.deep_copy()
        return twin

    def _own_matcher(self) -> None:
        if self._is_shared:
            self._matcher = self._matcher.deep_copy()
            self._is_shared = False

    def _raise_any_error(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"the schema cannot be followed: {_cause(self._matcher.get_error())}")


def _check_rules(rules: Mapping[str, str]) -> None:
    """Each rule is under the name that an error has for it."""
    size = sum(map(len, rules.values()))
    if size > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"the schemas have {size:,} characters, past the limit of {MAX_SCHEMA_CHARACTERS:,}")
    if failure := first_failure(*rules.values()):
        index, error = failure
        raise ValueError(f"{list(rules)[index]} cannot be followed: {_cause(error)}")


def _cause(error: str) -> str:
    """llguidance's message on one line, without its quotation of our grammar."""
    message = re.split(r"\n +\d+ \| |\n<non-verbose/>", error)[0].rpartition("compile JSON schema: ")[2]
    return " ".join(line.strip()[:200] for line in message.splitlines() if line.strip(" ^"))[:400]


_COMPILERS: "weakref.WeakKeyDictionary[Tokenizer, Callable[[str], LLMatcher]]" = weakref.WeakKeyDictionary()


def _compiler(tokenizer: Tokenizer) -> "Callable[[str], LLMatcher]":
    """A function from a grammar to its matcher, which remembers the last few."""
    import llguidance

    if tokenizer not in _COMPILERS:
        vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Vocabulary(tokenizer)))
        limits = llguidance.LLParserLimits(max_items_in_row=_MOST_ALTERNATIVES, verbose_errors=False)
        new_matcher = functools.partial(llguidance.LLMatcher, vocabulary, log_level=0, limits=limits)
        _COMPILERS[tokenizer] = functools.lru_cache(maxsize=4)(new_matcher)
    return _COMPILERS[tokenizer]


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
