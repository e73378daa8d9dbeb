"""Qwen4's config keys and tensor names."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

from ...spec import FFNSpec, LayerSpec, NormSpec, Spec
from ...utils.validation import MustBe, validated
from .. import qwen3_5
from ..config import Config
from ..draft_head import PREFIX
from ..family import Family
from ..image_text import text_config, text_tensor_name
from .block import Qwen4LayerSpec, Qwen4Spec
from .indexed_attention import IndexedAttentionSpec
from .ngrams import NgramSpec
from .streams import StreamsSpec

_BOTH = qwen3_5.MIXTURE_DEFAULTS | {"partial_rotary_factor": 1.0, "hc_count": 4, "hc_lowrank": 320}
_INDEXER = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_MIXTURE = _BOTH | {
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "make_ngram_vocab_size_divisible_by": 128,
    "split_ngram_parts": 512,
}
_DEFAULTS = {
    "qwen4_text": _BOTH | _INDEXER | {"indexer_n_heads": 16},
    "qwen4_moe_text": _MIXTURE | _INDEXER | {"indexer_n_heads": 4},
    "qwen4_exp_text": _MIXTURE,
}
_TEXT_CLASSES = {"qwen4": "Qwen4ForCausalLM", "qwen4_moe": "Qwen4MoeForCausalLM", "qwen4_exp": "Qwen4ExpForCausalLM"}
# These bound the search for primes.
_Heads = Annotated[int, MustBe("at most 256", le=256)]
_HeadRows = Annotated[int, MustBe("at most 2 ** 30", le=2**30)]


class Qwen4(Family):
    model_types = (*_TEXT_CLASSES, *_DEFAULTS)

    @classmethod
    def read_config(cls, config: Config) -> Spec:
        model_type = config.get("model_type", str)
        config.defaults = _DEFAULTS[model_type]
        config.require({"hidden_act": "silu", "indexer_kv_heads": 1})
        norm = NormSpec(eps=config.get("rms_norm_eps", float), offset=1.0)
        attention = qwen3_5.read_attention(
            config,
            norm,
            IndexedAttentionSpec,
            index_heads=config.size("indexer_n_heads"),
            index_dim=config.size("indexer_head_dim"),
            budget=config.size("indexer_budget"),
            block=config.size("indexer_compress_ratio"),
        )
        delta = replace(qwen3_5.read_delta(config, norm), gate=_output_gate(config))
        by_name = {"linear_attention": delta, "full_attention": attention, "indexed_attention": attention}
        streams = StreamsSpec(count=config.size("hc_count"), rank=config.size("hc_lowrank"))
        ffn: Any = FFNSpec(inner=config.size("intermediate_size"), activation="silu")
        ngrams = {}
        if model_type != "qwen4_text":
            ffn = replace(qwen3_5.read_mixture(config), renormalize=config.get("norm_topk_prob", bool, True))
            ngrams = _ngrams(config, streams)
        layers: list[LayerSpec] = [
            Qwen4LayerSpec(attention=mixer, ffn=ffn, streams=streams, ngrams=ngrams.get(number))
            for number, mixer in enumerate(qwen3_5.read_mixers(config, by_name), start=1)
        ]
        return config.spec(layers, norm, kind=Qwen4Spec)

    @classmethod
    def respell_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        outer = config["model_type"]
        if outer not in _TEXT_CLASSES:
            return config
        text = text_config(config, tied=False)
        if config["text_config"].get("eos_token_id") is not None:  # n-grams start anew after the first of these
            own, outer_ids = _listed(config["text_config"]["eos_token_id"]), _listed(text["eos_token_id"])
            text["eos_token_id"] = own + [each for each in outer_ids if each not in own]
        return text | {"model_type": f"{outer}_text", "architectures": [_TEXT_CLASSES[outer]]}

    @classmethod
    def tensor_name(cls, stored: str) -> str | None:
        """The draft head is of another kind than `DraftHead`."""
        name = text_tensor_name(stored, "visual", "vision_tower")
        return None if name is None or name.startswith(PREFIX) else name


def _output_gate(config: Config) -> Any:
    gate = config.get("output_gate_type", str, "silu")
    if gate not in ("silu", "sigmoid"):
        raise ValueError(f"unsupported output_gate_type {gate!r}: supported are silu, sigmoid")
    return gate


def _ngrams(config: Config, streams: StreamsSpec) -> dict[int, NgramSpec]:
    """By the layer's number, counted from 1. Each head of each table has as many rows as the next prime."""
    numbers = config.get("ple_layer_ids", list, [])
    if any(number not in range(1, config.layer_count() + 1) for number in numbers):
        raise ValueError(f"ple_layer_ids must name layers from 1 to {config.layer_count()}")
    numbers = sorted(set(numbers))
    longest = config.size("ngram_size")
    heads = (longest - 1) * config.size("heads_per_ngram")
    validated(_Heads, heads * len(numbers), "the number of n-gram heads")
    primes = _primes_from(validated(_HeadRows, config.size("ngram_vocab_size_base"), "ngram_vocab_size_base"))
    multiple = config.size("make_ngram_vocab_size_divisible_by")
    specs = {}
    for number in numbers:
        head_rows = tuple(itertools.islice(primes, heads))
        specs[number] = NgramSpec(
            longest=longest,
            head_rows=head_rows,
            rows=math.ceil(sum(head_rows) / multiple) * multiple,
            shards=config.size("split_ngram_parts"),
            width=config.size("ple_embed_dim", config.size("hidden_size")),
            end_id=_end_id(config),
            taps=config.size("ple_conv_kernel_size"),
            channels=streams.count * config.size("hidden_size"),
        )
    return specs


def _end_id(config: Config) -> int:
    first, *_ = _listed(config.values.get("eos_token_id")) or [None]
    if type(first) is not int:
        raise ValueError("ple_layer_ids needs an eos_token_id, after which n-grams start anew")
    return first


def _listed(ids: object) -> list[Any]:
    return ids if isinstance(ids, list) else [ids]


def _primes_from(least: int) -> Iterator[int]:
    for number in itertools.count(max(least, 2)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number
