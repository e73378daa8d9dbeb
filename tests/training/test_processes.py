"""Runs in processes of their own: two at once, and ones that are killed."""

import os
import random
import signal
import time

import pytest
from safetensors.torch import load_file

from fakmodels.cli import main
from tests.flags import overridden
from tests.posix import needs_posix
from tests.training.helpers import finish, read_lines, run_here, start, write_rows


@pytest.fixture
def flags(checkpoint, tmp_path):
    """19 rows to train on, so that the last step of an epoch leaves one process with nothing."""
    data = write_rows(tmp_path / "rows.jsonl", 20)
    return lambda family: ["--model", checkpoint(family), "--data", data, "--eval-fraction", 0.05, "--device", "cpu"]


def wait_for_step(process, folder, step):
    path, deadline = folder / "metrics.jsonl", time.monotonic() + 120
    while process.poll() is None and not (path.exists() and path.read_text().count("\n") >= step):
        assert time.monotonic() < deadline
        time.sleep(0.002)


def assert_same_run(actual, expected):
    for name in ("metrics.jsonl", "held_out.jsonl"):
        for ours, theirs in zip(read_lines(actual / name), read_lines(expected / name), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-4)
    (name,) = (path.name for path in expected.glob("*model.safetensors"))
    ours, theirs = load_file(actual / name), load_file(expected / name)
    assert {key: each.dtype for key, each in ours.items()} == {key: each.dtype for key, each in theirs.items()}
    assert max((ours[key] - theirs[key]).abs().double().mean() for key in theirs) < 1e-5


@pytest.mark.parametrize(
    ("family", "method", "sharding"),
    [
        ("gpt_oss", "lora", []),
        pytest.param("qwen3", "full", [], marks=pytest.mark.slow),
        pytest.param("gemma3_text", "full", ["--shard", "--activation-checkpointing", "on"], marks=pytest.mark.slow),
    ],
)
def test_two_processes_match_one(flags, tmp_path, family, method, sharding):
    common = [*flags(family), "--method", method, "--steps", 6, "--lr", 1e-3, "--eval-every", 2]
    run_here(*common, "--batch-size", 6, "--output", tmp_path / "one")
    two = start(*common, *sharding, "--batch-size", 1, "--grad-accum", 3, "--output", tmp_path / "two", processes=2)
    assert f"on 2 {'shards' if sharding else 'replicas'}" in finish(two)
    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
def test_the_router_loss_and_the_saved_dtype_do_not_depend_on_the_processes(flags, tmp_path):
    common = [*flags("gpt_oss"), "--method", "full", "--dtype", "bfloat16", "--router-loss-weight", 0.5, "--steps", 1]
    common += ["--eval-fraction", 0]  # two processes would score their float32 weights, and one its rounded ones
    run_here(*common, "--batch-size", 1, "--grad-accum", 2, "--output", tmp_path / "one")
    finish(start(*common, "--batch-size", 1, "--shard", "--output", tmp_path / "two", processes=2))
    assert_same_run(tmp_path / "two", tmp_path / "one")


def assert_identical(actual, expected):
    assert {path.name for path in actual.iterdir()} == {path.name for path in expected.iterdir()}
    assert read_lines(actual / "metrics.jsonl") == read_lines(expected / "metrics.jsonl")
    for path in (*expected.glob("*.safetensors"), expected / "held_out.jsonl"):
        assert (actual / path.name).read_bytes() == path.read_bytes()


@needs_posix
def test_sigterm_saves_and_another_process_resumes_exactly(flags, tmp_path):
    common = [*flags("qwen3"), "--dropout", 0.1, "--schedule", "constant", "--warmup", 0, "--threads", 1]
    common += ["--eval-every", 10]
    process = start(*common, "--steps", 10**6, "--output", tmp_path / "out")
    wait_for_step(process, tmp_path / "out", 3)
    process.terminate()
    assert "Stopped after step" in finish(process, 128 + signal.SIGTERM)
    assert (tmp_path / "out/checkpoint.safetensors").exists()
    common += ["--steps", len(read_lines(tmp_path / "out/metrics.jsonl")) + 12]
    run_here(*common, "--output", tmp_path / "out", "--resume")
    run_here(*common, "--output", tmp_path / "whole")
    assert_identical(tmp_path / "out", tmp_path / "whole")


@pytest.mark.slow
@needs_posix
def test_closing_the_terminal_saves_and_frees_the_folder(flags, tmp_path, capsys):
    common = [*flags("qwen3"), "--output", tmp_path / "out", "--steps", 10**6, "--threads", 1]
    terminal, its_device = os.openpty()
    name = os.ttyname(its_device)

    def take_the_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.close(os.open(name, os.O_RDWR))  # the first that a new session opens is its own

    process = start(*common, stderr=its_device, start_new_session=True, preexec_fn=take_the_terminal)
    os.close(its_device)
    try:
        wait_for_step(process, tmp_path / "out", 3)
        assert main(overridden("train", *common, "--resume", "--steps", 1)) == 1
        assert "another run is using" in capsys.readouterr().err
    finally:
        os.close(terminal)
        finish(process, 128 + signal.SIGHUP)
    steps = len(read_lines(tmp_path / "out/metrics.jsonl"))
    run_here(*common, "--resume", "--steps", steps + 1)
    assert f"Resuming after step {steps}" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("method", ["--dropout 0.1", "--method full --dtype bfloat16"])
def test_a_run_killed_at_random_moments_always_resumes(flags, tmp_path, method):
    """Each step is followed by a checkpoint, so a kill often lands inside a write. The last lands as the run ends."""
    common = [*flags("gpt_oss"), *method.split(), "--steps", 30, "--batch-size", 1, "--save-every", 1, "--threads", 1]
    run_here(*common, "--output", tmp_path / "whole")
    draw, out = random.Random(0), tmp_path / "out"
    for step in (5, 15, 30):
        process = start(*common, "--output", out, "--resume")
        wait_for_step(process, out, step)
        time.sleep(draw.uniform(0, 0.04))
        process.kill()
        errors = process.communicate()[1]
        assert process.returncode in (0, -signal.SIGKILL if os.name == "posix" else 1), errors
    run_here(*common, "--output", out, "--resume")
    assert_identical(out, tmp_path / "whole")
