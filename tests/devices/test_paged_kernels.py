"""Triton's kernels for a pass through a cache: in the interpreter, or for real with --device cuda."""

import numpy as np
import pytest
import torch
from fakmodels.ops.attention.scoring import Scoring

from fakmodels import ops
from fakmodels.generation import Engine
from tests.devices import interpreter
from tests.devices.ahead_of_time import compiled, empty, meta_backend, noted_launches
from tests.devices.cases import assert_close, tiny

pytest.importorskip("triton")

from fakmodels.ops.backends.triton.backend import Triton

PAGE = 16
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def _on_triton(device):
    if device.type == "mps":
        pytest.skip("Triton does not run on MPS")
    interpreter.quicken()
    with ops.use_backend("triton"), torch.no_grad():
        yield


def places_of(runs, singles, device):
    """Run i is a list of positions in row i. The first `singles` have one each."""
    positions = torch.tensor([position for run in runs for position in run], device=device)
    rows = torch.tensor([row for row, run in enumerate(runs) for _ in run], device=device)
    return ops.Places(positions, rows, [(singles, 1)] * (singles > 0) + [(1, len(run)) for run in runs[singles:]])


def poisoned_pages(rows, columns, kv_heads, dim, dtype, device):
    """Shuffled pages, heads outermost as in an engine, with NaN in every slot."""
    shape = 2, kv_heads, rows * columns, PAGE, dim
    keys, values = torch.full(shape, torch.nan, dtype=dtype, device=device).transpose(1, 2)
    return ops.KeyValues(keys, values, torch.randperm(rows * columns, device=device).int().view(rows, columns))


@pytest.mark.parametrize(
    ("group", "kv_heads", "dim", "dtype", "options"),
    [
        (3, 2, 80, torch.bfloat16, {}),
        (7, 1, 64, torch.float16, {"window": 140, "softcap": 2.0, "sinks": True}),
        pytest.param(1, 1, 96, torch.float32, {"window": 5}, marks=SLOW),
        pytest.param(20, 1, 512, torch.bfloat16, {"sinks": True}, marks=SLOW),
    ],
    ids=str,
)
def test_a_mixed_pass_attends_to_its_own_keys_and_to_no_others(group, kv_heads, dim, dtype, options, device):
    longest = 120 // group if dim <= 128 else 3  # and with the padding, more than a tile
    chunk = [-1, 70, 71, -1, -1, *range(72, 80 + longest if dim <= 128 else 73), -1]
    runs = [[200], [-1], [0], chunk, [-1, -1], [0, 1, 2]]
    held = poisoned_pages(len(runs), 14, kv_heads, dim, dtype, device)
    options = options | {"sinks": torch.randn(group * kv_heads, device=device) if "sinks" in options else None}
    queries, wanted = [], []
    for row, run in enumerate(runs):
        real = [position for position in run if position >= 0]
        q = torch.randn(1, group * kv_heads, len(run), dim, device=device).to(dtype)
        queries.append(q)
        wanted.append(torch.zeros_like(q, dtype=torch.float32))
        if real:
            k, v = torch.randn(2, 1, kv_heads, real[-1] + 1, dim, device=device).to(dtype)
            for position in range(max(0, real[0] - options.get("window", 999) + 1), real[-1] + 1):
                slot = held.table[row, position // PAGE], slice(None), position % PAGE
                held.keys[slot], held.values[slot] = k[0, :, position], v[0, :, position]
            is_real = torch.tensor(run) >= 0
            wanted[-1][:, :, is_real] = ops.reference.attention(
                q[:, :, is_real].float(), k.float(), v.float(), **options
            )
    places = places_of(runs, 3, device)
    out = ops.paged_attention(torch.cat(queries, dim=2), None, None, held, places, **options)
    assert not out[:, :, places.positions < 0].any()
    assert_close(out.split([len(run) for run in runs], dim=2), wanted, max(1e-5, torch.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("dtype", "offset", "round_first", "pairs"),
    [(torch.bfloat16, 0.0, True, 12), (torch.bfloat16, 1.0, False, 3), (torch.float32, 1.0, False, 6)],
    ids=str,
)
def test_heads_are_normed_turned_and_stored_as_by_the_separate_ops(dtype, offset, round_first, pairs, device):
    places = places_of([[33], [-1], [15, 16, -1, 17]], 2, device)
    held = poisoned_pages(3, 3, 2, 24, dtype, device)
    q, k, v = torch.randn(1, 6, 10, 24, device=device).to(dtype).transpose(1, 2).split([6, 2, 2], dim=1)
    norms = [ops.Norm(torch.randn(24, device=device).to(dtype), 0.1, offset, round_first) for _ in "qk"]
    norms.append(ops.Norm(None, 0.2))
    turns = [ops.Turn(*torch.randn(2, 1, 6, pairs, device=device)) for _ in "qk"]
    out = ops.backends.select(q.device, dtype).prepare_heads(q, k, v, ops.Preparation(*norms, *turns), held, places)

    @ops.use_backend("portable")
    def prepared(x, norm, turn=None):
        x = ops.rms_norm(x, norm.weight, eps=norm.eps, offset=norm.offset, round_first=norm.round_first)
        return x if turn is None else ops.reference.rope(x.float(), *turn, partial=True).to(dtype)

    real = places.positions >= 0
    slots = held.table[places.rows, places.positions // PAGE][real], slice(None), places.positions[real] % PAGE
    stored = [each[slots].transpose(0, 1) for each in (held.keys, held.values)]
    wanted = (
        prepared(q, norms[0], turns[0]),
        prepared(k, norms[1], turns[1])[0, :, real],
        prepared(v, norms[2])[0, :, real],
    )
    assert_close([out, *stored], wanted, max(1e-6, torch.finfo(dtype).eps / 8))  # a rounding in the wrong place shows
    assert held.keys.isfinite().sum() == held.values.isfinite().sum() == 4 * 2 * 24


def test_a_growing_table_a_partial_turn_and_a_scaled_embedding(device):
    rope = ops.Rope(12, amplitude=1.2, growth=0.3, original_context=8)
    positions = torch.tensor([[0, 7, 8], [50, 9, 70]], device=device)
    table, wanted = rope.table(positions), ops.reference.rope_table(rope, positions)
    assert_close(table, wanted)
    x = torch.randn(2, 3, 3, 31, device=device)
    assert_close([ops.rope(x, *table, partial=True)], [ops.reference.rope(x, *wanted, partial=True)])
    weight, ids = torch.randn(9, 1100, device=device), torch.tensor([8, 1, 0, 1, 8], device=device)[::2]
    assert torch.equal(ops.embedding(ids, weight, scale=1.7, dtype=torch.bfloat16), weight[ids].bfloat16() * 1.7)


# Sampling


def draws_of(settings):
    """From (temperature, top_p, min_p, top_k) for each row."""
    keys = np.random.default_rng(0).integers(2**63, size=len(settings))
    return np.array([(key, *each) for key, each in zip(keys, settings, strict=True)], ops.DRAW)


SETTINGS = [
    *[(0, 0.5, 0, 3), (1, 1, 0, 0), (1e-40, 1, 0, 0), (1, 1e-9, 0, 0), (1, 1, 1, 0), (1, 1, 0, 1)],
    *[(2, 1, 0, 20), (9, 1, 0, 700), (9, 1, 0, 10**6), (0.5, 0.9, 0, 0), (3, 0.7, 0, 0), (3, 0.8, 0.3, 50)],
    (1e30, 0.01, 0, 0),  # all weights are equal, so all are kept
]


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, *(pytest.param(each, marks=SLOW) for each in (torch.float16, torch.float32))], ids=str
)
def test_a_batch_of_mixed_settings_draws_as_the_portable_path_does(dtype, device):
    logits = (torch.randn(len(SETTINGS), 4500, device=device) * 3 - 10).to(dtype)[:, :4400]
    logits[:, 300:600] = -torch.inf
    actual = ops.sample(logits, draws_of(SETTINGS))
    with ops.use_backend("portable"):
        assert actual.tolist() == ops.sample(logits, draws_of(SETTINGS)).tolist()


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_flagged_and_still_give_a_token(temperature, device):
    logits = torch.randn(4, 300, device=device)
    logits[0, 299], logits[1, 7], logits[2], logits[3, :-1] = torch.nan, torch.inf, -torch.inf, -torch.inf
    tokens, flags = ops.sample(logits.bfloat16(), draws_of([(temperature, 0.9, 0, 5)] * 4)).tolist()
    assert flags == [0, 0, 0, 1] and tokens[3] == 299 and all(0 <= token < 300 for token in tokens)


@SLOW
@pytest.mark.parametrize(
    ("settings", "kept"), [((1, 1, 0, 0), 5), ((1, 1, 0, 3), 4), ((1, 0.45, 0, 0), 2)], ids=["plain", "ties", "top-p"]
)
def test_draws_follow_the_distribution(settings, kept, device):
    ids, count = [130, 3, 4, 299, 200], 60
    logits = torch.full((300,), -torch.inf)
    logits[ids] = torch.tensor([64.5, 64, 63.5, 63.5, 63])  # neighbours in bfloat16, so the search is short
    tokens, _ = ops.sample(logits.to(device, torch.bfloat16).expand(count, -1), draws_of([settings] * count))
    counts = tokens.bincount(minlength=300)[ids[:kept]].cpu()
    expected = count * logits[ids[:kept]].softmax(dim=0)
    assert counts.sum() == count and counts.all()
    assert ((counts - expected).square() / expected).sum() < 13.3  # chi-squared, at 1% for five tokens


# Whole models


@SLOW
@pytest.mark.parametrize(
    "family",
    [
        "tiny-qwen3",
        *(
            pytest.param(name, marks=pytest.mark.release)
            for name in ("tiny-gpt-oss", "gemma4_text", "qwen3_5_text", "phi3:longrope", "ministral3")
        ),
    ],
)
def test_an_engine_gives_the_portable_tokens_when_prompts_join_running_answers(family, device):
    def answers():
        engine = Engine(tiny(family, device), draft="off")
        requests = [engine.add([5, 6, 7, 5, 6], max_new_tokens=3, stop_ids=())]
        engine.step()
        for prompt in ([9, 8, 4], [3, 2]):
            requests.append(engine.add(prompt, max_new_tokens=2, stop_ids=(), temperature=1.0, top_k=9, seed=1))
        while engine.busy:
            engine.step()
        return [request.tokens for request in requests]

    actual = answers()
    with ops.use_backend("portable"):
        assert actual == answers() and [len(tokens) for tokens in actual] == [8, 5, 4]


@SLOW
def test_the_guard_passes_each_kernel(device):
    backend = Triton(torch.empty(0, device=device).device, is_guarded=True)
    held = poisoned_pages(3, 20, 1, 16, torch.bfloat16, device)
    places = places_of([[0], [0, 1], [0, 1, 2]], 1, device)
    q, k, v = torch.randn(1, 4, 6, 16, device=device).bfloat16().split([2, 1, 1], dim=1)
    norm = ops.Norm(torch.ones(16, device=device), 1e-6)
    with ops.backends.as_chosen(backend):
        turn = ops.Turn(*ops.Rope(8).table(places.positions[None]))
        out = ops.paged_attention(q, k, v, held, places, ops.Preparation(norm, norm, None, turn, turn), window=200)
        ops.sample(torch.randn(1, 700, device=device).bfloat16(), draws_of([(0, 1, 0, 0)]))
    assert out.isfinite().all() and not backend.guard.faults


# Counts, and the compiled code


def call_attention(backend, heads, kv_heads, dim, pairs, shapes, dtype=torch.bfloat16, **options):
    tokens = sum(entries * length for entries, length in shapes)
    places = ops.Places(*empty(2, tokens, dtype=torch.long), shapes)
    pages = empty(kv_heads, 4096, PAGE, dim, dtype=dtype).transpose(0, 1)
    held = ops.KeyValues(pages, pages, empty(8, 512, dtype=torch.int32))
    q, k = (empty(1, tokens, count, dim, dtype=dtype).transpose(1, 2) for count in (heads, kv_heads))
    norm, turn = ops.Norm(empty(dim), 1e-6), ops.Turn(*empty(2, 1, tokens, pairs, dtype=torch.float32))
    q = backend.prepare_heads(q, k, k, ops.Preparation(norm, norm, None, turn, turn), held, places)
    scoring = Scoring(0.1, options.get("softcap"), options.get("window"))
    backend.cached_attention(q[0].transpose(0, 1), held, places, options.get("sinks"), scoring, "none")


def call_the_rest(backend, vocabulary=151936, dtype=torch.bfloat16):
    ids = empty(4, dtype=torch.long)
    backend.gather_rows(empty(vocabulary, 1024), ids, dtype)
    backend.rope_table(ids[None], empty(64, dtype=torch.float32), 1.0, 0.0, 8192, torch.float32)
    backend.sample(empty(4, vocabulary, dtype=dtype), np.zeros(4, ops.DRAW))


def call_qwen3(backend):
    call_attention(backend, 16, 8, 128, 64, [(2, 1), (1, 900), (1, 70)])
    call_the_rest(backend)


def call_the_others(backend):
    mixed = [(2, 1), (1, 900)]
    call_attention(backend, 64, 8, 64, 32, mixed, window=128, sinks=empty(64))  # gpt-oss
    call_attention(backend, 32, 32, 96, 48, mixed, window=2047)  # Phi-3
    call_attention(backend, 28, 4, 128, 64, [(256, 1), (1, 900)])  # Qwen2.5
    call_attention(backend, 8, 4, 256, 128, mixed, softcap=50.0, window=4096)  # Gemma 2
    call_attention(backend, 8, 2, 256, 32, mixed)  # Qwen3.5
    call_attention(backend, 32, 4, 512, 256, mixed)  # Gemma 4
    call_attention(backend, 16, 8, 128, 64, mixed, torch.float32)
    call_the_rest(backend, 262144, torch.float32)
    call_with_parts_missing(backend)


def call_with_parts_missing(backend):
    """On float16 rings, as the public op may have."""
    places = ops.Places(*empty(2, 1, dtype=torch.long), [(1, 1)])
    rings = ops.KeyValues(*empty(2, 1, 1, 64, 64, dtype=torch.float16))
    x, norm, table = empty(1, 1, 1, 64), ops.Norm(empty(64), 1e-6, 1.0, True), empty(1, 1, 16, dtype=torch.float32)
    backend.store(x[0], x[0], rings, places)
    backend.prepare_heads(x, x, x, ops.Preparation(v_norm=ops.Norm(None, 1e-6)), rings, places)
    backend.prepare_heads(x, None, None, ops.Preparation(norm, q_turn=ops.Turn(table, table)), rings, places)
    backend.cached_attention(x[0], rings, places, None, Scoring(0.1, None, None), "none")
    backend.rotate(x, table, table)
    backend.rope_table(places.positions[None], table[0, 0], 1.0, 0.1, 8192, torch.float32)


@pytest.mark.parametrize(
    ("shapes", "launches"),
    [([(1, 1)], 3), ([(256, 1)], 2), ([(1, 900), (1, 1), (2, 70)], 2), ([(2, 1), (1, 900), (1, 70)], 4)],
    ids=str,
)
def test_launches_of_a_layers_attention(shapes, launches):
    with noted_launches() as noted:
        call_attention(meta_backend(), 16, 8, 128, 64, shapes)
    assert len(noted) == launches


def check_binaries(binaries):
    assert [binary for binary in binaries if not binary.fits] == []
    assert [binary for binary in binaries if binary.spills] == []
    for binary in binaries:
        assert binary.count("ACQBULK") == (binary.card == 90 and binary.name != "rotate_kernel"), binary
        if binary.name == "attend_kernel":
            assert any(name.startswith("LDG") and ".128" in name for name in binary.instructions), binary


@SLOW
def test_qwen3s_kernels_compile_for_an_h100_with_wide_loads_and_no_spills():
    check_binaries(compiled(call_qwen3, 90))


@pytest.mark.release
@pytest.mark.parametrize("call", [call_qwen3, call_the_others])
def test_each_familys_kernels_compile_for_each_card(call):
    check_binaries(compiled(call))
