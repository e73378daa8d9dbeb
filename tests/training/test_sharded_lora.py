"""An adapter on a base that is split between processes, and the loading that never holds all of one."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed

import fakmodels
from fakmodels.checkpoint.architecture import read_config_file
from fakmodels.checkpoint.building import random_model
from fakmodels.checkpoint.sharding import Sharding, is_stand_in
from fakmodels.training.memory import estimate
from fakmodels.training.run import ModelSource, run_training
from tests import checkpoints
from tests.devices.cases import tiny
from tests.flags import overridden
from tests.gguf.helpers import exported, write_model
from tests.training.helpers import examples, finish, fit, load, run_here, start, trained, write_rows
from tests.training.test_processes import assert_identical, assert_same_run
from tests.training.test_stored import DATA, SETTINGS, STORED

CPU = torch.device("cpu")
IMPORTED = sorted(path.parent for path in (Path(__file__).parents[1] / "data/quantized").glob("*/config.json"))
TIED = checkpoints.BLOCKS_OF_32 | {"tie_word_embeddings": True}


@pytest.fixture
def group_of_one(device, monkeypatch):
    """FSDP then gathers and frees as it does among several."""
    if device.type == "mps" or sys.platform != "linux":
        pytest.skip("needs gloo or NCCL on Linux's loopback interface")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def fit_sharded(folder, device, data, loading, **settings):
    """Loaded as the command does it."""
    loaded = []

    def load_parts(sharding):
        loaded.append(fakmodels.load(folder, device, sharding=sharding, **loading))
        return loaded[0]

    source = ModelSource(fakmodels.build(folder, device="meta").spec, device, [], load_parts, None, True)
    recipe = fakmodels.Recipe(shard=True, eval_fraction=0.0, **settings)
    return run_training(source, data, None, recipe, None, progress=False), loaded[0]


def losses(history):
    return [line["loss"] for line in history.metrics]


@pytest.mark.parametrize(
    ("name", "quantize", "dtype", "checkpointing"),
    [
        ("tiny-llama", "int4", "bfloat16", "off"),
        ("tiny-gemma", "fp8", "bfloat16", "on"),
        ("tiny-gpt-oss", "int8", "float32", "off"),
        ("tiny-llama", None, "bfloat16", "on"),
    ],
)
def test_a_step_on_a_sharded_base_is_that_on_a_whole_one(
    group_of_one, device, tmp_path, name, quantize, dtype, checkpointing
):
    """A GPU pads the whole one's passes for its graphs, and so rounds in another way."""
    fakmodels.save(tiny(name), tmp_path)
    loading = {"quantize": quantize, "dtype": dtype}
    settings = {"steps": 3, "lr": 1e-3, "batch_size": 2, "activation_checkpointing": checkpointing}
    data = examples(40, 9, 23, 70)
    expected = fit(fakmodels.load(tmp_path, device, **loading), data, **settings)
    history, model = fit_sharded(tmp_path, device, data, loading, **settings)
    assert all(
        each.is_meta for name, each in model.state_dict().items() if "q_proj.weight" in name and "_lora" not in name
    )
    tolerance = 1e-5 if device.type == "cpu" else 2e-2
    for ours, theirs in zip(history.metrics, expected.metrics, strict=True):
        assert [ours["loss"], ours["grad_norm"]] == pytest.approx([theirs["loss"], theirs["grad_norm"]], rel=tolerance)


def test_a_layer_is_gathered_only_while_it_runs(group_of_one, device, monkeypatch):
    seen, held = [], []
    model = tiny("tiny-llama", device)

    def note(layer, *_):
        seen.append(layer.mlp.up_proj.weight.untyped_storage())
        held.append([storage.size() > 0 for storage in seen])

    for layer in model.model.layers:
        layer.register_forward_pre_hook(note)
    before = model(torch.tensor([[1, 2, 3]], device=device))
    seen.clear()
    held.clear()
    fit(model, examples(9), steps=1, lr=0.0, shard=True)
    assert held[-1] == [False] * (len(model.model.layers) - 1) + [True]
    assert not any(storage.size() for storage in seen)
    assert torch.equal(model(torch.tensor([[1, 2, 3]], device=device)), before)  # a model that came whole stays so


@pytest.mark.parametrize("folder", IMPORTED, ids=lambda folder: folder.name)
def test_the_parts_of_an_imported_folder_make_up_its_tensors(folder):
    whole = load(folder).state_dict()
    states = [load(folder, sharding=Sharding(index, 3, CPU)).state_dict(keep_vars=True) for index in range(3)]
    assert states[0].keys() == whole.keys()
    assert all(is_stand_in(each) for name, each in states[0].items() if name.endswith(("_blocks", "_scales")))
    for name, expected in whole.items():
        if is_stand_in(states[0][name]):
            joined = torch.cat([state[name].part.values for state in states])[: expected.numel()]
            assert torch.equal(joined.view(torch.uint8), expected.flatten().view(torch.uint8))


def test_random_weights_are_drawn_as_in_one_process(checkpoint):
    architecture = read_config_file(checkpoint("qwen3") / "config.json")
    models = []
    for sharding in (None, Sharding(1, 2, CPU, is_trained=True)):
        torch.manual_seed(0)
        models.append(random_model(architecture, sharding=sharding))
    whole, second = models
    assert second.lm_head.weight is second.model.embed_tokens.weight
    for expected, weight in zip(whole.parameters(), second.parameters(), strict=True):
        if expected.dim() == 2:
            own = expected.chunk(2)[1].flatten()
            assert torch.equal(weight.part.values[: len(own)], own)


def test_an_earlier_releases_run_resumes_on_a_sharded_base(group_of_one, device, tmp_path):
    if device.type != "cpu":
        pytest.skip("its losses are a CPU's")
    folder = shutil.copytree(STORED / "lora-run", tmp_path / "run")
    model = load(STORED / "int4", sharding=Sharding(0, 1, CPU))
    history = fit(model, DATA, folder, resume=True, steps=5, shard=True, **SETTINGS)
    expected = json.loads((STORED / "expected.json").read_text())["lora losses"]
    assert losses(history) == pytest.approx(expected, abs=2e-3)
    assert trained(load(STORED / "int4", adapter=folder)).keys() == trained(model).keys()


@pytest.mark.parametrize(
    ("objective", "message"), [("grpo", "grpo cannot be sharded"), ("distill", "rows with no answer cannot be sharded")]
)
def test_sampling_is_refused(checkpoint, tmp_path, capsys, objective, message):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Hi"}\n')
    flags = ["--model", checkpoint("qwen2"), "--data", tmp_path / "rows.jsonl", "--objective", objective]
    flags += ["--teacher", checkpoint("qwen2")] if objective == "distill" else []
    run_here(*flags, "--shard", "--dry-run", status=1)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("method", "bytes_a_weight"), [("lora", 2), ("full", 16 + 2)])
def test_the_estimate_knows_of_the_split(method, bytes_a_weight):
    """A full fine-tune has float32 weights, gradients and moments, and the best step's weights in bfloat16."""
    model = fakmodels.build("qwen3-8b", device="meta", dtype=torch.bfloat16)
    count = sum(each.numel() for each in model.parameters())
    if method == "lora":
        fakmodels.add_lora(model, rank=1)
    recipe = fakmodels.Recipe(method=method, shard=True)
    memory = estimate(model, examples(100), recipe, torch.device("cuda"), processes=4)
    head_gradient = 151936 * 4096 * 6 if method == "full" else 0
    assert memory.weights + memory.training - head_gradient == pytest.approx(count * bytes_a_weight / 4, rel=0.02)
    assert memory.gathered > 2 * 151936 * 4096 * 2
    assert "in each of 4 shards" in str(memory)


def run_shards(folder, runs, processes):
    """Each of the runs, which are lists of flags, after another in the same processes."""
    runs = [overridden(*flags, "--device", "cpu", "--shard") for flags in runs]
    (folder / "runs.json").write_text(json.dumps(runs))
    errors = finish(start("--runs", folder / "runs.json", processes=processes, program="tests/training/shards.py"))
    assert errors.count(f"on {processes} shards") == len(runs)
    assert "UserWarning" not in errors


@pytest.fixture
def usual(tmp_path):
    """Nine rows to train on, so that an epoch's last step leaves some processes with nothing."""
    flags = ["--data", write_rows(tmp_path / "rows.jsonl", 10), "--steps", 4, "--eval-every", 2, "--lr", 1e-3]
    return [*flags, "--rank", 4, "--precision", "exact", "--schedule", "constant", "--warmup", 0, "--device", "cpu"]


def assert_shards_match_one(folder, cases, processes, also=()):
    runs = [[*flags, "--batch-size", 4 // processes, "--output", folder / name] for name, flags in cases.items()]
    run_shards(folder, [*runs, *also], processes)
    for name, flags in cases.items():
        run_here(*flags, "--batch-size", 4, "--output", folder / f"{name}-alone")
        assert_same_run(folder / name, folder / f"{name}-alone")


@pytest.mark.slow
def test_two_shards_match_one_process(checkpoint, tmp_path, usual):
    tied = checkpoints.write(tmp_path / "tied", "qwen2", **TIED)
    experts = write_model(tmp_path / "experts", "qwen3_moe")
    pairs = [{"prompt": f"What is {n}?", "chosen": "Even" + "!" * n, "rejected": f"Odd, {n}"} for n in range(10)]
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in pairs))
    teaching = ["--objective", "distill", "--teacher", tied, "--teacher-quantize", "int8"]
    cases = {
        "int4": ["--model", tied, "--quantize", "int4", "--activation-checkpointing", "on"],
        "gguf": ["--model", exported(experts, tmp_path / "experts.gguf", quantize="q8_0")],
        "dpo": ["--model", tied, "--quantize", "fp8", "--objective", "dpo", "--data", tmp_path / "pairs.jsonl"],
        "distill": ["--model", checkpoint("qwen2"), *teaching],
        "distill-full": ["--model", checkpoint("qwen2"), *teaching, "--method", "full"],
        "scratch": ["--model", tied, "--from-scratch"],
        "further": ["--model", tmp_path / "int4", "--objective", "dpo", "--data", tmp_path / "pairs.jsonl"],
    }
    cases = {name: [*usual, *flags] for name, flags in cases.items()}
    stopped = [*cases["int4"], "--batch-size", 2, "--output", tmp_path / "stopped"]
    assert_shards_match_one(tmp_path, cases, processes=2, also=[[*stopped, "--steps", 2], [*stopped, "--resume"]])
    assert_identical(tmp_path / "stopped", tmp_path / "int4")


@pytest.mark.release
def test_four_shards_resume_exactly_and_match_one_process(tmp_path, usual):
    """Neither the five experts nor the vocabulary divide evenly. Routers are balanced within each pass."""
    flags = [*usual, "--model", checkpoints.write_mxfp4(tmp_path / "base"), "--router-loss-weight", 0.5]
    flags += ["--batch-size", 1, "--targets", "experts,router,q_proj,lm_head", "--eval-data", tmp_path / "one.jsonl"]
    write_rows(tmp_path / "one.jsonl", 1)
    alone = [*flags, "--grad-accum", 4]
    run_here(*alone, "--output", tmp_path / "alone")
    run_here(*alone, "--output", tmp_path / "moved", "--steps", 1)
    runs = [
        [*flags, "--output", tmp_path / "whole"],
        [*flags, "--output", tmp_path / "stopped", "--steps", 2],
        [*flags, "--output", tmp_path / "stopped", "--resume"],
        [*flags, "--output", tmp_path / "moved", "--resume", "--steps", 2],
    ]
    run_shards(tmp_path, runs, processes=4)
    assert_same_run(tmp_path / "whole", tmp_path / "alone")
    assert_identical(tmp_path / "stopped", tmp_path / "whole")
    run_here(*alone, "--output", tmp_path / "moved", "--resume")
    (tmp_path / "moved/held_out.jsonl").write_text((tmp_path / "alone/held_out.jsonl").read_text())  # it has one more
    assert_same_run(tmp_path / "moved", tmp_path / "alone")


def assert_shards_load_little(folder, cases, flags):
    """Each case has a model's flags, and the bytes of its weights. A first run pays for what is imported on the way."""
    (folder / "text.jsonl").write_text('{"text": "Hi there"}\n')
    flags = [
        *flags,
        "--data",
        folder / "text.jsonl",
        "--steps",
        1,
        "--batch-size",
        1,
        "--eval-fraction",
        0,
        "--precision",
        "fast",
    ]
    runs = [[*flags, *loading, "--output", folder / name] for name, (loading, _) in cases.items()]
    run_shards(folder, [[*run, "--overwrite"] for run in (runs[-1], *runs)], processes=2)
    shares = {
        (name, index): int((folder / f"{name}.peak{index}").read_text()) / size
        for name, (_, size) in cases.items()
        for index in range(2)
    }
    print(shares)
    assert all(0.45 < share <= 0.6 for share in shares.values()), shares


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_of_two_shards_peaks_at_60_percent_of_the_weights_in_loading(tmp_path, usual):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 32, "head_dim": 32}
    base = checkpoints.write(tmp_path / "base", "qwen2", **sizes)
    size = (base / "model.safetensors").stat().st_size
    cases = {
        "mapped": (["--model", base], size),
        "converted": (["--model", base, "--dtype", "bfloat16"], size / 2),
        "quantised": (["--model", base, "--quantize", "int8"], size * 34 / 128),
    }
    assert_shards_load_little(tmp_path, cases, usual)


@pytest.mark.release
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_each_of_two_shards_peaks_at_60_percent_of_smollm2_in_loading(smollm2, tmp_path, usual):
    size = (Path(smollm2) / "model.safetensors").stat().st_size
    cases = {"lora": (["--model", smollm2], size), "int8": (["--model", smollm2, "--quantize", "int8"], size * 34 / 64)}
    assert_shards_load_little(tmp_path, cases, usual)


@pytest.mark.release
@pytest.mark.parametrize(
    ("method", "families"),
    [("lora", checkpoints.EVERY_FAMILY), ("full --activation-checkpointing on", ["qwen4_exp_text", "glm_moe_dsa"])],
    ids=["lora", "full"],
)
def test_two_shards_match_one_process_in_each_family(checkpoint, tmp_path, usual, method, families):
    """The full fine-tunes have frozen indexers and buffers of integers."""
    flags = [*usual, "--method", *method.split()]
    cases = {family.replace(":", "-"): [*flags, "--model", checkpoint(family)] for family in families}
    assert_shards_match_one(tmp_path, cases, processes=2)
