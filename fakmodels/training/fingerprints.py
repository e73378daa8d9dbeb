"""Hashes by which a resumed run knows that its data and its model are the same.

Runs store them, so the bytes that are hashed must never change.
"""

import hashlib
import json
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Final

import torch

from ..checkpoint.fingerprint import source_fingerprint
from ..checkpoint.packing import quantization
from ..checkpoint.peft.config import ADAPTER_WEIGHTS
from ..checkpoint.sharding import bytes_at
from ..data import Item, Prompt, sequences_of
from ..decoder import Decoder
from ..ops import IGNORED
from ..origin import Start

_QUANTIZED_AT_LOAD: Final = ("int8", "int4", "fp8")
_SPREAD = 1024  # values of each tensor


def data_fingerprints(examples: Sequence[Item], dated_rows: str | None) -> dict[str, str | None]:
    """Some templates write today's date into each prompt. The hash of the rows then stands in for the prompts'."""
    labelled = hashlib.sha256()
    unlabelled = hashlib.sha256()
    for item in examples:
        if isinstance(item, Prompt):
            labelled.update(json.dumps(item.cells, default=str).encode())
    for example in sequences_of(examples):
        labels = example.labels
        learnt = [label for label in labels if label != IGNORED]
        given = [token for token, label in zip(example.ids, labels, strict=True) if label != token]
        labelled.update(array("i", [*learnt, IGNORED]))  # the last one parts an example from the next
        unlabelled.update(array("i", given))
    prompts = {} if dated_rows else {"prompt_text": unlabelled.hexdigest()}
    return {"data": labelled.hexdigest(), "rows": dated_rows, **prompts}


def start_of(model: Decoder) -> Start | None:
    """None if no files hold this model."""
    origin = model.origin
    if origin.source is None or model.retrained:
        return None
    quantize = next((each for each in _QUANTIZED_AT_LOAD if each == quantization(model)), None)
    start = Start(origin.source, origin.fingerprint, origin.revision, quantize)
    if origin.adapter is None:
        return start
    if not (origin.adapter / ADAPTER_WEIGHTS).is_file():
        return None
    with (origin.adapter / ADAPTER_WEIGHTS).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return replace(start, adapter=str(origin.adapter), adapter_fingerprint=digest)


def files_fingerprint(model: Decoder) -> str:
    """Of what it was loaded from, or else of the config that it was built from."""
    return model.origin.fingerprint or source_fingerprint(model.origin.config or {}, {})


def weights_fingerprint(model: Decoder, with_adapter: bool) -> str:
    """Its files', and a spread of each tensor in memory, where it may have been changed since.

    Quantised tensors are left to the files', because processors break the ties of quantising differently.
    """
    digest = hashlib.sha256(files_fingerprint(model).encode())
    for name, tensor in sorted(model.state_dict(keep_vars=True).items()):
        if not name.endswith(("_blocks", "_scales")) and (with_adapter or "_lora." not in name):
            places = torch.arange(_SPREAD, device="cpu") * (tensor.numel() - 1) // (_SPREAD - 1)
            digest.update(bytes_at(tensor, places))
    return digest.hexdigest()
