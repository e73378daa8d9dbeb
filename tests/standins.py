"""Small stand-in tokenizers with each family's special tokens, BOS behaviour and chat template."""

import json
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

TEMPLATES = Path(__file__).parent / "data" / "chat-templates"

LLAMA_TEMPLATE = r"""
{%- macro turn(role, body) %}
    {{- '<|start_header_id|>' + role + '<|end_header_id|>\n\n' + body + '<|eot_id|>' }}
{%- endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{%- set today = 'Today Date: ' + date_string | default('26 Jul 2024') + '\n\n' %}
{%- set offer = 'Functions: ' + tools | tojson + '\n\n' if tools else '' %}
{{- bos_token + turn('system', today + offer + (messages[0].content | trim if has_system else '')) }}
{%- for message in (messages[1:] if has_system else messages) %}
    {%- if 'tool_calls' in message %}
        {%- if message.tool_calls | length != 1 %}{{ raise_exception('One tool call at a time') }}{% endif %}
        {%- set call = message.tool_calls[0].function %}
        {{- turn('assistant', '{"name": "' + call.name + '", "parameters": ' + call.arguments | tojson + '}') }}
    {%- else %}
        {{- turn('ipython' if message.role == 'tool' else message.role, message.content | trim) }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}
"""

GEMMA_TEMPLATE = r"""
{%- set has_system = messages[0].role == 'system' %}
{{- bos_token }}
{%- for message in (messages[1:] if has_system else messages) %}
    {%- if message.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate') }}{% endif %}
    {{- '<start_of_turn>' + loop.cycle('user', 'model') + '\n' }}
    {%- if loop.first and has_system %}{{ messages[0].content + '\n\n' }}{% endif %}
    {{- message.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}
"""

# In each, the first stop token is the tokenizer's EOS. "added" tokens are whole tokens that are not flagged special.
_QWEN = {"stops": "<|im_end|> <|endoftext|>", "pad": "<|endoftext|>", "special": "<|im_start|>"}
_FAMILIES = {
    "llama3": {
        "bos": "<|begin_of_text|>",
        "stops": "<|eot_id|> <|end_of_text|> <|eom_id|>",
        "special": "<|start_header_id|> <|end_header_id|> <|python_tag|>",
        "template": LLAMA_TEMPLATE,
    },
    "qwen2.5": _QWEN | {"added": "<tool_call> </tool_call>"},
    "qwen3": _QWEN | {"added": "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>"},
    "gemma": {
        "bos": "<bos>",
        "pad": "<pad>",
        "stops": "<eos> <end_of_turn>",
        "special": "<unk> <start_of_turn>",
        "template": GEMMA_TEMPLATE,
    },
    "gpt-oss": {
        "bos": "<|startoftext|>",
        "pad": "<|endoftext|>",
        "stops": "<|return|> <|call|> <|endoftext|>",
        "special": "<|start|> <|end|> <|message|> <|channel|> <|constrain|>",
    },
}
STYLES = tuple(_FAMILIES)
_WORDS = ["the", "and", "is", "of", "to", "user", "system", "assistant"]


def _bpe(alphabet, words, **options):
    """A model that knows each of `words` whole, and every start of one."""
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    pieces = dict.fromkeys([*alphabet, *(left + right for left, right in merges)])
    return models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, **options)


def _byte_level():
    # "ĊĊ" is a blank line. "ĠæĹ" is a space and two of the three bytes of 日: a token that ends in mid-character.
    words = [*_WORDS, *("Ġ" + word for word in _WORDS), "ĊĊ", "ĠæĹ"]
    tokenizer = Tokenizer(_bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), words))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece():
    alphabet = ["<pad>", "<eos>", "<bos>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    alphabet += "▁\n.,?abcdefghijklmnopqrstuvwxyz"
    words = [*_WORDS, *("▁" + word for word in _WORDS), "\n\n"]
    tokenizer = Tokenizer(_bpe(alphabet, words, byte_fallback=True, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


def write_tokenizer(folder, style):
    """Write a tokenizer of at most 400 ids, in one of STYLES, into `folder`. Returns its stop ids."""
    folder, family = Path(folder), _FAMILIES[style]
    stops = family["stops"].split()
    named = {f"{name}_token": family[name] for name in ("bos", "pad") if name in family} | {"eos_token": stops[0]}
    tokenizer = _sentencepiece() if style == "gemma" else _byte_level()
    tokenizer.add_special_tokens([*named.values(), *stops, *family["special"].split()])
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in family.get("added", "").split()])
    if style in ("llama3", "gemma"):
        bos = family["bos"]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", pair=f"{bos} $A {bos} $B", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    config = named | {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    template = family.get("template") or (TEMPLATES / f"{style}.jinja").read_text(encoding="utf-8")

    folder.mkdir(parents=True, exist_ok=True)
    if style in ("gemma", "gpt-oss"):  # both places in which models keep a template
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    else:
        config["chat_template"] = template
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    return [tokenizer.token_to_id(token) for token in stops]


def keep_newlines_together(folder):
    """As in Llama 3's and Qwen's own tokenizers, a run of them is one word wherever it stands."""
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    words = pre_tokenizers.Split(Regex(r"\n+| ?[^ \n]+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.save(str(folder / "tokenizer.json"))
