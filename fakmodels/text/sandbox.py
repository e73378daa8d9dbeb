"""Runs a stranger's Jinja template as transformers would, with no way into Python and a budget for its work.

Each value that a template builds, prints or loops over is charged to a budget, so endless loops and growing strings
run out. That is a guard inside this process, not an operating-system limit: one built-in call on values that fit the
budget can still be slow, or overshoot it before it is charged.
"""

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.exceptions import SecurityError, TemplateError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

_MAX_SOURCE = 200_000  # characters; gpt-oss's template, the longest known, has 17,000
_BUDGET = 2**27  # in characters, for one rendering
_STEP = 256  # the cost of any operation
_ITEM = 32  # the cost of each item in a list or loop
_STEPS_PER_MESSAGE = 256
_MOST_MESSAGES = 4096  # some templates' work grows with the square of this
# Filters and methods that turn a small argument into a huge result. No supported model's template uses one.
_PADDERS = {"center", "ljust", "rjust", "zfill", "expandtabs", "format", "format_map", "translate", "to_bytes"}
_PADDERS |= {"batch", "slice", "wordwrap"}
_DICT_ATTRIBUTES = frozenset(dir(dict))


@dataclass
class _Budget:
    """What is left for one rendering. A long chat may take more work, but never more memory."""

    work: int
    memory: int = _BUDGET


_budget: ContextVar[_Budget] = ContextVar("budget")


def _spend(size: int, *, built: bool = True) -> None:
    budget = _budget.get()
    budget.work -= _STEP + size
    if built:
        budget.memory -= size
    if budget.work < 0 or budget.memory < 0:
        raise SecurityError("it loops too long or builds too much text")


def _size(value: object) -> int:
    if isinstance(value, str):
        return len(value)
    return len(value) * _ITEM if isinstance(value, Sized) else 0


def _charge(value: Any) -> Any:
    _spend(_size(value))
    return value


def _charge_scan(value: Any) -> Any:
    """A loop over a list builds nothing, and a slice of one only points at what was there."""
    _spend(_size(value), built=isinstance(value, str))
    return value


def _charge_nested(value: Any) -> Any:
    """A list that holds one value twice is short, but twice as long when printed."""
    _spend(len(repr(value)))
    return value


def _charge_ahead(name: str, arguments: tuple[Any, ...]) -> None:
    """The result of these can be as long as the product of two arguments."""
    if name in ("replace", "join", "indent", "tojson"):
        sizes = [argument for argument in arguments if isinstance(argument, int)]
        sizes += [len(argument) for argument in arguments if isinstance(argument, Sized)]
        second, first = sorted([1, 1, *sizes])[-2:]
        _spend(first * second)


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def metered(*args: Any, **kwargs: Any) -> Any:
        _charge_ahead(name, (*args, *kwargs.values()))
        result = function(*args, **kwargs)
        return _charge(list(result) if isinstance(result, Iterator) else result)

    return metered


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        filters: dict[str, Any] = self.filters | {"tojson": _tojson}
        self.filters = {name: _metered(name, function) for name, function in filters.items() if name not in _PADDERS}
        self.filters.update(_charge=_charge, _charge_scan=_charge_scan, _charge_nested=_charge_nested)
        self.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
        del self.globals["lipsum"]
        self._is_safe: dict[tuple[type, str], bool] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja would come to `message.role` only after an exception."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's check is slow, and depends only on the type and the name."""
        key = type(obj), attr
        if key not in self._is_safe:
            self._is_safe[key] = attr not in _PADDERS and super().is_safe_attribute(obj, attr, value)
        return self._is_safe[key]

    def wrap_str_format(self, value: Any) -> None:
        """Jinja would hand out its own `str.format` without asking `is_safe_attribute`."""

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reaches for Python's {type(obj).__name__}.{attribute}")

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _charge_ahead(getattr(function, "__name__", ""), (getattr(function, "__self__", ""), *args))
        return _charge(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" or (operator == "%" and isinstance(left, str | bytes)):
            raise SecurityError(f"it uses the {operator} operator")
        if operator == "*":  # charged ahead; for two numbers, this keeps the product small
            counts = [abs(side) if isinstance(side, int) else len(repr(side)) for side in (left, right)]
            _spend(counts[0] * counts[1])
        return _charge(super().call_binop(context, operator, left, right))


def _stop_when_idle(loop: nodes.For) -> None:
    """Jinja has no `break` by default, so Gemma 4's template sets a flag and idles through the rest of the chat."""
    match loop.body:
        case [nodes.If(test=nodes.Not(node=flag), elif_=[], else_=[]) as branch]:
            idle = branch.else_
        case [nodes.If(test=flag, body=[]) as branch]:
            idle = branch.body
        case _:
            return
    changing = {"loop", *(name.name for name in loop.find_all(nodes.Name) if name.ctx != "load")}
    match flag:
        case nodes.Getattr(node=nodes.Name(name=name)) if name not in changing and not loop.else_:
            idle.append(nodes.Break(lineno=loop.lineno))


class _Meter(NodeTransformer):
    """Adds a charge where Jinja has no hook: `~`, slices, literal lists, loops and output."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        def through(name: str, value: Any) -> nodes.Expr:
            return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)

        node = super().generic_visit(node)
        match node:
            case nodes.Concat():
                return through("_charge", node)
            case nodes.Getitem(arg=nodes.Slice()):
                return through("_charge_scan", node)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return through("_charge_nested", node)
            case nodes.For():
                node.iter = through("_charge_scan", node.iter)
                _stop_when_idle(node)
            case nodes.Output():
                node.nodes = [through("_charge", child) for child in node.nodes]
        return node


@contextmanager
def _blame_template() -> Iterator[None]:
    try:
        yield
    except SecurityError as error:
        raise ValueError(f"the chat template is unsafe: {error}") from None
    except Exception as error:  # a template can raise anything that Python can
        raise ValueError(f"the chat template failed: {str(error) or type(error).__name__}") from None


class SandboxedTemplate:
    """A compiled template. `names` holds every variable, attribute and key that it mentions."""

    def __init__(self, source: str) -> None:
        if len(source) > _MAX_SOURCE:
            raise ValueError(f"the chat template is longer than {_MAX_SOURCE:,} characters")
        # {% generation %} blocks mark replies for transformers' trainer, and print only their body.
        source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
        sandbox = _Sandbox()
        with _blame_template():
            tree = sandbox.parse(source)
            self.names = {node.name for node in tree.find_all(nodes.Name)}
            self.names |= {node.attr for node in tree.find_all(nodes.Getattr)}
            self.names |= {node.value for node in tree.find_all(nodes.Const)}
            self._template = sandbox.from_string(_Meter().visit(tree).set_environment(sandbox))

    def render(self, variables: Mapping[str, Any]) -> str:
        messages = len(variables["messages"])
        if messages > _MOST_MESSAGES:
            raise ValueError(f"the chat has {messages:,} messages, past the limit of {_MOST_MESSAGES:,}")
        scans = messages * messages * _ITEM  # at each message, a template may look through all the others
        token = _budget.set(_Budget(work=_BUDGET + messages * _STEPS_PER_MESSAGE * _STEP + scans))
        try:
            with _blame_template():
                return self._template.render(variables)
        finally:
            _budget.reset(token)
