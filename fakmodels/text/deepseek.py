"""The parts of DeepSeek's prompts that its folders leave to the caller.

The templates of V3, R1 and V3.1 have no place for the tools on offer, and V3.2 comes with a Python script in place of a
template. The instructions below are DeepSeek's own words (MIT licence), from V3.1's model card and from that script,
since the models were trained on them.
"""

import json
from collections.abc import Iterable
from functools import partial
from typing import Any

from .messages import Tools

CALLS = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
SEPARATOR = "<｜tool▁sep｜>"
DSML = "｜DSML｜"  # a token of V3.2's, with which its elements' names begin

_json = partial(json.dumps, ensure_ascii=False)


def fenced_calls(functions: Iterable[dict[str, Any]]) -> str:
    """As V3 and R1 write them. Their templates leave out the end of a lone call, or the start of a later one."""
    return "\n".join(_fenced(function["name"], _json(function["arguments"])) for function in functions).join(CALLS)


def _fenced(name: str, arguments: str) -> str:
    return f"function{SEPARATOR}{name}\n```json\n{arguments}\n```".join(CALL)


def describe_tools(tools: Tools, *, fenced: bool) -> str:
    """What follows the system message."""
    name, arguments = "tool_call_name", "tool_call_arguments"
    call = _fenced(name, arguments) if fenced else f"{name}{SEPARATOR}{arguments}".join(CALL)
    offers = [
        f"### {each['name']}\nDescription: {each.get('description', '')}\n\n"
        f"Parameters: {_json(each.get('parameters', {}))}\n\n"
        for each in (tool["function"] for tool in tools)
    ]
    chaining = "put each on a new line" if fenced else "chain them directly without separators or spaces"
    return (
        f"\n\n## Tools\nYou have access to the following tools:\n\n{''.join(offers)}"
        "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n"
        f"{CALLS[0]}{call}{{additional_tool_calls}}{CALLS[1]}\n\n"
        "Where:\n"
        f"- `{name}` must be an exact match to one of the available tools\n"
        f"- `{arguments}` must be valid JSON that strictly follows the tool's Parameters Schema\n"
        f"- For multiple tool calls, {chaining}"
    )


# Reasoning is off unless asked for, and is kept only since the last question.
V3_2_TEMPLATE = """
{%- set chat = namespace(questions=messages | selectattr('role', 'eq', 'user') | list | length) %}
{{- '<｜begin▁of▁sentence｜>' }}
{{- messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\\n\\n') }}
{%- if tools %}


## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part of your reply to the \
user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists and objects should \
use JSON format. The "string" attribute should be set to "true" for string type parameters and "false" for other types \
(numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider outputting a thinking block. \
Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}</functions>
{% endif %}
{%- macro reply_start(after) %}{{ '\\n\\n' if after == 'tool' else '<｜Assistant｜>' }}{% endmacro %}
{%- for message in messages if message.role != 'system' %}
    {%- set after = '' if loop.first else loop.previtem.role %}
    {%- if message.role == 'user' %}
        {%- set chat.questions = chat.questions - 1 %}
        {{- '<｜User｜>' + message.content }}
    {%- elif message.role == 'tool' %}
        {{- '' if after == 'tool' else '\\n\\n<function_results>' }}
        {{- '\\n<result>' + message.content + '</result>' }}
        {{- '\\n</function_results>' if loop.last or loop.nextitem.role != 'tool' }}
    {%- else %}
        {{- reply_start(after) }}
        {{- '<think>' + message.get('reasoning_content', '') if enable_thinking and not chat.questions }}
        {{- '</think>' + message.content }}
        {%- for call in message.tool_calls %}
            {{- '\\n\\n<｜DSML｜function_calls>\\n' if loop.first }}
            {{- '<｜DSML｜invoke name="' + call.function.name + '">\\n' }}
            {%- for key, value in call.function.arguments.items() %}
                {{- '<｜DSML｜parameter name="' + key + '" string="' + (value is string) | tojson + '">' }}
                {{- (value if value is string else value | tojson) + '</｜DSML｜parameter>' }}
                {{- '\\n' if not loop.last }}
            {%- endfor %}
            {{- '\\n</｜DSML｜invoke>\\n' + ('</｜DSML｜function_calls>' if loop.last else '') }}
        {%- endfor %}
        {{- '<｜end▁of▁sentence｜>' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- reply_start(messages[-1].role) + ('<think>' if enable_thinking else '</think>') }}
{%- endif %}"""
