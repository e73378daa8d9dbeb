"""Turns a chat into ids to train on, and says which of them are learnt.

Each reply is learnt after the very ids that generation would give the model, up to a token that stops generation.
Replies share a sequence for as long as the template leaves their prompts unchanged in it.
"""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from .chat_formats import ANALYSIS, ChatFormat
from .messages import INVALID_JSON, Message, Messages, Tools, normalize_messages
from .reader import ReplyReader
from .repairs import ONE_CALL_EACH, results_in_order
from .template import MARK, ChatTemplate, Variables
from .tokenizer import Tokenizer
from .vocabulary import Vocabulary, first_escaped, unescape

# With channels, <|end|> closes the reasoning as well as an answer.
_ANALYSIS = re.compile(re.escape(ANALYSIS) + r".*?<\|end\|>", re.DOTALL)
_THOUGHT = re.compile("<think>(.*?)</think>", re.DOTALL)


class LabelledIds(NamedTuple):
    ids: list[int]
    learnt: list[bool]


@dataclass
class LabelledChat:
    """`notes` say what a user should know before training. Each is a phrase that can follow "3 rows"."""

    sequences: list[LabelledIds] = field(default_factory=list)
    cut: bool = False
    lost_reasoning: bool = False
    notes: list[str] = field(default_factory=list)

    def note(self, phrase: str) -> None:
        if phrase not in self.notes:
            self.notes.append(phrase)


def label_chat(
    tokenizer: Tokenizer,
    messages: Messages,
    *,
    tools: Tools | None = None,
    learn: Sequence[bool] | None = None,
    max_length: int | None = None,
    parse_special_tokens: bool = False,
    thinking: bool | None = None,
    reasoning_effort: str | None = None,
    variables: Variables | None = None,
) -> LabelledChat:
    """`learn` has an entry for each message, and is false for replies that are only context.

    Sequences are cut to `max_length`, and those that then have nothing to learn are left out.
    """
    messages = normalize_messages(messages)
    learn = [True] * len(messages) if learn is None else learn
    if tokenizer.has_chat_template:
        messages, learn = _calls_apart(tokenizer.template(tools), messages, learn, bool(tools))
    wanted = zip(messages, learn, strict=True)
    replies = [index for index, (message, learnt) in enumerate(wanted) if learnt and message["role"] == "assistant"]
    if tokenizer.has_chat_template:
        variables = tokenizer.template(tools).variables(tools, thinking, reasoning_effort, variables)
        chat = _Labeller(tokenizer, messages, variables, parse_special_tokens).label(replies, max_length)
    elif tools or thinking or reasoning_effort or variables or not _is_one_exchange(messages):
        raise ValueError("this model has no chat template, so a row can hold only text, or one prompt and its answer")
    else:
        chat = LabelledChat()
        if replies:
            return label_text(tokenizer, messages[0]["content"], messages[1]["content"], max_length)
    return _fitted(chat, max_length)


def label_text(tokenizer: Tokenizer, prompt: str, reply: str, max_length: int | None) -> LabelledChat:
    """A prompt that needs no template. It is encoded alone, as it will be when the model is asked to continue it."""
    chat = LabelledChat()
    prompt_ids = tokenizer.encode(prompt)
    stops = [tokenizer.decode([token]) for token in tokenizer.end_of_turn_ids]
    has_end = reply.rstrip().endswith(tuple(stops))
    ids = tokenizer.vocabulary.encode_continuation(reply.rstrip() if has_end else reply)
    ends = tokenizer.template().answer_ends if tokenizer.has_chat_template else []
    end = tokenizer.token_id(ends[0]) if ends and ends[0] in stops else tokenizer.eos_id
    if end is None:
        chat.note("whose answer has no end to learn, because the tokenizer names no EOS token")
    elif not has_end:
        ids.append(end)
    chat.sequences.append(LabelledIds(prompt_ids + ids, [False] * len(prompt_ids) + [True] * len(ids)))
    return _fitted(chat, max_length)


def _fitted(chat: LabelledChat, max_length: int | None) -> LabelledChat:
    if max_length is not None:
        chat.cut |= any(len(sequence.ids) > max_length for sequence in chat.sequences)
        chat.sequences = [LabelledIds(ids[:max_length], learnt[:max_length]) for ids, learnt in chat.sequences]
    chat.sequences = [sequence for sequence in chat.sequences if any(sequence.learnt[1:])]
    if len(chat.sequences) > 1:
        chat.note("split into several examples, because a later prompt does not start with an earlier one")
    return chat


def _calls_apart(
    template: ChatTemplate, messages: list[Message], learn: Sequence[bool], with_tools: bool
) -> tuple[list[Message], Sequence[bool]]:
    """A model that makes one call at a time learns each as a reply."""
    marked = [message | {MARK: learnt} for message, learnt in zip(messages, learn, strict=True)]
    apart = ONE_CALL_EACH.apply(results_in_order(marked))
    if len(apart) == len(messages) or not template.needs(ONE_CALL_EACH, with_tools):
        return messages, learn
    return apart, [message.pop(MARK) for message in apart]


def _is_one_exchange(messages: list[Message]) -> bool:
    roles = [message["role"] for message in messages]
    return roles == ["user", "assistant"] and not messages[-1].keys() & {"tool_calls", "reasoning"}


class _Span(NamedTuple):
    """Places in a text. Between the prompt and the learnt part lies only markup that skips the reasoning."""

    prompt_end: int
    start: int
    end: int


class _Transcript:
    """A rendered chat and its ids. `cuts` are places in the text that no token may straddle."""

    def __init__(self, vocabulary: Vocabulary, text: str, parse_special: bool, cuts: Sequence[int] = ()) -> None:
        self.text = text
        self._vocabulary = vocabulary
        self._parse_special = parse_special
        self._cuts: dict[int, int] = {}  # from a place in the text to the number of ids before it

        first, *others = sorted({*cuts, len(text)})
        encoding = vocabulary.encode(self._readable(text[:first]))
        self.ids: list[int] = encoding.ids
        self._offsets: list[tuple[int, int]] = encoding.offsets
        self._cuts[first] = len(self.ids)
        for start, end in pairwise([first, *others]):
            self.ids += vocabulary.encode_continuation(self._readable(text[start:end]))
            self._cuts[end] = len(self.ids)
        self.learnt = [False] * len(self.ids)

    def learn(self, span: _Span) -> bool:
        """Mark a reply's ids, unless it changes those before it. The last may swallow white space after it."""
        if not (self._ends_as_alone(span.prompt_end) and self._ends_as_alone(span.start)):
            return False
        start = self.ids_before(span.start)
        end = self.ids_before(span.end)
        self.learnt[start:end] = [True] * (end - start)
        return True

    def ids_before(self, place: int) -> int:
        """How many tokens start before this place in the text."""
        if place in self._cuts:
            return self._cuts[place]
        return bisect_left(self._offsets, (len(self._readable(self.text[:place])), 0))

    def length_of(self, prompt: str) -> int:
        """In tokens. A start of this text need not be encoded again."""
        if self.text.startswith(prompt):
            return self.ids_before(len(prompt))
        return len(self._vocabulary.encode(self._readable(prompt)))

    def _ends_as_alone(self, place: int) -> bool:
        """Whether the text up to this place ends in the token that it would if nothing followed."""
        last = self.ids_before(place) - 1
        if place in self._cuts or last < 0:
            return True
        before = self._readable(self.text[:place])
        _, token_end = self._offsets[last]
        if token_end > len(before):
            return False
        # GPT-2 splits a run of white space before a word, and not at the end of a text.
        return not before[-2:].isspace() or self._vocabulary.encode(before[-64:]).ids[-1] == self.ids[last]

    def _readable(self, text: str) -> str:
        return unescape(text) if self._parse_special else text


class _Labeller:
    """Labels one chat. It works on escaped text, in which only the template's tokens can end a reply."""

    def __init__(
        self, tokenizer: Tokenizer, messages: list[Message], variables: Variables, parse_special: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = tokenizer.vocabulary
        self._template = tokenizer.template(variables["tools"])
        self._format = tokenizer.chat_format
        if self._format.opener != "<think>":
            messages = [_with_reasoning_apart(message) for message in messages]
        self._messages: list[Message] = tokenizer.vocabulary.escape(messages)
        self._variables = variables
        self._parse_special = parse_special
        self._chat = LabelledChat()
        if not self._template.answer_ends:
            raise ValueError("this model's chat template does not end a reply with a special token")
        self._turn_end = re.compile("|".join(map(re.escape, self._template.turn_ends)))

    def label(self, replies: list[int], max_length: int | None) -> LabelledChat:
        text = self._template.render(self._messages, self._variables)
        whole = _Transcript(self._vocabulary, text, self._parse_special)
        token = first_escaped(text)
        if token and not self._parse_special:
            self._chat.note(f"with {token!r} trained as plain text; --parse-special-tokens reads it as the token")

        # Going backwards, a reply joins the transcript that holds the later ones if its prompt is still there.
        transcripts = [whole]
        for index, prompt in reversed(self._prompts(replies, whole, max_length).items()):
            span = self._find_reply(transcripts[-1].text, prompt, index)
            if span is None or self._drops_thoughts(transcripts[-1], span, index) or not transcripts[-1].learn(span):
                text = prompt + self._text_as_last_reply(index)
                span = self._find_reply(text, prompt, index)
                if span is None:
                    raise ValueError("this model's chat template alters or drops a reply, so it cannot be learnt")
                transcripts.append(_Transcript(self._vocabulary, text, self._parse_special, cuts=span))
                transcripts[-1].learn(span)
            self._review(self._messages[index], transcripts[-1], span)

        used = [transcript for transcript in reversed(transcripts) if any(transcript.learnt)]
        self._chat.sequences = [LabelledIds(transcript.ids, transcript.learnt) for transcript in used]
        return self._chat

    def _prompts(self, replies: list[int], whole: _Transcript, max_length: int | None) -> dict[int, str]:
        """What generation would give the model before each reply, as far as `max_length` leaves room."""
        prompts: dict[int, str] = {}
        for index in replies:
            if index == 0:
                self._chat.note("whose first message is the assistant's: it has no prompt, so it is not learnt")
                continue
            prompt = self._template.render(self._messages[:index], self._variables, add_generation_prompt=True)
            if prompts and max_length and len(whole.ids) > max_length and whole.length_of(prompt) >= max_length:
                self._chat.cut = True
                break
            prompts[index] = prompt
        return prompts

    def _find_reply(self, text: str, prompt: str, index: int) -> _Span | None:
        """Where a message lies in `text`, if that has the prompt, then all the message says, then a turn's end."""
        message = self._messages[index]
        if not text.startswith(prompt):
            return None
        analysis = _ANALYSIS.match(text, len(prompt))
        end = self._turn_end.search(text, analysis.end() if analysis else len(prompt))
        if end is None:
            return None
        reply = text[len(prompt) : end.start()]
        opener, closer = self._format.opener, self._format.closer
        if self._format.left_open(prompt) and (closer not in reply or reply.lstrip().startswith(opener)):
            return None
        if self._lacks_reasoning(message, prompt, reply) or any(token in reply for token in self._format.other_turns):
            return None
        if "tool_calls" in message:
            said = [call["function"]["name"] for call in message["tool_calls"]]
            reply = reply.rstrip().removesuffix(message["content"].strip())  # a preamble that stands apart is no call
        else:
            said = [message["content"].rpartition("</think>")[2].strip()]
        if not all(part in reply for part in said):
            return None
        skipped = re.match(self._format.no_reasoning, reply)  # learning that would teach a model never to reason
        if skipped and not re.match(r"\s*(<think>)?\s*</think>", message["content"]):  # unless the data spells it out
            return _Span(len(prompt), len(prompt) + skipped.end(), end.end())
        return _Span(len(prompt), len(prompt), end.end())

    def _drops_thoughts(self, transcript: _Transcript, span: _Span, index: int) -> bool:
        """Whether the template writes this reply's reasoning only while the reply is the last, as Qwen3's does."""
        missing = _missing_thoughts(self._messages[index], transcript.text[span.start : span.end])
        return bool(missing) and missing != _missing_thoughts(self._messages[index], self._text_as_last_reply(index))

    def _lacks_reasoning(self, message: Message, prompt: str, reply: str) -> bool:
        """Whether the model would write this message's reasoning, and the template never does, as Gemma 4's."""
        if "reasoning" not in message or self._format.closer in reply or prompt.rstrip().endswith(self._format.closer):
            return False
        return not self._template.writes_reasoning and self._template.may_reason(self._variables)

    def _text_as_last_reply(self, index: int) -> str:
        """What follows a reply's prompt when the chat ends with that reply.

        The turns before it may be written differently then, so both are cut at a mark in the previous message.
        """
        message = self._messages[index]
        history = [*self._messages[: index - 1], self._messages[index - 1] | {"content": MARK}]
        prompt = self._template.render(history, self._variables, add_generation_prompt=True).rpartition(MARK)[2]
        text = self._template.render([*history, message], self._variables).rpartition(MARK)[2]

        reply = text.removeprefix(prompt) if text.startswith(prompt) else self._after_header(text, prompt)
        if self._format.left_open(prompt):
            reply = _after_opened_tag(self._format, message, reply)
        elif self._lacks_reasoning(message, prompt, reply):
            reply = self._with_reasoning(message, reply)
        if not self._turn_end.search(reply):  # some templates leave the last turn open
            reply += ("tool_calls" in message and self._template.call_end) or self._template.answer_ends[0]
        return reply

    def _with_reasoning(self, message: Message, reply: str) -> str:
        tags = self._format
        answer = message["content"]
        if tags.before_answer and "tool_calls" not in message:
            reply = reply.replace(answer, tags.before_answer + answer + tags.after_answer, 1)
        return tags.write_reasoning(message["reasoning"]) + tags.gap + reply

    def _after_header(self, text: str, prompt: str) -> str:
        """What follows the reply's header, which runs from the prompt's last special token to what it pre-fills."""
        prompt = prompt.removesuffix(self._template.prefill(self._variables))
        tokens = list(self._vocabulary.special_pattern.finditer(prompt))
        header = prompt[tokens[-1].start() :] if tokens else prompt
        if not header or header not in text:
            raise ValueError("this model's chat template opens a reply in one way in a prompt, and another in a chat")
        return text[text.index(header) + len(header) :]

    def _review(self, message: Message, transcript: _Transcript, span: _Span) -> None:
        """Refuse or note whatever keeps a reply from being learnt in full."""
        if "tool_calls" in message:
            self._review_calls(message, transcript, span)
        self._chat.lost_reasoning |= bool(_missing_thoughts(message, transcript.text[span.start : span.end]))
        if "reasoning" in message and self._template.thinks and not self._template.may_reason(self._variables):
            self._chat.note("with reasoning, though the prompt turns that off: give --thinking on")

        skipped = transcript.text[span.prompt_end : span.start].strip()
        if skipped and self._template.reads("enable_thinking"):
            self._chat.note("with a reply that has no reasoning: it is learnt as under --thinking off")
        elif skipped:
            self._chat.note(
                f"with a reply that has no reasoning: {skipped} is not learnt, so the model may still reason"
            )

    def _review_calls(self, message: Message, transcript: _Transcript, span: _Span) -> None:
        for function in (call["function"] for call in message["tool_calls"]):
            if INVALID_JSON in function["arguments"]:
                raise ValueError(f"the arguments of the call to {function['name']} are not a valid JSON object")
        if not self._template.call_end:
            raise ValueError("this model's chat template does not end a tool call with a token that stops generation")
        start = transcript.ids_before(span.prompt_end)
        stop_token = transcript.ids_before(span.end) - 1
        reader = ReplyReader(self._tokenizer, transcript.ids[:start], tools=self._variables["tools"] or True)
        for token_id in transcript.ids[start:stop_token]:
            reader.feed(token_id)
        if len(reader.reply("stop").tool_calls) != len(message["tool_calls"]):
            self._chat.note("with a tool call in a form that generation returns as text, and not as a call")


def _missing_thoughts(message: Message, reply: str) -> list[str]:
    """The message's reasoning, and any text before its calls, as far as the written reply lacks them."""
    before, closer, said = message["content"].strip().rpartition("</think>")
    thoughts = [*_THOUGHT.findall(before + closer), message.get("reasoning", "")]
    said = said.strip()
    if "tool_calls" in message:
        thoughts.append(said)
    elif said:
        reply = reply.rpartition(said)[0]  # a short thought may recur in the answer
    return [thought for thought in thoughts if thought.strip() not in reply]


def _with_reasoning_apart(message: Message) -> Message:
    """Data often has its reasoning in <think> tags, which a model with tags of its own should not learn."""
    thought = _THOUGHT.match(message["content"].lstrip())
    if message["role"] != "assistant" or "reasoning" in message or not thought:
        return message
    answer = message["content"].lstrip()[thought.end() :].lstrip("\n")
    return message | {"content": answer} | ({"reasoning": thought[1].strip()} if thought[1].strip() else {})


def _after_opened_tag(tags: ChatFormat, message: Message, reply: str) -> str:
    """A reply for a prompt that has opened the reasoning, which a template may cut from finished turns."""
    if reply.lstrip().startswith(tags.opener):
        return reply.lstrip().removeprefix(tags.opener).lstrip("\n")
    reply = reply.removeprefix(tags.closer)  # DeepSeek's templates leave that much
    if tags.closer in reply:
        return reply
    thought = message["content"].rpartition("</think>")[0].lstrip().removeprefix("<think>")
    reasoning = message.get("reasoning", thought).strip("\n")
    return reasoning + tags.margin + tags.closer + 2 * tags.gap + reply.lstrip("\n")
