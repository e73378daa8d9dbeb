"""transformers and PEFT at their fastest: compiled for decoding, and with Liger for training if it is installed."""

import copy
import functools
from functools import partial
from typing import Any

import peft
import torch
import transformers

from .tasks import RANK, WARM_LAYERS, Case, Generate, Task, Train, architecture, seconds


def measure(case: Case, task: Task, device: torch.device, shrink: int, is_warm_up: bool) -> dict[str, Any]:
    if isinstance(task, Train):
        runner, rate = _training(_model(case.model, device, is_cut=is_warm_up), task, shrink)
    else:
        runner, rate = _generating(_compiled_once(case.model, device), task, shrink)
    return {"runner": runner, "rate": rate}


def _model(name: str, device: torch.device, is_cut: bool = False) -> Any:
    settings = copy.deepcopy(architecture(name, is_cut).config)
    with device:
        config = transformers.AutoConfig.for_model(**settings)
        text = config.get_text_config()
        if is_cut and text.num_hidden_layers > WARM_LAYERS:
            text.num_hidden_layers = WARM_LAYERS
            text.layer_types = text.layer_types[:WARM_LAYERS]
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None
    return model


_compiled_once = functools.cache(_model)


@torch.no_grad()
def _generating(model: Any, task: Generate, shrink: int) -> tuple[str, float]:
    prompts, (length,), counted = task.workload(model.config.get_text_config().vocab_size, 0, shrink)
    ids = torch.tensor(prompts, device=model.device)
    if task.answer == (1, 1):
        name, work = "transformers", partial(model, ids, logits_to_keep=1)
    else:
        sampling = {"do_sample": True, "top_k": 20, "top_p": 0.95} if task.is_sampled else {"do_sample": False}
        # With a static cache, `generate` compiles by itself on CUDA, which is by far its fastest way there.
        name = "transformers, static cache"
        work = partial(model.generate, ids, max_new_tokens=length, cache_implementation="static", **sampling)
    return name, counted / min(seconds(work, model.device) for _ in range(2))


def _training(model: Any, task: Train, shrink: int) -> tuple[str, float]:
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
