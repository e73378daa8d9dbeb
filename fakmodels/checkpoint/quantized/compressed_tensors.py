"""compressed-tensors, which llm-compressor writes: FP8, NVFP4 and integers, in any mix."""

import math

import torch
from torch import Tensor

from ... import ops
from ...utils.config_reader import ConfigReader
from . import repacking
from .importer import E4M3, Importer, Layer, Scheme, block_scheme, group_size, refuse_if_set, refuse_others

_FORMATS = ["float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized"]


class CompressedTensors(Importer):
    label = "compressed-tensors"

    def __init__(self, settings: ConfigReader) -> None:
        refuse_if_set(settings, "transform_config")
        refuse_others(settings.table("sparsity_config"), "format", ["dense"], "dense")  # which stores its zeros
        refuse_others(settings, "format", [*_FORMATS, "mixed-precision"], "dense")
        listed = settings.table("config_groups")
        groups = [listed.table(name) for name in listed.values]
        for group in groups:
            refuse_others(group, "format", _FORMATS, _FORMATS[0])
        weights = [group.table("weights") for group in groups if group.values.get("weights")]
        self.schemes = [_scheme(each) for each in weights]
        self.skipped = settings.get("ignore", list, [])
        self._always_reorders = all(each.values.get("actorder") in ("group", "dynamic", True) for each in weights)
        if not self.schemes:
            raise ValueError(f"{settings.within}config_groups quantises no weights")

    def repack(self, layer: Layer) -> ops.Packed:
        codes = layer["weight_packed" if "weight_packed" in layer else "weight"]
        if codes.dtype_name == "U8":
            self.scheme_of(layer, "nvfp4", 4, "weight_scale")
            return repacking.nvfp4(layer, "weight_packed", 1 / layer.take("weight_global_scale", ["F32"], 1))
        if codes.dtype_name == E4M3:
            scheme = self.scheme_of(layer, "fp8", 8, "weight_scale")
            return repacking.fp8(layer, layer.take_scales("weight_scale", scheme), scheme)
        return self._integers(layer)

    def _integers(self, layer: Layer) -> ops.Packed:
        """Packed codes and zero points are both stored with half of their range added."""
        outputs, inputs = layer.outputs, layer.inputs
        if "weight_packed" not in layer:
            scheme = self.scheme_of(layer, "int", 8, "weight_scale", symmetric=True)
            stream = layer.wanted(layer.take("weight", ["I8"], outputs, inputs)).view(torch.uint8) ^ 128
        else:
            bits = layer.bits_in("weight_packed")
            scheme = self.scheme_of(layer, "int", bits, "weight_scale", symmetric="weight_zero_point" not in layer)
            codes = layer.take("weight_packed", ["I32"], outputs, inputs * scheme.bits // 32, as_stored=True)
            stream = layer.wanted(codes)
            if layer.take("weight_shape", ["I64", "I32"], 2).tolist() != [outputs, inputs]:
                raise ValueError(f"{layer.name}.weight_shape is not {[outputs, inputs]}, which the config implies")
        scales = layer.take_scales("weight_scale", scheme).float()
        zeros: Tensor | int = 2 ** (scheme.bits - 1)
        if not scheme.symmetric:  # they are packed along the outputs
            words = layer.take("weight_zero_point", ["I32"], math.ceil(outputs * scheme.bits / 32), scales.shape[1])
            zeros = repacking.numbers_in(words.T, scheme.bits).T[:outputs]
        is_reordered = self._always_reorders or "weight_g_idx" in layer
        groups = layer.take("weight_g_idx", ["I32", "I64"], inputs) if is_reordered else None
        return repacking.affine(layer, stream, scales, -scales * zeros, scheme, groups)


def _scheme(weights: ConfigReader) -> Scheme:
    refuse_others(weights, "type", ["int", "float"], "int")
    is_float = weights.get("type", str, "int") == "float"
    refuse_others(weights, "num_bits", [4, 8] if is_float else range(2, 9), 8)
    bits = weights.get("num_bits", int, 8)
    if is_float and bits == 4:
        refuse_others(weights, "group_size", [16], None)
        return Scheme("nvfp4", 4, group=16)
    refuse_others(weights, "strategy", ["tensor", "channel", "group", *(["block"] if is_float else [])], None)
    strategy = weights.get("strategy", str)
    if strategy == "block":
        return block_scheme(weights, "block_structure")
    group = group_size(weights) if strategy == "group" else None
    rows = None if strategy == "tensor" else 1
    return Scheme("fp8" if is_float else "int", bits, group, rows, weights.get("symmetric", bool, True))
