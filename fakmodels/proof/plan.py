"""What a trial runs: one layer of each kind that a model has, with its real widths, heads, dtype and formats."""

import dataclasses
import hashlib
import math
import re
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..layers.matrices import named_matrices
from ..spec import AttentionSpec, MoESpec, Spec, SpecPart

Use = Literal["generation", "training"]
# These sizes change no kernel's code. The trial must fit beside the model, and its texts must outgrow the window.
_LARGEST = {"vocab_size": 20_000, "input_vocab_size": 20_000, "inner": 2048, "window": 256}
_FEW_EXPERTS = 8
_SAMPLE_ROWS = 61  # a prime, so that their repeats line up with no tile


class Sample(NamedTuple):
    """A few rows of a packed matrix, flattened. Repeated, they make a valid matrix of any shape in any format."""

    format: str
    stored: list[Tensor]


class Plan(NamedTuple):
    use: Use
    device: torch.device
    spec: Spec
    dtype: torch.dtype
    autocast: torch.dtype | None
    packed: dict[str, Sample]  # by `role`
    tokens: int = 512  # in a prompt, and in each row of a batch

    @property
    def key(self) -> str:
        """Models that share it share their result."""
        formats = {role: sample.format for role, sample in self.packed.items()}
        described = repr((self.use, self.spec, self.dtype, self.autocast, formats))
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    @property
    def title(self) -> str:
        weights = [str(self.dtype), *sorted({sample.format for sample in self.packed.values()})]
        autocast = f" under {self.autocast} autocast" if self.autocast else ""
        return f"{self.use} at width {self.spec.width} in {', '.join(weights)}{autocast}".replace("torch.", "")


def plan_for(model: Any, use: Use) -> Plan:
    weight = next(each for name, each in model.named_parameters() if "lora" not in name)
    device = weight.device
    is_autocast = not weight.is_meta and torch.is_autocast_enabled(device.type)
    autocast = torch.get_autocast_dtype(device.type) if is_autocast else None
    matrices = {role(path, name): module.matrix(name) for path, module, name in named_matrices(model)}
    packed = {name: _sample(matrix) for name, matrix in matrices.items() if isinstance(matrix, ops.Packed)}
    layers = tuple(dict.fromkeys(map(_shrunk, model.spec.layers)))
    spec = _shrunk(dataclasses.replace(model.spec, layers=layers, padding_idx=None))
    return Plan(use, device, spec, weight.dtype, autocast, packed)


def role(path: str, name: str) -> str:
    """A matrix's name, without the number of its layer or any wrapper of PEFT's."""
    return re.sub(r"\.(\d+|base_layer)(?=\.)", "", f"{path}.{name}")


def _shrunk(part: Any) -> Any:
    changes: dict[str, Any] = {}
    for name, value in vars(part).items():
        if isinstance(value, SpecPart):
            changes[name] = _shrunk(value)
        elif name in _LARGEST and value is not None:
            changes[name] = min(value, _LARGEST[name])
    if isinstance(part, AttentionSpec):  # beside random weights, another scale would magnify or hide any error
        changes["scale"] = None
    if isinstance(part, MoESpec):
        changes["experts"] = min(part.experts, max(_FEW_EXPERTS, 2 * part.k))
    return dataclasses.replace(part, **changes)


def _sample(matrix: ops.Packed) -> Sample:
    rows = math.prod(matrix.shape[:-1])
    first_rows = [each.flatten()[: each.numel() // rows * _SAMPLE_ROWS] for each in tensors_of(matrix)]
    return Sample(matrix.format, [each.to("cpu", copy=True) for each in first_rows])


def tensors_of(matrix: ops.Packed) -> list[Tensor]:
    return [each for each in (matrix.blocks, matrix.scales) if each is not None]
