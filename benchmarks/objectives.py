"""DPO, GRPO, distillation and the wrapped model against TRL. A round is one step of each side's own trainer."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .harness import Row, has_bfloat16
from .models import folder_of
from .workers import TakeTurn, race, worker
from .workloads import EDITS, QUESTIONS, SYSTEM_PROMPT, as_chat

MODELS = ("smollm2-360m",)
DISTILLED = ("smollm2-135m", "smollm2-1.7b")  # the student, and its teacher
BATCH = 4  # rows a step. They are the same in every step, so that every round is the same work.
GROUP = 8
NEW_TOKENS = 64
RATE = 1e-7  # so low that the answers keep their length
_MOST_STEPS = 1000
# TRL's settings that may be its best, beside no checkpointing and no padding to a multiple.
_PADDED: dict[str, Any] = {}
_PADDING_FREE = {"padding_free": True, "max_length": None}


def dpo(rounds: int, models: Sequence[str] = MODELS) -> Iterator[Row]:
    yield from _against_trl("dpo", {"TRL": _PADDED}, rounds, models)


def grpo(rounds: int, models: Sequence[str] = MODELS) -> Iterator[Row]:
    yield from _against_trl("grpo", {"TRL": _PADDED}, rounds, models)


def distill(rounds: int, models: Sequence[str] = DISTILLED, formats: Sequence[str] = ("bf16",)) -> Iterator[Row]:
    """The student answers the prompts, as in TRL's DistillationTrainer. `formats` are those of our teacher."""
    yield from _distilled("distill", rounds, models, formats)


def distill_answers(
    rounds: int, models: Sequence[str] = DISTILLED, formats: Sequence[str] = ("bf16",)
) -> Iterator[Row]:
    """The rows have answers, which of TRL's trainers only GKD's can learn from."""
    yield from _distilled("distill-answers", rounds, models, formats)


def _distilled(task: str, rounds: int, models: Sequence[str], formats: Sequence[str]) -> Iterator[Row]:
    student, teacher = map(folder_of, models)
    for format in formats:
        settings = {"teacher": teacher, "teacher_quantize": None if format == "bf16" else format}
        sides = {
            "fakmodels": worker(
                _ours, student, task, settings | {"objective": "distill", "max_new_tokens": NEW_TOKENS}
            ),
            "TRL": worker(_trl, student, task, _PADDED, False, teacher),
        }
        learnt = "its own answers" if task == "distill" else "given answers"
        yield from _rows(f"{models[0]} from {models[1]} in {format}, on {learnt}", race(rounds, sides))


def wrapped_sft(rounds: int, models: Sequence[str] = MODELS) -> Iterator[Row]:
    """The same script on both sides, but for the line that loads the model."""
    for name in models:
        for layout, settings in {"padded": _PADDED, "padding-free": _PADDING_FREE}.items():
            arguments = folder_of(name), "sft", settings
            sides = {"fakmodels": worker(_trl, *arguments, True), "TRL": worker(_trl, *arguments, False)}
            yield from _rows(f"{name}, TRL's SFT with LoRA, {layout}", race(rounds, sides))


def _against_trl(objective: str, peers: dict[str, Any], rounds: int, models: Sequence[str]) -> Iterator[Row]:
    for name in models:
        folder = folder_of(name)
        sides = {peer: worker(_trl, folder, objective, settings, False) for peer, settings in peers.items()}
        sampling = {"group_size": GROUP, "max_new_tokens": NEW_TOKENS} if objective == "grpo" else {}
        ours = worker(_ours, folder, objective, {"objective": objective, **sampling})
        samples = race(rounds, {"fakmodels": ours, **sides})
        yield from _rows(f"{name}, {objective.upper()}", samples)


def _rows(case: str, samples: dict[str, Any]) -> Iterator[Row]:
    ours = samples.pop("fakmodels")
    for peer, theirs in samples.items():
        yield Row(case, "steps/h", ours["speed"], peer, theirs["speed"])
        yield Row(f"{case}: peak memory", "MiB", [max(ours["peak"])], peer, [max(theirs["peak"])])


def _data(task: str) -> list[dict[str, Any]]:
    """Prompts of about 50 tokens with their template, and replies of 60 to 200."""
    words = " ".join([SYSTEM_PROMPT, *EDITS]).split()

    def reply(start: int, length: int) -> list[dict[str, str]]:
        return [{"role": "assistant", "content": " ".join(words[start : start + length])}]

    rows = []
    for question, better, worse in zip(QUESTIONS[:BATCH], (150, 60, 110, 90), (100, 130, 50, 80), strict=True):
        answers = {
            "sft": {"completion": reply(0, better)},
            "dpo": {"chosen": reply(0, better), "rejected": reply(100, worse)},
            "grpo": {},
            "distill": {},
            "distill-answers": {"messages": as_chat(question) + reply(0, better)},
        }
        prompt = {} if "messages" in answers[task] else {"prompt": as_chat(question)}
        rows.append(prompt | answers[task])
    return rows


def _length(completions: list[Any], **columns: Any) -> list[float]:
    """It differs within every group, so that no group can be skipped."""
    return [float(len(str(completion))) for completion in completions]


def _timer(take_turn: TakeTurn) -> Callable[[], None]:
    """To be called after each step."""
    started = time.perf_counter()

    def after_step() -> None:
        nonlocal started
        take_turn({"speed": 3600 / (time.perf_counter() - started)})
        started = time.perf_counter()

    return after_step


def _ours(take_turn: TakeTurn, folder: Path, task: str, settings: dict[str, Any]) -> None:
    import fakmodels
    from fakmodels.training.metrics import MetricsLog

    after_step = _timer(take_turn)
    MetricsLog.add_step = lambda *_: after_step()
    recipe = fakmodels.Recipe(steps=_MOST_STEPS, batch_size=BATCH, lr=RATE, eval_fraction=0, **settings)
    reward = _length if task == "grpo" else None
    fakmodels.train(fakmodels.load(folder, "cpu"), _data(task), None, recipe, reward=reward, progress=False)


def _trl(
    take_turn: TakeTurn, folder: Path, task: str, settings: dict[str, Any], wrapped: bool, teacher: Path | None = None
) -> None:
    """With bfloat16 weights and adapters where the processor has that type, which is the stock model's fastest."""
    import datasets
    import peft
    import transformers
    import trl

    import fakmodels

    def stock(folder: Path | None) -> Any:
        dtype = "bfloat16" if has_bfloat16() else "float32"
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    model = fakmodels.hf.wrap(fakmodels.load(folder, "cpu")) if wrapped else stock(folder)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    after_step = _timer(take_turn)

    class Turns(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            after_step()

    common = {
        "output_dir": tempfile.gettempdir(),
        "max_steps": _MOST_STEPS,
        "learning_rate": RATE,
        "per_device_train_batch_size": BATCH,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "pad_to_multiple_of": None,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    } | settings
    arguments = {
        "model": peft.get_peft_model(model, lora, autocast_adapter_dtype=False),
        "train_dataset": datasets.Dataset.from_list(_data(task)),
        "processing_class": transformers.AutoTokenizer.from_pretrained(folder),
        "callbacks": [Turns()],
    }
    if task == "sft":
        trl.SFTTrainer(args=trl.SFTConfig(**common), **arguments).train()
    elif task == "dpo":
        trl.DPOTrainer(args=trl.DPOConfig(**common), **arguments).train()
    elif task == "distill":
        config = trl.DistillationConfig(**common, max_completion_length=NEW_TOKENS)
        trl.DistillationTrainer(teacher_model=stock(teacher), args=config, **arguments).train()
    elif task == "distill-answers":
        from trl.experimental import gkd

        config = gkd.GKDConfig(**common, lmbda=0.0, beta=0.0, temperature=1.0)  # no sampling, and the forward KL
        gkd.GKDTrainer(teacher_model=stock(teacher), args=config, **arguments).train()
    else:  # all answers are sampled together, and a pass takes one group
        common |= {"per_device_train_batch_size": GROUP, "gradient_accumulation_steps": BATCH}
        config = trl.GRPOConfig(**common, num_generations=GROUP, max_completion_length=NEW_TOKENS)
        trl.GRPOTrainer(reward_funcs=_length, args=config, **arguments).train()
