"""What only a real GPU can show: its default back end and CUDA graphs. They run with --device cuda."""

import itertools

import pytest
import torch
from fakmodels.ops.backends import triton

import fakmodels
from fakmodels import ops
from fakmodels.verification import verify
from tests.devices.cases import FAMILIES, assert_close, loss_and_gradients, pack_and_adapt, tiny
from tests.devices.test_portable import logits_of_steps
from tests.models.new_families import TINY


@pytest.fixture(autouse=True)
def default(device, monkeypatch):
    """The back end that a user gets. Its guard must have nothing to say."""
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    monkeypatch.delenv("FAKMODELS_BACKEND", raising=False)
    backend = ops.backends.running(torch.empty(0, device=device).device, torch.float32)
    yield backend
    faults = list(backend.guard.faults.values())
    backend.guard.faults.clear()
    assert faults == []


def test_triton_is_the_default_where_it_can_run_and_portable_is_the_way_out(device, monkeypatch):
    assert ops.backend(device) == ("triton" if triton.suits(device) else "portable")
    monkeypatch.setenv("FAKMODELS_BACKEND", "portable")
    assert ops.backends.running(device, torch.float32) is ops.backends.PORTABLE


@pytest.mark.parametrize("family", [*FAMILIES, *TINY])
def test_each_family_trains_and_replays_its_steps_as_on_a_cpu(family, device):
    model, on_cpu, ids = tiny(family, device), tiny(family), torch.randint(400, (2, 24))
    logits, obstacle = logits_of_steps(model)
    actual = [*logits, *loss_and_gradients(model, ids.to(device))]
    with ops.use_backend("portable"):
        assert_close(actual, [*logits_of_steps(on_cpu)[0], *loss_and_gradients(on_cpu, ids)], 1e-4)
    assert obstacle is None


@pytest.mark.parametrize(
    ("family", "format"), [("tiny-gemma", None), ("tiny-qwen3-moe", None), ("tiny-gpt-oss", "int4")]
)
def test_verify_agrees_in_bfloat16(family, format, device):
    model = tiny(family, device, torch.bfloat16)
    runs = verify(pack_and_adapt(model, format) if format else model, list(range(48)), transformers=False)
    del runs["transformers"]
    assert [(run, stage) for run, stages in runs.items() for stage in stages if not stage.agrees] == []


@pytest.mark.slow
def test_the_guard_passes_the_widths_of_a_published_model(device):
    model = fakmodels.build("qwen3-0.6b", device=device, dtype=torch.bfloat16)
    ids = torch.randint(model.spec.vocab_size, (1, 600), device=device)
    assert all(x.isfinite().all() for x in loss_and_gradients(model, ids))
    assert len(fakmodels.generate(model, ids.tolist(), 4, stop_ids=())[0]) == 4


def test_a_graph_reads_its_inputs_anew_and_runs_no_python(default, device):
    x, runs = torch.ones(4, device=device), []
    replay = default.capture(lambda: runs.append(True) or 2 * x, {})
    x += 1
    assert replay().tolist() == [4] * 4 and len(runs) == 2


def test_the_hosts_work_is_done_anew_between_two_graphs(default, device):
    x, runs = torch.ones(4, device=device), []

    def step():
        runs.append(True)
        return 3 * ops.on_host(lambda x: torch.tensor(x.tolist()) + 1, 2 * x, shape=x.shape, dtype=x.dtype)

    replay = default.capture(step, {})
    x += 1
    assert replay().tolist() == [15] * 4 and len(runs) == 2


def test_a_graph_that_differs_from_its_warm_up_is_not_used(device, caplog):
    backend, x, factors = ops.backends.Graphed(device), torch.ones(4, device=device), itertools.count(1.0)
    replay = backend.capture(lambda: ops.multiply(x, next(factors)), {})
    assert replay().tolist() == [3] * 4  # the third run was traced
    assert "its graph gives wrong values" in caplog.text


def test_a_failed_capture_is_named_once_and_leaves_the_gpu_usable(device, caplog):
    backend, x = ops.backends.Graphed(device), torch.ones(4, device=device)

    def step():
        y = ops.add(x, x)
        if torch.cuda.is_current_stream_capturing():
            y.tolist()
        return y

    assert [backend.capture(step, {})().tolist() for _ in range(2)] == [[2] * 4] * 2
    (notice,) = caplog.messages
    assert "without a CUDA graph, since the step waits for the GPU" in notice
    assert backend.capture(lambda: 3 * x, {})().tolist() == [3] * 4
