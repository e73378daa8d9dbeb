"""transformers' config objects for a model of ours, and what was changed in them on the way back."""

import copy
import json
from dataclasses import replace

import transformers

from ..checkpoint.packing import formats_held
from ..decoder import Decoder
from ..origin import Origin

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


def config_of(model: Decoder) -> transformers.PreTrainedConfig:
    """Of the family's own class, if the model came from a published config."""
    spec = model.spec
    if model.origin.config is None:
        config = transformers.PreTrainedConfig(
            hidden_size=spec.width,
            num_hidden_layers=len(spec.layers),
            max_position_embeddings=spec.context,
            final_logit_softcapping=spec.logit_softcap,
            **dict.fromkeys(_TOKEN_IDS),
        )
    else:
        published = copy.deepcopy(dict(model.origin.config))
        published.pop("quantization_config", None)  # transformers would take the model for one of its quantisers'
        config = transformers.AutoConfig.for_model(**published).get_text_config()
    config.vocab_size = spec.vocab_size
    config.tie_word_embeddings = spec.tied
    config.dtype = model.dtype
    # TRL loads its reference from this name, so it is given only if transformers would find the same model there.
    config.name_or_path = "" if formats_held(model) or model.origin.adapter else model.origin.source or ""
    config.update({"_attn_implementation": "eager"})  # ours runs anyway, and for "sdpa" TRL pads to 128 tokens
    return config


def generation_config_of(model: Decoder, config: transformers.PreTrainedConfig) -> transformers.GenerationConfig:
    ids = {name: getattr(config, name, None) for name in _TOKEN_IDS}
    return transformers.GenerationConfig(**ids | copy.deepcopy(dict(model.origin.generation_config)))


def origin_to_save(model: transformers.PreTrainedModel, origin: Origin) -> Origin:
    """With the token ids and generation defaults as they are now. It names no source, so no tokenizer is saved."""
    ids = {name: getattr(model.config, name, None) for name in _TOKEN_IDS}
    config = origin.config and {**origin.config, **ids}
    generation_config = json.loads(model.generation_config.to_json_string())
    return replace(origin, config=config, generation_config=generation_config, source=None)
