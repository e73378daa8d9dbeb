"""Text to ids and ids to bytes, in a way that lets a special token's string stay plain text."""

import os
import re
import threading
from collections.abc import Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers

from .messages import JsonText

# Unicode keeps U+FDD0 to U+FDEF for a program's own use.
# Put inside a special token's string, this stops it from matching. The normaliser, which runs next, takes it out.
_ESCAPE = "\ufdd0\ufdd1"
_ANCHOR = "\ufdd4"  # merges with nothing
_MOST_NESTING = 200
_OPEN_TURNS = ("<｜User｜>", "<｜Assistant｜>")  # special, whether or not DeepSeek's files say so

# Byte-level vocabularies write a printable byte as itself, and the others as the characters from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)}


class Vocabulary:
    """Takes over a `tokenizers.Tokenizer`. `special` maps each special token to its id."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        # Special tokens must be matched before the normaliser takes the escapes out.
        added = backend.get_added_tokens_decoder().values()
        late = [token for token in added if (token.special and token.normalized) or token.content in _OPEN_TURNS]
        backend.add_special_tokens([_matched_early(token) for token in late])
        steps = [normalizers.Replace(_ESCAPE, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])

        self.backend = backend
        self.added = backend.get_added_tokens_decoder()
        self.special = {token.content: token_id for token_id, token in self.added.items() if token.special}
        self.special_pattern = re.compile(_any_of(sorted(self.special, reverse=True)) if self.special else "(?!)")
        self._decoder = backend.decoder

    def encode(self, text: str, *, add_special_tokens: bool = False) -> tokenizers.Encoding:
        if broken := re.search("[\ud800-\udfff]", text):
            raise ValueError(f"the text is not valid Unicode: it holds the lone surrogate {broken[0]!a}")
        if threading.current_thread() is threading.main_thread():
            return self.backend.encode(text, add_special_tokens=add_special_tokens)
        # Only this form lets other threads run meanwhile. But after it, the library warns in each forked process.
        return self.backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def encode_continuation(self, text: str) -> list[int]:
        """Text that follows other text, and so gets no space before it."""
        if not self.adds_prefix_space:
            return list(self.encode(text).ids)
        encoding = self.encode(_ANCHOR + text)
        return [token_id for token_id, (start, _) in zip(encoding.ids, encoding.offsets, strict=True) if start > 0]

    @cached_property
    def adds_prefix_space(self) -> bool:
        """SentencePiece marks a text's first word with a space, as it does the others."""
        return b"".join(map(self.token_bytes, self.encode("a").ids)).startswith(b" ")

    def token_bytes(self, token_id: int) -> bytes:
        token = self.backend.id_to_token(token_id) or ""
        if token_id not in self.added and isinstance(self._decoder, decoders.ByteLevel):
            return bytes(_BYTE_OF[character] for character in token)
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        if self._decoder is None:  # the library then joins tokens with spaces
            return f" {token}".encode() if token else b""
        # Decoders drop the space that opens a text, so let another token go first.
        return str(self._decoder.decode(["a", token]))[1:].encode()

    def escape(self, value: Any, depth: int = 0) -> Any:
        """Break every special token's string, anywhere in `value`."""
        if depth > _MOST_NESTING:
            raise ValueError(f"a message or a tool is nested more than {_MOST_NESTING} levels deep")
        if isinstance(value, str):
            escaped = self.special_pattern.sub(lambda found: _ESCAPE.join(found[0]), value)
            return JsonText(escaped) if isinstance(value, JsonText) else escaped
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, depth + 1) for item in value]
        return value


def _any_of(strings: list[str]) -> str:
    """A pattern that branches as a trie does, so that its cost does not grow with a thousand reserved tokens.

    The strings are in descending order, which makes the longest match come first.
    """
    shared = os.path.commonprefix(strings)  # noqa: RUF071
    if len(strings) == 1:
        return re.escape(shared)
    branches = groupby((string.removeprefix(shared) for string in strings), key=lambda rest: rest[:1])
    return f"{re.escape(shared)}(?:{'|'.join(_any_of(list(rests)) for _, rests in branches)})"


def _matched_early(token: AddedToken) -> AddedToken:
    return AddedToken(
        token.content, single_word=token.single_word, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
    )


def unescape(text: str) -> str:
    return text.replace(_ESCAPE, "")


def first_escaped(text: str) -> str | None:
    """The first special token's string that `escape` broke."""
    if _ESCAPE not in text:
        return None
    found = re.search(f"(?:.{_ESCAPE})+.", text, re.DOTALL)
    return unescape(found[0]) if found else None
