"""The forms in which models write tool calls, with one small parser each.

A parser takes the text from a form's opener up to its closer. It returns the calls, or raises ValueError.
"""

import ast
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .messages import ToolCall, Tools, normalize_tools, tool_call
from .typed_arguments import BareValue, Schema, typed_arguments

Schemas = dict[str, Schema]  # of each offered tool's parameters, by the tool's name
Parser = Callable[[str, Schemas], list[ToolCall]]

_PYTHON_STRING_OR_NAME = re.compile(
    r"""
    (?P<quote>'{3}|"{3}|'|") (?:\\.|(?!(?P=quote))[^\\])*+ (?P=quote)  # a string, which is left alone
    | (?<![\w.-]) (?P<name>[^\W\d][\w.-]*+) (?=\s*[(=])  # the name of a function or a keyword
    """,
    re.DOTALL | re.VERBOSE,
)


class CallForm(NamedTuple):
    opener: str
    closer: str  # empty if the call runs to the end of the message
    parse: Parser
    needs_closer: bool = False  # a call of this form that is cut short may still parse


class UnfinishedCallError(ValueError):
    """The text ends inside a value, so what looked like the closer was part of that value."""


def schemas_of(tools: Tools | None) -> Schemas:
    functions = [tool["function"] for tool in normalize_tools(tools) or []]
    return {function["name"]: function.get("parameters") or {} for function in functions}


def read_calls(form: CallForm, text: str, schemas: Schemas, *, closed: bool) -> list[ToolCall]:
    """The calls in `text`, with their arguments typed by the tools' schemas."""
    if form.needs_closer and not closed:
        raise UnfinishedCallError
    try:
        calls = form.parse(text, schemas)
        for function in (call["function"] for call in calls):
            function["arguments"] = typed_arguments(function["arguments"], schemas.get(function["name"], {}))
        json.dumps(calls, allow_nan=False)  # only what JSON can hold goes on to a tool
    except (SyntaxError, TypeError, KeyError, RecursionError, MemoryError) as error:
        raise ValueError(f"not a tool call: {error}") from None
    if not calls:
        raise ValueError("not a tool call")
    return calls


def _first_json_value(text: str) -> tuple[Any, str]:
    """The value that the text starts with, and the rest. Models leave real newlines in strings."""
    try:
        value, end = json.JSONDecoder(strict=False).raw_decode(text)
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated string"):
            raise UnfinishedCallError from None
        raise
    return value, text[end:]


def _json_values(text: str) -> list[Any]:
    """JSON values one after another, perhaps with semicolons between."""
    values = []
    text = text.strip()
    while text:
        value, text = _first_json_value(text)
        values.append(value)
        text = text.lstrip("; \t\r\n")
    return values


def _json_call(value: Any, *, tagged: bool) -> ToolCall:
    match value:
        case {"function": dict(function)}:
            return _json_call(function, tagged=tagged)
        case {"name": name, "arguments": arguments} | {"name": name, "parameters": arguments}:
            return tool_call(name, arguments)
        case {"name": name} if tagged:
            return tool_call(name, {})
    raise ValueError("not a tool call")


def _parse_json(text: str, _: Schemas, *, tagged: bool = False) -> list[ToolCall]:
    """Llama 3: `{"name": "add", "parameters": {"a": 1}}`, several of them, or a list."""
    entries = []
    for value in _json_values(text):
        entries += value if isinstance(value, list) else [value]
    return [_json_call(entry, tagged=tagged) for entry in entries]


def _parse_tagged(text: str, schemas: Schemas) -> list[ToolCall]:
    """Qwen and Hermes: `<tool_call>` around JSON, or around `<function=` elements."""
    body = text.removeprefix("<tool_call>").strip()
    if not body.startswith("<function="):
        return _parse_json(body, schemas, tagged=True)
    if not body.endswith("</function>"):
        raise UnfinishedCallError
    elements = re.split(r"(?<=</function>)\s*(?=<function=)", body)
    return [call for element in elements for call in _parse_function(element.removesuffix("</function>"), schemas)]


def _parse_function(text: str, _: Schemas) -> list[ToolCall]:
    """Llama 3.1: `<function=add>{"a": 1}`. Qwen3-Coder: `<function=add>` and `<parameter=` elements."""
    found = re.fullmatch(r"<function=([^>\s]+)>(.*)", text, re.DOTALL)
    if not found:
        raise ValueError("not a tool call")
    name, body = found.groups()
    if body.lstrip().startswith("<parameter="):
        return [tool_call(name, _parse_parameters(body.strip()))]
    [arguments] = _json_values(body) or [{}]
    return [tool_call(name, arguments)]


def _parse_parameters(body: str) -> dict[str, BareValue]:
    """`<parameter=a>`, the value on lines of its own, `</parameter>`. Nothing in a value is escaped."""
    if not body.endswith("</parameter>"):
        raise UnfinishedCallError
    arguments = {}
    for element in re.split(r"</parameter>\s*(?=<parameter=)", body.removesuffix("</parameter>")):
        key, _, value = element.removeprefix("<parameter=").partition(">")
        arguments[key] = BareValue(value.removeprefix("\n").removesuffix("\n"))
    return arguments


def _parse_python(text: str, schemas: Schemas, *, tagged: bool = False) -> list[ToolCall]:
    """Llama 3.2 and Gemma 3: `[add(a=1), ...]`. Llama's built-in tools: `brave_search.call(query="...")`."""
    # A tool's name may hold hyphens and a parameter's may be a keyword, so give Python plain names in their place.
    names: dict[str | None, str] = {}

    def stand_in(found: re.Match[str]) -> str:
        if found["name"] is None:
            return found[0]
        plain = f"_{len(names)}"
        names[plain] = found["name"]
        return plain

    nodes: list[ast.AST] = []
    for line in ast.parse(_PYTHON_STRING_OR_NAME.sub(stand_in, text.strip())).body:
        node = line.value if isinstance(line, ast.Expr) else line
        nodes += node.elts if isinstance(node, ast.List) else [node]
    return [_python_call(node, names, schemas, tagged=tagged) for node in nodes]


def _python_call(node: ast.AST, names: dict[str | None, str], schemas: Schemas, *, tagged: bool) -> ToolCall:
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name) or node.args:
        raise ValueError("not a call by keywords")
    name = names[node.func.id]
    if not (tagged or name in schemas or name.endswith(".call")):
        raise ValueError("not a tool on offer")
    arguments = {names[keyword.arg]: _python_value(keyword.value) for keyword in node.keywords}
    return tool_call(name if name in schemas else name.removesuffix(".call"), arguments)


class _JsonNames(ast.NodeTransformer):
    """Models mix JSON's true, false and null into Python."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))


def _python_value(node: ast.expr) -> Any:
    return json.loads(json.dumps(ast.literal_eval(_JsonNames().visit(node))))  # tuples become lists


def _parse_fenced_python(text: str, schemas: Schemas) -> list[ToolCall]:
    """Gemma 3: a Python call in a `tool_code` block."""
    return _parse_python(text.removeprefix("```tool_code"), schemas)


def _parse_python_lines(text: str, schemas: Schemas) -> list[ToolCall]:
    """OLMo 3: `<function_calls>`, then a Python call on each line."""
    try:
        return _parse_python(text.removeprefix("<function_calls>"), schemas, tagged=True)
    except SyntaxError as error:
        if error.msg.startswith("unterminated"):
            raise UnfinishedCallError from None
        raise


def _parse_marked_list(text: str, schemas: Schemas) -> list[ToolCall]:
    """Granite 3.3 and Phi-4-mini: `<|tool_call|>`, then a JSON list."""
    return _parse_json(text.removeprefix("<|tool_call|>"), schemas, tagged=True)


def _parse_mistral(text: str, schemas: Schemas) -> list[ToolCall]:
    """Ministral 3: `[TOOL_CALLS]add[ARGS]{"a": 1}` for each call. Older Mistrals: that token, then a JSON list."""
    body = text.removeprefix("[TOOL_CALLS]").lstrip()
    if body.startswith("["):
        return _parse_json(body, schemas, tagged=True)
    calls = []
    while text.strip():
        header = re.match(r"\s*\[TOOL_CALLS\]\s*([^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*", text)
        if not header:
            raise ValueError("not a tool call")
        arguments, text = _first_json_value(text[header.end() :])
        calls.append(tool_call(header[1], arguments))
    return calls


def _parse_python_tag(text: str, schemas: Schemas) -> list[ToolCall]:
    """Llama 3.1, after `<|python_tag|>`: a call in one of its other forms, or else code for the interpreter."""
    if text.lstrip().startswith("<function="):
        return _parse_tagged(text, schemas)
    for parse in (_parse_json, _parse_python):
        try:
            return parse(text, schemas)
        except (ValueError, SyntaxError, KeyError):
            continue
    for name in ("code_interpreter", "python", "ipython"):
        if name in schemas:
            return [_code_call(name, text, schemas)]
    raise ValueError("no interpreter is on offer")


def _code_call(name: str, code: str, schemas: Schemas) -> ToolCall:
    """Bare code becomes the tool's first parameter."""
    if not code.strip():
        raise ValueError("no code")
    parameters = schemas.get(name, {}).get("properties") or ["code"]
    return tool_call(name, {next(iter(parameters)): code})


def _parse_gemma(quote: str, text: str, _: Schemas) -> list[ToolCall]:
    """Gemma 4 and FunctionGemma: `call:add{a:1,unit:"cm"}`, with bare keys, and a token of its own for the quote."""
    found = re.fullmatch(r"<[^>]+>\s*call:([^\s{]+)\s*(\{.*)", text, re.DOTALL)
    if not found:
        raise ValueError("not a tool call")
    name, body = found.groups()
    if re.match(r'\{\s*"', body):  # plain JSON, as a grammar makes it write
        [arguments] = _json_values(body)
        return [tool_call(name, arguments)]
    parts = body.split(quote)
    if len(parts) % 2 == 0:
        raise UnfinishedCallError
    parts[::2] = map(_with_quoted_keys, parts[::2])
    parts[1::2] = map(json.dumps, parts[1::2])
    return [tool_call(name, "".join(parts))]


def _with_quoted_keys(text: str) -> str:
    """What lies between two strings of a Gemma's call, as JSON. Its template prints null as None."""
    text = re.sub(r"(?<=[:,\[])\s*None(?=\s*[,\]}])", "null", text)
    return re.sub(r"(?<=[{,])([^{}\[\],:]+)(?=:)", lambda key: json.dumps(key[1].strip()), text)


def _parse_deepseek(text: str, _: Schemas) -> list[ToolCall]:
    """DeepSeek-R1's distills: for each call a name and a fenced JSON object, between tokens of their own."""
    calls = re.findall(r"<｜tool▁sep｜>(\S+)\s*```json(.*?)```\s*<｜tool▁call▁end｜>", text, re.DOTALL)
    return [tool_call(name, arguments) for name, arguments in calls]


def addressed_to(recipient: str) -> CallForm:
    """gpt-oss: a message to `functions.add`, or to a built-in tool, that holds JSON. Python takes bare code."""
    name = recipient.removeprefix("functions.")

    def parse(text: str, schemas: Schemas) -> list[ToolCall]:
        if recipient == "python":
            return [_code_call(name, text, schemas)]
        [arguments] = _json_values(text)
        return [tool_call(name, arguments)]

    return CallForm("", "", parse)


BARE_JSON = CallForm("", "", _parse_json)  # only at the start of an answer
PYTHON_TAG = CallForm("", "", _parse_python_tag)  # opened by a special token, which is no part of the text
TAGGED_FORMS = (
    CallForm("<tool_call>", "</tool_call>", _parse_tagged),
    CallForm("<function=", "</function>", _parse_function, needs_closer=True),
    CallForm("```tool_code", "```", _parse_fenced_python),
    CallForm("<start_function_call>", "<end_function_call>", partial(_parse_gemma, "<escape>")),
    CallForm("<|tool_call>", "<tool_call|>", partial(_parse_gemma, '<|"|>')),
    CallForm("<|tool_call|>", "<|/tool_call|>", _parse_marked_list),
    CallForm("[TOOL_CALLS]", "", _parse_mistral),
    CallForm("<function_calls>", "</function_calls>", _parse_python_lines),
    CallForm("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", _parse_deepseek),
)
# The parsers need these in the text, even from a vocabulary that makes them special tokens.
CALL_TAGS = re.compile(
    r"""
    <\|?/?tool_call\|?> | </?function_calls> | <(start|end)_function_call> | <escape> | <\|"\|>
    | \[(TOOL_CALLS|CALL_ID|ARGS)\] | <｜tool▁(call|sep).*｜>
    """,
    re.VERBOSE,
)


def list_forms(schemas: Schemas) -> list[CallForm]:
    """Lists of calls have no tag, so they are known by how they start."""
    return [CallForm('[{"name"', "", _parse_json), *(CallForm(f"[{name}(", "", _parse_python) for name in schemas)]
