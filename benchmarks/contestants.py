"""What runs in the fresh processes. Each imports only its own library, so that peak memory is its own."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .harness import Figures, peak_mib, seconds

PROMPT, LONG_PROMPT = 512, 4096
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def random_ids(count: int) -> list[int]:
    return torch.randint(100, 8000, (count,)).tolist()


def _ours(folder: Path, format: str) -> Any:
    import fakmodels

    model = fakmodels.load(folder, "cpu", quantize=format if format in ("int8", "int4") else None)

    def run(prompts: list[list[int]], new: int, **options: Any) -> float:
        # Greedy tokens of random weights repeat, and would keep the same experts in the processor's cache.
        sampling = {"temperature": 100.0, "top_k": 20} if "experts" in str(model) else {}
        return seconds(fakmodels.generate, model, prompts, new, stop_ids=(), **sampling, **options)

    run([random_ids(4)], 3)
    return model, run


def _decode_rate(run: Callable[..., float], prompts: list[list[int]], new: int, **options: Any) -> float:
    """Tokens/s from the extra time for `new` more tokens, which includes recording the step and sampling."""
    return len(prompts) * new / (run(prompts, new + 1, **options) - run(prompts, 1, **options))


def ours_generating(
    folder: Path, format: str, new: int, prompt: int = PROMPT, batch: int = 0, again: bool = False
) -> Figures:
    model, run = _ours(folder, format)
    figures = {"decode": _decode_rate(run, [[1]], new)}
    if prompt:
        figures["prefill"] = [prompt / run([random_ids(prompt)], 1) for _ in range(2)][-1]  # llama-bench warms up too
    if again:  # by now most experts have been paged in
        figures["again"] = _decode_rate(run, [[1]], new)
    figures["peak"] = peak_mib()
    if batch:
        figures["batch"] = _decode_rate(run, [random_ids(1) for _ in range(batch)], new)

    cache = model.new_cache()
    cache.reserve(max(prompt, new))
    state = {name: t.nbytes for name, t in model.state_dict().items() if not (model.spec.tied and "lm_head" in name)}
    ffn = model.spec.layers[0].ffn
    read = sum(
        size * (ffn.k / ffn.experts if ".experts." in name else model.spec.tied if "embed_tokens" in name else 1)
        for name, size in state.items()
    )
    layers = sum(
        module.in_features * module.out_features for module in model.model.modules() if hasattr(module, "in_features")
    )
    return figures | {"held": (sum(state.values()) + cache.nbytes) / 2**20, "read": read, "operations": 2 * layers}


def ours_after_a_long_prompt(folder: Path, format: str, new: int, repeats: int) -> Figures:
    model, run = _ours(folder, format)
    ids, cache = [random_ids(LONG_PROMPT)], model.new_cache()
    cache.reserve(LONG_PROMPT + new + 1)
    run(ids, 1, cache=cache)
    return {f"decode {i}": _decode_rate(run, ids, new, cache=cache) for i in range(repeats)}


def transformers_generating(folder: Path, dtype: str, new: int, prompt: int) -> Figures:
    import transformers

    packed = "quantization_config" in (folder / "config.json").read_text()
    unpack = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if packed else {}  # or it fetches code
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **unpack)

    def run(length: int, count: int) -> float:
        ids = torch.tensor([random_ids(length)])
        return seconds(model.generate, ids, max_new_tokens=count, min_new_tokens=count, do_sample=False)

    with torch.inference_mode():
        run(1, 3), run(prompt, 1)
        return {"decode": new / (run(1, new + 1) - run(1, 1)), "prefill": prompt / run(prompt, 1)}


def ours_training(folder: Path, method: str, checkpointing: bool, tokens: int, steps: int, rank: int = 16) -> Figures:
    import fakmodels
    from fakmodels.training.data import Example

    ids = random_ids(tokens + 1)
    recipe = fakmodels.Recipe(
        method=method,
        rank=rank,
        steps=steps,
        batch_size=1,
        max_length=tokens + 1,
        eval_fraction=0,
        activation_checkpointing="on" if checkpointing else "off",
    )
    examples = [Example(ids, [-100, *ids[1:]])] * steps
    history = fakmodels.train(fakmodels.load(folder, "cpu"), examples, None, recipe, progress=False)
    return {"speed": tokens / history.metrics[-1]["seconds"]}


def transformers_training(folder: Path, method: str, checkpointing: bool, tokens: int, steps: int) -> Figures:
    import peft
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if method == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules=TARGETS))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, ids = torch.optim.AdamW(trained, lr=1e-5, fused=True), torch.tensor([random_ids(tokens + 1)])

    def step() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return {"speed": tokens / [seconds(step) for _ in range(steps)][-1]}
