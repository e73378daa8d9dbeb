"""The arithmetic of training: against transformers with PEFT, and the same step taken in different ways."""

import math

import peft
import pytest
import torch

import fakmodels
from fakmodels.data import Example
from fakmodels.data.batches import collate
from fakmodels.training.optimizer import AdamW
from fakmodels.training.order import Order
from fakmodels.training.recipe import Recipe, rate_factor
from tests import checkpoints
from tests.checkpoints import FAMILIES, oracle, relative_error, tier
from tests.training.helpers import adapted, examples, fit, load, trained, write_mxfp4


def their_curve(model, data, recipe):
    """torch's AdamW and clipping on padded batches, with transformers' cosine schedule."""
    import transformers

    weights = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    decayed = [each for name, each in weights if each.dim() > 1 and not name.endswith("bias")]
    others = [each for name, each in weights if each.dim() == 1 or name.endswith("bias")]
    groups = [{"params": decayed, "weight_decay": recipe.weight_decay}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, recipe.lr)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 0, recipe.steps)
    order, curve = Order(data, recipe, processes=1), []
    for step in range(1, recipe.steps + 1):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each.ids) for each in order[step]], True, 1)
        labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(each.labels) for each in order[step]], True, -100)
        loss = model.train()(input_ids=ids, labels=labels).loss
        loss.backward()
        curve.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return curve


@pytest.mark.parametrize(
    ("family", "method"),
    [
        *(pytest.param(family, "lora", marks=tier(family)) for family in FAMILIES),
        ("gemma3_text", "full"),
        ("gpt_oss", "full"),
    ],
)
def test_twenty_steps_follow_transformers_and_peft(checkpoint, tmp_path, family, method):
    model, theirs, data = load(checkpoint(family)), oracle(checkpoint(family)), examples(4, 17, 9, 1, 12, 6, 3)
    if method == "lora":
        fakmodels.save_adapter(fakmodels.add_lora(model, rank=4), tmp_path)
        theirs = peft.PeftModel.from_pretrained(theirs, tmp_path, is_trainable=True)
    lr = 3e-3 if method == "lora" else 5e-4
    settings = {"method": method, "steps": 20, "lr": lr, "warmup": 0.0, "weight_decay": 0.1, "batch_size": 3}
    losses, norms = zip(*their_curve(theirs, data, Recipe(**settings)), strict=True)
    ours = fit(model, data, **settings).metrics
    assert [line["loss"] for line in ours] == pytest.approx(losses, abs=1e-3)
    assert [line["grad_norm"] for line in ours] == pytest.approx(norms, rel=1e-2)
    assert sum(losses[:3]) - sum(losses[-3:]) > 1  # the curve moves far more than the tolerance


@pytest.fixture
def one_step(monkeypatch):
    """The loss, the norm and the gradients that the optimiser is given."""

    def run(model, data, **settings):
        grads = {}

        def note(self, lr, grad_scale):
            grads.update({name: each.grad.float() * grad_scale for name, each in self.parameters.items()})
            self.steps_taken += 1

        monkeypatch.setattr(AdamW, "step", note)
        (line,) = fit(model, data, steps=1, clip_norm=0.0, **settings).metrics
        assert line["tokens"] == sum(len(each.ids) for each in data)
        return {"loss": torch.tensor(line["loss"]), "norm": torch.tensor(line["grad_norm"]), **grads}

    return run


def assert_same(actual, expected, within=1e-4):
    assert actual.keys() == expected.keys()
    assert max(relative_error(actual[name], expected[name]) for name in ("loss", "norm")) < max(1e-5, within / 10)
    for name in expected:
        assert relative_error(actual[name], expected[name]) < within, name


@pytest.mark.parametrize("family", ["qwen3", "gpt_oss"])
def test_accumulation_equals_one_big_batch(checkpoint, one_step, family):
    data = examples(1, 3, 10, 30)
    whole, *parts = (one_step(adapted(checkpoint(family)), data, batch_size=4 // n, grad_accum=n) for n in (1, 2, 4))
    for part in parts:
        assert_same(part, whole)


def test_accumulated_gradients_of_bfloat16_weights_are_summed_in_float32(checkpoint, one_step):
    """In bfloat16, a sum of equal terms would round at every step, and stop growing at 256 of them."""
    (example,) = examples(5)
    one, many = (
        one_step(load(checkpoint("llama"), dtype="bfloat16"), [example] * n, method="full", batch_size=1, grad_accum=n)
        for n in (2, 50)
    )
    assert_same(many, one, 1e-5)


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe", "gpt_oss"])
def test_packed_equals_unpacked(checkpoint, one_step, backend, family):
    data = examples(2, 4, 8, 14, prompt=1)
    data[1] = Example(data[1].ids, data[1].ids)  # a label on its first token must not be learnt from the row before
    packed, padded = (one_step(load(checkpoint(family)), data, method="full", packing=on) for on in (True, False))
    assert_same(packed, padded)


def test_editing_one_packed_row_leaves_the_next_alone(checkpoint):
    model, (first, second), (edited,) = load(checkpoint("gpt_oss")), examples(2, 6), examples(2, seed=1)
    logits = []
    for rows in ([first, second], [edited, second]):
        batch = collate(rows, True, model.device)
        logits.append(model(batch["input_ids"], position_ids=batch["position_ids"])[0])
    assert relative_error(logits[0][5:], logits[1][5:]) < 1e-5 < 0.1 < relative_error(logits[0][:5], logits[1][:5])


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_router_loss_ignores_micro_batches_and_padding(checkpoint, one_step, family):
    def step(data, weight=0.5, **settings):
        return one_step(load(checkpoint(family)), data, method="full", router_loss_weight=weight, **settings)

    same = examples(6) * 4
    assert_same(step(same, batch_size=1, grad_accum=4), step(same))
    assert_same(step(examples(2, 15), packing=False), step(examples(2, 15)))
    assert 0.5 * 2 <= step(same)["loss"] - step(same, 0.0)["loss"] <= 0.5 * 5  # from even to one expert of five


def test_checkpointing_changes_nothing_even_with_dropout(checkpoint, one_step):
    on, off = (
        one_step(adapted(checkpoint("gemma3_text"), dropout=0.1), examples(5, 9), activation_checkpointing=choice)
        for choice in ("on", "off")
    )
    assert_same(on, off, 1e-6)
    assert all(grad.any() for grad in on.values())
    assert on["loss"] != one_step(adapted(checkpoint("gemma3_text")), examples(5, 9))["loss"]


def test_a_batch_with_no_labels_adds_zero(checkpoint, one_step):
    model, data, masked = checkpoint("llama"), examples(5), examples(0)
    assert_same(one_step(adapted(model), data + masked, batch_size=1, grad_accum=2), one_step(adapted(model), data))
    with pytest.raises(ValueError, match="no example has a labelled token"):
        fit(load(model), masked)


@pytest.mark.parametrize("base", ["qwen3_moe", "gpt_oss", "mxfp4", "int8", "int4"])
def test_lora_reaches_the_experts_and_the_base_stays_as_stored(checkpoint, tmp_path, base):
    if base in ("int8", "int4"):
        model = load(checkpoints.write(tmp_path, "gpt_oss", **checkpoints.BLOCKS_OF_32), quantize=base)
    else:
        model = load(write_mxfp4(tmp_path) if base == "mxfp4" else checkpoint(base), dtype="bfloat16")
    stored = {name: each.clone() for name, each in model.state_dict().items()}
    assert any(name.endswith("experts.down_proj_blocks") for name in stored) == (base not in FAMILIES)
    start = trained(fakmodels.add_lora(model, targets=["gate_proj", "up_proj", "down_proj"]))
    fit(model, examples(20, 30), steps=2)
    assert sum(".experts." in name for name in start) == 8
    assert all(not torch.equal(start[name], each) for name, each in trained(model).items())
    for name, each in stored.items():
        assert torch.equal(model.state_dict()[name], each)
        assert model.state_dict()[name].dtype == each.dtype


def test_a_bfloat16_fine_tune_is_saved_with_its_small_updates(checkpoint, tmp_path):
    """They are far below the gap between two bfloat16 numbers, so the nearest would be where each weight began."""
    start, model = (load(checkpoint("llama"), dtype="bfloat16") for _ in range(2))
    exact = load(checkpoint("llama"), dtype="bfloat16").float()
    settings = {"method": "full", "steps": 2, "lr": 5e-6, "precision": "exact"}
    fit(exact, examples(20, 30), **settings)
    fit(model, examples(20, 30), tmp_path, **settings)
    begun, learnt, kept, saved = (
        torch.nn.utils.parameters_to_vector(each.parameters()).float() for each in (start, exact, model, load(tmp_path))
    )
    update = learnt - begun
    assert ((saved - begun) @ update / (update @ update)).item() == pytest.approx(1, abs=0.1)
    assert torch.equal(kept, saved)


def test_bfloat16_adamw_keeps_small_updates():
    weight = torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    optimizer = AdamW({"weight": weight}, weight_decay=0.0)
    for _ in range(1000):
        weight.grad = torch.ones_like(weight)
        optimizer.step(1e-5, grad_scale=1.0)
    assert torch.equal(weight, torch.full_like(weight, 0.99))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_adamw_moves_each_element_of_a_transposed_weight_against_its_own_gradient(dtype, backend):
    weight = torch.nn.Parameter(torch.zeros(8, 4, dtype=dtype).T)
    optimizer = AdamW({"weight": weight}, weight_decay=0.0)
    weight.grad = torch.randn(4, 8).to(dtype)
    optimizer.step(0.5, grad_scale=1.0)
    torch.testing.assert_close(weight.data, -0.5 * weight.grad.sign())


def test_bfloat16_adamw_follows_float32_as_gradients_shrink(backend, monkeypatch):
    """A second moment rounded to the nearest bfloat16 would not decay, and the steps would come out too short."""
    monkeypatch.setattr("fakmodels.ops.backends.portable.adamw._CPU_CHUNK", 100)
    start = torch.randn(16, 16).bfloat16()
    ours, theirs = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.float())
    optimizer, reference = AdamW({"weight": ours}, 0.1), torch.optim.AdamW([theirs], 1e-3, weight_decay=0.1)
    for step in range(1, 1501):
        ours.grad = ((torch.randn(16, 16) + 1) * (1 if step < 200 else 0.2)).bfloat16()
        theirs.grad = ours.grad.float() / 3
        optimizer.step(1e-3, grad_scale=1 / 3)
        reference.step()
    assert relative_error(ours.float() - start, theirs - start) < 0.03


def test_the_rate_warms_up_and_decays():
    rates = [rate_factor(Recipe(warmup=0.2), step, 10) for step in range(1, 11)]
    assert rates[:3] == [0.5, 1, 1]
    assert rates[6] == pytest.approx(0.5)
    assert rates[-1] == pytest.approx(math.cos(7 * math.pi / 16) ** 2)
    assert [rate_factor(Recipe(warmup=0, schedule="linear"), step, 4) for step in (1, 4)] == [1, 0.25]
    assert rate_factor(Recipe(), 1, 1) == 1


def test_every_epoch_has_each_example_once_in_a_new_order():
    order = Order(list(range(11)), Recipe(batch_size=2, grad_accum=2, epochs=2), processes=1)
    first, second = ([item for step in steps for item in order[step]] for steps in ((1, 2, 3), (4, 5, 6)))
    assert order.steps == 6
    assert sorted(first) == sorted(second) == list(range(11))
    assert first != second
