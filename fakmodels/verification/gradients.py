"""The hand-written backward passes of a model, stage by stage, beside autograd's on the plain reference.

The model runs once, as for training, with its graph cut between the layers. Each piece is then differentiated alone
from a random gradient of its output, so errors do not pile up and only one layer's gradients are held at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..decoder import Decoder
from ..families.reference import STEPS, ReferenceModel, Trace
from ..layers.loss import IGNORED
from ..layers.matrices import named_matrices
from ..utils.devices import free_memory, gibibytes

_LARGEST_PARAMETER = 2**26  # elements. The reference fills a whole gradient for each slice of a head or of experts.


class Gradients(NamedTuple):
    """Of a stage's input and parameters, on the CPU in float32."""

    actual: list[Tensor]
    exact: list[Tensor]
    rounded: list[Tensor]  # the reference's, with the roundings that the run was entitled to


def lack_of_memory(model: Decoder) -> str | None:
    """The reference keeps the matrices of a stage in float32 for its backward pass."""
    stages = *model.model.layers, model.lm_head
    sizes = [
        [torch.Size(module.matrix(name).shape) for _, module, name in named_matrices(each) if not module.stays_mapped]
        for each in stages
    ]
    needed = 6 * max(sum(map(torch.Size.numel, each)) for each in sizes)  # float32, and room to convert
    free = free_memory(torch.device("cpu"))
    return f"it needs {gibibytes(needed)}, and {gibibytes(free)} is free" if needed > free else None


def by_stage(model: Decoder, ids: Tensor, trace: Trace) -> Iterator[tuple[str, Gradients]]:
    """For each stage that training would differentiate. `trace` is that of the whole text, and autograd must be on."""
    inputs, outputs, loss = _cut_run(model, ids)
    states = [state.requires_grad_() for state in trace.states]
    reference = _RoundingGradients(model, ids, [trace])
    in_layers = set(model.model.layers.parameters())
    outside = _trained([each for each in model.parameters() if each not in in_layers])

    def reference_embedding() -> Tensor:
        rows = reference.embedding()
        padding = model.model.embed_tokens.padding_idx  # whose row does not learn
        return rows if padding is None else torch.where(ids.mT == padding, rows.detach(), rows)

    def reference_loss() -> Tensor:
        logits = reference.logits()[:, :-1]
        return F.cross_entropy(logits.mT, ids[:, 1 - STEPS :].expand(2, -1), reduction="none").sum(dim=1)

    def stage(
        name: str, output: Tensor, expected: Callable[[], Tensor], index: int | None, parameters: list[Tensor]
    ) -> Iterator[tuple[str, Gradients]]:
        ours = theirs = parameters
        if index is not None and inputs[index].requires_grad:
            ours = [inputs[index], *parameters]
            theirs = [states[index], *parameters]
        if not (ours and output.requires_grad):
            return
        upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu").bfloat16()
        exact, rounded = (_gradients(copy, theirs, upstream) for copy in expected())
        yield name, Gradients(_gradients(output, ours, upstream), exact, rounded)

    yield from stage("embedding", inputs[0], reference_embedding, None, outside)
    for index, layer in enumerate(model.model.layers):
        expected = partial(reference.layer, index)
        yield from stage(f"layer {index}", outputs[index], expected, index, _trained(list(layer.parameters())))
    yield from stage("loss", loss, reference_loss, -1, outside)


def _cut_run(model: Decoder, ids: Tensor) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """The inputs of the layers and then of the head, the layers' outputs, and the summed loss of the last tokens."""
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []

    def cut(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not inputs:
            inputs.append(arguments[0])
        outputs.append(output)
        inputs.append(output.detach().requires_grad_())
        return inputs[-1]

    labels = ids.clone()
    labels[:, : 1 - STEPS] = IGNORED
    with ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(layer.register_forward_hook(cut))
        loss = model(ids.to(model.device), labels=labels.to(model.device), num_items=1)
    return inputs, outputs, loss


def _trained(parameters: list[nn.Parameter]) -> list[Tensor]:
    return [each for each in parameters if each.requires_grad and 0 < each.numel() <= _LARGEST_PARAMETER]


def _gradients(output: Tensor, sources: list[Tensor], upstream: Tensor) -> list[Tensor]:
    upstream = upstream.to(output).view_as(output)
    gradients = torch.autograd.grad(output, sources, upstream, retain_graph=True, materialize_grads=True)
    return [gradient.cpu().float().flatten() for gradient in gradients]


class _RoundingGradients(ReferenceModel):
    """Rounds a gradient wherever it rounds a value. A rounding's own derivative would be zero."""

    def _second_copies(self, x: Tensor, rounding: Callable[[Trace, Tensor], Tensor]) -> Tensor:
        return super()._second_copies(x, lambda trace, row: _RoundedBothWays.apply(row, partial(rounding, trace)))


class _RoundedBothWays(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.rounding = rounding
        return rounding(x).to(torch.float32, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.rounding(grad).float(), None
