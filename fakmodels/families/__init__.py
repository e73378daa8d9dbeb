"""Published config keys in, a spec out. A family is a subclass of `Family`, in this package or outside it."""

from .config import Config
from .family import Family, family_of
from .gemma import Gemma
from .gpt_oss import GptOss
from .llama import Llama
from .qwen3 import Qwen3
from .qwen3_moe import Qwen3Moe

__all__ = ["Config", "Family", "Gemma", "GptOss", "Llama", "Qwen3", "Qwen3Moe", "family_of"]
