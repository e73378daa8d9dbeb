"""A run from outside: its flags, its folder, and its ways of stopping and resuming."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file

import fakmodels
from fakmodels.cli import main
from fakmodels.cli.train import parse
from fakmodels.data import load_examples
from fakmodels.training.memory import estimate
from fakmodels.training.splits import prepare
from fakmodels.training.trainable import mark_trainable
from tests.checkpoints import oracle, relative_error
from tests.flags import overridden
from tests.training.helpers import (
    IDS,
    ROOT,
    during_step,
    edit_json,
    examples,
    fit,
    load,
    read_lines,
    train_once,
    trained,
    write_rows,
)

ADAPTER = "adapter_model.safetensors"


@pytest.fixture
def command(checkpoint, tmp_path, capsys):
    """train.py in this process, on 22 rows, into tmp_path/out. It returns stdout and stderr."""
    data = write_rows(tmp_path / "rows.jsonl", 22)

    def run(*flags, status=0):
        given = ["--model", checkpoint("qwen3"), "--data", data, "--output", tmp_path / "out", "--device", "cpu"]
        capsys.readouterr()
        result, printed = main(overridden("train", *given, *flags)), capsys.readouterr()
        assert result == status, printed.err
        return printed

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_defaults_leave_an_adapter_metrics_and_a_curve(command, checkpoint, tmp_path):
    command = partial(command, "--model", checkpoint("qwen2"))
    errors, out = command().err, tmp_path / "out"
    metrics, held_out = read_lines(out / "metrics.jsonl", ()), read_lines(out / "held_out.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, 16))
    assert all(list(line) == ["step", "loss", "grad_norm", "lr", "tokens", "seconds"] for line in metrics)
    assert [line["step"] for line in held_out] == [0, 10, 15]
    assert held_out[-1]["loss"] < held_out[0]["loss"] - 0.5
    assert "tokens/s" in errors
    lines = ElementTree.parse(out / "loss.svg").findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [15, 3]
    for flags, line in (((), held_out[0]), (("--adapter", out), held_out[-1]), (("--model", out), held_out[-1])):
        assert f"held-out loss {line['loss']:.4f}\n" == command("--eval-only", *flags).out


def test_eval_only_gives_transformers_loss(command, checkpoint, tmp_path):
    rows, tokenizer = write_rows(tmp_path / "held.jsonl", 1), fakmodels.load_tokenizer(checkpoint("qwen3"))
    (example,) = load_examples(rows, tokenizer, max_length=512).examples
    expected = oracle(checkpoint("qwen3"))(torch.tensor([example.ids]), labels=torch.tensor([example.labels])).loss
    printed = command("--eval-only", "--eval-data", rows, "--data", "None").out
    assert float(printed.split()[2]) == pytest.approx(expected.item(), abs=2e-4)
    assert not (tmp_path / "out").exists()


def test_eval_only_says_when_it_scored_part_of_the_data(command, tmp_path):
    part, whole = command("--eval-only"), command("--eval-only", "--eval-fraction", 0)
    assert "2 of the 22 examples" in part.err
    assert part.out != whole.out == command("--eval-only", "--eval-data", tmp_path / "rows.jsonl").out


def test_held_out_examples_are_never_trained_on(checkpoint):
    data, spec = examples(*range(1, 41)), load(checkpoint("llama")).spec
    kept, held, *_ = prepare(data, None, fakmodels.Recipe(eval_fraction=0.25), spec, None)
    assert (len(kept), len(held)) == (30, 10)
    assert sorted(kept + held, key=lambda each: len(each.ids)) == data


def test_a_dry_run_and_a_bad_row_need_no_weights(command, checkpoint, tmp_path):
    bare = shutil.copytree(checkpoint("qwen3"), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    shown = command("--model", bare, "--dry-run", "--eval-fraction", 0).out
    assert "[[It is 0<|im_end|>]]" in shown
    assert "Training: 22 examples" in shown
    assert "Memory: about" in shown
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n{"text": \n')
    assert "bad.jsonl, line 3" in command("--model", bare, "--data", tmp_path / "bad.jsonl", status=1).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "dtype", "precision"),
    [
        ("llama", "float32", "fast"),
        ("gemma3_text", "bfloat16", "fast"),
        ("qwen3_moe", "bfloat16", "exact"),
        ("gpt_oss", "bfloat16", "fast"),
    ],
)
def test_the_estimate_of_activations_is_near_what_autograd_saves(checkpoint, family, dtype, precision):
    model, recipe, saved = load(checkpoint(family), dtype=dtype), fakmodels.Recipe(rank=1, precision=precision), {}
    mark_trainable(model, recipe)
    weights = {each.untyped_storage().data_ptr() for each in model.parameters()}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), fakmodels.ops.precision(precision):
        hidden = model.model(torch.ones(1, 200, dtype=torch.long))
    guess = estimate(model, examples(200, prompt=0), recipe, hidden.device)
    measured = sum(size for address, size in saved.items() if address not in weights)
    assert 0.7 < (guess.activations - guess.checkpointed) / measured < 1.2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rank 0", "rank must be 1 or more"),
        ("--rank 100000", "rank 100,000 is more than"),
        ("--lr nan", "lr must be"),
        ("--steps 3 --epochs 2", "steps or epochs"),
        ("--eval-fraction 0.99", "leaves no example"),
        ("--targets q_proj,nothing", "'nothing' matches nothing"),
        ("--method full --dtype float16", "float16 weights cannot"),
        ("--method full --shard", "several processes"),
        ("--max-length 4", "skipped because the prompt fills"),
        ("--trackers nowhere", "'nowhere' is not installed"),
        ("--model tiny-llama", "add --tokenizer"),
        ("--recipe missing", "neither a .toml file nor one of full, low-memory"),
    ],
)
def test_bad_flags_are_named_and_write_nothing(command, tmp_path, flags, message):
    assert message in command(*flags.split(), status=1).err
    assert not (tmp_path / "out").exists()


def test_a_fractional_count_is_refused():
    with pytest.raises(ValueError, match="whole number"):
        fakmodels.Recipe(steps=2.5)


@pytest.mark.parametrize(("given", "kept"), [("q_proj", ("q_proj",)), (["a", "b"], ("a", "b")), (None, ())])
def test_a_recipe_takes_targets_as_add_lora_does(given, kept):
    assert fakmodels.Recipe(targets=given).targets == kept


def test_flags_override_a_recipe(tmp_path):
    text = (
        '\ufeffModel = "m"\r\nbatch-size = 2\r\nrank = 4\r\nepochs = 2\r\ntargets = ["q_proj"]\r\npacking = false\r\n'
    )
    (tmp_path / "mine.toml").write_bytes(text.encode())
    options = parse(["--recipe", str(tmp_path / "mine.toml"), "--rank", "16", "--steps", "5"])
    assert (options.model, options.batch_size, options.targets, options.packing) == ("m", 2, ("q_proj",), False)
    assert (options.rank, options.steps, options.epochs) == (16, 5, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [("rnak = 4", "did you mean 'rank'"), ("rank = true", "rank = True"), ('method = "dora"', "'lora' or 'full'")],
)
def test_a_bad_recipe_names_its_key(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(ValueError, match=rf"mine\.toml: .*{message}"):
        parse(["--recipe", str(tmp_path / "mine.toml")])


@pytest.mark.parametrize("name", [path.stem for path in sorted((ROOT / "configs/recipes").glob("*.toml"))])
def test_shipped_recipes_run(command, tmp_path, name):
    command("--recipe", name, "--steps", 1)
    assert len(read_lines(tmp_path / "out/metrics.jsonl")) == 1


def test_a_run_never_writes_over_its_inputs(checkpoint, tmp_path):
    train_once(fakmodels.load(checkpoint("qwen3")), tmp_path / "adapter")
    with pytest.raises(ValueError, match="being read from"):
        train_once(fakmodels.load(tmp_path / "adapter"), tmp_path / "adapter", overwrite=True)
    copy = shutil.copytree(checkpoint("llama"), tmp_path / "copy")
    with pytest.raises(ValueError, match="being read from"):
        train_once(fakmodels.load(checkpoint("qwen3")), copy, tokenizer=fakmodels.load_tokenizer(copy), overwrite=True)


@pytest.mark.slow
def test_training_does_not_import_torchs_compiler(checkpoint):
    code = (
        "import sys, fakmodels; model = fakmodels.load(sys.argv[1], 'cpu');"
        "fakmodels.train(model, [{'text': 'Hello'}], None, fakmodels.Recipe(steps=1));"
        "sys.exit('torch._dynamo' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, checkpoint("llama")], cwd=ROOT).returncode == 0


def test_other_work_is_never_overwritten_unasked(command, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "thesis.txt").write_text("mine")
    for flags in ((), ("--resume",)):
        assert "already holds thesis.txt" in command(*flags, status=1).err
    command("--overwrite", "--method", "full", "--steps", 2)
    before = contents(out)
    assert "--resume or --overwrite" in command(status=1).err
    assert "being read from" in command("--model", out, "--overwrite", status=1).err
    command("--overwrite", "--targets", "nothing", status=1)
    assert contents(out) == before
    command("--overwrite", "--steps", 1)
    assert (out / "thesis.txt").read_text() == "mine"
    assert not (out / "config.json").exists()
    assert len(read_lines(out / "metrics.jsonl")) == 1


def signal_at(monkeypatch, step, number):
    during_step(monkeypatch, step, lambda: signal.raise_signal(number))


@pytest.mark.parametrize(
    ("stop", "flags"), [(5, "--dropout 0.1"), (7, "--method full --dtype bfloat16 --batch-size 2 --grad-accum 2")]
)
def test_ctrl_c_saves_and_resuming_is_exact(command, tmp_path, monkeypatch, stop, flags):
    flags, whole, out = [*flags.split(), "--steps", 12, "--warmup", 0.7], tmp_path / "whole", tmp_path / "out"
    command(*flags, "--output", whole)
    signal_at(monkeypatch, stop, signal.SIGINT)
    assert f"Stopped after step {stop}" in command(*flags, status=130).err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with (out / "metrics.jsonl").open("a") as file:  # as if it had gone on, and been killed while writing
        file.write(json.dumps({"step": stop + 1}) + '\n{"step": 9')
    (out / ".checkpoint.safetensors.1.partial").write_bytes(b"half")
    assert f"Resuming after step {stop}" in command(*flags, "--resume").err
    assert read_lines(out / "metrics.jsonl") == read_lines(whole / "metrics.jsonl")
    assert contents(out) | {"metrics.jsonl": None} == contents(whole) | {"metrics.jsonl": None}


def test_a_failed_save_leaves_the_last_checkpoint(command, tmp_path, monkeypatch):
    command("--steps", 2)
    before = (tmp_path / "out/checkpoint.safetensors").read_bytes()

    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr("safetensors.torch.save_file", full_disk)
    assert "No space left" in command("--steps", 3, "--resume", status=1).err
    assert (tmp_path / "out/checkpoint.safetensors").read_bytes() == before


def test_only_the_same_run_resumes(command, checkpoint, tmp_path):
    out = tmp_path / "out"
    assert "starting from the first step" in command("--steps", 2, "--resume").err
    other = shutil.copytree(checkpoint("qwen3"), tmp_path / "other")
    changed = load(other)
    changed.model.norm.weight.data += 1
    fakmodels.save(changed, other)
    reworded = tmp_path / "reworded.jsonl"
    reworded.write_text((tmp_path / "rows.jsonl").read_text().replace("What is 7 ", "What's 7 "))
    before = contents(out)
    for flags, message in (
        (("--data", reworded), "its data has changed"),
        (("--rank", 8), "its rank was 16 and is now 8"),
        (("--data", write_rows(tmp_path / "more.jsonl", 23)), "its data has changed"),
        (("--model", other), "its base model has changed"),
        (("--steps", 1), "at step 2, past 1"),
    ):
        assert message in command("--steps", 2, "--resume", *flags, status=1).err
    assert contents(out) == before
    assert "steps was 2 and is now 3" in command("--steps", 3, "--resume", "--batch-size", 2, "--grad-accum", 2).err
    edit_json(out / "run.json", format_version=2)
    assert "format_version 2" in command("--resume", status=1).err
    (out / "checkpoint.safetensors").unlink()
    assert "finished run" in command("--resume", status=1).err


@pytest.mark.parametrize(("save_every", "kept"), [(None, 5), (2, 4)])
def test_a_loss_that_is_not_finite_keeps_the_last_good_state(checkpoint, tmp_path, monkeypatch, save_every, kept):
    good, model, data = load(checkpoint("llama")), load(checkpoint("llama")), examples(4, 5)
    settings = {"schedule": "constant", "warmup": 0.0}
    fit(good, data, steps=kept, **settings)
    during_step(monkeypatch, 6, lambda: model.model.norm.weight.data.mul_(math.inf))
    with pytest.raises(FloatingPointError, match=f"loss is not finite after step 5.*checkpoint of step {kept} is kept"):
        fit(model, data, tmp_path, steps=9, save_every=save_every, **settings)
    assert all(each.isfinite().all() for each in trained(model).values())
    assert torch.equal(load(tmp_path)(IDS), good(IDS))


def test_an_adapters_tokenizer_follows_it_through_training_and_export(checkpoint, tmp_path):
    chat = [{"role": "user", "content": "Hi"}]
    other = fakmodels.load_tokenizer(checkpoint("llama"))
    train_once(fakmodels.load(checkpoint("qwen3")), tmp_path / "first", tokenizer=other)
    train_once(fakmodels.load(tmp_path / "first"), tmp_path / "second")
    assert main(["export", "--model", str(tmp_path / "second"), "--output", str(tmp_path / "merged")]) == 0
    assert fakmodels.load_tokenizer(tmp_path / "merged").encode_chat(chat) == other.encode_chat(chat)


def test_an_adapter_on_retrained_weights_does_not_name_the_old_base(checkpoint, tmp_path):
    train_once(model := fakmodels.load(checkpoint("qwen3")), method="full")
    train_once(model, tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["base_model_name_or_path"] is None


def test_an_adapter_is_trained_further(command, tmp_path):
    command("--steps", 3, "--rank", 2, "--output", tmp_path / "first")
    command("--model", tmp_path / "first", "--steps", 1, "--lr", 1e-9)
    first, second = load_file(tmp_path / "first" / ADAPTER), load_file(tmp_path / "out" / ADAPTER)
    assert max(relative_error(second[name], first[name]) for name in first) < 1e-4
    assert "merge it first" in command("--model", tmp_path / "first", "--method", "full", "--overwrite", status=1).err


@pytest.mark.parametrize("name", ["tiny-qwen3", "tiny-gpt-oss"])
def test_from_random_weights_to_one_answer_that_stops(command, checkpoint, tmp_path, name):
    source = shutil.copytree(checkpoint("qwen2"), tmp_path / "tokenizer")
    edit_json(source / "tokenizer_config.json", pad_token="<|im_end|>")  # the same as EOS
    rows = write_rows(tmp_path / "two.jsonl", 2)
    command("--model", name, "--tokenizer", source, "--data", rows, "--steps", 80, "--lr", 5e-3, "--no-packing")
    model, tokenizer = load(tmp_path / "out"), fakmodels.load_tokenizer(tmp_path / "out")
    prompt = tokenizer.encode_chat([{"role": "user", "content": "What is 1 and 1?"}])
    (answer,) = fakmodels.generate(model, [prompt], max_new_tokens=60, temperature=0.0)
    assert tokenizer.decode(answer) == "It is 2!"
    assert relative_error(model(IDS), oracle(tmp_path / "out")(IDS).logits) < 1e-4


def test_trackers_get_each_step_and_held_out_loss(checkpoint, monkeypatch):
    from accelerate import tracking

    seen = []

    class Tracker(tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "wandb", False, None

        def __init__(self, project):
            super().__init__()

        def log(self, values, step):
            seen.append((step, values))

        def finish(self):
            seen.append("finished")

    monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, "wandb", Tracker)
    monkeypatch.setattr(tracking, "get_available_trackers", lambda: [tracking.LoggerType.WANDB])
    history = fit(load(checkpoint("llama")), examples(3, 4), steps=1, trackers=("wandb",), eval_fraction=0.5)
    assert seen[0] == (0, {"held_out/loss": history.held_out[0]["loss"]})
    assert seen[1][1]["train/loss"] == history.metrics[0]["loss"]
    assert seen[3:] == ["finished"]


def test_training_neither_needs_nor_sets_accelerates_global_state(checkpoint):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    def losses():
        return [line["loss"] for line in fit(load(checkpoint("llama")), examples(3, 4), steps=2).metrics]

    AcceleratorState._reset_state(reset_partial_state=True)
    alone = losses()
    try:
        Accelerator(cpu=True, mixed_precision="bf16")  # as a Trainer does; it fails if the run had fixed another
        assert losses() == alone
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def test_the_python_call_takes_rows_and_leaves_the_rest_of_the_program_alone(checkpoint, tmp_path, monkeypatch, capfd):
    model, random_state = load(checkpoint("llama")), torch.get_rng_state()
    monkeypatch.chdir(tmp_path)
    capfd.readouterr()
    history = fit(model, [{"prompt": "Hi", "completion": "Ahoy"}], steps=2)
    assert len(history.metrics) == 2
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (model.training, os.listdir(), capfd.readouterr()) == (False, [], ("", ""))


@pytest.mark.slow
def test_the_sample_run_changes_the_real_models_answers(smollm2, tmp_path):
    model, tokenizer = load(smollm2), fakmodels.load_tokenizer(smollm2)
    question = [{"role": "user", "content": "Why do cats purr?"}]
    held_out = fakmodels.train(model, ROOT / "examples/data/ships-log.jsonl", tmp_path, progress=False).held_out
    assert held_out[-1]["loss"] < 0.6 * held_out[0]["loss"]
    (answer,) = fakmodels.generate(
        load(tmp_path), [tokenizer.encode_chat(question)], max_new_tokens=64, temperature=0.0
    )
    assert tokenizer.decode(answer).startswith("Captain's log:")
