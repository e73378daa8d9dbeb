"""The modules of a decoder, written once for all families. Their parameters have transformers' names.

A decode step is recorded once and then replayed without Python, about ten times faster on a small model. Only the
kernels of `ops` are recorded, so a layer computes with `ops` and views alone: `ops.add(x, y)`, never `x + y`. Any
arithmetic of torch's ends the replay, with a notice that names it. A new module needs `hooks.built_in` as well.
"""

from .attention import Attention
from .block import Block
from .embedding import Embedding
from .feed_forward import GatedFFN, MoE
from .linear import Linear
from .norm import RMSNorm

__all__ = ["Attention", "Block", "Embedding", "GatedFFN", "Linear", "MoE", "RMSNorm"]
