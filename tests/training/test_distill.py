"""Distillation: against plain torch and TRL on fixed batches, and through everything that a run does."""

import json
import shutil

import datasets
import pytest
import torch
import trl
from torch.distributions import Categorical, kl_divergence

import fakmodels
from fakmodels import Recipe
from fakmodels.data import Prompt
from fakmodels.training.memory import estimate
from fakmodels.training.objectives import distill
from fakmodels.training.splits import prepare
from fakmodels.training.teacher import find_teacher
from fakmodels.training.trainable import mark_trainable
from tests import checkpoints
from tests.checkpoints import gradient_error, oracle
from tests.devices.counting import counted
from tests.training.graphs import as_on_a_gpu, counted_as_on_a_gpu, new_step
from tests.training.helpers import examples, finish, fit, load, read_lines, run_here, start, trained
from tests.training.test_objectives import trl_gradients, trl_settings, trl_tokenizer
from tests.training.test_processes import assert_identical

ANSWERED = [{"prompt": f"What is {n}?", "completion": "Even" + "!" * n} for n in range(5)]
PROMPTS = [{"prompt": f"Tell me of {n}" + " please" * (n % 3)} for n in range(5)]
MIXED = [row for pair in zip(ANSWERED, PROMPTS, strict=True) for row in pair]


def written(folder, family, checkpoint, **changes):
    """With Qwen2's tokenizer, whatever the family."""
    checkpoints.write(folder, family, **changes)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    models = shutil.ignore_patterns("config.json", "*.safetensors")
    return shutil.copytree(checkpoint("qwen2"), folder, ignore=models, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, checkpoint):
    """Of another family and width, and with a soft cap."""
    return written(tmp_path_factory.mktemp("teacher"), "gemma2", checkpoint, **checkpoints.BLOCKS_OF_32)


@pytest.fixture
def settings(teacher):
    return {"objective": "distill", "teacher": teacher, "max_new_tokens": 6}


@pytest.fixture
def flags(checkpoint, teacher, tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in MIXED))
    job = ["--model", checkpoint("qwen2"), "--data", tmp_path / "rows.jsonl", "--teacher", teacher]
    return [*job, "--objective", "distill", "--max-new-tokens", 6, "--eval-fraction", 0.4, "--schedule", "constant"]


@pytest.fixture
def learnt(monkeypatch):
    """The examples of every pass."""
    seen, prepare = [], distill.Distill.prepare
    monkeypatch.setattr(
        distill.Distill, "prepare", lambda self, batch, tally: seen.extend(batch) or prepare(self, batch, tally)
    )
    return seen


def plain_loss(student, teacher, batch, prompts, temperature=1.0):
    """The mean over the labelled tokens: of the reverse KL after one of the prompts, and elsewhere of the forward."""
    divergences = []
    for example in batch:
        ids, is_learnt = torch.tensor([example.ids]), torch.tensor(example.labels[1:]) != -100
        logits = student(ids).logits[0, :-1], teacher(ids).logits[0, :-1].detach()
        shared = min(each.shape[1] for each in logits)
        q, p = (Categorical(logits=each[is_learnt, :shared] / temperature) for each in logits)
        is_sampled = any(example.ids[: len(prompt.ids)] == prompt.ids for prompt in prompts)
        divergences.append(kl_divergence(q, p) if is_sampled else kl_divergence(p, q))
    return torch.cat(divergences).mean()


@pytest.mark.parametrize(("padding", "packing", "is_hooked"), [(0, True, False), (300, False, False), (-9, True, True)])
def test_the_loss_and_gradients_equal_plain_torchs(
    checkpoint, teacher, settings, tmp_path, gradients, learnt, padding, packing, is_hooked
):
    vocabulary = load(teacher).spec.vocab_size
    base = written(tmp_path, "gemma2", checkpoint, vocab_size=vocabulary + padding, final_logit_softcapping=2.0)
    model, calls = load(base), []
    if is_hooked:
        model.lm_head.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    settings |= {"method": "full", "packing": packing, "temperature": 1.3, "clip_norm": 0}
    (line,) = fit(model, MIXED, steps=1, batch_size=5, grad_accum=2, **settings).metrics

    items, *_ = prepare(MIXED, None, Recipe(**settings), model.spec, fakmodels.load_tokenizer(base))
    student = oracle(base)
    loss = plain_loss(student, oracle(teacher), learnt, [item for item in items if isinstance(item, Prompt)], 1.3)
    loss.backward()
    assert len(learnt) == 10 and any(calls) == is_hooked and 1 <= line["length"] <= 6
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert gradient_error(gradients[0], trl_gradients(student)) < 1e-3


@pytest.mark.parametrize(
    ("rows", "divergence", "beta"), [(PROMPTS, None, 1), (PROMPTS, "forward", 0), (ANSWERED, None, 0)]
)
def test_they_equal_trls(checkpoint, teacher, settings, tmp_path, gradients, learnt, rows, divergence, beta):
    settings |= {"method": "full", "divergence": divergence, "temperature": 0.8, "clip_norm": 0}
    (line,) = fit(load(checkpoint("qwen2")), rows, steps=1, batch_size=5, **settings).metrics

    trainer = trl.DistillationTrainer(
        oracle(checkpoint("qwen2")),
        oracle(teacher),
        trl.DistillationConfig(**trl_settings(tmp_path), beta=beta, temperature=0.8),
        train_dataset=datasets.Dataset.from_list(PROMPTS),
        processing_class=trl_tokenizer(checkpoint),
    )
    answers = [[label for label in each.labels if label != -100] for each in learnt]
    prompts = [each.ids[: [label != -100 for label in each.labels].index(True)] for each in learnt]
    inputs = {}
    for name, parts, side in (("prompt", prompts, "left"), ("completion", answers, "right")):
        inputs[f"{name}_ids"] = trl.trainer.utils.pad([torch.tensor(part) for part in parts], 0, side)
        inputs[f"{name}_mask"] = trl.trainer.utils.pad([torch.ones(len(part)).long() for part in parts], 0, side)
    loss = trainer.compute_loss(trainer.model.train(), inputs)
    loss.backward()
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert gradient_error(gradients[0], trl_gradients(trainer.model)) < 1e-3


def test_the_held_out_figure_is_the_divergence_and_it_falls(checkpoint, teacher, settings, learnt):
    recipe = Recipe(steps=8, lr=3e-3, **settings)
    history = fakmodels.train(load(checkpoint("qwen2")), ANSWERED[:3], None, recipe, eval_data=ANSWERED[3:])
    before, after = (line["loss"] for line in history.held_out)
    assert before == pytest.approx(
        plain_loss(oracle(checkpoint("qwen2")), oracle(teacher), learnt[:2], []).item(), 1e-4
    )
    assert after < 0.9 * before


def test_held_out_prompts_get_the_same_answers_for_every_step_and_student(checkpoint, teacher, settings, learnt):
    for student in (checkpoint("qwen2"), teacher):
        history = fakmodels.train(load(student), PROMPTS[:1], None, Recipe(steps=1, **settings), eval_data=PROMPTS[1:2])
    before, trained_on, after, other_before, other_trained_on, _ = learnt
    assert before == after == other_before and trained_on != other_trained_on
    assert history.held_out[0]["loss"] == pytest.approx(0, abs=1e-5)  # the teacher is its own student


def test_a_row_is_a_prompt_unless_it_has_an_answer(checkpoint, settings, caplog):
    asked, replied = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ahoy"}
    answered = [{"text": "A plain text"}, {"messages": [asked, replied]}, {"question": "Hi", "answer": 0}]
    prompts = [
        {"messages": [asked, replied, asked]},
        {"prompt": "Hi", "completion": ""},
        {"prompt": "Hi", "reply": "x"},
    ]
    base, recipe = checkpoint("qwen2"), Recipe(eval_fraction=0, **settings)
    items, *_ = prepare(answered + prompts, None, recipe, load(base).spec, fakmodels.load_tokenizer(base))
    assert [isinstance(item, Prompt) for item in items] == [False] * 3 + [True] * 3
    assert "3 rows with only a prompt" in caplog.text and "Unread columns: reply" in caplog.text


def test_a_run_resumes_exactly_and_only_with_its_teacher(checkpoint, teacher, flags, tmp_path, capsys):
    flags += ["--teacher-quantize", "int8", "--batch-size", 3, "--eval-every", 2]
    run_here(*flags, "--dry-run")
    assert "Training: 6 examples" in capsys.readouterr().out
    run_here(*flags, "--steps", 4, "--output", tmp_path / "whole")
    run_here(*flags, "--steps", 2, "--output", tmp_path / "out")
    resuming = [*flags, "--steps", 4, "--output", tmp_path / "out", "--resume"]
    run_here(*resuming, "--teacher-quantize", "int4", status=1)
    assert "teacher quantize was int8 and is now int4" in capsys.readouterr().err
    other = written(tmp_path / "other", "qwen2", checkpoint, **checkpoints.BLOCKS_OF_32)
    run_here(*resuming, "--teacher", other, status=1)
    assert "its teacher has changed" in capsys.readouterr().err
    run_here(*resuming)
    assert_identical(tmp_path / "out", tmp_path / "whole")
    assert f"trained to follow {teacher} on" in json.loads((tmp_path / "out/run.json").read_text())["summary"]
    run_here(*flags, "--model", tmp_path / "out", "--eval-only")
    best = min(line["loss"] for line in read_lines(tmp_path / "out/held_out.jsonl")[1:])
    assert f"loss {best:.4f}" in capsys.readouterr().out


def test_graphs_change_nothing(checkpoint, settings):
    plain, graphed = (load(checkpoint("qwen2")) for _ in range(2))
    expected = fit(plain, MIXED, steps=3, **settings)
    with as_on_a_gpu() as captured:
        history = fit(graphed, MIXED, steps=3, **settings)
    assert captured and gradient_error(trained(graphed), trained(plain)) < 1e-2
    assert [line["loss"] for line in history.metrics] == pytest.approx(
        [line["loss"] for line in expected.metrics], 1e-4
    )


def test_a_graphed_step_waits_only_to_read_its_figures():
    student, teacher = (
        fakmodels.build(name, device="meta", dtype=torch.bfloat16) for name in ("tiny-llama", "tiny-gemma")
    )
    recipe, items = Recipe(objective="distill", teacher="tiny-gemma"), examples(5, 9)
    with counted_as_on_a_gpu(), counted() as counts:
        train_step = new_step(student, recipe, [items], teacher=teacher, is_bucketed=True)
        counts.waits = 0
        train_step.take(items, 1e-3)
    assert train_step.graphs is not None
    assert counts.waits == 1 and "nonzero" not in counts.calls


@pytest.mark.release
def test_two_processes_follow_one(flags, tmp_path):
    run_here(*flags, "--steps", 3, "--batch-size", 6, "--output", tmp_path / "one")
    finish(start(*flags, "--steps", 3, "--batch-size", 3, "--output", tmp_path / "two", processes=2))
    for name in ("metrics.jsonl", "held_out.jsonl"):
        for ours, theirs in zip(*(read_lines(tmp_path / run / name) for run in ("two", "one")), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_the_memory_estimate_counts_the_teacher(checkpoint, teacher, settings, quantize):
    model, tokenizer = load(checkpoint("qwen2")), fakmodels.load_tokenizer(teacher)
    recipe = Recipe(teacher_quantize=quantize, eval_fraction=0, **settings)
    mark_trainable(model, recipe)
    items, *_ = prepare(MIXED, None, recipe, model.spec, tokenizer)
    planned = find_teacher(recipe, model.spec, tokenizer, torch.device("meta"))
    alone, taught = (estimate(model, items, recipe, model.device, each) for each in (None, planned))
    stored = {tensor.data_ptr(): tensor.nbytes for tensor in load(teacher, quantize=quantize).state_dict().values()}
    assert taught.weights - alone.weights == pytest.approx(sum(stored.values()), rel=0.01)
    assert taught.activations > alone.activations and taught.logits == 2 * alone.logits and taught.cache.full


def test_a_teacher_with_another_tokenizer_is_refused_before_any_weights_load(checkpoint, flags, tmp_path, capsys):
    other = shutil.copytree(checkpoint("llama"), tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    for action in (["--dry-run"], ["--output", tmp_path / "out"]):
        run_here(*flags, "--teacher", other, *action, status=1)
        assert f"the teacher {other} must have the student's tokenizer, but id " in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))


def test_the_teachers_folder_is_never_written_to(teacher, flags):
    before = {path: path.read_bytes() for path in teacher.iterdir()}
    run_here(*flags, "--output", teacher, "--overwrite", status=1)
    assert {path: path.read_bytes() for path in teacher.iterdir()} == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": None}, "give --teacher MODEL"),
        ({"objective": "sft", "max_new_tokens": 256}, "teacher is for the objective distill"),
        ({"beta": 0.5}, "beta is for the objective dpo or grpo"),
    ],
)
def test_refusals(checkpoint, settings, changes, message):
    with pytest.raises(ValueError, match=message):
        fit(load(checkpoint("qwen2")), MIXED, **settings | changes)
