"""Lets any device take a GPU's way through a step. Only the capture itself is stood in for."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest

from fakmodels import ops
from fakmodels.data import Example, Pair
from fakmodels.training.distributed import Processes
from fakmodels.training.graphs import Graphs
from fakmodels.training.objectives import Setup, objective_of
from fakmodels.training.objectives.grpo import Group
from fakmodels.training.train_step import TrainStep
from fakmodels.training.trainable import mark_trainable
from tests.devices import ahead_of_time
from tests.training.helpers import examples


@contextmanager
def as_on_a_gpu(replay_of=lambda step: step):
    """Yields the steps that are captured. By default a replay runs its step again, on the same fixed inputs."""
    captured = []

    def capture(pool, step):
        captured.append(step)
        return replay_of(step)

    with (
        mock.patch.object(ops.backends, "has_graphs", lambda device, dtype: True),
        mock.patch.object(ops.backends.GraphPool, "_on_side_stream", lambda pool: nullcontext()),
        mock.patch.object(ops.backends.GraphPool, "_captured", capture),
    ):
        yield captured


@contextmanager
def counted_as_on_a_gpu():
    """For meta tensors. They take the Triton back end's way, though no kernel runs, and each pass runs just once."""
    triton = pytest.importorskip("triton")
    backend = ahead_of_time.meta_backend()
    with (
        as_on_a_gpu(),
        ahead_of_time.noted_launches(),
        mock.patch.object(triton.runtime.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None),
        mock.patch.object(ops.backends, "running", lambda device, dtype: backend),
        mock.patch.object(Graphs, "_outcome", lambda *_: None),  # the rehearsal and the comparison
    ):
        yield


def new_step(model, recipe, steps, **options):
    """A `TrainStep` for these lists of items. For GRPO they are groups, which are answered and rewarded already."""
    mark_trainable(model, recipe)
    setup = Setup(model, model, recipe, Processes(recipe, model.device), None, **options)
    objective = objective_of(recipe)(setup)

    def answered(groups, step, tally):
        tally.add("loss", 0.0, 10)
        return groups

    if recipe.objective == "grpo":
        objective.batches = answered
    return TrainStep(objective, steps)


def items_of(objective, *lengths, seed=0):
    """One for each length. Answers share a prompt that is longer than a sliding window."""
    if objective == "sft":
        return examples(*lengths, seed=seed)
    items = []
    for number, length in enumerate(lengths):
        (prompt,) = examples(0, prompt=17, seed=seed + number)
        replies = examples(length, length // 2 + 1, 3, prompt=0, seed=seed + 100 + number)
        answers = [Example(prompt.ids + each.ids, prompt.labels + each.labels) for each in replies]
        items.append(Pair(answers[:1], answers[1:2]) if objective == "dpo" else Group(answers, [1.5, -1.0, -0.5]))
    return items
