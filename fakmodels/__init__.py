"""Llama, Qwen, Gemma, gpt-oss and their kin as plain PyTorch modules, on ops with hand-written backward passes."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import hf as hf
    from . import layers, ops, spec
    from .cache import Cache
    from .checkpoint import build, load, load_tokenizer, save, save_adapter
    from .decoder import Decoder
    from .evaluation import evaluate
    from .families import (
        Config,
        Family,
        Gemma,
        Gemma4,
        GptOss,
        Granite,
        Llama,
        Mistral,
        Olmo,
        Phi3,
        Qwen3,
        Qwen3Moe,
        Qwen35,
        SmolLM3,
    )
    from .generation import Engine, chat, complete, generate, stream_chat
    from .lora import add_lora
    from .origin import Origin
    from .text import Piece, Reply, Tokenizer
    from .training.recipe import Recipe
    from .training.run import train

__all__ = [
    "Cache",
    "Config",
    "Decoder",
    "Engine",
    "Family",
    "Gemma",
    "Gemma4",
    "GptOss",
    "Granite",
    "Llama",
    "Mistral",
    "Olmo",
    "Origin",
    "Phi3",
    "Piece",
    "Qwen3",
    "Qwen3Moe",
    "Qwen35",
    "Recipe",
    "Reply",
    "SmolLM3",
    "Tokenizer",
    "add_lora",
    "build",
    "chat",
    "complete",
    "evaluate",
    "generate",
    "layers",
    "load",
    "load_tokenizer",
    "ops",
    "save",
    "save_adapter",
    "spec",
    "stream_chat",
    "train",
]

# Each is imported on first use, so that `--help` does not wait for torch.
_HOMES = {
    "cache": ("Cache",),
    "checkpoint": ("build", "load", "load_tokenizer", "save", "save_adapter"),
    "decoder": ("Decoder",),
    "evaluation": ("evaluate",),
    "families": (
        "Config",
        "Family",
        "Gemma",
        "Gemma4",
        "GptOss",
        "Llama",
        "Granite",
        "Mistral",
        "Olmo",
        "Phi3",
        "Qwen3",
        "Qwen3Moe",
        "Qwen35",
        "SmolLM3",
    ),
    "generation": ("Engine", "chat", "complete", "generate", "stream_chat"),
    "origin": ("Origin",),
    "text": ("Piece", "Reply", "Tokenizer"),
    "lora": ("add_lora",),
    "training.recipe": ("Recipe",),
    "training.run": ("train",),
}


def __getattr__(name: str) -> Any:
    if name not in __all__ and name != "hf":  # which needs transformers, so `import *` leaves it out
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = next((home for home, names in _HOMES.items() if name in names), None)
    module = importlib.import_module(f".{home or name}", __name__)
    globals()[name] = getattr(module, name) if home else module
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
