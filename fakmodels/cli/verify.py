"""`fakmodels verify`: check a checkpoint on this device."""

import itertools
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ..utils.escaping import escaped
from .options import ModelOptions

if TYPE_CHECKING:
    import torch

    from ..decoder import Decoder
    from ..proof.result import Result

_TEXT = (
    "The lighthouse keeper counted 214 steps each morning, and wrote the weather in a green book. "
    "On the third of March she noted: wind from the north-west, two ships, no rain. "
    "Why did the lamp turn more slowly in winter? The oil thickens in the cold, her brother said.\n"
    "def mean(values):\n    return sum(values) / len(values)\n"
)


@dataclass(kw_only=True)
class Options(ModelOptions):
    """Compare a model with the plain reference, layer by layer: whole, through the cache, and in transformers."""

    model: str = ""
    """A name, a hub id, a folder or a file. Without one, only the system and its GPU's kept trials are listed."""
    tokens: int = 160
    """The length of the text. A sliding window is tested only by a text longer than it."""
    transformers: bool = True
    """Also run transformers, if it is installed and memory allows."""
    precision: Literal["fast", "exact", "auto"] = "fast"
    """The arithmetic to check. The limits allow for its rounding, so exact is the strictest."""


def run(options: Options) -> int:
    from .. import ops
    from ..checkpoint.packing import quantization
    from ..spec import AttentionSpec
    from ..verification import MAX_TOKENS, MIN_TOKENS, verify

    if not MIN_TOKENS <= options.tokens <= MAX_TOKENS:
        raise ValueError(f"--tokens must be from {MIN_TOKENS} to {MAX_TOKENS}, not {options.tokens}")
    if not options.model:
        _report_kept_trials(options.device)
        return 0
    model = options.load()
    _report_system(model.device)
    trials_are_sound = _run_trials(model)
    try:
        ids = options.load_tokenizer().encode(_TEXT)
    except FileNotFoundError:
        logging.getLogger("fakmodels").warning("The model has no tokenizer: using the text's bytes as token ids")
        ids = [byte % model.spec.vocab_size for byte in _TEXT.encode()]
    ids = list(itertools.islice(itertools.cycle(ids), min(options.tokens, model.spec.context)))

    weights = quantization(model) or str(model.dtype).removeprefix("torch.")
    place = f"on {model.device}, {ops.backend(model.device, model.dtype)} back end"
    print(f"{options.model}: {weights}, {place}, {options.precision} precision, {len(ids)} tokens")
    print(f"{'run':15}{'worst stage':13}{'error':9}limit", flush=True)
    departures: dict[int, str] = {}  # by the stages that are left, since every run ends at the logits
    runs = verify(model, ids, transformers=options.transformers, precision=options.precision)
    for name, stages in runs.items():
        if isinstance(stages, str):
            print(f"{name:15}skipped: {stages}")
            continue
        departed = [stage for stage in stages if not stage.agrees]
        shown = departed[0] if departed else max(stages, key=lambda stage: stage.error / stage.limit)
        print(f"{name:15}{shown.name:13}{shown.error:<9.1e}{shown.limit:<9.1e}{'MISMATCH' if departed else 'ok'}")
        if departed:
            departures.setdefault(len(stages) - stages.index(shown), f"{shown.name} ({name})")
    mixers = [layer.attention for layer in model.spec.layers]
    window = max((mixer.window or 0 for mixer in mixers if isinstance(mixer, AttentionSpec)), default=0)
    if window >= len(ids):
        print(f"The text is inside the window of {window}: --tokens {window + MIN_TOKENS} would test the sliding.")
    if departures:
        print(f"Mismatch. The first stage that departs from the reference is {departures[max(departures)]}.")
        return 1
    print("Every stage agrees with the reference.")
    if not trials_are_sound:
        print("What failed in the trials above is turned off, and was not used.")
    return 0 if trials_are_sound else 1


def _report_system(device: "torch.device") -> dict[str, str]:
    from ..proof.result import system

    described = system(device)
    for name, value in described.items():
        print(f"{name:15}{value}")
    return described


def _report_kept_trials(device: str | None) -> None:
    from ..proof.result import all_kept
    from ..utils.devices import choose_device

    results = all_kept(_report_system(choose_device(device)))
    for result in results:
        _report(result)
    if not results:
        print("No trial of faster kernels is kept for this system. Give --model to check a model.")


def _run_trials(model: "Decoder") -> bool:
    """On a GPU, anew, so that the rest checks what a later run will use. False if anything in them failed."""
    from .. import ops, proof

    if not proof.applies_to(model) or ops.backends.forced_backend():
        return True
    results = [proof.settle(model, "generation", afresh=True), proof.settle(model, "training", afresh=True)]
    for result in results:
        _report(result)
    print()
    return not any(result.fault for result in results)


def _report(result: "Result") -> None:
    print("", *map(escaped, result.report()), sep="\n")
