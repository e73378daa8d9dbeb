"""From a config.json, ours or a published one, to a class and a spec, and back."""

import dataclasses
from typing import Any, NamedTuple

import torch

from ..decoder import Decoder
from ..families import Config, family_of
from ..families.config import with_old_rope_keys
from ..origin import Origin
from ..spec import MAX_LAYERS, MoESpec, Spec
from ..validation import refuse_unknown

OWN_TYPE = "fakmodels"  # the model_type of what transformers would misread
FORMAT_VERSION = 1
# Keys of published configs that say nothing of the arithmetic, or that a family may not read.
_HARMLESS = {
    *("architectures", "bos_token_id", "eos_token_id", "dtype", "torch_dtype", "transformers_version", "use_cache"),
    *("attention_dropout", "initializer_range", "output_router_logits", "router_aux_loss_coef", "pretraining_tp"),
}


class Architecture(NamedTuple):
    cls: type[Decoder]
    spec: Spec
    config: dict[str, Any] | None  # the published config that the spec began as

    def on_meta(self) -> Decoder:
        with torch.device("meta"):
            model = self.cls(self.spec)
        model.origin = Origin(self.config)
        return model


def read_architecture(config: dict[str, Any], *, strict: bool = False) -> Architecture:
    """With `strict`, a key that nothing reads is an error: in a file of the user's, it is a typo."""
    if config.get("model_type") == OWN_TYPE:
        return _read_own(config)
    family = family_of(config.get("model_type"))
    config = with_old_rope_keys(family.respell_config(config))
    reader = Config(config)
    reader.get("model_type", str)
    method = reader.get("quantization_config", dict, {"quant_method": "mxfp4"}).get("quant_method")
    if method != "mxfp4":
        raise ValueError(f"unsupported quantization_config {method!r}: load the unquantised model, with quantize=")
    spec = family.read_config(reader)
    if config.get("quantization_config") and not any(isinstance(layer.ffn, MoESpec) for layer in spec.layers):
        raise ValueError("quantization_config says mxfp4, which is for experts, and this model has none")
    if strict:
        refuse_unknown(reader._unread(), reader._asked | _HARMLESS)
    return Architecture(family, spec, config)


def _read_own(config: dict[str, Any]) -> Architecture:
    import pydantic  # slow to import, and rarely needed

    if (version := config.get("format_version")) != FORMAT_VERSION:
        raise ValueError(f"format_version is {version!r}, and this release reads {FORMAT_VERSION}: upgrade fakmodels")
    fields = Config(config).get("spec", dict)
    if len(Config(fields, "spec.").get("layers", list)) > MAX_LAYERS:  # pydantic would first report on each of them
        raise ValueError(f"a model may have at most {MAX_LAYERS:,} layers")
    try:
        spec = pydantic.TypeAdapter(Spec).validate_python(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, ('spec', *first['loc'])))}: {first['msg']}") from None
    published = Config(config).get("published", dict, None)
    return Architecture(family_of(published.get("model_type")) if published else Decoder, spec, published)


def config_to_save(model: Decoder, packed_formats: set[str]) -> dict[str, Any]:
    """The published config if it describes this model, and otherwise one of our own."""
    published = model.origin.config
    if published is not None:
        dtype = str(model.dtype).removeprefix("torch.")
        published = published | {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": model.spec.tied}
        if "mxfp4" not in packed_formats:
            published.pop("quantization_config", None)
        if packed_formats <= {"mxfp4"} and read_architecture(published).spec == model.spec:
            return published
    spec = dataclasses.asdict(model.spec)
    return {"model_type": OWN_TYPE, "format_version": FORMAT_VERSION, "spec": spec, "published": published}
