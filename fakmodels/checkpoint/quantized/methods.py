"""Which importer a config calls for."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...utils.config_reader import ConfigReader
from ...utils.files import read_settings
from .awq import Awq
from .bitsandbytes import BitsAndBytes
from .compressed_tensors import CompressedTensors
from .fp8 import Fp8
from .gptq import Gptq
from .importer import Importer, refuse_others
from .mlx import Mlx
from .modelopt import ModelOpt

KEY = "quantization_config"
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}  # older folders have only these
_IMPORTERS: dict[str, type[Importer]] = {
    "awq": Awq,
    "bitsandbytes": BitsAndBytes,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "mlx": Mlx,
    "modelopt": ModelOpt,
}
_AUTO_ROUND: dict[str, type[Importer]] = {"auto_round:auto_gptq": Gptq, "auto_round:auto_awq": Awq}


def with_side_files(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """With the settings that lie beside config.json, unless it names another method. Its own come first."""
    stated = ConfigReader(config).get(KEY, dict, {})
    for name, method in SIDE_FILES.items():
        if (folder / name).is_file() and stated.get("quant_method", method) == method and "quantization" not in config:
            beside = ConfigReader(read_settings(folder / name), f"{name}: ")
            return config | {KEY: {"quant_method": method, **beside.get("quantization", dict, beside.values), **stated}}
    return config


def with_method_named(config: dict[str, Any]) -> dict[str, Any]:
    """MLX keeps its settings under a key of its own, and names no method."""
    settings = config.get("quantization") or config.get(KEY)
    if not isinstance(settings, dict) or "quant_method" in settings or "bits" not in settings:
        return config
    others = {key: value for key, value in config.items() if key != "quantization"}
    return others | {KEY: settings | {"quant_method": "mlx"}}


def importer_for(config: Mapping[str, Any] | None) -> Importer | None:
    """None if the weights are not quantised, or are in gpt-oss's MXFP4, which is used as it lies."""
    settings = ConfigReader(config or {}).table(KEY)
    method = settings.get("quant_method", str, "").lower()
    if not settings.values or method == "mxfp4":
        return None
    if method == "auto-round":
        refuse_others(settings, "packing_format", list(_AUTO_ROUND), None)
        importer = _AUTO_ROUND[settings.get("packing_format", str).lower()]
    elif method in _IMPORTERS:
        importer = _IMPORTERS[method]
    else:
        raise ValueError(
            f"unsupported {KEY} {method or None!r:.60}: load the unquantised model, "
            "with quantize= to make it smaller, and with adapter= for an adapter that was trained on this one"
        )
    settings.within = f"{importer.label}'s "
    return importer(settings)
