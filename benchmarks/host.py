"""The host's own work in a step of the engine, as on a GPU: everything but the kernels, which are stubbed out."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import fakmodels
from fakmodels import ops
from fakmodels.checkpoint.loading import find_architecture

from .harness import Row, seconds

_STEPS = 128
_NARROW = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 2, "vocab_size": 4096}


class _Stubbed(ops.backends.Backend):
    """A replay does nothing, and the tokens come from a stock of random ones."""

    def __init__(self) -> None:
        self._chosen = iter(torch.randint(1, _NARROW["vocab_size"], (4 * _STEPS, 2, 256)).unbind())

    def capture(self, step: Any, shared: dict[str, Any]) -> Any:
        logits = step()
        return lambda: logits

    def sample(self, logits: torch.Tensor, draws: np.ndarray) -> torch.Tensor:
        return next(self._chosen)[:, : len(logits)]


def step_time(rounds: int) -> Iterator[Row]:
    """With Qwen3-0.6B's modules, each of which an engine that is not `exclusive` looks at before a step."""
    with tempfile.TemporaryDirectory() as folder:
        config = find_architecture("qwen3-0.6b").config | _NARROW | {"bos_token_id": None, "eos_token_id": None}
        (Path(folder) / "config.json").write_text(json.dumps(config))
        model = fakmodels.build(folder)
    limits = ops.backends.limits(torch.device("cuda"))._replace(free_share=None)
    for requests in (1, 256):
        for exclusive in (True, False):
            with mock.patch.object(ops.backends, "limits", lambda device: limits):
                times = [_milliseconds(model, requests, exclusive) for _ in range(rounds)]
            yield Row(f"a step of {requests}, {'exclusive' if exclusive else 'watching the model'}", "ms", times)


def _milliseconds(model: fakmodels.Decoder, requests: int, exclusive: bool) -> float:
    """The mean over steps that take new pages as answers do, with the default n-gram draft and top-k sampling."""
    with ops.backends.as_chosen(_Stubbed()):
        engine = fakmodels.Engine(model, exclusive=exclusive)
        for index in range(requests):
            prompt = torch.randint(model.spec.vocab_size, (4 + index % 16,)).tolist()
            engine.add(prompt, max_new_tokens=2 * _STEPS, temperature=1.0, top_k=20, stop_ids=())
        for _ in range(4):
            engine.step()
        taken = sum(seconds(engine.step) for _ in range(_STEPS))
    if engine.running != requests or engine.replay_obstacle:
        raise RuntimeError("the steps were not those of a full batch")
    return 1000 * taken / _STEPS
