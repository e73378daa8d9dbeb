"""Capturing a step, with stand-ins for CUDA's streams and graphs, and meta tensors in place of the GPU's."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from fakmodels.ops.backends import NotReplayable
from fakmodels.ops.backends.capture import graph
from fakmodels.ops.backends.portable.places import Places

from fakmodels import ops
from fakmodels.generation.replay import Recording
from fakmodels.layers.matrices import named_matrices
from tests.devices.cases import FAMILIES, built
from tests.models.new_families import TINY


@pytest.fixture
def cuda(monkeypatch):
    """`cuda.events` lists what was asked of it."""
    cuda = SimpleNamespace(events=[], is_capturing=False, backend=graph.Graphed(torch.device("cuda")))

    def stream(name):
        return SimpleNamespace(name=name, wait_stream=lambda other: cuda.events.append(f"{name} awaits {other.name}"))

    @contextmanager
    def capturing(*_, **__):
        cuda.is_capturing = True
        cuda.events.append("begin")
        try:
            yield
        finally:
            cuda.is_capturing = False
            cuda.events.append("end")

    monkeypatch.setattr(graph, "_side_stream", lambda device: stream("side"))
    for name, stand_in in {
        "device": nullcontext,
        "stream": nullcontext,
        "current_stream": lambda: stream("main"),
        "graph": capturing,
        "is_current_stream_capturing": lambda: cuda.is_capturing,
        "CUDAGraph": lambda: SimpleNamespace(replay=lambda: cuda.events.append("replay")),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return cuda


def test_a_step_runs_once_before_its_capture_and_never_after(cuda):
    replay = cuda.backend.capture(lambda: cuda.events.append("step") or len(cuda.events))
    assert replay() == 4
    assert cuda.events == ["side awaits main", "step", "begin", "step", "end", "main awaits side", "replay"]


def out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory.\nMore")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda: torch.ones(2, device="meta").tolist(), "waits for the GPU, in torch's tolist"),
        (lambda: bool(torch.ones(1, device="meta")), "waits for the GPU"),
        (out_of_memory, r"could not capture one \(OutOfMemoryError: CUDA out of memory.\)"),
    ],
)
def test_a_failed_capture_is_named_and_ended(cuda, fault, reason):
    with pytest.raises(NotReplayable, match=reason):
        cuda.backend.capture_strictly(lambda: cuda.is_capturing and fault())
    assert cuda.events[-2:] == ["end", "main awaits side"]
    assert cuda.backend.capture(lambda: torch.ones(2).tolist())() == [1, 1]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, NotReplayable, KeyError])
def test_outside_a_trial_a_failed_capture_is_traced_and_named_once(cuda, caplog, error):
    graph._warn_once.cache_clear()
    x = torch.ones(2)

    def step():
        if cuda.is_capturing:
            raise error("no room")
        return ops.add(x, x)

    replays = [cuda.backend.capture(step) for _ in range(2)]
    x += 1
    assert replays[0]().tolist() == [4, 4] and "replay" not in cuda.events
    (line,) = caplog.messages
    assert "without a CUDA graph" in line and "no room" in line


def test_the_layers_of_one_run_share_places_whose_values_the_host_does_not_know(cuda):
    positions, others, rows = ops.upload(torch.zeros(3, 2).long(), torch.device("meta"))
    runs = []
    cuda.backend.graph(lambda: runs.append([Places.of(at[:, None], rows) for at in (positions, positions, others)]))
    warm_up, captured = runs
    assert captured[0] is captured[1] and captured[0] is not captured[2] and captured[0] is not warm_up[0]
    assert all(each.host is None for each in warm_up + captured)
    assert Places.of(positions[:, None], rows).host is not None


def test_portable_attention_over_a_large_cache_is_not_put_in_a_graph(cuda, monkeypatch):
    monkeypatch.setattr(ops.backends.Backend, "capture", lambda backend, step: "without a graph")

    def capture(slots):
        q, ring, positions = torch.ones(2, 1, 1, 8), torch.ones(2, 1, slots, 8), torch.zeros(2, 1).long()
        with ops.backends.as_chosen(cuda.backend):
            return cuda.backend.capture(lambda: ops.cached_attention(q, q, q, ring, ring, positions))

    assert capture(4097) == "without a graph" and "begin" not in cuda.events  # the warm-up would copy the cache too
    assert callable(capture(4096))


@pytest.mark.parametrize("format", [None, pytest.param("q4_0", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("qwen3_5_moe_text", "gemma4_text")))
        for name in (*FAMILIES, *TINY)
    ],
)
@torch.no_grad()
def test_the_engines_step_of_each_family_never_waits(cuda, family, format):
    model = built(family, device="meta", dtype=torch.bfloat16)
    for _, module, name in list(named_matrices(model)) if format else ():
        shape = module.matrix(name).shape
        if shape[-1] % 32 == 0:
            module.pack(name, ops.Packed.empty(shape, format, model.device))
    cache = model.new_cache()
    cache.allow_rewinding()
    cache.resize(4, 32)
    cuda.backend.capture = cuda.backend.graph  # with nothing to fall back on
    Recording(model, cache, cuda.backend, 6)
    assert cuda.events[-2:] == ["end", "main awaits side"]
