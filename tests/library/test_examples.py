import runpy
import sys
from pathlib import Path

import pytest

from fakmodels.families import family

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def output_of(capsys, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.setattr(family, "_FAMILIES", dict(family._FAMILIES))
        runpy.run_path(EXAMPLES / f"{name}.py", run_name="__main__")
        return capsys.readouterr().out

    return run


def test_every_example_is_run_here():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} <= globals().keys()


def test_rewards():
    reward = runpy.run_path(EXAMPLES / "rewards.py")["right_and_brief"]
    answers = ["3 and 4 make 7.", "7 and 4 make 11.", "Seven.", "Well, " * 12 + "7"]
    assert reward(answers, total=[7] * 4) == [1, 0, 0, 0]


def test_ops_in_your_model(output_of):
    first, *_, last = (float(line.split()[-1]) for line in output_of("ops_in_your_model").splitlines())
    assert last < 0.1 < 2 < first


@pytest.mark.slow
def test_own_training_loop(output_of, smollm2, tmp_path):
    assert output_of("own_training_loop", tmp_path) == "Seven green teapots.\n"
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_read_activations(output_of, smollm2):
    assert output_of("read_activations").endswith("after layer 30: ' Paris'\n")


def test_new_architecture(output_of):
    assert output_of("new_architecture") == "[[3, 4, 5, 6, 7]]\n"


def test_new_family(output_of):
    assert output_of("new_family") == "Mistral agrees: True\n"
