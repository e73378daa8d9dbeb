"""A sharded run's checkpoint: each process writes its own parts, as safetensors."""

import shutil

import pytest
from safetensors.torch import load_file

from fakmodels.cli import main
from tests.training.helpers import finish, start, write_rows
from tests.training.test_processes import assert_same_run


@pytest.mark.slow
def test_each_process_saves_its_own_part_and_any_number_resumes(checkpoint, tmp_path, capsys):
    """Neither the five experts nor the vocabulary divide evenly."""
    data = write_rows(tmp_path / "rows.jsonl", 20)
    flags = ["--model", checkpoint("gpt_oss"), "--data", data, "--method", "full", "--lr", 1e-3, "--device", "cpu"]
    flags += ["--schedule", "constant", "--warmup", 0, "--eval-every", 2]

    def alone(folder, *more, steps=8):
        return main(["train", *map(str, [*flags, "--batch-size", 6, "--steps", steps, "--output", folder, *more])])

    assert alone(tmp_path / "one") == 0
    out = tmp_path / "out"
    assert alone(out, steps=2) == 0
    sharded = [*flags, "--shard", "--output", out, "--resume"]
    finish(start(*sharded, "--batch-size", 3, "--steps", 4, "--save-every", 1, processes=2))
    (shards,) = out.glob("*.shards")
    assert list(load_file(out / "checkpoint.safetensors")) == ["header"]
    whole = (tmp_path / "one/checkpoint.safetensors").stat().st_size
    assert [path.suffix for path in shards.iterdir()] == [".safetensors"] * 2
    assert all(path.stat().st_size < 0.62 * whole for path in shards.iterdir())

    damaged = shutil.copytree(out, tmp_path / "damaged")
    min((damaged / shards.name).iterdir()).unlink()
    assert alone(damaged, "--resume") == 1
    assert "does not fit this run" in capsys.readouterr().err

    finish(start(*sharded, "--batch-size", 2, "--steps", 6, processes=3))
    assert alone(out, "--resume") == 0
    assert not list(out.glob("*.shards"))
    assert_same_run(out, tmp_path / "one")
