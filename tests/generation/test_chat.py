import pytest
import torch

import fakmodels
from tests.generation.scripted import script

QUESTION = [{"role": "user", "content": "Add 1 and 2."}]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": PARAMETERS}}]


@pytest.fixture
def saying(checkpoint):
    def make(family, text):
        model, tokenizer = fakmodels.load(checkpoint(family), "cpu"), fakmodels.load_tokenizer(checkpoint(family))
        model.spec = fakmodels.spec.Spec(**vars(model.spec) | {"context": 4096})  # stand-in tokens are single bytes
        script(model, tokenizer.encode(text, add_special_tokens=False))
        return model, tokenizer

    return make


def test_gpt_oss_goes_on_past_end_and_stops_at_return(saying):
    text = "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>final<|message|>Three.<|return|>x"
    stream = fakmodels.stream_chat(*saying("gpt_oss", text), QUESTION, reasoning_effort="low")
    pieces = list(stream)
    assert "".join(piece.text for piece in pieces if piece.kind == "reasoning") == "Easy."
    assert "".join(piece.text for piece in pieces if piece.kind == "answer") == "Three."
    assert (stream.reply, stream.reply.finish) == ("Three.", "stop")


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("gpt_oss", '<|channel|>commentary to=functions.add json<|message|>{"a": 1}<|call|>x'),
        ("qwen3", '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>x'),
    ],
)
def test_a_tool_call_comes_back_parsed_and_can_be_answered(saying, family, text):
    model, tokenizer = saying(family, text)
    reply = fakmodels.chat(model, tokenizer, QUESTION, tools=TOOLS)
    assert [call["function"] for call in reply.tool_calls] == [{"name": "add", "arguments": {"a": 1}}]
    history = [*QUESTION, reply.message, {"role": "tool", "content": "33"}]
    assert "33" in tokenizer.render_chat(history, tools=TOOLS)


def test_what_ended_the_reply_is_reported(saying):
    reply = fakmodels.chat(*saying("llama", "one two three"), QUESTION, stop="wo t")
    assert (reply, reply.finish) == ("one t", "stop")
    reply = fakmodels.chat(*saying("llama", "one two three"), QUESTION, max_new_tokens=2)
    assert (len(reply.ids), reply.finish) == (2, "length")


def test_batches_equal_single_calls(checkpoint):
    model, tokenizer = fakmodels.load(checkpoint("qwen3")), fakmodels.load_tokenizer(checkpoint("qwen3"))
    chats, texts = [QUESTION, [{"role": "user", "content": "Hi"}]], ["Once upon", "A"]
    for function, prompts in ((fakmodels.chat, chats), (fakmodels.complete, texts)):
        alone = [function(model, tokenizer, prompt, max_new_tokens=9).ids for prompt in prompts]
        assert [reply.ids for reply in function(model, tokenizer, prompts, max_new_tokens=9)] == alone


def test_streaming_leaves_autograd_on_between_pieces(saying):
    assert {
        torch.is_grad_enabled() for _ in fakmodels.stream_chat(*saying("llama", "a b c d"), QUESTION, max_new_tokens=3)
    } == {True}


def test_a_long_chat_is_tokenised_once(saying, monkeypatch):
    engine = fakmodels.Engine(*saying("llama", "a"))
    engine.context = 10**5
    sizes = []
    encode = engine.tokenizer.vocabulary.encode
    monkeypatch.setattr(engine.tokenizer.vocabulary, "encode", lambda text: sizes.append(len(text)) or encode(text))
    engine.chat_prompt([{"role": "user", "content": "word " * 30_000}], None, {})
    assert 150_000 < sum(sizes) < 151_000


def test_a_huge_prompt_is_refused_before_it_is_tokenised(saying):
    with pytest.raises(ValueError, match="characters, past the context"):
        fakmodels.complete(*saying("llama", "a"), "word " * 10**7)
