"""What a family's table is made of, and the rows that most families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ...ops import Rope
from ...spec import Spec
from ...utils.config_reader import REQUIRED, ConfigReader


class Key(NamedTuple):
    """A setting. It is read into a config, and written from a spec."""

    name: str  # after the architecture's name and a dot
    kind: type
    config: str | None  # its place in config.json, dotted. Without one, it is only checked against the spec.
    of: Callable[[Any], Any] | None  # a spec's value, or None to leave it out. Without one, the config's is copied.
    default: Any = None  # for a file that lacks it; or REQUIRED
    unit: float | None = None  # the file has the config's value times this


class Contents(NamedTuple):
    """All that decides a file's architecture."""

    keys: ConfigReader  # those under the architecture's name
    shapes: Mapping[str, tuple[int, ...]]  # of the tensors
    rope_divisors: list[float] | None  # the tensor rope_freqs

    @property
    def own_layers(self) -> int:
        """How many there are before those that llama.cpp drafts with."""
        keys = self.keys
        drafting = keys.get("nextn_predict_layers", int, 0)
        if not 0 <= drafting < keys.size("block_count"):
            raise ValueError(f"{keys.within}nextn_predict_layers must be fewer than the layers, not {drafting:,}")
        return keys.size("block_count") - drafting


# Given a layer's mixer spec and the indices 0, 1, 2... of a tensor's rows, those indices in the file's order.
Order = Callable[[Any, Tensor], Tensor]


class HeadParts(NamedTuple):
    """A matrix with rows for each head's key and then its value, which a file has as two stacks of heads."""

    heads: int
    key_rows: int  # their stack is transposed


@dataclass(frozen=True, kw_only=True)
class GgufLayout:
    """How one of GGUF's architectures stores a family."""

    name: str
    model_types: tuple[str, ...]  # those written so; a file is read as the first
    model_class: str  # transformers' name for that one
    keys: tuple[Key, ...]
    tensors: Mapping[str, str]  # our module or tensor, within its layer, to the file's name or names
    rows: Mapping[str, Order] = field(default_factory=dict)
    columns: Mapping[str, Order] = field(default_factory=dict)
    implied: Callable[[Contents], dict[str, Any]] = lambda contents: {}  # the config that no one key gives
    by_head: Mapping[str, Callable[[Any], HeadParts]] = field(default_factory=dict)  # given a layer's mixer spec
    reads_drafts: bool = True  # or else the layers that llama.cpp drafts with are left out
    has_windows: bool = False
    has_still_pairs: bool = False  # rope_freqs says only which of RoPE's pairs turn, and is always there
    lists_merges: bool = False  # of its SentencePiece vocabulary


def attention(spec: Spec, sliding: bool | None = None) -> Any:
    """That of the first layer of this kind, or else of any layer."""
    found = [layer.attention for layer in spec.layers if hasattr(layer.attention, "rope")]
    if not found:
        raise ValueError("it has no layer of attention")
    return next((each for each in found if bool(getattr(each, "window", None)) == sliding), found[0])


def rope(spec: Spec) -> Rope:
    """That of the layers which see the whole text."""
    return attention(spec, sliding=False).rope


def ffn(spec: Spec) -> Any:
    return spec.layers[0].ffn


def _yarn(setting: str) -> Callable[[Spec], Any]:
    return lambda spec: getattr(rope(spec), setting) if rope(spec).scaling == "yarn" else None


def _if_scaled(setting: str) -> Callable[[Spec], Any]:
    return lambda spec: getattr(rope(spec), setting) if rope(spec).scaling in ("linear", "yarn") else None


SIZES = (
    Key("block_count", int, "num_hidden_layers", lambda spec: len(spec.layers), REQUIRED),
    Key("context_length", int, "max_position_embeddings", lambda spec: spec.context, REQUIRED),
    Key("embedding_length", int, "hidden_size", lambda spec: spec.width, REQUIRED),
    Key("attention.head_count", int, "num_attention_heads", lambda spec: attention(spec).heads, REQUIRED),
    Key("attention.layer_norm_rms_epsilon", float, "rms_norm_eps", lambda spec: spec.norm.eps, REQUIRED),
    Key("attention.causal", bool, "is_causal", lambda spec: None),
    Key("vocab_size", int, None, lambda spec: spec.vocab_size),
)
HEADS = (
    Key("attention.head_count_kv", int, "num_key_value_heads", lambda spec: attention(spec).kv_heads),
    Key("attention.key_length", int, "head_dim", lambda spec: attention(spec).head_dim),
    Key("attention.value_length", int, None, lambda spec: attention(spec).head_dim),
)
ROPE = (
    Key("rope.dimension_count", int, None, lambda spec: rope(spec).dim),
    Key("rope.freq_base", float, "rope_theta", lambda spec: rope(spec).theta, 1e4),
    Key("rope.scaling.type", str, "rope_scaling.rope_type", _if_scaled("scaling")),
    Key("rope.scaling.factor", float, "rope_scaling.factor", _if_scaled("factor")),
    Key(
        "rope.scaling.original_context_length",
        int,
        "rope_scaling.original_max_position_embeddings",
        _yarn("original_context"),
    ),
    Key("rope.scaling.yarn_beta_fast", float, "rope_scaling.beta_fast", _yarn("fast_turns")),
    Key("rope.scaling.yarn_beta_slow", float, "rope_scaling.beta_slow", _yarn("slow_turns")),
    Key("rope.scaling.yarn_truncate", bool, "rope_scaling.truncate", _yarn("truncate")),
    Key("rope.scaling.yarn_attn_factor", float, "rope_scaling.attention_factor", lambda spec: None),
)
COMMON = (*SIZES, *HEADS, *ROPE)
DENSE = (*COMMON, Key("feed_forward_length", int, "intermediate_size", lambda spec: ffn(spec).inner, REQUIRED))
WINDOW = Key("attention.sliding_window", int, "sliding_window", lambda spec: attention(spec, sliding=True).window)
LOCAL_ROPE = Key("rope.freq_base_swa", float, None, lambda spec: attention(spec, sliding=True).rope.theta)
LOGIT_CAP = Key("final_logit_softcapping", float, "final_logit_softcapping", lambda spec: spec.logit_softcap)

# A module's name stands for its weight and its bias.
TENSORS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_exps.weight ffn_up_exps.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}
