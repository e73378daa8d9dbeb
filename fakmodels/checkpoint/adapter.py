"""LoRA adapters in PEFT's format."""

from pathlib import Path

from ..decoder import Decoder

ADAPTER_CONFIG = "adapter_config.json"


def adapter_base(folder: Path) -> tuple[str, str | None]:
    """The source and revision of the model that an adapter was trained on."""
    raise NotImplementedError


def load_adapter(model: Decoder, folder: Path) -> None:
    raise NotImplementedError
