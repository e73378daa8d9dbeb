"""The grammar of a whole reply, in llguidance's dialect of Lark: any reasoning, then an answer or calls of tools."""

import itertools
import json
from collections.abc import Mapping, Sequence

from ..text import Tokenizer, reply_markup
from ..text.chat_formats import REASONING_TOKENS
from ..text.markup import Markup
from ..text.messages import Tools

PROSE = "PROSE"  # the rule of an answer that is left free
_ANY_TEXT = "/(?s:.*)/"
_TAGS = [tag.encode() for tag in (*REASONING_TOKENS, "<tool_call>", "</tool_call>")]


def is_marker(tokenizer: Tokenizer, token: int) -> bool:
    """A token that no text spells. Tags are read as text, even by a tokenizer in which they are special."""
    return tokenizer.is_special(token) and tokenizer.token_bytes(token) not in _TAGS


def reply_grammar(
    tokenizer: Tokenizer,
    prompt_ids: Sequence[int],
    answer: str | None,
    tools: Tools | None,
    arguments: Mapping[str, str],
    parallel: bool,
) -> str:
    """`answer` is a rule or PROSE; without one, the reply must call a tool. `arguments` has a rule for each tool."""
    markup = reply_markup(tokenizer, prompt_ids, tools)
    if tokenizer.chat_format.has_channels:
        return _harmony_grammar(tokenizer, markup, answer, arguments)
    return _tagged_grammar(tokenizer, markup, answer, arguments, parallel)


def _tagged_grammar(
    tokenizer: Tokenizer, markup: Markup, answer: str | None, arguments: Mapping[str, str], parallel: bool
) -> str:
    """Reasoning lies between tags, and a call is written as the chat template writes one."""
    rules = [f"thought[lazy]: {_ANY_TEXT} {_literal(markup.reasoning_end)}", r"GAP: /\n{1,2}/"]
    if markup.in_reasoning:
        reasoning = "thought GAP?"
    elif markup.reasoning_start:
        reasoning = f"({_literal(markup.reasoning_start)} thought GAP?)?"
    else:
        reasoning = ""

    endings = [answer] if answer else []
    if arguments:
        tag = "<tool_call>" if markup.before_name.startswith("<tool_call>") else ""
        before_name = _marked(tokenizer, markup.before_name.removeprefix(tag))
        before_arguments = _marked(tokenizer, markup.before_arguments)
        named = " | ".join(f"{_literal(name)} {before_arguments} {value}" for name, value in arguments.items())
        rules.append(f"call: {before_name} ({named}) {_marked(tokenizer, markup.after_arguments)}")
        if tag:  # it can open a call after prose, and after another call
            rules.append(f"lead[lazy]: {PROSE} {_literal(tag)}")
            opening = "lead" if answer == PROSE else _literal(tag)
            endings.append(rf'{opening} call ("\n{tag}" call)*' if parallel else f"{opening} call")
        else:
            endings.append("call+" if parallel and markup.calls_adjoin else "call")
        # What begins as reasoning or as a call must go on as one.
        openers = [markup.reasoning_start, "" if tag else markup.before_name.split(" ")[0]]
        exclusions = [rf"~(/\s*/ {_literal(opener)} {_ANY_TEXT})" for opener in openers if opener]
        rules.append(f"{PROSE}: {' & '.join([_ANY_TEXT, *exclusions])}")
    return "\n".join([f"start: {reasoning} ({' | '.join(endings)})", *rules])


def _harmony_grammar(tokenizer: Tokenizer, markup: Markup, answer: str | None, arguments: Mapping[str, str]) -> str:
    """gpt-oss writes messages to channels: reasoning to "analysis", a call to "commentary", the answer to "final"."""
    prose = f"{PROSE}: {_ANY_TEXT}"
    if not markup.answer_start:  # the prompt has opened the answer
        if answer is None:
            raise ValueError("tool_choice cannot require a call of this model while its reasoning is off")
        return f"start: {answer}\n{prose}"

    channel, constrain, message = (_marked(tokenizer, f"<|{name}|>") for name in ("channel", "constrain", "message"))
    endings = [f'{channel} "final" (" " {constrain} "json")? {message} {answer}'] if answer else []
    for name, value in arguments.items():
        recipient = _literal(f" to=functions.{name}")
        header = f'({channel} "commentary" {recipient} | {recipient} {channel} "commentary")'
        endings.append(f'{header} " " {constrain}? "json" {message} {value}')
    thought = f"{PROSE} {_marked(tokenizer, markup.reasoning_end)}"
    reasoning = thought if markup.in_reasoning else f"({_marked(tokenizer, markup.reasoning_start)} {thought})?"
    return f"start: {reasoning} ({' | '.join(endings)})\n{prose}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _marked(tokenizer: Tokenizer, markup: str) -> str:
    """The rule for a piece of markup: its markers by id, and what lies between them as text."""
    parts = []
    tokens = tokenizer.vocabulary.encode_continuation(markup)
    for are_markers, run in itertools.groupby(tokens, lambda token: is_marker(tokenizer, token)):
        if are_markers:
            parts += [f"<[{token}]>" for token in run]
        else:
            parts.append(_literal(b"".join(map(tokenizer.token_bytes, run)).decode()))
    return " ".join(parts)
