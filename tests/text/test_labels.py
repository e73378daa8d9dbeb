"""A model learns each reply after the prompt that it will be given, in full, up to a token that stops it."""

import json
from itertools import groupby, takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fakmodels.text import ReplyReader, Tokenizer, label_chat
from tests.standins import STYLES, TEMPLATES, keep_newlines_together, write_tokenizer

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds", "parameters": PARAMETERS}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}

QWEN3 = (TEMPLATES / "qwen3.jinja").read_text(encoding="utf-8")
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\nBODY{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\nPREFILL{% endif %}"


def chatml(body="{{ m.content }}<|im_end|>\n\n", prefill=""):
    return TURNS.replace("BODY", body) + PROMPT.replace("PREFILL", prefill)


# Habits of published templates, on Qwen3's tokens.
HABITS = {
    "instruct-2507": (TEMPLATES / "qwen3-instruct-2507.jinja").read_text(encoding="utf-8"),
    "opens-think": QWEN3.replace("{{- '<|im_start|>assistant\\n' }}", "{{- '<|im_start|>assistant\\n<think>\\n' }}"),
    "opens-think-and-cuts-it": chatml("{{ m.content.split('</think>')[-1] }}<|im_end|>", "<think>\n"),
    "leaves-last-turn-open": chatml("{{ m.content }}{{ '<|im_end|>' if add_generation_prompt or not loop.last }}"),
    "no-generation-prompt": "{% for m in messages %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content | trim + ' ' + eos_token }}"
    "{% endfor %}",
    "ends-last-question-otherwise": chatml("{{ m.content }}{{ ' ' if m.role == 'user' and loop.last }}<|im_end|>"),
    "moves-text-to-last-turn": chatml("{{ 'Be brief. ' if loop.last and m.role == 'user' }}{{ m.content }}<|im_end|>"),
}
WITH_TOOLS = ("llama3", "qwen2.5", "qwen3", "gpt-oss", "instruct-2507", "opens-think")


@pytest.fixture(scope="module")
def every_tokenizer(tmp_path_factory):
    made = {}
    for name in [*STYLES, *HABITS]:
        folder = tmp_path_factory.mktemp("tokenizer")
        write_tokenizer(folder, "qwen3" if name in HABITS else name)
        if name in HABITS:
            (folder / "chat_template.jinja").write_text(HABITS[name], encoding="utf-8")
        if name != "gemma":
            keep_newlines_together(folder)
        made[name] = Tokenizer(folder)
    return made


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def learnt_runs(tokenizer, labelled):
    runs = []
    for sequence in labelled.sequences:
        groups = groupby(zip(*sequence, strict=True), lambda pair: pair[1])
        runs += [tokenizer.decode(token for token, _ in run) for learnt, run in groups if learnt]
    return runs


def assert_learnt_as_generated(tokenizer, messages, tools=None):
    """The property. Generation's own prompt, stop ids and reader are the judges."""
    labelled = label_chat(tokenizer, messages, tools=tools)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(learnt_runs(tokenizer, labelled)) == len(replies)
    for index in replies:
        prompt = tokenizer.encode_chat(messages[:index], tools=tools)
        candidates = []
        for ids, learnt in labelled.sequences:
            if ids[: len(prompt)] == prompt and any(learnt[len(prompt) :]):
                start = learnt.index(True, len(prompt))
                length = len(list(takewhile(bool, learnt[start:])))
                candidates.append((ids[len(prompt) : start], ids[start : start + length]))
        skipped, said = min(candidates, key=lambda candidate: len(candidate[0]))
        if skipped:
            markup = "".join(tokenizer.decode(skipped).split())
            assert markup in ("<think></think>", "</think>", "<|channel|>final<|message|>")
            assert any("no reasoning" in note for note in labelled.notes)

        reader = ReplyReader(tokenizer, prompt, tools=tools)
        for token in [*skipped, *said[:-1]]:
            assert token not in tokenizer.end_of_turn_ids
            reader.feed(token)
        assert not reader.stopped
        if said[-1] not in tokenizer.end_of_turn_ids:
            reader.feed(said[-1])
            assert reader.stopped

        reply = reader.reply("stop")
        message = messages[index]
        calls = message.get("tool_calls", [])
        assert [call["function"] for call in reply.tool_calls] == [call["function"] for call in calls]
        if not calls:
            assert reply.text.strip() == message["content"].strip()
        if not labelled.lost_reasoning:
            said_in_all = f"{message.get('reasoning', '')} {message['content']}"
            assert f"{reply.reasoning} {reply.text}".split() == said_in_all.split()


WORDS = st.lists(st.sampled_from([" ", "\n", "the", "assistant", "🦙", "<|im_end|>", "<|end|>"]), max_size=3).map(
    "".join
)
TEXTS = st.tuples(WORDS, WORDS).map("x".join)


@st.composite
def chats(draw, with_tools):
    def reply(**keys):
        reasoning = draw(st.sampled_from([{}, {"reasoning": "Hm."}]))
        return {"role": "assistant", **keys, **reasoning}

    messages = []
    for _ in range(draw(st.integers(1, 3))):
        messages.append({"role": "user", "content": draw(TEXTS)})
        for _ in range(draw(st.integers(0, 2)) if with_tools else 0):
            messages += [reply(content="", tool_calls=[CALL]), {"role": "tool", "name": "add", "content": "2"}]
        messages.append(reply(content=draw(TEXTS)))
    return messages


@pytest.mark.parametrize("name", [*STYLES, *HABITS])
@settings(derandomize=True, deadline=None, max_examples=20)
@given(data=st.data())
def test_replies_are_learnt_as_they_are_generated(every_tokenizer, name, data):
    with_tools = name in WITH_TOOLS and data.draw(st.booleans())
    assert_learnt_as_generated(every_tokenizer[name], data.draw(chats(with_tools)), TOOLS if with_tools else None)


@pytest.mark.parametrize(
    ("name", "answer", "expected"),
    [
        ("qwen2.5", "    return 1", "    return 1<|im_end|>"),
        ("qwen2.5", "\nx", "\nx<|im_end|>"),
        ("gpt-oss", "    return 1", "    return 1<|return|>"),
        ("qwen3", "<think>\n\n</think>\n\nx", "<think>\n\n</think>\n\nx<|im_end|>"),
        ("opens-think", "<think>\nHm.\n</think>\n\nx", "Hm.\n</think>\n\nx<|im_end|>"),
        ("opens-think-and-cuts-it", "<think>\nHm.\n</think>\n\nx", "Hm.\n</think>\n\nx<|im_end|>"),
        ("opens-think-and-cuts-it", "x", "x<|im_end|>"),
        ("no-generation-prompt", "<think>Hm.</think>x", " <think>Hm.</think>x <|im_end|>"),
    ],
)
def test_all_of_a_reply_is_learnt(every_tokenizer, name, answer, expected):
    tokenizer = every_tokenizer[name]
    labelled = label_chat(tokenizer, chat("Q", answer))
    assert learnt_runs(tokenizer, labelled) == [expected]
    assert not labelled.lost_reasoning


def test_a_calls_reasoning_stays_before_the_answer_as_it_does_in_the_prompt(every_tokenizer):
    calling = {"role": "assistant", "reasoning": "Hm.", "tool_calls": [CALL]}
    messages = [*chat("Q"), calling, {"role": "tool", "content": "2"}, {"role": "assistant", "content": "Two."}]
    labelled = label_chat(every_tokenizer["gpt-oss"], messages, tools=TOOLS)
    assert (len(labelled.sequences), labelled.lost_reasoning) == (1, False)
    assert learnt_runs(every_tokenizer["gpt-oss"], labelled)[0].startswith("<|channel|>analysis<|message|>Hm.<|end|>")


@pytest.mark.parametrize("name", ["qwen2.5", "opens-think"])
def test_replies_that_are_only_context(every_tokenizer, name):
    tokenizer, messages = every_tokenizer[name], chat("Q", "Wrong.", "Q", "Right.", "Q", "Wrong.")
    labelled = label_chat(tokenizer, messages, learn=[message["content"] == "Right." for message in messages])
    assert learnt_runs(tokenizer, labelled) == ["Right.<|im_end|>"]
    assert label_chat(tokenizer, messages, learn=[False] * 6).sequences == []


def test_a_split_chat_is_cut_and_counted(every_tokenizer):
    tokenizer, messages = every_tokenizer["opens-think"], chat(*"abcdefgh")
    whole = label_chat(tokenizer, messages)
    assert (len(whole.sequences), whole.cut) == (4, False)
    assert any("several examples" in note for note in whole.notes)
    short = label_chat(tokenizer, messages, max_length=len(whole.sequences[1].ids))
    assert (short.sequences, short.cut) == (whole.sequences[:2], True)


@pytest.mark.parametrize("parse", [False, True])
def test_special_strings_in_data(every_tokenizer, parse):
    tokenizer, messages = every_tokenizer["qwen2.5"], chat("a<|endoftext|>", "b<|im_end|>c", "d", "e")
    labelled = label_chat(tokenizer, messages, parse_special_tokens=parse)
    [(ids, _)] = labelled.sequences
    assert ids == tokenizer.encode_chat(messages, add_generation_prompt=False, parse_special_tokens=parse)
    assert (tokenizer.token_id("<|endoftext|>") in ids) == parse
    assert learnt_runs(tokenizer, labelled) == ["b<|im_end|>c<|im_end|>", "e<|im_end|>"]
    said = ["with '<|endoftext|>' trained as plain text; --parse-special-tokens reads it as the token"]
    assert labelled.notes == ([] if parse else said)


def test_switches_reach_the_prompt(every_tokenizer):
    tokenizer, messages = every_tokenizer["qwen3"], chat("Q", "A", "Q", "B")
    labelled = label_chat(tokenizer, messages, variables={"enable_thinking": False})
    for end, (ids, learnt) in zip((1, 3), labelled.sequences, strict=True):
        assert ids[: learnt.index(True)] == tokenizer.encode_chat(messages[:end], thinking=False)


@pytest.mark.parametrize(("name", "thinking"), [("llama3", None), ("qwen3", False)])
def test_a_prompt_that_ends_in_two_newlines_keeps_its_ids_before_a_word(tokenizers, name, thinking):
    """These split as GPT-2 does, for which the two are one token only at the end of a text."""
    tokenizer, messages = tokenizers[name], chat("Q", "A", "Q", "B")
    labelled = label_chat(tokenizer, messages, thinking=thinking)
    for end, (ids, learnt) in zip((1, 3), labelled.sequences, strict=True):
        prompt = tokenizer.encode_chat(messages[:end], thinking=thinking)
        assert tokenizer.decode(prompt[-1:]) == "\n\n"
        assert ids[: learnt.index(True)] == prompt


def test_what_cannot_be_learnt_is_said(tokenizers, tmp_path):
    assert "first message" in label_chat(tokenizers["qwen2.5"], chat("", "Hello.", "Q", "A")[1:]).notes[0]
    write_tokenizer(tmp_path, "qwen3")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({}))
    assert "no EOS" in label_chat(Tokenizer(tmp_path), chat("Q", "A")).notes[0]


def test_a_call_that_generation_cannot_read_is_noted(with_template, tokenizers):
    messages = [*chat("Q"), {"role": "assistant", "tool_calls": [CALL]}]
    own_form = chatml("{{ m.content }}{% for c in m.tool_calls %}RUN {{ c.function.name }}{% endfor %}<|im_end|>")
    assert "returns as text" in label_chat(with_template(own_form), messages).notes[0]
    assert label_chat(tokenizers["qwen2.5"], messages).notes == []


def test_a_template_that_cannot_teach_a_reply_is_refused(with_template):
    renames_last_turn = chatml().replace("{{ m.role }}", "{{ 'model' if loop.last else m.role }}")
    with pytest.raises(ValueError, match="one way in a prompt"):
        label_chat(with_template(renames_last_turn), chat("Q", "A"))
    leaves_calls_open = chatml("{{ m.tool_calls | tojson if m.tool_calls else m.content + '<|im_end|>' }}")
    messages = [*chat("Q"), {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "2"}]
    with pytest.raises(ValueError, match="end a tool call"):
        label_chat(with_template(leaves_calls_open), messages)
