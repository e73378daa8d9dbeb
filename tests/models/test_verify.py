"""`fakmodels verify` passes right models in every mode, and names the layer of a wrong one."""

from dataclasses import replace

import pytest
import torch
from fakmodels.ops.attention.scoring import Scoring

import fakmodels
from fakmodels import ops
from fakmodels.checkpoint.sources.catalog import CONFIGS
from fakmodels.cli import main
from fakmodels.layers.lora import LoRA
from fakmodels.layers.matrices import named_matrices
from fakmodels.verification import verify
from tests import checkpoints
from tests.checkpoints import BLOCKS_OF_32, FAMILIES
from tests.devices.cases import pack_and_adapt, tiny

IDS = list(range(3, 400, 12))


def departures(model, ids=IDS, **options):
    """For each run that was made, the stages that disagree."""
    runs = verify(model, ids, **options)
    return {name: [s.name for s in run if not s.agrees] for name, run in runs.items() if not isinstance(run, str)}


OURS = {"whole text": [], "cached": [], "replayed step": [], "gradients": []}
ALL = OURS | {"transformers": []}


@pytest.mark.parametrize(
    ("family", "dtype"), [*((family, "float32") for family in FAMILIES), ("gemma", "bfloat16"), ("gpt_oss", "float16")]
)
def test_every_family_passes(family, dtype, checkpoint, backend, device):
    assert departures(fakmodels.load(checkpoint(family), device, dtype)) == ALL


@pytest.mark.parametrize(("family", "quantize"), [("qwen3_moe", "int8"), ("mxfp4", "int4"), ("mxfp4", None)])
def test_packed_weights_and_adapters_pass(family, quantize, tmp_path, backend, device):
    if family == "mxfp4":
        checkpoints.write_mxfp4(tmp_path)
    else:
        checkpoints.write(tmp_path, family, **BLOCKS_OF_32, moe_intermediate_size=64)
    model = fakmodels.load(tmp_path, device, quantize=quantize)
    assert departures(model) == (OURS if quantize else ALL)
    for _, module, name in list(named_matrices(model))[1:]:
        *stack, outputs, inputs = module.matrix(name).shape
        module.adapt(
            name, LoRA(torch.randn(*stack, 2, inputs) / 5, torch.randn(*stack, outputs, 2) / 5, 0.7).to(device)
        )
    assert departures(model) == OURS


@pytest.mark.parametrize("residual", ["post", "parallel"])
def test_layouts_that_transformers_lacks_pass(residual, tmp_path):
    text = (CONFIGS / "tiny-qwen3-moe.toml").read_text() + f"[changes]\nresidual = '{residual}'"
    (tmp_path / "model.toml").write_text(text)
    assert departures(fakmodels.build(tmp_path / "model.toml"), list(range(300))) == OURS


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe", "gpt_oss"])
def test_16_bit_activations_pass(family, dtype, checkpoint):
    """As on a GPU: the stream, and so every op after it, is 16-bit."""
    model = fakmodels.load(checkpoint(family), "cpu", dtype)
    model.model.layers[0].register_forward_pre_hook(lambda layer, inputs: (inputs[0].to(dtype), *inputs[1:]))
    assert departures(model, transformers=False) == OURS


def test_near_tied_experts_are_no_mismatch(checkpoint, backend, device):
    """Routers whose rows differ by a rounding error: the runs choose other experts than the reference would."""
    model = fakmodels.load(checkpoint("qwen3_moe"), device)
    for index in (0, 2):
        router = model.model.layers[index].mlp.gate.weight.data
        router.copy_(router[:1] + 1e-7 * router)
    assert departures(model, transformers=False) == OURS


def spoil(monkeypatch, model, kernel, fault, layer):
    """Make a kernel of the back end in use wrong, but only while this layer runs."""
    owner, running = type(ops.backends.select(model.device, model.dtype)), []
    right = getattr(owner, kernel)
    model.model.layers[layer].register_forward_pre_hook(lambda *_: running.append(True))
    model.model.layers[layer].register_forward_hook(lambda *_: running.clear())
    monkeypatch.setattr(owner, kernel, lambda *a, **k: fault(right, *a, **k) if running else right(*a, **k))


def narrower_window(right, *arguments, **options):
    def narrowed(x):
        if hasattr(x, "scoring"):
            return x._replace(scoring=narrowed(x.scoring))
        return x._replace(window=7) if isinstance(x, Scoring) else x

    return right(*map(narrowed, arguments), **options)


def next_experts(right, backend, logits, k, renormalize):
    weights, experts = right(backend, logits, k, renormalize)
    return weights, (experts + 1) % logits.shape[1]


@pytest.mark.parametrize(
    ("kernel", "fault", "layer", "runs"),
    [
        ("gate", lambda right, *a: right(*a) * 1.002, 1, ["whole text", "cached"]),
        ("rotate", lambda right, backend, x, cos, sin: right(backend, x, cos, -sin), 0, ["whole text", "cached"]),
        ("route", next_experts, 1, ["whole text", "cached"]),
        ("attention", narrower_window, 0, ["whole text"]),
        ("cached_attention", narrower_window, 0, ["cached"]),
    ],
)
def test_a_wrong_kernel_is_traced_to_its_layer(kernel, fault, layer, runs, checkpoint, monkeypatch, backend, device):
    model = fakmodels.load(checkpoint("gpt_oss"), device)
    spoil(monkeypatch, model, kernel, fault, layer)
    found = departures(model)
    assert set(found.pop("gradients")) <= {f"layer {layer}"}
    assert found | {"gradients": []} == ALL | {run: [f"layer {layer}"] for run in runs}


def spoil_results(monkeypatch, model, kernel, fault):
    owner = type(ops.backends.select(model.device, model.dtype))
    right = getattr(owner, kernel)
    monkeypatch.setattr(owner, kernel, lambda *arguments, **options: fault(right(*arguments, **options)))


@pytest.mark.parametrize(
    ("kernel", "fault", "stages"),
    [
        ("scatter_rows", lambda grad: grad * 1.002, ["embedding"]),
        ("attention_backward", lambda grads: (grads[0] * 1.002, *grads[1:]), ["layer 0", "layer 1"]),
        ("outer", lambda grad: grad.mul_(torch.nan), ["layer 0", "layer 1", "loss"]),
    ],
)
def test_a_wrong_backward_pass_is_traced_to_its_stages(kernel, fault, stages, monkeypatch, backend, device):
    model = tiny("tiny-llama", device)
    spoil_results(monkeypatch, model, kernel, fault)
    assert departures(model, transformers=False) == OURS | {"gradients": stages}
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_wrong_gradient_shows_through_the_rounding_of_packed_weights(monkeypatch):
    model = pack_and_adapt(tiny("tiny-llama"), "int4")
    assert departures(model, transformers=False, precision="fast") == OURS
    spoil_results(monkeypatch, model, "gate_backward", lambda grads: (grads[0], grads[1] * 1.3))
    assert departures(model, transformers=False, precision="fast") == OURS | {"gradients": ["layer 0", "layer 1"]}


def test_the_command_fails_if_the_guard_turned_a_kernel_off(checkpoint, capsys):
    backend = ops.backends.Graphed(torch.device("cpu"))
    backend.guard.note("gate", "Triton's gate gives wrong values.")
    with ops.backends.as_chosen(backend):
        assert main(["verify", "--model", str(checkpoint("llama")), "--tokens", "32", "--no-transformers"]) == 1
    assert capsys.readouterr().out.endswith("turned off. Triton's gate gives wrong values.\n")


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("weights", ["bfloat16", "int4", "mxfp4"])
def test_each_precision_passes(weights, precision, tmp_path):
    if weights == "mxfp4":
        checkpoints.write_mxfp4(tmp_path)
    else:
        checkpoints.write(tmp_path, "qwen3", dtype=torch.bfloat16, **BLOCKS_OF_32)
    model = fakmodels.load(tmp_path, "cpu", quantize="int4" if weights == "int4" else None)
    assert departures(model, transformers=False, precision=precision) == OURS


def test_rounding_that_the_precision_does_not_permit_is_a_mismatch(checkpoint, monkeypatch):
    model = fakmodels.load(checkpoint("qwen3"), "cpu", "bfloat16")
    spoil(monkeypatch, model, "gate", lambda right, *arguments: right(*arguments).bfloat16().float(), layer=1)
    assert departures(model, transformers=False, precision="fast") == OURS
    with ops.precision("exact"):
        assert departures(model, transformers=False)["whole text"] == ["layer 1"]


def test_a_replay_that_does_nothing_is_caught(checkpoint, monkeypatch):
    owner = type(ops.backends.select(torch.device("cpu"), torch.float32))
    monkeypatch.setattr(owner, "capture", lambda self, step, shared: step().clone)
    model = fakmodels.load(checkpoint("llama"), "cpu")
    assert departures(model, transformers=False) == OURS | {"replayed step": ["logits"]}


def test_a_misread_config_shows_against_transformers(checkpoint, monkeypatch):
    read = fakmodels.Llama.read_config
    monkeypatch.setattr(fakmodels.Llama, "read_config", lambda config: replace(read(config), logit_softcap=9.0))
    assert departures(fakmodels.load(checkpoint("llama"), "cpu")) == ALL | {"transformers": ["logits"]}


def test_the_command_names_the_layer_and_fails(checkpoint, monkeypatch, capsys):
    arguments = ["verify", "--model", str(checkpoint("qwen3_moe")), "--device", "cpu", "--tokens", "40"]
    assert main(arguments) == 0
    assert capsys.readouterr().out.count(" ok\n") == 5
    owner = type(ops.backends.select(torch.device("cpu"), torch.float32))
    gate = owner.gate  # wrong only at the width of layer 1, the dense one
    monkeypatch.setattr(owner, "gate", lambda self, g, *a: gate(self, g, *a) * (torch.nan if g.shape[1] == 101 else 1))
    assert main(arguments) == 1
    assert "The first stage that departs from the reference is layer 1 (whole text)" in capsys.readouterr().out


def test_transformers_is_skipped_with_a_reason(copy_of, monkeypatch, capsys):
    folder = copy_of("gemma2")
    (folder / "tokenizer.json").unlink()
    checkpoints.edit_config(folder, sliding_window=200)
    monkeypatch.setattr("fakmodels.verification.traces.free_memory", lambda device: 0)
    assert main(["verify", "--model", str(folder), "--tokens", "32"]) == 0
    out = capsys.readouterr().out
    assert "skipped: it needs" in out and "--tokens 232 would test" in out


@pytest.mark.parametrize(
    "options",
    [pytest.param([], marks=pytest.mark.release), pytest.param(["--quantize", "int4"], marks=pytest.mark.slow)],
    ids=str,
)
def test_smollm2_passes(options, smollm2, device, capsys):
    assert main(["verify", "--model", smollm2, "--device", str(device), "--tokens", "32", *options]) == 0
    assert capsys.readouterr().out.count(" ok\n") == (4 if options else 5)
