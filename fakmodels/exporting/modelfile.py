"""Ollama's Modelfile, and the commands that use it.

Ollama writes a prompt in one of three ways. For Gemma 4 it has a renderer built in. From 0.30 on, it runs the GGUF
file's own Jinja template if that speaks of tools or thinking. Otherwise it runs the Modelfile's template, in Go's
language, which is found here from what the Jinja one writes around a few messages.
"""

import itertools
import json
import logging
import re
import shlex
import zlib
from datetime import date
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..checkpoint.gguf.settings import layout_for
from ..checkpoint.gguf.writing import sampling, stop_ids
from ..decoder import Decoder
from ..text import Tokenizer

log = logging.getLogger("fakmodels")
_SYSTEM, _USER, _ANSWER = "SYSTEM7351", "USER7351", "ANSWER7351"  # stand for a message's text
_ASKING = {"role": "user", "content": _USER}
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


def modelfile_path(file: Path) -> Path:
    """Modelfile, or the first other name that is neither another model's nor edited by hand."""
    others = (f"{file.stem}.{number}.Modelfile" for number in itertools.count(2))
    paths = map(file.with_name, itertools.chain(["Modelfile", f"{file.stem}.Modelfile"], others))
    return next(path for path in paths if not path.exists() or _is_as_written(path, file))


def _is_as_written(path: Path, file: Path) -> bool:
    content = path.read_bytes()
    return content == _signed(file, content.split(b"\n", 2)[-1])


def _signed(file: Path, body: bytes) -> bytes:
    mark = f"# Export replaces this file only if it has not been edited: {zlib.crc32(body):08x}"
    return f"FROM ./{file.name}\n{mark}\n".encode() + body


def modelfile(file: Path, model: Decoder, tokenizer: Tokenizer) -> bytes:
    lines = []
    trained_system = model.origin.usage.system
    if layout_for(model.origin.config).name == "gemma4":  # or else Ollama guesses from the name and the size
        lines.append(f"RENDERER gemma4-{'small' if getattr(model.spec, 'input_width', None) else 'large'}")
    elif tokenizer.has_chat_template:
        lines += _template_lines(tokenizer, model.origin.usage.thinking, has_system=bool(trained_system))
    if trained_system and _is_quotable(trained_system):
        lines.append(f'SYSTEM """{trained_system}"""')
    elif trained_system:
        log.warning("A Modelfile cannot quote the system prompt that the model was trained with: send it in each chat")
    stops = [tokenizer.decode([token_id]) for token_id in stop_ids(model, tokenizer) if tokenizer.is_special(token_id)]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r'[^"\s]+', stop)]
    stated = sampling(model)
    settings = _GREEDY | (_SAMPLING if "temperature" in stated else {}) | stated
    lines += [f"PARAMETER {_PARAMETERS.get(name, name)} {value}" for name, value in settings.items()]
    return _signed(file, "".join(f"{line}\n" for line in lines).encode())


def ollama_advice(file: Path, model: Decoder, tokenizer: Tokenizer) -> str:
    """Ollama has every model think that can, and a Modelfile has no way to say otherwise."""
    name = re.sub(r"[^a-z0-9_.]+", "-", file.stem.lower()).strip("-.") or "model"
    as_trained, thinking = (_around(tokenizer, each, [_ASKING]) for each in (model.origin.usage.thinking, True))
    switch = " --think=false" if thinking and thinking != as_trained else ""
    commands = f"ollama create {name} -f {shlex.quote(str(modelfile_path(file)))} && ollama run {name}{switch}"
    needs = " (for tools and thinking, 0.30 or later)" if _ollama_runs_jinja(tokenizer) else ""
    return f"For Ollama{needs}: {commands}"


def _ollama_runs_jinja(tokenizer: Tokenizer) -> bool:
    return bool(re.search("tools|tool_call|<think>", tokenizer.published.templates.get("default", "")))


def _is_quotable(text: str) -> bool:
    return '"""' not in text and not text.endswith('"')


def _template_lines(tokenizer: Tokenizer, thinking: bool | None, has_system: bool) -> list[str]:
    frame = _frame(tokenizer, thinking)
    if frame is None:
        if not _ollama_runs_jinja(tokenizer):
            log.warning("The chat template is too irregular to put in the Modelfile: add a TEMPLATE for Ollama")
        return []
    lines = [f'TEMPLATE """{_go_template(frame)}"""']
    system = frame.default_system
    if system and not has_system and _is_quotable(system):  # or else the template alone has it
        lines.append(f'SYSTEM """{system}"""')
    return lines


def _frame(tokenizer: Tokenizer, thinking: bool | None) -> _Frame | None:
    """None unless each turn is framed alike."""
    around = partial(_around, tokenizer, thinking)
    user = _ASKING
    answer = {"role": "assistant", "content": _ANSWER}
    match around([user, answer, user, answer, user]):
        case [start, before_answer, after_answer, again_before, again_after, before_reply]:
            if (before_answer, after_answer) != (again_before, again_after):
                return None
        case _:
            return None
    system = {"role": "system", "content": _SYSTEM}
    match around([system, user]):
        case [before_system, after_system, _]:
            moves = around([system, user, answer, user])[:2] != [before_system, after_system]
            if moves and not _ollama_runs_jinja(tokenizer):
                log.warning(
                    "In a chat of several turns, this template moves the system prompt. Ollama's keeps it first"
                )
        case _:  # the template takes no system message, so it opens the first turn
            before_system, after_system = start, "\n\n"
    return _Frame(before_system, after_system, start, before_answer, after_answer, before_reply)


def _around(tokenizer: Tokenizer, thinking: bool | None, messages: list[dict[str, str]]) -> list[str]:
    """The text before, between and after the messages, without the BOS that Ollama adds. Empty if they are refused."""
    try:
        text = tokenizer.render_chat(messages, thinking=thinking)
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
