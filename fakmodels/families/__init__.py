"""Published config keys in, a spec out. A family is a subclass of `Family`, in this package or outside it."""

from .config import Config
from .deepseek import Deepseek
from .family import Family, family_of
from .gemma import Gemma
from .gemma4 import Gemma4
from .glm import Glm
from .gpt_oss import GptOss
from .granite import Granite
from .llama import Llama
from .mistral import Mistral
from .olmo import Olmo
from .phi3 import Phi3
from .qwen3 import Qwen3
from .qwen3_5 import Qwen35
from .qwen3_moe import Qwen3Moe
from .qwen4 import Qwen4
from .smollm3 import SmolLM3

__all__ = [
    "Config",
    "Deepseek",
    "Family",
    "Gemma",
    "Gemma4",
    "Glm",
    "GptOss",
    "Granite",
    "Llama",
    "Mistral",
    "Olmo",
    "Phi3",
    "Qwen3",
    "Qwen3Moe",
    "Qwen4",
    "Qwen35",
    "SmolLM3",
    "family_of",
]
