"""A GPU's step, but for the capture itself: its arithmetic on a CPU, and its counts on the meta device."""

import random
import subprocess
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from fakmodels.ops.core import head_chunks

from fakmodels import Recipe, ops
from fakmodels.data import Example
from fakmodels.layers.matrices import named_matrices
from fakmodels.training import graphs
from fakmodels.training.optimizer import AdamW
from tests import checkpoints
from tests.checkpoints import EVERY_FAMILY, relative_error
from tests.devices.cases import FAMILIES, built, tiny
from tests.devices.counting import counted
from tests.models.new_families import TINY
from tests.training.graphs import as_on_a_gpu, counted_as_on_a_gpu, items_of, new_step
from tests.training.helpers import ROOT, adapted, examples, fit, load, trained

OBJECTIVES = {"sft": {"router_loss_weight": 0.5}, "dpo": {}, "grpo": {"beta": 0.2, "temperature": 0.7}}
DATA = examples(4, 47, 9, 1, 72, 6, 30)


def speed(family, number):
    """Each family meets one objective in CI, and the others before a release."""
    return [] if family == "gpt_oss" else [pytest.mark.release if number % 3 else pytest.mark.slow]


def results_of(model, recipe, steps, is_bucketed):
    """Each step's figures and gradients. The weights move once, away from the reference, and then stay."""
    torch.manual_seed(1)
    train_step = new_step(model, recipe, steps, is_bucketed=is_bucketed)
    weights = train_step.optimizer.parameters
    for weight in weights.values():
        weight.data += 0.02 * torch.randn_like(weight)
    results = []

    def note(lr, grad_scale):
        results.append(torch.cat([each.grad.flatten().float() * grad_scale for each in weights.values()]))

    train_step.optimizer.step = note
    figures = [train_step.take(items, 0.0) for items in steps]
    assert (train_step.graphs is not None) == is_bucketed
    return figures, results


def assert_buckets_change_nothing(new_model, objective, within=1e-4, **settings):
    """The second step replays the first one's graph, with other boundaries and labels. The third has two passes."""
    recipe = Recipe(objective=objective, batch_size=2, clip_norm=0, **OBJECTIVES[objective] | settings)
    steps = [items_of(objective, *lengths, seed=seed) for seed, lengths in enumerate([(9, 4), (3, 9), (2, 40, 7)])]
    expected_figures, expected = results_of(new_model(), recipe, steps, is_bucketed=False)
    with as_on_a_gpu() as captured:
        figures, gradients = results_of(new_model(), recipe, steps, is_bucketed=True)
    assert 0 < len(captured) < (7 if objective == "grpo" else 4)
    for step in range(len(steps)):
        assert figures[step] == pytest.approx(expected_figures[step], rel=within, abs=within)
        assert expected[step].any() and relative_error(gradients[step], expected[step]) < within


@pytest.mark.parametrize(
    ("family", "objective", "method"),
    [
        pytest.param(family, objective, method, marks=speed(family, row + column))
        for row, family in enumerate(EVERY_FAMILY)
        for column, objective in enumerate(OBJECTIVES)
        for method in [("lora", "full")[(row + column) % 2]]
    ],
)
def test_a_bucketed_step_gives_the_unpadded_steps_loss_and_gradients(checkpoint, family, objective, method):
    assert_buckets_change_nothing(lambda: load(checkpoint(family)), objective, method=method)


@pytest.mark.parametrize(("objective", "method"), [("dpo", "full"), ("grpo", "lora")])
def test_so_it_does_with_checkpointing_and_gradients_that_are_added_one_by_one(monkeypatch, objective, method):
    monkeypatch.setattr(graphs, "_MOST_GATHERED", 0)
    assert_buckets_change_nothing(lambda: tiny("tiny-gemma").checkpoint_activations(), objective, method=method)


@ops.precision("exact")
def test_so_it_does_on_a_quantised_base_with_an_adapted_head(tmp_path):
    folder = checkpoints.write(tmp_path, "gpt_oss", **checkpoints.BLOCKS_OF_32)
    assert_buckets_change_nothing(lambda: load(folder, quantize="int4"), "sft", targets=("experts", "lm_head"))


@pytest.mark.parametrize("loss", [ops.linear_cross_entropy, ops.token_logprobs])
@pytest.mark.parametrize("has_bias", [False, True])
def test_rows_that_fill_a_promised_count_of_labels_add_nothing(backend, loss, has_bias):
    labels = torch.tensor([-100, 3, -100, -100, 0, 10, -100])
    x, head, bias = (torch.randn(shape, requires_grad=True) for shape in ((7, 8), (11, 8), (11,)))
    results = []
    for promise in (nullcontext(), ops.at_most_labels(5)):
        with promise:
            found = loss(x, ops.Weight(head, bias=bias if has_bias else None), labels)
            results.append((found, torch.autograd.grad(found.sum(), (x, head, bias), materialize_grads=True)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("settings", [{"method": "lora"}, {"method": "full", "grad_accum": 2}], ids=str)
def test_a_run_follows_the_ungraphed_one_and_leaves_no_gradient(checkpoint, settings):
    settings = settings | {"steps": 5, "lr": 1e-3, "weight_decay": 0.1, "batch_size": 2, "eval_fraction": 0.2}
    plain, graphed = (load(checkpoint("qwen2")) for _ in range(2))
    expected = fit(plain, DATA, **settings)
    with as_on_a_gpu() as captured:
        history = fit(graphed, DATA, **settings)
    assert captured
    assert [line["loss"] for line in history.metrics + history.held_out] == pytest.approx(
        [line["loss"] for line in expected.metrics + expected.held_out], rel=1e-4
    )
    assert all(weight.grad is None for weight in graphed.parameters())


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [("float32", {"dropout": 0.2}), pytest.param("bfloat16", {"method": "full"}, marks=pytest.mark.slow)],
)
def test_a_run_resumes_bit_for_bit_although_it_records_at_other_steps(checkpoint, tmp_path, dtype, settings):
    settings = settings | {"batch_size": 1, "grad_accum": 2, "schedule": "constant", "warmup": 0.0, "lr": 1e-3}
    whole, first, second = (load(checkpoint("qwen2"), dtype=dtype) for _ in range(3))
    with as_on_a_gpu():
        fit(whole, DATA, steps=6, **settings)
        fit(first, DATA, tmp_path, steps=3, **settings)
        fit(second, DATA, tmp_path, steps=6, resume=True, **settings)
    torch.testing.assert_close(trained(second), trained(whole), rtol=0, atol=0)


def test_dropout_differs_in_each_replay_and_is_the_same_under_checkpointing(checkpoint, caplog):
    def curve(choice):
        model = adapted(checkpoint("qwen2"), dropout=0.3)
        metrics = fit(model, examples(20), steps=2, lr=0.0, activation_checkpointing=choice).metrics
        return [line["grad_norm"] for line in metrics]

    with as_on_a_gpu() as captured:
        first, second = curve("off")
        assert curve("on") == pytest.approx([first, second], rel=1e-5)
    assert first != pytest.approx(second, rel=1e-3)
    assert len(captured) == 2 and "without CUDA graphs" not in caplog.text


def fails(step):
    raise RuntimeError("operation not permitted when stream is capturing")


def adds_twice(step):
    return lambda: step() and step()


@pytest.mark.parametrize(
    ("obstacle", "replay_of", "reason"),
    [
        (lambda model: model.model.norm.register_forward_hook(lambda *_: None), None, "model.norm has a hook"),
        (lambda model: model.lm_head.weight.register_hook(lambda grad: grad), None, "weight has a hook"),
        (lambda model: setattr(model.model, "norm", torch.nn.RMSNorm(model.spec.width)), None, "is a torch.nn"),
        (lambda model: None, fails, "its capture failed (RuntimeError: operation not permitted"),
        (lambda model: None, adds_twice, "its graph gives wrong values"),
    ],
)
def test_an_obstacle_is_named_once_and_the_run_goes_on_without_graphs(checkpoint, caplog, obstacle, replay_of, reason):
    curves = []
    for device in (nullcontext(), as_on_a_gpu(replay_of)):
        model = load(checkpoint("qwen2")).requires_grad_()
        obstacle(model)
        with device:
            curves.append([line["grad_norm"] for line in fit(model, DATA, steps=3, method="full").metrics])
    (notice,) = [message for message in caplog.messages if "without CUDA graphs" in message]
    assert reason in notice
    assert curves[1] == pytest.approx(curves[0], rel=1e-5)


@pytest.mark.parametrize("example", [Example([1, 10**6], [-100, 1]), Example([1, 2], [-100, -5])])
def test_an_id_outside_the_vocabulary_is_refused_on_the_host(example):
    train_step = new_step(built("tiny-llama", device="meta"), Recipe(), [], is_bucketed=True)
    with pytest.raises(IndexError, match="is outside 0 to 511"):
        train_step.take([example], 0.0)


def test_what_finds_no_room_beside_the_graphs_goes_on(checkpoint, monkeypatch, caplog):
    """A later rehearsal is left out. For the held-out loss, the graphs are dropped and then made again."""
    full = mock.Mock(side_effect=torch.OutOfMemoryError)
    with as_on_a_gpu() as captured:
        train_step = new_step(load(checkpoint("qwen2")), Recipe(), [], is_bucketed=True)
        train_step.take(examples(100), 0.0)
        with mock.patch.object(ops.backends.GraphPool, "rehearse", full):
            loss = train_step.take(examples(10), 0.0)["loss"]
        evaluate = train_step.objective.evaluate
        attempts = iter([full, evaluate])
        monkeypatch.setattr(train_step.objective, "evaluate", lambda *arguments: next(attempts)(*arguments))
        assert train_step.held_out_figures(examples(10))["loss"] == pytest.approx(loss)
        assert len(captured) == 2
        train_step.take(examples(10), 0.0)
    assert len(captured) == 3 and full.call_count == 2 and "without CUDA graphs" not in caplog.text


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_real_graphs_give_the_unpadded_steps_gradients(device, objective):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    recipe = Recipe(objective=objective, batch_size=2, clip_norm=0, **OBJECTIVES[objective])
    steps = [items_of(objective, *lengths) for lengths in [(9, 4), (3, 9), (2, 90, 7), (5, 5)]]
    (_, expected), (_, graphed) = (results_of(tiny("tiny-gpt-oss", device), recipe, steps, on) for on in (False, True))
    assert max(map(relative_error, graphed, expected)) < 1e-3


def replica(folder, rank):
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/group", rank=rank, world_size=2)
    model = tiny("tiny-llama")
    model.model.norm.weight.data += rank  # the first one's weights count
    with as_on_a_gpu() as captured:
        metrics = fit(model, DATA, method="full", steps=3, batch_size=3, lr=1e-3).metrics
    assert captured
    torch.save(metrics, f"{folder}/{rank}.pt")


@pytest.mark.release
@pytest.mark.skipif(sys.platform != "linux", reason="the name of the loopback interface")
def test_two_replicas_graph_their_own_passes_and_match_one_process(tmp_path, monkeypatch):
    """Seven examples, so that the second step leaves one replica with nothing."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    programs = [f"from {__name__} import replica; replica({str(tmp_path)!r}, {rank})" for rank in range(2)]
    processes = [subprocess.Popen([sys.executable, "-c", program], cwd=ROOT) for program in programs]
    try:
        assert [each.wait(timeout=300) for each in processes] == [0, 0]
    finally:
        for each in processes:
            each.kill()
    expected = fit(tiny("tiny-llama"), DATA, method="full", steps=3, batch_size=6, lr=1e-3).metrics
    for ours, theirs in zip(torch.load(tmp_path / "1.pt"), expected, strict=True):
        assert ours | {"seconds": 0} == pytest.approx(theirs | {"seconds": 0}, rel=1e-4)


# Counts


@pytest.mark.parametrize(
    ("family", "objective", "kind"),
    [
        pytest.param(family, objective, kind, marks=[pytest.mark.slow] * (row > 2))
        for row, family in enumerate((*FAMILIES, *TINY))
        for objective, kind in [(list(OBJECTIVES)[row % 3], ("dropout", "full", "q4_0", "full")[row % 4])]
    ],
)
def test_a_step_waits_only_to_read_its_figures(monkeypatch, family, objective, kind):
    labelled_rows = mock.Mock(wraps=head_chunks._labelled_rows)  # which would wait, were it not given their count
    monkeypatch.setattr(head_chunks, "_labelled_rows", labelled_rows)
    model = built(family, device="meta", dtype=torch.bfloat16).checkpoint_activations(kind == "dropout")
    for _, module, name in list(named_matrices(model)) if kind == "q4_0" else ():
        if (shape := module.matrix(name).shape)[-1] % 32 == 0:
            module.pack(name, ops.Packed.empty(shape, kind, model.device))
    settings = {"dropout": {"dropout": 0.1}, "full": {"method": "full"}}.get(kind, {}) | OBJECTIVES[objective]
    items = items_of(objective, 5)
    with counted_as_on_a_gpu(), counted() as counts:
        train_step = new_step(model, Recipe(objective=objective, **settings), [items], is_bucketed=True)
        counts.waits = counts.downloaded = 0
        train_step.take(items, 1e-3)
    assert train_step.graphs is not None
    assert counts.waits == 1 and counts.downloaded < 100 and "nonzero" not in counts.calls
    assert {call.args[1] for call in labelled_rows.call_args_list} == {16}


@pytest.mark.parametrize(("objective", "most"), [("sft", 8), ("dpo", 15), ("grpo", 16)])
def test_a_run_of_varied_batches_makes_few_graphs(objective, most):
    draw, tally = random.Random(0), mock.Mock()
    steps = [items_of(objective, *(draw.randrange(20, 250) for _ in range(4))) for _ in range(150)]
    with as_on_a_gpu(lambda step: dict) as captured, counted(), mock.patch.object(graphs.Graphs, "_outcome"):
        train_step = new_step(built("tiny-llama", device="meta"), Recipe(objective=objective), [], is_bucketed=True)
        for items in steps:
            batches = items if objective == "grpo" else [items]
            train_step.graphs.record([train_step.objective.prepare(each, tally) for each in batches])
    assert 4 < len(captured) <= most


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_optimisers_launches_do_not_grow_with_the_number_of_weights(dtype):
    def launches(count):
        weights = {str(n): torch.nn.Parameter(torch.empty(16, 50, device="meta", dtype=dtype)) for n in range(count)}
        optimizer = AdamW(weights, 0.1, is_flat=True)
        with counted() as counts, optimizer.fresh_gradients(are_summed=False):
            optimizer.squared_grad_norm()
            optimizer.step(1e-3, 1.0)
        return counts.calls

    assert launches(2) == launches(100)


def test_a_flat_update_is_noticed_as_a_write_to_each_weight():
    weight = torch.nn.Parameter(torch.ones(2, 2))
    optimizer = AdamW({"weight": weight}, 0.0, is_flat=True)
    before = weight._version
    optimizer.step(1e-3, 1.0)
    assert weight._version > before
