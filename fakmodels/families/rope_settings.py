"""RoPE's keys in a published config, in transformers 4's spelling and in 5's."""

import math
from typing import Any

from ..ops import Rope
from ..utils.config_reader import ConfigReader


def read_rope(config: ConfigReader, scaling: ConfigReader, dim: int) -> Rope:
    """For heads of `dim` channels. `scaling` is the config's rope_scaling table."""
    kind = scaling.get("rope_type", str, scaling.get("type", str, "default"))
    theta = scaling.get("rope_theta", float, config.get("rope_theta", float))
    original_context = scaling.size("original_max_position_embeddings", None)
    if kind not in ("linear", "llama3", "yarn"):
        return Rope(dim, theta, kind)  # which refuses any but "default"

    factor = scaling.get("factor", float)
    if kind == "linear":
        return Rope(dim, theta, kind, factor)

    original_context = config.size("original_max_position_embeddings", original_context)
    original_context = original_context or config.size("max_position_embeddings")
    if kind == "llama3":
        slow_turns = scaling.get("low_freq_factor", float)
        fast_turns = scaling.get("high_freq_factor", float)
        return Rope(dim, theta, kind, factor, original_context, slow_turns, fast_turns)

    return Rope(
        dim,
        theta,
        kind,
        factor,
        original_context,
        slow_turns=scaling.get("beta_slow", float, 1.0),
        fast_turns=scaling.get("beta_fast", float, 32.0),
        truncate=scaling.get("truncate", bool, True),
        amplitude=_yarn_amplitude(scaling, factor),
    )


def score_gain(scaling: ConfigReader, rope: Rope) -> float:
    """What DeepSeek multiplies attention's scores by, so that the channels which do not turn are amplified too."""
    weight = 0.0 if rope.scaling == "default" else scaling.get("mscale_all_dim", float, 0.0)
    return _amplitude(rope.factor, weight) ** 2


def _amplitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn_amplitude(scaling: ConfigReader, factor: float) -> float:
    """As given, or else the paper's, or else DeepSeek's ratio of two weighted forms of the paper's."""
    given = scaling.get("attention_factor", float, None)
    mscale = scaling.get("mscale", float, 1.0)
    mscale_all_dim = scaling.get("mscale_all_dim", float, 0.0)
    if given is not None:
        return given
    if mscale > 0 and mscale_all_dim > 0:
        return _amplitude(factor, mscale) / _amplitude(factor, mscale_all_dim)
    if (mscale, mscale_all_dim) != (1, 0):  # DeepSeek's code would apply it, and transformers would not
        raise ValueError("unsupported setting: rope_scaling's mscale and mscale_all_dim must both be positive")
    return _amplitude(factor)


def with_old_rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 writes `rope_parameters`, which 4 ignores. Both read `rope_theta` and `rope_scaling`."""
    reader = ConfigReader(config)
    new = reader.get("rope_parameters", dict, {})
    old = reader.get("rope_scaling", dict, {})
    config = {key: value for key, value in config.items() if key != "rope_parameters"}
    if not new:
        return config
    if "rope_theta" in new:
        config["rope_theta"] = new["rope_theta"]
    if old and _scaling(old) != _scaling(new):  # transformers would take rope_scaling, and forget the other's theta
        raise ValueError("rope_parameters and rope_scaling disagree: put all of RoPE's settings in rope_parameters")
    return config | {"rope_scaling": _scaling(new)}


def _scaling(settings: dict[str, Any]) -> dict[str, Any]:
    rest = {key: value for key, value in settings.items() if key not in ("type", "rope_theta")}
    return {"rope_type": settings.get("type", "default")} | rest
