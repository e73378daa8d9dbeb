"""Reading a file of prompts."""

import json
from pathlib import Path
from typing import Any

Prompt = str | list[Any]  # a user's message, or a whole chat


def read_prompts(path: Path) -> dict[str, Prompt]:
    """The prompts by where they stand, as "file:line". Blank lines are skipped."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None
    if path.suffix.lower() in (".json", ".csv", ".tsv", ".parquet"):
        raise ValueError(f"{path} must be plain text with one prompt a line, or JSON lines named .jsonl")
    parse = _from_json if path.suffix.lower() in (".jsonl", ".ndjson") else lambda line, where: line
    prompts = {f"{path}:{n}": parse(line, f"{path}:{n}") for n, line in enumerate(lines, 1) if line.strip()}
    if not prompts:
        raise ValueError(f"{path} holds no prompts")
    return prompts


def _from_json(line: str, where: str) -> Prompt:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where}: not valid JSON: {error}") from None
    match {key.strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else row:
        case {"tools": [_, *_]}:
            raise ValueError(f"{where}: tools are taken only from Python, by fakmodels.chat")
        case {"system": str(system), "messages": list(messages)} if system:
            return [{"role": "system", "content": system}, *messages]
        case {"system": str(system), "prompt": str(text)} if system:
            return [{"role": "system", "content": system}, {"role": "user", "content": text}]
        case str(prompt) | {"messages": list(prompt)} | {"prompt": str(prompt)}:
            return prompt
    raise ValueError(f'{where}: expected {{"prompt": "..."}} or {{"messages": [...]}}')
