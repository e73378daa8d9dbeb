"""Many adapters in one engine.

The engine runs a variant of the user's model, on the same weights, in which each adapted matrix has a bank of every
adapter's pair. Each adapter has a slot in the banks, and slot 0 is the base. A pass is told the slot of each token, in
the fixed tensor that also holds the ids and positions. So one recorded step serves any mix of adapters.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from .. import ops
from ..checkpoint.loading import load_pairs
from ..checkpoint.sources.tokenizer_choice import check_same_tokenizer
from ..decoder import Decoder
from ..layers.feed_forward import Experts
from ..layers.halves import halves_of
from ..layers.matrices import Matrices
from ..lora import Pairs, Place, has_adapter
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


def banks_of(model: Decoder, adapters: Sequence[Pairs]) -> dict[Place, ops.Bank]:
    """For each matrix that any of them adapts. Adapter i has slot i."""
    backend = ops.backends.running(model.device, model.dtype)
    banks = {}
    for path, name in {place for pairs in adapters for place in pairs}:
        module = model.get_submodule(path)
        assert isinstance(module, Matrices)
        dtype = backend.bank_dtype(module.matrix(name))
        bank = ops.Bank.of([pairs.get((path, name)) for pairs in adapters], model.device, dtype)
        if isinstance(module, Experts) and module.is_apart and name == "gate_up_proj":
            for half, b in zip(module.projections[name], halves_of(bank.b.mT, module.spec.interleaved), strict=True):
                banks[path, half] = bank._replace(b=b.mT.contiguous())
        else:
            banks[path, name] = bank
    return banks


def with_banks(model: Decoder, banks: Mapping[Place, ops.Bank], slots: Callable[[int], Tensor]) -> Decoder:
    """A variant on the same weights, in which each token takes the adapter that `slots` gives it."""
    variant = model.variant(lambda module: module)
    for (path, name), bank in banks.items():
        module = variant.get_submodule(path)
        assert isinstance(module, Matrices)
        module.banked = {**module.banked, name: ops.Banked(bank, slots)}
    return variant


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
