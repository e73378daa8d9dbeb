"""Whatever the model would like to say, a constrained reply reads back as JSON that fits. pydantic is the oracle."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest

import fakmodels
from fakmodels.generation.constraint import MAX_SCHEMA_CHARACTERS
from fakmodels.text import ReplyReader
from tests.generation.helpers import allowed, allows, allows_reply, for_call, for_schema
from tests.standins import STYLES

PADDED = 448  # a model's vocabulary is often larger than its tokenizer's


class Place(pydantic.BaseModel, extra="forbid", strict=True):
    city: Annotated[str, pydantic.Field(max_length=5)]
    floor: Annotated[int, pydantic.Field(ge=-3, le=40)]


class Trip(pydantic.BaseModel, extra="forbid", strict=True):
    by: Literal["train", "Fähre", "<|im_end|>"]
    stops: Annotated[list[Place], pydantic.Field(min_length=1, max_length=2)]


TOOLS = [
    {"type": "function", "function": {"name": "book", "description": "Books.", "parameters": Trip.model_json_schema()}},
    {"type": "function", "function": {"name": "now", "description": "The time."}},
]
CHAT = [{"role": "user", "content": "Plan it."}]


# Each of the ways to choose has its own copy of a long constant.
WIDE = {"properties": {"text": {"const": "x" * 400_000}}, "anyOf": [{"required": [f"a{n}"]} for n in range(1000)]}


def chain(length):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(length)}
    return {"$defs": links | {str(length): {"type": "integer"}}, "$ref": "#/$defs/0"}


def fits(tokenizer, constraint, text):
    return allows_reply(constraint.copy(), tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_id)


def babble(tokenizer, constraint, prompt, seed, tools=None):
    """The reply of a model with random logits, which likes markup so that its reasoning ends."""
    random = np.random.default_rng(seed)
    reader = ReplyReader(tokenizer, prompt, tools=tools)
    markup = [token for token in range(tokenizer.vocab_size) if tokenizer.token_bytes(token).endswith((b"|>", b"k>"))]
    for _ in range(3000):
        logits = random.gumbel(size=PADDED).astype(np.float32)
        logits[markup] += 2
        token = int(np.where(allowed(constraint, PADDED), logits, -np.inf).argmax())
        if token in tokenizer.end_of_turn_ids:
            return reader.reply("stop")
        constraint.accept(token)
        reader.feed(token)
    raise AssertionError("the reply did not end")


@pytest.mark.parametrize("style", STYLES)
def test_a_reply_fits_its_schema(tokenizers, style):
    tokenizer = tokenizers[style]
    prompt = tokenizer.encode_chat(CHAT)
    constraint = for_schema(tokenizer, Trip.model_json_schema(), prompt, tokenizer.end_of_turn_ids)
    replies = [babble(tokenizer, constraint.copy(), prompt, seed) for seed in range(20)]
    trips = [Trip.model_validate_json(reply) for reply in replies]
    assert len({trip.by for trip in trips}) == 3
    assert any(reply.reasoning for reply in replies) == (style in ("qwen3", "gpt-oss"))


@pytest.mark.parametrize("style", [style for style in STYLES if style != "gemma"])
@pytest.mark.parametrize("parallel", [False, True])
def test_a_required_call_is_made_and_fits_its_tool(tokenizers, style, parallel):
    tokenizer = tokenizers[style]
    prompt = tokenizer.encode_chat(CHAT, tools=TOOLS)
    constraint = for_call(tokenizer, TOOLS, prompt, tokenizer.end_of_turn_ids, parallel=parallel)
    replies = [babble(tokenizer, constraint.copy(), prompt, seed, TOOLS) for seed in range(30)]
    assert all(reply.tool_calls and not reply.text for reply in replies)
    assert any(len(reply.tool_calls) > 1 for reply in replies) == (parallel and style not in ("llama3", "gpt-oss"))
    calls = [call["function"] for reply in replies for call in reply.tool_calls]
    assert {call["name"] for call in calls} == {"book", "now"}
    for call in calls:
        assert Trip.model_validate(call["arguments"]) if call["name"] == "book" else call["arguments"] == {}


def test_with_tools_and_a_schema_either_may_come(tokenizers):
    tokenizer = tokenizers["qwen2.5"]
    prompt = tokenizer.encode_chat(CHAT, tools=TOOLS)
    constraint = for_schema(tokenizer, {"enum": [1, 2]}, prompt, tokenizer.end_of_turn_ids, tools=TOOLS)
    replies = [babble(tokenizer, constraint.copy(), prompt, seed, TOOLS) for seed in range(20)]
    assert {"call" if reply.tool_calls else reply.text for reply in replies} == {"1", "2", "call"}


@pytest.mark.parametrize(
    ("style", "prose", "call"),
    [
        (
            "qwen3",
            "<think>No <tool_call>.</think>\n\nA {",
            'Sure.\n<tool_call>\n{"name": "%s", "arguments": {}}\n</tool_call>',
        ),
        ("llama3", 'Write {"name": 1}', '{"name": "%s", "parameters": {}}'),
        (
            "gpt-oss",
            "<|channel|>final<|message|>Hello",
            "<|channel|>commentary to=functions.%s <|constrain|>json<|message|>{}",
        ),
    ],
)
def test_an_optional_call_leaves_prose_free_and_holds_the_call(tokenizers, style, prose, call):
    tokenizer = tokenizers[style]
    prompt = tokenizer.encode_chat(CHAT, tools=TOOLS)

    def is_allowed(text):
        constraint = for_call(tokenizer, TOOLS, prompt, [tokenizer.eos_id], required=False)
        return allows_reply(constraint, tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_id)

    assert is_allowed(prose)
    assert is_allowed(call % "now")
    assert not is_allowed(call % "book")  # which needs arguments
    assert not is_allowed(call % "fly")


@pytest.mark.parametrize(("prompt_end", "reasons"), [("<think>\n", True), ("<think>\n\n</think>\n\n", False)])
def test_the_prompt_may_have_opened_or_closed_the_reasoning(tokenizers, prompt_end, reasons):
    tokenizer = tokenizers["qwen3"]
    prompt = tokenizer.encode_chat(CHAT) + tokenizer.encode(prompt_end)
    constraint = for_schema(tokenizer, {"type": "boolean"}, prompt, tokenizer.end_of_turn_ids)
    assert allows(constraint, tokenizer.token_id("x")) == allows(constraint, tokenizer.token_id("<think>")) == reasons
    assert json.loads(babble(tokenizer, constraint, prompt, 0)) in (True, False)


def test_requests_with_one_schema_each_follow_it_from_its_start(checkpoint):
    model = fakmodels.load(checkpoint("llama"), "cpu")
    tokenizer = fakmodels.load_tokenizer(checkpoint("llama"))
    replies = fakmodels.complete(model, tokenizer, ["One", "Two"], schema={"const": [1, 2, 3]}, max_new_tokens=60)
    assert [json.loads(reply.text) for reply in replies] == [[1, 2, 3]] * 2


@pytest.mark.parametrize("raw", [False, True])
def test_an_answer_may_be_indented_but_its_white_space_is_bounded(tokenizers, raw):
    tokenizer = tokenizers["llama3"]
    stop = tokenizer.eos_id
    constraint = for_schema(tokenizer, {"type": "object"}, tokenizer.encode_chat(CHAT), [stop], raw=raw)

    def is_allowed(text):
        return allows_reply(constraint.copy(), tokenizer.encode(text, add_special_tokens=False), stop)

    value = {"a": [1, {"b": None}], "c": 2}
    for layout in ({}, {"separators": (",", ":")}, {"indent": 4}, {"indent": "\t"}):
        assert is_allowed(json.dumps(value, **layout))
    for text in ("{\n\n}", "{  }", "{\n" + " " * 33 + "}", "{}\n"):
        assert not is_allowed(text), text


def test_the_stop_id_is_allowed_at_the_end_alone_and_a_copy_leaves_its_original_in_place(tokenizers):
    tokenizer = tokenizers["llama3"]
    stop = tokenizer.eos_id
    original = for_schema(tokenizer, {"type": "array"}, [], [stop], raw=True)
    first_mask = original.mask(PADDED)
    constraint = original.copy()
    for token in tokenizer.encode('[1, "a"]', add_special_tokens=False):
        assert not allows(constraint, stop)
        constraint.accept(token)
    assert np.flatnonzero(allowed(constraint, PADDED)).tolist() == [stop]
    assert np.array_equal(original.mask(PADDED), first_mask)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ([1], "must be a JSON object"),
        ({"type": "text"}, "text"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "minimum"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"$ref": "other.json"}, "other.json"),
        ({"description": "x" * MAX_SCHEMA_CHARACTERS}, "past the limit"),
        ({"type": "string", "pattern": "^(?!a)"}, "look-around"),
        (chain(3500), "1 MiB of stack"),
        ({"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]}, "too large"),
        pytest.param(WIDE, "256 MiB", marks=pytest.mark.skipif(sys.platform != "linux", reason="no cap on memory")),
    ],
)
def test_a_schema_that_cannot_be_kept_is_refused_in_one_line(tokenizers, schema, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        for_schema(tokenizers["qwen3"], schema, [], [0], raw=True)
    assert "\n" not in str(refusal.value)


def test_large_schemas_that_users_bring_are_followed(tokenizers):
    tokenizer = tokenizers["llama3"]
    optional = {"properties": {f"p{n}": {"type": "integer"} for n in range(1000)}, "additionalProperties": False}
    for schema, text in [(optional, '{"p3": 1, "p999": 2}'), (chain(100), "7"), ({"enum": [*range(10_000)]}, "9999")]:
        assert fits(tokenizer, for_schema(tokenizer, schema, [], [tokenizer.eos_id], raw=True), text)


def test_a_schema_that_fixes_a_long_text_fails_at_its_first_token(tokenizers):
    constraint = for_schema(tokenizers["llama3"], {"const": "ab" * 5000}, [], [0], raw=True)
    with pytest.raises(ValueError, match="8,192 bytes"):
        allows(constraint, 1)


def test_any_character_may_be_written_as_an_escape(tokenizers):
    tokenizer = tokenizers["llama3"]
    place = json.dumps({"city": "é日😀", "floor": 1})
    assert fits(tokenizer, for_schema(tokenizer, Place.model_json_schema(), [], [tokenizer.eos_id], raw=True), place)
    tools = [{"name": "go", "parameters": Place.model_json_schema()}]
    call = for_call(tokenizer, tools, tokenizer.encode_chat(CHAT, tools=tools), [tokenizer.eos_id])
    assert fits(tokenizer, call, f'{{"name": "go", "parameters": {place}}}')


def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(tokenizers):
    class Upload(pydantic.BaseModel, extra="forbid", regex_engine="python-re"):
        pattern: set[int]
        path: Path
        name: Annotated[str, pydantic.Field(pattern="^(?!_)")]
        code: Annotated[str, pydantic.Field(pattern="^[A-Z]$")]
        size: Annotated[int, pydantic.Field(ge=0, le=2**63 - 1)]

    tokenizer = tokenizers["llama3"]
    schema = Upload.model_json_schema() | {"$schema": "http://json-schema.org/schema#"}
    constraint = for_schema(tokenizer, schema, [], [tokenizer.eos_id], strict=False, raw=True)
    good = {"pattern": [1], "path": "a/b", "name": "n", "code": "Z", "size": 3}
    assert fits(tokenizer, constraint, json.dumps(good))
    for change in ({"pattern": ["a"]}, {"code": "z"}, {"size": -1}, {"other": 1}):
        assert not fits(tokenizer, constraint, json.dumps(good | change))

    tools = [{"name": "now", "strict": True}, {"name": "upload", "parameters": schema}]
    prompt = tokenizer.encode_chat(CHAT, tools=tools)
    call = json.dumps({"name": "upload", "parameters": good})
    assert fits(tokenizer, for_call(tokenizer, tools, prompt, [tokenizer.eos_id]), call)
    with pytest.raises(ValueError, match="the schema of the tool 'upload'"):
        for_call(tokenizer, [tools[0], tools[1] | {"strict": True}], prompt, [tokenizer.eos_id])


def test_requests_share_one_matcher_until_they_begin(tokenizers):
    tokenizer = tokenizers["llama3"]
    first, second = (for_schema(tokenizer, {"const": 12}, [], [tokenizer.eos_id], raw=True) for _ in range(2))
    assert first._matcher is second.copy()._matcher
    first.accept(tokenizer.token_id("1"))
    assert fits(tokenizer, first, "2") and fits(tokenizer, first, "2") and fits(tokenizer, second, "12")
