"""Stand-in tokenizers for the families whose reasoning or calls have markup of their own.

GLM's and DeepSeek's templates are the published ones. The others were written for these tests, with the same habits.
"""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# Results, and whatever was said before the calls, go on in the model's turn. Only a call's reasoning is written.
GEMMA_4 = r"""
{%- macro value(v) %}
    {%- if v is string %}<|"|>{{ v }}<|"|>
    {%- elif v is mapping %}{{ '{' }}{% for k in v %}{{ k }}:{{ value(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}
    {%- else %}{{ v | tojson }}{% endif %}
{%- endmacro %}
{{- '<|turn>system\n' + ('<|think|>' if enable_thinking else '') + tools | tojson + '<turn|>\n' }}
{%- for m in messages %}
    {%- set last_role = '' if loop.first else loop.previtem.role %}
    {%- if m.role == 'user' or last_role == 'user' %}{{ '<|turn>' + m.role + '\n' }}{% endif %}
    {%- if m.tool_calls %}
        {%- if m.reasoning %}{{ '<|channel>thought\n' + m.reasoning + '\n<channel|>' }}{% endif %}
        {%- for call in m.tool_calls %}
            {{- '<|tool_call>call:' + call.function.name + value(call.function.arguments) + '<tool_call|>' }}
        {%- endfor %}
        {%- for call in m.tool_calls %}
            {%- for result in messages if result.role == 'tool' and result.tool_call_id == call.id %}
                {{- '<|tool_response>' + call.function.name + value(result.content) + '<tool_response|>' }}
            {%- endfor %}
        {%- endfor %}
        {{- '<|tool_response>' if loop.last else m.content and m.content + '<turn|>\n' }}
    {%- elif m.role != 'tool' %}{{ m.content + '<turn|>\n' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role != 'tool' %}
    {{- '<|turn>assistant\n' + ('' if enable_thinking else '<|channel>thought\n<channel|>') }}
{%- endif %}
"""

# Reasoning is a part of the content, and ids must have nine characters.
MINISTRAL = r"""
{{- tools | tojson }}
{%- for m in messages %}
    {%- if m.role == 'user' %}[INST]{{ m.content }}[/INST]
    {%- elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}{{ m.content }}[/TOOL_RESULTS]
    {%- else %}
        {%- for part in ([{'text': m.content}] if m.content is string else m.content) %}
            {{- '[THINK]' + part.thinking + '[/THINK]' if part.thinking else part.text }}
        {%- endfor %}
        {%- for call in m.tool_calls %}
            {%- if call.id | length != 9 %}{{ raise_exception('Ids have nine characters') }}{% endif %}
            {{- '[TOOL_CALLS]' + call.function.name + '[ARGS]' + call.function.arguments | tojson }}
        {%- endfor %}</s>
    {%- endif %}
{%- endfor %}
"""


def _turns(system, body="m.content", roles="('system', 'user', 'assistant', 'tool')", prefill=""):
    """A template that writes no calls and no reasoning."""
    return (
        f"{{{{ {system} }}}}"
        f"{{% for m in messages if m.role in {roles} %}}"
        f"<|open|>{{{{ m.role }}}}\n{{{{ {body} }}}}<|close|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|open|>assistant\n{prefill}{{% endif %}}"
    )


def _published(name):
    return (Path(__file__).parents[1] / "data" / "chat-templates" / f"{name}.jinja").read_text(encoding="utf-8")


GLM_TOKENS = "<|endoftext|> <|system|> <|user|> <|assistant|> <|observation|> <tool_call> <arg_key> </arg_value>"
DEEPSEEK_TOKENS = "<｜end▁of▁sentence｜> <｜tool▁sep｜> <｜tool▁calls▁begin｜> <｜tool▁call▁end｜>"
# For each: the template, and its special tokens, of which the first is EOS.
OWN_MARKUP = {
    "gemma4": (
        GEMMA_4,
        '<eos> <|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>',
    ),
    "ministral": (MINISTRAL, "</s> [INST] [/INST] [THINK] [/THINK] [TOOL_CALLS] [ARGS] [CALL_ID]"),
    "olmo3": (
        _turns(
            "'Use <function_calls>'",
            "m.content + m.get('functions', '')",
            "('system', 'user', 'assistant', 'environment')",
            "<think>",
        ),
        "<|close|> <|open|>",
    ),
    "phi4": (
        _turns(
            "'<|tool|>' + messages[0].get('tools', '') + '<|/tool|>'",
            roles="('system', 'user', 'assistant', 'tool_response')",
        ),
        "<|close|> <|open|> <|tool_call|> <|/tool_call|>",
    ),
    "granite3": (
        _turns("'Use <|tool_call|>' + tools | tojson + ('Use <think>' if thinking else '')"),
        "<|close|> <|open|> <|tool_call|> <|start_of_cite|>",
    ),
    "smollm3": (_turns("'Use <think> and <tool_call>' ~ xml_tools"), "<|close|> <|open|>"),
    "glm": (_published("glm-4.7"), GLM_TOKENS),
    "glm5.2": (_published("glm-5.2"), GLM_TOKENS),
    "deepseek-r1": (_published("deepseek-r1"), DEEPSEEK_TOKENS),
    "deepseek3.1": (_published("deepseek-v3.1"), DEEPSEEK_TOKENS),
    "deepseek3.2": (None, DEEPSEEK_TOKENS + " ｜DSML｜"),  # it comes with none
}


def write_own_markup(folder, style):
    template, special = OWN_MARKUP[style]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special.split())
    if style.startswith("deepseek"):
        tokenizer.add_tokens(["<｜User｜>", "<｜Assistant｜>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"eos_token": special.split()[0], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
    return folder
