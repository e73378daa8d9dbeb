"""How a module stores its matrices, each of which may be packed and may carry a LoRA pair."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import Tensor, nn

from .. import ops
from .division import Cut
from .lora import LoRA
from .torch_internals import hooks_of

INIT_STD = 0.02


class Matrices(nn.Module):
    """A dense matrix `name` is a parameter of that name, and a packed one the buffers `name_blocks` and `name_scales`.

    GGUF's types have no `name_scales`, and `packed_formats` names them. A matrix's LoRA pair, if it has one, is the
    submodule `name_lora`.
    """

    matrix_names: ClassVar[tuple[str, ...]] = ("weight",)
    float32_buffers: ClassVar[tuple[str, ...]] = ()  # neither loading nor saving narrows these
    inputs_first = False  # dense matrices are stored [..., in, out]
    is_router = False  # a router is never quantised, as its errors change what runs, and adapted only when named
    stays_mapped = False  # a table of which a pass reads a few rows: loading neither quantises nor converts it
    packed_formats: Mapping[str, str] = {}  # by the matrix's name
    banked: Mapping[str, ops.Banked] = {}  # likewise, in the variant that an engine runs for many adapters
    cuts: Mapping[str, Cut] = {}  # likewise, where this process holds only a slice

    def matrix(self, name: str = "weight") -> Tensor | ops.Packed:
        """[..., out, in], however it is stored."""
        if f"{name}_blocks" in self._buffers:
            format = self.packed_formats.get(name, "")
            return ops.Packed(getattr(self, f"{name}_blocks"), getattr(self, f"{name}_scales"), format=format)
        return getattr(self, name).mT if self.inputs_first else getattr(self, name)

    @torch.no_grad()
    def merged(self, name: str = "weight") -> Iterator[Tensor]:
        """The dense [out, in] with any adapter added in float32; for a stack, each expert's in turn."""
        matrix = self.matrix(name)
        lora = self.adapter(name)
        for index in range(matrix.shape[0]) if len(matrix.shape) == 3 else [slice(None)]:
            part = matrix[index]
            dense = part.unpack() if isinstance(part, ops.Packed) else part
            yield dense if lora is None else dense + lora.scale * lora.b[index].float() @ lora.a[index].float()

    def pack(self, name: str, packed: ops.Packed) -> None:
        if name in self._parameters:
            delattr(self, name)
        self.register_buffer(f"{name}_blocks", packed.blocks)
        self.register_buffer(f"{name}_scales", packed.scales)
        self.packed_formats = {**self.packed_formats, name: packed.format}

    def expert_tensors(self, path: str, name: str) -> list[str]:
        """The tensors that make up a stack, in order, where a checkpoint may keep each expert's apart."""
        return []

    def bias_of(self, name: str = "weight") -> Tensor | None:
        return getattr(self, "bias", None)

    def adapter(self, name: str = "weight") -> LoRA | None:
        return getattr(self, f"{name}_lora") if f"{name}_lora" in self._modules else None

    def adapt(self, name: str, lora: LoRA) -> None:
        self.add_module(f"{name}_lora", lora.train(self.training))

    def as_weight(self, name: str, bias: Tensor | None) -> ops.Weight:
        return ops.Weight(self.matrix(name), bias=bias, lora=self.pair(name), banked=self.banked.get(name))

    def pair(self, name: str) -> tuple[Tensor, Tensor, float] | None:
        """A, B and the scale, for an op that reads them in place of calling the adapter."""
        lora = self.adapter(name)
        if lora is not None and any(hooks_of(lora)):
            owner = type(self).__name__
            raise ValueError(f"{name}_lora is never called, and so cannot have a hook: hook the {owner} that holds it")
        return None if lora is None else (lora.a, lora.b, lora.scale)

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            if not parameter.is_meta:  # drawing on the meta device costs a second of imports
                nn.init.normal_(parameter, std=INIT_STD if name in self.matrix_names else 0.0)


def named_matrices(model: nn.Module) -> Iterator[tuple[str, Matrices, str]]:
    """Each matrix of a model: its module's path, the module, and its name there."""
    for path, module in model.named_modules():
        if isinstance(module, Matrices):
            for name in module.matrix_names:
                yield path, module, name


def mapped_tables(model: nn.Module, device: torch.device) -> dict[str, Tensor | ops.Packed]:
    """By name, the matrices that stay in their file's mapping, if the model is on this device."""
    matrices = {f"{path}.{name}": each.matrix(name) for path, each, name in named_matrices(model) if each.stays_mapped}
    place = placement(model, device)
    return {name: each for name, each in matrices.items() if place(name).type == "cpu"}


def host_modules(model: nn.Module) -> dict[str, nn.Module]:
    """By path, those that say `stays_on_host`. All that they hold is on the CPU, whatever the model's device."""
    return {path: module for path, module in model.named_modules() if getattr(module, "stays_on_host", False)}


@contextmanager
def without_frozen_host_modules(model: nn.Module) -> Iterator[None]:
    """Hides them from what would move, convert or exchange all of a model's tensors, as FSDP and DDP do."""
    hidden = {
        path: module
        for path, module in host_modules(model).items()
        if not any(weight.requires_grad for weight in module.parameters())
    }
    for path in hidden:
        model.set_submodule(path, nn.Identity())
    try:
        yield
    finally:
        for path, module in hidden.items():
            model.set_submodule(path, module)


def placement(model: nn.Module, device: torch.device) -> Callable[[str], torch.device]:
    """From a tensor's name to where it lies, if the model is on this device."""
    hosted = tuple(f"{path}." for path in host_modules(model))
    return lambda name: ops.host_of(device) if name.startswith(hosted) else device


def float32_names(model: nn.Module) -> set[str]:
    """Of the buffers that stay in float32, whatever the model's dtype."""
    return {f"{path}.{name}" for path, module, _ in named_matrices(model) for name in module.float32_buffers}
