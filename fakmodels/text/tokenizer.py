"""A model's tokenizer and chat template, read from the files that it was published with."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers

from .messages import Messages, Tools, normalize_messages, normalize_tools
from .template import ChatTemplate

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
)

# Put inside a special token's string, this stops it from matching. The normaliser, which runs next, takes it out.
_ESCAPE = "\ufdd0\ufdd1"
_CALL_ENDS = ("<|call|>", "<|eom_id|>")  # these end a reply that calls a tool

# Byte-level vocabularies write a printable byte as itself, and the others as the characters from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Tokenizer:
    """Turns text and chats into token ids, and ids into text."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder = Path(folder)
        config = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
        self._named = _named_tokens(config)
        self._sources = _template_sources(folder, config)
        self._templates: dict[str, ChatTemplate] = {}  # compiled on first use: plain prompts need none
        self._backend = _read_backend(folder / "tokenizer.json", self._named.values())
        self._added = self._backend.get_added_tokens_decoder()
        self._special = {token.content: index for index, token in self._added.items() if token.special}
        self._special_pattern = re.compile("|".join(map(re.escape, sorted(self._special, key=len)[::-1])) or "(?!)")

        self.eos_id: int | None = self.token_id(self._named.get("eos_token", ""))
        self.vocab_size: int = self._backend.get_vocab_size()
        self.has_chat_template: bool = bool(self._sources)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A plain prompt. Special-token strings are read as tokens, and BOS is never doubled."""
        ids: list[int] = self._encode(text, add_special_tokens).ids
        added = self._backend.encode("").ids[:1] if add_special_tokens else []
        return ids[1:] if added and ids[:2] == added * 2 else ids

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """Ids that only the model has, in the padding of its vocabulary, give no text."""
        return str(self._backend.decode([int(index) for index in ids], skip_special_tokens=skip_special_tokens))

    def render_chat(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        add_generation_prompt: bool = True,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
    ) -> str:
        """The chat as the model's template writes it, to be read. For the model, use `encode_chat`."""
        return self._render(messages, tools, add_generation_prompt, thinking, reasoning_effort).replace(_ESCAPE, "")

    def encode_chat(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        add_generation_prompt: bool = True,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
    ) -> list[int]:
        """The chat's ids. Only the template makes special tokens: in a message, their strings are plain text."""
        return list(self._encode(self._render(messages, tools, add_generation_prompt, thinking, reasoning_effort)).ids)

    def encode_replies(self, messages: Messages, *, tools: Tools | None = None) -> tuple[list[int], list[bool]]:
        """A finished chat's ids, and for each whether it belongs to one of the assistant's replies."""
        chat, tools = self._escape([normalize_messages(messages), normalize_tools(tools)])
        text, spans = self._template(tools).locate_replies(chat, tools, self._turn_end_pattern)
        in_reply = bytearray(len(text))
        for start, end in spans:
            in_reply[start:end] = b"\1" * (end - start)
        encoding = self._encode(text)
        return encoding.ids, [any(in_reply[start : max(end, start + 1)]) for start, end in encoding.offsets]

    @cached_property
    def end_of_turn_ids(self) -> tuple[int, ...]:
        """The ids that end a reply, by the tokenizer's and the template's account."""
        try:
            closer = self._token_after_answer(last=True)
        except ValueError:  # a missing or broken template is reported when a chat needs it
            closer = ""
        if closer == "<|end|>" and "<|channel|>" in self._special:  # there it ends a channel, and the reply goes on
            closer = "<|return|>"
        ids = [self.eos_id, *(self._special.get(token) for token in (closer, *_CALL_ENDS))]
        return tuple(dict.fromkeys(index for index in ids if index is not None))

    def token_id(self, token: str) -> int | None:
        """The id of a whole token, or None if the vocabulary lacks it."""
        index: int | None = self._backend.token_to_id(token)
        return index

    def is_special(self, token_id: int) -> bool:
        return token_id in self._added and self._added[token_id].special

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text in progress. It may be part of a character."""
        token = self._backend.id_to_token(token_id) or ""
        if token_id not in self._added and isinstance(self._backend.decoder, decoders.ByteLevel):
            return bytes(_BYTE_OF[character] for character in token)
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            return bytes.fromhex(token[3:5])
        if self._backend.decoder is None:  # the library then joins tokens with spaces
            return f" {token}".encode() if token else b""
        # Decoders drop the space that opens a text, so let another token go first.
        return str(self._backend.decoder.decode(["a", token]))[1:].encode()

    def save(self, folder: Path) -> None:
        """Copy the tokenizer's files unchanged, in place of any other tokenizer's in `folder`."""
        folder = Path(folder)
        if not (self.folder / "tokenizer.json").is_file():
            raise FileNotFoundError(f"cannot copy the tokenizer: {self.folder / 'tokenizer.json'} is gone")
        folder.mkdir(parents=True, exist_ok=True)
        if folder.samefile(self.folder):
            return
        for name in TOKENIZER_FILES:
            if (self.folder / name).is_file():
                os.replace(shutil.copyfile(self.folder / name, folder / f".{name}.partial"), folder / name)
            else:  # a stale chat_template.jinja would override this tokenizer's template
                (folder / name).unlink(missing_ok=True)

    def _encode(self, text: str, add_special_tokens: bool = False) -> tokenizers.Encoding:
        if broken := re.search("[\ud800-\udfff]", text):
            raise ValueError(f"the text is not valid Unicode: it holds the lone surrogate {broken[0]!a}")
        return self._backend.encode(text, add_special_tokens=add_special_tokens)

    def _render(
        self, messages: Messages, tools: Tools | None, prompt: bool, thinking: bool | None, effort: str | None
    ) -> str:
        chat, tools = self._escape([normalize_messages(messages), normalize_tools(tools)])
        return self._template(tools).render(
            chat, tools=tools, add_generation_prompt=prompt, thinking=thinking, reasoning_effort=effort
        )

    def _escape(self, value: Any) -> Any:
        """Break every special token's string, anywhere in `value`."""
        if isinstance(value, str):
            return self._special_pattern.sub(lambda found: _ESCAPE.join(found[0]), value)
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list | tuple) else value

    def _template(self, tools: Tools | None = None) -> ChatTemplate:
        name = "tool_use" if tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise ValueError("this model has no chat template, so it takes plain text and not messages")
        if name not in self._templates:
            self._templates[name] = ChatTemplate(self._sources[name], self._named)
        return self._templates[name]

    def _token_after_answer(self, *, last: bool) -> str:
        found = self._special_pattern.match(self._template().after_answer(last=last).lstrip())
        return found[0] if found else ""

    @cached_property
    def _turn_end_pattern(self) -> re.Pattern[str]:
        closers = [self._token_after_answer(last=False), self._token_after_answer(last=True)]
        if not all(closers):
            raise ValueError("this model's chat template does not end a reply with a special token")
        return re.compile("|".join(re.escape(token) for token in (*closers, *_CALL_ENDS) if token in self._special))


def _read_text(path: Path, most_mebibytes: int = 16) -> str:
    if path.stat().st_size > most_mebibytes << 20:
        raise ValueError(f"{path} is larger than the limit of {most_mebibytes} MiB")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None


def _read_json(path: Path) -> dict[str, Any]:
    """The keys of an optional file, less those set to null."""
    text = _read_text(path) if path.is_file() else ""
    try:
        content = json.loads(text) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return {key: value for key, value in content.items() if value is not None}


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like. Older files wrap each in an object."""
    tokens = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: token for key, token in tokens.items() if key.endswith("_token") and isinstance(token, str)}


def _template_sources(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    if (path := folder / "chat_template.jinja").is_file():
        return {"default": _read_text(path)}
    given = config.get("chat_template") or _read_json(folder / "chat_template.json").get("chat_template", [])
    sources = {}
    for entry in given if isinstance(given, list) else [{"name": "default", "template": given}]:
        match entry:
            case {"name": str(name), "template": str(source)}:
                sources[name] = source
            case _:
                raise ValueError(f"the chat_template in {folder} must be text, or a list of named templates")
    return sources


def _read_backend(path: Path, named: Iterable[str]) -> tokenizers.Tokenizer:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no tokenizer.json")
    text = _read_text(path, 128)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"{path} is not a valid tokenizer: {error}") from None
    backend.no_truncation()
    backend.no_padding()
    # Special tokens must be matched before the normaliser takes the escapes out.
    normalized = {t.content: t.normalized for t in backend.get_added_tokens_decoder().values() if t.special}
    special = [token for token in (*normalized, *named) if backend.token_to_id(token) is not None]
    backend.add_special_tokens([AddedToken(t, normalized=False) for t in special if normalized.get(t, True)])
    steps: Sequence[Any] = [normalizers.Replace(_ESCAPE, ""), backend.normalizer]
    backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return backend
