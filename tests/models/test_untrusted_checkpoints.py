"""Model folders come from strangers. A bad one gets a quick, short refusal, under a cap on memory and time."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fakmodels
from fakmodels.checkpoint.architecture import config_to_save, read_architecture
from tests.checkpoints import FAMILIES, edit_config, edit_tensors

CAPPED = """
import json, resource, sys, time
from fakmodels import build, load, load_tokenizer
import psutil, torch
def use(folder):
    load_tokenizer(folder).render_chat([{"role": "user", "content": "hi"}])
    load(folder, "cpu")(torch.tensor([[1, 2]]))
use(sys.argv[1])
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for folder in sys.argv[2:]:
    start, outcome = time.process_time(), "accepted"
    try:
        use(folder)
    except (ValueError, OSError) as error:
        outcome = str(error)
    except Exception as error:
        outcome = f"crashed with {type(error).__name__}"
    print(json.dumps([outcome[:1000], time.process_time() - start]))
"""


def config(**changes):
    return lambda folder: edit_config(folder, **changes)


def file(name, content):
    return lambda folder: (folder / name).write_bytes(content() if callable(content) else content.encode())


def index(*names):
    def spoil(folder):
        (folder / "model.safetensors").replace(folder.parent / "outside.safetensors")
        weight_map = {str(number): name.format(folder.parent) for number, name in enumerate(names)}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    return spoil


def header(tensors, padding=0):
    def content():
        text = json.dumps(tensors).encode() + b" " * padding
        return len(text).to_bytes(8, "little") + text

    return file("model.safetensors", content)


def own_spec(edit):
    def spoil(folder):
        saved = json.loads(json.dumps(config_to_save(fakmodels.load(folder, "cpu"), {"int8"})))
        edit(saved["spec"])
        (folder / "config.json").write_text(json.dumps(saved))

    return spoil


HOSTILE = {
    "index up": (index("../outside.safetensors"), "in its own folder"),
    "index absolute": (index("{}/outside.safetensors"), "in its own folder"),
    "index windows": (index("..\\outside.safetensors"), "in its own folder"),
    "index pickle": (index("weights.bin"), "not a safetensors file"),
    "index pattern": (index("*.safetensors"), "not a safetensors file"),
    "index endless": (index(*(f"{n}.safetensors" for n in range(5000))), "more than 1,024"),
    "layers": (config(num_hidden_layers=10**9), "num_hidden_layers must be at most"),
    "width": (config(hidden_size=2**40), "width must be from"),
    "vocabulary": (config(vocab_size=10**30), "vocab_size"),
    "experts": (config(num_local_experts=10**9), "experts must be from"),
    "head": (config(head_dim=2**40), "head_dim must be from"),
    "largest allowed": (
        config(hidden_size=2**20, moe_intermediate_size=2**20, num_local_experts=4096, num_hidden_layers=1024),
        "has shape",
    ),
    "many layers": (config(num_hidden_layers=1024, mlp_only_layers=[9999] * 500_000), "lacks"),
    "long name": (config(model_type="x" * 10**6), "unsupported model_type"),
    "rope size": (own_spec(lambda spec: spec["layers"][0]["attention"]["rope"].update(dim=2**36)), "RoPE"),
    "rope field": (own_spec(lambda spec: spec["layers"][0]["attention"]["rope"].update(later=1)), "later"),
    "spec layers": (own_spec(lambda spec: spec.update(layers=[0] * 1_000_000)), "1,024 layers"),
    "spec fields": (own_spec(lambda spec: spec.update(dict.fromkeys(map(str, range(300_000)), 0))), "spec"),
    "config size": (file("config.json", lambda: b" " * 2**23), "larger than the limit"),
    "config depth": (file("config.json", "[" * 10**6), "cannot read"),
    "config list": (file("config.json", "[]"), "JSON object"),
    "wrong shape": (lambda f: edit_tensors(f, lambda t: t.update({"model.norm.weight": torch.ones(7)})), "has shape"),
    "header length": (file("model.safetensors", lambda: b"\xff" * 64), "model.safetensors"),
    "header lies": (header({"a": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}), "damaged"),
    "header size": (header({}, padding=2**25), "larger than the limit"),
    "empty file": (file("model.safetensors", ""), "damaged"),
    "template objects": (file("chat_template.jinja", "{{ cycler.__init__.__globals__ }}"), "unsafe"),
    "template memory": (file("chat_template.jinja", "{{ 'a' * 10000000000 }}"), "unsafe"),
    "template time": (file("chat_template.jinja", "{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3), "unsafe"),
    "tokenizer": (file("tokenizer.json", "{}"), "tokenizer.json"),
}


@pytest.fixture(scope="module")
def outcomes(checkpoint, tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the caps are Linux's")
    root, clean = tmp_path_factory.mktemp("strangers"), checkpoint("qwen3_moe")
    folders = [shutil.copytree(clean, root / str(number)) for number in range(len(HOSTILE))]
    for folder, (spoil, _) in zip(folders, HOSTILE.values(), strict=True):
        spoil(folder)
    command = [sys.executable, "-c", CAPPED, clean, *folders]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    shutil.rmtree(root)
    return dict(zip(HOSTILE, map(json.loads, run.stdout.splitlines()), strict=False))


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_folder_is_refused(name, outcomes):
    message, seconds = outcomes[name]
    assert HOSTILE[name][1] in message and len(message) < 400 and "\n" not in message
    assert seconds < 15


def test_code_in_a_folder_is_never_run(copy_of):
    folder = edit_config(copy_of("llama"), auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.M"})
    (folder / "custom.py").write_text("raise SystemExit('this ran')")
    assert type(fakmodels.load(folder, "cpu")) is fakmodels.Llama


JUNK = [None, 0, -1, 1.5, 1e300, 2**62, float("nan"), float("inf"), "x", True, [[]], {"x": []}]


def spoilt(value):
    """Copies of a JSON value, each with one part replaced by junk. Of a list, only the first item is visited."""
    yield from JUNK
    keys = value if isinstance(value, dict) else [0] if isinstance(value, list) and value else []
    for key in keys:
        for junk in spoilt(value[key]):
            changed = copy.copy(value)
            changed[key] = junk
            yield changed


@pytest.mark.parametrize(
    ("family", "own"),
    [*((family, False) for family in FAMILIES), pytest.param("gpt_oss", True, marks=pytest.mark.slow)],
)
def test_junk_anywhere_in_a_config_is_refused_when_it_is_read(family, own, checkpoint):
    """Whatever is accepted, and has the shapes of the checkpoint, must then run."""
    model = fakmodels.load(checkpoint(family), "cpu")
    clean = config_to_save(model, {"int8"}) if own else json.loads((checkpoint(family) / "config.json").read_text())
    seen, weights = {model.spec}, model.state_dict()
    for changed in list(spoilt(json.loads(json.dumps(clean))))[len(JUNK) :]:
        try:
            architecture = read_architecture(changed)
        except ValueError:
            continue
        if architecture.spec not in seen:
            seen.add(architecture.spec)
            other = architecture.on_meta()
            if {name: x.shape for name, x in other.state_dict().items()} == {n: x.shape for n, x in weights.items()}:
                other.load_state_dict(weights, assign=True)
                assert other(torch.tensor([[1, 2]])).shape == (1, 2, 419)
    assert len(seen) > 5
