"""Calibration: every text passes through one layer, whose matrices are then packed, and on to the next."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from huggingface_hub.utils import tqdm
from torch import Tensor, nn

from .. import ops
from ..checkpoint.safetensors.names import HEAD, TABLE
from ..decoder import Decoder
from ..layers.matrices import Matrices, named_matrices
from ..utils.errors import errors_in
from .moments import Moments
from .texts import Text, batches, count_tokens
from .watching import Target, Watcher

log = logging.getLogger("fakmodels")


@dataclass
class _Batch:
    """A batch on its way through the layers."""

    x: Tensor
    arguments: dict[nn.Module, tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=dict)  # besides x

    def pass_through(self, layer: nn.Module) -> None:
        others, options = self.arguments.pop(layer, ((), {}))
        self.x = layer(self.x, *others, **options)


@torch.no_grad()
def calibrate(
    model: Decoder, texts: Sequence[Text] | None, formats: Mapping[str, str], *, weights: Decoder | None = None
) -> dict[str, ops.Packed]:
    """Pack each matrix that `formats` names, so as to keep its output on these texts. The model is left as it is.

    Names are those of `model.named_parameters()`, so a tied head goes by that of the embeddings. With no texts,
    the matrices are simply rounded. `weights` is the model that this one is a 16-bit merge of: its float32 sums are
    packed instead.
    """
    waiting = _targets(model, formats, weights or model)
    if texts is None:
        bar = tqdm(waiting.items(), desc="Quantising", unit="matrix", leave=False, disable=None)
        return _pack(Watcher(), bar, model.device)
    _warn_if_few(count_tokens(texts), waiting)
    packed: dict[str, ops.Packed] = {}
    with ops.precision("fast"):
        final_modules = set(model.model.norm.modules())  # in place of a norm, a family may have projections
        watcher = Watcher()  # for any projection that comes before the layers
        with watcher.watching({target.module for target in waiting.values()} - final_modules):
            passing = [_begin(model, ids, positions) for ids, positions in batches(texts, model.device)]

        for index, layer in _with_progress(model.model.layers):
            own = {name: waiting.pop(name) for name in list(waiting) if name.startswith(f"model.layers.{index}.")}
            packed |= _calibrate_layer(layer, passing, own)

        own = {name: waiting.pop(name) for name in list(waiting) if waiting[name].module in final_modules}
        packed |= _calibrate_layer(model.model.norm, passing, own)

        head = TABLE if model.spec.tied else HEAD
        if head in waiting:
            with errors_in(f"cannot quantise {head}"):
                packed[head] = _calibrate_head(model, passing, waiting.pop(head))
        return packed | _pack(watcher, waiting.items(), model.device)


def _targets(model: Decoder, formats: Mapping[str, str], weights: Decoder) -> dict[str, Target]:
    """Checked now, since the work is long."""
    matrices = {f"{path}.{name}": (module, name) for path, module, name in named_matrices(model)}
    if any(module.adapter(name) for module, name in matrices.values()):
        raise ValueError("merge the adapter before calibrating: its effect would be lost")
    if model.spec.tied:
        del matrices[HEAD]
    targets = {}
    for full_name, format in formats.items():
        if full_name not in matrices:
            raise ValueError(f"the model has no matrix {full_name} of its own")
        module, name = matrices[full_name]
        with errors_in(f"cannot quantise {full_name}"):
            ops.quantize(torch.empty(module.matrix(name).shape, device="meta"), format)
        targets[full_name] = Target(
            module, name, format, cast(Matrices, weights.get_submodule(full_name.rpartition(".")[0]))
        )
    return targets


def _warn_if_few(tokens: int, targets: dict[str, Target]) -> None:
    widest = max((each.module.matrix(each.name).shape[-1] for each in targets.values()), default=0)
    if 0 < tokens < widest:
        log.warning(
            "Calibrating on only %s tokens: %s or more would keep more of the model", f"{tokens:,}", f"{widest:,}"
        )


def _begin(model: Decoder, ids: Tensor, positions: Tensor) -> _Batch:
    """Run the trunk with layers that only note their arguments, which differ from family to family."""
    inputs = []
    arguments = {}

    def note(layer: nn.Module, x: Tensor, *others: Any, **options: Any) -> Tensor:
        inputs.append(x)
        arguments[layer] = others, options
        return x

    layers = model.model.layers
    try:
        for layer in layers:
            layer.forward = partial(note, layer)
        model.model(ids, position_ids=positions)
    finally:
        for layer in layers:
            del layer.forward
    if len(inputs) != len(layers) or list(arguments) != list(layers) or any(x is not inputs[0] for x in inputs):
        raise ValueError("this model cannot be calibrated: its trunk does not hand each layer's output to the next")
    return _Batch(inputs[0], arguments)


def _with_progress(layers: nn.ModuleList) -> Iterator[tuple[int, nn.Module]]:
    """A bar on a terminal, and elsewhere a line of the log for each layer."""
    shown = log.isEnabledFor(logging.INFO)
    with tqdm(desc="Calibrating", total=len(layers), unit="layer", disable=None if shown else True) as bar:
        for index, layer in enumerate(layers):
            if bar.disable:
                log.info("Calibrating layer %d of %d", index + 1, len(layers))
            yield index, layer
            bar.update()


def _calibrate_layer(layer: nn.Module, passing: list[_Batch], targets: dict[str, Target]) -> dict[str, ops.Packed]:
    """The next layer sees this one's output before rounding, which saves running it twice."""
    watcher = Watcher()
    with watcher.watching({target.module for target in targets.values()}):
        for batch in passing:
            batch.pass_through(layer)
    return _pack(watcher, targets.items(), passing[0].x.device)


def _calibrate_head(model: Decoder, passing: list[_Batch], target: Target) -> ops.Packed:
    """A tied table is treated as a head, where its errors cost far more than they do as embeddings."""
    moments = Moments(model.spec.width, model.device)
    for batch in passing:
        moments.add(batch.x)
    return target.pack(model.device, lambda _: moments.hessian())


def _pack(watcher: Watcher, targets: Iterable[tuple[str, Target]], device: torch.device) -> dict[str, ops.Packed]:
    packed = {}
    for name, target in targets:
        with errors_in(f"cannot quantise {name}"):
            packed[name] = watcher.pack(target, device)
    return packed
