"""Rewrites a chat into an order that its template takes, with all of its text.

OpenAI's API allows system messages anywhere, two turns in a row from one side, and any number of calls with text
beside them. Many templates refuse such chats, or silently leave a part out. Each repair here removes one such
feature, and comes with small chats that have it. It is used only on a template that fails one of those chats, so
whatever a template does take is written as its makers meant.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import count, pairwise, takewhile
from typing import NamedTuple

from .chat_formats import tagged_json
from .messages import Message, tool_call

Chat = list[Message]

# The parts of the small chats with which a template is probed.
SYSTEM = {"role": "system", "content": "Rules."}
QUESTION = {"role": "user", "content": "Question?"}
ANSWER = {"role": "assistant", "content": "Answer!"}
DATA = {"key": "value"}
CALL = tool_call("first_call", DATA) | {"id": "call00001"}  # some templates insist on an id of nine characters
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "first_call", "tool_call_id": "call00001", "content": "Result."}
_MORE_RULES = SYSTEM | {"content": "More."}
_TWO_CALLS = CALLING | {"tool_calls": [CALL, tool_call("second_call", DATA) | {"id": "call00002"}]}
_PREAMBLE = CALLING | {"content": "Preamble."}
_THOUGHT = {"reasoning": "Reasoning."}

NEXT_REPLY = {"role": "assistant", "content": "\ufdd5"}  # ends a prompt's chat while that is repaired
_NO_QUESTION = {"role": "user", "content": ""}
_NO_ANSWER = {"role": "assistant", "content": " "}  # Mistral's templates refuse an empty one


class Repair(NamedTuple):
    apply: Callable[[Chat], Chat]
    probes: list[Chat]
    requires: Sequence[Message] = (QUESTION, ANSWER, QUESTION)  # it cannot help a template that fails this


def results_in_order(chat: Chat) -> Chat:
    """Most templates match results to calls by their order, and a client may send them in any."""
    ordered = []
    for message, results in _with_results(chat):
        places = {call.get("id"): place for place, call in enumerate(message.get("tool_calls", ()))}
        if all(result.get("tool_call_id") in places for result in results):
            results.sort(key=lambda result: places[result.get("tool_call_id")])
        ordered += [message, *results]
    return ordered


def with_call_ids(messages: list[Message], *, nine_characters: bool) -> list[Message]:
    """Calls with no usable id are numbered. Results are in the order of their calls, unless they name one."""
    numbers = count(1)
    written: dict[str | None, str] = {}  # from each id as it was given
    open_calls: deque[str] = deque()
    messages = [dict(message) for message in messages]
    for message in messages:
        if "tool_calls" in message:
            message["tool_calls"] = [dict(call) for call in message["tool_calls"]]
            open_calls.clear()
            for call in message["tool_calls"]:
                given = call.get("id", "")
                if not given or (nine_characters and not (len(given) == 9 and given.isalnum())):
                    call["id"] = f"call{next(numbers):05}"
                written[given] = call["id"]
                open_calls.append(call["id"])
        elif message["role"] == "tool" and open_calls:
            message["tool_call_id"] = written.get(message.get("tool_call_id"), open_calls.popleft())
    return messages


def _with_results(chat: Chat) -> Iterator[tuple[Message, Chat]]:
    """Each message, with the results that follow its calls."""
    start = 0
    while start < len(chat):
        following = chat[start + 1 : start + 1 + len(chat[start].get("tool_calls", ()))]
        results = list(takewhile(lambda message: message["role"] == "tool", following))
        yield chat[start], results
        start += 1 + len(results)


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _from_user(message: Message) -> Message:
    text = message["content"]
    if message["role"] == "tool":
        text = f"<tool_response>\n{text}\n</tool_response>"
    return {"role": "user", "content": text}


def _calls_as_text(chat: Chat) -> Chat:
    repaired = []
    for message, results in _with_results(chat):
        if calls := message.get("tool_calls"):
            text = _joined(message["content"], tagged_json([call["function"] for call in calls]))
            message = _without(message, "tool_calls") | {"content": text}
        repaired.append(message)
        repaired += map(_from_user, results)
    return repaired


def _stray_results_from_user(chat: Chat) -> Chat:
    repaired = []
    for message, results in _with_results(chat):
        repaired += [_from_user(message) if message["role"] == "tool" else message, *results]
    return repaired


def _one_call_each(chat: Chat) -> Chat:
    """Each call is followed by its own result."""
    repaired = []
    for message, results in _with_results(chat):
        *earlier, last = message.get("tool_calls") or [None]
        for place, call in enumerate(earlier):
            repaired += [message | {"tool_calls": [call]}, *results[place : place + 1]]
            message = _without(message, "reasoning") | {"content": ""}
        repaired += [message | {"tool_calls": [last]} if earlier else message, *results[len(earlier) :]]
    return repaired


def _has_preamble(message: Message) -> bool:
    return "tool_calls" in message and bool(message["content"].strip())


def _preambles_as_reasoning(chat: Chat) -> Chat:
    """For gpt-oss and Gemma 4, which have room for one text before a call, and only while its turn lasts."""
    repaired = list(chat)
    for index, message in reversed(list(enumerate(chat))):
        if message != NEXT_REPLY and message["role"] != "tool" and "tool_calls" not in message:
            break
        if _has_preamble(message) and (index < len(chat) - 1 or "reasoning" in message):
            reasoning = _joined(message.get("reasoning", ""), message["content"])
            repaired[index] = message | {"content": "", "reasoning": reasoning}
    return repaired


def _preambles_apart(chat: Chat) -> Chat:
    """What was said before a call becomes a message of its own. The last is a reply to be learnt, and stays whole."""
    repaired = []
    for message in chat[:-1]:
        if _has_preamble(message):
            repaired.append(_without(message, "tool_calls", "reasoning"))
            message = message | {"content": ""}
        repaired.append(message)
    return [*repaired, chat[-1]]


def _opening(chat: Chat) -> tuple[Chat, Chat]:
    """The system messages at the start, and the rest."""
    opening = list(takewhile(lambda message: message["role"] == "system", chat))
    return opening, chat[len(opening) :]


def _as_one(messages: Chat) -> Message:
    first, *others = messages
    return first | {"content": _joined(*(message["content"] for message in messages))} if others else first


def _one_opening_system(chat: Chat) -> Chat:
    opening, rest = _opening(chat)
    return [_as_one(opening), *rest] if opening else chat


def _later_systems_from_user(chat: Chat) -> Chat:
    opening, rest = _opening(chat)
    return opening + [_from_user(message) if message["role"] == "system" else message for message in rest]


def _user_first(chat: Chat) -> Chat:
    opening, rest = _opening(chat)
    return chat if rest and rest[0]["role"] == "user" else [*opening, _NO_QUESTION, *rest]


def _some_user(chat: Chat) -> Chat:
    """Qwen3.5's template does not count a user's message that only holds a result."""
    opening, rest = _opening(chat)
    asks = (each["role"] == "user" and not each["content"].lstrip().startswith("<tool_response>") for each in rest)
    return chat if any(asks) else [*opening, _NO_QUESTION, *rest]


def _alternating(chat: Chat) -> Chat:
    """Questions in a row are joined. Replies are not, so that each can be learnt."""
    turns: list[Chat] = [[chat[0]]]
    for before, message in pairwise(chat):
        roles = before["role"], message["role"]
        if roles == ("user", "user"):
            turns[-1].append(message)
            continue
        if message["role"] == "user" and (before["role"] == "tool" or "tool_calls" in before):
            turns.append([_NO_ANSWER])
        elif roles == ("assistant", "assistant") and "tool_calls" not in before:
            turns.append([_NO_QUESTION])
        turns.append([message])
    return [_as_one(turn) for turn in turns]


def _no_empty_answers(chat: Chat) -> Chat:
    def is_empty(message: Message) -> bool:
        return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message

    return [message | _NO_ANSWER if is_empty(message) else message for message in chat]


def _system_in_question(chat: Chat, choose: Callable[[list[int]], int]) -> Chat:
    if chat[0]["role"] != "system":
        return chat
    system, *rest = _user_first(chat)
    index = choose([index for index, message in enumerate(rest) if message["role"] == "user"])
    rest[index] = _from_user(_as_one([system, rest[index]]))
    return rest


ONE_CALL_EACH = Repair(_one_call_each, [[QUESTION, _TWO_CALLS, RESULT]])
# In this order. Each probe gets the repairs before its own.
REPAIRS = (
    Repair(_calls_as_text, [[QUESTION, CALLING, RESULT]]),
    Repair(_stray_results_from_user, [[QUESTION, ANSWER, _without(RESULT, "tool_call_id"), ANSWER, QUESTION]]),
    ONE_CALL_EACH,
    Repair(_preambles_as_reasoning, [[QUESTION, _PREAMBLE | _THOUGHT, RESULT]], [QUESTION, CALLING | _THOUGHT, RESULT]),
    Repair(_preambles_apart, [[QUESTION, _PREAMBLE, RESULT, ANSWER, QUESTION]]),
    Repair(_one_opening_system, [[SYSTEM, _MORE_RULES, QUESTION]]),
    Repair(_later_systems_from_user, [[SYSTEM, QUESTION, ANSWER, _MORE_RULES, QUESTION]]),
    Repair(_user_first, [[ANSWER, QUESTION], [CALLING, RESULT, QUESTION]]),
    Repair(_some_user, [[SYSTEM]]),
    Repair(_alternating, [[QUESTION, QUESTION], [QUESTION, ANSWER, ANSWER, QUESTION]]),
    Repair(_no_empty_answers, [[QUESTION, ANSWER | {"content": ""}, QUESTION]]),
    Repair(lambda chat: _system_in_question(chat, min), [[SYSTEM, QUESTION]]),  # Gemma 2 has no system turn
    Repair(lambda chat: _system_in_question(chat, max), [[SYSTEM, QUESTION, ANSWER]]),  # Mistral Nemo would drop it
)
