"""MLX's affine quantisation, and the way back from the changes that its converter makes to a model."""

import re
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from ... import ops
from ...utils.config_reader import ConfigReader
from ..safetensors.reading import Stored
from . import repacking
from .importer import Importer, Layer, Scheme, group_size, refuse_others

_CONVOLUTION = ".linear_attn.conv1d.weight"
_RAISED_NORMS = ("input_layernorm", "post_attention_layernorm", "model.norm", "q_norm", "k_norm")


class Mlx(Importer):
    label = "MLX"
    packs_vocabulary = True

    def __init__(self, settings: ConfigReader) -> None:
        own = [settings.table(path) for path, value in settings.values.items() if isinstance(value, dict)]
        self.schemes = list(dict.fromkeys(_scheme(each) for each in (settings, *own)))
        self.skipped = [path for path, value in settings.values.items() if value is False]

    def repack(self, layer: Layer) -> ops.Packed:
        scheme = self.scheme_of(layer, "int", layer.bits_in("weight"), "scales")
        stream = layer.take("weight", ["U32"], layer.outputs, layer.inputs * scheme.bits // 32, as_stored=True)
        scales = layer.take_scales("scales", scheme)
        mins = layer.take_scales("biases", scheme)
        return repacking.affine(layer, layer.wanted(stream), scales, mins, scheme)


def _scheme(settings: ConfigReader) -> Scheme:
    refuse_others(settings, "mode", ["affine"], "affine")
    refuse_others(settings, "bits", [2, 3, 4, 5, 6, 8], 4)
    return Scheme("int", settings.get("bits", int, 4), group_size(settings, 64), symmetric=False)


def with_conversion_undone(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Quantised or not, it stacks experts under names of its own, and changes Qwen3.5's convolutions and norms."""
    turned = {
        name: replace(stored, shape=(stored.shape[0], 1, stored.shape[1]))
        for name, stored in tensors.items()
        if name.endswith(_CONVOLUTION) and stored.shape[2:] == (1,) and stored.shape[1] > 1
    }
    if turned and "model.norm.weight" not in tensors:
        raise ValueError("which norms MLX changes as it converts this architecture is not known: use the original")
    undone: dict[str, Stored] = {}
    for name, stored in (tensors | turned).items():
        if stack := re.search(r"\.(?:switch_mlp|experts\.switch_glu)\.", name):
            before, after = name[: stack.start()], name[stack.end() :]
            undone |= {f"{before}.experts.{index}.{after}": each for index, each in enumerate(stored.unbind())}
        elif turned and name.removesuffix(".weight").endswith(_RAISED_NORMS):
            undone[name] = _LessOne(**vars(stored))
        else:
            undone[name] = stored
    return undone


class _LessOne(Stored):
    """A norm's weight, to which the converter has added the 1 that the model adds."""

    @property
    def maps(self) -> bool:
        return False

    def shaped(self, raw: Tensor) -> Tensor:
        return super().shaped(raw) - 1

    def pieces(self) -> Iterator[Tensor]:
        yield self.read()
