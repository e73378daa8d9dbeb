"""bitsandbytes' NF4. The matrix is flattened and cut into blocks, whose scales may themselves be quantised."""

import json
import math

import torch
from torch import Tensor

from ... import ops
from ...utils.config_reader import ConfigReader
from .importer import FLOATS, Importer, Layer, Scheme, refuse_if_set, refuse_others

_STATE = "weight.quant_state.bitsandbytes__nf4"
_LONGEST_STATE = 2**10


class BitsAndBytes(Importer):
    label = "bitsandbytes NF4"

    def __init__(self, settings: ConfigReader) -> None:
        refuse_if_set(settings, "load_in_8bit")
        refuse_others(settings, "bnb_4bit_quant_type", ["nf4"], "fp4")
        self.schemes = [Scheme("nf4", 4, group=64)]
        self.skipped = settings.get("llm_int8_skip_modules", list, [])

    def repack(self, layer: Layer) -> ops.Packed:
        outputs, inputs = layer.outputs, layer.inputs
        state = _state(layer)
        if state.get("shape", list) != [outputs, inputs]:
            raise ValueError(f"{state.within}shape is not {[outputs, inputs]}, which the config implies")
        refuse_others(state, "blocksize", [2**power for power in range(5, 13)], None)
        if tuple(layer.take("weight.quant_map", ["F32"], 16).tolist()) != ops.formats.NF4:
            raise ValueError(f"{layer.name}.weight.quant_map does not hold NF4's values")

        storage = layer["weight"].dtype or torch.uint8  # the bytes may pose as floats, for FSDP's sake
        stored = layer.take("weight", ["U8", *FLOATS], outputs * inputs // 2 // storage.itemsize).view(torch.uint8)
        stored = layer.wanted(stored.view(outputs, -1))
        codes = stored >> 4 | stored << 4  # the first of a pair is stored high
        block = state.size("blocksize")
        group = math.gcd(block, inputs)  # a block may run on into the next row
        scales = _scales(layer, state, math.ceil(outputs * inputs / block)).repeat_interleave(block // group)
        scales = scales[: outputs * inputs // group].view(outputs, -1)
        return layer.packed(codes, scales.view(torch.int32), "nf4")


def _state(layer: Layer) -> ConfigReader:
    length = min(math.prod(layer[_STATE].shape), _LONGEST_STATE)
    text = layer.take(_STATE, ["U8"], length).numpy().tobytes()
    try:
        return ConfigReader(dict(json.loads(text)), f"{layer.name}.{_STATE}: ")
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"{layer.name}.{_STATE} is not a JSON object") from None


def _scales(layer: Layer, state: ConfigReader, count: int) -> Tensor:
    block = state.size("nested_blocksize", None)
    if block is None:
        return layer.take("weight.absmax", ["F32"], count)
    codes = layer.take("weight.absmax", ["U8"], count)
    values = layer.take("weight.nested_quant_map", ["F32"], 256)
    scales = layer.take("weight.nested_absmax", ["F32"], math.ceil(count / block))
    return values[codes.int()] * scales[torch.arange(count, device="cpu") // block] + state.get("nested_offset", float)
