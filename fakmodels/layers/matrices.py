"""Modules that hold matrices, each of which may be packed and may carry a LoRA pair."""

import math
from collections.abc import Callable, Iterator
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from .. import ops

INIT_STD = 0.02


class LoRA(nn.Module):
    """The update scale * b @ a, where a is [rank, in] and b is [out, rank], or stacks of those."""

    def __init__(self, a: Tensor, b: Tensor, scale: float, dropout: float = 0.0) -> None:
        super().__init__()
        self.a, self.b = nn.Parameter(a), nn.Parameter(b)
        self.scale, self.dropout = scale, dropout

    def extra_repr(self) -> str:
        return f"rank={self.a.shape[-2]}, scale={self.scale}"


class Matrices(nn.Module):
    """A dense matrix `name` is a parameter of that name, and a packed one the buffers `name_blocks` and `name_scales`.

    Its LoRA pair, if it has one, is the submodule `name_lora`.
    """

    matrix_names: ClassVar[tuple[str, ...]] = ("weight",)
    inputs_first = False  # dense matrices are stored [..., in, out]

    def matrix(self, name: str = "weight") -> Tensor | ops.Packed:
        """[..., out, in], however it is stored."""
        if f"{name}_blocks" in self._buffers:
            return ops.Packed(getattr(self, f"{name}_blocks"), getattr(self, f"{name}_scales"))
        return getattr(self, name).mT if self.inputs_first else getattr(self, name)

    def pack(self, name: str, packed: ops.Packed) -> None:
        if name in self._parameters:
            delattr(self, name)
        self.register_buffer(f"{name}_blocks", packed.blocks)
        self.register_buffer(f"{name}_scales", packed.scales)

    def adapter(self, name: str = "weight") -> LoRA | None:
        return getattr(self, f"{name}_lora") if f"{name}_lora" in self._modules else None

    def adapt(self, name: str, lora: LoRA) -> None:
        self.add_module(f"{name}_lora", lora.train(self.training))

    def as_weight(self, name: str, bias: Tensor | None) -> ops.Weight:
        lora = self.adapter(name)
        return ops.Weight(self.matrix(name), bias=bias, lora=None if lora is None else (lora.a, lora.b, lora.scale))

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


class Linear(Matrices, nn.Linear):
    """An `nn.Linear` on `ops.linear`."""

    def forward(self, input: Tensor) -> Tensor:  # nn.Linear's name for it
        lora = self.adapter()
        if lora is None or not self.drops_inputs:
            return ops.linear(input, self.as_weight("weight", self.bias))
        dropped = nn.functional.dropout(input, lora.dropout).to(lora.a.dtype)
        update = ops.linear(ops.linear(dropped, lora.a), lora.b) * lora.scale
        base = ops.linear(input, ops.Weight(self.matrix(), bias=self.bias))
        return ops.add(base, update.to(base.dtype))

    @property
    def drops_inputs(self) -> bool:
        lora = self.adapter()
        return self.training and lora is not None and lora.dropout > 0


class Embedding(Matrices, nn.Embedding):
    """An `nn.Embedding` on `ops.embedding`, times a fixed scale. It returns the dtype that activations have."""

    def __init__(self, vocab_size: int, width: int, *, padding_idx: int | None = None, scale: float = 1.0) -> None:
        super().__init__(vocab_size, width, padding_idx)
        # The scale is rounded to the weights' dtype, as the models that have one were trained.
        dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64
        self.scales = {dtype: _rounded(scale, dtype) for dtype in dtypes}
        self.model_dtype = self.weight.dtype  # which a packed table cannot tell

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.model_dtype = fn(torch.empty(0, dtype=self.model_dtype, device="cpu")).dtype  # follow `Module.to`
        return super()._apply(fn, recurse)

    def forward(self, input: Tensor) -> Tensor:
        table = self.matrix()
        stored = table.dtype if isinstance(table, Tensor) else self.model_dtype
        dtype = torch.float32 if input.is_cpu and stored != torch.float64 else stored
        return ops.embedding(input, table, scale=self.scales[stored], padding_idx=self.padding_idx, dtype=dtype)


def _rounded(value: float, dtype: torch.dtype) -> float:
    bits = 1 - round(math.log2(torch.finfo(dtype).eps))
    fraction, exponent = math.frexp(value)
    return math.ldexp(round(fraction * 2**bits), exponent - bits)


def is_watched(module: nn.Module) -> bool:
    """Whether calling the module runs code of a user's: a hook, its own or a global one, or a patched `forward`."""
    everywhere = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def fusable_weight(module: nn.Module) -> ops.Weight | None:
    """The weight for a fused op to use in place of calling the module, or None if the module must be called."""
    if type(module) is not Linear or is_watched(module) or module.drops_inputs:
        return None
    return module.as_weight("weight", module.bias)
