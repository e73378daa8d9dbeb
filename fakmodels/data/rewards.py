"""A user's reward function: finding it, calling it, and checking what it gives."""

import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from ..text import ReplyReader, Tokenizer
from ..utils.escaping import one_line
from . import Prompt
from .row import key_of

RewardFunction = Callable[..., Sequence[float]]
_FAILURES = (Exception, SystemExit)  # a reward may run an answer's code, and that may call exit()


class RewardError(ValueError):
    """The user's function failed, and the run did not."""


class Completion(str):
    """All that the model wrote, without special tokens, and its two parts."""

    reasoning: str
    answer: str


def read_completion(tokenizer: Tokenizer, prompt: list[int], ids: list[int]) -> Completion:
    """Where special tokens marked the reasoning, <think> tags stand in, or it would run into the answer."""
    reader = ReplyReader(tokenizer, prompt)
    for token in ids:
        reader.feed(token)
    reply = reader.reply("stop")
    text = tokenizer.decode(ids, skip_special_tokens=True)
    markup = {tokenizer.token_bytes(token).decode() for token in ids if tokenizer.is_special(token)}
    if markup and "</think>" not in text:
        text = reply.text
        for special in markup:  # the reader keeps those of tool calls
            text = text.replace(special, "")
        if reply.reasoning:
            text = f"<think>\n{reply.reasoning}\n</think>\n\n{text}" if text else f"<think>\n{reply.reasoning}"
    completion = Completion(text)
    completion.reasoning = reply.reasoning
    completion.answer = reply.text
    return completion


def find_function(reward: str | RewardFunction) -> RewardFunction:
    """From FILE.py:NAME. The file is run, and may import its neighbours, as a script does."""
    if callable(reward):
        return reward
    file, _, name = reward.rpartition(":")
    path = Path(file).expanduser()
    if path.suffix != ".py" or not name.isidentifier():
        raise ValueError(f"the reward must be given as FILE.py:NAME, not {reward!r:.80}")
    if not path.is_file():
        raise FileNotFoundError(f"the reward's file {path} does not exist")
    spec = importlib.util.spec_from_file_location(f"fakmodels_reward_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent.resolve()))
    try:
        spec.loader.exec_module(module)
    except _FAILURES as error:
        raise ValueError(f"cannot run {path}: {_described(error)}") from error
    function: RewardFunction | None = getattr(module, name, None)
    if not callable(function):
        found = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise ValueError(f"{path} has no function {name}; it has {', '.join(found) or 'none'}")
    return function


class Reward:
    """Gives the function `completions`, and those of the rows' columns that it takes, with an entry for each."""

    def __init__(self, function: RewardFunction, prompts: Sequence[Prompt]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", "the reward")
        columns = list(dict.fromkeys(name for prompt in prompts for name in prompt.cells if name != "completions"))
        signature = inspect.signature(function)
        self.takes_prompts = "prompts" in signature.parameters and "prompts" not in columns  # as in TRL
        takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        # Each keyword, with the column that fills it.
        named = {key_of(keyword): keyword for keyword in signature.parameters}
        self.columns = {named.get(key_of(name), name): name for name in columns if takes_all or key_of(name) in named}
        try:
            signature.bind(**self._arguments(prompts[0], []))
        except TypeError as error:
            given = ", ".join(["completions", "prompts", *columns])
            raise ValueError(one_line(f"{self.name} cannot be called: {error}. It may take {given}")) from None

    def of(self, prompt: Prompt, completions: Sequence[str]) -> list[float]:
        count = len(completions)
        try:
            given = self.function(**self._arguments(prompt, completions))
        except _FAILURES as error:
            raise RewardError(one_line(f"{prompt.place}: {self.name} raised {_described(error)}")) from error
        rewards = [_plain(each) for each in given] if isinstance(given, list | tuple) else _plain(given)
        if not isinstance(rewards, list) or len(rewards) != count or not all(map(_is_finite, rewards)):
            wanted = f"a list of {count} finite number{'s' if count > 1 else ''}"
            raise RewardError(one_line(f"{prompt.place}: {self.name} must return {wanted}, not {given!r:.100}"))
        return [float(each) for each in rewards]

    def _arguments(self, prompt: Prompt, completions: Sequence[str]) -> dict[str, list[Any]]:
        """A row that lacks a column gives None for it."""
        cells = {keyword: prompt.cells.get(column) for keyword, column in self.columns.items()}
        if self.takes_prompts:
            cells["prompts"] = prompt.asked
        return {keyword: [cell] * len(completions) for keyword, cell in cells.items()} | {"completions": [*completions]}


def _plain(value: Any) -> Any:
    """Python's own numbers and lists for those of numpy and torch."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _described(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if isinstance(error, SyntaxError) else f" ({Path(frame.filename).name}, line {frame.lineno})"
    return f"{type(error).__name__}: {error!s:.200}".removesuffix(": ") + where
