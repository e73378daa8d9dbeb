"""PEFT's adapter_config.json: which of its options are implemented, and the rank and scale that it gives a matrix."""

import math
import re
from pathlib import Path
from typing import Any

from ..families import Config
from ..files import read_settings

ADAPTER_CONFIG = "adapter_config.json"
_READ = {"peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"}
# These name the base, or choose the targets (which the tensors tell anyway), or do nothing without a refused option.
_HARMLESS = {
    *("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode", "runtime_config"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"),
}
# The other ways to initialise (PiSSA, OLoRA, LoftQ, CorDA...) change the base, so the adapter alone is not the model.
_ALLOWED: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


class PeftConfig:
    """Any option that is set and is not known here is refused, so PEFT's future ones are too."""

    def __init__(self, folder: Path) -> None:
        settings = read_settings(folder / ADAPTER_CONFIG)
        for key, value in settings.items():
            if value and (value not in _ALLOWED[key] if key in _ALLOWED else key not in _READ | _HARMLESS):
                raise ValueError(f"the option {key} = {value!r:.60} is not implemented")
        config = Config(settings)
        self.dropout = config.get("lora_dropout", float, 0.0)
        self._rank, self._ranks = config.get("r", int, 8), _patterns(config, "rank_pattern", int)
        self._alpha, self._alphas = config.get("lora_alpha", float, 8.0), _patterns(config, "alpha_pattern", float)
        self._rank_stabilized = config.get("use_rslora", bool, False)
        self.parameters = [str(name) for name in config.get("target_parameters", list, [])]
        # Before 0.19, PEFT took every stack of experts for [experts, in, out].
        self.stacks_inputs_first = bool(re.match(r"0\.1[0-8]\.", config.get("peft_version", str, "")))

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        rank, alpha = _first_match(self._ranks, name, self._rank), _first_match(self._alphas, name, self._alpha)
        if rank < 1 or not math.isfinite(alpha):
            raise ValueError(f"{name} has rank {rank} and alpha {alpha}")
        return rank, alpha / (math.sqrt(rank) if self._rank_stabilized else rank)


def _patterns(config: Config, key: str, kind: type) -> dict[re.Pattern[str], Any]:
    table, patterns = config.get(key, dict, {}), {}
    for text in table:
        # A repeated group, or many repeats or choices in a row, can take a regular expression years to match.
        if re.search(r"\)[*+{]", text) or len(re.findall(r"[*+?{]|\(", text)) > 5:
            raise ValueError(f"{key} has {text!r:.60}, which has a repeated group or over five repeats and groups")
        try:
            patterns[re.compile(rf"(.*\.)?({text})$")] = Config(table, f"{key}.").get(text, kind)
        except re.error as error:
            raise ValueError(f"{key} has {text!r:.60}, which is no regular expression: {error}") from None
    return patterns


def _first_match(patterns: dict[re.Pattern[str], Any], name: str, default: Any) -> Any:
    return next((value for pattern, value in patterns.items() if pattern.match(name)), default)
