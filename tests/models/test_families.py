"""Every family through `verify`, drafts, PEFT and training. test_agreement.py holds its arithmetic to transformers'."""

import copy
import functools
import itertools
import json
import shutil
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import fakmodels
from fakmodels import ops
from fakmodels.data import Example
from fakmodels.families import family
from fakmodels.layers.matrices import named_matrices
from fakmodels.training.memory import estimate
from fakmodels.verification import verify
from tests import checkpoints
from tests.checkpoints import EVERY_FAMILY, gradients, relative_error
from tests.generation.helpers import ENDLESS, assert_greedy, finish_all, prompt
from tests.models.new_families import WRAPPED, auto_class
from tests.training.helpers import fit, read_lines

LIMIT = 1e-4
# Long enough to pass every window and RoPE threshold of the table, and a chunk of the delta rule.
IDS = torch.randint(3, 419, (2, 75), generator=torch.Generator().manual_seed(3))
IDS[:, 5] = 0  # the padding id, whose row gets no gradient from the lookup
QUICK = ("qwen3_5_text", "qwen3_5_moe_text", "phi3:longrope", "gemma4_text")


def speed(name):
    return () if name in QUICK else pytest.mark.slow


MOSTLY_SLOW = pytest.mark.parametrize("name", [pytest.param(name, marks=speed(name)) for name in EVERY_FAMILY])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """tiny(name) gives its folder, and transformers' model of it. Both are shared, and every matrix can be packed."""

    @functools.cache
    def find(name):
        sizes = checkpoints.BLOCKS_OF_32 if name in checkpoints.FAMILIES else {}
        if name == "qwen3_moe":
            sizes = sizes | {"moe_intermediate_size": 64}
        folder = checkpoints.write(tmp_path_factory.mktemp(name.replace(":", "-")), name, **sizes)
        return folder, checkpoints.oracle(folder, auto_class=auto_class(name))

    return find


def with_adapter(model):
    fakmodels.add_lora(model, rank=4)
    for name, parameter in model.named_parameters():
        if name.endswith("_lora.b"):
            parameter.data.normal_(0, 0.03)
    return model


@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        pytest.param(name, quantize, marks=speed(name))
        for name, packed in zip(EVERY_FAMILY, itertools.cycle(["int4", "int8"]))
        for quantize in (None, packed)
    ],
)
def test_verify_agrees_and_decoding_is_replayed(name, quantize, tiny, tmp_path):
    model = fakmodels.load(tiny(name)[0], "cpu", quantize=quantize)
    runs = verify(model, IDS[0, :48].tolist(), transformers=quantize is None, precision="fast" if quantize else "exact")
    assert isinstance(runs.pop("transformers") if quantize else "", str)
    assert [(run, stage) for run, stages in runs.items() for stage in stages if not stage.agrees] == []

    engine = fakmodels.Engine(model)
    engine.add(prompt(5), max_new_tokens=3, **ENDLESS)
    engine.add(prompt(7), max_new_tokens=3, **ENDLESS)
    finish_all(engine)
    assert engine.replay_obstacle is None

    fakmodels.save(model, tmp_path)  # a packed model's config is our own, and holds the spec
    loaded = fakmodels.load(tmp_path, "cpu")
    assert loaded.spec == model.spec
    assert torch.equal(loaded(IDS[:1, :9]), model(IDS[:1, :9]))


@MOSTLY_SLOW
def test_requests_with_drafts_get_their_greedy_answers(name, tiny):
    """The first outgrows LongRoPE's short context."""
    model = fakmodels.load(tiny(name)[0], "cpu")
    engine = fakmodels.Engine(model, draft=copy.deepcopy(model), precision="exact", max_batch=2)
    requests = [engine.add(ids, max_new_tokens=12, **ENDLESS) for ids in (prompt(26), prompt(60), prompt(3))]
    finish_all(engine)
    assert engine.stats.accepted > 0
    for request in requests:
        for end in range(len(request.prompt), len(request.tokens)):  # a later token may change LongRoPE's earlier ones
            if end in (len(request.prompt), 32, 33, len(request.tokens) - 1):
                assert model(torch.tensor([request.tokens[:end]]))[0, -1].argmax() == request.tokens[end]
    assert_greedy(model, requests[1])


@MOSTLY_SLOW
@torch.no_grad()
def test_adapters_merge_go_to_peft_and_come_from_it(name, tiny, tmp_path):
    folder, theirs = tiny(name)
    model = with_adapter(fakmodels.load(folder, "cpu"))
    assert relative_error(model(IDS), theirs(IDS).logits) > 0.01
    fakmodels.save(model, tmp_path / "merged")
    assert relative_error(checkpoints.oracle(tmp_path / "merged")(IDS).logits, model(IDS)) <= LIMIT
    fakmodels.save_adapter(model, tmp_path / "ours")
    assert relative_error(in_peft(copy.deepcopy(theirs), tmp_path / "ours"), model(IDS)) <= LIMIT

    adapted = adapted_by_peft(theirs, tmp_path / "theirs")
    assert relative_error(fakmodels.load(folder, "cpu", adapter=tmp_path / "theirs")(IDS), adapted) <= LIMIT


def adapted_by_peft(base, folder):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_alpha=1)
    adapted = peft.get_peft_model(copy.deepcopy(base), config)
    adapted.save_pretrained(folder)
    return adapted(input_ids=IDS).logits


def in_peft(base, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|did not match).*")
        return peft.PeftModel.from_pretrained(base, folder)(input_ids=IDS).logits


@MOSTLY_SLOW
def test_a_built_model_learns_and_its_memory_is_foreseen(name, tiny):
    model = fakmodels.build(tiny(name)[0] / "config.json", device="cpu")
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    saved = {}

    def note(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        hidden = model.model(IDS)
    foreseen = 4 * IDS.numel() * sum(layer.saved_values(hidden.shape[2], copies=False) for layer in model.spec.layers)
    assert hidden.isfinite().all()
    assert 0.75 < foreseen / sum(saved.values()) < 1.35
    examples = [Example(row.tolist(), row.tolist()) for row in IDS]
    assert estimate(model, examples, fakmodels.Recipe(), torch.device("cpu")).activations > foreseen

    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(4):
        losses.append(model(IDS, labels=IDS))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize(
    "name", [name if name == "qwen3_5" else pytest.param(name, marks=pytest.mark.slow) for name in WRAPPED]
)
@torch.no_grad()
def test_the_text_model_of_a_published_checkpoint(name, tiny, tmp_path):
    folder, theirs = tiny(name)
    folder = shutil.copytree(folder, tmp_path / "published")
    model = fakmodels.load(folder, "cpu")
    assert relative_error(model(IDS), theirs(input_ids=IDS).logits) <= LIMIT

    with_adapter(model)
    fakmodels.save_adapter(model, tmp_path / "adapter")
    assert relative_error(in_peft(copy.deepcopy(theirs), tmp_path / "adapter"), model(IDS)) <= LIMIT
    if name == "qwen3_5":  # whose text-only class must not take it for an adapter that does nothing
        with pytest.raises(ValueError, match="not found in the base model"):
            in_peft(transformers.AutoModelForCausalLM.from_pretrained(folder), tmp_path / "adapter")
    assert torch.equal(fakmodels.load(tmp_path / "adapter", "cpu")(IDS), model(IDS))
    fakmodels.save(model, tmp_path / "saved")
    assert relative_error(checkpoints.oracle(tmp_path / "saved")(IDS).logits, model(IDS)) <= LIMIT

    adapted = adapted_by_peft(theirs, tmp_path / "theirs")  # its vision tower too
    assert relative_error(fakmodels.load(folder, "cpu", adapter=tmp_path / "theirs")(IDS), adapted) <= LIMIT


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", pytest.param("gemma4_text", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("method", "quantize"), [("full", None), ("lora", "int4")])
def test_training_with_packing_in_bfloat16(name, method, quantize, tiny, tmp_path):
    model = fakmodels.load(tiny(name)[0], "cpu", "bfloat16", quantize)
    rows = [{"prompt": f"What is {n} and {n}?", "completion": f"It is {2 * n}."} for n in range(4)]
    fit(model, rows, tmp_path / "run", method=method, steps=5, batch_size=4, lr=3e-3, packing=True)
    losses = [line["loss"] for line in read_lines(tmp_path / "run" / "metrics.jsonl")]
    assert losses[-1] < losses[0] - 0.3
    assert torch.equal(fakmodels.load(tmp_path / "run", "cpu", "bfloat16", quantize)(IDS), model(IDS))


@pytest.mark.slow
def test_recurrent_layers_compile_without_a_graph_break(tiny):
    torch.compiler.reset()
    model = fakmodels.load(tiny("qwen3_5_text")[0], "cpu")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    ids = IDS[:, :40]
    loss, wanted = compiled(ids, labels=ids), model(ids, labels=ids)
    assert relative_error(loss, wanted) <= 1e-5
    assert max(map(relative_error, gradients(model, loss).values(), gradients(model, wanted).values())) <= LIMIT


def test_fp8_weights_are_refused_by_name(tiny, tmp_path):
    folder = shutil.copytree(tiny("qwen3_5")[0], tmp_path / "fp8")
    name = next(name for name in load_file(folder / "model.safetensors") if "in_proj_qkv" in name)
    checkpoints.edit_tensors(folder, lambda tensors: tensors.update({name: tensors[name].to(torch.float8_e4m3fn)}))
    with pytest.raises(ValueError, match=r"in_proj_qkv\.weight has the unsupported dtype F8_E4M3"):
        fakmodels.load(folder)
    checkpoints.edit_config(folder, quantization_config={"quant_method": "fp8"})
    with pytest.raises(ValueError, match=r"lacks .*in_proj_qkv\.weight_scale_inv"):
        fakmodels.load(folder)


def test_routers_stay_dense_and_get_no_adapter(tiny):
    model = fakmodels.add_lora(fakmodels.load(tiny("qwen3_5_moe_text")[0], "cpu", quantize="int8"))
    matrices = list(named_matrices(model.model.layers[0]))
    dense = {path for path, module, name in matrices if not isinstance(module.matrix(name), ops.Packed)}
    plain = {path for path, module, name in matrices if not module.adapter(name)}
    assert dense == plain == {"mlp.gate", "mlp.shared_expert_gate"}


def test_a_saved_spec_of_an_unknown_kind_is_refused(tiny, tmp_path):
    fakmodels.save(fakmodels.load(tiny("granite")[0], "cpu", quantize="int8"), tmp_path)
    spec = json.loads((tmp_path / "config.json").read_text())["spec"]
    spec["layers"][1]["kind"] = "Basalt"
    with pytest.raises(ValueError, match=r"spec\.layers\.1 is of the unknown kind 'Basalt'"):
        fakmodels.load(checkpoints.edit_config(tmp_path, spec=spec))


def test_a_users_family_takes_precedence(tiny, monkeypatch):
    monkeypatch.setattr(family, "_FAMILIES", dict(family._FAMILIES))

    class Mine(fakmodels.Mistral):
        model_types = ("mistral",)

    assert type(fakmodels.load(tiny("mistral")[0])) is Mine


@torch.no_grad()
def test_a_cache_refuses_to_carry_a_short_text_into_longrope(tiny):
    model = fakmodels.load(tiny("phi3:longrope")[0], "cpu")
    cache = model.new_cache(2)
    model(IDS[:, :32], cache=cache)
    with pytest.raises(ValueError, match="more than 32 tokens"):
        model(IDS[:, 32:33], cache=cache)


@torch.no_grad()
def test_a_long_text_whose_pass_failed_leaves_a_cache_fit_for_a_short_one(tiny):
    model = fakmodels.load(tiny("phi3:longrope")[0], "cpu")
    ids = torch.arange(40)[None]
    cache = model.new_cache()
    with model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(ids, cache=cache)
    assert relative_error(model(ids[:, :20], cache=cache), model(ids[:, :20])) < 1e-4
