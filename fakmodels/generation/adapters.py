"""Many adapters in one engine.

The engine runs a variant of the user's model, on the same weights, in which each adapted matrix has a bank of every
adapter's pair. Each adapter has a slot in the banks, and slot 0 is the base. A pass is told the slot of each token, in
the fixed tensor that also holds the ids and positions. So one recorded step serves any mix of adapters.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..checkpoint.loading import load_pairs
from ..checkpoint.sources.tokenizer_choice import check_same_tokenizer
from ..decoder import Decoder
from ..lora import Pairs, banks_of, has_adapter, with_banks
from ..origin import Usage
from ..text import Tokenizer
from .inputs import Slots
from .request import Adapter

AdapterSources = Mapping[str, str | Path | Pairs]  # by name: a folder or a hub id, or pairs that are in memory


class Adapters:
    def __init__(self, base: Decoder, tokenizer: Tokenizer | None, sources: AdapterSources) -> None:
        if not isinstance(sources, Mapping) or not all(isinstance(name, str) and name for name in sources):
            raise TypeError(f'adapters must map names to folders, as in {{"support": folder}}, not {sources!r:.60}')
        if has_adapter(base) or any(hasattr(module, "base_layer") for module in base.modules()):  # ours, or PEFT's
            raise ValueError("this model has an adapter already: load its base, and name every adapter that it serves")
        loaded = {name: _load(base, tokenizer, name, source) for name, source in sources.items()}
        banks = banks_of(base, [{}, *(pairs for pairs, _ in loaded.values())])
        self.slots = Slots()
        self.mixed = with_banks(base, banks, self.slots.of)
        self.by_name: dict[str, Adapter] = {}
        for slot, (name, (_, usage)) in enumerate(loaded.items(), 1):
            alone = with_banks(base, banks, partial(_all_in, slot, base.device))
            alone.origin = replace(base.origin, usage=usage)
            self.by_name[name] = Adapter(name, slot, alone)


def _load(base: Decoder, tokenizer: Tokenizer | None, name: str, source: str | Path | Pairs) -> tuple[Pairs, Usage]:
    if isinstance(source, Mapping):
        return source, base.origin.usage
    try:
        adapter, pairs = load_pairs(base, source)
        if tokenizer is not None:
            check_same_tokenizer(adapter.folder, tokenizer)
    except ValueError as error:
        raise ValueError(f"cannot serve the adapter {name!r}: {error}") from None
    return pairs, adapter.usage


def _all_in(slot: int, device: torch.device, tokens: int) -> Tensor:
    return torch.full([tokens], slot, device=device)
