"""What runs in the contestants' processes. Each imports only its own library, so that peak memory is its own.

workers.py says how they take turns. All of ours but `ours_stepping` also run on the last release.
"""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch

from .harness import Figures, held_to_avx2, seconds
from .workers import TakeTurn

PROMPT = 512
LONG_PROMPT = 4096
STEP_SIZES = (1, 4, 8)
_STEP_DEPTH = 64  # tokens in the cache before a timed step
_STEP_REPEATS = 7
_MOST_ROUNDS = 100  # of a training run


def random_ids(count: int) -> list[int]:
    return torch.randint(100, 8000, (count,)).tolist()


def _load(folder: Path, format: str = "bf16") -> Any:
    import fakmodels
    from fakmodels import ops

    kernels = ops.backends.select(torch.device("cpu"), torch.float32).describe()
    if not kernels.startswith("cpu (avx2," if held_to_avx2() else "cpu"):
        raise RuntimeError(f"these are not the kernels that were to be measured: {kernels}")
    return fakmodels.load(folder, "cpu", quantize=format if format in ("int8", "int4") else None)


def _has_experts(model: Any) -> bool:
    return hasattr(model.spec.layers[0].ffn, "experts")


def _timed_generation(model: Any) -> Callable[..., float]:
    """A function of a prompt and a number of new tokens, which gives the seconds that they take, without drafts."""
    import fakmodels

    settings: dict[str, Any] = {"stop_ids": (), "draft": "off"}
    if _has_experts(model):  # greedy tokens of random weights repeat, and would keep the same experts in the cache
        settings |= {"temperature": 100.0, "top_k": 20}

    def run(prompt: list[int], new: int, **options: Any) -> float:
        return seconds(fakmodels.generate, model, [prompt], new, **settings, **options)

    return run


def _decode_rate(run: Callable[..., float], prompt: list[int], new: int, **options: Any) -> float:
    """Tokens/s from the extra time for `new` more tokens, sampling included. Both runs record a step, or neither."""
    return new / (run(prompt, 2 + new, **options) - run(prompt, 2, **options))


def ours_prefilling(take_turn: TakeTurn, folder: Path, format: str, prompt: int) -> None:
    model = _load(folder, format)
    run = _timed_generation(model)
    weights = sum(m.in_features * m.out_features for m in model.model.modules() if hasattr(m, "in_features"))
    while True:
        take_turn({"speed": prompt / run(random_ids(prompt), 1), "operations": 2 * weights})


def ours_decoding(take_turn: TakeTurn, folder: Path, format: str, new: int) -> None:
    model = _load(folder, format)
    run = _timed_generation(model)
    sizes = _weight_sizes(model)
    if _has_experts(model):
        run(random_ids(64), 1)  # pages the experts in
    while True:
        take_turn({"speed": _decode_rate(run, [1], new), **sizes})


def _weight_sizes(model: Any) -> Figures:
    """The bytes that are held, and those that one token reads: the head, and all but the idle experts."""
    held = read = 0.0
    for name, tensor in model.state_dict().items():
        if model.spec.tied and "embed_tokens" in name:  # it is the head
            continue
        held += tensor.nbytes
        if ".experts." in name:
            ffn = model.spec.layers[0].ffn
            read += tensor.nbytes * ffn.k / ffn.experts
        elif "embed_tokens" not in name:
            read += tensor.nbytes
    return {"held": held, "read": read}


def ours_stepping(take_turn: TakeTurn, folder: Path, format: str, prompt: int) -> None:
    """The seconds of a replayed step of each size, and those of one token of a prefill."""
    import torch

    from fakmodels.generation.runner import Runner

    model = _load(folder, format)
    run = _timed_generation(model)
    runner = Runner(model, model.new_cache())
    runner.cache.reserve(2 * _STEP_DEPTH)

    def step(size: int) -> float:
        runner.cache.rewind(runner.cache.rows[0], _STEP_DEPTH)
        taken = seconds(runner.step, {0: random_ids(size)})
        if runner.replay_obstacle:
            raise RuntimeError(f"the step was not replayed: {runner.replay_obstacle}")
        return taken

    with torch.no_grad():
        model(torch.tensor([random_ids(_STEP_DEPTH)]), cache=runner.cache, logits_to_keep=1)
        while True:
            repeats = [{size: step(size) for size in STEP_SIZES} for _ in range(_STEP_REPEATS)]
            figures = {f"step of {size}": median(repeat[size] for repeat in repeats) for size in STEP_SIZES}
            take_turn(figures | {"prefill token": run(random_ids(prompt), 1) / prompt})


def ours_after_a_long_prompt(take_turn: TakeTurn, folder: Path, format: str, new: int) -> None:
    model = _load(folder, format)
    run = _timed_generation(model)
    ids = random_ids(LONG_PROMPT)
    cache = model.new_cache()
    cache.reserve(LONG_PROMPT + new + 2)
    run(ids, 1, cache=cache)
    while True:
        take_turn({"speed": _decode_rate(run, ids, new, cache=cache)})


def ours_generating(take_turn: TakeTurn, folder: Path, format: str, new: int, prompt: int) -> None:
    run = _timed_generation(_load(folder, format))
    while True:
        take_turn({"prefill": prompt / run(random_ids(prompt), 1), "decode": _decode_rate(run, [1], new)})


def transformers_generating(take_turn: TakeTurn, folder: Path, dtype: str, new: int, prompt: int) -> None:
    import transformers

    options: dict[str, Any] = {"dtype": dtype}
    if "quantization_config" in (folder / "config.json").read_text():  # unpack it, or transformers fetches code
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)

    def run(ids: list[int], count: int) -> float:
        return seconds(model.generate, torch.tensor([ids]), max_new_tokens=count, min_new_tokens=count, do_sample=False)

    with torch.inference_mode():
        while True:
            take_turn({"prefill": prompt / run(random_ids(prompt), 1), "decode": _decode_rate(run, [1], new)})


def ours_training(
    take_turn: TakeTurn, folder: Path, method: str, checkpointing: bool, tokens: int, rank: int = 16
) -> None:
    """One run of `train`, which waits for its turn before each forward pass. A round is all that lies between two."""
    import fakmodels
    from fakmodels.training.splits import Example  # a name that the last release has too

    model = _load(folder)
    started: float | None = None

    def between_steps(*_: object) -> None:
        nonlocal started
        if started is not None:
            take_turn({"speed": tokens / (time.perf_counter() - started)})
        started = time.perf_counter()

    model.register_forward_pre_hook(between_steps)
    recipe = fakmodels.Recipe(
        method=method,
        rank=rank,
        steps=_MOST_ROUNDS,
        batch_size=1,
        max_length=tokens + 1,
        eval_fraction=0,
        activation_checkpointing="on" if checkpointing else "off",
    )
    ids = random_ids(tokens + 1)
    fakmodels.train(model, [Example(ids, [-100, *ids[1:]])] * _MOST_ROUNDS, None, recipe, progress=False)


def transformers_training(
    take_turn: TakeTurn, folder: Path, method: str, checkpointing: bool, tokens: int, dtype: str, adapter_dtype: str
) -> None:
    import peft
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if method == "lora":
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=adapter_dtype == "float32")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    ids = torch.tensor([random_ids(tokens + 1)])

    def step() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    while True:
        take_turn({"speed": tokens / seconds(step)})
