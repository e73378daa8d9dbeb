"""What a family adds to the decoder: how to read its config, and its checkpoints' tensor names."""

import logging
from typing import Any, ClassVar

from ..decoder import Decoder
from ..spec import Spec
from .config import Config

log = logging.getLogger("fakmodels")
_FAMILIES: dict[str, type["Family"]] = {}


class Family(Decoder):
    """A subclass that sets `model_types` is the one that `load` and `build` use for them, from then on."""

    model_types: ClassVar[tuple[str, ...]] = ()
    old_rope_keys: ClassVar[bool] = True  # respell `rope_parameters` for transformers 4, which knows these types

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for model_type in vars(cls).get("model_types", ()):
            if earlier := _FAMILIES.get(model_type):
                log.warning("%s replaces %s for the model_type %r", _full_name(cls), _full_name(earlier), model_type)
            _FAMILIES[model_type] = cls

    @classmethod
    def read_config(cls, config: Config) -> Spec:
        raise NotImplementedError(f"{cls.__name__} must define read_config")

    @classmethod
    def respell_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """The config in the spelling that every release of transformers reads alike. This one is read and saved."""
        return config

    @classmethod
    def tensor_name(cls, stored: str) -> str | None:
        """Our name for a checkpoint's tensor, or None for one that is no part of the text model."""
        return None if stored.endswith("rotary_emb.inv_freq") else stored  # old files keep RoPE's frequencies


def family_of(model_type: object) -> type[Family]:
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise ValueError(f"unsupported model_type {model_type!r}: supported are {', '.join(sorted(_FAMILIES))}")
    return _FAMILIES[model_type]


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
