"""A run keeps the weights of its best step, stops when it no longer improves, and says what it did."""

import json
import signal

import pytest
import torch

import fakmodels
from fakmodels.training.train_step import TrainStep
from tests.training.helpers import IDS, adapted, during_step, examples, finish, fit, load, read_lines, start, write_rows
from tests.training.test_processes import assert_identical

DATA = examples(4, 5, 6, 7)
STEADY = {"eval_fraction": 0.25, "eval_every": 1, "schedule": "constant", "warmup": 0.0, "lr": 1e-2}
LOSSES = [9, 5, 3, 4, 3.5, 6, 2, 7]  # by step


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(TrainStep, "held_out_figures", lambda self, _: {"loss": LOSSES[self.optimizer.steps_taken]})


def record(folder):
    return json.loads((folder / "run.json").read_text())


@pytest.mark.parametrize(("method", "dtype"), [("lora", "float32"), ("full", "bfloat16")])
def test_the_folder_and_the_model_hold_the_best_step(checkpoint, tmp_path, scripted, method, dtype):
    def run(name, **settings):
        model = load(checkpoint("llama"), dtype=dtype)
        fit(model, DATA, name and tmp_path / name, method=method, **STEADY | settings)
        return model(IDS)

    second, fifth = run(None, steps=2), run(None, steps=5, keep="last")
    assert not torch.equal(second, fifth)
    for logits in (run(None, steps=5), run("out", steps=5), load(tmp_path / "out", dtype=dtype)(IDS)):
        assert torch.equal(logits, second)
    assert record(tmp_path / "out")["result"] == {"step": 2, "steps_taken": 5, "held_out": {"loss": 3}}
    run("out", steps=5, keep="last", resume=True)
    assert torch.equal(load(tmp_path / "out", dtype=dtype)(IDS), fifth)


@pytest.mark.parametrize("stop", [2, 3])
@pytest.mark.parametrize(("method", "dtype"), [("lora", "float32"), ("full", "bfloat16")])
def test_resuming_is_exact_and_patience_is_remembered(checkpoint, tmp_path, monkeypatch, scripted, method, dtype, stop):
    def run(name, **settings):
        settings |= STEADY | {"method": method, "steps": 7, "patience": 3}
        return fit(load(checkpoint("llama"), dtype=dtype), DATA, tmp_path / name, **settings)

    assert len(run("whole").metrics) == 5
    during_step(monkeypatch, stop, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run("out")
    for _ in range(2):  # the second time, it has stopped already
        run("out", resume=True)
        assert_identical(tmp_path / "out", tmp_path / "whole")
        assert record(tmp_path / "out") == record(tmp_path / "whole")


def test_a_run_that_kept_its_last_step_competes_from_there(checkpoint, tmp_path, scripted):
    fit(load(checkpoint("llama")), DATA, tmp_path, steps=4, keep="last", **STEADY)
    fit(load(checkpoint("llama")), DATA, tmp_path, steps=5, resume=True, **STEADY)
    assert record(tmp_path)["result"]["step"] == 4


def test_figures_on_other_held_out_data_are_not_compared(checkpoint, tmp_path, scripted, caplog):
    for steps, held_out in ((3, examples(3, seed=1)), (5, examples(3, seed=2))):
        recipe = fakmodels.Recipe(**STEADY | {"eval_fraction": None}, steps=steps)
        fakmodels.train(load(checkpoint("llama")), DATA, tmp_path, recipe, eval_data=held_out, resume=True)
    assert record(tmp_path)["result"]["step"] == 4
    assert "held-out data or the rewards have changed" in caplog.text


def test_the_best_reward_is_the_highest_and_a_loss_to_the_start_is_reported(checkpoint, tmp_path, caplog):
    def reward(completions, trainer_state):
        return [[9, 1, 5, 2][trainer_state.global_step]] * len(completions)

    recipe = fakmodels.Recipe(**STEADY, objective="grpo", steps=3, group_size=2, max_new_tokens=1, trl_rewards=True)
    fakmodels.train(load(checkpoint("llama")), [{"prompt": "a"}, {"prompt": "b"}], tmp_path, recipe, reward=reward)
    assert record(tmp_path)["result"]["step"] == 2
    assert "better before training" in caplog.text


def test_patience_needs_held_out_rows(checkpoint):
    with pytest.raises(ValueError, match="--patience needs held-out rows"):
        fit(load(checkpoint("llama")), DATA, patience=1)


def test_the_record_has_the_settings_that_were_used(checkpoint, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", 10)
    fakmodels.save_adapter(adapted(checkpoint("llama"), targets=["q_proj"]), tmp_path / "first")
    fit(load(tmp_path / "first"), data, tmp_path / "out", epochs=1, eval_fraction=None)
    found = record(tmp_path / "out")
    assert found["summary"] == (
        f"A LoRA adapter for {checkpoint('llama').resolve()} with the adapter {tmp_path.resolve() / 'first'}, "
        f"trained by sft on 9 examples from {data}, with 1 held out."
    )
    used = {"rank": 4, "alpha": 32, "targets": ["q_proj"], "lr": 3e-4, "steps": 3, "max_length": 512, "keep": "best"}
    assert found["settings"].items() >= used.items()
    assert "group_size" not in found["settings"]


@pytest.mark.release
def test_shards_keep_the_best_step_and_one_process_resumes_it(checkpoint, tmp_path):
    flags = ["--model", checkpoint("llama"), "--data", write_rows(tmp_path / "rows.jsonl", 4), "--method", "full"]
    (tmp_path / "other.txt").write_text("ZQXJKV#@%&")
    flags += ["--eval-data", tmp_path / "other.txt", "--eval-every", 1, "--lr", 1e-2, "--output", tmp_path / "out"]
    finish(start(*flags, "--steps", 6, "--batch-size", 1, "--shard", processes=2))
    best = min(read_lines(tmp_path / "out/held_out.jsonl")[1:], key=lambda line: line["loss"])
    assert record(tmp_path / "out")["result"]["step"] == best["step"] < 6
    kept = load(tmp_path / "out")
    assert fakmodels.evaluate(kept, tmp_path / "other.txt")["loss"] == pytest.approx(best["loss"], rel=1e-4)
    logits = kept(IDS)
    finish(start(*flags, "--steps", 6, "--batch-size", 2, "--resume"))
    assert torch.equal(load(tmp_path / "out")(IDS), logits)
