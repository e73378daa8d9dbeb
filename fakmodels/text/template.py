"""A model's chat template: what it can express, and the text that it makes."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import product
from typing import Any, Literal, NamedTuple, get_args

from . import repairs
from .chat_formats import CALL_ENDS, CallLayout, ChatFormat
from .messages import REASONING_KEYS, JsonText, Message, Tools, normalize_tools, spelt_out
from .repairs import ANSWER, CALL, CALLING, DATA, NEXT_REPLY, QUESTION, REPAIRS, RESULT, SYSTEM, Repair
from .sandbox import SandboxedTemplate
from .vocabulary import Vocabulary

Variables = Mapping[str, Any]

MARK = "\ufdd2\ufdd3"  # finds a place in rendered text; Unicode keeps these characters for a program's own use

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]  # OpenAI's, in order
_EFFORTS = get_args(Effort)

_REASONING = "Reasoning."
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "offered", "description": "Any.", "parameters": _SCHEMA}}]


class Frame(NamedTuple):
    """The text around a question in a prompt."""

    before: str  # with a system message and without
    question_end: str
    header: str  # of the reply, without what it pre-fills


class ChatTemplate:
    """Takes normalised, escaped messages. What it can do is learnt by reading and probing it, never from a name."""

    def __init__(
        self, source: str, named_tokens: Mapping[str, str], vocabulary: Vocabulary, chat_format: ChatFormat
    ) -> None:
        if not source.strip():
            raise ValueError("the chat template is empty")
        self._template = SandboxedTemplate(source)
        self._named_tokens = named_tokens
        self._vocabulary = vocabulary
        self._reasoning_keys = [key for key in REASONING_KEYS if self.reads(key)]
        self._needs: dict[tuple[int, bool], bool] = {}  # by the repair's place, and whether tools are offered
        self._format = chat_format
        self.thinks = self._format.opener in source or bool(self._reasoning_keys)

    def reads(self, name: str) -> bool:
        return name in self._template.names

    def variables(
        self, tools: Tools | None, thinking: bool | None, effort: str | None, extra: Variables | None
    ) -> Variables:
        """All that a rendering takes besides the messages. Whatever the template would silently ignore is an error."""
        if not isinstance(extra, Mapping | None):
            raise ValueError(f"the template's variables must be an object, not {extra!r:.60}")
        extra = dict(extra or {})
        switch = extra.pop("enable_thinking", None)
        level = extra.pop("reasoning_effort") if extra.get("reasoning_effort") in _EFFORTS else None
        for name in extra:
            if name in ("messages", "tools", "add_generation_prompt"):
                raise ValueError(f"{name} cannot be given as a template variable")
            if not self.reads(name):
                raise ValueError(f"this model's chat template has no variable {name!r}")
        if tools and not self._takes_tools:
            raise ValueError("this model's chat template has no place for tools or tool calls")
        variables = extra | {"tools": normalize_tools(tools)}
        variables |= self._reasoning_variables(switch if thinking is None else thinking, effort or level)
        return dict(self._vocabulary.escape(variables))

    def render(self, messages: list[Message], variables: Variables, *, add_generation_prompt: bool = False) -> str:
        """The chat as text, after the repairs that this template needs."""
        chat = repairs.results_in_order([*messages, NEXT_REPLY] if add_generation_prompt else messages)
        chat = self._repaired(chat, REPAIRS, bool(variables["tools"]))
        if add_generation_prompt:
            chat.pop()
        return self._write(chat, {**variables, "add_generation_prompt": add_generation_prompt})

    def needs(self, repair: Repair, with_tools: bool) -> bool:
        place = REPAIRS.index(repair)
        if (place, with_tools) not in self._needs:
            keeps = partial(self._keeps, REPAIRS[:place], with_tools)
            self._needs[place, with_tools] = keeps(repair.requires) and not all(map(keeps, repair.probes))
        return self._needs[place, with_tools]

    def render_open(self, messages: list[Message], variables: Variables) -> str:
        """The chat up to the end of its last message's content, without whatever would close it."""
        *earlier, last = messages
        if last["role"] != "assistant" or "tool_calls" in last:
            raise ValueError("only an assistant's message with no tool calls can be continued")
        marked = last | {"content": f"{last['content']}{MARK} "}
        text, mark, after = self.render([*earlier, marked], variables).rpartition(MARK)
        if not mark:
            raise ValueError("this model's chat template drops the last message, so it cannot be continued")
        template_trims = not after.startswith(" ")
        return text.rstrip() if template_trims and last["content"].strip() else text

    @cached_property
    def answer_ends(self) -> list[str]:
        """The special tokens that follow an answer: in the middle of a chat, then at its end if one does."""
        ends = []
        for chat in ([QUESTION, ANSWER, QUESTION], [QUESTION, ANSWER]):
            after = self._probe(chat).partition(ANSWER["content"])[2]
            found = self._vocabulary.special_pattern.match(after.lstrip())
            if not found:
                break
            ends.append(found[0])
        return ends

    @cached_property
    def turn_ends(self) -> list[str]:
        """The tokens that may end a reply of any kind."""
        return [*self.answer_ends, *(token for token in CALL_ENDS if self._vocabulary.backend.token_to_id(token))]

    @cached_property
    def call_end(self) -> str | None:
        """The one of `turn_ends` that lies between a call and its result, if any does."""
        text = self._probe([QUESTION, self._spell(CALLING), RESULT])
        between = text.partition("first_call")[2].partition(RESULT["content"])[0]
        return min((token for token in self.turn_ends if token in between), key=between.index, default=None)

    def may_reason(self, variables: Variables) -> bool:
        """Whether these variables leave the model's reasoning on."""
        if self._switch is None:
            return self.thinks and variables.get("enable_thinking") is not False
        prompting = {**variables, "add_generation_prompt": True}
        return self._run([QUESTION], prompting) != self._run([QUESTION], prompting | {self._switch: False})

    @cached_property
    def writes_reasoning(self) -> bool:
        """Whether a chat's last answer keeps its reasoning."""
        return _REASONING in self._probe([QUESTION, self._spell(ANSWER | {"reasoning": _REASONING})])

    @cached_property
    def frame(self) -> Frame:
        variables = {"tools": _TOOLS if self._takes_tools else None}
        before, _, end = self.render([QUESTION], variables).rpartition(QUESTION["content"])
        prompt = self.render([SYSTEM, QUESTION], variables, add_generation_prompt=True)
        with_system, _, after = prompt.removesuffix(self.prefill(variables)).rpartition(QUESTION["content"])
        end = re.sub("<[^>]*$", "", os.path.commonprefix([end, after]))  # noqa: RUF071
        if not after.removeprefix(end).strip():  # Mistral's [/INST] is both
            end = ""
        return Frame(before + with_system, end, after.removeprefix(end))

    def prefill(self, variables: Variables) -> str:
        """What a prompt ends with, but an earlier answer does not follow: an opened `<think>`, for one."""
        prompt = self._run([QUESTION], {**variables, "add_generation_prompt": True})
        question = self._run([QUESTION], variables)
        opening = prompt.removeprefix(os.path.commonprefix([prompt, question]))  # noqa: RUF071
        finished = self._run([QUESTION, ANSWER, QUESTION], variables)
        before_answer = finished.partition(QUESTION["content"])[2].partition(ANSWER["content"])[0]
        header_length = max(length for length in range(len(opening) + 1) if opening[:length] in before_answer)
        header = re.sub("<[^>]*$", "", opening[:header_length])  # <think> and </think> start alike
        return opening.removeprefix(header)

    @cached_property
    def call_layout(self) -> CallLayout | None:
        """How the template writes one call, or None if its arguments are not JSON."""
        prompt = self._probe([QUESTION], add_generation_prompt=True).removesuffix(self.prefill({"tools": _TOOLS}))
        call = self._probe([QUESTION, self._spell(CALLING)]).removeprefix(prompt)
        call = call.rpartition(self._format.closer)[2]
        for token in self.turn_ends:
            call = call.partition(token)[0]
        before_name, _, rest = call.lstrip("\n").partition("first_call")
        before_arguments, arguments, after_arguments = rest.partition(json.dumps(DATA))
        return CallLayout(before_name, before_arguments, after_arguments) if arguments else None

    def _repaired(self, chat: list[Message], candidates: Sequence[Repair], with_tools: bool) -> list[Message]:
        for repair in candidates:
            repaired = repair.apply(chat)
            if repaired != chat and self.needs(repair, with_tools):
                chat = repaired
        return chat

    def _keeps(self, candidates: Sequence[Repair], with_tools: bool, chat: Sequence[Message]) -> bool:
        """Whether the template writes all that is said in this chat, and in order. It may move system messages."""
        variables = {"tools": _TOOLS if with_tools else None, "add_generation_prompt": chat[-1] != ANSWER}
        try:
            text = self._write(self._repaired(list(chat), candidates, with_tools), variables)
        except ValueError:
            return False
        place = 0
        for message in chat:
            names = [call["function"]["name"] for call in message.get("tool_calls", ())]
            for part in filter(None, (message.get("reasoning"), message["content"], *names)):
                found = text.find(part, 0 if message["role"] == "system" else place)
                if found < 0:
                    return False
                place = place if message["role"] == "system" else found + 1
        return True

    def _write(self, chat: list[Message], variables: Variables) -> str:
        if self.reads("tool_call_id") and any("tool_calls" in message for message in chat):
            chat = repairs.with_call_ids(chat, nine_characters=not self._takes_long_ids)
        return self._run([self._spell(message) for message in chat], variables)

    def _run(self, messages: list[Any], variables: Variables) -> str:
        """Tools go as they were given, unless the template then fails."""
        try:
            return self._run_once(messages, variables)
        except ValueError:
            tools = variables.get("tools")
            if not tools or (spelt := [spelt_out(tool) for tool in tools]) == tools:
                raise
            return self._run_once(messages, {**variables, "tools": spelt})

    def _run_once(self, messages: list[Any], variables: Variables) -> str:
        defaults: dict[str, Any] = {"tools": None, "documents": None, "add_generation_prompt": False}
        messages = self._format.with_calls_written(messages, variables.get("tools"))
        if variables.get("tools") and self.reads("xml_tools"):
            defaults["xml_tools"] = variables["tools"]
        text = self._template.render({**self._named_tokens, **defaults, **variables, "messages": messages})
        if variables.get("enable_thinking") is False and not self._switch and self._format.left_open(text):
            text += (
                f"{self._format.margin}{self._format.closer}\n\n"  # such a model always reasons, unless it has finished
            )
        return text

    def _probe(self, messages: list[Any], *, add_generation_prompt: bool = False) -> str:
        """Tools are always on offer, since a template for tool use may loop over them unasked."""
        return self._run(messages, {"tools": _TOOLS, "add_generation_prompt": add_generation_prompt})

    def _shows(self, text: str, *messages: Any) -> bool:
        """Whether the template takes these messages after a question, and then writes this text."""
        with suppress(ValueError):
            return text in self._probe([QUESTION, *messages])
        return False

    @property
    def _takes_tools(self) -> bool:
        is_given_them = self._format.tools_key or self._format.describe_tools
        return self.reads("tools") or self.reads("xml_tools") or bool(is_given_them)

    @cached_property
    def _switch(self) -> str | None:
        """The variable that turns reasoning on. In most templates, `thinking` is only a key of messages."""
        if self.reads("enable_thinking"):
            return "enable_thinking"
        if self.reads("thinking") and self._prompt(thinking=True) != self._prompt():
            return "thinking"
        return None

    def _prompt(self, **variables: Any) -> str:
        return self._run([QUESTION], {"add_generation_prompt": True, **variables})

    @cached_property
    def _levels(self) -> list[str]:
        """The efforts that the template takes. gpt-oss's prints any word, and Qwen3.8's refuses "high".

        GLM-5.2's reads any word that it does not know as "max".
        """
        prompts = {}
        for level in _EFFORTS if self.reads("reasoning_effort") else ():
            if level in ("low", "medium", "high") or self.reads(level):
                with suppress(ValueError):
                    prompts[level] = self._prompt(reasoning_effort=level)
        named = {prompt for level, prompt in prompts.items() if self.reads(level)}
        return [level for level, prompt in prompts.items() if self.reads(level) or prompt not in named]

    def _reasoning_variables(self, thinking: bool | None, effort: str | None) -> Variables:
        """A switch and an effort stand in for each other, since a template may have either, both or neither."""
        if effort not in (None, *_EFFORTS):
            raise ValueError(f"the reasoning effort must be one of {', '.join(_EFFORTS)}, not {effort!r:.40}")
        if thinking is None and effort is None:
            return {}
        if thinking is None:
            thinking = effort != "none"
        variables: dict[str, Any] = {self._switch: thinking} if self._switch else {}
        if not thinking and not self._switch:
            effort = "none"
        if self._levels and effort and (thinking or not self._switch):
            variables["reasoning_effort"] = _nearest(effort, self._levels)
        if self._switch or self._levels or thinking == self.thinks:
            return variables
        if thinking:
            raise ValueError("this model does not reason: its chat template has no switch for thinking, and no effort")
        if not self._format.left_open(self._probe([QUESTION], add_generation_prompt=True)):
            raise ValueError("this model's chat template has no switch to turn thinking off")
        return {"enable_thinking": False}

    def _spell(self, message: Message) -> Message:
        """The message with its reasoning, calls and result in the form that this template reads."""
        message = dict(message)
        reasoning = message.pop("reasoning", "")
        if reasoning and self._takes_reasoning_as_a_part:
            message["content"] = _parts(reasoning, message["content"])
        elif reasoning:
            message.update(dict.fromkeys(self._reasoning_keys, reasoning))
        if isinstance(message["content"], JsonText) and self._writes_results_as_json:
            message["content"] = json.loads(message["content"])
        return _spell_calls(message, *self._call_spelling) if "tool_calls" in message else message

    @cached_property
    def _call_spelling(self) -> tuple[bool, bool]:
        for spelling in product((False, True), (False, True)):
            if self._shows("first_call", _spell_calls(CALLING, *spelling)):
                return spelling
        raise ValueError("this model's chat template has no place for tools or tool calls")

    @cached_property
    def _takes_reasoning_as_a_part(self) -> bool:
        answer = ANSWER | {"content": _parts(_REASONING, ANSWER["content"])}
        return self._shows(self._format.write_reasoning(_REASONING), answer)

    @cached_property
    def _takes_long_ids(self) -> bool:
        return self._shows("first_call", self._spell(CALLING | {"tool_calls": [CALL | {"id": "call_with_a_long_id"}]}))

    @cached_property
    def _writes_results_as_json(self) -> bool:
        result = {"result": "data"}
        return self._shows(json.dumps(result), CALLING, RESULT | {"content": result})


def _nearest(effort: str, levels: list[str]) -> str:
    """Of two that are as near, the higher."""
    return min(reversed(levels), key=lambda level: abs(_EFFORTS.index(level) - _EFFORTS.index(effort)))


def _parts(reasoning: str, answer: str) -> list[dict[str, str]]:
    return [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": answer}]


def _spell_calls(message: Message, null_content: bool, arguments_as_text: bool) -> Message:
    """DeepSeek's template needs both before it writes a call."""
    calls = [call | {"function": dict(call["function"])} for call in message["tool_calls"]]
    for call in calls if arguments_as_text else ():
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return message | {"tool_calls": calls, "content": None if null_content else message["content"]}
