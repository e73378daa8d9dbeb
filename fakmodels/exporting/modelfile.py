"""Ollama's Modelfile. Ollama runs Go's templates and not Jinja's, so ours is found from what the model's own writes."""

import json
import logging
import re
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from ..text import Tokenizer

log = logging.getLogger("fakmodels")
_SYSTEM, _USER, _ANSWER = "SYSTEM7351", "USER7351", "ANSWER7351"  # stand for a message's text
_PARAMETERS = {"repetition_penalty": "repeat_penalty"}  # Ollama's name, where it has another
_GREEDY = {"temperature": 0.0, "repetition_penalty": 1.0}  # Ollama's own defaults are 0.8 and 1.1
_SAMPLING = {"top_k": 50, "top_p": 1.0}


class _Frame(NamedTuple):
    """The text that a chat template puts around messages."""

    before_system: str
    after_system: str  # up to the first user's text
    without_system: str  # the same, with any default system prompt
    before_answer: str
    after_answer: str  # up to the next user's text
    before_reply: str  # the one that the model is to write

    @property
    def default_system(self) -> str | None:
        found = re.fullmatch(
            f"{re.escape(self.before_system)}(.+){re.escape(self.after_system)}", self.without_system, re.S
        )
        return found[1] if found else None


def modelfile_path(model: Path) -> Path:
    """Modelfile, unless that is another model's."""
    usual = model.with_name("Modelfile")
    is_free = not usual.exists() or _from_line(model).encode() in usual.read_bytes().splitlines()
    return usual if is_free else model.with_suffix(".Modelfile")


def modelfile(model: Path, tokenizer: Tokenizer, stop_ids: list[int], sampling: Mapping[str, Any]) -> str:
    lines = [_from_line(model)]
    if frame := _frame(tokenizer):
        lines.append(f'TEMPLATE """{_go_template(frame)}"""')
        system = frame.default_system
        if system and '"""' not in system and not system.endswith('"'):  # or else the template alone has it
            lines.append(f'SYSTEM """{system}"""')
    elif tokenizer.has_chat_template:
        log.warning("The chat template is too irregular to put in the Modelfile: add a TEMPLATE for Ollama")
    stops = [tokenizer.decode([token_id]) for token_id in stop_ids if tokenizer.is_special(token_id)]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r'[^"\s]+', stop)]
    settings = _GREEDY | (_SAMPLING if "temperature" in sampling else {}) | dict(sampling)
    lines += [f"PARAMETER {_PARAMETERS.get(name, name)} {value}" for name, value in settings.items()]
    return "\n".join(lines) + "\n"


def _from_line(model: Path) -> str:
    return f"FROM ./{model.name}"


def _frame(tokenizer: Tokenizer) -> _Frame | None:
    """None unless each turn is framed alike."""
    user = {"role": "user", "content": _USER}
    answer = {"role": "assistant", "content": _ANSWER}
    match _around(tokenizer, [user, answer, user, answer, user]):
        case [start, before_answer, after_answer, again_before, again_after, before_reply]:
            if (before_answer, after_answer) != (again_before, again_after):
                return None
        case _:
            return None
    system = {"role": "system", "content": _SYSTEM}
    match _around(tokenizer, [system, user]):
        case [before_system, after_system, _]:
            if _around(tokenizer, [system, user, answer, user])[:2] != [before_system, after_system]:
                log.warning(
                    "In a chat of several turns, this template moves the system prompt. Ollama's keeps it first"
                )
        case _:  # the template takes no system message, so it opens the first turn
            before_system, after_system = start, "\n\n"
    return _Frame(before_system, after_system, start, before_answer, after_answer, before_reply)


def _around(tokenizer: Tokenizer, messages: list[dict[str, str]]) -> list[str]:
    """The text before, between and after the messages, without the BOS that Ollama adds. Empty if they are refused."""
    try:
        text = tokenizer.render_chat(messages)
    except ValueError:
        return []
    pieces = re.split(f"({_SYSTEM}|{_USER}|{_ANSWER})", text.removeprefix(tokenizer.decode(tokenizer.encode("")[:1])))
    return pieces[::2] if pieces[1::2] == [message["content"] for message in messages] else []


def _go_template(frame: _Frame) -> str:
    text = _Frame(*map(_go_text, frame))
    lines = [
        f"{{{{ if .System }}}}{text.before_system}{{{{ .System }}}}{text.after_system}",
        "{{- else }}" + text.without_system,
        "{{- end }}",
        '{{- $last := "none" }}',
        "{{- range .Messages }}",
        '{{- if eq .Role "user" }}',
        '  {{- if eq $last "assistant" }}' + text.after_answer + "{{ end }}{{ .Content }}{{ $last = .Role }}",
        '{{- else if eq .Role "assistant" }}',
        '  {{- if eq $last "user" }}' + text.before_answer + "{{ end }}{{ .Content }}{{ $last = .Role }}",
        "{{- end }}",
        "{{- end }}",
        '{{- if eq $last "user" }}' + text.before_reply + "{{ end }}",
    ]
    return "\n".join(lines)


def _go_text(text: str) -> str:
    """As Go's strings, in which no brace, quote or space has a meaning. Ollama puts in the date of the day."""
    strings = (json.dumps(piece, ensure_ascii=False) for piece in text.split(date.today().isoformat()))
    return "{{ currentDate }}".join(f"{{{{ {string} }}}}" for string in strings)
