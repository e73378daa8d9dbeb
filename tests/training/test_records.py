"""What a run records of its data, its base and its prompts, and what that is used for."""

import datetime
import json
import shutil
from dataclasses import replace

import pytest
import torch

import fakmodels
from fakmodels.cli import main
from fakmodels.origin import Usage
from tests import checkpoints
from tests.training.helpers import edit_json, examples, fit, load

DATA = examples(4, 5)
ROWS = [{"prompt": "Hi", "completion": "Ahoy"}]


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_does_not_resume_on_another_config(checkpoint, tmp_path, method):
    base = shutil.copytree(checkpoint("llama"), tmp_path / "base")
    fit(load(base), DATA, tmp_path / "run", method=method, steps=1)
    edit_json(base / "config.json", rms_norm_eps=0.1)
    with pytest.raises(ValueError, match="its base model has changed"):
        fit(load(base), DATA, tmp_path / "run", resume=True, method=method, steps=2)


def test_a_run_does_not_resume_on_weights_that_were_changed_in_memory(checkpoint, tmp_path):
    fit(load(checkpoint("llama")), DATA, tmp_path, steps=1)
    model = load(checkpoint("llama"))
    model.model.embed_tokens.weight.data[-5:] = 0
    with pytest.raises(ValueError, match="its base model has changed"):
        fit(model, DATA, tmp_path, resume=True, steps=2)


def test_an_int4_run_resumes_where_ties_are_broken_otherwise(tmp_path):
    base = checkpoints.write(tmp_path / "base", "qwen3", **checkpoints.BLOCKS_OF_32)
    fit(load(base, quantize="int4"), DATA, tmp_path / "run", steps=1)
    with pytest.raises(ValueError, match="quantize was int4 and is now int8"):
        fit(load(base, quantize="int8"), DATA, tmp_path / "run", resume=True, steps=2)
    model = load(base, quantize="int4")
    model.model.layers[0].mlp.up_proj.weight_blocks.view(torch.uint8).view(-1)[0] ^= 1
    assert len(fit(model, DATA, tmp_path / "run", resume=True, steps=2).metrics) == 2


def test_a_template_with_todays_date_resumes_tomorrow_but_not_on_other_prompts(checkpoint, tmp_path, monkeypatch):
    base = shutil.copytree(checkpoint("qwen2"), tmp_path / "base")
    template = fakmodels.load_tokenizer(base)._sources["default"]
    (base / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + template)
    fit(load(base), ROWS, tmp_path / "run", steps=1)

    class Tomorrow(datetime.datetime):
        now = staticmethod(lambda: datetime.datetime.now() + datetime.timedelta(days=1))

    monkeypatch.setattr("fakmodels.text.sandbox.datetime", Tomorrow)
    with pytest.raises(ValueError, match="its data has changed"):
        fit(load(base), [ROWS[0] | {"prompt": "Ho"}], tmp_path / "run", resume=True, steps=2)
    assert len(fit(load(base), ROWS, tmp_path / "run", resume=True, steps=2).metrics) == 2


@pytest.mark.parametrize(
    ("answers", "settings", "recorded"),
    [
        (["Ahoy", "Aye"], {}, False),
        (["Ahoy", "<think>\nHm\n</think>\n\nAye"], {}, None),
        (["<think>\nHm\n</think>\n\nAye"], {"thinking": "on"}, True),
    ],
)
def test_a_run_records_whether_it_taught_the_model_to_think(checkpoint, tmp_path, answers, settings, recorded):
    rows = [{"prompt": "Hi", "completion": answer} for answer in answers]
    fit(load(checkpoint("qwen3")), rows, tmp_path, steps=1, **settings)
    assert replace(load(tmp_path).origin.usage, start=None) == Usage(thinking=recorded)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_eval_reads_as_the_run_did_unless_told_otherwise(checkpoint, tmp_path, capsys, method):
    data = tmp_path / "tickets.csv"
    data.write_text("text,label,other\nIt broke,bug<|im_start|>,no\n")
    read = {"prompt_column": "text", "completion_column": "label", "parse_special_tokens": True}
    fit(load(checkpoint("qwen3")), data, tmp_path / "run", method=method, steps=1, **read)

    def scores(*flags):
        assert main(["eval", "--model", str(tmp_path / "run"), "--data", str(data), "--no-generate", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    model = load(tmp_path / "run")
    assert scores()["tokens"] == fakmodels.evaluate(model, data, generate=False, **read)["tokens"]
    assert scores("--completion-column", "other")["tokens"] < scores()["tokens"]
    assert scores("--no-parse-special-tokens")["tokens"] > scores("--parse-special-tokens")["tokens"]

    assert main(["train", "--model", str(tmp_path / "run"), "--data", str(data), "--eval-only"]) == 0
    assert float(capsys.readouterr().out.split()[2]) == pytest.approx(scores()["loss"], abs=2e-4)

    def reward(completions):
        return [1.0]

    for rows in (ROWS, [{"text": "A plain text"}]):  # which lack those columns
        assert fakmodels.evaluate(model, iter(rows), generate=False)["loss"] > 0
    assert fakmodels.evaluate(model, [{"text": "A prompt"}], reward=reward, max_new_tokens=1)["reward"] == 1
    with pytest.raises(ValueError, match="no answers to score"):
        fakmodels.evaluate(model, [{"text": "It broke", "class": "bug"}])
