"""Reads generated ids, one at a time, into answer, reasoning and tool calls."""

import codecs
import re
from collections.abc import Collection, Sequence
from typing import Literal

from . import calls
from .call_preview import CallPreview
from .calls import CallForm, UnfinishedCallError
from .chat_formats import REASONING_TOKENS
from .markup import prompt_end
from .messages import ToolCall, Tools
from .reply import Finish, Kind, Piece, Reply
from .tokenizer import Tokenizer

# "start" waits for enough text to tell what follows. A "header" names a channel. A "call" is gathered, then parsed.
_State = Literal["start", "header", "reasoning", "answer", "call"]

_LONGEST_START = 16  # characters that are held back to tell how a message starts
_CHUNK = 256  # characters that are searched for tags at once
_MOST_REREADS = 256  # of calls, in one reply; each costs the call's length


class ReplyReader:
    """Feed it every generated id but the stop token, then close it. Each id costs the same, however long the reply.

    `raw` leaves all markup in the answer. With `tools`, or True, it looks for tool calls; one that does not parse stays
    in the answer, unless the reply was cut off in it. `begun` is the start of the reply, where the prompt ends with
    that. `preview_calls` gives a call's name and arguments as they are written. Generation should end once `stopped`
    is true.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        stop: Sequence[str] | None = (),
        raw: bool = False,
        tools: Tools | bool | None = None,
        begun: str = "",
        preview_calls: bool = False,
    ) -> None:
        stops = [stop] if isinstance(stop, str) else list(stop or ())
        if "" in stops:
            raise ValueError("a stop string cannot be empty")
        self.options = {"stop": stops, "raw": raw, "tools": tools, "begun": begun}  # that decide where a reply ends
        self.stopped = False
        self.stop_string = ""  # that ended the answer, if one did
        self.reasoning_tokens = 0
        self._tokenizer = tokenizer
        self._raw = raw
        self._format = tokenizer.chat_format
        self._channels = not raw and self._format.has_channels
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

        self._finds_calls = bool(tools) and not raw
        self._schemas = {} if isinstance(tools, bool) else calls.schemas_of(tools)
        in_text = self._finds_calls and not self._channels
        self._finds_bare_calls = in_text and tokenizer.token_id("<tool_call>") is None
        forms = list(calls.TAGGED_FORMS) if in_text else []
        if self._finds_bare_calls:
            forms += calls.untagged_forms(self._schemas)
        self._forms = {form.opener: form for form in forms}

        self._state: _State = "answer" if raw else "start"
        self._form = calls.BARE_JSON  # of the call being gathered
        self._gathered: list[str] = []  # the header or call so far
        self._begun_length = 0  # of that call: the characters that the caller wrote
        self._rereads = 0
        self._previews_calls = False
        self._preview: CallPreview | None = None  # of that call
        # A call in the reasoning is a draft if anything follows it, and is meant if the reply ends there.
        self._is_drafting = False
        self._draft: list[str] = []
        self._drafted: list[ToolCall] = []
        self._unread = ""  # may be the start of a tag
        self._held = ""  # answer that may be the start of a stop string
        self._layout = ""  # the white space that is skipped, just after a tag
        self._drops_prefix_space = False
        self._may_reason = True  # only the start of a reply opens reasoning, so an answer can speak of <think>
        self._answer_closers: list[str] = []  # of a tag that has opened the answer
        self._is_final = True  # whether the end of this message is the end of the reply
        self._stops: list[str] = []
        self._ids: list[int] = []
        self._pieces: list[Piece] = []
        self._kinds: set[Kind] = set()  # of those with text

        if not raw:
            self._read_prompt(prompt_end(tokenizer, prompt_ids), begun)
        self._stops = stops
        self._previews_calls = preview_calls

    def feed(self, token_id: int) -> list[Piece]:
        """The pieces that this id completes."""
        if self.stopped:
            return []
        known = len(self._pieces)
        self._ids.append(token_id)
        data = self._tokenizer.token_bytes(token_id)
        if self._drops_prefix_space:
            data = data.removeprefix(b" ")
            self._drops_prefix_space = False
        if self._raw or not self._tokenizer.is_special(token_id):
            self._read(self._utf8.decode(data))
        else:
            self._read_special(data.decode())
        self.reasoning_tokens += self._state == "reasoning"
        return self._pieces[known:]

    def close(self, finish: str = "stop") -> list[Piece]:
        """The pieces that were held back. Any other `finish` means that the reply was cut off."""
        known = len(self._pieces)
        self._end_message(is_cut=finish != "stop")
        if finish == "stop" and self._drafted:
            self._emit_calls(self._drafted)
            self._draft = []
        self._release_draft()
        self._release_held()
        return self._pieces[known:]

    def reply(self, finish: Finish) -> Reply:
        self.close(finish)
        text = "".join(piece.text for piece in self._pieces if piece.kind == "answer")
        reasoning = "".join(piece.text for piece in self._pieces if piece.kind == "reasoning")
        tool_calls = [piece.call for piece in self._pieces if piece.call]
        return Reply(text.rstrip() if tool_calls else text, reasoning.strip(), tool_calls, finish, self._ids)

    def _read_prompt(self, end: str, begun: str) -> None:
        """Take up the state in which the prompt leaves the reply."""
        if begun:
            self._read(begun)
            self._pieces.clear()
            self._kinds.clear()
            self._draft = []
            if self._state == "call":
                self._begun_length = sum(map(len, self._gathered)) + len(self._unread)
            else:
                self._unread = ""  # the caller has it already
        elif self._format.left_open(end):
            self._enter("reasoning")
        elif self._channels and end.endswith("<|message|>"):
            self._open_channel(end.rpartition("<|start|>")[2])
        else:
            self._drops_prefix_space = self._tokenizer.vocabulary.adds_prefix_space and not end[-1:].isspace()

    def _read_special(self, token: str) -> None:
        """Most special tokens are no part of a reply's text."""
        if self._channels:
            self._read_channel_token(token)
        elif token == "<|python_tag|>" and self._finds_calls and self._state != "reasoning":
            self._end_message()
            self._open_call(calls.PYTHON_TAG)
        elif token in REASONING_TOKENS or calls.CALL_TAGS.fullmatch(token):
            self._read(token)

    def _read(self, whole: str) -> None:
        for start in range(0, len(whole), _CHUNK):
            text = self._unread + whole[start : start + _CHUNK]
            self._unread = ""
            while text:
                if self._layout:
                    text = self._skip_layout(text)
                text = self._read_start(text) if self._state == "start" else self._read_to_tag(text)

    def _skip_layout(self, text: str) -> str:
        """Spaces after a tag and then newlines are layout. The next line's indent is not."""
        text = text.lstrip(self._layout)
        if text.startswith("\n"):
            self._layout = "\n"
            text = text.lstrip("\n")
        if text:
            self._layout = ""
        return text

    def _read_start(self, text: str) -> str:
        """Decide what a message opens with. Returns the text that is left to read."""
        opening = text.lstrip()
        opener = "to=" if self._channels else self._format.opener
        if self._may_reason and opening.startswith(opener):
            self._enter("header" if self._channels else "reasoning")
            return opening.removeprefix(self._format.opener)
        if not self._may_reason and self._format.before_answer:
            opener = self._format.before_answer
            if opening.startswith(opener):
                self._answer_closers = [self._format.after_answer]
                self._enter("answer")
                return opening.removeprefix(opener)
        fence = calls.FENCED_JSON.opener
        if self._forms and opening.startswith(fence):
            self._open_call(calls.FENCED_JSON)
            self._gathered.insert(0, text.removesuffix(opening))
            return opening.removeprefix(fence)
        may_be_list = self._finds_bare_calls and opening.rstrip() == "["
        may_be_call = may_be_list or (self._forms and fence.startswith(opening))
        longest = max(_LONGEST_START, len(opener))
        if (opener.startswith(opening) or may_be_call) and len(text) < longest:
            self._unread = text
            return ""
        if self._finds_bare_calls and re.match(r"(\[\s*)?\{", opening):
            self._open_call(calls.BARE_JSON)
        else:
            self._state = "answer"
        return text

    def _read_to_tag(self, text: str) -> str:
        """Read up to and including the first tag that means something here. Returns the text that is left."""
        tags = self._awaited_tags()
        before, tag, after = _partition(text, tags)
        if not tag:
            certain, self._unread = _hold_back(text, tags)
            self._take(certain)
            return ""
        self._take(before)
        if tag == self._format.closer:
            self._draft += self._gathered
            self._release_draft()
            self._is_drafting = self._may_reason = False
            self._enter("start")
        elif self._state == "call":
            after = self._end_call(tag) + after
        elif tag in self._forms:
            self._open_call(self._forms[tag])
        elif self._drafted:
            self._draft.append(tag)
        return after

    def _awaited_tags(self) -> Collection[str]:
        if self._state == "call":
            closers = [self._form.closer, self._format.closer if self._is_drafting else ""]
            return [closer for closer in closers if closer]
        if self._state == "reasoning" and not self._channels:
            return [self._format.closer, *self._forms, *(calls.STRAY_CLOSERS if self._drafted else ())]
        if self._state != "answer":
            return []
        follows_call = self._pieces and self._pieces[-1].call
        return [*self._forms, *self._answer_closers, *(calls.STRAY_CLOSERS if follows_call else ())]

    def _read_channel_token(self, token: str) -> None:
        """Channels: `<|start|>` role `<|channel|>` name `<|message|>` text `<|end|>`, with `to=` in a call's header."""
        if self._state == "header" and token == "<|message|>":
            self._open_channel("".join(self._gathered))
        elif self._state == "header":
            self._gathered.append(token)
        elif token == "<|end|>" and self._is_final:  # so a chat's earlier answers end, and training teaches it
            self.close()
            self.stopped = True
        elif token in ("<|start|>", "<|channel|>", "<|end|>"):
            self._end_message()
            self._state = "start" if token == "<|end|>" else "header"

    def _open_channel(self, header: str) -> None:
        """Analysis is reasoning. Commentary with no recipient is a preamble, which is meant for the user."""
        self._gathered = []
        addressed = re.search(r"to=(?!assistant\b)([^\s<]+)", header)
        self._is_final = not addressed and not re.search("analysis|commentary", header)
        if addressed and self._finds_calls:
            self._open_call(calls.addressed_to(addressed[1]))
            return
        self._state = "reasoning" if "analysis" in header else "answer"
        if self._state in self._kinds or (self._state == "answer" and self._held):
            self._take("\n\n")

    def _end_message(self, *, is_cut: bool = False) -> None:
        rest = self._utf8.decode(b"", final=True)
        while True:
            self._take(self._unread + rest)
            self._unread = rest = ""
            if self._state != "call":
                break
            self._read(self._end_call("", is_cut=is_cut))
        self._gathered = []

    def _open_call(self, form: CallForm) -> None:
        self._is_drafting = self._state == "reasoning" and not self._channels
        self._state = "call"
        self._form = form
        self._begun_length = 0
        self._gathered = []
        previews = self._previews_calls and not self._is_drafting
        self._preview = CallPreview(self._schemas, form.recipient) if previews else None
        self._gather(form.opener)

    def _gather(self, text: str) -> None:
        self._gathered.append(text)
        if self._preview is None:
            return
        was_named = bool(self._preview.name)
        arguments = self._preview.feed(text)
        if self._preview.name and not was_named:
            self._release_held()
            self._emit(self._preview.name, "tool_name")
        self._emit(arguments, "arguments")

    def _end_call(self, closer: str, *, is_cut: bool = False) -> str:
        """Parse what was gathered. Returns any remark that followed the calls, to be read again."""
        text = "".join(self._gathered)
        found: list[ToolCall] = []
        remark = ""
        try:
            if not (is_cut and self._form.closer) and self._rereads < _MOST_REREADS:
                found, remark = calls.read_calls(self._form, text, self._schemas)
        except ValueError as error:
            if closer and isinstance(error, UnfinishedCallError):
                self._rereads += 1
                self._gather(closer)
                return ""
        self._preview = None
        self._rereads += bool(remark)
        self._gathered = []
        if self._is_drafting:
            self._state = "reasoning"
            self._draft.append((text + closer)[self._begun_length :])
            self._drafted += found
            if remark or not found:
                self._release_draft()
            return ""
        if found:
            self._enter("answer")
            self._emit_calls(found)
            return remark
        self._state = "answer"
        may_be_answer = self._form in (calls.BARE_JSON, calls.FENCED_JSON) or self._form.opener.startswith("[{")
        if not is_cut or (may_be_answer and not calls.starts_a_call(text, self._schemas)):
            self._take((text + closer)[self._begun_length :])
        return ""

    def _emit_calls(self, found: list[ToolCall]) -> None:
        if not self.stopped:
            self._release_held()
            self._pieces += [Piece("", "tool_call", call) for call in found]

    def _release_draft(self) -> None:
        self._emit("".join(self._draft), "reasoning")
        self._draft = []
        self._drafted = []

    def _enter(self, state: _State) -> None:
        self._state = state
        self._gathered = []
        self._layout = " "

    def _take(self, text: str) -> None:
        """Send text that holds no tag to where the state says it belongs."""
        if self.stopped:
            return
        if self._state == "reasoning" and self._drafted and not text.strip():
            self._draft.append(text)
        elif self._state == "reasoning":
            self._release_draft()
            self._emit(text, "reasoning")
        elif self._state in ("start", "answer"):
            self._take_answer(self._held + text)
        else:
            self._gather(text)

    def _take_answer(self, text: str) -> None:
        answer, stop, _ = _partition(text, self._stops)
        self.stopped = bool(stop)
        self.stop_string = stop
        self._held = ""
        if not stop:
            answer, self._held = _hold_back(text, self._stops)
        self._emit(answer, "answer")

    def _release_held(self) -> None:
        self._emit(self._held, "answer")
        self._held = ""

    def _emit(self, text: str, kind: Kind) -> None:
        if text:
            self._pieces.append(Piece(text, kind))
            self._kinds.add(kind)


def _partition(text: str, strings: Collection[str]) -> tuple[str, str, str]:
    """`str.partition`, at whichever of `strings` comes first."""
    present = [string for string in strings if string in text]
    return text.partition(min(present, key=text.index)) if present else (text, "", "")


def _hold_back(text: str, strings: Collection[str]) -> tuple[str, str]:
    """Split off the longest end of `text` with which one of `strings` starts."""
    strings = [string for string in strings if string[0] in text]  # each tool may bring two
    longest = max(map(len, strings), default=0)
    for start in range(max(len(text) - longest, 0), len(text)):
        end = text[start:]
        if any(string.startswith(end) for string in strings):
            return text[:start], end
    return text, ""
