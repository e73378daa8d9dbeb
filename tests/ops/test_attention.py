"""What attention promises, with and without a cache."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fakmodels import ops
from tests.checkpoints import relative_error
from tests.ops import cases

quarters = st.integers(-64, 64).map(lambda n: n / 4)
finite = st.floats(width=32, allow_nan=False, allow_infinity=False)


def qkv(device, length=9, dim=8):
    return [torch.randn(2, heads, length, dim).to(device) for heads in (4, 2, 2)]


def weights_for(scores, device):
    """Every query gives key j the score scores[j]; with the identity as V, the output is the weights."""
    k = torch.tensor(scores, device=device).view(1, 1, -1, 1)
    return ops.attention(torch.ones_like(k), k, torch.eye(len(scores), device=device)[None, None], scale=1)[0, 0]


@settings(max_examples=10)
@given(scores=st.lists(quarters | finite, min_size=1, max_size=20))
def test_weights_are_a_distribution(scores, backend, device):
    weights = weights_for(scores, device).cpu().double()
    assert (weights >= 0).all() and not weights.triu(1).any()
    assert (weights.sum(1) - 1).abs().max() <= 1e-6


@settings(max_examples=10)
@given(scores=st.lists(quarters, min_size=1, max_size=20), shift=st.integers(-(2**20), 2**20))
def test_an_exact_shift_of_the_scores_changes_nothing(scores, shift, backend, device):
    assert torch.equal(weights_for([score + shift for score in scores], device), weights_for(scores, device))


@pytest.mark.parametrize("options", [{}, {"window": 3, "softcap": 2.0}, {"top": 3}], ids=str)
@settings(max_examples=8)
@given(cut=st.integers(1, 8), key=finite, value=finite)
def test_the_future_cannot_change_the_past(options, cut, key, value, backend, device):
    q, k, v = qkv(device)
    if "top" in options:
        options = {"indices": torch.randint(9, (2, 9, options["top"])).to(device)}
    before = ops.attention(q, k, v, **options)
    k[:, :, cut:], v[:, :, cut:] = key, value
    assert torch.equal(ops.attention(q, k, v, **options)[:, :, :cut], before[:, :, :cut])


def under_mask(q, k, v, mask):
    return torch.nn.functional.scaled_dot_product_attention(
        *(x.cpu().double() for x in (q, k, v)), attn_mask=mask.cpu(), enable_gqa=True
    )


@pytest.mark.parametrize("window", [1, 2, 4, 8])
def test_a_window_equals_the_masked_reference(window, backend, device):
    q, k, v = qkv(device)
    band = torch.ones(9, 9).tril().triu(1 - window).bool()
    assert relative_error(ops.attention(q, k, v, window=window), under_mask(q, k, v, band)) <= 1e-6


@pytest.mark.parametrize("window", [9, 10, 2**31, 2**63 - 1])
def test_a_window_as_long_as_the_text_is_full_attention(window, backend, device):
    q, k, v = qkv(device)
    assert torch.equal(ops.attention(q, k, v, window=window), ops.attention(q, k, v))


def test_a_sink_is_in_the_denominator_and_emits_nothing(backend, device):
    zeros = torch.zeros(1, 2, 1, 1, device=device)
    out = ops.attention(zeros, zeros, zeros + 1, sinks=torch.tensor([0.0, 2.0], device=device))
    assert out.flatten().tolist() == pytest.approx([0.5, 1 / (1 + math.e**2)], abs=1e-6)


def test_extreme_sinks(backend, device):
    q, k, v = (x.requires_grad_() for x in qkv(device))
    sinks = torch.full((4,), 1e4, device=device, requires_grad=True)
    assert relative_error(ops.attention(q, k, v, sinks=-sinks), ops.attention(q, k, v)) <= 1e-6
    out = ops.attention(q, k, v, sinks=sinks)
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v, sinks))))


@given(seed=st.integers(0, 99), k=st.integers(1, 12), prefix=st.integers(1, 9))
def test_sparse_indices_are_causal_and_stable(seed, k, prefix, device):
    scores = torch.randint(4, (2, 9, 9), generator=torch.Generator().manual_seed(seed)).float().to(device)  # many ties
    indices = ops.top_k_keys(scores, k)
    assert torch.equal(indices, ops.reference.top_k_keys(scores, k))
    assert (indices <= torch.arange(9, device=device)[:, None]).all()
    assert torch.equal(ops.top_k_keys(scores[:, :prefix, :prefix], k), indices[:, :prefix])
    assert torch.equal(ops.top_k_keys(scores[:, -prefix:], k), indices[:, -prefix:])


@pytest.mark.parametrize("top", [1, 3, 12])
def test_sparse_equals_dense_under_the_same_mask(top, backend, device):
    q, k, v = qkv(device)
    indices = ops.top_k_keys(torch.randn(2, 9, 9).to(device), top)
    mask = (indices.cpu()[..., None] == torch.arange(9)).any(2)[:, None]
    assert relative_error(ops.attention(q, k, v, indices=indices), under_mask(q, k, v, mask)) <= 1e-6


def decode(implementation, q, k, v, positions, chunks, capacity, dtype, **options):
    rings = [q.new_zeros(*k.shape[:2], capacity, k.shape[3], dtype=dtype) for _ in "kv"]
    steps = zip(*(x.split(chunks, dim=2) for x in (q, k, v)), positions.split(chunks, dim=1), strict=True)
    return torch.cat([implementation.cached_attention(*new, *rings, at, **options) for *new, at in steps], 2), *rings


@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("chunks", "dim", "window", "capacity"),
    [
        ([5, 1, 1, 3], 14, None, 10),
        ([1] * 11, 16, 4, 4),
        ([3, 3, 1, 2, 3, 1], 5, 4, 6),
        ([130, 1, 2, 70, 97, 1], 64, None, 333),
        ([70, 70, 1, 1, 17, 70, 70, 1], 33, 100, 169),
        ([1025, 1], 128, None, 1100),
    ],
    ids=str,
)
def test_cached_equals_uncached(chunks, dim, window, capacity, cache_dtype, backend, device):
    """The second row has padding on its left, and the rings wrap round when there is a window."""
    length = sum(chunks)
    if length > 20:
        cases.needs_speed(backend)
    q, k, v = qkv(device, length, dim)
    k, v = k.to(cache_dtype).float(), v.to(cache_dtype).float()
    positions = torch.stack((torch.arange(length), torch.arange(length) - length // 3)).clamp(min=-1)
    sinks, options = torch.randn(4), {"window": window, "softcap": 3.0 if window else None}
    out, *_ = decode(
        ops, q, k, v, positions.to(device), chunks, capacity, cache_dtype, sinks=sinks.to(device), **options
    )
    wanted = ops.reference.attention(
        *(x.cpu().double() for x in (q, k, v)), sinks=sinks, mask=positions >= 0, **options
    )
    assert relative_error(out, wanted) <= 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rings_hold_the_rounded_keys_and_no_padding(dtype, cache_dtype, backend, device):
    q, k, v = (x.to(dtype) for x in qkv(device))
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 7, 8], [-1, 0, 1, -1, -1, -1, 2, 3, -1]], device=device)
    out, *rings = decode(ops, q, k, v, positions.int(), 3, 5, cache_dtype, window=3)
    wanted, *wanted_rings = decode(ops.reference, q.float(), k, v, positions, 3, 5, cache_dtype, window=3)
    assert all(map(torch.equal, rings, wanted_rings))
    assert relative_error(out, wanted) <= cases.tolerance(dtype, dtype)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_a_key_past_a_float16_rings_range_gives_nan(softcap, backend, device):
    q, k, v = qkv(device, 3)
    q[..., 0], k[:, :, 1, 0] = -1, 1e5  # as an infinity it would score minus infinity, and be left out
    out, *_ = decode(ops, q, k, v, torch.arange(3, device=device).repeat(2, 1), 1, 3, torch.float16, softcap=softcap)
    assert out[:, :, 0].isfinite().all() and out[:, :, 1:].isnan().all()


@pytest.mark.parametrize("window", [None, 3])
def test_entries_may_share_the_rows_of_a_cache_in_any_order(window, backend, device):
    """Row 2 reads a prompt. Then one step holds three of its tokens, padding, and the first two of row 0."""
    q, k, v = qkv(device)
    rings = [q.new_zeros(3, k.shape[1], 6 if window else 9, k.shape[3]) for _ in "kv"]

    def attend(new, positions, rows):
        positions, rows = torch.tensor(positions, device=device), torch.tensor(rows, device=device)
        return ops.cached_attention(*new, *rings, positions, rows=rows, window=window)

    attend([x[:1, :, :6] for x in (q, k, v)], [list(range(6))], [2])
    texts, tokens = [0, 1, 0, 0, 1, 0], [6, 0, 7, 0, 1, 8]
    step = [x[texts, :, tokens][:, :, None] for x in (q, k, v)]
    out = attend(step, [[6], [0], [7], [-1], [1], [8]], [2, 0, 2, 2, 0, 2])
    wanted = ops.reference.attention(*(x.cpu().double() for x in (q, k, v)), window=window)[texts, :, tokens]
    wanted[3] = 0
    assert relative_error(out[:, :, 0], wanted) <= 1e-5
    assert not rings[0][1].any()
    with pytest.raises(IndexError, match="cache row 3"):
        attend(step, [[0]] * 6, [3] * 6)


@pytest.mark.parametrize("keys", [38, 1023, 1024, 1025])
def test_one_bfloat16_query_against_many_keys(keys, backend, device):
    cases.needs_speed(backend)
    q, k, v = (x.bfloat16() for x in qkv(device, keys, 128))
    wanted = ops.reference.attention(*(x.cpu().double() for x in (q[:, :, -1:], k, v)))
    last = [x[:, :, -1:].clone() for x in (q, k, v)]
    cached = ops.cached_attention(*last, k, v, torch.full((2, 1), keys - 1, device=device))
    assert max(relative_error(out, wanted) for out in (cached, ops.attention(last[0], k, v))) <= 2**-7


def test_cached_attention_is_the_same_on_any_number_of_cpu_threads():
    inputs, runs = (*qkv("cpu", 600, 64), torch.arange(600).repeat(2, 1)), []
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        with ops.use_backend("cpu"):
            runs.append(decode(ops, *inputs, [590, 7, 1, 1, 1], 600, torch.float16)[0])
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])


def test_no_gradient_flows_through_a_cache(backend, device):
    q, k, v = (x.requires_grad_() for x in qkv(device, 1))
    out, *_ = decode(ops, q, k, v, torch.zeros(2, 1, dtype=torch.long, device=device), 1, 1, torch.float32)
    with pytest.raises(RuntimeError, match="do not flow through"):
        out.sum().backward()
