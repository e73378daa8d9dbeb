"""Files of format version 1, which every later release must still open. Never write stored/ again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from fakmodels import ops
from fakmodels.data import Example
from tests.training.helpers import during_step, edit_json, fit, load

STORED = Path(__file__).parent / "stored"
ROWS = [[(7 * row + at * at) % 48 for at in range(5 + row)] for row in range(5)]
DATA = [Example(ids, [-100, -100, *ids[2:]]) for ids in ROWS]
SETTINGS = {"rank": 2, "lr": 0.01, "batch_size": 2, "schedule": "constant", "warmup": 0.0}


@pytest.fixture
def expected():
    return json.loads((STORED / "expected.json").read_text())


@ops.precision("exact")
def test_a_quantised_model_and_its_adapter(expected):
    for name, adapter in (("int4 logits", None), ("adapted logits", STORED / "lora-run")):
        logits = load(STORED / "int4", adapter=adapter)(torch.tensor(ROWS[:1]))[0, -1]
        assert logits.tolist() == pytest.approx(expected[name], abs=1e-4)


@pytest.mark.parametrize(("method", "base"), [("lora", "int4"), ("full", "bfloat16")])
def test_a_run_resumes(expected, tmp_path, method, base):
    folder = shutil.copytree(STORED / f"{method}-run", tmp_path / "run")
    metrics = fit(load(STORED / base), DATA, folder, resume=True, method=method, steps=5, **SETTINGS).metrics
    assert metrics[1] == json.loads((STORED / f"{method}-run/metrics.jsonl").read_text().splitlines()[1])
    assert [line["loss"] for line in metrics] == pytest.approx(expected[f"{method} losses"], abs=2e-3)


def resume(folder, data=DATA, **settings):
    return fit(load(STORED / "int4"), data, folder, resume=True, **SETTINGS | settings)


@pytest.mark.parametrize("stored", [{}, {"precision": "auto"}])
def test_a_run_that_was_trained_exactly_goes_on_so(tmp_path, monkeypatch, caplog, stored):
    folder = shutil.copytree(STORED / "lora-run", tmp_path / "run")
    edit_json(folder / "run.json", settings=json.loads((folder / "run.json").read_text())["settings"] | stored)
    seen = []
    for steps in (3, 4):  # the second time, from the run.json that the first wrote
        during_step(monkeypatch, steps, lambda: seen.append(ops.current_precision()))
        resume(folder, steps=steps)
    assert seen == ["exact", "exact"]
    assert "precision was" not in caplog.text


def test_a_run_is_checked_by_the_fingerprints_that_it_has(tmp_path):
    folder = shutil.copytree(STORED / "lora-run", tmp_path / "run")
    reworded = [Example([9, *DATA[0].ids[1:]], DATA[0].labels), *DATA[1:]]
    for data in (DATA[1:], reworded):
        with pytest.raises(ValueError, match="its data has changed"):
            resume(folder, data, steps=3)
    model = load(STORED / "int4")
    model.model.norm.weight.data += 1
    with pytest.raises(ValueError, match="its base model has changed"):
        fit(model, DATA, folder, resume=True, steps=3, **SETTINGS)


def test_targets_that_were_stored_as_null_are_the_default(tmp_path):
    folder = shutil.copytree(STORED / "lora-run", tmp_path / "run")
    settings = json.loads((folder / "run.json").read_text())["settings"]
    edit_json(folder / "run.json", settings=settings | {"targets": None})
    assert len(resume(folder, steps=3).metrics) == 3
