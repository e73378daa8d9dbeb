"""Llama, Qwen, Gemma, gpt-oss and their kin as plain PyTorch modules, on ops with hand-written backward passes."""

import lazy_loader

# The names are in __init__.pyi. Each is imported on first use, so that `--help` does not wait for torch.
__getattr__, _, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("hf")  # it needs transformers, so `import *` and `help` leave it out
__dir__ = __all__.copy
