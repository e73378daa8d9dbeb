"""The files of a published tokenizer, read as transformers reads them."""

import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, decoders, pre_tokenizers

from ..utils.files import read_settings, read_text, write_json, written_aside
from ..utils.validation import validated

_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
TOKENIZER_FILES = (  # glob patterns
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    _NAMED_TEMPLATES,
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
)

_MAX_TOKENIZER_BYTES = 128 << 20
_MAX_OTHER_BYTES = 16 << 20
# In the order in which those that the vocabulary lacks get their ids.
_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# What transformers' classes name when the config does not.
_DEFAULT_TOKENS = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GemmaTokenizer": {
        "bos_token": "<bos>",
        "eos_token": "<eos>",
        "unk_token": "<unk>",
        "pad_token": "<pad>",
        "mask_token": "<mask>",
    },
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Config = Mapping[str, Any]


class Published(NamedTuple):
    """What a tokenizer's files amount to."""

    backend: tokenizers.Tokenizer
    named_tokens: dict[str, str]  # `bos_token`, `eos_token` and the like, which templates can use
    templates: dict[str, str]  # each chat template's source, by name


def read_tokenizer(folder: Path) -> Published:
    backend = _read_backend(folder)
    config = _read_config(folder, backend)
    if _class_name(config) == "LlamaTokenizer" and not isinstance(backend.decoder, decoders.ByteLevel):
        set_sentencepiece_spaces(backend, config)
    _add_listed_tokens(backend, folder, config)
    _add_special_tokens(backend, config)
    return Published(backend, _named_tokens(config), _read_templates(folder, config))


def copy_tokenizer(source: Path, target: Path) -> None:
    """Copy the files unchanged, in place of any other tokenizer's: a stale template would override this one's."""
    if not (source / "tokenizer.json").is_file():
        raise FileNotFoundError(f"cannot copy the tokenizer: {source / 'tokenizer.json'} is gone")
    target.mkdir(parents=True, exist_ok=True)
    if target.samefile(source):
        return
    names = _file_names(source)
    for name in names:
        (target / name).parent.mkdir(exist_ok=True)
        with written_aside(target / name) as aside:
            shutil.copyfile(source / name, aside)
    for name in _file_names(target) - names:
        (target / name).unlink()


def write_tokenizer(published: Published, target: Path) -> None:
    """Files for a tokenizer that came without any, in place of any other tokenizer's."""
    target.mkdir(parents=True, exist_ok=True)
    with written_aside(target / "tokenizer.json") as aside:
        aside.write_text(published.backend.to_str(), encoding="utf-8")
    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast", **published.named_tokens}
    templates = [{"name": name, "template": source} for name, source in published.templates.items()]
    if templates:
        config["chat_template"] = (
            published.templates["default"] if set(published.templates) == {"default"} else templates
        )
    write_json(target / "tokenizer_config.json", config)
    for name in _file_names(target) - {Path("tokenizer.json"), Path("tokenizer_config.json")}:
        (target / name).unlink()


def _read_config(folder: Path, backend: tokenizers.Tokenizer) -> Config:
    """tokenizer_config.json with special_tokens_map.json, which has the last word only in the older layout."""
    config = _read_optional(folder / "tokenizer_config.json")
    defaults = {
        role: token
        for role, token in _DEFAULT_TOKENS.get(_class_name(config), {}).items()
        if role not in config and backend.token_to_id(token) is not None
    }
    config = _without_nulls(config)
    token_map = _without_nulls(_read_optional(folder / "special_tokens_map.json"))
    return defaults | (token_map | config if "added_tokens_decoder" in config else config | token_map)


def _class_name(config: Config) -> str:
    return str(config.get("tokenizer_class")).removesuffix("Fast")


def _named_tokens(config: Config) -> dict[str, str]:
    entries = {key: config.get(key) for key in (*_TOKEN_ROLES, *config) if key.endswith("_token")}
    if isinstance(config.get("extra_special_tokens"), dict):
        entries |= config["extra_special_tokens"]
    tokens = {name: _content(entry) for name, entry in entries.items()}
    return {name: token for name, token in tokens.items() if token}


def _read_templates(folder: Path, config: Config) -> dict[str, str]:
    """Any template file overrides all those in the config."""
    paths = {path.stem: path for path in folder.glob(_NAMED_TEMPLATES) if not path.name.startswith(".")}
    if (folder / "chat_template.jinja").is_file():
        paths.setdefault("default", folder / "chat_template.jinja")
    if paths:
        return {name: read_text(path, _MAX_OTHER_BYTES) for name, path in paths.items()}

    given = config.get("chat_template") or _read_optional(folder / "chat_template.json").get("chat_template") or []
    if isinstance(given, dict):
        given = [{"name": name, "template": source} for name, source in given.items()]
    elif not isinstance(given, list):
        given = [{"name": "default", "template": given}]
    sources = {}
    for entry in given:
        match entry:
            case {"name": str(name), "template": str(source)}:
                sources[name] = source
            case _:
                raise ValueError(f"the chat_template in {folder} must be text, or a list of named templates")
    return sources


def _read_backend(folder: Path) -> tokenizers.Tokenizer:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise FileNotFoundError(f"{folder} has no tokenizer.json")
    text = read_text(path, _MAX_TOKENIZER_BYTES)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"{path} is not a valid tokenizer: {error}") from None
    backend.no_truncation()
    backend.no_padding()
    return backend


def _file_names(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for pattern in TOKENIZER_FILES for path in folder.glob(pattern) if path.is_file()}


def _read_optional(path: Path) -> dict[str, Any]:
    return read_settings(path, _MAX_OTHER_BYTES) if path.is_file() else {}


def _without_nulls(settings: Config) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _content(entry: object) -> str:
    """A token's string. Older files wrap each in an object."""
    content = entry.get("content") if isinstance(entry, dict) else entry
    return content if isinstance(content, str) else ""


def set_sentencepiece_spaces(backend: tokenizers.Tokenizer, config: Config) -> None:
    """The config says where a space is put before the text, whatever tokenizer.json was converted with."""
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    scheme = "never"
    if config.get("add_prefix_space", True):
        scheme = "always" if config.get("legacy") else "first"  # "always" is after each special token too
        steps.append(decoders.Strip(content=" ", left=1))
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Sequence(steps)


def _add_listed_tokens(backend: tokenizers.Tokenizer, folder: Path, config: Config) -> None:
    """Those that are listed with an id: in the config, or in the older layout's added_tokens.json."""
    known = backend.get_added_tokens_decoder()
    listed = {}
    if "added_tokens_decoder" in config:
        place = f"{folder / 'tokenizer_config.json'}: added_tokens_decoder"
        entries = validated(dict[int, dict[str, Any]], config["added_tokens_decoder"], place)
        for token_id, entry in entries.items():
            content = validated(str, entry.get("content"), f"{place}.{token_id}.content")
            flags = {flag: bool(entry[flag]) for flag in _TOKEN_FLAGS if flag in entry}
            listed[token_id] = AddedToken(content, **flags)
    elif (folder / "added_tokens.json").is_file():
        path = folder / "added_tokens.json"
        special = {*_named_tokens(config).values(), *_extra_tokens(config)}
        for content, token_id in validated(dict[str, int], _read_optional(path), str(path)).items():
            if token_id not in known:
                listed[token_id] = AddedToken(content, special=content in special)

    changed = {token_id: token for token_id, token in sorted(listed.items()) if token != known.get(token_id)}
    backend.add_tokens(list(changed.values()))
    for token_id, token in changed.items():
        given = backend.token_to_id(token.content)
        if given != token_id:
            warnings.warn(f"{folder} lists {token.content!r} as token {token_id}, but its id is {given}", stacklevel=2)
            break


def _add_special_tokens(backend: tokenizers.Tokenizer, config: Config) -> None:
    """Those that are only named. One with a role, such as EOS, is special however else it is listed."""
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    named = [added.get(content) or AddedToken(content, special=True) for content in _named_tokens(config).values()]
    backend.add_special_tokens([token for token in named if not (token.special and token.content in added)])
    backend.add_special_tokens([content for content in _extra_tokens(config) if content not in added])


def _extra_tokens(config: Config) -> list[str]:
    entries = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    return [_content(entry) for entry in entries if _content(entry)] if isinstance(entries, list) else []
