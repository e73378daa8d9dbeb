"""transformers and PEFT, in each of the ways that may be their fastest."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import peft
import torch
import transformers

import fakmodels

from .tasks import RANK, Case, Generate, Task, Train, seconds


def rates(case: Case, task: Task, device: torch.device, shrink: int) -> Iterator[tuple[str, float]]:
    """Nothing for many requests, whose padded batch would take transformers minutes."""
    if isinstance(task, Train):
        yield _training(_model(case, device), task, shrink)
    elif task.requests == 1:
        yield from _generating(_model(case, device), task, shrink)


def _model(case: Case, device: torch.device) -> Any:
    settings = json.loads(json.dumps(fakmodels.build(case.model, device="meta").origin.config))
    settings.pop("quantization_config", None)
    with device:
        config = transformers.AutoConfig.for_model(**settings)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None
    return model


def _use_fused_sinks(model: Any) -> None:
    if model.config.model_type == "gpt_oss" and model.device.type == "cuda":
        model.set_attn_implementation("flex_attention")


@torch.no_grad()
def _generating(model: Any, task: Generate, shrink: int) -> Iterator[tuple[str, float]]:
    prompts, (length,), counted = task.workload(model.config.get_text_config().vocab_size, 0, shrink)
    ids = torch.tensor(prompts, device=model.device)
    if task.answer == (1, 1):
        _use_fused_sinks(model)
        ways = {"transformers": partial(model, ids, logits_to_keep=1)}
    else:
        sampling = {"do_sample": True, "top_k": 20, "top_p": 0.95} if task.is_sampled else {"do_sample": False}
        generate = partial(model.generate, ids, max_new_tokens=length, **sampling)
        # With a static cache, `generate` compiles by itself on CUDA. That is its fastest way there, so it goes first.
        ways = {
            "transformers, static cache": partial(generate, cache_implementation="static"),
            "transformers": generate,
        }
    for name, work in ways.items():
        yield name, counted / min(seconds(work, model.device) for _ in range(2))


def _training(model: Any, task: Train, shrink: int) -> tuple[str, float]:
    _use_fused_sinks(model)
    name = "PEFT" if task.method == "lora" else "transformers"
    if model.device.type == "cuda" and _apply_liger(model):
        name += " with Liger"
    ids = torch.randint(model.config.get_text_config().vocab_size, task.shape(shrink), device=model.device)
    if task.method == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
    weights = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-5, fused=True)

    def step() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return name, ids.numel() / min(seconds(step, ids.device) for _ in range(4))


def _apply_liger(model: Any) -> bool:
    try:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance
    except ImportError:
        return False
    _apply_liger_kernel_to_instance(model)
    return True
