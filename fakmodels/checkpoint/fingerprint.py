"""Hashes that tell one base model from another, without reading it all.

Adapters and runs store them, so the bytes that are hashed must never change.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import torch

from ..decoder import Decoder
from .safetensors.reading import Stored
from .sharding import bytes_at

_SPOTS = 8  # in each tensor, evenly spaced from its start to its end
_SPOT_BYTES = 64
# Keys that tools rewrite and users edit, and that change no logit.
_INCIDENTAL = {"_name_or_path", "bos_token_id", "eos_token_id", "pad_token_id", "transformers_version", "use_cache"}


def source_fingerprint(config: Mapping[str, Any], tensors: Mapping[str, Stored]) -> str:
    """Of the files, so it is the same for every dtype, quantisation and processor that they are loaded with."""
    settings = {key: value for key, value in config.items() if key not in _INCIDENTAL}
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for name, stored in sorted(tensors.items()):
        digest.update(name.encode())
        length = min(_SPOT_BYTES, stored.nbytes)
        reach = stored.nbytes - length
        for spot in range(_SPOTS):
            digest.update(stored.file.read(stored.start + reach * spot // (_SPOTS - 1), length))
    return digest.hexdigest()


def first_values_fingerprint(model: Decoder, with_adapter: bool) -> str:
    """What earlier releases stored in a run: a hash of the start of each tensor, as it is in memory."""
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict(keep_vars=True).items()):
        if with_adapter or "_lora." not in name:
            digest.update(bytes_at(tensor, torch.arange(min(64, tensor.numel()), device="cpu")))
    return digest.hexdigest()
