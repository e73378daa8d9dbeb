"""PEFT's adapter_config.json: which of its options are implemented, and the rank and scale that it gives a matrix."""

import math
import re
from pathlib import Path
from typing import Any

from ...utils.config_reader import ConfigReader
from ...utils.files import read_settings

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."  # of the names of an adapter's tensors

_HARMLESS = {
    # Where it came from.
    "auto_mapping",
    "base_model_name_or_path",
    "peft_version",
    "revision",
    # What it adapts, which its tensors tell anyway.
    "exclude_modules",
    "layers_pattern",
    "layers_to_transform",
    "modules_to_tie",
    "target_modules",
    "target_modules_to_tie",
    # Settings of a method that only a refused option turns on.
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "qalora_group_size",
    # How it is run or trained. The last three are ms-swift's.
    "inference_mode",
    "megatron_config",
    "megatron_core",
    "merge_weights",
    "runtime_config",
    "lora_dtype",
    "lorap_emb_lr",
    "lorap_lr_ratio",
    # Unsloth's notes on how the base was loaded.
    "unsloth_fixed",
    "unsloth_load_in_4bit",
    "unsloth_training_method",
    "unsloth_version",
}
_ALLOWED: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM", "SEQ_2_SEQ_LM"],  # a decoder is often given the second by mistake, to no effect
    "bias": ["none"],
    # The other ways (PiSSA, OLoRA, LoftQ, CorDA...) change the base, so the adapter alone is not the model.
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal", "mica", "nora"],
}


class PeftConfig:
    """Any option that is set and is not known here is refused, so PEFT's future ones are too."""

    def __init__(self, folder: Path) -> None:
        config = ConfigReader(read_settings(folder / ADAPTER_CONFIG))
        if "lora_parameters" in config.values or "fine_tune_type" in config.values:
            raise ValueError("it is in MLX's format, not PEFT's: merge it with `mlx_lm.fuse`, and load that folder")
        self._rank = config.get("r", int, 8)
        self._ranks = _patterns(config.table("rank_pattern"), "rank_pattern", int)
        self._alpha = config.get("lora_alpha", float, 8.0)
        self._alphas = _patterns(config.table("alpha_pattern"), "alpha_pattern", float)
        self._rank_stabilized = config.get("use_rslora", bool, False)
        self.dropout: float = config.get("lora_dropout", float, 0.0)
        self.parameters = [str(name) for name in config.get("target_parameters", list, [])]
        self.modules_to_save = [str(name) for name in config.get("modules_to_save", list, [])]
        self.keeps_tying: bool = config.get("ensure_weight_tying", bool, False)
        # Before 0.19, PEFT took every stack of experts for [experts, in, out].
        self.stacks_inputs_first = bool(re.match(r"0\.1[0-8]\.", config.get("peft_version", str, "")))
        for key in config.unread():
            value = config.values[key]
            if value and key not in _HARMLESS and value not in _ALLOWED.get(key, []):
                raise ValueError(f"the option {key!s:.60} = {value!r:.60} is not implemented")

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        rank = _first_match(self._ranks, name, self._rank)
        alpha = _first_match(self._alphas, name, self._alpha)
        if rank < 1:
            raise ValueError(f"{name} has rank {rank}")
        return rank, alpha / (math.sqrt(rank) if self._rank_stabilized else rank)

    def saves(self, name: str) -> bool:
        """Whether modules_to_save names a module that this tensor is in. Older PEFT took any ending for a name."""
        return any(f"{module}." in name for module in self.modules_to_save)


def _patterns(table: ConfigReader, key: str, kind: type) -> dict[re.Pattern[str], Any]:
    patterns = {}
    for text in table.values:
        # A repeated group, or many repeats or choices in a row, can take a regular expression years to match.
        if re.search(r"\)[*+{]", text) or len(re.findall(r"[*+?{]|\(", text)) > 5:
            raise ValueError(f"{key} has {text!r:.60}, which has a repeated group or over five repeats and groups")
        try:
            patterns[re.compile(rf"(.*\.)?({text})$")] = table.get(text, kind)
        except re.error as error:
            raise ValueError(f"{key} has {text!r:.60}, which is no regular expression: {error}") from None
    return patterns


def _first_match(patterns: dict[re.Pattern[str], Any], name: str, default: Any) -> Any:
    return next((value for pattern, value in patterns.items() if pattern.match(name)), default)
