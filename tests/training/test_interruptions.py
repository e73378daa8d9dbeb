"""A run loses no work to a closed terminal, an error, a full disk, another run or a change to its base's file."""

import logging
import os
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest
import torch

import fakmodels
from fakmodels.training import optimizer, run
from tests.posix import needs_posix
from tests.training.helpers import IDS, during_step, examples, fit, load, read_lines, trained

DATA = examples(4, 5)


@pytest.fixture
def model(checkpoint):
    return load(checkpoint("llama"))


@pytest.fixture
def assert_resumes_exactly(checkpoint, tmp_path, monkeypatch, caplog):
    """A run of 4 steps in tmp_path, against one that never stopped."""

    def check(after):
        monkeypatch.undo()
        resumed, whole = load(checkpoint("llama")), load(checkpoint("llama"))
        with caplog.at_level("INFO", "fakmodels"):
            fit(resumed, DATA, tmp_path, resume=True, steps=4)
        fit(whole, DATA, steps=4)
        assert f"Resuming after step {after}" in caplog.text
        torch.testing.assert_close(trained(resumed), trained(whole), rtol=0, atol=0)

    return check


@pytest.fixture
def hangup_handler():
    before = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, before)


@needs_posix
def test_a_hangup_saves(model, tmp_path, monkeypatch, hangup_handler, assert_resumes_exactly):
    hangup_handler(lambda *_: pytest.fail("the run did not catch it"))
    during_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGHUP))
    with pytest.raises(SystemExit, match=str(128 + signal.SIGHUP)):
        fit(model, DATA, tmp_path, steps=4)
    assert_resumes_exactly(after=2)


@pytest.mark.skipif(not hasattr(signal, "SIGBREAK"), reason="needs Windows")
def test_ctrl_break_saves(model, tmp_path, monkeypatch, assert_resumes_exactly):
    during_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGBREAK))
    with pytest.raises(SystemExit, match=str(128 + signal.SIGBREAK)):
        fit(model, DATA, tmp_path, steps=4)
    assert_resumes_exactly(after=2)


@needs_posix
def test_under_nohup_a_hangup_stops_nothing(model, monkeypatch, hangup_handler):
    hangup_handler(signal.SIG_IGN)
    during_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGHUP))
    assert len(fit(model, DATA, steps=4).metrics) == 4


@pytest.mark.parametrize("open_pair", ["pipe", pytest.param("openpty", marks=needs_posix)])
def test_a_closed_pipe_or_terminal_saves(model, tmp_path, monkeypatch, open_pair, assert_resumes_exactly):
    reader, writer = getattr(os, open_pair)()
    with open(writer, "w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr("fakmodels.training.display._LOG_SECONDS", 0)
        monkeypatch.setenv("TTY_COMPATIBLE", "0")  # a line at each step, and not a bar that is drawn by the clock
        during_step(monkeypatch, 2, lambda: os.close(reader))
        with pytest.raises(BrokenPipeError, match="terminal or pipe was closed"):
            fakmodels.train(model, DATA, tmp_path, fakmodels.Recipe(steps=4))
        print("later writes do not fail", file=stream, flush=True)
        assert_resumes_exactly(after=2)


def run_out_of_memory(*_):
    raise MemoryError


def test_a_step_that_fails_saves_those_before_it(model, tmp_path, monkeypatch, assert_resumes_exactly):
    during_step(monkeypatch, 3, lambda: model.model.layers[1].register_forward_hook(run_out_of_memory))
    with pytest.raises(MemoryError):
        fit(model, DATA, tmp_path, steps=4)
    assert_resumes_exactly(after=2)


def test_an_update_that_fails_halfway_is_not_saved(model, tmp_path, monkeypatch, assert_resumes_exactly):
    during_step(monkeypatch, 4, lambda: monkeypatch.setattr(optimizer, "adamw", lambda **_: run_out_of_memory()))
    with pytest.raises(MemoryError):
        fit(model, DATA, tmp_path, steps=4, save_every=2)
    assert_resumes_exactly(after=2)


def disk_of(monkeypatch, folder, size):
    def usage(_):
        return SimpleNamespace(total=size, free=size - sum(path.stat().st_size for path in folder.iterdir()))

    monkeypatch.setattr(shutil, "disk_usage", usage)


def test_a_run_whose_result_cannot_fit_does_not_start(model, tmp_path, monkeypatch):
    disk_of(monkeypatch, tmp_path, 1000)
    with pytest.raises(OSError, match="no room for the result"):
        fit(model, DATA, tmp_path, steps=1)
    assert not list(tmp_path.iterdir())


def test_no_checkpoint_takes_the_room_that_the_model_needs(model, tmp_path, monkeypatch):
    """A checkpoint of float32 weights is three times their size."""
    disk_of(monkeypatch, tmp_path, 3.5 * sum(each.nbytes for each in model.parameters()))
    fit(model, DATA, tmp_path, method="full", steps=3, save_every=1)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model.safetensors"]
    assert torch.equal(load(tmp_path)(IDS), model(IDS))


def test_a_run_that_stops_with_no_room_for_a_checkpoint_saves_its_weights(model, tmp_path, monkeypatch):
    disk_of(monkeypatch, tmp_path, 2 * sum(each.nbytes for each in model.parameters()))
    during_step(monkeypatch, 2, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit(model, DATA, tmp_path, method="full", steps=3)
    assert torch.equal(load(tmp_path)(IDS), model(IDS))


@needs_posix
def test_a_disk_that_is_full_for_a_while_costs_no_step_and_no_line(model, tmp_path, monkeypatch, caplog):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    during_step(monkeypatch, 2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, before[1])))  # within line 2
    during_step(monkeypatch, 4, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, before))
    monkeypatch.setattr(logging.getLogger("fakmodels"), "handlers", [])  # stderr may be a file, and longer than that
    try:
        history = fit(model, DATA, tmp_path, steps=4, save_every=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "Step 2 could not be saved" in caplog.text
    assert read_lines(tmp_path / "metrics.jsonl", without=()) == history.metrics
    assert torch.equal(load(tmp_path)(IDS), model(IDS))


@pytest.mark.parametrize("flags", [{}, {"resume": True}, {"overwrite": True}])
def test_one_run_holds_a_folder_at_a_time(checkpoint, model, tmp_path, monkeypatch, flags):
    def start_another():
        with pytest.raises(OSError, match="another run is using"):
            fit(load(checkpoint("llama")), DATA, tmp_path, steps=1, **flags)

    during_step(monkeypatch, 2, start_another)
    fit(model, DATA, tmp_path, steps=3)
    assert [line["step"] for line in read_lines(tmp_path / "metrics.jsonl")] == [1, 2, 3]


def test_a_run_that_came_while_another_loaded_is_not_overwritten(checkpoint, model, tmp_path, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        fit(load(checkpoint("llama")), DATA, tmp_path / "out", steps=2)
        return run.prepare(*arguments)

    monkeypatch.setattr(run, "prepare", overtaken)
    with pytest.raises(FileExistsError, match="already holds"):
        fit(model, DATA, tmp_path / "out", steps=1)
    assert len(read_lines(tmp_path / "out/metrics.jsonl")) == 2


def by_train(model):
    fit(model, DATA, method="full", steps=1, lr=1e-2)


def by_a_loop_of_ones_own(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    model.train()(IDS, labels=IDS).backward()
    optimizer.step()


@pytest.mark.parametrize("take_a_step", [by_train, by_a_loop_of_ones_own])
def test_trained_weights_survive_a_copy_over_the_bases_file(checkpoint, tmp_path, take_a_step):
    base = shutil.copytree(checkpoint("qwen3"), tmp_path / "base")
    model = load(base)
    take_a_step(model)
    before = trained(model)
    shutil.copyfile(checkpoint("qwen3") / "model.safetensors", base / "model.safetensors")
    torch.testing.assert_close(trained(model), before, rtol=0, atol=0)
