"""The text model inside an image-text checkpoint."""

import re
from typing import Any

from ..utils.config_reader import ConfigReader


def text_config(config: dict[str, Any], *, tied: bool) -> dict[str, Any]:
    """Its settings, with those that the outer config decides. `tied` is for one that does not say."""
    outer = ConfigReader(config)
    inherited = {key: config[key] for key in ("eos_token_id", "quantization_config") if config.get(key)}
    inherited["tie_word_embeddings"] = outer.get("tie_word_embeddings", bool, tied)
    dtypes = {key: config[key] for key in ("dtype", "torch_dtype") if key in config}
    return dtypes | outer.get("text_config", dict) | inherited


def text_tensor_name(stored: str, *others: str) -> str | None:
    """The name without the nesting, of which there are two ways, or None within one of the `others` modules."""
    if re.match(rf"(model\.)?({'|'.join(others)})\.", stored):
        return None
    return stored.removeprefix("language_model.").replace("model.language_model.", "model.")
