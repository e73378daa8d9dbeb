"""FP8 as Qwen, DeepSeek, Mistral and Meta publish it: a scale for each block, each row or each matrix."""

import torch

from ... import ops
from ...utils.config_reader import ConfigReader
from . import repacking
from .importer import FLOATS, Importer, Layer, Scheme, block_scheme, refuse_others

BY_ROW = Scheme("fp8", 8, group=None)
BY_MATRIX = Scheme("fp8", 8, group=None, rows=None)


class Fp8(Importer):
    label = "FP8"

    def __init__(self, settings: ConfigReader) -> None:
        refuse_others(settings, "fmt", ["e4m3"], "e4m3")
        refuse_others(settings, "scale_fmt", ["float", "ue8m0"], "float")
        in_blocks = settings.get("weight_block_size", list, None) is not None
        self.schemes = [block_scheme(settings, "weight_block_size")] if in_blocks else [BY_ROW, BY_MATRIX]
        self.skipped = settings.get("modules_to_not_convert", list, []) + settings.get("ignored_layers", list, [])
        self._scale_dtypes = (*FLOATS, "F8_E8M0", *(["U8"] if settings.get("scale_fmt", str, "") == "ue8m0" else []))

    def repack(self, layer: Layer) -> ops.Packed:
        name = "weight_scale" if "weight_scale" in layer else "weight_scale_inv"  # weights are multiplied by either
        scheme = self.scheme_of(layer, "fp8", 8, name)
        scales = layer.take_scales(name, scheme, self._scale_dtypes)
        if scales.dtype == torch.uint8:  # exponents
            scales = scales.view(torch.float8_e8m0fnu)
        return repacking.fp8(layer, scales, scheme)
