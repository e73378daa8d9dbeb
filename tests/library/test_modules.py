"""Models behave as any nn.Module does."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from torch import nn

import fakmodels
from fakmodels.layers import Attention, GatedFFN, MoE, RMSNorm
from fakmodels.spec import AttentionSpec, FFNSpec, MoESpec
from tests.checkpoints import EVERY_FAMILY, FAMILIES, oracle, relative_error, tiered
from tests.devices.cases import tiny

IDS = torch.randint(1, 300, (2, 11), generator=torch.Generator().manual_seed(0))
KINDS = ["qwen3", "gemma3_text", "gpt_oss"]


@pytest.mark.parametrize("family", KINDS)
def test_to_gives_what_loading_in_that_dtype_gives(checkpoint, family):
    model = fakmodels.load(checkpoint(family), "cpu").to(torch.bfloat16)
    assert torch.equal(model(IDS), fakmodels.load(checkpoint(family), "cpu", torch.bfloat16)(IDS))
    assert model.double()(IDS).dtype == torch.float64
    moved = model.to("meta")
    assert (moved.lm_head.weight is moved.model.embed_tokens.weight) == model.spec.tied


def test_to_leaves_packed_weights_alone_and_tied(tmp_path):
    fakmodels.save(fakmodels.build("tiny-qwen3"), tmp_path)
    model = fakmodels.load(tmp_path, "cpu", quantize="int4").to(torch.bfloat16)
    assert torch.equal(model(IDS), fakmodels.load(tmp_path, "cpu", torch.bfloat16, "int4")(IDS))
    assert model.to("meta").lm_head.weight_blocks is model.model.embed_tokens.weight_blocks


@pytest.mark.parametrize("family", KINDS)
def test_state_dicts_go_to_transformers_and_back(checkpoint, family):
    model, reference = fakmodels.build(checkpoint(family)), oracle(checkpoint(family))
    model.load_state_dict(reference.state_dict())
    assert relative_error(model(IDS), reference(IDS).logits) < 1e-5
    model = fakmodels.build(checkpoint(family))
    reference.load_state_dict(model.state_dict())
    assert relative_error(model(IDS), reference(IDS).logits) < 1e-5


def test_a_model_built_on_meta_takes_a_state_dict(checkpoint):
    source = fakmodels.load(checkpoint("gemma3_text"), "cpu")
    model = fakmodels.build(checkpoint("gemma3_text"), device="meta")
    model.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(model.to("cpu")(IDS), source(IDS))
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("family", KINDS)
def test_copies_are_independent_and_the_file_is_never_changed(checkpoint, family):
    model, pickled = fakmodels.load(checkpoint(family), "cpu"), io.BytesIO()
    expected, twin = model(IDS), copy.deepcopy(model)
    torch.save(model, pickled)
    for parameter in model.parameters():
        parameter.data.mul_(0.5)
    pickled.seek(0)
    for other in (twin, torch.load(pickled, weights_only=False), fakmodels.load(checkpoint(family), "cpu")):
        assert torch.equal(other(IDS), expected)
    assert not torch.equal(model(IDS), expected)


def spoilt(output):
    if isinstance(output, tuple):
        return tuple(map(spoilt, output))
    return output * torch.nan if output.is_floating_point() else output


@pytest.mark.parametrize("family", tiered(EVERY_FAMILY))
@torch.no_grad()
def test_a_hook_on_any_module_is_called_alone_and_obeyed(checkpoint, family):
    model = fakmodels.load(checkpoint(family), "cpu") if family in FAMILIES else tiny(family)
    plain = model(IDS, labels=IDS)
    for name, module in model.named_modules():
        if not isinstance(module, nn.ModuleList):
            with module.register_forward_hook(lambda *_: None):
                assert relative_error(model(IDS, labels=IDS), plain) < 1e-6, name
            if ".indexer" in name:  # whose values only choose keys
                continue
            with module.register_forward_hook(lambda _, inputs, output: spoilt(output)):
                assert model(IDS, labels=IDS).isnan(), name


def adapted(family, *targets):
    model = fakmodels.add_lora(tiny(family), rank=2, targets=targets)
    adapters = {name: module for name, module in model.named_modules() if name.endswith("_lora")}
    for adapter in adapters.values():
        nn.init.normal_(adapter.b, std=0.1)
    return model, adapters


@pytest.mark.parametrize(("family", "others"), [("tiny-qwen3", []), ("phi3", ["lm_head"]), ("qwen3_5_text", [])])
@torch.no_grad()
def test_a_hook_on_an_adapter_is_called_and_obeyed(family, others):
    model, adapters = adapted(family, "layers.0", *others)
    for call in (lambda: model(IDS, labels=IDS), lambda: model(IDS[:1], cache=model.new_cache())):
        plain = call()
        for name, adapter in adapters.items():
            with adapter.register_forward_hook(lambda *_: None):
                assert relative_error(call(), plain) < 1e-5, name
            with adapter.register_forward_hook(lambda _, inputs, output: spoilt(output)):
                assert call().isnan().any(), name


def test_a_hook_on_the_adapter_of_stacked_experts_is_refused():
    model, adapters = adapted("tiny-gpt-oss", "layers.0.mlp.experts")
    assert len(adapters) == 2
    for name, adapter in adapters.items():
        with adapter.register_forward_hook(lambda *_: None), pytest.raises(ValueError, match=name.split(".")[-1]):
            model(IDS)


@pytest.mark.parametrize("family", EVERY_FAMILY)
@torch.no_grad()
def test_hooks_are_called_through_a_cache_too(checkpoint, family):
    model = fakmodels.load(checkpoint(family), "cpu") if family in FAMILIES else tiny(family)
    names = {module: name for name, module in model.named_modules() if not isinstance(module, nn.ModuleList)}
    names = {module: name for module, name in names.items() if not name.endswith("kv_b_proj")}  # which is refused
    called = set()
    for module in names:
        module.register_forward_pre_hook(lambda module, _: called.add(module))
    model(IDS, cache=model.new_cache(2))
    assert [name for module, name in names.items() if module not in called] == []


def test_hidden_states_and_inputs_embeds_equal_transformers(checkpoint):
    model, reference = fakmodels.load(checkpoint("gemma3_text"), "cpu"), oracle(checkpoint("gemma3_text"))
    expected, states = reference(IDS, output_hidden_states=True).hidden_states, []
    for module in (model.model.embed_tokens, model.model.layers[0]):
        module.register_forward_hook(lambda _, inputs, output: states.append(output))
    final = model.model(IDS)
    assert max(relative_error(*pair) for pair in zip([*states, final], expected, strict=True)) < 1e-5
    ours, theirs = (expected[0].detach().requires_grad_() for _ in range(2))
    model(inputs_embeds=ours, labels=IDS).backward()
    reference(inputs_embeds=theirs, labels=IDS).loss.backward()
    assert relative_error(ours.grad, theirs.grad) < 1e-5


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adafactor, torch.optim.LBFGS])
def test_any_optimiser_lowers_the_loss(checkpoint, optimizer):
    """By as much as it lowers that of transformers' model."""

    def fall(model, find_loss):
        stepper = optimizer(model.parameters(), lr=0.01)
        before = find_loss().item()

        def closure():
            stepper.zero_grad()
            loss = find_loss()
            loss.backward()
            return loss

        stepper.step(closure)
        return before - find_loss().item()

    model = fakmodels.load(checkpoint("gpt_oss"), "cpu")
    reference = oracle(checkpoint("gpt_oss"))
    ours = fall(model, lambda: model(IDS, labels=IDS))
    assert ours > 0
    assert ours == pytest.approx(fall(reference, lambda: reference(IDS, labels=IDS).loss), rel=1e-3)


def test_two_models_and_many_threads_at_once(checkpoint):
    models = [fakmodels.load(checkpoint(family), "cpu") for family in ("gpt_oss", "qwen3")]

    def work(job):
        model = models[job % 2]
        return fakmodels.generate(model, [[job + 1, 5]], 20, stop_ids=()), model(IDS + job).sum().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == [work(job) for job in range(12)]


@pytest.mark.parametrize("task_type", [None, "CAUSAL_LM"])
def test_peft_trains_real_adapters_on_a_model(checkpoint, tmp_path, task_type):
    targets = ["q_proj", "v_proj", "gate_proj", "down_proj"]
    base = fakmodels.load(checkpoint("llama"), "cpu")
    before = base(IDS, labels=IDS).item()
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=targets, task_type=task_type))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(3):
        model(IDS, labels=IDS).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model(IDS, labels=IDS) < before - 0.1
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)

    model.save_pretrained(tmp_path)
    reference = peft.PeftModel.from_pretrained(oracle(checkpoint("llama")), tmp_path)
    assert relative_error(model(IDS), reference(IDS).logits) < 1e-5
    native = fakmodels.load(checkpoint("llama"), "cpu", adapter=tmp_path)
    assert fakmodels.generate(model, IDS, 8) == fakmodels.generate(native, IDS, 8)
    with pytest.raises(ValueError, match="wrappers"):
        fakmodels.save(base, tmp_path / "merged")
    assert relative_error(model.merge_and_unload()(IDS), native(IDS)) < 1e-5


def test_layers_work_on_their_own():
    ffn = FFNSpec(inner=24, activation="silu")
    network = nn.Sequential(
        RMSNorm(16),
        Attention(16, AttentionSpec(heads=4, kv_heads=2, head_dim=8, rope=fakmodels.ops.Rope(8), sinks=True)),
        GatedFFN(16, ffn),
        MoE(16, MoESpec(expert=ffn, experts=4, k=2, renormalize=False)),
    ).double()
    for parameter in network.parameters():
        parameter.data.normal_(std=0.3)
    assert torch.autograd.gradcheck(network, torch.randn(1, 3, 16, dtype=torch.float64, requires_grad=True))


def test_a_tensor_without_memory_is_refused():
    x = torch.ones(2, 3)
    x.untyped_storage().resize_(0)  # as FSDP leaves a weight
    with fakmodels.ops.use_backend("cpu"), pytest.raises((TypeError, RuntimeError)):
        fakmodels.ops.linear(torch.ones(3), x)
