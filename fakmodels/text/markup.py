"""The markup that a reply must have to be read as reasoning, an answer or a call: what a grammar needs to know."""

from collections.abc import Sequence
from typing import NamedTuple

from .chat_formats import ANALYSIS, FINAL
from .messages import Tools
from .tokenizer import Tokenizer


class Markup(NamedTuple):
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
        """Whether another call may follow one, with nothing between, as Gemma 4's and Mistral's do."""
        return self.before_name in ("<|tool_call>call:", "[TOOL_CALLS]")


def prompt_end(tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> str:
    """Enough of a prompt's end to tell how the reply starts."""
    return tokenizer.decode(prompt_ids[-32:])


def reply_markup(tokenizer: Tokenizer, prompt_ids: Sequence[int], tools: Tools | None = None) -> Markup:
    template = tokenizer.template(tools)
    tags = tokenizer.chat_format
    layout = (template.call_layout if tools else None) or tags.json_call
    end = prompt_end(tokenizer, prompt_ids).rstrip()
    if tags.has_channels:
        if end.endswith(FINAL):
            return Markup(False, "", "", "", *layout)
        return Markup(end.endswith(ANALYSIS), ANALYSIS, "<|end|><|start|>assistant", FINAL, *layout)
    thinks = template.thinks or template.reads("enable_thinking")
    reasoning_start = tags.opener if thinks and not end.endswith(tags.closer) else ""
    return Markup(tags.left_open(end), reasoning_start, tags.closer, "", *layout)
