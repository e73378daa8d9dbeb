"""What many adapters add to a step of the engine."""

import statistics
import time
from collections.abc import Iterator, Sequence

import torch

import fakmodels
from fakmodels.layers.linear import Linear
from fakmodels.lora import Pairs

from .harness import Row, threads
from .models import folder_of

_ADAPTERS = 8
_RANK = 16
_REQUESTS = 16
_STEPS = 4  # in a round


def mixed_step(
    rounds: int, models: Sequence[str] = ("qwen3-0.6b", "smollm2-135m"), formats: Sequence[str] = ("bf16",)
) -> Iterator[Row]:
    """Every projection is adapted, and each adapter has two requests. The two engines take their steps by turns."""
    for name in models:
        for format in formats:
            model = fakmodels.load(folder_of(name), "cpu", quantize=None if format == "bf16" else format)
            adapters = {f"adapter {index}": _random_pairs(model) for index in range(_ADAPTERS)}
            engines = _decoding(model, adapters), _decoding(model, {})
            steps = [[_milliseconds(engine) for engine in engines] for _ in range(rounds * _STEPS)]
            if any(engine.running != _REQUESTS or engine.replay_obstacle for engine in engines):
                raise RuntimeError("the steps were not those of a full batch")
            mixed, plain = map(list, zip(*steps, strict=True))
            note = f"the median of each pair's ratio is {statistics.median(a / b for a, b in steps):.2f}"
            case = f"{name}, {format}: {_ADAPTERS} adapters of rank {_RANK} in a step of {_REQUESTS}"
            yield Row(case, "ms", mixed, "no adapters", plain, note)


def _random_pairs(model: fakmodels.Decoder) -> Pairs:
    pairs = {}
    for path, module in model.model.layers.named_modules(prefix="model.layers"):
        if isinstance(module, Linear):
            outputs, inputs = module.matrix().shape
            pairs[path, "weight"] = torch.rand(_RANK, inputs) - 0.5, torch.rand(outputs, _RANK) - 0.5, 0.001
    return pairs


def _decoding(model: fakmodels.Decoder, adapters: dict[str, Pairs]) -> fakmodels.Engine:
    engine = fakmodels.Engine(model, adapters=adapters, max_batch=_REQUESTS, draft="off", exclusive=True)
    names = [*adapters] or [None]
    for index in range(_REQUESTS):
        engine.add([100 + index], adapter=names[index % len(names)], max_new_tokens=256, temperature=0, stop_ids=())
    for _ in range(2):
        engine.step()
    return engine


def _milliseconds(engine: fakmodels.Engine) -> float:
    """With one thread it is the processor's time, which other work on the machine disturbs less."""
    clock = time.process_time if threads() == 1 else time.perf_counter
    start = clock()
    engine.step()
    return 1000 * (clock() - start)
