"""GPTQ's layout: transposed codes of 2, 4 or 8 bits with zero points, perhaps in groups of scattered inputs."""

import math

from ... import ops
from ...utils.config_reader import ConfigReader
from . import repacking
from .importer import Importer, Layer, Scheme, group_size, refuse_if_set, refuse_others


class Gptq(Importer):
    label = "GPTQ"

    def __init__(self, settings: ConfigReader) -> None:
        refuse_if_set(settings, "is_marlin_format", "adapter", "rotation")
        refuse_others(settings, "data_type", ["int"], "int")
        layout_keys = "checkpoint_format", "format"
        for key in layout_keys:
            refuse_others(settings, key, ["gptq", "gptq_v2"], "gptq")
        self._zeros_lack_one = all(settings.get(key, str, "").lower() != "gptq_v2" for key in layout_keys)
        self._reorders = settings.get("desc_act", bool, False)
        self.schemes = [_scheme(settings)]
        for key in ("dynamic", "extra_config"):  # some layers' own settings, by GPTQModel's name and by AutoRound's
            overrides = settings.table(key)
            for name in overrides.values:
                own = ConfigReader({**settings.values, **overrides.get(name, dict, {})}, f"{overrides.within}{name}.")
                if own.get("bits", int, 4) < 16:
                    self.schemes.append(_scheme(own))

    def repack(self, layer: Layer) -> ops.Packed:
        outputs, inputs = layer.outputs, layer.inputs
        scheme = self.scheme_of(layer, "int", layer.bits_in("qweight"), "scales")
        scales = layer.take_scales("scales", scheme, transposed=True).float()
        words = layer.take("qzeros", ["I32"], scales.shape[1], math.ceil(outputs * scheme.bits / 32))
        if self._zeros_lack_one:  # taken from the whole word at once, so a zero of 0 has borrowed from its neighbour
            words = words + (2**32 - 1) // (2**scheme.bits - 1)
        zeros = repacking.numbers_in(words, scheme.bits).T[:outputs]
        stream = layer.wanted(layer.take("qweight", ["I32"], inputs * scheme.bits // 32, outputs).T).contiguous()
        groups = layer.take("g_idx", ["I32", "I64"], inputs) if self._reorders or "g_idx" in layer else None
        return repacking.affine(layer, stream, scales, -scales * zeros, scheme, groups)


def _scheme(settings: ConfigReader) -> Scheme:
    refuse_others(settings, "bits", [2, 4, 8], 4)
    return Scheme("int", settings.get("bits", int, 4), group_size(settings, 128), 1, settings.get("sym", bool, True))
