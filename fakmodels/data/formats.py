"""Reads what a row means: a text, or a chat with the replies that are to be learnt."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, get_args

from ..text.messages import Message, Tools
from ..text.reply import Finish
from ..utils.validation import validated
from .prompt_template import fill_template
from .row import Row, as_answer, as_text, is_blank, key_of
from .shapes import ANSWER_OBJECT, CHAT_KEYS, CHOSEN_KEYS, FINISH, TEXT, Columns, Shape
from .text_files import TextFile
from .turns import Turn, is_message, plain_turn, read_turn

VERDICT_KEYS = ("kto_tag", "label")  # whether the answer is a good one
_CONTEXT_KEYS = ("input", "context", "article")  # these follow the prompt, after a blank line
_MEDIA_KEYS = ("images", "image", "videos", "video", "audios", "audio")
_TOKEN_MASKS = ("labels", "completion_mask", "assistant_masks")
_REASONING = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)

# Beside these columns of axolotl's, the usual ones are not the whole prompt, or not the answer to learn.
_AMBIGUOUS = (("question", "choices"), ("reflection", "corrected"), ("critiques", "revision"))


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    tools: Tools | None = None
    variables: dict[str, Any] | None = None  # for the template
    is_composed: bool = False  # of cells that are text, whatever markup they hold
    has_default_system: bool = False  # its first turn is not the row's own
    is_cut_off: bool = False  # its last reply was generated, and did not end

    @property
    def messages(self) -> list[Message]:
        return [turn.message for turn in self.turns]

    @property
    def has_prompt(self) -> bool:
        given = self.turns[1:] if self.has_default_system else self.turns
        return any(turn.role != "assistant" and not turn.is_blank for turn in given)

    @property
    def is_answered(self) -> bool:
        return bool(self.turns) and self.turns[-1].role == "assistant" and not self.turns[-1].is_blank

    @property
    def prompt(self) -> list[Message]:
        """All but the replies at its end."""
        end = len(self.turns)
        while end and self.turns[end - 1].role == "assistant":
            end -= 1
        if end == 0:
            raise ValueError("the row has no prompt before its answer")
        return self.messages[:end]

    @property
    def expected(self) -> str | Message | None:
        """The last reply, without reasoning; its whole message, if it calls tools. One that is not learnt is none."""
        reply = self.turns[-1]
        if not reply.is_learnt or reply.is_blank:
            return None
        if "tool_calls" in reply.message:
            return reply.message
        answer: str = reply.message["content"]
        reasoning = _REASONING.match(answer)
        return answer[reasoning.end() :] if reasoning else answer


def recognize(row: Row, columns: Columns) -> str | TextFile | Chat:
    """The text or the chat in a row."""
    shape = columns.shape_of(row)
    if row.first_filled("input_ids") and (mask := row.first_filled(*_TOKEN_MASKS)):
        raise ValueError(f"input_ids with {mask} are not supported: remove them, and the text is tokenised anew")
    if isinstance(row.peek(TEXT), TextFile):
        document: TextFile = row.take(TEXT)
        return document
    if shape == Shape(TEXT):
        return row.text(TEXT)
    if shape.answer:
        refuse_ambiguous(row, columns)
    return read_chat(row, shape, columns)


def refuse_ambiguous(row: Row, columns: Columns) -> None:
    for keys in _AMBIGUOUS:
        if not columns.named and all(map(row.first_filled, keys)):
            advice = "name the columns to read with --prompt-column and --completion-column"
            raise ValueError(f"with {' and '.join(keys)}, it is not clear what to learn: {advice}")


def read_chat(row: Row, shape: Shape, columns: Columns) -> Chat:
    if not columns.named and (key := row.first_filled(*_MEDIA_KEYS)):
        raise ValueError(f"{key} is not supported: these models read only text, so remove the column")
    # Columns such as system and history have a meaning of their own, unless the user gave them one or wrote the prompt.
    extras = row.without(row.keys if columns.template else columns.named)
    request = _request(row, shape)
    prompt = _prompt(row, shape, columns) if request is None else _turns(request, "messages")
    turns = _judged(extras, shape, _dialogue(row, extras, shape, columns, prompt))
    settings = request or extras
    tools = settings.array("tools") or settings.array("functions")
    given = validated(dict[str, Any], extras.nested("chat_template_kwargs") or {}, "chat_template_kwargs")
    variables = {name: value for name, value in given.items() if value is not None}
    chat = Chat([*_system(extras, turns), *turns], tools or None, variables or None, is_composed=bool(columns.template))
    if columns.system and all(turn.role != "system" for turn in chat.turns):
        chat = replace(chat, turns=[plain_turn("system", columns.system), *chat.turns], has_default_system=True)
    is_generated = shape.answer == TEXT and row.peek(FINISH) in get_args(Finish)
    return _as_generated(row, chat) if is_generated else chat


def _request(row: Row, shape: Shape) -> Row | None:
    """OpenAI's preference rows hold a whole request, with its messages and tools, under `input`."""
    prompt = row.peek(shape.prompt) if shape.prompt else None
    if shape.prompt and isinstance(prompt, Mapping) and "messages" in prompt:
        return Row(row.take(shape.prompt))
    return None


def _prompt(row: Row, shape: Shape, columns: Columns) -> list[Turn]:
    """The turns before the answer's column, or all of them if there is none."""
    if shape.prompt is None:
        return []
    if columns.template:
        return [plain_turn("user", fill_template(columns.template, row))]
    if shape.prompt in CHAT_KEYS or isinstance(row.peek(shape.prompt), list | tuple):
        return _turns(row, shape.prompt)
    keys = [shape.prompt]
    if columns.prompt is None:
        keys += [key for key in _CONTEXT_KEYS if key not in (*shape, *columns.named)]
    return [plain_turn("user", "\n\n".join(filter(None, map(row.text, keys))))]


def _turns(row: Row, key: str) -> list[Turn]:
    return [read_turn(message) for message in row.array(key)]


def _dialogue(row: Row, extras: Row, shape: Shape, columns: Columns, prompt: list[Turn]) -> list[Turn]:
    answer_key = shape.answer
    ends_in_reply = bool(prompt) and prompt[-1].role == "assistant"
    if answer_key is None and not ends_in_reply:
        answer_key = extras.first_filled(*CHOSEN_KEYS)
    history = [] if shape.prompt in CHAT_KEYS else _history(extras)
    if answer_key in CHOSEN_KEYS:
        history = _as_context(history)
    if answer_key is None:
        return history + prompt

    if answer_key == ANSWER_OBJECT:
        answer = [plain_turn("assistant", _answer_object(row, columns))]
    else:
        answer = _answer(row, answer_key, after_messages=isinstance(row.peek(shape.prompt or ""), list | tuple))
    if _repeats_prompt(answer, prompt):
        return history + _only_last_reply(answer)
    if shape.prompt is None:
        raise ValueError(f"{answer_key} needs a prompt beside it, or must be a list of messages that starts with one")
    if ends_in_reply and answer and answer[0].role == "assistant":
        raise ValueError(
            f"{shape.prompt} ends in a reply that {answer_key} continues, and a reply is learnt whole or not at all"
        )
    return history + _as_context(prompt) + answer


def _answer(row: Row, key: str, after_messages: bool) -> list[Turn]:
    value = row.take(key)
    if is_message(value):
        return [read_turn(value)]
    if isinstance(value, list | tuple) and (after_messages or any(map(is_message, value))):
        return _turns(row, key)
    return [plain_turn("assistant", as_answer(value, key))]


def _answer_object(row: Row, columns: Columns) -> str:
    """Its keys are spelt as the user named the columns, which is the same for every file."""
    fields = {}
    for name in columns.completions:
        cell = row.take(key_of(name))
        if isinstance(cell, str | int | float | Mapping | list | tuple | None):
            fields[name.strip()] = None if isinstance(cell, float) and is_blank(cell) else cell
        else:
            fields[name.strip()] = as_text(cell, name)
    return "" if all(map(is_blank, fields.values())) else as_answer(fields, "the answer")


def _as_generated(row: Row, chat: Chat) -> Chat:
    """A line that `generate --prompts-file` wrote. An answer that was cut off would teach the model to break off."""
    for key in ("expected", "row", "logprobs"):
        row.take(key)
    *earlier, reply = chat.turns
    if reasoning := row.text("reasoning"):
        reply = replace(reply, message=reply.message | {"reasoning": reasoning})
    has_ended = row.take(FINISH) == "stop"
    return replace(chat, turns=[*earlier, replace(reply, is_learnt=has_ended)], is_cut_off=not has_ended)


def _repeats_prompt(answer: list[Turn], prompt: list[Turn]) -> bool:
    """Preference sets often give the whole chat as the answer, whether or not the prompt has a column too."""
    if not answer or answer[0].role not in ("system", "user"):
        return False
    said = [turn.message["content"].strip() for turn in answer if turn.role != "assistant"]
    return not prompt or prompt[-1].message["content"].strip() in said


def _history(row: Row) -> list[Turn]:
    """LLaMA-Factory's earlier rounds, as pairs. A column of that name that holds prose is something else."""
    value = row.peek("history")
    if not isinstance(value, list | tuple) and not str(value).lstrip().startswith("["):
        return []
    rounds = row.array("history")
    if any(map(is_message, rounds)):
        return _turns(row, "history")
    turns = []
    for prompt, reply in validated(list[tuple[str, str]], rounds, "history"):
        turns += [plain_turn("user", prompt), plain_turn("assistant", reply)]
    return turns


def _system(row: Row, turns: list[Turn]) -> list[Turn]:
    """A chat's own system message overrides the column."""
    key = row.first_filled("system", "system_prompt")
    if key is None or (turns and turns[0].role == "system"):
        return []
    return [plain_turn("system", row.text(key))]


def _judged(row: Row, shape: Shape, turns: list[Turn]) -> list[Turn]:
    """A verdict, as KTO has it, is on the last reply, and the earlier ones are its prompt."""
    key = row.first_filled(*(key for key in VERDICT_KEYS if key not in shape))
    if key is None:
        return turns
    # Outside TRL's own shape, a label of 0 or 1 is as likely to be a class.
    verdicts = ("true", "false", "0", "1", "0.0", "1.0") if shape == ("prompt", "completion") else ("true", "false")
    if key == "label" and key_of(row.peek(key)) not in verdicts:
        return turns
    return _only_last_reply(turns) if row.mark(key) else _as_context(turns)


def _as_context(turns: list[Turn]) -> list[Turn]:
    return [replace(turn, is_learnt=False) for turn in turns]


def _only_last_reply(turns: list[Turn]) -> list[Turn]:
    """The reply is all that follows the user's last message, calls included."""
    start = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    return _as_context(turns[:start]) + turns[start:]
