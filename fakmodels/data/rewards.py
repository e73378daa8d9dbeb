"""A user's reward functions: finding them, calling them, and checking what they give.

A function names what it wants: `completions`, `prompts`, `completion_ids` and any of the rows' columns. Ours take
texts. Those written for TRL take messages, and are given the rest of what its GRPOTrainer gives.
"""

import asyncio
import inspect
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ..text import ReplyReader, Tokenizer
from ..utils.escaping import one_line
from ..utils.scripts import FAILURES, described, run_file
from ..utils.validation import as_tuple
from . import Prompt
from .row import key_of

RewardFunction = Callable[..., Any]
Rewards = RewardFunction | str | Sequence[RewardFunction | str]  # a text is FILE.py:NAME
Weights = float | tuple[float, ...] | None
_TRL_ADVICE = "If it was written for TRL, add --trl-rewards: without that, completions are texts and not messages"
_TEXT_ADVICE = "With --trl-rewards, each completion is a list of messages and not a text"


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


@dataclass(frozen=True)
class TrainerState:
    """What TRL's functions read of transformers' class of this name."""

    steps_taken: Callable[[], int] = int
    max_steps: int = 1

    @property
    def global_step(self) -> int:
        return self.steps_taken()


class Score(NamedTuple):
    total: float | None  # the weighted sum; None if no function applied
    parts: dict[str, float]  # by function, if there are several, of those that applied


class Reward:
    """The weighted sum of one or more functions."""

    def __init__(
        self, given: Rewards, prompts: Sequence[Prompt], weights: Weights = None, is_trl: bool = False
    ) -> None:
        run = cache(run_file)  # the functions of one file share its globals
        functions = [_find_function(each, run) for each in as_tuple(given)]
        self.weights = as_tuple(weights) or (1.0,) * len(functions)
        if len(self.weights) != len(functions) or not all(map(_is_finite, self.weights)):
            raise ValueError(f"give a finite --reward-weight for each of the {len(functions)} rewards, not {weights}")
        self.trainer_state = TrainerState()
        self._is_trl = is_trl
        self._functions: dict[str, _Function] = {}
        columns = list(dict.fromkeys(name for prompt in prompts for name in prompt.cells))
        offered = self._offered(prompts[0], [], [])
        for number, function in enumerate(functions, 1):
            name = getattr(getattr(function, "func", function), "__name__", "the reward")  # a partial's own function
            name = f"{name} {number}" if name in self._functions else name
            self._functions[name] = _Function(function, name, columns, list(offered), is_trl)

    @property
    def names(self) -> list[str]:
        return list(self._functions)

    def of(self, prompt: Prompt, completions: Sequence[str], ids: Sequence[list[int]]) -> list[Score]:
        """`ids` are the completions', each with its stop token."""
        columns = []
        for function in self._functions.values():
            offered = self._offered(prompt, completions, ids)  # anew, in case a function changes them
            columns.append(function.rewards(prompt, offered))
        return [self._score(rewards) for rewards in zip(*columns, strict=True)]

    def _score(self, rewards: Sequence[float | None]) -> Score:
        weights = dict(zip(self.names, self.weights, strict=True))
        parts = {name: reward for name, reward in zip(self.names, rewards, strict=True) if reward is not None}
        total = sum(weights[name] * reward for name, reward in parts.items()) if parts else None
        return Score(total, parts if len(rewards) > 1 else {})

    def _offered(self, prompt: Prompt, completions: Sequence[str], ids: Sequence[list[int]]) -> dict[str, Any]:
        """All that a function may take, beside the columns."""
        offered: dict[str, Any] = {"completion_ids": [list(each) for each in ids]}
        if not self._is_trl:
            return {"completions": list(completions), "prompts": [prompt.asked] * len(ids), **offered}
        return offered | {
            "completions": [[{"role": "assistant", "content": str(text)}] for text in completions],
            "prompts": [[dict(message) for message in prompt.messages] for _ in ids],
            "trainer_state": self.trainer_state,
            "log_metric": _keep_nothing,
            "log_extra": _keep_nothing,
        }


class _Function:
    """One of the user's, with the arguments that it takes."""

    def __init__(self, call: RewardFunction, name: str, columns: list[str], offered: list[str], is_trl: bool) -> None:
        self.call = call
        self.name = name
        self.is_trl = is_trl
        signature = inspect.signature(call)
        takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        named = {key_of(keyword): keyword for keyword in signature.parameters}
        columns = [column for column in columns if column not in (offered if is_trl else ["completions"])]
        # Each keyword, with the column that fills it.
        self.columns = {named.get(key_of(each), each): each for each in columns if takes_all or key_of(each) in named}
        self.keywords = [each for each in offered if each in named or (takes_all and (is_trl or each == "completions"))]
        try:
            signature.bind(**dict.fromkeys([*self.columns, *self.keywords]))
            if not {"completions", "completion_ids"} & {*self.keywords}:
                raise TypeError("it takes no completions")
        except TypeError as error:
            message = f"{name} cannot be called: {error}. It may take {', '.join([*offered, *columns])}"
            needs_trl = not is_trl and named.keys() & {"trainer_state", "log_metric", "log_extra"}
            raise ValueError(one_line(f"{message}. {_TRL_ADVICE}" if needs_trl else message)) from None

    def rewards(self, prompt: Prompt, offered: dict[str, Any]) -> list[float | None]:
        """A row that lacks a column gives None for it. As in TRL, a reward of None is one that does not apply."""
        count = len(offered["completions"])
        arguments = {keyword: offered[keyword] for keyword in self.keywords}
        arguments |= {keyword: [prompt.cells.get(column)] * count for keyword, column in self.columns.items()}
        try:
            given = self.call(**arguments)
            if inspect.iscoroutine(given):
                given = _awaited(given)
        except FAILURES as error:
            message = f"{prompt.place}: {self.name} raised {described(error)}{self._advice(error)}"
            raise RewardError(one_line(message)) from error
        rewards = [_plain(each) for each in given] if isinstance(given, list | tuple) else _plain(given)
        is_list = isinstance(rewards, list) and len(rewards) == count
        if not is_list or not all(_is_finite(each) or (each is None and self.is_trl) for each in rewards):
            wanted = f"a list of {count} finite number{'s' if count > 1 else ''}"
            advice = f". {_TRL_ADVICE}" if is_list and None in rewards and not self.is_trl else ""
            raise RewardError(one_line(f"{prompt.place}: {self.name} must return {wanted}, not {given!r:.100}{advice}"))
        return [None if each is None else float(each) for each in rewards]

    def _advice(self, error: BaseException) -> str:
        """For the errors that come of taking a text for messages, or messages for a text."""
        if not isinstance(error, TypeError | AttributeError | LookupError):
            return ""
        return f". {_TEXT_ADVICE if self.is_trl else _TRL_ADVICE}"


def _find_function(reward: object, run: Callable[[Path], ModuleType]) -> RewardFunction:
    if callable(reward):
        return reward
    file, _, name = str(reward).rpartition(":")
    path = Path(file).expanduser()
    if path.suffix != ".py" or not name.isidentifier():
        raise ValueError(f"the reward must be given as FILE.py:NAME, not {reward!r:.80}")
    if not path.is_file():
        raise FileNotFoundError(f"the reward's file {path} does not exist")
    module = run(path)
    function: RewardFunction | None = getattr(module, name, None)
    if not callable(function):
        found = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise ValueError(f"{path} has no function {name}; it has {', '.join(found) or 'none'}")
    return function


def _awaited(coroutine: Any) -> Any:
    thread, runner = _event_loop()
    return thread.submit(runner.run, coroutine).result()


@cache
def _event_loop() -> tuple[ThreadPoolExecutor, asyncio.Runner]:
    """One for all calls, as a client's connections belong to it. It has its own thread, for notebooks' sake."""
    return ThreadPoolExecutor(1), asyncio.Runner()


def _keep_nothing(*_: Any, **__: Any) -> None:
    """In place of TRL's loggers."""


def _plain(value: Any) -> Any:
    """Python's own numbers and lists for those of numpy and torch."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
