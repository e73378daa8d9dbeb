"""The portable back end's paths for CUDA and MPS, taken by CPU tensors and held to its plain CPU ones."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch
from fakmodels.ops.backends.portable import cached, fused, grouped
from fakmodels.ops.core.host import run_for_graph
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import fakmodels
from fakmodels import ops
from fakmodels.generation.runner import Runner
from tests.devices.cases import CASES, FAMILIES, assert_close, loss_and_gradients, normal, pack_and_adapt, results, tiny
from tests.devices.standins import cuda_paths
from tests.generation.helpers import read
from tests.models import new_families


def on_both(compute):
    with cuda_paths():
        actual = compute()
    with ops.use_backend("portable"):
        return actual, compute()


@pytest.mark.parametrize("name", CASES)
def test_each_op(name):
    call, draw = CASES[name]
    arguments = draw(13)
    assert_close(*on_both(lambda: results(call, arguments)))


@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("length", "padded"), [(150, False), (150, True), (9, False)])
def test_fused_attention(length, padded, packed, window, with_sinks):
    segments = (torch.arange(150) + torch.tensor([[0], [7]])) // 40 if packed else None
    mask = torch.arange(150) >= torch.tensor([[0], [30]]) if padded else None  # so that 30 rows see nothing

    def call(q, k, v, sinks=None):
        return ops.attention(q, k, v, sinks=sinks, window=window, mask=mask, segments=segments)

    arguments = [torch.randn(2, 6, length, 16), *torch.randn(2, 2, 2, 150, 16), *[normal(6)] * with_sinks]
    with cuda_paths() as calls:
        actual = results(call, arguments)
    assert [("flash" in name) for name in calls] == [length == 150 and not padded] * 2
    with ops.use_backend("portable"):
        assert_close(actual, results(call, arguments))
    assert not padded or not actual[0][1, :, :30].any()


def test_a_build_without_flash_keeps_the_efficient_kernel():
    q = mock.Mock(is_cuda=True, element_size=lambda: 2)
    with (
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: (8, 6)),
        mock.patch.object(torch.backends.cuda, "is_flash_attention_available", lambda: False),
    ):
        assert fused.has_kernels(q) and fused.lacks_flash(q)

    call, draw = CASES["attention"]
    arguments = draw(13)
    with cuda_paths() as calls, mock.patch.object(fused, "lacks_flash", lambda q: True):
        actual = results(call, arguments)
    assert [("efficient" in name) for name in calls] == [True, True]
    assert_close(actual, results(ops.reference.attention, arguments))


@contextmanager
def decoding_as(way):
    """On CPU tensors. "graph" is CUDA's way when the host does not know the positions."""
    with ExitStack() as stack:
        stack.enter_context(cuda_paths() if way in ("cuda", "graph") else ops.use_backend("portable"))
        stack.enter_context(mock.patch.dict(cached._MOST_GATHERED, cpu=50))
        if way != "cpu":
            stack.enter_context(mock.patch.object(cached, "_suits_public_kernel", lambda q, is_masked: True))
        if way == "graph":
            stack.enter_context(run_for_graph())
        yield


@pytest.mark.parametrize("way", ["cpu", "cuda", "mps", "graph"])
@settings(max_examples=60)
@given(
    entries=st.lists(st.sampled_from([None, 0, 0, 1, 2, 9]), min_size=1, max_size=6),
    lengths=st.lists(st.integers(0, 40), min_size=10, max_size=10),
    window=st.sampled_from([None, 3, 17]),
    options=st.sampled_from([{}, {}, {"sinks": torch.tensor([0.5, -1.0, 2.0, 0.0])}, {"softcap": 2.0}]),
)
def test_a_step_of_any_rows_drafts_and_padding_equals_the_reference(way, entries, lengths, window, options):
    """Each entry is its row's next token, or padding. A ring with a window has wrapped, and all hold stale keys."""
    positions = [-1 if row is None else lengths[row] + entries[:index].count(row) for index, row in enumerate(entries)]
    rows = torch.tensor([row or 0 for row in entries])
    new = [torch.randn(len(entries), heads, 1, 8) for heads in (4, 2, 2)]
    rings = torch.randn(2, 10, 2, 47 if window is None else window + 6, 8)

    def step(implementation):
        held = rings.clone()
        at = torch.tensor(positions)[:, None]
        return implementation.cached_attention(*new, *held, at, rows=rows, window=window, **options), held

    with decoding_as(way):
        actual = step(ops)
    assert_close(actual, step(ops.reference))


def test_positions_that_were_changed_in_place_are_read_again():
    q, k, v = torch.randn(3, 2, 1, 1, 8)
    positions, rings = torch.tensor([[0], [1]]), torch.zeros(2, 2, 2, 1, 6, 8)
    for _ in range(3):
        with ops.use_backend("portable"):
            actual = ops.cached_attention(q, k, v, *rings[0], positions)
        assert_close([actual], [ops.reference.cached_attention(q, k, v, *rings[1], positions)])
        k, v = v, k
        positions += 1


def logits_of_steps(model):
    """Steps of one row, of a row with drafts, and of rows out of order, until past the tiny models' windows."""
    runner = Runner(model, model.new_cache(3))
    runner.cache.arrange(3, 5)
    runner.cache.reserve(40)
    read(runner, 0, [5, 6, 7])
    read(runner, 2, list(range(15)))
    steps = [{2: [1]}, {0: [2, 3]}, {2: [4], 0: [5]}, {0: [6], 2: [7, 8]}, {2: [9]}, {1: [3], 2: [2]}]
    return [runner.step(step) for step in steps], runner.replay_obstacle


def assert_replays(model):
    with mock.patch.object(ops, "rms_norm", wraps=ops.rms_norm) as norm:
        replayed, obstacle = logits_of_steps(model)
        traced_norms = norm.call_count
        model.register_forward_hook(lambda *_: None)
        in_python, _ = logits_of_steps(model)
    assert obstacle is None and traced_norms < norm.call_count - traced_norms
    assert_close(replayed, in_python)


@pytest.mark.parametrize(
    ("family", "way"), [*((family, "cpu") for family in FAMILIES), ("tiny-gpt-oss", "cuda"), ("tiny-gemma", "mps")]
)
def test_a_replayed_step_equals_the_modules(family, way):
    with decoding_as(way):
        assert_replays(pack_and_adapt(tiny(family), "int4") if way == "cuda" else tiny(family))


@pytest.mark.slow
@pytest.mark.parametrize("name", new_families.TINY)
def test_the_other_families_are_replayed_too(name, tmp_path):
    new_families.write(tmp_path, name)
    with decoding_as("cuda"):
        assert_replays(fakmodels.load(tmp_path, "cpu"))


def test_torchs_arithmetic_between_primitives_is_refused():
    x = torch.ones(2, 3)
    with ops.use_backend("portable"):
        with pytest.raises(ops.backends.NotReplayable, match="calls torch's mul"):
            ops.backends.PORTABLE.capture(lambda: ops.add(x, x) * 2, {})
        replay = ops.backends.PORTABLE.capture(lambda: ops.add(ops.add(x, x).T[1:], x.T[:2]), {})
    x[0] = torch.arange(3)
    assert replay().tolist() == [[2, 3], [5, 3]]


def test_only_the_fast_precision_multiplies_a_few_rows_in_bfloat16():
    x, weight = normal(2, 64), normal(48, 64).bfloat16()
    with ops.use_backend("portable"), torch.no_grad():
        assert torch.equal(ops.linear(x, weight), (x.bfloat16() @ weight.T).float())
        with ops.precision("exact"):
            assert torch.equal(ops.linear(x, weight), x @ weight.float().T)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_and_decodes(family):
    model, ids = tiny(family), torch.randint(512, (2, 24))
    mask = torch.arange(23) >= torch.tensor([[0], [5]])

    def compute():
        cache = model.new_cache(2)
        with torch.no_grad():
            logits = [model(ids[:, :23], attention_mask=mask, cache=cache), model(ids[:, 23:], cache=cache)]
        return logits + loss_and_gradients(model, ids, position_ids=torch.arange(24)[None] % 19)

    assert_close(*on_both(compute), 5e-5)


def test_packed_examples_are_read_once_for_all_layers_and_both_passes():
    model, ids = tiny("tiny-llama").checkpoint_activations(), torch.randint(512, (1, 24))
    with cuda_paths() as calls, mock.patch.object(fused, "pairwise", wraps=fused.pairwise) as reads:
        loss_and_gradients(model, ids, position_ids=torch.arange(24)[None] % 10)
    assert calls.total() == 6 and reads.call_count == 1


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6), st.sampled_from([1, 70, 2**20]))
def test_tiles_of_experts_equal_a_loop_over_them(counts, piece):
    offsets, backend = torch.tensor([0, *counts]).cumsum(dim=0), ops.backends.PORTABLE
    x, grad, stack, bias = (
        normal(sum(counts), 7),
        normal(sum(counts), 5),
        normal(len(counts), 5, 7),
        normal(len(counts), 5),
    )

    def compute():
        return [backend.matmul(x, stack, offsets, bias=bias, scale=2.0), backend.outer(grad, x, offsets)]

    with mock.patch.object(grouped, "piece_elements", lambda x: piece):
        assert_close(*on_both(compute))


@pytest.mark.parametrize("few_rows", [0, 256])
@given(st.lists(st.sampled_from([0, 0, 1, 2, 9]), min_size=1, max_size=7), st.sampled_from([1, 2100, 2**20]))
def test_packed_experts_equal_a_loop_and_are_unpacked_at_most_once(few_rows, counts, piece):
    offsets, rows = torch.tensor([0, *counts]).cumsum(dim=0), sum(counts)
    stack, x, bias = ops.quantize(normal(len(counts), 32, 32), "int4"), normal(rows, 32), normal(len(counts), 32)
    unpack, unpacked = ops.Packed.unpack, []

    def noting(packed, dtype):
        unpacked.extend(matrix.numpy().tobytes() for matrix in packed.blocks.view(-1, 32, 1, 16))
        return unpack(packed, dtype)

    for matrix in (stack, stack.mT):
        unpacked.clear()
        with (
            cuda_paths(),
            mock.patch.multiple(grouped, piece_elements=lambda x: piece, FEW_ROWS=few_rows),
            mock.patch.object(ops.Packed, "unpack", noting),
        ):
            actual = ops.backends.PORTABLE.matmul(x, matrix, offsets, bias=bias, scale=2.0)
        owners = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        assert_close([actual], [2 * (matrix.unpack()[owners] @ x[..., None])[..., 0] + bias[owners]])
        busy = sum(count > 0 for count in counts)
        assert len(set(unpacked)) == len(unpacked) == (min(rows, len(counts)) if few_rows else busy)


def flops(compute):
    with ops.use_backend("portable"), FlopCounterMode(display=False) as counter:
        compute()
    return counter.get_total_flops()


def test_a_cpu_skips_other_examples():
    q = normal(1, 1, 1024, 8)
    packed = flops(lambda: ops.attention(q, q, q, segments=torch.arange(1024)[None] // 128))
    assert packed == 8 * flops(lambda: ops.attention(*[q[:, :, :128]] * 3))


def test_a_cpu_skips_empty_slots():
    token = normal(1, 1, 1, 8)
    with ops.use_backend("portable"), mock.patch.object(cached, "_step", wraps=cached._step) as step:
        ops.cached_attention(token, token, token, *torch.zeros(2, 1, 1, 4096, 8), torch.tensor([[9]]))
    _, keys, values, *_ = step.call_args.args
    assert keys.shape[2] == values.shape[2] == 10
