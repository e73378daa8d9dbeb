"""AWQ's GEMM layout: 4-bit codes and zero points, transposed, with each word's eight outputs interleaved."""

import torch
from torch import Tensor

from ... import ops
from ...utils.config_reader import ConfigReader
from . import repacking
from .importer import Importer, Layer, Scheme, group_size, refuse_others

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]
_LOW_NIBBLES = 0x0F0F0F0F


class Awq(Importer):
    label = "AWQ"

    def __init__(self, settings: ConfigReader) -> None:
        refuse_others(settings, "bits", [4], 4)
        refuse_others(settings, "version", ["gemm"], "gemm")
        refuse_others(settings, "format", ["gemm"], "gemm")  # transformers' newer name for it
        self.schemes = [Scheme("int", 4, group_size(settings, 128), symmetric=False)]
        self.skipped = settings.get("modules_to_not_convert", list, [])

    def repack(self, layer: Layer) -> ops.Packed:
        scheme = self.scheme_of(layer, "int", layer.bits_in("qweight"), "scales")
        scales = layer.take_scales("scales", scheme, transposed=True).float()
        outputs, groups = scales.shape
        nibbles = repacking.numbers_in(layer.take("qzeros", ["I32"], groups, outputs // 8), 4)
        zeros = nibbles.unflatten(1, (-1, 8))[..., _NIBBLE_OF_OUTPUT].flatten(1).T
        words = layer.take("qweight", ["I32"], layer.inputs, outputs // 8)
        splits_words = layer.cut and not layer.cut.part.is_in_runs_of(8)
        stream = layer.wanted(_by_rows(words)) if splits_words else _by_rows(layer.wanted(words, transposed=True))
        return repacking.affine(layer, stream, scales, -scales * zeros, scheme)


def _by_rows(words: Tensor) -> Tensor:
    """From [in, out / 8] to bytes [out, in / 2]. Neighbouring inputs are paired first, a word at a time."""
    even, odd = words[0::2], words[1::2]
    low = even & _LOW_NIBBLES | (odd & _LOW_NIBBLES) << 4
    high = even >> 4 & _LOW_NIBBLES | odd & ~_LOW_NIBBLES
    pairs = torch.stack([low, high], dim=2).flatten(1).view(torch.uint8)  # of a word's even nibbles, then its odd ones
    places = [nibble // 2 + nibble % 2 * 4 for nibble in _NIBBLE_OF_OUTPUT]
    return pairs.T.contiguous().unflatten(0, (-1, 8))[:, places].flatten(0, 1)
