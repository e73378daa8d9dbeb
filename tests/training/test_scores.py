"""Scores that explain: fields, intervals, confusion tables, and the base that a run began from."""

import json
import random

import pytest
from scipy.stats import binomtest
from sklearn.metrics import accuracy_score, confusion_matrix, f1_score

import fakmodels
from fakmodels.cli.score_tables import show_scores
from fakmodels.evaluation.fields import OTHER, field_scores, interval
from fakmodels.exporting import export
from tests import checkpoints
from tests.training.helpers import adapted, fit, load

ROWS = [{"prompt": "Hi", "completion": "Ahoy"}]


@pytest.mark.parametrize(("right", "count"), [(0, 1), (7, 8), (8, 8), (40, 100)])
def test_the_interval_is_wilsons(right, count):
    expected = binomtest(right, count).proportion_ci(method="wilson")
    assert interval([True] * right + [False] * (count - right)) == pytest.approx(list(expected), abs=1e-12)


def test_classes_are_scored_as_scikit_learn_scores_them():
    draw = random.Random(0)
    expected, given = draw.choices("abcd", [8, 4, 2, 1], k=60), draw.choices("abcz", k=60)
    fields, parses = field_scores([(one, f" {other}\n") for one, other in zip(expected, given, strict=True)], None)
    scores = fields["answer"]
    assert scores["accuracy"] == pytest.approx(accuracy_score(expected, given))
    assert scores["macro_f1"] == pytest.approx(f1_score(expected, given, labels=list("abcd"), average="macro"))
    table = [[scores["confusion"][row].get(column, 0) for column in (*"abcd", OTHER)] for row in "abcd"]
    assert table == confusion_matrix(expected, given, labels=list("abcdz"))[:4].tolist()
    assert parses == []


def test_each_field_of_an_object_is_scored_and_what_does_not_parse_is_wrong():
    expected = '{"Queue": "A", "Tags": {"x": 1, "y": 2}}'
    given = ['{"Tags":{"y":2,"x":1},"Queue":"A"}', '{"Queue": "A"}', '{"Queue": "A", ', '["A"]']
    fields, parses = field_scores([(expected, each) for each in given], None)
    assert parses == [True, True, False, False]
    assert {name: scores["accuracy"] for name, scores in fields.items()} == {"Queue": 0.5, "Tags": 0.25}


def test_prose_has_no_classes():
    assert field_scores([("One thing.", "a"), ("Another.", "b")], None) == ({}, [])
    assert field_scores([("Long " * 20, "a")] * 2, "Reply") == ({}, [])


@pytest.mark.parametrize(("classes", "row"), [(2, "2 [b]\\x1b1 1 . ."), (30, "[b]\\x1b1 [b]\\x1b0 1")])
def test_the_terminal_shows_which_class_was_taken_for_which(capsys, classes, row):
    fields, _ = field_scores([(f"[b]\x1b{number}", "[b]\x1b0") for number in range(classes)], "Queue")
    show_scores({"rows": classes, "fields": fields})
    assert row in [" ".join(line.split()) for line in capsys.readouterr().err.splitlines()]


def loss(model):
    return fakmodels.evaluate(model, ROWS, generate=False)["loss"]


def base_loss(folder):
    return fakmodels.evaluate(load(folder), ROWS, generate=False, base=True)["base"]["loss"]


def test_the_base_of_an_adapter_that_was_trained_further_is_the_first_adapter(checkpoint, tmp_path):
    fakmodels.save_adapter(adapted(checkpoint("llama")), tmp_path / "first")
    fit(load(tmp_path / "first"), ROWS, tmp_path / "second", steps=1)
    export(tmp_path / "second", tmp_path / "merged")
    first = loss(load(tmp_path / "first"))
    assert base_loss(tmp_path / "second") == base_loss(tmp_path / "merged") == first != loss(load(checkpoint("llama")))
    fakmodels.save_adapter(adapted(checkpoint("llama"), std=0.1), tmp_path / "first")
    with pytest.raises(ValueError, match="first has changed since the run began from it"):
        base_loss(tmp_path / "second")


@pytest.mark.parametrize("stored", [None, "int8"])
def test_the_base_is_quantised_as_it_was_in_training(tmp_path, stored):
    dense = checkpoints.write(tmp_path / "dense", "qwen2", **checkpoints.BLOCKS_OF_32)
    fakmodels.save(load(dense, quantize=stored), tmp_path / "base")
    fakmodels.save_adapter(adapted(tmp_path / "base", quantize="int8"), tmp_path / "first")
    fit(load(tmp_path / "first"), ROWS, tmp_path / "second", steps=1)
    assert base_loss(tmp_path / "second") == loss(load(tmp_path / "first"))


def test_the_base_of_a_full_fine_tune_is_loaded(checkpoint, tmp_path):
    fit(load(checkpoint("llama")), ROWS, tmp_path, method="full", steps=1, lr=1e-2)
    assert base_loss(tmp_path) == loss(load(checkpoint("llama"))) != loss(load(tmp_path))
    assert json.loads((tmp_path / "model_notes.json").read_text())["start"]["source"] == str(
        checkpoint("llama").resolve()
    )
