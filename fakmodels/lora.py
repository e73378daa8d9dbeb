"""`add_lora` freezes a model and gives it an adapter to train."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .decoder import Decoder
from .layers.feed_forward import Experts
from .layers.linear import Linear
from .layers.lora import LoRA
from .layers.matrices import Matrices, named_matrices
from .utils.validation import as_targets

log = logging.getLogger("fakmodels")

Place = tuple[str, str]  # of a matrix: its module's path, and its name there
Pairs = Mapping[Place, tuple[Tensor, Tensor, float]]  # one adapter's A, B and scale


class Candidate(NamedTuple):
    module: Matrices
    matrix: str
    names: list[str]  # what it answers to
    projection: bool  # not a router or the head, which are adapted only when named

    @property
    def shape(self) -> Sequence[int]:
        """[..., out, in]"""
        return self.module.matrix(self.matrix).shape

    def answers_to(self, target: str) -> bool:
        if self.projection:
            return any(f".{target}." in f".{name}." for name in self.names)
        return any(f".{name}".endswith(f".{target}") for name in self.names)


def add_lora(
    model: Decoder,
    *,
    rank: int = 16,
    alpha: float | None = None,
    targets: Sequence[str] | None = None,
    dropout: float = 0.0,
) -> Decoder:
    """Add float32 adapters, in place, with the scale alpha / rank. alpha is twice the rank by default.

    A target is any part of a projection's name: "q_proj", "self_attn", "experts" or "layers.3.mlp". By default all
    of attention, the FFNs and the experts are adapted.
    """
    alpha = 2 * rank if alpha is None else alpha
    if rank < 1 or not 0 < alpha < math.inf or not 0 <= dropout < 1:
        raise ValueError(f"LoRA needs rank >= 1, alpha > 0 and 0 <= dropout < 1, not {rank}, {alpha} and {dropout}")
    if has_adapter(model):
        raise ValueError("this model has an adapter already")
    chosen = _choose(list(_candidates(model)), as_targets(targets))
    widest = max(max(each.shape[-2:]) for each in chosen)
    if rank > widest:
        raise ValueError(f"rank {rank:,} is more than the {widest:,} rows or columns of the largest target")
    if dropout and any(isinstance(each.module, Experts) for each in chosen):
        log.warning("Dropout is not applied to the experts' adapters")
    model.requires_grad_(False)
    # Drawn on the CPU, so that one seed gives one adapter on every device.
    drawn_on = "meta" if model.device.type == "meta" else "cpu"
    for target in chosen:
        *stack, outputs, inputs = target.shape
        bound = inputs**-0.5
        a = torch.empty(*stack, rank, inputs, dtype=torch.float32, device=drawn_on).uniform_(-bound, bound)
        a = a.to(model.device)
        b = a.new_zeros(*stack, outputs, rank)
        target.module.adapt(target.matrix, LoRA(a, b, alpha / rank, dropout))
    return model


def has_adapter(model: Decoder) -> bool:
    return any(isinstance(module, LoRA) for module in model.modules())


def _candidates(model: Decoder) -> Iterator[Candidate]:
    for path, module, name in named_matrices(model):
        if isinstance(module, Experts):
            parts = (name, *module.projections[name])
            owners = (path, path.removesuffix(".experts"))  # "mlp.down_proj" reaches the experts too
            names = [f"{owner}.{part}" for owner in owners for part in parts]
            yield Candidate(module, name, names, projection=True)
        elif isinstance(module, Linear) and not (module is model.lm_head and model.spec.tied):
            yield Candidate(module, name, [path], projection=not module.is_router and module is not model.lm_head)


def _choose(candidates: list[Candidate], targets: Sequence[str]) -> list[Candidate]:
    if not targets:
        return [each for each in candidates if each.projection]
    for target in targets:
        if not any(each.answers_to(target) for each in candidates):
            known = dict.fromkeys(name.rpartition(".")[2] for each in candidates for name in each.names)
            reason = " (the embedding and a head tied to it take none)" if target in ("lm_head", "embed_tokens") else ""
            raise ValueError(f"the target {target!r} matches nothing to adapt{reason}: choose from {', '.join(known)}")
    chosen = [each for each in candidates if any(map(each.answers_to, targets))]
    halves = {target.rpartition(".")[2] for target in targets} & {"gate_proj", "up_proj"}
    if len(halves) == 1 and any(each.matrix == "gate_up_proj" for each in chosen):
        log.warning("An expert's gate and up projections are one matrix, so %s adapts both", *halves)
    return chosen
