"""The real Trainer, TRL, pipeline and lm-eval give the same on the wrapped model as on the stock one."""

import datasets
import peft
import pytest
import torch
import transformers
import trl

import fakmodels
from tests import checkpoints

QUESTIONS = [f"What is {n} and {n}?" + " Tell me" * (n % 3) for n in range(8)]
PROMPTS = [[{"role": "user", "content": question}] for question in QUESTIONS]


def replies(text):
    return [[{"role": "assistant", "content": text + "!" * n}] for n in range(8)]


def settings(folder, **changes):
    return {
        "output_dir": str(folder),
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    } | changes


def lora():
    torch.manual_seed(0)
    return peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")


def curve(trainer, **options):
    trainer.train(**options)
    return [line[name] for line in trainer.state.log_history if "grad_norm" in line for name in ("loss", "grad_norm")]


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_trainer_trains_evaluates_saves_and_resumes(both, tokenizer, tmp_path, family):
    rows = [tokenizer(question) for question in QUESTIONS]

    def trainer(model, name):
        arguments = settings(tmp_path / name, save_strategy="steps", save_steps=2, gradient_checkpointing=True)
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        return transformers.Trainer(model, transformers.TrainingArguments(**arguments), collator, rows, rows)

    ours, stock = map(trainer, both(family), ("ours", "stock"))
    expected = curve(stock)
    assert curve(ours) == pytest.approx(expected, rel=1e-3)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-3)
    resumed = trainer(both(family)[0], "resumed")
    assert curve(resumed, resume_from_checkpoint=tmp_path / "ours/checkpoint-2") == pytest.approx(expected, rel=1e-3)


def test_trainer_reads_our_adapter_back(checkpoint, tokenizer, tmp_path):
    rows = [tokenizer(question) for question in QUESTIONS]

    def trainer(name, **options):
        torch.manual_seed(0)
        model = fakmodels.hf.wrap(fakmodels.add_lora(fakmodels.load(checkpoint("qwen2"), "cpu"), rank=2))
        arguments = settings(tmp_path / name, save_strategy="steps", save_steps=1, eval_strategy="steps", **options)
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        return transformers.Trainer(model, transformers.TrainingArguments(**arguments), collator, rows, rows)

    first = trainer("first", load_best_model_at_end=True, greater_is_better=True)  # the worst loss is the first step's
    expected = curve(first)
    assert first.state.best_model_checkpoint.endswith("checkpoint-1")
    best = fakmodels.load(first.state.best_model_checkpoint, "cpu")
    torch.testing.assert_close(first.model.state_dict(), best.state_dict(), rtol=0, atol=0)
    resumed = curve(trainer("resumed"), resume_from_checkpoint=tmp_path / "first/checkpoint-1")
    assert resumed == pytest.approx(expected, rel=1e-4)


def test_data_parallel_is_refused(both):
    with pytest.raises(ValueError, match="accelerate launch"):
        both("qwen2")[0]._replicate_for_data_parallel()


@pytest.mark.parametrize(("family", "adapter", "packing"), [("qwen2", True, False), ("gemma2", False, True)])
def test_trls_sft_trainer(both, tokenizer, tmp_path, family, adapter, packing):
    rows = datasets.Dataset.from_dict({"prompt": PROMPTS, "completion": replies("It is even")})

    def trainer(model):
        config = trl.SFTConfig(**settings(tmp_path), packing=packing, max_length=128)
        options = {"processing_class": tokenizer, "peft_config": lora() if adapter else None}
        return trl.SFTTrainer(model, config, train_dataset=rows, **options)

    ours, stock = both(family)
    assert curve(trainer(ours)) == pytest.approx(curve(trainer(stock)), rel=1e-3)


def test_trls_sft_trainer_on_a_packed_model_with_our_adapter(tokenizer, tmp_path):
    folder = checkpoints.write(tmp_path / "model", "qwen2", **checkpoints.BLOCKS_OF_32)
    model = fakmodels.add_lora(fakmodels.load(folder, "cpu", quantize="int4"), rank=4)
    rows = datasets.Dataset.from_dict({"prompt": PROMPTS, "completion": replies("It is even")})
    config = trl.SFTConfig(**settings(tmp_path / "out", learning_rate=1e-2))
    trainer = trl.SFTTrainer(fakmodels.hf.wrap(model), config, train_dataset=rows, processing_class=tokenizer)
    assert trainer.model.name_or_path == ""  # or DPO would load an unquantised reference from it
    losses = curve(trainer)[::2]
    assert losses[-1] < losses[0] - 0.5
    trainer.save_model()
    ids = torch.arange(10)[None]
    assert fakmodels.load(folder, "cpu", quantize="int4", adapter=tmp_path / "out")(ids).equal(model.eval()(ids))


def test_trl_is_refused_an_adapter_on_the_head(checkpoint, tokenizer, tmp_path):
    """It multiplies by the head's `weight` alone."""
    model = fakmodels.add_lora(fakmodels.load(checkpoint("llama"), "cpu"), rank=2, targets=["q_proj", "lm_head"])
    wrapped = fakmodels.hf.wrap(model)
    rows = datasets.Dataset.from_dict({"prompt": PROMPTS, "completion": replies("It is even")})
    config = trl.SFTConfig(**settings(tmp_path))
    with pytest.raises(ValueError, match="would miss the adapter on lm_head"):
        trl.SFTTrainer(wrapped, config, train_dataset=rows, processing_class=tokenizer).train()


def test_trls_dpo_trainer(both, tokenizer, tmp_path):
    rows = datasets.Dataset.from_dict({"prompt": PROMPTS, "chosen": replies("Even"), "rejected": replies("It is odd")})

    def trainer(model):
        config = trl.DPOConfig(**settings(tmp_path))
        return trl.DPOTrainer(model, args=config, train_dataset=rows, processing_class=tokenizer, peft_config=lora())

    ours, stock = both("qwen2")
    assert curve(trainer(ours)) == pytest.approx(curve(trainer(stock)), rel=2e-3)


def test_trls_grpo_trainer(both, tokenizer, tmp_path):
    """The two libraries draw differently, so the stock model is given the samples that ours drew."""
    rows = datasets.Dataset.from_dict({"prompt": PROMPTS})
    ours, stock = both("qwen2")
    drawn = []
    generate = ours.generate
    ours.generate = lambda *arguments, **options: drawn.append(generate(*arguments, **options)) or drawn[-1]
    stock.generate = lambda *arguments, **options: drawn.pop(0)

    def length(completions, **columns):
        return [float(len(completion[0]["content"])) for completion in completions]

    def trainer(model):
        config = trl.GRPOConfig(**settings(tmp_path), num_generations=4, max_completion_length=8, beta=0.1)
        return trl.GRPOTrainer(model, length, config, rows, processing_class=tokenizer, peft_config=lora())

    actual = curve(trainer(ours))
    assert len(drawn) == 3 and min(actual[1::2]) > 0
    assert actual == pytest.approx(curve(trainer(stock)), rel=2e-3, abs=1e-6)


def test_pipeline(both, tokenizer):
    pipelines = [transformers.pipeline("text-generation", model, tokenizer=tokenizer) for model in both("qwen2")]
    for inputs in (QUESTIONS[:3], PROMPTS[0]):
        ours, stock = (pipeline(inputs, max_new_tokens=6, do_sample=False, batch_size=2) for pipeline in pipelines)
        assert ours == stock


def test_lm_eval(both, tokenizer):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    def requests(kind, *second):
        return [Instance(kind, {}, (question, *second), index) for index, question in enumerate(QUESTIONS)]

    ours, stock = (HFLM(model, tokenizer=tokenizer, batch_size=3) for model in both("qwen2"))
    scored = requests("loglikelihood", " It is even")
    for (score, is_greedy), expected in zip(ours.loglikelihood(scored), stock.loglikelihood(scored), strict=True):
        assert (score, is_greedy) == (pytest.approx(expected[0], rel=1e-5), expected[1])
    rolling = requests("loglikelihood_rolling")
    assert ours.loglikelihood_rolling(rolling) == pytest.approx(stock.loglikelihood_rolling(rolling), rel=1e-5)
    asked = requests("generate_until", {"until": ["e"], "max_gen_toks": 12})
    assert ours.generate_until(asked) == stock.generate_until(asked)
