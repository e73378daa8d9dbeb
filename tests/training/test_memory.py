"""How a run divides its memory between sampling and its passes."""

import json
import random
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.utils._pytree import tree_leaves

import fakmodels
from fakmodels import ops
from fakmodels.data import Prompt
from fakmodels.generation import Engine
from fakmodels.layers.matrices import named_matrices
from fakmodels.training import memory, rollouts
from fakmodels.training.objectives import Setup
from tests.checkpoints import gradient_error
from tests.devices.cases import tiny
from tests.devices.counting import Counts
from tests.generation.helpers import set_limits
from tests.training.graphs import as_on_a_gpu, counted_as_on_a_gpu, new_step
from tests.training.helpers import edit_json, examples, fit, load, trained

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


DATA = examples(17, 27, 7, 37, 17, 17)
PAIRS = [{"prompt": f"What is {n}?", "chosen": "Even" + "!" * n, "rejected": f"It is odd, {n}"} for n in range(4)]


@pytest.fixture
def passes(monkeypatch):
    """The tokens of each."""
    seen, new_pass = [], Setup.new_pass

    def noted(self, batch, **options):
        seen.append(sum(len(each.ids) for each in batch))
        return new_pass(self, batch, **options)

    monkeypatch.setattr(Setup, "new_pass", noted)
    return seen


def leave_room(monkeypatch, share):
    """For this share of the largest batch's activations."""
    monkeypatch.setattr(memory, "_LEAST_PASS", 1)
    monkeypatch.setattr(memory.Estimate, "divide", lambda self, device: (None, share * self.activations))


@pytest.mark.parametrize(
    ("share", "settings", "expected", "checkpointing"),
    [
        (1.01, {}, [80], False),
        (0.76, {}, [60, 20], False),
        (0.76, {"packing": False}, [60, 20], False),
        (0.3, {}, [20] * 4, False),
        (0.0, {}, [20] * 4, True),
        (0.0, {"activation_checkpointing": "off"}, [20] * 4, False),
        (0.76, {"dropout": 0.1}, [80], True),
        (0.76, {"router_loss_weight": 0.1}, [80], True),
    ],
)
def test_a_batch_is_split_into_the_largest_passes(monkeypatch, passes, share, settings, expected, checkpointing):
    model = tiny("tiny-qwen3-moe")
    leave_room(monkeypatch, share)
    fit(model, examples(17, 17, 17, 17), steps=1, **settings)
    assert (passes, model.model.checkpointing) == (expected, checkpointing)


@pytest.mark.parametrize(
    ("data", "settings", "device"),
    [
        (DATA, {}, as_on_a_gpu),
        (PAIRS, {"objective": "dpo", "method": "full"}, nullcontext),
        ([{"prompt": "Tell me"}], {"objective": "grpo", "group_size": 4, "max_new_tokens": 6}, nullcontext),
    ],
)
def test_a_split_changes_only_the_rounding(checkpoint, monkeypatch, passes, data, settings, device):
    recipe, counts, models = fakmodels.Recipe(steps=2, eval_fraction=0, **settings), [], []
    reward = (lambda completions: list(map(len, completions))) if recipe.objective == "grpo" else None
    for share in (2.0, 0.55):
        leave_room(monkeypatch, share)
        models.append(load(checkpoint("qwen2")))
        with device():
            fakmodels.train(models[-1], data, None, recipe, reward=reward, progress=False)
        counts.append(len(passes))
        passes.clear()
    assert counts[1] > counts[0]
    assert gradient_error(*map(trained, models)) < 1e-3


@pytest.mark.parametrize(("at_first", "later"), [(0.55, 2.0), (2.0, 0.55)])
def test_a_resumed_run_keeps_its_passes_whatever_is_free(checkpoint, monkeypatch, tmp_path, at_first, later):
    settings = {"schedule": "constant", "warmup": 0.0}
    whole, first, second = (load(checkpoint("qwen2")) for _ in range(3))
    leave_room(monkeypatch, at_first)
    fit(whole, DATA, steps=3, **settings)
    fit(first, DATA, tmp_path, steps=1, **settings)
    leave_room(monkeypatch, later)
    fit(second, DATA, tmp_path, steps=3, resume=True, **settings)
    torch.testing.assert_close(trained(second), trained(whole), rtol=0, atol=0)
    assert second.model.checkpointing == (later < at_first)

    stored = json.loads((tmp_path / "run.json").read_text())["resume"]
    assert stored["pass_tokens"] == (60 if at_first < 1 else None)
    edit_json(tmp_path / "run.json", resume=stored | {"pass_tokens": "many"})
    with pytest.raises(ValueError, match="pass_tokens must be"):
        fit(load(checkpoint("qwen2")), DATA, tmp_path, steps=4, resume=True, **settings)


class LiveBytes(Counts):
    """The peak of the meta tensors' storage."""

    def __init__(self, *held):
        super().__init__()
        self.live = self.peak = 0
        self._seen = weakref.WeakSet()
        self._note(held)

    def __torch_dispatch__(self, *arguments, **options):
        result = super().__torch_dispatch__(*arguments, **options)
        self._note(result)
        return result

    def _note(self, tensors):
        for storage in (x.untyped_storage() for x in tree_leaves(tensors) if getattr(x, "is_meta", False)):
            if storage not in self._seen:
                self._seen.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())

    def _change(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


@pytest.mark.slow
def test_an_8b_model_in_4_bits_trains_on_rows_of_16384_tokens_within_16_gib():
    model = fakmodels.build("qwen3-8b", device="meta", dtype=torch.bfloat16)
    for _, module, name in list(named_matrices(model)):
        module.pack(name, ops.Packed.empty(module.matrix(name).shape, "int4", model.device))
    rows, recipe = examples(16384, 16384, prompt=0), fakmodels.Recipe()
    estimate = memory.estimate(fakmodels.add_lora(model), rows, recipe, torch.device("cuda"))
    assert estimate.least_tokens == 16384 and estimate.least < 16 * 2**30

    with counted_as_on_a_gpu(), LiveBytes(*model.parameters(), *model.buffers()) as counts:
        train_step = new_step(model.checkpoint_activations(), recipe, [], is_bucketed=True, pass_tokens=16384)
        train_step.take(rows[:1], 1e-4)
    assert 0.75 * estimate.least < counts.peak < estimate.least
