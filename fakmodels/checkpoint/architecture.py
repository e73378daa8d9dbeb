"""From a config.json, ours or a published one, to a class and a spec, and back."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..decoder import Decoder
from ..families import Config, family_of
from ..families.rope_settings import with_old_rope_keys
from ..origin import Origin
from ..spec import MAX_LAYERS, Spec
from ..utils.config_reader import ConfigReader
from ..utils.devices import DTYPES
from ..utils.errors import errors_in
from ..utils.files import read_settings
from ..utils.validation import refuse_unknown
from .quantized.methods import importer_for, with_method_named, with_side_files
from .saved_spec import spec_from_json, spec_to_json

CONFIG = "config.json"
OWN_TYPE = "fakmodels"  # the model_type of what transformers would misread
FORMAT_VERSION = 1
_MXFP4 = {  # for a model that came from a GGUF file
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
# Keys of published configs that say nothing of the arithmetic, or that a family may not read.
_HARMLESS = {
    "architectures",
    "attention_dropout",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "initializer_range",
    "output_router_logits",
    "pretraining_tp",
    "router_aux_loss_coef",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}


class Architecture(NamedTuple):
    cls: type[Decoder]
    spec: Spec
    config: dict[str, Any] | None  # the published config that the spec began as
    ignored: tuple[str, ...] = ()  # its RoPE settings that transformers does not read either

    @property
    def published_dtype(self) -> torch.dtype:
        """What the config says that the weights are stored in, or else the usual."""
        config = self.config or {}
        return DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), torch.bfloat16)

    def on_meta(self, origin: Origin | None = None) -> Decoder:
        with torch.device("meta"):
            model = self.cls(self.spec)
        model.origin = origin or Origin(self.config)
        return model

    def untied(self) -> "Architecture":
        return self._replace(spec=dataclasses.replace(self.spec, tied=False))

    def with_vocabulary(self, size: int) -> "Architecture":
        spec = dataclasses.replace(self.spec, vocab_size=size)
        return self._replace(spec=spec, config=self.config and self.config | {"vocab_size": size})


def read_config_file(path: Path) -> Architecture:
    config = read_settings(path)
    with errors_in(path):
        return read_architecture(with_side_files(config, path.parent) if path.name == CONFIG else config)


def read_architecture(config: dict[str, Any], *, strict: bool = False) -> Architecture:
    """With `strict`, a key that nothing reads is an error: in a file of the user's, it is a typo."""
    if config.get("model_type") == OWN_TYPE:
        return _read_own(ConfigReader(config))
    family = family_of(config.get("model_type"))
    config = family.respell_config(with_method_named(config))
    if family.old_rope_keys:
        config = with_old_rope_keys(config)
    reader = Config(config)
    reader.get("model_type", str)
    quantization = reader.get("quantization_config", dict, None)
    importer = importer_for(config)
    spec = family.read_config(reader)
    if quantization and not importer and not any(layer.has_experts for layer in spec.layers):
        raise ValueError("quantization_config says mxfp4, which is for experts, and this model has none")
    if strict:
        refuse_unknown(reader.unread(), reader.asked | _HARMLESS)
    if strict and reader.unread_rope_keys:
        raise ValueError(f"{reader.unread_rope_keys[0]} is no setting of the rope_type given, which is plain if absent")
    return Architecture(family, spec, config, tuple(reader.unread_rope_keys))


def _read_own(config: ConfigReader) -> Architecture:
    version = config.values.get("format_version")
    if version != FORMAT_VERSION:
        raise ValueError(f"format_version is {version!r}, and this release reads {FORMAT_VERSION}: upgrade fakmodels")
    if len(config.table("spec").get("layers", list)) > MAX_LAYERS:  # pydantic would first report on each of them
        raise ValueError(f"a model may have at most {MAX_LAYERS:,} layers")
    spec = spec_from_json(config.get("spec", dict))
    published = config.get("published", dict, None)
    cls = family_of(published.get("model_type")) if published else Decoder
    return Architecture(cls, spec, published)


def saved_spec(model: Decoder) -> Spec:
    """Merging an adapter into a tied head parts it from the embedding."""
    return dataclasses.replace(model.spec, tied=False) if model.lm_head.adapter() else model.spec


def config_to_save(model: Decoder, packed_formats: set[str], dtype: torch.dtype | None = None) -> Mapping[str, Any]:
    """The published config if it describes this model, and otherwise one of our own."""
    spec = saved_spec(model)
    published = None
    if model.origin.config is not None:
        name = str(dtype or model.dtype).removeprefix("torch.")
        published = dict(model.origin.config, dtype=name, torch_dtype=name, tie_word_embeddings=spec.tied)
        if "mxfp4" in packed_formats and not importer_for(published):
            published.setdefault("quantization_config", _MXFP4)
        else:
            published.pop("quantization_config", None)
        if packed_formats <= {"mxfp4"} and read_architecture(published).spec == spec:
            return published
    fields = spec_to_json(spec)
    return {"model_type": OWN_TYPE, "format_version": FORMAT_VERSION, "spec": fields, "published": published}
