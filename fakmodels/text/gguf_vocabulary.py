"""A tokenizer from a GGUF file's keys, and the keys from a tokenizer.

A file holds the tokens and their merges or scores. How text is first cut into words it only names.

The ids are those that transformers gives for the original. So with SentencePiece, a text that begins with a space has
one space token fewer than in llama.cpp.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import islice
from typing import Annotated, Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from ..utils.validation import MustBe, validated
from .folder import Published, set_sentencepiece_spaces

_KEY = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding", "mask_token": "mask"}
_SPACE = "▁"
# To find its merges, a token is cut at each of its characters. Gemma's vocabulary is within both limits.
_MAX_CUT_CHARACTERS = 2**26
_MAX_MERGES = 2**20
# A file often names one stop token, and llama.cpp knows the others by sight.
_STOP_TOKENS = {
    *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|endoftext|>", "<|im_end|>", "<|return|>", "<|call|>"),
    *("</s>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
}
# The converter changes whether these are special: the first by their looks, and the others so that they are shown.
_NEVER_SPECIAL = re.compile(r"<unused\d+>|<\|(fim_\w+|repo_name|file_sep)\|>")
_SHOWN = {
    *("<|channel>", "<channel|>", '<|"|>'),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
}


class _Type(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class _PreTokenizer(NamedTuple):
    """How a byte-level tokenizer cuts text into words, which merges never cross."""

    pattern: str | None = None  # GPT-2's if None
    ignore_merges: bool = False  # a word that is a token is taken without merging
    adds_bos: bool = False  # unless the file says
    nfc: bool = False  # whether text is normalised first
    single_digits: bool = False
    apart: tuple[str, ...] = ()  # patterns that are cut out before `pattern` is applied

    def build(self) -> Any:
        steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if self.single_digits else []
        steps += [pre_tokenizers.Split(Regex(each), "isolated") for each in (*self.apart, self.pattern) if each]
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not self.pattern))
        return pre_tokenizers.Sequence(steps)


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_THREE_DIGITS = r"\p{N}{1,3}"


def _by_letters(digits: str, letter: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letter}]+|{digits}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


PRE_TOKENIZERS = {
    "gpt-2": _PreTokenizer(),
    "smollm": _PreTokenizer(single_digits=True),
    "llama-bpe": _PreTokenizer(_by_letters(_THREE_DIGITS), ignore_merges=True, adds_bos=True),
    "dbrx": _PreTokenizer(_by_letters(_THREE_DIGITS)),
    "qwen2": _PreTokenizer(_by_letters(r"\p{N}"), nfc=True),
    "qwen35": _PreTokenizer(_by_letters(r"\p{N}", r"\p{L}\p{M}"), nfc=True),
    "tekken": _PreTokenizer(_by_case(r"\p{N}"), ignore_merges=True, adds_bos=True),
    "gpt-4o": _PreTokenizer(_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"), ignore_merges=True),
    "glm4": _PreTokenizer(_by_letters(_THREE_DIGITS), ignore_merges=True),
    "deepseek-v3": _PreTokenizer(
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        apart=(_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+"),  # Chinese and Japanese
    ),
}
_ALIASES = {
    "llama3": "llama-bpe",
    "llama-v3": "llama-bpe",
    "smaug-bpe": "dbrx",
    "deepseek-r1-qwen": "qwen2",
    "pixtral": "tekken",
    "glm5": "glm4",
}
# Each of the pre-tokenizers cuts this in its own way.
PROBE = "I'M sure it's camelCase/x;\n/ 1234567 ½ हिन्दी 日本語  two  \n\n\tspaces... (of   the end) 🙂 and the "


class _Keys:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.metadata = metadata

    def get(self, name: str, kind: Any, default: Any = None) -> Any:
        key = _KEY + name
        return validated(kind, self.metadata[key], key, strict=True) if key in self.metadata else default

    def array(self, name: str, kind: type, length: int | None = None) -> list[Any]:
        """A file's arrays are of one type each."""
        values = self.get(name, Annotated[list, MustBe("a list")])
        if values is None:
            raise ValueError(f"{_KEY}{name} is missing")
        if (values and type(values[0]) is not kind) or length not in (None, len(values)):
            raise ValueError(f"{_KEY}{name} must be a list of {kind.__name__}" + ", one a token" * bool(length))
        return values

    def token_id(self, role: str, count: int) -> int | None:
        token_id = self.get(f"{role}_token_id", int)
        if token_id is None or token_id in (-1, 2**32 - 1):
            return None
        if not 0 <= token_id < count:
            raise ValueError(f"{_KEY}{role}_token_id is {token_id}, outside the vocabulary of {count:,}")
        return int(token_id)

    def token_ids(self, name: str, count: int) -> list[int]:
        ids = self.array(name, int) if _KEY + name in self.metadata else []
        if not all(0 <= token_id < count for token_id in ids):
            raise ValueError(f"{_KEY}{name} has an id outside the vocabulary of {count:,}")
        return ids


def read_token_settings(metadata: Mapping[str, Any]) -> dict[str, list[int]]:
    """The ids that end a reply and those that are never chosen, under generation_config.json's names."""
    keys = _Keys(metadata)
    if f"{_KEY}tokens" not in metadata:
        return {}
    tokens = keys.array("tokens", str)
    stops = keys.token_ids("eos_token_ids", len(tokens))
    if not stops:
        typed = enumerate(zip(tokens, keys.array("token_type", int, len(tokens)), strict=True))
        stops = [index for index, (token, type) in typed if token in _STOP_TOKENS and _is_special(token, type)]
    named = [keys.token_id(role, len(tokens)) for role in ("eos", "eot", "eom")]
    settings = {
        "eos_token_id": [token_id for token_id in dict.fromkeys([*named, *stops]) if token_id is not None],
        "suppress_tokens": keys.token_ids("suppress_tokens", len(tokens)),
    }
    return {name: ids for name, ids in settings.items() if ids}


def read_vocabulary(metadata: Mapping[str, Any], pre_tokenizer: str | None = None) -> Published | None:
    """None for a file without one. `pre_tokenizer` takes the place of the name in the file."""
    keys = _Keys(metadata)
    kind = keys.get("model", str, "none")
    if kind in ("none", "no_vocab"):
        return None
    if kind not in ("gpt2", "llama", "gemma4"):
        raise ValueError(f"unsupported kind of tokenizer {kind!r:.40}: give --tokenizer the original model")
    if pre_tokenizer and kind != "gpt2":
        raise ValueError(f"its tokenizer is SentencePiece, which takes no pre-tokenizer such as {pre_tokenizer}")
    tokens = keys.array("tokens", str)
    types = keys.array("token_type", int, len(tokens))
    ids = {role: keys.token_id(name, len(tokens)) for role, name in _ROLES.items()}
    if kind != "gpt2":
        tokens = [token.replace(" ", _SPACE) for token in tokens]  # the converter spells added tokens with spaces
    # Converters fill in roles from config.json, which may name a plain token that the tokenizer gives no role.
    named = {
        role: tokens[token_id]
        for role, token_id in ids.items()
        if token_id is not None and (types[token_id] != _Type.NORMAL or role == "eos_token")
    }
    while types and types[-1] == _Type.UNUSED:  # rows that pad the model's table
        types.pop()
        tokens.pop()

    if kind == "gpt2":
        pre = _pre_tokenizer_named(pre_tokenizer or keys.get("pre", str, "default"))
        backend = _byte_level(keys, tokens, types, pre)
    else:
        backend = _sentencepiece(keys, tokens, types, named.get("unk_token"))
    whole = (_Type.UNKNOWN, _Type.CONTROL, _Type.USER_DEFINED)
    backend.add_tokens(
        [
            AddedToken(token, special=_is_special(token, type) or token in named.values(), normalized=False)
            for token, type in zip(tokens, types, strict=True)
            if type in whole or token in named.values()
        ]
    )
    adds = {"bos": keys.get("add_bos_token", bool, kind != "gpt2" or pre.adds_bos)}
    adds["eos"] = keys.get("add_eos_token", bool, False)
    ends = {role: token_id for role in adds if adds[role] and (token_id := ids[f"{role}_token"]) is not None}
    if ends:
        backend.post_processor = processors.TemplateProcessing(
            single=[piece for piece in ("bos", "$A", "eos") if piece in ("$A", *ends)],
            special_tokens=[
                {"id": role, "ids": [ends[role]], "tokens": [backend.id_to_token(ends[role]) or ""]} for role in ends
            ],
        )
    return Published(backend, named, _read_templates(metadata))


def _is_special(token: str, type: int) -> bool:
    if type == _Type.USER_DEFINED:
        return token in _SHOWN
    return type in (_Type.UNKNOWN, _Type.CONTROL) and not _NEVER_SPECIAL.fullmatch(token)


def _pre_tokenizer_named(name: str) -> _PreTokenizer:
    if _ALIASES.get(name, name) not in PRE_TOKENIZERS:
        advice = f"give --tokenizer the original model, or one of {', '.join(PRE_TOKENIZERS)}"
        raise ValueError(f"unknown pre-tokenizer {name!r:.40}: {advice}")
    return PRE_TOKENIZERS[_ALIASES.get(name, name)]


def _byte_level(keys: _Keys, tokens: list[str], types: list[int], pre: _PreTokenizer) -> tokenizers.Tokenizer:
    spelt = "".join(token for token, type in zip(tokens, types, strict=True) if type == _Type.NORMAL)
    if strange := set(spelt).difference(pre_tokenizers.ByteLevel.alphabet()):
        raise ValueError(f"a token holds {min(strange)!a}, which stands for no byte")
    vocabulary = _ids_of(tokens)
    model = models.BPE(vocabulary, _listed_merges(keys, vocabulary), ignore_merges=pre.ignore_merges)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.NFC() if keys.get("normalizer.nfc", bool, pre.nfc) else None
    backend.pre_tokenizer = pre.build()
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(keys: _Keys, tokens: list[str], types: list[int], unknown: str | None) -> tokenizers.Tokenizer:
    vocabulary = _ids_of(tokens)
    if f"{_KEY}merges" in keys.metadata:
        merges = _listed_merges(keys, vocabulary)
    else:
        merges = _merges_by_score(tokens, types, keys.array("scores", float)[: len(tokens)])
    unknown = unknown if unknown in vocabulary else None
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    set_sentencepiece_spaces(backend, {"add_prefix_space": keys.get("add_space_prefix", bool, True)})
    return backend


def _ids_of(tokens: list[str]) -> dict[str, int]:
    """Of a token that is listed twice, text gives the first."""
    return dict(zip(reversed(tokens), reversed(range(len(tokens))), strict=True))


def _listed_merges(keys: _Keys, vocabulary: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in keys.array("merges", str):
        left, _, right = merge.partition(" ")
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise ValueError(f"the merge {merge!r:.60} is of tokens that the vocabulary lacks")
        merges.append((left, right))
    return merges


def _merges_by_score(tokens: list[str], types: list[int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair that makes the best-scored token. Between equals, a run grows from its left."""
    if len(scores) != len(tokens):
        raise ValueError(f"{_KEY}scores must have a score for each token")
    if sum(len(token) ** 2 for token in tokens) > _MAX_CUT_CHARACTERS:
        raise ValueError("its tokens are too long to find their merges")
    if len(set(scores)) == 1:  # converted without SentencePiece's own file, whose ids are in the order of their scores
        scores = [-index for index in range(len(tokens))]
    pieces = {
        token: -math.inf if type == _Type.USER_DEFINED else -score
        for token, type, score in zip(tokens, types, scores, strict=True)
        if type in (_Type.NORMAL, _Type.USER_DEFINED)
    }
    found = (
        (rank, -cut, -len(token), token)
        for token, rank in pieces.items()
        for cut in range(1, len(token))
        if token[:cut] in pieces and token[cut:] in pieces
    )
    ranked = list(islice(found, _MAX_MERGES + 1))
    if len(ranked) > _MAX_MERGES:
        raise ValueError(f"its tokens make more merges than the limit of {_MAX_MERGES:,}")
    return [(token[:-cut], token[-cut:]) for _, cut, _, token in sorted(ranked)]


def _read_templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    keys = [key for key in metadata if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")]
    return {key[len(_TEMPLATE) + 1 :] or "default": validated(str, metadata[key], key, strict=True) for key in keys}


def write_vocabulary(published: Published, rows: int, stop_ids: Sequence[int], with_merges: bool) -> dict[str, Any]:
    """The keys for a model whose table has this many rows. `with_merges` is Gemma 4's way to keep SentencePiece."""
    backend = published.backend
    model = json.loads(backend.to_str())["model"]
    if model["type"] != "BPE":
        raise ValueError(f"a {model['type']} tokenizer cannot be written as GGUF")
    if max(backend.get_vocab().values()) >= rows:
        raise ValueError(f"the tokenizer has more tokens than the model's {rows:,}")
    is_byte_level = isinstance(backend.decoder, decoders.ByteLevel)
    tokens, types = _tokens_and_types(backend, rows, is_byte_level, with_merges)
    keys: dict[str, Any] = {"tokens": tokens, "token_type": types, "clean_spaces": False}
    merges = [" ".join(pair) for pair in model["merges"]]
    if is_byte_level:
        keys |= {"model": "gpt2", "pre": _pre_tokenizer_like(backend, model["ignore_merges"]), "merges": merges}
        keys["normalizer.nfc"] = backend.normalizer.normalize_str("e\u0301") == "\u00e9"
    else:
        keys |= {"model": "gemma4", "merges": merges} if with_merges else {"model": "llama", "pre": "default"}
        keys["scores"] = _scores(backend, model["merges"], rows)
        keys["add_space_prefix"] = backend.encode("a", add_special_tokens=False).tokens[0].startswith(_SPACE)

    ids = {name: backend.token_to_id(published.named_tokens.get(role, "")) for role, name in _ROLES.items()}
    around = backend.encode("a")
    keys["add_bos_token"] = bool(around.special_tokens_mask[0])
    keys["add_eos_token"] = bool(around.special_tokens_mask[-1])
    if keys["add_bos_token"]:
        ids["bos"] = around.ids[0]
    # llama.cpp stops at the ids of three roles, and Ollama at those of the list too.
    others = [token_id for token_id in stop_ids if token_id != ids["eos"]]
    ids |= dict(zip(("eot", "eom"), others, strict=False))
    keys |= {f"{name}_token_id": token_id for name, token_id in ids.items() if token_id is not None}
    if stop_ids:
        keys["eos_token_ids"] = list(stop_ids)

    templates = {f"{_TEMPLATE}.{name}".removesuffix(".default"): text for name, text in published.templates.items()}
    if other_names := [name for name in published.templates if name != "default"]:
        templates[f"{_TEMPLATE}s"] = other_names  # type: ignore[assignment]
    return {_KEY + key: value for key, value in keys.items()} | templates


def _tokens_and_types(
    backend: tokenizers.Tokenizer, rows: int, is_byte_level: bool, shows_markup: bool
) -> tuple[list[str], list[int]]:
    added = backend.get_added_tokens_decoder()
    tokens = []
    types = []
    for token_id in range(rows):
        token = backend.id_to_token(token_id)
        if token is None:
            token, type = f"[PAD{token_id}]", _Type.UNUSED
        elif token_id not in added:
            type = _Type.BYTE if not is_byte_level and re.fullmatch("<0x[0-9A-F]{2}>", token) else _Type.NORMAL
        elif (added[token_id].special or _NEVER_SPECIAL.fullmatch(token)) and not (shows_markup and token in _SHOWN):
            type = _Type.CONTROL
        else:
            token, type = token if is_byte_level else token.replace(_SPACE, " "), _Type.USER_DEFINED
        tokens.append(token)
        types.append(int(type))
    return tokens, types


def _pre_tokenizer_like(backend: tokenizers.Tokenizer, ignore_merges: bool) -> str:
    words = backend.pre_tokenizer and backend.pre_tokenizer.pre_tokenize_str(PROBE)
    alike = [name for name, each in PRE_TOKENIZERS.items() if each.build().pre_tokenize_str(PROBE) == words]
    if not alike:
        raise ValueError(f"the tokenizer cuts text into words like none of {', '.join(PRE_TOKENIZERS)}")
    return min(alike, key=lambda name: PRE_TOKENIZERS[name].ignore_merges != ignore_merges)


def _scores(backend: tokenizers.Tokenizer, merges: list[list[str]], rows: int) -> list[float]:
    """A token scores higher the sooner a merge makes it."""
    scores = [float(-len(merges))] * rows
    ids = backend.get_vocab()
    for rank, (left, right) in reversed(list(enumerate(merges))):
        scores[ids[left + right]] = float(-rank)
    return scores
