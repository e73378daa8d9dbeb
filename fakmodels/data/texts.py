"""Turns a text of any length into examples.

A tokenizer takes over 100 bytes of memory for each byte that it is given at once, so it gets a long text in blocks.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from ..text import Tokenizer
from .example import TextPiece
from .text_files import BLOCK, TextFile

_CONTEXT = 256  # characters on either side of a cut that may decide its tokens
_CUTS_TRIED = 32
_WORD_END = re.compile(r"(?<=\w)(?=\W)")


def text_pieces(text: str | TextFile, tokenizer: Tokenizer, max_length: int) -> Iterator[TextPiece]:
    """A piece's first token cannot be learnt, so each starts with BOS, or else repeats the token before it."""
    if isinstance(text, TextFile):
        blocks = text.blocks()
    else:
        blocks = (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))
    ids = chain.from_iterable(_encode_blocks(blocks, tokenizer))
    bos = tokenizer.encode("")[:1]
    previous = list(islice(ids, 1))
    while learnt := list(islice(ids, max_length - 1)):
        yield TextPiece((bos or previous) + learnt)
        previous = learnt[-1:]


def with_eos(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    if tokenizer.eos_id is None or ids[-1:] == [tokenizer.eos_id]:
        return ids
    return [*ids, tokenizer.eos_id]


def _encode_blocks(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """The ids of the whole text and its EOS, in parts."""
    context = ""  # the end of what has been encoded
    pending = ""
    for block in blocks:
        pending += block
        cut = _token_boundary(pending, tokenizer) if len(pending) > BLOCK else None
        if cut is None:
            continue
        part = pending[:cut]
        yield _encode_after(context, part, tokenizer) if context else _encode_opening(part, tokenizer)
        context = part[-_CONTEXT:]
        pending = pending[cut:]
    last = _encode_after(context, pending, tokenizer) if context else tokenizer.encode(pending)
    yield with_eos(last, tokenizer)


def _token_boundary(text: str, tokenizer: Tokenizer) -> int | None:
    """A place near the end where what follows does not change the tokens before it. The end of a word is best."""
    latest = len(text) - _CONTEXT
    word_ends = [found.start() for found in _WORD_END.finditer(text, latest - BLOCK // 8, latest)]
    anywhere = range(latest - _CUTS_TRIED, latest)
    for cut in chain(word_ends[-_CUTS_TRIED:], anywhere):
        before = tokenizer.encode(text[cut - _CONTEXT : cut], add_special_tokens=False)
        across = tokenizer.encode(text[cut - _CONTEXT : cut + _CONTEXT], add_special_tokens=False)
        if across[: len(before)] == before:
            return cut
    return None


def _encode_opening(text: str, tokenizer: Tokenizer) -> list[int]:
    """With the BOS that the tokenizer adds, and without the EOS that some add too."""
    adds_eos = tokenizer.encode("a")[-1:] != tokenizer.encode("a", add_special_tokens=False)[-1:]
    ids = tokenizer.encode(text)
    return ids[:-1] if adds_eos else ids


def _encode_after(context: str, text: str, tokenizer: Tokenizer) -> list[int]:
    """Alone, the text would be taken for the start of one, where SentencePiece adds a space."""
    known = len(tokenizer.encode(context, add_special_tokens=False))
    return tokenizer.encode(context + text, add_special_tokens=False)[known:]
