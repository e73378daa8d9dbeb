"""Rows whose prompt has been through the chat template already, as many recipes for TRL prepare them.

Such a prompt opens with one of the template's tags, and a reply's header follows its last question. It is tokenised as
it stands. Any other text that holds markup is still a message.
"""

import re
from typing import NamedTuple

from ..text import Tokenizer
from .formats import Chat

_OPENING_TAG = re.compile(r"\s*(<[^<>]{1,40}>|\[[^\[\]]{1,40}\])")


class Templated(NamedTuple):
    prompt: str
    reply: str


def as_templated(chat: Chat, tokenizer: Tokenizer) -> Templated | None:
    *earlier, question = chat.prompt
    opening = _OPENING_TAG.match(question["content"])
    if not opening or chat.is_composed or question["role"] != "user" or not tokenizer.has_chat_template:
        return None
    frame = tokenizer.template(chat.tools).frame
    if opening[1] not in frame.before or not frame.header.strip():
        return None
    prompt = question["content"]
    replies = chat.messages[len(earlier) + 1 :]
    reply = "".join(message["content"] for message in replies)
    header = frame.header.strip()
    if header in reply and not prompt.rstrip().endswith(header):  # some recipes start the reply with it
        before, _, reply = reply.rpartition(header)
        reply = reply.removeprefix(frame.header.partition(header)[2])
        prompt += before + frame.header.lstrip()
    elif frame.question_end.strip() and prompt.rstrip().endswith(frame.question_end.strip()):
        prompt = prompt.rstrip() + frame.question_end.partition(frame.question_end.strip())[2] + frame.header
    elif header not in prompt:
        return None

    has_more = any(message.keys() & {"tool_calls", "reasoning"} for message in replies)
    if has_more or any(message["content"].strip() not in prompt for message in earlier):
        raise ValueError("the prompt has the chat template applied already, so all else must be written in that text")
    return Templated(prompt, reply)
