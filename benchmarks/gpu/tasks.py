"""What is measured. A task is some work on one model, and both sides do the same work."""

import dataclasses
import random
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

from fakmodels.checkpoint.architecture import Architecture
from fakmodels.checkpoint.loading import find_architecture

RANK = 16
WARM_LAYERS = 4


class Generate(NamedTuple):
    """Requests whose prompts and answers have lengths from these ranges. With one new token, the prompt is counted."""

    label: str
    requests: int
    prompt: tuple[int, int]
    answer: tuple[int, int]
    is_sampled: bool = False  # with top-k 20 and top-p 0.95

    def workload(self, vocabulary: int, seed: int, shrink: int) -> tuple[list[list[int]], list[int], int]:
        """Each request's prompt and its answer's length, and the tokens that count."""
        sizes = random.Random(0)
        ids = random.Random(seed)  # other ids in each round, so that no prefix is found again
        requests = -(-self.requests // shrink)
        prompts = [-(-sizes.randint(*self.prompt) // shrink) for _ in range(requests)]
        answers = [-(-sizes.randint(*self.answer) // shrink) for _ in range(requests)]
        counted = sum(prompts) if self.answer == (1, 1) else sum(answers)
        return [ids.choices(range(vocabulary), k=length) for length in prompts], answers, counted


class Train(NamedTuple):
    label: str
    tokens: int  # of a step, in rows of at most 2,048
    method: Literal["lora", "full"] = "lora"

    def shape(self, shrink: int) -> tuple[int, int]:
        length = min(self.tokens, 2048)
        return self.tokens // length, max(4, length // shrink)


Task = Generate | Train
GREEDY = Generate("one request", 1, (64, 64), (256, 256))
SAMPLED = GREEDY._replace(label="one request, top-k and top-p", is_sampled=True)
PROMPT = Generate("a prompt of 4,096", 1, (4096, 4096), (1, 1))
BURST = Generate("256 requests", 256, (100, 1024), (100, 1024))
LORA = Train("LoRA, 4,096 tokens a step", 4096)


class Case(NamedTuple):
    model: str
    format: str  # "bf16", or what the matrices are packed as. The peer always has bfloat16.
    tasks: tuple[Task, ...]


TABLES = {
    "generation": [
        Case("qwen3-0.6b", "bf16", (GREEDY, SAMPLED, PROMPT, BURST)),
        Case("qwen3-8b", "bf16", (GREEDY, PROMPT, BURST)),
        Case("qwen3.5-0.8b", "bf16", (GREEDY, PROMPT)),
    ],
    "training": [
        Case("qwen3-0.6b", "bf16", (Train("LoRA, 256 tokens a step", 256), LORA, Train("full, 4,096", 4096, "full"))),
        Case("qwen3.5-0.8b", "bf16", (LORA,)),
        Case("qwen3-8b", "bf16", (LORA,)),
    ],
    "quantized": [
        Case("qwen3-8b", "int4", (GREEDY, LORA)),
        Case("qwen3-8b", "awq", (GREEDY,)),
        Case("qwen3-8b", "q4_k_m", (GREEDY,)),
        Case("qwen3-8b", "int8", (GREEDY,)),
        Case("qwen3-8b", "fp8", (GREEDY,)),
        Case("gpt-oss-20b", "mxfp4", (GREEDY, PROMPT)),
    ],
}


def for_peers(cases: list[Case]) -> list[Case]:
    """Each model's generation and its training, once for all formats.

    transformers has no part in many requests, whose padded batch would take it minutes, nor in MXFP4, for which it
    downloads kernels.
    """
    tasks: dict[tuple[str, type], dict[Task, None]] = defaultdict(dict)
    for case in cases:
        for task in case.tasks:
            if case.format != "mxfp4" and task != BURST:
                tasks[case.model, type(task)][task] = None
    return [Case(model, "bf16", tuple(each)) for (model, _), each in tasks.items()]


def architecture(model: str, is_cut: bool) -> Architecture:
    """Cut to its first layers, it needs the same kernels in far less memory."""
    whole = find_architecture(model)
    layers = whole.spec.layers[:WARM_LAYERS] if is_cut else whole.spec.layers
    return whole._replace(spec=dataclasses.replace(whole.spec, layers=layers))


def seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start
