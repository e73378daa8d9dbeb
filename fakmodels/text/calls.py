"""The forms in which models write tool calls, with one small parser each.

A parser takes the text from a form's opener up to its closer. It returns the calls and then any remark that follows
them, or raises ValueError. Models stray from the forms in their templates, so the parsers also take the usual slips.
"""

import ast
import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from . import deepseek
from .messages import ToolCall, Tools, normalize_tools, tool_call
from .typed_arguments import BareValue, Schema, typed_arguments

Schemas = dict[str, Schema]  # of each offered tool's parameters, by the tool's name
Parts = Sequence[ToolCall | str]
Parser = Callable[[str, Schemas], Parts]

_PYTHON_STRING_OR_NAME = re.compile(
    r"""
    (?P<quote>'{3}|"{3}|'|") (?:\\.|(?!(?P=quote))[^\\])*+ (?:(?P=quote)|\\?\Z)  # a string, which is left alone
    | (?<![\w.-]) (?P<name>[^\W\d][\w.-]*+) (?=\s*[(=])  # the name of a function or a keyword
    """,
    re.DOTALL | re.VERBOSE,
)
_LOOSE_TOKEN = re.compile(
    r"""
    (?P<tag><\|"\|>|<escape>) (?P<raw>.*?) (?:(?P=tag)|(?P<cut>\Z))  # between Gemma's own quotes, nothing is escaped
    | (?P<quote>["']) (?P<quoted>(?:\\.|(?!(?P=quote))[^\\])*+) (?:(?P=quote)|(?P<open>\\?\Z))
    | (?P<bare>[^\s{}\[\],:=<][^{}\[\],:=<]*+) (?P<is_key>[:=])?
    """,
    re.DOTALL | re.VERBOSE,
)
_JSON_WORD = re.compile(r"null|true|false|-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")
_GAP = re.compile(r"[\s;,]*")  # between calls


class CallForm(NamedTuple):
    opener: str
    closer: str  # empty if the call runs to the end of the message
    parse: Parser
    tag: str = ""  # the part of the opener that the parser does not get
    recipient: str = ""  # the tool's name, where the text is only its arguments, as JSON


class UnfinishedCallError(ValueError):
    """The text ends inside a value, so what looked like the closer was part of that value."""


def schemas_of(tools: Tools | None) -> Schemas:
    functions = [tool["function"] for tool in normalize_tools(tools) or []]
    return {function["name"]: function.get("parameters") or {} for function in functions}


def read_calls(form: CallForm, text: str, schemas: Schemas) -> tuple[list[ToolCall], str]:
    """The calls in `text`, with their arguments typed by the tools' schemas, and the text that follows them."""
    try:
        parts = form.parse(text.lstrip().removeprefix(form.tag) if form.tag else text, schemas)
        calls = [part for part in parts if not isinstance(part, str)]
        for function in (call["function"] for call in calls):
            function["arguments"] = typed_arguments(function["arguments"], schemas.get(function["name"], {}))
        json.dumps(calls, allow_nan=False)  # only what JSON can hold goes on to a tool
    except (SyntaxError, TypeError, KeyError, RecursionError, MemoryError) as error:
        raise ValueError(f"not a tool call: {error}") from None
    if not calls:
        raise ValueError("not a tool call")
    return calls, "".join(part for part in parts if isinstance(part, str))


def starts_a_call(text: str, schemas: Schemas) -> bool:
    """Whether bare JSON that was cut off was on its way to calling a tool, and not to being the answer."""
    start = re.sub(r'\s|^\s*(```json)?\s*\[?|"type":\s*"function",', "", text[:256])
    calls = (f'{{"name":"{name}"' for name in schemas)
    return start.startswith('{"name') and any(call.startswith(start) or start.startswith(call) for call in calls)


def _json_at(text: str, start: int) -> tuple[Any, int]:
    """The value at this place, and where the next may start. Models leave real newlines in strings."""
    try:
        value, end = json.JSONDecoder(strict=False).raw_decode(text, start)
    except json.JSONDecodeError as error:
        if error.msg.startswith("Unterminated string"):
            raise UnfinishedCallError from None
        raise
    gap = _GAP.match(text, end)
    return value, gap.end() if gap else end


def _call_and_remark(name: str, text: str) -> Parts:
    """From JSON arguments, and whatever follows them."""
    text = text.strip()
    arguments, end = _json_at(text, 0)
    return [tool_call(name, arguments), text[end:]]


def _as_json(loose: str) -> str:
    """JSON from its loose relatives: with bare keys and words, Python's quotes and constants, or Gemma's quotes."""

    def strict(token: re.Match[str]) -> str:
        if token["cut"] is not None or token["open"] is not None:
            raise UnfinishedCallError
        if token["tag"]:
            return json.dumps(token["raw"])
        if token["quote"]:
            requoted = {"\\'": "'", '"': '\\"'}
            return '"' + re.sub(r'\\.|"', lambda found: requoted.get(found[0], found[0]), token["quoted"]) + '"'
        word = token["bare"].strip()
        if token["is_key"]:
            return json.dumps(word) + ":"
        word = {"None": "null", "True": "true", "False": "false"}.get(word, word)
        return word if _JSON_WORD.fullmatch(word) else json.dumps(word)

    return _LOOSE_TOKEN.sub(strict, loose)


def _json_call(value: Any, *, tagged: bool) -> ToolCall:
    match value:
        case {"function": dict(function)}:
            return _json_call(function, tagged=tagged)
        case {"name": name, "arguments": arguments} | {"name": name, "parameters": arguments}:
            return tool_call(name, arguments)
        case {"name": name} if tagged:
            return tool_call(name, {})
    raise ValueError("not a tool call")


def _parse_json(text: str, schemas: Schemas, *, tagged: bool = False) -> Parts:
    """Llama 3: `{"name": "add", "parameters": {"a": 1}}`, several of them, or a list."""
    text = text.strip()
    if tagged and re.match(r"[\[\s]*\{\s*'", text):
        text = _as_json(text)
    calls: list[ToolCall] = []
    place = 0
    while text.startswith(("{", "["), place):
        try:
            value, end = _json_at(text, place)
            calls += [_json_call(entry, tagged=tagged) for entry in (value if isinstance(value, list) else [value])]
        except ValueError:
            if tagged or not calls:
                raise
            break
        place = end
    if text[place:] and not tagged:
        _require_on_offer(calls, schemas)
    return [*calls, text[place:]]


def _require_on_offer(parts: Parts, schemas: Schemas) -> None:
    """Amid other text, JSON with a name could be about anything."""
    if any(not isinstance(part, str) and part["function"]["name"] not in schemas for part in parts):
        raise ValueError("not a tool on offer")


def _parse_fenced_json(text: str, schemas: Schemas) -> Parts:
    """Qwen2.5-Coder: JSON in a code block, or between tags of its own choice."""
    parts = _parse_json(text, schemas)
    _require_on_offer(parts, schemas)
    return parts


def _parse_tagged(text: str, schemas: Schemas) -> Parts:
    """Qwen and Hermes: `<tool_call>` around JSON, or around `<function=` elements. GLM: around a name and pairs."""
    body = text.strip()
    found = re.fullmatch(r"([\w.:/-]++)\s*+(<arg_key>.*)?", body, re.DOTALL)
    if found and (found[2] or found[1] in schemas):  # a lone word could be anything
        return [tool_call(found[1], _parse_pairs(found[2] or ""))]
    if not body.startswith("<function="):
        return _parse_json(body, schemas, tagged=True)
    parts: list[ToolCall | str] = []
    for element in re.split(r"(?<=</function>)\s*(?=<function=)", body):
        head, closer, tail = element.rpartition("</parameter>")
        if closer and re.fullmatch(r"(\s*</function\w*>)*", tail):  # it may be missing, doubled or misspelt
            element = head + closer
        elif element.endswith("\n</function>") and "<parameter=" in tail:
            element = element.removesuffix("</function>") + "</parameter>"
        parts += _parse_function(element.removesuffix("</function>"), schemas)
    return parts


def _parse_function(text: str, _: Schemas) -> Parts:
    """Llama 3.1: `<function=add>{"a": 1}`. Qwen3-Coder: `<function=add>` and `<parameter=` elements."""
    found = re.fullmatch(r"<function=([^>\s]+)>(.*)", text, re.DOTALL)
    if not found:
        raise ValueError("not a tool call")
    name, body = found.groups()
    if body.lstrip().startswith("<parameter="):
        return [tool_call(name, _parse_parameters(body.strip()))]
    return _call_and_remark(name, body.strip() or "{}")


def _parse_parameters(body: str) -> dict[str, BareValue]:
    """`<parameter=a>`, the value on lines of its own, and mostly `</parameter>`. Nothing in a value is escaped."""
    if not body.endswith("</parameter>"):
        raise UnfinishedCallError
    arguments = {}
    for element in re.split(r"(?:</parameter>\s*|\n)(?=<parameter=)", body.removesuffix("</parameter>")):
        key, _, value = element.removeprefix("<parameter=").partition(">")
        arguments[key] = BareValue(value.removeprefix("\n").removesuffix("\n"))
    return arguments


def _elements(text: str, opener: str, closer: str) -> list[str]:
    """The insides of a run of elements. Nothing in one is escaped, so it has only ended where the next begins."""
    text = text.strip()
    if not text:
        return []
    if not text.startswith(opener):
        raise ValueError("not a tool call")
    if not text.endswith(closer):
        raise UnfinishedCallError
    return re.split(rf"{re.escape(closer)}\s*{re.escape(opener)}", text[len(opener) : -len(closer)])


def _parse_pairs(body: str) -> dict[str, BareValue]:
    """GLM: `<arg_key>a</arg_key><arg_value>1</arg_value>` for each argument."""
    arguments = {}
    for element in _elements(body, "<arg_key>", "</arg_value>"):
        key, value = re.split(r"</arg_key>\s*<arg_value>", element, maxsplit=1)
        arguments[key] = BareValue(value)
    return arguments


def _parse_python(text: str, schemas: Schemas, *, tagged: bool = False) -> list[ToolCall]:
    """Llama 3.2, Gemma 3 and OLMo 3: `[add(a=1), ...]`, or one a line. Llama's own: `brave_search.call(query="")`."""
    # A tool's name may hold hyphens and a parameter's may be a keyword, so give Python plain names in their place.
    names: dict[str | None, str] = {}

    def stand_in(found: re.Match[str]) -> str:
        if found["name"] is None:
            return found[0]
        plain = f"_{len(names)}"
        names[plain] = found["name"]
        return plain

    try:
        lines = ast.parse(_PYTHON_STRING_OR_NAME.sub(stand_in, text.strip())).body
    except SyntaxError as error:
        raise (UnfinishedCallError if tagged and error.msg.startswith("unterminated") else ValueError) from None
    nodes: list[ast.AST] = []
    for line in lines:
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


def _parse_mistral(text: str, schemas: Schemas) -> Parts:
    """Ministral 3: `[TOOL_CALLS]add[ARGS]{"a": 1}` for each call. Older Mistrals: that token, then a JSON list."""
    body = text.removeprefix("[TOOL_CALLS]").lstrip()
    if body.startswith(("[", "{")):
        return _parse_json(body, schemas, tagged=True)
    opening = re.compile(r"\[TOOL_CALLS\]\s*([^\s\[{]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*")
    calls = []
    place = 0
    while header := opening.match(text, place):
        arguments, place = _json_at(text, header.end())
        calls.append(tool_call(header[1], arguments))
    return [*calls, text[place:]]


def _parse_python_tag(text: str, schemas: Schemas) -> Parts:
    """Llama 3.1, after `<|python_tag|>`: a call in one of its other forms, or else code for the interpreter."""
    if text.lstrip().startswith("<function="):
        return _parse_tagged(text, schemas)
    for parse in (_parse_json, _parse_python):
        try:
            if (parts := parse(text, schemas)) and not isinstance(parts[0], str):
                return parts
        except (ValueError, KeyError):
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


def _parse_gemma(text: str, _: Schemas) -> Parts:
    """Gemma 4 and FunctionGemma: `call:add{a:1,unit:"cm"}`, with bare keys, and mostly a token for the quote."""
    found = re.fullmatch(r"\s*call:([^\s{]+)\s*(\{.*)", text, re.DOTALL)
    if not found:
        raise ValueError("not a tool call")
    return [tool_call(found[1], _as_json(found[2]))]


def _parse_deepseek(text: str, _: Schemas) -> Parts:
    """Between tokens of their own, V3.1 has a name and a JSON object. V3 and R1 have a type, the name and a fence."""
    calls = []
    for call in text.split(deepseek.CALL[1])[:-1]:
        name, _separator, arguments = call.rpartition(deepseek.CALL[0])[2].partition(deepseek.SEPARATOR)
        if not arguments.lstrip().startswith("{") and "```json" in arguments:
            name, _fence, arguments = arguments.rstrip().removesuffix("```").partition("```json")
        calls.append(tool_call(name.strip(), arguments.strip() or {}))
    return calls


def _parse_dsml(text: str, _: Schemas) -> Parts:
    """DeepSeek-V3.2: an `invoke` element for each call, around a `parameter` for each argument, or around JSON."""
    mark = deepseek.DSML
    calls = []
    for call in _elements(text, f'<{mark}invoke name="', f"</{mark}invoke>"):
        name, body = call.split('">', maxsplit=1)
        if body.lstrip().startswith("{"):
            calls.append(tool_call(name, body.strip()))
            continue
        arguments = {}
        for element in _elements(body, f'<{mark}parameter name="', f"</{mark}parameter>"):
            key, is_string, value = re.split(r'"(?: string="(\w*)")?>', element, maxsplit=1)
            arguments[key] = value if is_string == "true" else _json_or_bare(value)
        calls.append(tool_call(name, arguments))
    return calls


def _json_or_bare(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return BareValue(text)


def addressed_to(recipient: str) -> CallForm:
    """gpt-oss: a message to `functions.add`, or to a built-in tool, that holds JSON. Python takes bare code."""
    name = recipient.removeprefix("functions.")

    def parse(text: str, schemas: Schemas) -> Parts:
        if recipient == "python":
            return [_code_call(name, text, schemas)]
        return _call_and_remark(name, text)

    return CallForm("", "", parse, recipient="" if recipient == "python" else name)


def _between(opener: str, closer: str, parse: Parser) -> CallForm:
    return CallForm(opener, closer, parse, tag=opener)


# These two count only at the start of an answer.
BARE_JSON = CallForm("", "", _parse_json)
FENCED_JSON = _between("```json", "```", _parse_fenced_json)
PYTHON_TAG = CallForm("", "", _parse_python_tag)  # opened by a special token, which is no part of the text
TAGGED_FORMS = (
    _between("<tool_call>", "</tool_call>", _parse_tagged),
    _between("<tools>", "</tools>", _parse_fenced_json),
    _between("<function_call>", "</function_call>", _parse_fenced_json),
    _between("```tool_code", "```", _parse_python),  # Gemma 3
    _between("<function_calls>", "</function_calls>", partial(_parse_python, tagged=True)),  # OLMo 3
    _between("<start_function_call>", "<end_function_call>", _parse_gemma),
    _between("<|tool_call>", "<tool_call|>", _parse_gemma),
    _between("<|tool_call|>", "<|/tool_call|>", partial(_parse_json, tagged=True)),  # Granite 3.3 and Phi-4-mini
    _between(*deepseek.CALLS, _parse_deepseek),
    _between(f"<{deepseek.DSML}function_calls>", f"</{deepseek.DSML}function_calls>", _parse_dsml),
    CallForm("functools[", "", partial(_parse_json, tagged=True), tag="functools"),  # Phi-4-mini
    CallForm("<function=", "</function>", _parse_function),
    CallForm("[TOOL_CALLS]", "", _parse_mistral),
)
# The parsers need these in the text, even from a vocabulary that makes them special tokens.
CALL_TAGS = re.compile(
    r"""
    <\|?/?tool_call\|?> | </?function_calls> | <(start|end)_function_call> | <escape> | <\|"\|>
    | \[(TOOL_CALLS|CALL_ID|ARGS)\] | <｜tool▁(call|sep).*｜> | ｜DSML｜ | </?arg_(key|value)>
    """,
    re.VERBOSE,
)


STRAY_CLOSERS = ("</tool_call>", "<tool_call|>")  # after a call, a model may close what it did not open


def untagged_forms(schemas: Schemas) -> list[CallForm]:
    """Calls with no tag are known by how they start."""
    forms = [CallForm('[{"name"', "", _parse_json)]
    for name in schemas:
        forms += [CallForm(f"[{name}(", "", _parse_python), CallForm(f'{{"name": "{name}"', "", _parse_json)]
    return forms
