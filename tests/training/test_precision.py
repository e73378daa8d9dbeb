"""Which precision a run computes in."""

from contextlib import nullcontext

import pytest
import torch

import fakmodels
from fakmodels import ops
from fakmodels.checkpoint.sharding import Sharding
from fakmodels.training import fsdp
from fakmodels.training.distributed import Processes
from tests import checkpoints
from tests.training.helpers import examples, fit, load, trained

DATA = examples(40, 50)


def watch(model):
    """The precisions of the model's forward passes."""
    seen = set()
    model.register_forward_hook(lambda *_: seen.add(ops.current_precision()))
    return seen


@pytest.mark.parametrize(
    ("block", "in_recipe", "argument", "expected"),
    [
        (None, None, None, "fast"),
        ("exact", None, None, "exact"),
        ("fast", "exact", None, "exact"),
        ("exact", "exact", "fast", "fast"),
    ],
)
def test_the_nearest_choice_wins(checkpoint, block, in_recipe, argument, expected):
    model = load(checkpoint("llama"))
    seen = watch(model)
    outside = ops.current_precision()
    recipe = fakmodels.Recipe(steps=1, eval_fraction=0.5, precision=in_recipe)
    with ops.precision(block) if block else nullcontext():
        fakmodels.train(model, DATA, None, recipe, progress=False, precision=argument)
    assert seen == {expected}
    assert ops.current_precision() == outside


def test_a_resumed_run_keeps_its_precision_unless_given_another(checkpoint, tmp_path, caplog):
    fit(load(checkpoint("llama")), DATA, tmp_path, steps=1, precision="exact")
    for steps, given, expected in ((2, None, "exact"), (3, "fast", "fast")):
        model = load(checkpoint("llama"))
        seen = watch(model)
        fit(model, DATA, tmp_path, resume=True, steps=steps, precision=given)
        assert seen == {expected}
    assert caplog.text.count("precision was") == caplog.text.count("precision was exact and is now fast") == 1


@pytest.mark.parametrize("loading", [{"dtype": "bfloat16"}, {"quantize": "int4"}])
def test_fast_adapters_resume_bit_for_bit(tmp_path, loading):
    base = checkpoints.write(tmp_path / "base", "qwen3", **checkpoints.BLOCKS_OF_32)
    whole, resumed = load(base, **loading), load(base, **loading)
    settings = {"schedule": "constant", "warmup": 0.0, "precision": "fast"}
    fit(whole, DATA, steps=4, **settings)
    fit(load(base, **loading), DATA, tmp_path / "run", steps=2, **settings)
    fit(resumed, DATA, tmp_path / "run", resume=True, steps=4, **settings)
    torch.testing.assert_close(trained(resumed), trained(whole), rtol=0, atol=0)


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_shards_compute_in_bfloat16_only_on_a_device_that_has_it(checkpoint, monkeypatch, has_bfloat16):
    model = load(checkpoint("llama"), dtype="bfloat16")
    processes = Processes(fakmodels.Recipe(), torch.device("cuda"))
    processes.count, processes.sharding = 2, Sharding(0, 2, processes.device, is_trained=True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0) if has_bfloat16 else (7, 5))
    monkeypatch.setattr(fsdp, "shard_trained", lambda model, sharding, in_bfloat16, casts_inputs: in_bfloat16)
    with ops.precision("fast"):
        assert processes.wrap(model, is_graphed=False) == processes.mixed == has_bfloat16
