"""Reading an adapter in PEFT's format: LoRA pairs, and whole tensors that take the place of the base's."""

import logging
import re
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from ...decoder import Decoder
from ...families.draft_head import PREFIX as DRAFT_HEAD
from ...layers.matrices import named_matrices
from ...lora import Pairs
from ...utils.config_reader import ConfigReader
from ...utils.errors import errors_in
from ..architecture import Architecture
from ..fingerprint import first_values_fingerprint
from ..notes import ADAPTER_NOTES, read_optional, usage_in
from ..packing import quantization
from ..safetensors.names import HEAD, TABLE, our_name
from ..safetensors.reading import FLOATS, Stored, open_file, pieces
from .config import ADAPTER_WEIGHTS, PREFIX, PeftConfig
from .pairs import Pair, place_pairs

log = logging.getLogger("fakmodels")
_EMBEDDING = TABLE.removesuffix(".weight")
_STORAGE_SUFFIXES = ("", "_blocks", "_scales")  # of the tensors that hold a matrix, dense or packed


class Adapter:
    """An adapter's folder. Every tensor in it is accounted for.

    It is applied in two steps: `replace_tensors` before the base's weights are read, and `attach` after.
    """

    def __init__(self, folder: Path, cls: type[Decoder]) -> None:
        self.folder = folder
        self._place = f"the adapter in {folder}"
        # All three are by our names.
        self._pairs: dict[str, Pair] = {}
        self._saved: dict[str, Tensor] = {}  # of modules_to_save: trained copies, which share nothing with the base
        self._base: dict[str, Tensor] = {}  # the base's own embedding and head, as they were in training
        with errors_in(self._place):
            self._config = PeftConfig(folder)
            self._notes = read_optional(folder / ADAPTER_NOTES)
            self.usage = usage_in(self._notes)
            self._read_tensors(cls)

    @property
    def holds_whole_tensors(self) -> bool:
        return bool(self._base or self._saved)

    def resized(self, architecture: Architecture) -> Architecture:
        """With the vocabulary that the adapter was trained with, to which tokens may have been added."""
        whole = self._base | self._saved
        rows = [len(whole[name]) for name in (TABLE, HEAD) if name in whole]
        with errors_in(self._place):
            return architecture.with_vocabulary(rows[0]) if rows else architecture

    def replace_tensors(
        self, architecture: Architecture, tensors: dict[str, Stored]
    ) -> tuple[Architecture, dict[str, Tensor]]:
        """The adapted architecture, and the tensors that the adapter brings. Those they replace leave `tensors`."""
        architecture = self.resized(architecture)
        with errors_in(self._place):
            self._check_modules_to_save(architecture)
            new = self._changed_tensors(architecture.spec.tied, tensors)
            if architecture.spec.tied and _head_differs(new):
                architecture = architecture.untied()
                tensors |= {HEAD + end: tensors[TABLE + end] for end in _STORAGE_SUFFIXES if TABLE + end in tensors}
            elif architecture.spec.tied:
                new.pop(HEAD, None)
            _check_replacements(architecture, new, tensors)
        for name in new:
            for suffix in _STORAGE_SUFFIXES:
                tensors.pop(name + suffix, None)
        return architecture, new

    def attach(self, model: Decoder) -> None:
        """Give the model the LoRA pairs, in float32, and freeze everything else."""
        pairs = {name: pair for name, pair in self._pairs.items() if name != _EMBEDDING}
        with errors_in(self._place):
            placed = place_pairs(model, self._config, pairs)
        model.requires_grad_(False)
        for (module, name), lora in placed.items():
            module.adapt(name, lora.to(model.device))

    def only_pairs(self, model: Decoder, tensors: dict[str, Stored]) -> Pairs:
        """In place of both steps, for a loaded base that must stay as it is. `tensors` are those of its files."""
        with errors_in(self._place):
            self._check_modules_to_save(Architecture(type(model), model.spec, None))
            whole = [TABLE] if _EMBEDDING in self._pairs else self._changed_tensors(model.spec.tied, tensors)
            if whole:
                raise ValueError(f"it changes all of {min(whole)}, so it cannot share a base: load it by itself")
            placed = place_pairs(model, self._config, self._pairs)
        loras = {(path, name): placed.get((module, name)) for path, module, name in named_matrices(model)}
        return {place: (lora.a, lora.b, lora.scale) for place, lora in loras.items() if lora is not None}

    def check_base(self, model: Decoder) -> None:
        """Refuse a base that is not the one that the adapter was trained on. Other tools' adapters cannot tell."""
        if "base_fingerprint" in self._notes:
            is_same = self._notes["base_fingerprint"] in (None, model.origin.fingerprint)
        else:
            is_same = self._fits_earlier_run(model)
        if not is_same:
            base = model.origin.source
            raise ValueError(
                f"{base} has changed since {self._place} was trained on it: "
                "give the base that you mean as the model, and this as adapter"
            )

    def _fits_earlier_run(self, model: Decoder) -> bool:
        """Earlier releases hashed the weights in memory, so only a base that is loaded as it was then can be told."""
        run = ConfigReader(read_optional(self.folder / "run.json")).table("settings")
        stored = run.get("base_model", str, None)
        loaded_as = str(model.dtype).removeprefix("torch."), quantization(model)
        is_sliced = any(module.cuts for _, module, _ in named_matrices(model))
        if stored is None or is_sliced or loaded_as != (run.get("dtype", str, None), self.usage.quantize):
            return True
        is_same = stored == first_values_fingerprint(model, with_adapter=False)
        if not is_same and (self.usage.quantize == "int4" or model.origin.file):  # whose bytes vary with the device
            log.warning("The adapter's base has changed, or it was trained on another kind of processor")
            return True
        return is_same

    def _read_tensors(self, cls: type[Decoder]) -> None:
        halves: dict[str, dict[str, Tensor]] = defaultdict(dict)
        others = {}
        for stored_name, stored in open_file(self.folder / ADAPTER_WEIGHTS).items():
            key = stored_name.removeprefix(PREFIX)
            if our_name(cls, key) is None or key.startswith(DRAFT_HEAD):
                continue
            if stored.dtype not in FLOATS or not stored.shape or 0 in stored.shape:
                raise ValueError(f"{stored_name} is not a LoRA matrix")
            if not all(piece.isfinite().all() for piece in pieces(stored)):
                raise ValueError(f"{stored_name} holds values that are not finite")
            half = re.fullmatch(r"(?P<module>.+)\.lora_(embedding_)?(?P<half>[AB])(\.weight)?", key)
            if half and stored.is_float_matrix:
                halves[half["module"]][half["half"]] = stored.map().to(torch.float32, copy=True)
            else:
                others[key] = stored
        for module, pair in halves.items():
            self._add_pair(str(our_name(cls, module)), module, pair)
        for key, stored in others.items():
            self._add_whole(str(our_name(cls, key)), key, stored)
        if not self._pairs:
            raise ValueError("it holds no LoRA pair for the text model")

    def _add_pair(self, name: str, module: str, halves: dict[str, Tensor]) -> None:
        for half in {"A", "B"} - halves.keys():
            if name == _EMBEDDING:
                raise ValueError(f"it changes the embedding, but lacks {module}.lora_embedding_{half}")
            raise ValueError(f"it lacks {module}.lora_{half}.weight")
        self._pairs[name] = Pair(module, halves["A"], halves["B"])

    def _add_whole(self, name: str, key: str, stored: Stored) -> None:
        """PEFT stores the embedding and head when they were resized or adapted, under the names of its wrappers."""
        module, _, leaf = name.rpartition(".")
        wrapped, _, wrapper = module.rpartition(".")
        if wrapper in ("base_layer", "original_module", "modules_to_save"):
            name = f"{wrapped}.{leaf}"
        is_vocabulary = name in (TABLE, HEAD) and stored.is_float_matrix
        if wrapper == "base_layer" and not (is_vocabulary and wrapped in self._pairs):
            raise ValueError(f"{key} is neither part of a LoRA pair nor the embedding or head beneath one")
        if wrapper not in ("base_layer", "original_module") and self._is_saved(name, key):
            self._saved[name] = stored.map()
        elif is_vocabulary:
            self._base[name] = stored.map()
        else:
            raise ValueError(f"{key} is not a LoRA matrix, and modules_to_save does not name it")

    def _is_saved(self, name: str, key: str) -> bool:
        """With ensure_weight_tying, the head shares the embedding's trained copy, whichever of them is named."""
        if self._config.keeps_tying and name in (TABLE, HEAD):
            return self._config.saves(key) or self._config.saves(TABLE) or self._config.saves(HEAD)
        return self._config.saves(key)

    def _check_modules_to_save(self, architecture: Architecture) -> None:
        """A name that matches no module is passed over, as in PEFT: many configs list "score" or "classifier"."""
        if not self._config.modules_to_save:
            return
        held = set(self._saved)
        if architecture.spec.tied and self._config.keeps_tying and held & {TABLE, HEAD}:
            held |= {TABLE, HEAD}
        for name in architecture.on_meta().state_dict():
            is_named = any(f".{module}." in f".{name}" for module in self._config.modules_to_save)
            if is_named and name not in held:
                raise ValueError(f"modules_to_save covers {name}, which it does not hold")

    def _changed_tensors(self, tied: bool, tensors: dict[str, Stored]) -> dict[str, Tensor]:
        """A tied base has one matrix for both its embedding and its head, until either gets a trained copy."""
        base = dict(self._base)
        saved = dict(self._saved)
        if tied:
            base = _for_both(base)
        if tied and self._config.keeps_tying:
            saved = _for_both(saved)
        new = base | saved
        for name in {TABLE, HEAD} & new.keys():
            if _is_stored(new[name], tensors.get(TABLE if tied else name)):
                del new[name]

        # A lookup in the sum is the sum of the lookups, so the embedding's pair is merged into its table.
        if pair := self._pairs.get(_EMBEDDING):
            table = new[TABLE].float() if TABLE in new else _dense_table(tensors)
            rank, scale = self._config.rank_and_scale(pair.name)
            vocabulary, width = table.shape
            pair.check_shapes(rank, outputs=width, inputs=vocabulary)
            new[TABLE] = torch.addmm(table, pair.a.T, pair.b.T, alpha=scale)
        return new


def _for_both(whole: dict[str, Tensor]) -> dict[str, Tensor]:
    """The embedding or head as both of them. Where there are two, PEFT loads the head last."""
    shared = whole.get(HEAD, whole.get(TABLE))
    return whole if shared is None else whole | {TABLE: shared, HEAD: shared}


def _head_differs(new: dict[str, Tensor]) -> bool:
    if TABLE in new and HEAD in new:
        return not torch.equal(new[TABLE], new[HEAD])
    return TABLE in new or HEAD in new


def _is_stored(tensor: Tensor, stored: Stored | None) -> bool:
    if stored is None or stored.shape != tensor.shape or not stored.is_float_matrix:
        return False
    start = 0
    for piece in pieces(stored):
        if not torch.equal(piece.double(), tensor[start : start + len(piece)].double()):
            return False
        start += len(piece)
    return True


def _dense_table(tensors: dict[str, Stored]) -> Tensor:
    if TABLE not in tensors or not tensors[TABLE].is_float_matrix:
        raise ValueError("it adapts the embedding, which takes a base whose own is stored unquantised")
    return tensors[TABLE].map().float()


def _check_replacements(architecture: Architecture, new: dict[str, Tensor], tensors: dict[str, Stored]) -> None:
    if not new:
        return
    state = architecture.on_meta().state_dict()
    for name, tensor in new.items():
        if name not in state or not (name in tensors or f"{name}_blocks" in tensors):
            raise ValueError(f"the base has no tensor {name} for it to replace")
        if tensor.shape != state[name].shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but this model's is {list(state[name].shape)}")
    for name in {TABLE, HEAD} & (tensors.keys() - new.keys()):
        if tensors[name].shape[:1] != (architecture.spec.vocab_size,):
            raise ValueError(f"it changes the vocabulary to {architecture.spec.vocab_size:,} tokens, but lacks {name}")
