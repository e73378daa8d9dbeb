"""The generation loop against a full forward pass for every token, and against transformers."""

import json
import shutil

import pytest
import torch

import fakmodels
from fakmodels.generation import scheduler
from tests.checkpoints import FAMILIES, oracle
from tests.generation.helpers import prompt, set_limits


@torch.no_grad()
def without_a_cache(model, ids, count):
    for _ in range(count):
        ids = [*ids, int(model(torch.tensor([ids], device=model.device))[0, -1].argmax())]
    return ids[-count:]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_row_of_an_unequal_batch_equals_transformers_solo_run(checkpoint, backend, device, family):
    model, reference = fakmodels.load(checkpoint(family), device), oracle(checkpoint(family))
    reference.generation_config.eos_token_id = None
    prompts = [prompt(1), prompt(5), prompt(40)]
    for ids, new in zip(prompts, fakmodels.generate(model, prompts, 12, stop_ids=()), strict=True):
        ids = torch.tensor([ids])
        expected = reference.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False)
        assert new == expected[0, -12:].tolist()


@pytest.mark.parametrize("length", [7, 8, 9, 20])
def test_chunks_and_a_growing_cache_past_the_window(checkpoint, device, monkeypatch, length):
    set_limits(monkeypatch, device.type, pass_tokens=6, step_tokens=0)
    monkeypatch.setattr(scheduler, "FIRST_ROOM", 2)
    monkeypatch.setattr(scheduler, "ROOM_MULTIPLE", 1)
    model, ids = fakmodels.load(checkpoint("gpt_oss"), device), prompt(length)
    assert fakmodels.generate(model, [ids], 30, stop_ids=()) == [without_a_cache(model, ids, 30)]


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize("kept", [0, 3, 12, 18, 19, 20])
def test_a_kept_cache_serves_a_second_turn_however_much_history_is_rewritten(checkpoint, device, family, kept):
    model = fakmodels.load(checkpoint(family), device)
    cache, first = model.new_cache(), prompt(12)
    history = first + fakmodels.generate(model, [first], 8, cache=cache, stop_ids=())[0]
    second, fed = [*history[:kept], 301, *prompt(10)], []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel()))
    assert fakmodels.generate(model, [second], 9, cache=cache, stop_ids=()) == [without_a_cache(model, second, 9)]
    reused = min(kept, 19) if kept >= 4 else 0  # fewer are not worth the copy of a page
    assert fed[0] == len(second) - reused


def test_an_interrupted_step_leaves_a_kept_cache_usable(checkpoint):
    model, ids, calls = fakmodels.load(checkpoint("gemma3_text"), "cpu"), prompt(12), []

    def interrupt(*_):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt

    cache, hook = model.new_cache(), model.model.layers[0].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        fakmodels.generate(model, [ids], 9, cache=cache, stop_ids=())
    hook.remove()
    ids += without_a_cache(model, ids, 2)
    assert fakmodels.generate(model, [ids], 9, cache=cache, stop_ids=()) == [without_a_cache(model, ids, 9)]


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("as_list", [False, True])
def test_a_row_stops_at_its_stop_id_while_others_go_on(checkpoint, tmp_path, file, as_list):
    folder, prompts = shutil.copytree(checkpoint("llama"), tmp_path / "model"), [prompt(4), prompt(6)]
    free = fakmodels.generate(fakmodels.load(folder), prompts, 10, stop_ids=())
    place = next(i for i in range(2, 10) if free[0][i] not in free[1] + free[0][:i])
    for name in ("config.json", "generation_config.json"):
        stop = ([418, free[0][place]] if as_list else free[0][place]) if name == file else None
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {"eos_token_id": stop}))
    assert fakmodels.generate(fakmodels.load(folder), prompts, 10) == [free[0][:place], free[1]]


def test_more_prompts_than_a_batch(checkpoint):
    model, prompts = fakmodels.load(checkpoint("qwen3")), [prompt(n) for n in range(1, 6)]
    options = {"temperature": 1.0, "seed": 3}
    assert fakmodels.generate(model, prompts, 6, batch_size=2, **options) == fakmodels.generate(
        model, prompts, 6, **options
    )


def test_with_no_limit_it_runs_to_the_end_of_the_context(checkpoint):
    model = fakmodels.load(checkpoint("llama"))
    assert [len(new) for new in fakmodels.generate(model, [prompt(500), prompt(512)], None, stop_ids=())] == [13, 1]
    assert fakmodels.generate(model, [[1]], 0) == [[]]
    assert fakmodels.generate(model, []) == []


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ([[1] * 513], {}, ValueError, "513 tokens, past the model's context of 512"),
        ([[]], {}, ValueError, "empty"),
        ([[419]], {}, IndexError, "419"),
        ([[-1]], {}, IndexError, "-1"),
        ([1, 2], {}, TypeError, "lists of token ids"),
        (["hello"], {}, TypeError, "lists of token ids"),
        ([[1]], {"top_p": 1.5}, ValueError, "top_p"),
        ([[1]], {"temperature": float("nan")}, ValueError, "temperature"),
        ([[1]], {"max_new_tokens": -1}, ValueError, "max_new_tokens"),
        ([[1]], {"topk": 3}, TypeError, "topk"),
    ],
)
def test_bad_requests_are_named(checkpoint, prompts, options, error, message):
    with pytest.raises(error, match=message):
        fakmodels.generate(fakmodels.load(checkpoint("llama")), prompts, **options)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_broken_model_is_an_error_and_not_text(quantize, tmp_path):
    fakmodels.save(fakmodels.build("tiny-llama"), tmp_path)
    model = fakmodels.load(tmp_path, quantize=quantize)
    model.model.layers[0].post_attention_layernorm.weight.data[3] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        fakmodels.generate(model, [[1, 2]])


def test_smollm2_gives_transformers_64_greedy_tokens(smollm2):
    questions = [
        "What is the capital of France, and what is it known for?",
        "Write a Python function that reverses a string.",
        "Explain photosynthesis to a child.",
        "Translate to German: the weather is lovely today. 🦙",
        "List five prime numbers and say why they are prime.",
    ]
    model, tokenizer = fakmodels.load(smollm2, "cpu", torch.float32), fakmodels.load_tokenizer(smollm2)
    prompts, reference = (
        [tokenizer.encode_chat([{"role": "user", "content": text}]) for text in questions],
        oracle(smollm2),
    )
    for ids, new in zip(prompts, fakmodels.generate(model, prompts, 64, stop_ids=()), strict=True):
        # If the reference's best token at each place is ours, its own greedy run would write the same text.
        with torch.no_grad():
            assert reference(torch.tensor([ids + new])).logits[0, len(ids) - 1 : -1].argmax(dim=1).tolist() == new
        assert len(new) == 64
