"""The markup that a reply must have to be read as reasoning, an answer or a call: what a grammar needs to know."""

from collections.abc import Sequence
from dataclasses import dataclass

from .messages import Tools
from .reasoning import reasoning_tags
from .template import CallLayout
from .tokenizer import Tokenizer

_TAGGED_JSON = CallLayout('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>")
_GEMMA_JSON = CallLayout("<|tool_call>call:", "", "<tool_call|>")
_REPEATED_OPENINGS = (_GEMMA_JSON.before_name, "[TOOL_CALLS]")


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

    @property
    def calls_adjoin(self) -> bool:
        """Whether another call may follow one, with nothing between."""
        return self.before_name in _REPEATED_OPENINGS


def has_channels(tokenizer: Tokenizer) -> bool:
    """Whether replies are in gpt-oss's harmony format."""
    return tokenizer.token_id("<|channel|>") is not None


def prompt_end(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> str:
    """Enough of a prompt's end to tell how the reply starts."""
    return tokenizer.decode(prompt_ids[-32:])


def reply_markup(tokenizer: Tokenizer, prompt_ids: Sequence[int], tools: Tools | None = None) -> Markup:
    """A template that writes a call's arguments in another form than JSON gets JSON, in tags that are read back."""
    template = tokenizer.template(tools)
    fallback = _TAGGED_JSON if tokenizer.token_id("<|tool_call>") is None else _GEMMA_JSON
    layout = (template.call_layout if tools else None) or fallback
    end = prompt_end(tokenizer, prompt_ids).rstrip()
    if has_channels(tokenizer):
        analysis = "<|channel|>analysis<|message|>"
        final = "<|channel|>final<|message|>"
        if end.endswith(final):
            return Markup(False, "", "", "", *layout)
        return Markup(end.endswith(analysis), analysis, "<|end|><|start|>assistant", final, *layout)
    thinks = template.thinks or template.reads("enable_thinking")
    tags = reasoning_tags(tokenizer.vocabulary)
    reasoning_start = tags.opener if thinks and not end.endswith(tags.closer) else ""
    return Markup(tags.left_open(end), reasoning_start, tags.closer, "", *layout)
