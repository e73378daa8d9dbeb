"""Choosing keys, and attention to a latent or to chosen keys, with and without a cache."""

import pytest
import torch
from fakmodels.ops.core.host import run_for_graph

from fakmodels import ops
from tests.checkpoints import relative_error
from tests.ops import cases

PAGE = 16


def whole(*shape):
    """Small whole numbers: every back end's scores are then exact, and many are tied."""
    return torch.randint(-2, 3, shape).float()


def on(device, *tensors):
    return [None if x is None else x.to(device) for x in tensors]


def layout(length, extras):
    """Padding at the start, in the middle and at the end, and examples that begin inside a block."""
    options = {}
    if "mask" in extras:
        options["mask"] = torch.ones(2, length, dtype=torch.bool)
        options["mask"][0, :3] = options["mask"][1, 5:7] = options["mask"][1, -2:] = False
    if "segments" in extras:
        options["segments"] = (torch.arange(length) >= torch.tensor([[length // 3], [1]])).long()
    return options


@pytest.mark.parametrize("extras", ["", "mask", "segments", "mask segments"])
@pytest.mark.parametrize(("budget", "block"), [(3, 1), (4, 2), (3, 3)])
def test_choices_equal_the_reference(budget, block, extras, backend, device):
    if extras in ("mask", "segments"):
        cases.needs_speed(backend)
    q, k, weights = whole(2, 3, 14, 5), whole(2, 14, 5), whole(2, 14, 3) if block == 1 else None
    options = layout(14, extras)
    if "mask" in options:
        k[~options["mask"]] = torch.nan
    wanted = ops.reference.choose_keys(q, k, weights, budget=budget, block=block, **options)
    chosen = ops.choose_keys(*on(device, q, k, weights), budget=budget, block=block, **cases.placed(options, device))
    assert torch.equal(chosen.cpu(), wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("heads", "dim", "budget", "block"), [(70, 128, 100, 1), (16, 256, 64, 4), (1, 3, 500, 1)])
def test_choices_across_tiles_depend_only_on_the_prefix(heads, dim, budget, block, dtype, backend, device):
    cases.needs_speed(backend)
    q, k, weights = whole(1, heads, 410, dim), whole(1, 410, dim), whole(1, 410, heads)
    wanted = ops.reference.choose_keys(q, k, weights, budget=budget, block=block)
    q, k, weights = (x.to(device, dtype) for x in (q, k, weights))
    for length in (410, 131):
        chosen = ops.choose_keys(q[:, :, :length], k[:, :length], weights[:, :length], budget=budget, block=block)
        assert torch.equal(chosen.cpu(), wanted[:, :length])


def test_scores_of_every_size_and_sign_are_put_in_order(backend, device):
    """Head 0 gives a key's first channel as its score, and head 1 minus its second. Zeros of both signs are tied."""
    scores = torch.tensor([0.0, -0.0, -1e30, 1.0, 1e-30, -1e-30, 1 + 2**-23, -1.0, 1e30, 0.0, -1 - 2**-23, 1.0])
    k = torch.stack((scores, -scores), dim=1)[None]
    q, weights = torch.eye(2)[None, :, None].expand(1, 2, 12, 2), torch.tensor([1.0, -1.0]).expand(1, 12, 2)
    for budget in (2, 6, 10):
        chosen = ops.choose_keys(*on(device, q, k, weights), budget=budget)
        assert torch.equal(chosen.cpu(), ops.reference.choose_keys(q, k, weights, budget=budget))


@pytest.mark.parametrize("extras", ["", "mask segments"])
def test_block_means_equal_the_reference(extras, backend, device):
    k, positions, options = torch.randn(2, 14, 5), torch.arange(14)[None] + 3, layout(14, extras)
    wanted, wanted_firsts = ops.reference.block_means(k, positions, 3, **options)
    means, firsts = ops.block_means(*on(device, k, positions), 3, **cases.placed(options, device))
    assert relative_error(means, wanted) <= 1e-6
    assert torch.equal(firsts.cpu(), wanted_firsts)


@pytest.mark.parametrize("gathering", [-2, 1000], ids=["gathered", "masked"])
def test_both_backward_passes_equal_the_reference_beside_padding_that_is_nan(gathering, device, monkeypatch):
    monkeypatch.setattr(ops.backends.portable.sparse, "_GATHERING", gathering)
    case = cases.attention(140, 8, past=9, v_dim=5, top=40, window=90, softcap=2.0, extras="indices mask sinks")
    wanted = cases.expected(case)
    for name in "kv":
        case.tensors[name].transpose(1, 2)[:, :9][~case.tensors["mask"][:, :9]] = torch.nan
    assert case.tensors["k"].isnan().any()
    cases.assert_agrees(cases.results(case, device), wanted)


@pytest.mark.release
def test_a_compiled_layer_gives_the_same_values():
    layer = Layer(20, "cpu", **LAYERS["sparse latent"] | {"budget": 4, "block": 2})
    places = ops.Places.of_block(torch.arange(20).expand(2, -1))

    def cached(q, k):
        means, _ = ops.paged_block_means(layer.index_k, places.grid[0], layer.index, places, 2)
        chosen = ops.paged_choose_keys(layer.index_q, -means, layer.weights, layer.index, places, budget=4, block=2)
        held = layer.held._replace(values=layer.held.keys[..., :12])
        return ops.paged_attention(q, k, None, held, places, indices=chosen)

    def uncached(q, k):
        means, _ = ops.block_means(layer.index_k, places.grid[0], 2)
        chosen = ops.choose_keys(layer.index_q, -means, layer.weights, budget=4, block=2)
        return ops.attention(q, k, k[..., :12], indices=chosen)

    for function in (cached, uncached):
        out = torch.compile(function, backend="aot_eager", fullgraph=True)(layer.q, layer.k)
        assert relative_error(out, layer.expected()) <= 1e-5


class Layer:
    """A mixer's calls for two texts, on scattered pages that start as NaN."""

    def __init__(self, length, device, *, heads, dim, latent=None, budget=None, block=1, dtype=torch.float32):
        self.device, self.dtype, self.latent, self.budget, self.block = device, dtype, latent, budget, block
        self.q, self.k, self.v = (torch.randn(2, count, length, dim).to(dtype) for count in (*heads, heads[1]))
        self.index_q, self.index_k, self.weights = whole(2, 3, length, 8), whole(2, length, 8), whole(2, length, 3)
        columns = -(-length // PAGE)
        table = torch.randperm(2 * columns).int().view(2, columns).to(device)
        keys, values, index = (
            torch.full((count, 2 * columns, PAGE, width), torch.nan, dtype=dtype, device=device).transpose(0, 1)
            for count, width in ((heads[1], dim), (heads[1], dim), (1, 8))
        )
        self.held = ops.KeyValues(keys, keys[..., :latent] if latent else values, table)
        self.index = ops.KeyValues(index, index, table)

    def expected(self):
        chosen = None
        if self.budget:
            keys, _ = ops.reference.block_means(self.index_k, torch.arange(self.k.shape[2])[None], self.block)
            chosen = ops.reference.choose_keys(self.index_q, -keys, self.weights, budget=self.budget, block=self.block)
        v = self.k[..., : self.latent] if self.latent else self.v
        return ops.reference.attention(self.q.double(), self.k.double(), v.double(), indices=chosen)

    def run(self, singles, chunks=(), *, is_draft=False):
        """One pass of (row, position) and then (row, start, stop). A draft has other tokens than the text's."""
        tokens = [*singles, *((row, position) for row, *span in chunks for position in range(*span))]
        rows, positions = torch.tensor(tokens).T.contiguous()
        shapes = [(len(singles), 1)] * bool(singles) + [(1, stop - start) for _, start, stop in chunks]
        places = ops.Places(*on(self.device, positions, rows), shapes)
        at = positions - 3 * is_draft
        q, k, v, index_q = (x[rows, :, at].transpose(0, 1)[None] for x in (self.q, self.k, self.v, self.index_q))
        index_k, weights = (x[rows, at][None] for x in (self.index_k, self.weights))
        q, k, v, index_q, index_k, weights = (
            x.to(self.device, self.dtype) for x in (q, k, v, index_q, index_k, weights)
        )
        chosen = None
        if self.budget:
            means, firsts = ops.paged_block_means(index_k, places.positions[None], self.index, places, self.block)
            is_end = (positions >= 0) & (positions % self.block == self.block - 1)
            assert torch.equal(firsts.cpu()[0], (positions - self.block + 1) * is_end)
            choice = {"budget": self.budget, "block": self.block}
            chosen = ops.paged_choose_keys(index_q, -means, weights, self.index, places, **choice)
        out = ops.paged_attention(q, k, None if self.latent else v, self.held, places, indices=chosen)
        return out[0].transpose(0, 1), rows, positions, chosen


LAYERS = {
    "latent": {"heads": (3, 1), "dim": 24, "latent": 16},
    "sparse latent": {"heads": (3, 1), "dim": 20, "latent": 12, "budget": 5},
    "blocks": {"heads": (4, 2), "dim": 16, "budget": 8, "block": 4},
}
PUBLISHED = {
    "glm-4.7-flash": {"heads": (20, 1), "dim": 576, "latent": 512},
    "deepseek-v3.2": {"heads": (128, 1), "dim": 576, "latent": 512, "budget": 140},
    "qwen4": {"heads": (16, 2), "dim": 256, "budget": 140, "block": 4},
}


def check_passes(layer, prompt):
    """Chunks, a draft that is taken back from inside a block, and steps beside padding and a chunk."""
    wanted = layer.expected()
    passes = [
        ([], [(0, 0, prompt - 5), (1, 0, 2)]),
        ([(1, 2), (0, -1)], [(0, prompt - 5, prompt)]),
        ([(0, prompt), (0, prompt + 1), (1, 3), (0, prompt + 2)], []),
        ([(0, prompt + 3)], []),
    ]
    for singles, chunks in passes:
        if not chunks:
            layer.run([(0, singles[0][1] + ahead) for ahead in range(3)], is_draft=True)
        out, rows, positions, _ = layer.run(singles, chunks)
        real = (positions >= 0)[:, None, None]
        assert relative_error(out, wanted[rows, :, positions] * real) <= cases.tolerance(layer.dtype, layer.dtype)


@pytest.mark.parametrize("name", LAYERS)
def test_cached_equals_the_reference(name, backend, device):
    check_passes(Layer(25, device, **LAYERS[name]), prompt=18)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.release)], ids=str)
@pytest.mark.parametrize("name", PUBLISHED)
def test_cached_equals_the_reference_at_published_widths(name, dtype, backend, device):
    cases.needs_speed(backend)
    check_passes(Layer(170, device, **PUBLISHED[name], dtype=dtype), prompt=162)


@pytest.mark.parametrize("name", LAYERS)
def test_the_portable_form_needs_no_positions_on_the_host(name, device):
    with ops.use_backend("portable"), run_for_graph():
        check_passes(Layer(25, device, **LAYERS[name]), prompt=18)


@pytest.mark.parametrize("backend_name", ["portable", "cpu"])
@torch.no_grad()
def test_a_recorded_step_serves_any_position(backend_name):
    layer = Layer(25, "cpu", heads=(3, 1), dim=20, latent=12, budget=4, block=2)
    wanted = layer.expected()
    places = ops.Places.of_block(torch.zeros(2, 1, dtype=torch.long))
    texts = layer.q, layer.k, layer.index_q, layer.index_k[:, None], layer.weights[:, None]
    q, k, index_q, index_k, weights = inputs = [x[:, :, :1].clone() for x in texts]

    def step():
        means, _ = ops.paged_block_means(index_k[:, 0], places.grid[0], layer.index, places, 2)
        keys = ops.multiply(means, -1.0)
        chosen = ops.paged_choose_keys(index_q, keys, weights[:, 0], layer.index, places, budget=4, block=2)
        return ops.paged_attention(q, k, None, layer.held, places, indices=chosen)

    with ops.use_backend(backend_name):
        replay = ops.backends.select(q.device, q.dtype).capture(step, {})
    for position in range(25):
        for fixed, text in zip(inputs, texts, strict=True):
            fixed.copy_(text[:, :, position, None])
        places.positions.fill_(position)
        places.host[0] = position
        places.forget()
        assert relative_error(replay()[:, :, 0], wanted[:, :, position]) <= 1e-5


@pytest.mark.parametrize(("batch", "length"), [(0, 3), (2, 0)])
def test_empty_texts_choose_and_attend_to_nothing(batch, length, backend, device):
    q = torch.ones(batch, 2, length, 4, device=device, requires_grad=True)
    mask = torch.ones(batch, length, dtype=torch.bool, device=device)
    out = ops.attention(q, q, q, indices=ops.choose_keys(q, q[:, 0], budget=2, mask=mask), mask=mask)
    assert out.shape == torch.autograd.grad(out.sum(), q)[0].shape == q.shape


@pytest.mark.parametrize("name", ["sparse latent", "blocks"])
def test_a_step_reads_only_the_index_and_the_chosen_keys(name, backend, device):
    layer = Layer(23, device, **LAYERS[name])
    layer.run([], [(0, 0, 22)])
    before, _, _, chosen = layer.run([(0, 22)])
    for position in set(range(22)) - set(chosen.flatten().tolist()):
        for stored in layer.held[:2]:
            stored[layer.held.table[0, position // PAGE], :, position % PAGE] = torch.nan
    assert before.isfinite().all() and torch.equal(layer.run([(0, 22)])[0], before)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("budget", {"budget": 6, "block": 4}),
        ("budget", {"budget": 0}),
        ("block", {"budget": 1, "block": 0}),
    ],
)
def test_a_bad_budget_is_refused(message, options):
    with pytest.raises(ValueError, match=message):
        ops.choose_keys(whole(1, 1, 3, 2), whole(1, 3, 2), **options)
