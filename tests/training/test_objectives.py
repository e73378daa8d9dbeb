"""DPO and GRPO: against TRL on fixed batches, and through everything that a run does."""

import csv
import json
import math
import shutil
from itertools import cycle

import datasets
import peft
import pytest
import torch
import transformers
import trl

import fakmodels
from fakmodels.data import Example, show
from fakmodels.data.batches import collate
from fakmodels.generation import Engine
from fakmodels.training import rollouts
from fakmodels.training.objectives import grpo
from fakmodels.training.splits import prepare
from tests import checkpoints
from tests.checkpoints import gradient_error, oracle
from tests.training.helpers import adapted, finish, fit, load, read_lines, run_here, start, trained
from tests.training.test_processes import assert_identical

PAIRS = [{"prompt": f"What is {n}?", "chosen": "Even" + "!" * n, "rejected": f"It is odd, {n}"} for n in range(9)]
PROMPTS = [{"prompt": f"Tell me of {n}" + " please" * (n % 3), "letter": "etaoinsrh"[n]} for n in range(9)]
GRPO = {"objective": "grpo", "group_size": 4, "max_new_tokens": 6}
REWARDS = """
def letters(completions, letter):
    return [float(len(text) + text.count(each)) for text, each in zip(completions, letter)]

def fails_on_h(completions, letter):
    return [__import__("sys").exit() if letter[0] == "h" else len(text) for text in completions]
"""


@pytest.fixture
def rewards(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return tmp_path / "rewards.py"


def moved_after_its_reference_is_made(monkeypatch, model, folder):
    """So that the policy and the reference differ. The folder gets the moved adapter, or the moved model."""
    take = fakmodels.training.train_step.TrainStep.take

    def moved(self, *arguments):
        for parameter in self.optimizer.parameters.values():
            parameter.data += 0.02 * torch.randn_like(parameter)
        (fakmodels.save_adapter if self.recipe.method == "lora" else fakmodels.save)(model, folder)
        return take(self, *arguments)

    monkeypatch.setattr(fakmodels.training.train_step.TrainStep, "take", moved)


def trl_settings(folder):
    return {"output_dir": str(folder), "use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}


def trl_gradients(model):
    def ours(name):
        name = name.removeprefix("base_model.model.")
        return name.replace("lora_A.default.weight", "weight_lora.a").replace("lora_B.default.weight", "weight_lora.b")

    return {ours(name): each.grad for name, each in model.named_parameters() if each.requires_grad}


def trl_policy(base, moved, method):
    return oracle(moved) if method == "full" else peft.PeftModel.from_pretrained(oracle(base), moved, is_trainable=True)


def trl_tokenizer(checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("qwen2"))
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@pytest.mark.parametrize(("family", "method", "packing"), [("qwen2", "lora", True), ("gemma2", "full", False)])
def test_dpos_loss_and_gradients_equal_trls(checkpoint, tmp_path, monkeypatch, gradients, family, method, packing):
    base = checkpoint(family)
    model = load(base)
    moved_after_its_reference_is_made(monkeypatch, model, tmp_path / "moved")
    settings = {"objective": "dpo", "method": method, "beta": 0.3, "packing": packing, "clip_norm": 0}
    (line,) = fit(model, PAIRS, steps=1, batch_size=5, grad_accum=2, **settings).metrics

    pairs, *_ = prepare(PAIRS, None, fakmodels.Recipe(**settings), model.spec, fakmodels.load_tokenizer(base))
    rows = []
    for pair in pairs:
        (chosen,), (rejected,) = pair.chosen, pair.rejected
        prompt = [label != -100 for label in chosen.labels].index(True)
        chosen_ids, rejected_ids = ([token for token in each.labels if token != -100] for each in (chosen, rejected))
        rows.append(
            {
                "prompt_ids": chosen.ids[:prompt],
                "chosen_ids": chosen_ids,
                "rejected_ids": rejected_ids,
            }
        )
    policy = trl_policy(base, tmp_path / "moved", method)
    config = trl.DPOConfig(**trl_settings(tmp_path), beta=0.3)
    trainer = trl.DPOTrainer(
        policy,
        oracle(base),
        config,
        train_dataset=datasets.Dataset.from_list(PAIRS),
        processing_class=trl_tokenizer(checkpoint),
    )
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(rows))
    loss.backward()

    assert abs(loss.item() - math.log(2)) > 0.01
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert line["margin"] == pytest.approx(trainer._metrics["train"]["rewards/margins"][0], rel=1e-3)
    assert line["accuracy"] == pytest.approx(trainer._metrics["train"]["rewards/accuracies"][0])
    assert gradient_error(gradients[0], trl_gradients(trainer.model)) < 1e-4


@pytest.mark.parametrize(("family", "method", "beta"), [("qwen2", "lora", 0.0), ("gemma2", "full", 0.2)])
def test_grpos_loss_and_gradients_equal_trls(checkpoint, tmp_path, monkeypatch, gradients, family, method, beta):
    """Both are given the same answers and rewards, and find the advantages themselves. One group's are all equal."""
    base = checkpoint(family)
    texts = ["What is one?", "Tell me of two, please", "And three?"]
    tokenizer = trl_tokenizer(checkpoint)
    prompts = [tokenizer(text)["input_ids"] for text in texts]
    answers = [[[*range(20 + n, 23 + 2 * n + group), tokenizer.eos_token_id] for n in range(4)] for group in range(3)]
    scores = [[0.0, 1.0, 3.0, 0.5], [2.0] * 4, [1.0, 0.0, 0.0, 0.0]]
    rows = [{"prompt": text, "group": group} for group, text in enumerate(texts)]

    def sample(model, tokenizer, asked, *_):
        groups = [each.cells["group"] for each in asked]
        examples = [[Example(prompts[g] + ids, [-100] * len(prompts[g]) + ids) for ids in answers[g]] for g in groups]
        return [[rollouts.Answer(example, "", False) for example in group] for group in examples]

    def reward(completions, group, **others):
        return [scores[each][index % 4] for index, each in enumerate(group)]

    monkeypatch.setattr(grpo, "sample", sample)
    model = load(base)
    moved_after_its_reference_is_made(monkeypatch, model, tmp_path / "moved")
    recipe = fakmodels.Recipe(**GRPO, method=method, beta=beta, temperature=0.7, steps=1, clip_norm=0, eval_fraction=0)
    (line,) = fakmodels.train(model, rows, None, recipe, reward=reward, progress=False).metrics

    options = {"num_generations": 4, "per_device_train_batch_size": 12, "temperature": 0.7, "beta": beta}
    policy = trl_policy(base, tmp_path / "moved", method)
    policy.config._name_or_path = str(base)  # from which TRL loads the reference
    config = trl.GRPOConfig(**trl_settings(tmp_path), **options)
    trainer = trl.GRPOTrainer(policy, reward, config, datasets.Dataset.from_list(rows), processing_class=tokenizer)
    trainer._generate_single_turn = lambda *_, **__: ([ids for group in answers for ids in group], None, None)
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    batch = trainer._generate_and_score_completions([dict(row) for row in rows for _ in range(4)])
    loss = trainer.compute_loss(trainer.model, batch)
    loss.backward()

    assert line["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert line["reward"] == pytest.approx(13.5 / 12)
    assert gradient_error(gradients[0], trl_gradients(trainer.model)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "precision"), [("int4", "fast"), ("bfloat16", "exact"), ("full", "fast"), ("adapted", "fast")]
)
def test_dpos_first_loss_is_ln_2(tmp_path, kind, precision):
    folder = checkpoints.write(tmp_path, "qwen3", dtype=torch.bfloat16, **checkpoints.BLOCKS_OF_32)
    model = adapted(folder) if kind == "adapted" else load(folder, quantize="int4" if kind == "int4" else None)
    method = "full" if kind == "full" else "lora"
    history = fit(
        model, PAIRS, objective="dpo", method=method, precision=precision, steps=2, lr=1e-3, eval_fraction=0.2
    )
    assert history.metrics[0]["loss"] == history.held_out[0]["loss"] == pytest.approx(math.log(2), abs=1e-7)
    assert history.metrics[0]["margin"] == 0
    assert history.held_out[-1]["margin"] > 0


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "chosen": "Yes", "rejected": "No"},
        {"prompt": [user("Hi")], "chosen": [reply("Yes")], "rejected": [reply("No")]},
        {"chosen": [user("Hi"), reply("Yes")], "rejected": [user("Hi"), reply("No")]},
        {
            "prompt": "Hi",
            "messages": [user("Hi"), reply("Yes")],
            "chosen": [user("Hi"), reply("Yes")],
            "rejected": [user("Hi"), reply("No")],
        },
        {"instruction": "Hi", "input": "", "chosen": "Yes", "rejected": "No"},
        {
            "conversations": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
        {"system": "", "Question": "Hi", "Chosen": "Yes", "Rejected": "No"},
        {
            "input": {"messages": [user("Hi")]},
            "preferred_output": [reply("Yes")],
            "non_preferred_output": [reply("No")],
        },
    ],
)
def test_pairs_are_read_as_other_tools_write_them(checkpoint, row):
    tokenizer = fakmodels.load_tokenizer(checkpoint("qwen2"))
    (pair,), *_ = prepare([row], None, fakmodels.Recipe(objective="dpo"), load(checkpoint("qwen2")).spec, tokenizer)
    prompt = tokenizer.render_chat([user("Hi")])
    assert [show(each, tokenizer) for each in pair.sequences] == [
        f"{prompt}[[{text}<|im_end|>]]\n" for text in ("Yes", "No")
    ]


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_replies_are_learnt_after_the_prompt_that_thinking_chooses(checkpoint, tmp_path, capsys, objective):
    folder = shutil.copytree(checkpoint("qwen2"), tmp_path / "model")
    template = fakmodels.load_tokenizer(folder)._sources["default"]
    (folder / "chat_template.jinja").write_text("{{ 'Think.' if enable_thinking else 'Be quick.' }}" + template)
    data = tmp_path / "rows.jsonl"
    data.write_text(json.dumps(PAIRS[0]))
    for choice, opening in (("on", "Think."), ("off", "Be quick.")):
        run_here("--model", folder, "--data", data, "--objective", objective, "--thinking", choice, "--dry-run")
        assert f"\n{opening}<|im_start|>" in capsys.readouterr().out


def test_two_whole_texts_share_their_prompt_and_useless_pairs_are_counted(checkpoint, caplog):
    tokenizer = fakmodels.load_tokenizer(checkpoint("qwen2"))
    rows = [
        {"chosen": "The sky is blue", "rejected": "The sky is green"},
        {"prompt": "Hi", "chosen": "Yes", "rejected": "Yes"},
        {"prompt": "Hi", "chosen": "Yes", "rejected": ""},
        {"chosen": [user("Cats?"), reply("Yes")], "rejected": [user("Dogs?"), reply("No")]},
        {"prompt": "Hi " * 600, "chosen": "Yes", "rejected": "No"},
    ]
    (pair,), *_ = prepare(rows, None, fakmodels.Recipe(objective="dpo"), load(checkpoint("qwen2")).spec, tokenizer)
    shown = [show(each, tokenizer) for each in pair.sequences]
    assert all(text.startswith("The sky is") and "[[" in text[10:] for text in shown)
    for cause in (
        "both replies are the same",
        "for a blank",
        "differ before",
        "two plain texts",
        "prompt fills the limit",
    ):
        assert cause in caplog.text


def test_a_table_may_hold_its_messages_as_json(checkpoint, tmp_path):
    row = {"prompt": [user("Hi")], "chosen": reply("Yes"), "rejected": '{"role": "cook"}'}
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [row, [each if isinstance(each, str) else json.dumps(each) for each in row.values()]]
        )
    spec, tokenizer = load(checkpoint("qwen2")).spec, fakmodels.load_tokenizer(checkpoint("qwen2"))
    read = [
        prepare(data, None, fakmodels.Recipe(objective="dpo"), spec, tokenizer)
        for data in ([row], tmp_path / "rows.csv")
    ]
    assert read[0] == read[1]


def test_a_reward_gets_the_columns_that_it_names_and_is_reported_if_it_never_differs(checkpoint, caplog):
    calls = []

    def reward(prompts, completions, total, **others):
        calls.append((prompts, total, others))
        return [0.0] * len(completions)

    recipe = fakmodels.Recipe(**GRPO | {"max_new_tokens": 1}, steps=20)
    fakmodels.train(load(checkpoint("qwen2")), [{"Question": "Hi", "TOTAL": 3}], None, recipe, reward=reward)
    assert calls[0] == (["Hi"] * 4, [3] * 4, {"Question": ["Hi"] * 4})
    assert caplog.text.count("teaches nothing") == 1


def test_grpo_samples_from_the_weights_that_it_trains_and_reads_each_prompt_once(checkpoint, monkeypatch):
    model = load(checkpoint("qwen2"))
    sample, engines = grpo.sample, []
    monkeypatch.setattr(rollouts, "Engine", lambda *a, **k: engines.append(Engine(*a, **k)) or engines[-1])

    def checked(model, tokenizer, prompts, seeds, temperature, recipe, cache_bytes):
        groups = sample(model, tokenizer, prompts, seeds, temperature, recipe, cache_bytes)
        assert engines[-1].stats.prompt_tokens <= sum(len(prompt.ids) + recipe.group_size for prompt in prompts)
        assert engines[-1].replay_obstacle is None
        if len(engines) % 10 == 2:  # a few steps suffice, once the weights have moved
            prompt, own, answers = prompts[-1], seeds[-1], groups[-1]
            fresh = model.variant(lambda module: module)  # with no recorded step and no keys
            (ids,) = fakmodels.generate(fresh, [prompt.ids], 6, temperature, seed=own[0])
            assert answers[0].example.ids[len(prompt.ids) :][: len(ids)] == ids
        return groups

    monkeypatch.setattr(grpo, "sample", checked)
    recipe = fakmodels.Recipe(**GRPO, steps=30, lr=1e-2, eval_fraction=0)
    history = fakmodels.train(
        model, PROMPTS, None, recipe, reward=lambda completions: list(map(len, completions)), progress=False
    )
    rewards = [line["reward"] for line in history.metrics]
    assert sum(rewards[-5:]) > 1.2 * sum(rewards[:5])


def flags_for(objective, checkpoint, folder, rewards):
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in (PAIRS if objective == "dpo" else PROMPTS)))
    flags = ["--model", checkpoint("qwen2"), "--data", data, "--objective", objective, "--device", "cpu"]
    if objective == "grpo":
        flags += ["--reward", f"{rewards}:letters", "--group-size", 4, "--max-new-tokens", 6, "--beta", 0.1]
    return [*flags, "--eval-fraction", 0.2, "--eval-every", 2, "--schedule", "constant", "--warmup", 0, "--lr", 1e-3]


@pytest.mark.parametrize(("objective", "method"), [("dpo", "full"), ("grpo", "lora"), ("grpo", "full")])
def test_a_run_resumes_exactly(checkpoint, tmp_path, rewards, objective, method, capsys):
    flags = [*flags_for(objective, checkpoint, tmp_path, rewards), "--method", method]
    run_here(*flags, "--dry-run")
    assert f"Training: 7 {'pairs' if objective == 'dpo' else 'prompts'}" in capsys.readouterr().out
    run_here(*flags, "--steps", 4, "--output", tmp_path / "whole")
    run_here(*flags, "--steps", 2, "--output", tmp_path / "out")
    run_here(*flags, "--steps", 4, "--output", tmp_path / "out", "--resume")
    assert_identical(tmp_path / "out", tmp_path / "whole")
    if objective == "grpo":
        run_here(*flags, "--model", tmp_path / "out", "--eval-only")
        assert f"reward {read_lines(tmp_path / 'out/held_out.jsonl')[-1]['reward']:.4f}" in capsys.readouterr().out
    figures = {"margin", "chosen_reward", "chosen_length"} if objective == "dpo" else {"reward", "length"}
    for name in ("metrics.jsonl", "held_out.jsonl"):
        assert figures <= read_lines(tmp_path / "out" / name)[-1].keys()


def test_a_run_does_not_resume_with_another_reference_or_objective(checkpoint, tmp_path):
    model = load(checkpoint("qwen2"))
    fit(model, PAIRS, tmp_path, objective="dpo", steps=1)
    with pytest.raises(ValueError, match="reference model has changed"):
        fit(model, PAIRS, tmp_path, objective="dpo", steps=2, resume=True)
    with pytest.raises(ValueError, match="objective was dpo"):
        fit(load(checkpoint("qwen2")), PAIRS, tmp_path, steps=2, resume=True)


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_packing_changes_nothing(checkpoint, rewards, objective):
    settings = GRPO | {"reward": f"{rewards}:letters"} if objective == "grpo" else {"objective": "dpo"}
    models = [load(checkpoint("gemma3_text")) for _ in range(2)]
    for model, packing in zip(models, (True, False), strict=True):
        fit(model, PAIRS if objective == "dpo" else PROMPTS, steps=2, packing=packing, **settings)
    assert gradient_error(*map(trained, models)) < 1e-3


@pytest.mark.parametrize(("family", "checkpointing"), list(zip(checkpoints.FAMILIES, cycle([False, True]))))
def test_a_shared_start_is_computed_once_and_changes_no_result(checkpoint, monkeypatch, family, checkpointing):
    prompt = list(range(30, 42))  # longer than a sliding window
    rows = [[*prompt, 5, 6, 7], [*prompt, 5, 8], [9, *prompt], [*prompt, 5, 6, 7], prompt[:4]]
    batch = collate([Example(ids, ids) for ids in rows], True, torch.device("cpu"))
    weights = torch.randn(batch["labels"].shape)
    model = load(checkpoint(family)).checkpoint_activations(checkpointing)
    norm, lengths, results = fakmodels.ops.rms_norm, [], []
    monkeypatch.setattr(fakmodels.ops, "rms_norm", lambda x, *a, **k: lengths.append(x.shape[1]) or norm(x, *a, **k))
    for share in (False, True):
        lengths.clear()
        logprobs = model(**batch, logprobs=True, share_prefixes=share)
        assert set(lengths) == {12 + 3 + 1 + 13 if share else sum(map(len, rows))}
        (logprobs * weights).sum().backward()
        results.append({"logprobs": logprobs} | {name: each.grad for name, each in model.named_parameters()})
        model.zero_grad()
    plain, shared = results
    assert all(checkpoints.relative_error(shared[name], plain[name]) < 1e-4 for name in plain)


@pytest.mark.slow
@pytest.mark.parametrize(("objective", "method"), [("dpo", "full --shard"), ("grpo", "lora")])
def test_two_processes_match_one(checkpoint, tmp_path, rewards, objective, method):
    """Seven rows, so that an epoch's last step leaves one process with nothing."""
    method, *sharding = method.split()
    flags = [*flags_for(objective, checkpoint, tmp_path, rewards), "--method", method, "--steps", 3, "--lr", 1e-4]
    run_here(*flags, "--batch-size", 6, "--output", tmp_path / "one")
    finish(start(*flags, *sharding, "--batch-size", 3, "--output", tmp_path / "two", processes=2))
    for name in ("metrics.jsonl", "held_out.jsonl"):
        for ours, theirs in zip(*(read_lines(tmp_path / run / name) for run in ("two", "one")), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_reward_that_exits_stops_the_run_with_its_row_after_a_checkpoint(
    checkpoint, tmp_path, rewards, processes, capsys
):
    flags = [*flags_for("grpo", checkpoint, tmp_path, rewards), "--reward", f"{rewards}:fails_on_h"]
    flags += ["--eval-fraction", 0, "--batch-size", 1, "--output", tmp_path / "out"]
    if processes == 1:
        run_here(*flags, status=1)
        errors = capsys.readouterr().err
    else:
        errors = finish(start(*flags, processes=2), status=1)
    assert "rows.jsonl, line 9: fails_on_h raised SystemExit (rewards.py, line 6)" in errors
    steps = len(read_lines(tmp_path / "out/metrics.jsonl"))
    run_here(*flags, "--reward", f"{rewards}:letters", "--batch-size", processes, "--resume", "--steps", steps + 1)
    assert f"Resuming after step {steps}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "result", [[1.0], None, 1.0, [1, 2, None, 3], [1, 2, 3, math.nan], ["1"] * 4, torch.ones(4, 1)]
)
def test_a_reward_of_the_wrong_shape_is_refused_with_its_row(checkpoint, result):
    with pytest.raises(ValueError, match="row 1: <lambda> must return a list of 4 finite numbers"):
        fakmodels.train(
            load(checkpoint("qwen2")), PROMPTS[:1], None, fakmodels.Recipe(**GRPO), reward=lambda completions: result
        )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--objective dpo", "expected the keys chosen and rejected, but found prompt, letter"),
        ("--objective dpo --beta 0", "beta above 0"),
        ("--objective dpo --eval-only", "ln 2 for any model"),
        ("--beta 0.1", "beta is for the objective dpo or grpo"),
        ("--objective grpo", "needs a reward function"),
        ("--objective grpo --reward REWARDS", "FILE.py:NAME"),
        ("--objective grpo --reward REWARDS:letter", "has no function letter; it has letters, fails_on_h"),
        ("--objective grpo --reward REWARDS:letters --group-size 1", "group_size must be at least 2"),
        ("--objective grpo --reward REWARDS:letters --method full --shard", "cannot be sharded"),
    ],
)
def test_mistakes_are_named(checkpoint, tmp_path, rewards, capsys, flags, message):
    model_and_data = flags_for("grpo", checkpoint, tmp_path, rewards)[:4]
    given = [flag.replace("REWARDS", str(rewards)) for flag in flags.split()]
    run_here(*model_and_data, *given, "--output", tmp_path / "out", status=1)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
