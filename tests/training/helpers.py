import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import fakmodels
from fakmodels.cli import main
from fakmodels.data import Example
from fakmodels.layers.lora import LoRA
from fakmodels.training.train_step import TrainStep
from tests import checkpoints
from tests.flags import overridden

ROOT = Path(__file__).parents[2]
IDS = torch.randint(1, 400, (2, 19), generator=torch.Generator().manual_seed(3))


def examples(*labelled, prompt=3, seed=0):
    """One example for each count of labelled tokens."""
    draw = random.Random(seed)
    rows = [[draw.randrange(1, 400) for _ in range(prompt + count)] for count in labelled]
    return [Example(ids, [-100] * prompt + ids[prompt:]) for ids in rows]


def load(folder, **options):
    return fakmodels.load(folder, device="cpu", **options)


def adapted(folder, *, std=0.05, quantize=None, **options):
    """With an adapter large enough to move the output."""
    torch.manual_seed(2)
    model = fakmodels.add_lora(load(folder, quantize=quantize), **{"rank": 4, "alpha": 32} | options)
    for module in model.modules():
        if isinstance(module, LoRA):
            module.b.data.normal_(0, std)
    return model


def fit(model, data, output=None, *, resume=False, overwrite=False, **settings):
    recipe = fakmodels.Recipe(**{"eval_fraction": 0.0} | settings)
    return fakmodels.train(model, data, output, recipe, resume=resume, overwrite=overwrite, progress=False)


def train_once(model, output=None, method="lora", **options):
    """One step on one row of text."""
    rows = iter([{"prompt": "Hi", "completion": "Ahoy"}])
    return fakmodels.train(model, rows, output, fakmodels.Recipe(steps=1, method=method), progress=False, **options)


def during_step(monkeypatch, step, action):
    original = TrainStep.take

    def take(self, *arguments):
        if self.optimizer.steps_taken + 1 == step:
            action()
        return original(self, *arguments)

    monkeypatch.setattr(TrainStep, "take", take)


def trained(model):
    return {name: each.detach().clone() for name, each in model.named_parameters() if each.requires_grad}


def write_mxfp4(folder, **changes):
    """A gpt-oss checkpoint whose experts are random MXFP4 blocks."""
    checkpoints.write(folder, "gpt_oss", **checkpoints.BLOCKS_OF_32 | changes)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_rows(path, count):
    rows = [{"prompt": f"What is {n} and {n}?", "completion": f"It is {2 * n}{'!' * (n % 7)}"} for n in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path, without=("seconds",)):
    lines = map(json.loads, path.read_text().splitlines())
    return [{key: value for key, value in line.items() if key not in without} for line in lines]


def start(*flags, processes=1, program="train.py", **options):
    """train.py in a process of its own, or several under `accelerate launch`."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable]
    if processes > 1:
        if sys.platform == "win32":
            pytest.skip("the name of the loopback interface is known only on Linux and macOS")
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment |= {"ACCELERATE_USE_CPU": "1", "GLOO_SOCKET_IFNAME": loopback}
        command += ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", str(processes)]
        command += ["--main_process_port", str(_free_port())]
    command += [str(ROOT / program), *overridden("--device", "cpu", *flags)]
    return subprocess.Popen(command, env=environment, text=True, **{"stderr": subprocess.PIPE} | options)


def finish(process, status=0):
    try:
        errors = process.communicate(timeout=300)[1]
    finally:
        process.kill()
    assert process.returncode == status, errors
    return errors


def _free_port():
    import socket

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_here(*flags, status=0):
    assert main(overridden("train", *flags)) == status
