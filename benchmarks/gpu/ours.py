"""Our side, through the public functions and with their defaults, but for drafts: random weights repeat themselves."""

import copy
import functools
import time
from contextlib import closing
from itertools import pairwise
from statistics import median
from typing import Any
from unittest import mock

import torch

import fakmodels
from fakmodels import ops
from fakmodels.checkpoint.building import random_model
from fakmodels.checkpoint.gguf.mixes import MIXES, choose_formats
from fakmodels.data import Example
from fakmodels.layers.matrices import named_matrices
from fakmodels.training.train_step import TrainStep

from .tasks import BURST, RANK, Case, Generate, Task, Train, architecture, seconds

_WARM_STEPS = 3
_TIMED_STEPS = 8


def measure(case: Case, task: Task, device: torch.device, shrink: int, is_warm_up: bool) -> dict[str, Any]:
    model = _model(case, device, is_cut=is_warm_up)
    if is_warm_up and task == BURST:
        task = BURST._replace(answer=(8, 40))
    rate = _generating(model, task, shrink) if isinstance(task, Generate) else _training(model, task, shrink)
    return {"runner": "fakmodels", "rate": rate}


def _model(case: Case, device: torch.device, is_cut: bool = False) -> fakmodels.Decoder:
    shape = architecture(case.model, is_cut)
    if case.format == "mxfp4":
        return _with_mxfp4_experts(random_model(shape, "meta", torch.bfloat16), device)
    model = random_model(shape, device, torch.bfloat16).eval()
    if case.format != "bf16":
        mix = choose_formats(model, case.format) if case.format in MIXES else {}
        for path, module, name in list(named_matrices(model)):
            if not module.is_router and isinstance(matrix := module.matrix(name), torch.Tensor):
                packed = _random_packed(tuple(matrix.shape), mix.get(f"{path}.{name}", case.format), device)
                module.pack(name, copy.deepcopy(packed))
        _random_packed.cache_clear()
    return model


@functools.cache
def _random_packed(shape: tuple[int, ...], format: str, device: torch.device) -> ops.Packed:
    """Only one matrix of each shape is quantised, since a K format takes a long search."""
    if format != "awq":
        return ops.quantize(0.02 * torch.randn(shape, dtype=torch.bfloat16, device=device), format)
    packed = ops.Packed.empty(shape, "affine4", device)
    packed.blocks.random_()
    packed.scales.view(torch.float32).unflatten(-1, (-1, 2))[:] = torch.tensor([0.004, -0.03], device=device)
    return packed


def _with_mxfp4_experts(model: fakmodels.Decoder, device: torch.device) -> fakmodels.Decoder:
    """Fill a meta model as gpt-oss is published, without ever holding its experts dense."""
    stacks = [(module, name) for _, module, name in named_matrices(model) if name != "weight"]
    for module, name in stacks:
        module.pack(name, ops.Packed.empty(module.matrix(name).shape, "mxfp4", torch.device("meta")))
    for module in model.to_empty(device=device).modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    for module, name in stacks:
        module.matrix(name).blocks.random_()
        module.matrix(name).scales.fill_(120)
    return model.eval()


def _generating(model: fakmodels.Decoder, task: Generate, shrink: int) -> float:
    """From the host's prompts to the host's answers. Many requests get one round, which records their graphs too."""
    sampling = {"temperature": 1.0, "top_k": 20, "top_p": 0.95} if task.is_sampled else {"temperature": 0.0}

    def answer(prompts: list[list[int]], lengths: list[int]) -> None:
        if len(prompts) == 1:
            fakmodels.generate(model, prompts, lengths[0], stop_ids=(), draft="off", **sampling)
            return
        with closing(fakmodels.Engine(model, draft="off", exclusive=True)) as engine:  # each has its own length
            pairs = zip(prompts, lengths, strict=True)
            requests = [engine.add(ids, max_new_tokens=length, stop_ids=(), **sampling) for ids, length in pairs]
            while engine.busy:
                engine.step()
        if errors := [request.error for request in requests if request.error]:
            raise errors[0]

    def rate(seed: int) -> float:
        prompts, lengths, counted = task.workload(model.spec.vocab_size, seed, shrink)
        return counted / seconds(lambda: answer(prompts, lengths), model.device)

    return max(rate(seed) for seed in range(3 if task.requests == 1 else 1))


def _training(model: fakmodels.Decoder, task: Train, shrink: int) -> float:
    """Whole steps of `train`, from the start of one to the start of the next."""
    rows, length = task.shape(shrink)
    steps = _WARM_STEPS + _TIMED_STEPS + 1
    texts = torch.randint(model.spec.vocab_size, (steps * rows, length)).tolist()
    recipe = fakmodels.Recipe(method=task.method, steps=steps, batch_size=rows, max_length=length, eval_fraction=0)
    recipe.rank = RANK
    starts = []
    take = TrainStep.take

    def timed(*arguments: object, **options: object) -> object:
        torch.get_device_module(model.device).synchronize()
        starts.append(time.perf_counter())
        return take(*arguments, **options)

    with mock.patch.object(TrainStep, "take", timed):
        fakmodels.train(model, [Example(ids, [-100, *ids[1:]]) for ids in texts], None, recipe, progress=False)
    return rows * length / median(stop - start for start, stop in pairwise(starts[_WARM_STEPS:]))
