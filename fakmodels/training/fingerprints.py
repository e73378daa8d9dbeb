"""Hashes by which a resumed run knows that its data and its model are the same.

Runs store them, so the bytes that are hashed must never change.
"""

import hashlib
import json
from array import array
from collections.abc import Sequence

import torch

from ..checkpoint.fingerprint import source_fingerprint
from ..data import Item, Prompt, sequences_of
from ..decoder import Decoder
from ..ops import IGNORED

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


def files_fingerprint(model: Decoder) -> str:
    """Of what it was loaded from, or else of the config that it was built from."""
    return model.origin.fingerprint or source_fingerprint(model.origin.config or {}, {})


def weights_fingerprint(model: Decoder, with_adapter: bool) -> str:
    """Its files', and a spread of each tensor in memory, where it may have been changed since.

    Quantised tensors are left to the files', because processors break the ties of quantising differently.
    """
    digest = hashlib.sha256(files_fingerprint(model).encode())
    for name, tensor in sorted(model.state_dict().items()):
        if not name.endswith(("_blocks", "_scales")) and (with_adapter or "_lora." not in name):
            places = torch.arange(_SPREAD, device=tensor.device) * (tensor.numel() - 1) // (_SPREAD - 1)
            digest.update(tensor.flatten()[places].cpu().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
