"""From PEFT's LoRA pairs to the `LoRA` of each matrix. Experts' pairs come in three layouts."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from ...decoder import Decoder
from ...layers.division import Cut
from ...layers.feed_forward import Experts
from ...layers.linear import Linear
from ...layers.lora import LoRA
from ...layers.matrices import Matrices, named_matrices
from ..slicing import sliced
from .config import PeftConfig


class Pair(NamedTuple):
    name: str  # of the module, as PEFT spells it
    a: Tensor
    b: Tensor

    def check_shapes(self, rank: int, outputs: int, inputs: int) -> None:
        if (self.a.shape, self.b.shape) != ((rank, inputs), (outputs, rank)):
            raise ValueError(
                f"{self.name} has A {list(self.a.shape)} and B {list(self.b.shape)}, "
                f"but its rank and this model imply {[rank, inputs]} and {[outputs, rank]}"
            )


def place_pairs(model: Decoder, config: PeftConfig, pairs: dict[str, Pair]) -> dict[tuple[Matrices, str], LoRA]:
    """`pairs` are by our name for the module. Each must find a matrix of its shape."""
    unplaced = {path: pair for path, pair in pairs.items() if not model.ignores_tensor(f"{path}.weight")}
    placed = {}
    for path, module, name in named_matrices(model):
        lora = None
        if isinstance(module, Experts):
            lora = _stacked(config, unplaced, path, module, name) or _per_expert(config, unplaced, path, module, name)
        elif isinstance(module, Linear) and path in unplaced:
            lora = _linear(config, unplaced.pop(path), module)
        if lora is not None:
            placed[module, name] = _own_slice(lora, module.cuts[name]) if name in module.cuts else lora
    if unplaced:
        raise ValueError(f"this model has no {min(unplaced)}: was the adapter trained on another?")
    return placed


def _whole_shape(module: Matrices, name: str) -> list[int]:
    """As the adapter was trained, even if this process holds only a slice."""
    shape = list(module.matrix(name).shape)
    if cut := module.cuts.get(name):
        shape[cut.axis] = cut.part.whole
    return shape


def _own_slice(lora: LoRA, cut: Cut) -> LoRA:
    """A has the matrix's inputs, and B its outputs."""
    a, b = (sliced(lora.a, cut), lora.b) if cut.axis == -1 else (lora.a, sliced(lora.b, cut))
    return LoRA(a.detach(), b.detach(), lora.scale, lora.dropout)


def _linear(config: PeftConfig, pair: Pair, linear: Linear) -> LoRA:
    parameter = f"{pair.name}.weight"
    is_router = any(parameter.endswith(target) for target in config.parameters)  # to PEFT, a bare parameter
    rank, scale = config.rank_and_scale(parameter if is_router else pair.name)
    pair.check_shapes(rank, *_whole_shape(linear, "weight"))
    return LoRA(pair.a, pair.b, scale, config.dropout)


def _stacked(config: PeftConfig, pairs: dict[str, Pair], path: str, experts: Experts, name: str) -> LoRA | None:
    """One pair per stack. Its name omits the matrix: the inner wrapper is gate_up's, and sizes tell a lone one."""
    count, outputs, inputs = _whole_shape(experts, name)
    is_inner = name == "gate_up_proj" and f"{path}.base_layer" in pairs
    key = f"{path}.base_layer" if is_inner else path
    if key not in pairs:
        return None
    pair = pairs[key]
    if name == "gate_up_proj" and not is_inner and {pair.a.shape[1], pair.b.shape[0]} != {outputs, inputs}:
        return None
    del pairs[key]

    rank, scale = config.rank_and_scale(f"{pair.name.removesuffix('.base_layer')}.{name}")
    if config.stacks_inputs_first and not experts.inputs_first:  # the pair is of the transposed matrix
        pair.check_shapes(count * rank, inputs, outputs)
        a = rearrange(pair.b, "inputs (rank expert) -> expert rank inputs", expert=count)
        b = rearrange(pair.a, "(expert rank) outputs -> expert outputs rank", expert=count)
    else:
        pair.check_shapes(count * rank, outputs, inputs)
        a = rearrange(pair.a, "(expert rank) inputs -> expert rank inputs", expert=count)
        b = rearrange(pair.b, "outputs (rank expert) -> expert outputs rank", expert=count)
    return LoRA(a.contiguous(), b.contiguous(), scale)


def _per_expert(config: PeftConfig, pairs: dict[str, Pair], path: str, experts: Experts, name: str) -> LoRA | None:
    """A pair per expert and projection, as under transformers 4. Gate's and up's join into one of both their ranks."""
    if experts.inputs_first:
        return None
    count, outputs, inputs = _whole_shape(experts, name)
    projections = experts.projections[name]
    found = {}
    for expert in range(count):
        for part, projection in enumerate(projections):
            if pair := pairs.pop(f"{path}.{expert}.{projection}", None):
                found[expert, part] = pair
    if not found:
        return None

    # B is block diagonal: each part's rows see only that part's ranks. What has no pair, or a lower rank, stays zero.
    parts = len(projections)
    rows = outputs // parts
    widest = max(len(pair.a) for pair in found.values())
    a = torch.zeros(count, parts, widest, inputs)
    b = torch.zeros(count, parts, rows, parts, widest)
    for (expert, part), pair in found.items():
        rank, scale = config.rank_and_scale(pair.name)
        pair.check_shapes(rank, rows, inputs)
        a[expert, part, :rank] = pair.a
        b[expert, part, :, part, :rank] = pair.b * scale
    a = rearrange(a, "expert part rank inputs -> expert (part rank) inputs")
    b = rearrange(b, "expert row_part row part rank -> expert (row_part row) (part rank)")
    return LoRA(a, b, scale=1.0)
