"""What a reward function is given of a reply, however the model marks its reasoning."""

import json
import pickle

import pytest
import tokenizers

import fakmodels
from fakmodels.data.rewards import read_completion

GEMMA = ["<|channel>", "<channel|>"]
HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
BOTH = "<think>\n5 or 6\n</think>\n\n7"


@pytest.mark.parametrize(
    ("special", "written", "text", "reasoning", "answer"),
    [
        ([], "<think>5 or 6</think> 7", "<think>5 or 6</think> 7", "5 or 6", "7"),
        ([], " 7", " 7", "", " 7"),
        (["<think>", "</think>"], "<think>5 or 6</think>7", BOTH, "5 or 6", "7"),
        (["[THINK]", "[/THINK]"], "[THINK]5 or 6[/THINK]7", BOTH, "5 or 6", "7"),
        (GEMMA, "<|channel>thought\n5 or 6<channel|>7", BOTH, "5 or 6", "7"),
        (GEMMA, "<|channel>thought\n5 or", "<think>\n5 or", "5 or", ""),
        (
            HARMONY,
            "<|channel|>analysis<|message|>5 or 6<|end|><|start|>assistant<|channel|>final<|message|>7",
            BOTH,
            "5 or 6",
            "7",
        ),
        (HARMONY, "<|channel|>final<|message|>7", "7", "", "7"),
        (["[TOOL_CALLS]"], "[TOOL_CALLS][7]", "[7]", "", "[TOOL_CALLS][7]"),
    ],
)
def test_reasoning_never_runs_into_the_answer(tmp_path, special, written, text, reasoning, answer):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<eos>", *special])
    backend.save(str(tmp_path / "tokenizer.json"))
    template = "{% for m in messages %}" + "".join(special) + "{{ m.content }}<eos>{% endfor %}"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<eos>", "chat_template": template}))

    prompt, ids = (backend.encode(each).ids for each in ("Sum?\n", written))
    completion = read_completion(fakmodels.load_tokenizer(tmp_path), prompt, ids)
    completion = pickle.loads(pickle.dumps(completion))  # as when a reward judges in a pool of processes
    assert (completion, completion.reasoning, completion.answer) == (text, reasoning, answer)
