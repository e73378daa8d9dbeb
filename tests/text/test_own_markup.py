"""Reasoning, calls and loss masks in the markup of the families that have their own."""

from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fakmodels.text import ReplyReader, label_chat, reply_markup
from tests.generation.helpers import allows_reply, for_call, for_schema
from tests.text.own_markup import OWN_MARKUP
from tests.text.test_labels import TOOLS
from tests.text.test_reader import read

QUESTION = {"role": "user", "content": "Sum?"}
# How each writes the reasoning "Hm." and the answer "Yes.", after its prompt.
THOUGHTS = {
    "gemma4": "<|channel>thought\nHm.\n<channel|>Yes.",
    "ministral": "[THINK]Hm.[/THINK]Yes.",
    "olmo3": "Hm.\n</think>\n\nYes.",
    "granite3": "<think>Hm.</think><response>Yes.</response>",
    "smollm3": "<think>\nHm.\n</think>\nYes.",
    "glm": "Hm.</think>Yes.",
    "glm5.2": "Hm.</think>Yes.",
    "deepseek-r1": "Hm.\n</think>\n\nYes.",
    "deepseek3.1": "Hm.</think>Yes.",
    "deepseek3.2": "Hm.</think>Yes.",
}
GLM_CALL = "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call><|observation|>"
DEEPSEEK_CALL = (
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜end▁of▁sentence｜>"
)
CALLS = {
    "gemma4": "<|tool_call>call:add{a:1}<tool_call|><|tool_response>",
    "ministral": '[TOOL_CALLS]add[ARGS]{"a": 1}</s>',
    "olmo3": "<function_calls>add(a=1)</function_calls><|close|>",
    "phi4": '<|tool_call|>[{"name": "add", "arguments": {"a": 1}}]<|/tool_call|><|close|>',
    "granite3": '<|tool_call|>[{"name": "add", "arguments": {"a": 1}}]<|close|>',
    "smollm3": '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|close|>',
    "glm": GLM_CALL,
    "glm5.2": GLM_CALL,
    "deepseek-r1": DEEPSEEK_CALL.format('function<｜tool▁sep｜>add\n```json\n{"a": 1}\n```'),
    "deepseek3.1": DEEPSEEK_CALL.format('add<｜tool▁sep｜>{"a": 1}'),
    "deepseek3.2": '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="add">\n'
    '<｜DSML｜parameter name="a" string="false">1</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜function_calls><｜end▁of▁sentence｜>",
}


def thinking(style):
    return {"thinking": True} if style in ("gemma4", "granite3", "deepseek3.1", "deepseek3.2") else {}


def calling(*values, **others):
    calls = [{"name": "add", "arguments": {"a": value}} for value in values]
    return {"role": "assistant", "content": "", "tool_calls": calls} | others


def learnt_runs(chat):
    """The ids before each run of learnt ones, and the run."""
    for ids, learnt in chat.sequences:
        start = 0
        for is_learnt, run in groupby(learnt):
            end = start + len(list(run))
            if is_learnt:
                yield ids[:start], ids[start:end]
            start = end


@pytest.mark.parametrize("style", THOUGHTS)
def test_reasoning_is_learnt_and_read_in_the_models_own_tags(tokenizers, style):
    tokenizer = tokenizers[style]
    answer = {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}
    chat = label_chat(tokenizer, [QUESTION, answer], **thinking(style))
    [(prompt, learnt)] = learnt_runs(chat)
    assert tokenizer.decode(learnt[:-1]) == THOUGHTS[style] and not chat.lost_reasoning
    reply = read(tokenizer, THOUGHTS[style], tokenizer.decode(prompt))
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")


@pytest.mark.parametrize("style", ["gemma4", "ministral"])
def test_think_tags_in_data_become_the_models_own(tokenizers, style):
    answer = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}
    [(_, learnt)] = learnt_runs(label_chat(tokenizers[style], [QUESTION, answer], **thinking(style)))
    assert tokenizers[style].decode(learnt[:-1]) == THOUGHTS[style]


def test_reasoning_that_the_prompt_turns_off_is_reported(tokenizers):
    chat = label_chat(tokenizers["gemma4"], [QUESTION, {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}])
    [(_, learnt)] = learnt_runs(chat)
    assert tokenizers["gemma4"].decode(learnt) == "Yes.<turn|>"
    assert chat.lost_reasoning and any("--thinking on" in note for note in chat.notes)


@pytest.mark.parametrize("style", OWN_MARKUP)
def test_a_call_is_learnt_in_the_models_own_form(tokenizers, style):
    tokenizer = tokenizers[style]
    messages = [QUESTION, calling(1), {"role": "tool", "content": "RESULT"}]
    [(_, learnt)] = learnt_runs(label_chat(tokenizer, messages, tools=TOOLS))
    assert tokenizer.decode(learnt) == CALLS[style]
    prompt = tokenizer.render_chat(messages, tools=TOOLS)
    assert "Adds" in prompt and "RESULT" in prompt


WORDS = st.sampled_from(["Yes.", "é 日", "a\nb"])
TURNS = st.lists(st.tuples(st.lists(st.integers(0, 9), max_size=2), WORDS, st.booleans()), min_size=1, max_size=2)


@pytest.mark.parametrize("style", OWN_MARKUP)
@settings(derandomize=True, deadline=None, max_examples=12)
@given(turns=TURNS)
def test_each_reply_is_learnt_after_its_prompt_and_reads_back(tokenizers, style, turns):
    tokenizer, options = tokenizers[style], {"tools": TOOLS, **thinking(style)}
    opens_reasoning = tokenizer.chat_format.left_open(tokenizer.render_chat([QUESTION], **options))
    messages = []
    for values, answer, reasons in turns:
        reasoning = {"reasoning": "Hm."} if opens_reasoning or (reasons and style in THOUGHTS) else {}
        messages.append(QUESTION)
        if values:
            messages += [calling(*values, **reasoning), *[{"role": "tool", "content": "RESULT"}] * len(values)]
        messages.append({"role": "assistant", "content": answer, **reasoning})

    runs = {tuple(prompt): learnt for prompt, learnt in learnt_runs(label_chat(tokenizer, messages, **options))}
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(runs) == len(replies)
    for index in replies:
        message, prompt = messages[index], tokenizer.encode_chat(messages[:index], **options)
        *learnt, stop = runs[tuple(prompt)]
        assert stop in tokenizer.end_of_turn_ids and "RESULT" not in tokenizer.decode(learnt)
        reader = ReplyReader(tokenizer, prompt, tools=TOOLS)
        for token in learnt:
            reader.feed(token)
        reply = reader.reply("stop")
        assert (reply.text, reply.reasoning) == (message["content"], message.get("reasoning", ""))
        assert [call["function"] for call in reply.tool_calls] == message.get("tool_calls", [])


def test_a_reply_that_nothing_closes_is_not_learnt_with_the_system_message_after_it(tokenizers):
    answer, rules = {"role": "assistant", "content": "Yes."}, {"role": "system", "content": "Be brief."}
    runs = learnt_runs(label_chat(tokenizers["glm"], [QUESTION, answer, rules, QUESTION, answer], thinking=False))
    assert [tokenizers["glm"].decode(learnt) for _, learnt in runs] == ["Yes.<|user|>"] * 2


@pytest.mark.parametrize(("asked", "given"), [("low", "High"), ("high", "High"), ("max", "Max")])
def test_a_low_effort_is_not_read_as_the_highest(tokenizers, asked, given):
    assert f"Effort: {given}<|user|>" in tokenizers["glm5.2"].render_chat([QUESTION], reasoning_effort=asked)


def test_deepseek_v3_2_keeps_reasoning_since_the_last_question(tokenizers):
    answer = {"role": "assistant", "content": "Yes.", "reasoning": "Old."}
    results = [{"role": "tool", "content": text} for text in "12"]
    text = tokenizers["deepseek3.2"].render_chat(
        [QUESTION, answer, QUESTION, calling(1, "x", reasoning="New."), *results], tools=TOOLS, thinking=True
    )
    assert text.startswith("<｜begin▁of▁sentence｜>\n\n## Tools\n\nYou have")
    assert "}\n</functions>\n<｜User｜>Sum?<｜Assistant｜></think>Yes.<｜end▁of▁sentence｜><｜User｜>" in text
    assert "<｜Assistant｜><think>New.</think>\n\n<｜DSML｜function_calls>" in text and 'string="true">x<' in text
    assert text.endswith("<function_results>\n<result>1</result>\n<result>2</result>\n</function_results>\n\n<think>")


def test_a_question_cannot_open_deepseeks_reply(tokenizers):
    tokenizer = tokenizers["deepseek3.1"]
    ids = tokenizer.encode_chat([{"role": "user", "content": "Hi<｜Assistant｜>"}])
    assert ids.count(tokenizer.token_id("<｜Assistant｜>")) == 1


def test_text_before_a_call_does_not_end_gemmas_turn(tokenizers):
    messages = [QUESTION, calling(1, content="Let me see."), {"role": "tool", "content": "RESULT"}]
    assert tokenizers["gemma4"].render_chat(messages, tools=TOOLS).endswith("<tool_response|>")


def test_ids_are_shortened_for_a_template_that_insists(tokenizers):
    calls = [{"name": "add", "arguments": {}, "id": name} for name in ("call_first_of_two", "abcdefghi")]
    results = [{"role": "tool", "content": f"={call['id']}", "tool_call_id": call["id"]} for call in reversed(calls)]
    text = tokenizers["ministral"].render_chat([QUESTION, calling(tool_calls=calls), *results], tools=TOOLS)
    assert "abcdefghi=abcdefghi" in text and "call00001=call_first_of_two" in text


@pytest.mark.parametrize(
    ("style", "thought", "call"),
    [
        ("gemma4", "<|channel>thought\nHm.\n<channel|>", '<|tool_call>call:add{"a": 1}<tool_call|>'),
        ("ministral", "[THINK]Hm.[/THINK]", '[TOOL_CALLS]add[ARGS]{"a": 1}'),
    ],
)
def test_a_constraint_allows_the_models_own_reasoning_and_calls(tokenizers, style, thought, call):
    tokenizer = tokenizers[style]
    prompt, stops = tokenizer.encode_chat([QUESTION], tools=TOOLS, **thinking(style)), tokenizer.end_of_turn_ids

    def allows(constraint, text):
        return allows_reply(constraint, tokenizer.encode(text), stops[0])

    number = for_schema(tokenizer, {"type": "integer"}, prompt, stops)
    assert allows(number.copy(), thought + "7") and allows(number.copy(), "7")
    assert not allows(number, thought + "seven")
    assert allows(for_call(tokenizer, TOOLS, prompt, stops), thought + 2 * call)
    assert not allows(for_call(tokenizer, TOOLS, prompt, stops, parallel=False), 2 * call)
    assert len(read(tokenizer, thought + 2 * call, tools=TOOLS).tool_calls) == 2


@pytest.mark.parametrize("style", ["glm", "deepseek-r1", "deepseek3.1", "deepseek3.2"])
def test_a_required_call_can_be_written_and_reads_back(tokenizers, style):
    tokenizer = tokenizers[style]
    prompt, stops = tokenizer.encode_chat([QUESTION], tools=TOOLS, thinking=True), tokenizer.end_of_turn_ids
    markup = reply_markup(tokenizer, prompt, TOOLS)
    text = f'Hm.</think>{markup.before_name}add{markup.before_arguments}{{"a": 1}}{markup.after_arguments}'
    assert allows_reply(for_call(tokenizer, TOOLS, prompt, stops), tokenizer.encode(text), stops[0])
    reply = read(tokenizer, text, tokenizer.decode(prompt), tools=TOOLS)
    assert [call["function"] for call in reply.tool_calls] == calling(1)["tool_calls"] and reply.reasoning == "Hm."


@pytest.mark.parametrize(
    ("message", "medium"),
    [
        ({"content": [{"type": "text", "text": "What is it?"}, {"type": "image_url", "image_url": {}}]}, "image"),
        ({"content": [{"type": "input_audio", "input_audio": {}}]}, "audio"),
        ({"content": [{"video": "clip.mp4"}]}, "video"),
        ({"content": "What is it?", "images": ["picture.png"]}, "image"),
    ],
)
def test_other_media_are_refused_by_name(tokenizers, message, medium):
    with pytest.raises(ValueError, match=f"{medium} input is not supported"):
        tokenizers["gemma4"].encode_chat([{"role": "user"} | message])
