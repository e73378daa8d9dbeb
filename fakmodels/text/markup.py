"""The markup that a reply must have to be read as reasoning, an answer or a call: what a grammar needs to know."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .messages import Tools
from .template import CallLayout

if TYPE_CHECKING:
    from .tokenizer import Tokenizer

_TAGGED_JSON = CallLayout('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>")


@dataclass(frozen=True)
class Markup:
    """Plain strings, parts of which may be special tokens.

    A call is `before_name`, its name, `before_arguments`, a JSON object and `after_arguments`.
    """

    in_reasoning: bool  # the prompt has opened it
    reasoning_start: str  # empty if the model cannot reason after this prompt
    reasoning_end: str
    answer_start: str
    before_name: str
    before_arguments: str
    after_arguments: str


def has_channels(tokenizer: "Tokenizer") -> bool:
    """Whether replies are in gpt-oss's harmony format."""
    return tokenizer.token_id("<|channel|>") is not None


def prompt_end(tokenizer: "Tokenizer", prompt_ids: Sequence[int]) -> str:
    """Enough of a prompt's end to tell how the reply starts."""
    return tokenizer.decode(prompt_ids[-32:])


def reply_markup(tokenizer: "Tokenizer", prompt_ids: Sequence[int], tools: Tools | None = None) -> Markup:
    """A template that writes a call's arguments in another form than JSON gets JSON in <tool_call> tags."""
    template = tokenizer.template(tools)
    layout = (template.call_layout if tools else None) or _TAGGED_JSON
    end = prompt_end(tokenizer, prompt_ids).rstrip()
    if has_channels(tokenizer):
        analysis = "<|channel|>analysis<|message|>"
        final = "<|channel|>final<|message|>"
        if end.endswith(final):
            return Markup(False, "", "", "", *layout)
        return Markup(end.endswith(analysis), analysis, "<|end|><|start|>assistant", final, *layout)
    thinks = template.thinks or template.reads("enable_thinking")
    reasoning_start = "<think>" if thinks and not end.endswith("</think>") else ""
    return Markup(end.endswith("<think>"), reasoning_start, "</think>", "", *layout)
