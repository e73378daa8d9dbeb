"""The hashes of n-grams and the dilated convolution through their rings, and a table in shards."""

import pytest
import torch

from fakmodels import ops
from tests.ops import cases
from tests.ops.cases import assert_agrees

END = 3
# Each pass's positions and rows: padding, drafts, and a row that goes back.
PASSES = [
    ([[-1, -1, *range(11)], [0, -1, 1, *[-1] * 10]], [0, 1]),
    ([[11], [12], [13], [2], [-1]], [0, 0, 0, 1, 0]),
    ([[12], [3], [13]], [0, 1, 0]),
    ([[4, 5, 6], [14, -1, 15]], [1, 0]),
]


def hashing(n, device="cpu"):
    """Its products wrap around."""
    multipliers = torch.tensor([2**62 + 11, 6364136223846793005, 977, 2**55 - 1][:n])
    sizes = torch.tensor([101, 2**33 + 1, 7, 20_000_003, 13, 1][: 2 * (n - 1)])
    return ops.NgramHash(*(each.to(device) for each in (multipliers, sizes, sizes.cumsum(0) - sizes)), END)


@pytest.mark.parametrize("n", [2, 3, 4])
@pytest.mark.parametrize("extras", ["", "mask segments"])
def test_hashes_equal_the_reference(n, extras, backend, device):
    ids, options = torch.randint(7, (2, 40)), cases.padding_and_packing(40, extras)
    ids[:, 30] = 2**31 + 5
    rows = ops.hash_ngrams(ids.to(device), hashing(n, device), **cases.placed(options, device))
    assert torch.equal(rows.cpu(), ops.reference.hash_ngrams(ids, hashing(n), **options))


def test_passes_through_rings_give_what_whole_texts_do(backend, device):
    ids, x, weight = torch.randint(7, (2, 16)), torch.randn(2, 16, 5), torch.randn(5, 4)
    hashes = ops.reference.hash_ngrams(ids, hashing(3))
    convolved = ops.reference.causal_conv(x.double(), weight, dilation=3)
    latest_ids = torch.full((2, 4, 2), 99, device=device)
    windows = torch.full((2, 4, 9, 5), torch.nan, device=device)
    for positions, rows in (map(torch.tensor, each) for each in PASSES):
        places = ops.Places.of_block(positions.to(device), rows.to(device))
        tokens, is_real = (rows[:, None], positions), positions[..., None] >= 0
        found = ops.cached_hash_ngrams(ids[tokens].to(device), hashing(3, device), latest_ids, places)
        assert torch.equal(found.cpu(), hashes[tokens] * is_real)
        out = ops.cached_causal_conv(x[tokens].to(device), weight.to(device), windows, places, dilation=3)
        assert_agrees({"output": out}, {"output": convolved[tokens] * is_real})


@pytest.mark.parametrize(("double", "runs"), [(lambda x: ops.add(x, x), 2), (lambda x: x + x, 5)])
def test_a_replay_replays_the_hosts_work_if_it_can(double, runs, monkeypatch):
    monkeypatch.setattr(ops.host_call, "is_host", lambda device: False)
    x, calls = torch.ones(2), []

    def step():
        return ops.on_host(lambda x: calls.append(1) or double(x), x, shape=x.shape, dtype=torch.bfloat16)

    replay = ops.backends.PORTABLE.capture(step, {})
    for value in (2, 3, 4):
        x.fill_(value)
        assert torch.equal(replay(), 2 * x.bfloat16())
    assert len(calls) == runs


def test_a_score_of_zero_opens_half_the_gate_and_has_no_gradient(backend, device):
    q, v = torch.zeros(1, 2, 4, device=device, requires_grad=True), torch.ones(1, 4, device=device)
    out = ops.gate_streams(q, torch.ones_like(q), v)
    assert out.eq(0.5).all() and not torch.autograd.grad(out.sum(), q)[0].any()


@pytest.mark.parametrize(
    ("rows", "row", "error", "message"),
    [((3, 2), 5, IndexError, "row 5 is outside 0 to 4"), ((3, 2, 2), 0, ValueError, "only the last may have fewer")],
)
def test_a_table_in_shards_refuses(rows, row, error, message, backend, device):
    shards = [torch.ones(count, 2, device=device) for count in rows]
    with pytest.raises(error, match=message):
        ops.sharded_embedding(torch.tensor([row], device=device), shards)
