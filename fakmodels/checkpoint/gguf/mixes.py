"""The type of each matrix in a quantised file. A name such as Q4_K_M stands for llama.cpp's mix of types."""

from ... import ops
from ...decoder import Decoder
from .layout import attention
from .settings import layout_for
from .slots import Slot, block_order, slots

MIXES = {"q8_0": "q8_0", "q4_0": "q4_0", "q4_k_m": "q4_k", "q5_k_m": "q5_k", "q6_k": "q6_k"}  # and their main types
_SMALLER_BLOCKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_VALUES = ("attn_v", "attn_qkv")
_DOWN = ("ffn_down", "ffn_down_exps", "ffn_down_shexp")


def choose_formats(model: Decoder, mix: str) -> dict[str, str]:
    """For each matrix to be quantised, by our name. Routers stay dense, and MXFP4 experts as they were published."""
    matrices = [slot for slot in slots(model, layout_for(model.origin.config)) if _is_quantised(slot)]
    values = [slot for slot in matrices if _kind(slot) in _VALUES]
    formats = {}
    for slot in matrices:
        format = MIXES[mix]
        if _kind(slot) == "output" or (model.spec.tied and _kind(slot).endswith("token_embd")):
            format = "q8_0" if format == "q8_0" else "q6_k"
        elif slot in values:
            format = _for_values(model, mix, values.index(slot), len(values))
        elif _kind(slot) in _DOWN and mix.endswith("_m") and _gets_more_bits(slot.layer or 0, len(model.spec.layers)):
            format = "q6_k"
        fitting = [each for each in (format, _SMALLER_BLOCKS.get(format)) if each and _fits(slot, each)]
        if fitting:
            formats[slot.name] = fitting[0]
    return formats


def _kind(slot: Slot) -> str:
    return slot.names[0].split(".")[-2]


def _is_quantised(slot: Slot) -> bool:
    if slot.head_parts:  # blocks of its transposed half would not be blocks of ours
        return False
    if not slot.is_matrix or slot.module.is_router or _kind(slot) == "per_layer_model_proj":
        return False
    return not (isinstance(slot.value, ops.Packed) and slot.value.format.startswith("mxfp4"))


def _for_values(model: Decoder, mix: str, index: int, count: int) -> str:
    if mix.endswith("_m") and _gets_more_bits(index, count):
        return "q6_k"
    mixer = attention(model.spec)
    is_70b = len(model.spec.layers) == 80 and mixer.kv_heads != mixer.heads
    return "q5_k" if is_70b and mix == "q4_k_m" else MIXES[mix]


def _gets_more_bits(index: int, count: int) -> bool:
    """The first and last eighths of the layers, and every third one between."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2


def _fits(slot: Slot, format: str) -> bool:
    """A row must be whole blocks, and columns that the file reorders must move a block at a time."""
    block = ops.formats.named(format).block
    columns = slot.columns()
    return slot.value.shape[-1] % block == 0 and (columns is None or block_order(columns, block) is not None)
