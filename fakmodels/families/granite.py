"""Granite 3 and 4.1: Llama, with a fixed factor on the embedding, the scores, each branch and the logits."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .. import ops
from ..layers import Block
from ..layers.hooks import built_in
from ..layers.registry import implements
from ..layers.trunk import Trunk
from ..spec import LayerSpec, NormSpec, Spec
from ..utils.validation import Positive
from .config import Config
from .family import Family
from .llama import LLAMA_DEFAULTS, llama_ffn
from .reference import ReferenceModel, block, final_norm, reference_for


class Granite(Family):
    model_types = ("granite",)

    @classmethod
    def read_config(cls, config: Config) -> Spec:
        config.defaults = LLAMA_DEFAULTS
        bias = config.get("attention_bias", bool, False)
        attention = config.attention(qkv_bias=bias, out_bias=bias, scale=config.get("attention_multiplier", float, 1.0))
        ffn = llama_ffn(config)
        branch_scale = config.get("residual_multiplier", float, 1.0)
        return config.spec(
            [GraniteLayerSpec(attention=attention, ffn=ffn, branch_scale=branch_scale)] * config.layer_count(),
            NormSpec(eps=config.get("rms_norm_eps", float), round_first=True),
            kind=GraniteSpec,
            embedding_scale=config.get("embedding_multiplier", float, 1.0),
            logit_divisor=config.get("logits_scaling", float, 1.0),
        )


@dataclass(frozen=True, kw_only=True)
class GraniteLayerSpec(LayerSpec):
    branch_scale: Positive


@dataclass(frozen=True, kw_only=True)
class GraniteSpec(Spec):
    logit_divisor: Positive


@built_in
@implements(GraniteLayerSpec)
class GraniteBlock(Block):
    spec: GraniteLayerSpec

    @property
    def branch_scale(self) -> float:
        return self.spec.branch_scale


@built_in
@implements(GraniteSpec)
class GraniteTrunk(Trunk):
    """The head is linear, so its input is divided in place of its logits, which the fused loss never holds."""

    def __init__(self, spec: GraniteSpec) -> None:
        super().__init__(spec)
        self.logit_divisor = spec.logit_divisor

    def forward(self, *arguments: Any, **options: Any) -> Tensor:
        return ops.multiply(super().forward(*arguments, **options), 1 / self.logit_divisor)


@reference_for.register
def _block(spec: GraniteLayerSpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    return block(spec, module, x, ref, spec.branch_scale)


@reference_for.register
def _head_input(spec: GraniteSpec, trunk: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    return ref.rounded(final_norm(spec, trunk, x, ref) / spec.logit_divisor)
