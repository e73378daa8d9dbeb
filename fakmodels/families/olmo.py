"""OLMo 2 and 3: norms after each body, and on q and k across all heads. OLMo 3 slides in three layers of four."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..layers import Attention, RMSNorm
from ..layers.branch import Input
from ..layers.division import Division, Share
from ..layers.hooks import built_in
from ..layers.linear import project
from ..layers.registry import implements
from ..spec import AttentionSpec, FFNSpec, LayerSpec, NormSpec, Spec
from .config import Config
from .family import Family
from .reference import ReferenceModel, reference_for
from .rope_settings import read_rope, with_old_rope_keys

_OLMO_2 = {
    "vocab_size": 50304,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "hidden_act": "silu",
    "pad_token_id": 1,
}
_OLMO_3 = _OLMO_2 | {"rope_theta": 5e5, "sliding_window": 4096}


class Olmo(Family):
    model_types = ("olmo2", "olmo3")
    old_rope_keys = False  # they cannot give OLMo 3's sliding layers a theta of their own

    @classmethod
    def respell_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        return with_old_rope_keys(config) if config["model_type"] == "olmo2" else config

    @classmethod
    def read_config(cls, config: Config) -> Spec:
        is_olmo_3 = config.get("model_type", str) == "olmo3"
        config.defaults = _OLMO_3 if is_olmo_3 else _OLMO_2
        ropes = config.table("rope_parameters")
        if ropes.get("full_attention", dict, None):
            config.rope_scaling = ropes.table("full_attention")
        local_settings = ropes.table("sliding_attention")
        local_settings.defaults = {"rope_theta": _OLMO_3["rope_theta"]}  # whatever the config's own rope_theta is
        if ropes.unread():
            raise ValueError("rope_parameters must hold a table for full_attention and one for sliding_attention")

        norm = NormSpec(eps=config.get("rms_norm_eps", float))
        bias = config.get("attention_bias", bool, False)
        full = config.attention(kind=OlmoAttentionSpec, qkv_bias=bias, out_bias=bias, norm=norm)
        local = replace(full, rope=read_rope(config, local_settings, full.head_dim))
        windows = config.windows(lambda index: (index + 1) % 4 != 0) if is_olmo_3 else [None] * config.layer_count()
        ffn = FFNSpec(inner=config.size("intermediate_size"), activation=config.activation("hidden_act"))
        mixers = [replace(local, window=window) if window else full for window in windows]
        return config.spec([LayerSpec(attention=mixer, ffn=ffn, residual="post") for mixer in mixers], norm)


@dataclass(frozen=True, kw_only=True)
class OlmoAttentionSpec(AttentionSpec):
    norm: NormSpec  # on q and on k, before they are cut into heads

    def saved_values(self, copies: bool) -> int:
        return super().saved_values(copies) + (self.heads + self.kv_heads) * self.head_dim


@built_in
@implements(OlmoAttentionSpec)
class OlmoAttention(Attention):
    def __init__(self, width: int, spec: OlmoAttentionSpec) -> None:
        super().__init__(width, spec)
        self.q_norm = RMSNorm(spec.heads * spec.head_dim, **vars(spec.norm))
        self.k_norm = RMSNorm(spec.kv_heads * spec.head_dim, **vars(spec.norm))

    def projections(self, x: Input) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = project(x, self.q_proj, self.k_proj, self.v_proj)
        return self.q_norm(q), self.k_norm(k), v

    def divide(self, share: Share) -> Division:
        division = super().divide(share)
        return replace(division, across={"q_norm": division.outputs["q_proj"], "k_norm": division.outputs["k_proj"]})


@reference_for.register
def _reference(spec: OlmoAttentionSpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    q = ref.heads(ref.norm(ref.linear(x, module.q_proj), module.q_norm.weight, spec.norm), spec.head_dim)
    k = ref.heads(ref.norm(ref.linear(x, module.k_proj), module.k_norm.weight, spec.norm), spec.head_dim)
    v = ref.heads(ref.linear(x, module.v_proj), spec.head_dim)
    return ref.linear(ref.attend(ref.rope(q, spec.rope), ref.rope(k, spec.rope), v, spec), module.o_proj)
