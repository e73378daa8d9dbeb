"""The modules of a decoder, written once for all families. Their parameters have transformers' names."""

from .attention import Attention
from .block import Block
from .feed_forward import GatedFFN, MoE
from .matrices import Embedding, Linear
from .norm import RMSNorm

__all__ = ["Attention", "Block", "Embedding", "GatedFFN", "Linear", "MoE", "RMSNorm"]
