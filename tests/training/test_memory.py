"""How a run divides its memory between sampling and its passes."""

import random

import pytest
import torch

import fakmodels
from fakmodels.data import Prompt
from fakmodels.generation import Engine
from fakmodels.training import memory, rollouts
from tests.devices.cases import tiny
from tests.generation.helpers import set_limits

GRPO = fakmodels.Recipe(objective="grpo", batch_size=2, group_size=4, max_new_tokens=5)
PROMPTS = [Prompt(random.Random(seed).choices(range(3, 250), k=90), "", {}, "") for seed in range(2)]


def test_the_estimate_stores_each_prompt_once():
    model = fakmodels.build("qwen3-0.6b", device="meta", dtype=torch.bfloat16)
    prompts = [Prompt([1] * 4000, "", {}, "")] * 9
    estimate = memory.estimate(model, prompts, fakmodels.Recipe(objective="grpo"), torch.device("cuda"))
    token_bytes = 28 * 2 * 8 * 128 * 2
    assert estimate.cache.full == pytest.approx((4 * 4000 + 32 * 256) * token_bytes, rel=0.05)
    assert "cache for sampling 2.7 GiB" in str(estimate)


@pytest.mark.parametrize("family", ["tiny-gemma", "qwen3_5_text"])
def test_sampling_keeps_within_its_cache_and_cuts_no_answer_short(monkeypatch, tokenizers, family):
    set_limits(monkeypatch, "cuda")
    tokenizer, seeds, step, seen = next(iter(tokenizers.values())), [[0, 1, 2, 3]] * 2, Engine.step, []
    monkeypatch.setattr(Engine, "step", lambda self: seen.append((self.cache_nbytes, self.running)) or step(self))
    monkeypatch.setattr(rollouts, "read_completion", lambda *_: "")
    size = rollouts.cache_size(tiny(family), PROMPTS, GRPO, torch.device("cuda"))
    answers = []
    for bound in size:
        seen.clear()
        answers.append(rollouts.sample(tiny(family), tokenizer, PROMPTS, seeds, 1.0, GRPO, bound))
        taken, running = map(max, zip(*seen, strict=True))
        assert taken <= bound
        assert (running == 8) == (bound == size.full)
    assert answers[0] == answers[1]


def test_on_a_gpu_sampling_leaves_room_for_the_update(monkeypatch):
    model, gpu = fakmodels.build("qwen3-8b", device="meta", dtype=torch.bfloat16), torch.device("cuda")
    recipe = fakmodels.Recipe(objective="grpo", batch_size=16, max_new_tokens=1024)
    estimate = memory.estimate(fakmodels.add_lora(model), PROMPTS, recipe, gpu)
    monkeypatch.setattr(memory, "free_memory", lambda device: 16 * 2**30)
    cache_bytes, room = estimate.divide(gpu)
    assert estimate.cache.least < cache_bytes < 16 * 2**30 < estimate.cache.full
    assert room > estimate.checkpointed
