"""NVIDIA's ModelOpt: FP8 with one scale for each matrix, NVFP4, or a mix of the two."""

from ... import ops
from ...utils.config_reader import ConfigReader
from . import repacking
from .fp8 import BY_MATRIX, BY_ROW
from .importer import E4M3, FLOATS, Importer, Layer, Scheme, refuse_others

_NVFP4 = Scheme("nvfp4", 4, group=16)
_ALGORITHMS = {"fp8": BY_MATRIX, "fp8_per_channel_per_token": BY_ROW, "nvfp4": _NVFP4, "w4a16_nvfp4": _NVFP4}


class ModelOpt(Importer):
    label = "ModelOpt"

    def __init__(self, settings: ConfigReader) -> None:
        refuse_others(settings, "quant_algo", [*_ALGORITHMS, "mixed_precision"], None)
        parts = [settings]
        if settings.get("quant_algo", str).lower() == "mixed_precision":
            layers = settings.table("quantized_layers")
            parts = [layers.table(name) for name in layers.values]
        for part in parts:
            refuse_others(part, "quant_algo", list(_ALGORITHMS), None)
        self.schemes = list(dict.fromkeys(_ALGORITHMS[part.get("quant_algo", str).lower()] for part in parts))
        self.skipped = settings.get("ignore", list, []) + settings.get("exclude_modules", list, [])
        if not self.schemes:
            raise ValueError(f"{settings.within}quantized_layers is missing")

    def repack(self, layer: Layer) -> ops.Packed:
        if layer["weight"].dtype_name == E4M3:
            scheme = self.scheme_of(layer, "fp8", 8, "weight_scale")
            return repacking.fp8(layer, layer.take_scales("weight_scale", scheme), scheme)
        self.scheme_of(layer, "nvfp4", 4, "weight_scale")
        return repacking.nvfp4(layer, "weight", layer.take("weight_scale_2", FLOATS, 1))
