"""Loading a model for one of several processes, which keeps only its own part of each matrix.

The loader reads, converts and quantises one matrix at a time, as it always does, and then `Sharding.cut` keeps a run of
its values. So every format is split alike, and a process never holds more than its parts and one matrix. In the model,
a stand-in on the meta device takes the matrix's place, with its shape and dtype. Such a model can be described, given
an adapter and saved as one, but runs only as training/fsdp.py wraps it. Norms and biases stay whole.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn

from ..decoder import Decoder
from ..layers.matrices import Matrices
from ..utils.devices import trim_heap

WORD = torch.float32  # as which FSDP moves frozen values: it takes only floats, and narrower ones may lose a NaN's bits


class Part(NamedTuple):
    """A run of a flattened tensor. Those of all processes are equally long, as the last are padded with zeros."""

    values: Tensor
    start: int


@dataclass(frozen=True)
class Sharding:
    """Which process this is. Matrices that will be trained are cut between rows, where FSDP cuts their gradients."""

    index: int
    count: int
    device: torch.device  # for its parts
    is_trained: bool = False

    def cut(self, model: Decoder, path: str) -> None:
        """Put stand-ins for the matrices that this module has so far. Those that an adapter brought stay whole."""
        module = model.get_submodule(path)
        for name, tensor in self.tensors_of(module):
            if not tensor.is_meta and f"{path}.{name}" not in model.origin.adapter_tensors:
                stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                if isinstance(tensor, nn.Parameter):
                    stand_in = nn.Parameter(stand_in, tensor.requires_grad)
                vars(stand_in)["part"] = self.part_of(tensor)
                setattr(module, name, stand_in)
        trim_heap()  # or the holes that whole matrices leave between the parts would stay with the process

    def tensors_of(self, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Those of its own that are split. A pass reads so few rows of a mapped table that it is not gathered."""
        if isinstance(module, Matrices) and (self.is_trained or not module.stays_mapped):
            own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            yield from ((name, tensor) for name, tensor in own if tensor.dim() > 1 and not name.endswith("bias"))

    def part_of(self, tensor: Tensor) -> Part:
        """A stand-in's, or a copy out of a whole tensor."""
        if is_stand_in(tensor):
            return vars(tensor)["part"]
        unit = tensor.shape[1:].numel() if self.is_trained else WORD.itemsize
        length = math.ceil(tensor.numel() / (unit * self.count)) * unit
        start = self.index * length
        own = tensor.detach().flatten()[start : start + length]
        return Part(torch.cat([own, own.new_zeros(length - len(own))]).to(self.device), start)


def is_stand_in(tensor: Tensor) -> bool:
    return "part" in vars(tensor)


def bytes_at(tensor: Tensor, places: Tensor) -> bytes:
    """Of the values at these places of the flattened tensor. For a stand-in, every process must ask."""
    if not is_stand_in(tensor):
        found = tensor.detach().flatten()[places.to(tensor.device)].view(torch.uint8)
    else:
        values, start = vars(tensor)["part"]
        places = places.to(values.device) - start
        nearest = places.clamp(0, len(values) - 1)
        found = values[nearest].masked_fill(nearest != places, 0).view(torch.uint8)
        distributed.all_reduce(found)  # each value is zero in all processes but one
    return found.cpu().numpy().tobytes()
