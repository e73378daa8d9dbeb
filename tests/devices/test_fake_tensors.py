"""Each family on fake tensors of a device that is not the CPU.

They hold no data, so a tensor left on the CPU is an error, and so is anything that would make the host wait for one.
"""

from pathlib import Path
from unittest import mock

import pytest
import torch
import torchgen
import yaml
from fakmodels.ops.backends.portable import fused
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fakmodels
from fakmodels import ops
from tests.devices.cases import CASES, FAMILIES, loss_and_gradients, pack_and_adapt, results, tiny


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.dtypes = set(), set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        if operator.namespace == "aten":
            self.names.add(operator.name().removeprefix("aten::"))
            self.dtypes |= {x.dtype for x in tree_leaves((arguments, options, result)) if isinstance(x, torch.Tensor)}
        return result


def train_and_decode(model, packed=True):
    ids = torch.zeros(2, 20, dtype=torch.long, device=model.device)
    positions = torch.arange(20, device=model.device).repeat(2, 1)
    layout = {"position_ids": positions} if packed else {"attention_mask": positions > 2}
    outputs = loss_and_gradients(model, ids, router_loss_weight=0.1, **layout)
    with torch.no_grad():
        cache = model.new_cache(2)
        outputs += [model(ids, cache=cache), model(ids[:, :1], cache=cache)]
    return outputs


def on_fake_tensors(family, format=None, packed=True):
    model = fakmodels.build(family, device="meta", dtype=torch.bfloat16)
    model = pack_and_adapt(model, format) if format else model
    with FakeTensorMode() as mode:
        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                tensors.update({name: mode.from_tensor(x) for name, x in tensors.items() if x is not None})
        return train_and_decode(model, packed)


@pytest.mark.parametrize("format", [None, pytest.param("int4", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_forward_backward_and_decoding_stay_on_the_device(family, format):
    outputs = on_fake_tensors(family, format)
    assert all(x.is_meta for x in outputs)
    assert outputs[-1].shape == (2, 1, 512) and outputs[-1].dtype == torch.bfloat16


def test_torchs_cuda_attention_operators_accept_our_arguments():
    with mock.patch.object(fused, "has_kernels", lambda q: True), Operators() as seen:
        model = fakmodels.build("tiny-gpt-oss", device="meta", dtype=torch.bfloat16)
        train_and_decode(model, packed=False)
        loss_and_gradients(model, torch.zeros(2, 20, dtype=torch.long, device="meta"))
    assert len([name for name in seen.names if "attention" in name]) == 4


def test_a_stray_cpu_tensor_is_caught():
    def rope_table(self, positions, frequencies, amplitude, growth, period, dtype):
        return torch.ones(2, *positions.shape, len(frequencies)).mul(frequencies).unbind()

    with mock.patch.object(ops.backends.Backend, "rope_table", rope_table), pytest.raises(RuntimeError, match="device"):
        on_fake_tensors("tiny-llama")


@pytest.fixture(scope="module")
def runs_on_mps():
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    functions = {f["func"].split("(")[0]: f for f in yaml.load(path.read_text("utf-8"), yaml.CSafeLoader)}

    def runs(name):
        function = functions[name]
        keys = {key for keys in function.get("dispatch", {}) for key in keys.split(", ")}
        if "MPS" in keys or any(key.startswith("Composite") and "Nested" not in key for key in keys):
            return True
        return runs(function["structured_delegate"]) if "structured_delegate" in function else not keys

    return runs


def test_the_portable_path_has_no_float64_and_no_operator_that_mps_lacks(runs_on_mps):
    """Meta tensors take the paths of a device. CPU ones add the checks on data, which meta ones skip."""
    seen = Operators()
    with ops.use_backend("portable"):
        for family in FAMILIES:
            model = fakmodels.build(family, device="meta", dtype=torch.bfloat16)
            with seen:
                train_and_decode(model, packed=family != "tiny-gemma")
        for name, (call, draw) in CASES.items():
            for device in ["cpu"] if name == "moe on lists" else ["cpu", "meta"]:  # a list is split on the host
                arguments = draw(7)
                with seen:
                    results(call, arguments, device, torch.bfloat16)
        model = tiny("tiny-gpt-oss")
        with seen:
            train_and_decode(pack_and_adapt(model, "int4"))
    assert len(seen.names) > 80 and torch.float64 not in seen.dtypes
    assert [name for name in sorted(seen.names) if not runs_on_mps(name)] == []
    assert not runs_on_mps("_flash_attention_forward")
