"""Calibrating a whole model, the texts that it is given, and the measure of the result."""

import copy
import logging
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import fakmodels
from fakmodels import ops
from fakmodels.calibration import calibrate, divergence, split_texts
from fakmodels.checkpoint.packing import to_quantize
from fakmodels.layers.feed_forward import Experts, gating
from tests import checkpoints
from tests.models import new_families

SHIPS_LOG = Path(__file__).parents[2] / "examples/data/ships-log.jsonl"
# Those with a trunk, a block or experts of their own are in the quick suite.
QUICK = ("qwen3", "gpt_oss", "qwen3_5_moe_text", "gemma4_text", "gemma4_text:moe", "granite")
FAMILIES = [
    pytest.param(family, marks=() if family in QUICK else pytest.mark.slow)
    for family in (*checkpoints.FAMILIES, *new_families.TINY)
]


def tiny(folder, family, **changes):
    if family in new_families.TINY:
        new_families.write(folder, family)
    else:
        experts = {"moe_intermediate_size": 64} if family == "qwen3_moe" else {}
        checkpoints.write(folder, family, **checkpoints.BLOCKS_OF_32 | experts | changes)
    return fakmodels.load(folder, "cpu")


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3")
    return tiny(folder, "qwen3"), fakmodels.load_tokenizer(folder)


def some_texts(*lengths):
    return [torch.randint(3, 20, (length,)).tolist() for length in lengths]


def all_in(model, format):
    return dict.fromkeys(to_quantize(model)[0], format)


def with_packed(model, packed):
    changed = copy.deepcopy(model)
    for name, matrix in packed.items():
        path, _, own_name = name.rpartition(".")
        changed.get_submodule(path).pack(own_name, matrix)
    if model.spec.tied:
        changed.tie_weights()
    return changed


def rounded(model, formats):
    modules = to_quantize(model)[0]
    return {name: ops.quantize(modules[name].matrix(name.rpartition(".")[2]), formats[name]) for name in formats}


@torch.no_grad()
def inputs_by_address(model, texts):
    """What each matrix, or each expert's, is given in ordinary passes over one text at a time."""
    inputs = defaultdict(list)

    def note(module, arguments):
        if not isinstance(module, Experts):
            inputs[module.weight.data_ptr()].append(arguments[0].flatten(0, -2))
            return
        for x, weights, experts in zip(*arguments, strict=True):
            for weight, expert in zip(weights, experts, strict=True):
                gate_up, down = (module.matrix(name)[expert] for name in module.matrix_names)
                both = gate_up @ x + (module.gate_up_proj_bias[expert] if module.spec.expert.bias else 0)
                gate, up = both.view(-1, 2).T if module.spec.interleaved else both.view(2, -1)
                hidden = ops.reference.gated_activation(gate, up, **gating(module.spec.expert))
                inputs[gate_up.data_ptr()].append(weight * x[None])
                inputs[down.data_ptr()].append(weight * hidden[None])

    watched = [module for module in model.modules() if isinstance(module, torch.nn.Linear | Experts)]
    hooks = [module.register_forward_pre_hook(note) for module in watched]
    for text in texts:
        model(torch.tensor([text]))
    for hook in hooks:
        hook.remove()
    return {address: torch.cat(rows) for address, rows in inputs.items()}


def off_diagonal(matrix):
    kept = matrix - matrix.diagonal().diag()
    return kept / kept.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_matrix_is_fitted_to_its_own_inputs_and_the_model_gains(family, tmp_path, monkeypatch):
    monkeypatch.setattr("fakmodels.calibration.texts._LONGEST", 100)  # several batches
    monkeypatch.setattr("fakmodels.calibration.moments._STRIP", 40)
    model = tiny(tmp_path, family)
    texts = some_texts(30, 27, 1, 31, 29, 30, 28, 30, 25)
    formats = all_in(model, "int4")
    plain = with_packed(model, rounded(model, formats))
    before = copy.deepcopy(model.state_dict())
    hessians = {}
    quantize = ops.quantize

    def spy(matrix, format, hessian=None):
        if hessian is not None:
            hessians[matrix.data_ptr()] = hessian
        return quantize(matrix, format, hessian=hessian)

    monkeypatch.setattr(ops, "quantize", spy)
    packed = calibrate(model, texts, formats)

    assert packed.keys() == formats.keys()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    inputs = inputs_by_address(model, texts)
    routers = {module.weight.data_ptr() for module in model.modules() if getattr(module, "is_router", False)}
    assert hessians.keys() == inputs.keys() - routers
    for address, hessian in hessians.items():
        assert (off_diagonal(hessian) - off_diagonal(inputs[address].T @ inputs[address])).norm() < 0.01
    assert divergence(model, with_packed(model, packed), texts) < 0.9 * divergence(model, plain, texts)


def test_experts_that_see_one_token_or_none_are_no_worse_than_rounded(tmp_path, caplog):
    model = tiny(tmp_path, "qwen3_moe")
    formats = {name: format for name, format in all_in(model, "q4_0").items() if "experts" in name}
    plain = rounded(model, formats)
    packed = calibrate(model, [[5]], formats)
    assert "Calibrating on only 1 tokens: 96 or more" in caplog.text
    for name, stack in packed.items():
        weights = model.get_parameter(name)
        assert sum(torch.equal(stack.blocks[expert], plain[name].blocks[expert]) for expert in range(5)) == 3
        assert (stack.unpack() - weights).norm() < 1.01 * (plain[name].unpack() - weights).norm()


def test_types_mix_and_packed_experts_stay(tmp_path, backend, caplog):
    checkpoints.write_mxfp4(tmp_path)
    model = fakmodels.load(tmp_path, "cpu")
    formats = dict(zip(all_in(model, ""), ["q4_0", "q5_1", "q8_0", "int8", "q5_0"] * 2, strict=True))
    with caplog.at_level(logging.INFO, "fakmodels"):
        packed = calibrate(model, some_texts(200), formats)
    assert {name: matrix.format for name, matrix in packed.items()} == formats
    assert "Calibrating layer 2 of 2" in caplog.text


def test_refusals(qwen):
    model = copy.deepcopy(qwen[0])
    texts = some_texts(200)
    down = "model.layers.1.mlp.down_proj.weight"
    with pytest.raises(ValueError, match=r"no matrix lm_head\.weight of its own"):
        calibrate(model, texts, {"lm_head.weight": "int4"})
    with pytest.raises(ValueError, match=f"{down}: q4_k needs a matrix whose width is a multiple of 256"):
        calibrate(model, texts, {down: "q4_k"})
    with pytest.raises(ValueError, match="no text"):
        calibrate(model, [], {down: "int4"})
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=f"{down}: its inputs are not finite"):
        calibrate(model, texts, {down: "int4"})
    layers = model.model.layers
    model.model.run_layers = lambda x, ids, context: layers[1](2 * layers[0](x, context), context)
    with pytest.raises(ValueError, match="does not hand each layer's output to the next"):
        calibrate(model, texts, {down: "int4"})
    fakmodels.add_lora(model)
    with pytest.raises(ValueError, match="merge the adapter"):
        calibrate(model, texts, {down: "int4"})


@torch.no_grad()
def test_the_divergence_is_torchs_over_every_token(tmp_path):
    model = tiny(tmp_path, "gemma2")  # which caps its logits
    changed = fakmodels.load(tmp_path, "cpu", quantize="int4")
    texts = some_texts(150, 1, 40)
    with ops.precision("exact"):
        p, q = (torch.cat([each(torch.tensor([text]))[0] for text in texts]) for each in (model, changed))
    expected = torch.nn.functional.kl_div(q.log_softmax(1), p.softmax(1), reduction="batchmean")
    assert divergence(model, changed, texts) == pytest.approx(expected.item(), rel=1e-3)
    assert divergence(model, model, texts) == 0


def test_chats_get_their_template_and_none_is_on_both_sides(qwen, tmp_path):
    model, tokenizer = qwen
    twice = tmp_path / "twice.jsonl"
    twice.write_bytes(SHIPS_LOG.read_bytes() * 2)
    used, held_back = split_texts(twice, tokenizer, model.spec)
    assert len(used) > 3 * len(held_back) > 0
    assert len({tuple(text) for text in used + held_back}) == len(used + held_back) == 100
    assert all(tokenizer.token_bytes(text[0]) == b"<|im_start|>" for text in used)
    fewer, same = split_texts(twice, tokenizer, model.spec, tokens=2000)
    assert same == held_back
    assert sum(map(len, fewer[:-1])) < 2000 <= sum(map(len, fewer))


def test_about_a_tenth_of_one_short_text_is_held_back(qwen):
    model, tokenizer = qwen
    text = " ".join(str(number) for number in range(450))
    ids = tokenizer.encode(text)
    used, held_back = split_texts([{"text": text}], tokenizer, replace(model.spec, context=4096))
    assert 0.09 * len(ids) < sum(map(len, held_back)) < 0.2 * len(ids)
    assert set(ids) <= {token for each in used + held_back for token in each}
    assert len(ids) <= sum(map(len, used + held_back)) <= len(ids) + 2


@pytest.mark.parametrize("rows", [[{"text": "One short text."}], [{"text": "The same again."}] * 500])
def test_too_little_data_is_refused(qwen, rows):
    model, tokenizer = qwen
    with pytest.raises(ValueError, match=r"too little data to calibrate on: 0 tokens are left .* it takes 1,024"):
        split_texts(rows, tokenizer, model.spec)


@pytest.mark.slow
def test_a_real_model_gains_on_text_that_was_held_back(smollm2):
    model = fakmodels.load(smollm2, "cpu")
    used, held_back = split_texts(SHIPS_LOG, fakmodels.load_tokenizer(smollm2), model.spec, tokens=1500)
    calibrated = with_packed(model, calibrate(model, used, all_in(model, "int4")))
    plain = fakmodels.load(smollm2, "cpu", quantize="int4")
    assert divergence(model, calibrated, held_back) < 0.5 * divergence(model, plain, held_back)
