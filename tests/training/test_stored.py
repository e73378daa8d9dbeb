"""Files of format version 1, which every later release must still open. Never write stored/ again."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from fakmodels.training.data import Example
from tests.training.helpers import fit, load

STORED = Path(__file__).parent / "stored"
ROWS = [[(7 * row + at * at) % 48 for at in range(5 + row)] for row in range(5)]
DATA = [Example(ids, [-100, -100, *ids[2:]]) for ids in ROWS]
SETTINGS = {"rank": 2, "lr": 0.01, "batch_size": 2, "schedule": "constant", "warmup": 0.0}


@pytest.fixture
def expected():
    return json.loads((STORED / "expected.json").read_text())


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
