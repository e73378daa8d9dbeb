"""`fakmodels verify`: check a checkpoint on this device."""

import itertools
import logging
import platform
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from .options import ModelOptions, installed_version

if TYPE_CHECKING:
    import torch


_TEXT = (
    "The lighthouse keeper counted 214 steps each morning, and wrote the weather in a green book. "
    "On the third of March she noted: wind from the north-west, two ships, no rain. "
    "Why did the lamp turn more slowly in winter? The oil thickens in the cold, her brother said.\n"
    "def mean(values):\n    return sum(values) / len(values)\n"
)


@dataclass(kw_only=True)
class Options(ModelOptions):
    """Compare a model with the plain reference, layer by layer: whole, cached, backward and in transformers."""

    model: str = ""
    """A name, a hub id, a folder or a file. Without one, only the system is described."""
    tokens: int = 160
    """The length of the text. A sliding window or an indexer's budget is tested only by a longer text."""
    transformers: bool = True
    """Also run transformers, if it is installed and memory allows."""
    precision: Literal["fast", "exact"] = "fast"
    """The arithmetic to check. The limits allow for its rounding, so exact is the strictest."""


def run(options: Options) -> int:
    from .. import ops
    from ..checkpoint.packing import quantization
    from ..spec import AttentionSpec
    from ..utils.devices import choose_device
    from ..verification import MAX_TOKENS, MIN_TOKENS, verify

    if not MIN_TOKENS <= options.tokens <= MAX_TOKENS:
        raise ValueError(f"--tokens must be from {MIN_TOKENS} to {MAX_TOKENS}, not {options.tokens}")
    if not options.model:
        _report_system(choose_device(options.device))
        return 0
    model = options.load()
    _report_system(model.device)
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
    departures: dict[int, str] = {}  # by the stages that are left, since every run ends at the head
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
    if (budget := max(mixer.most_chosen for mixer in mixers)) >= len(ids):
        print(f"The text is inside the budget of {budget} keys: --tokens {budget + MIN_TOKENS} would test the indexer.")
    if departures:
        print(f"Mismatch. The first stage that departs from the reference is {departures[max(departures)]}.")
        return 1
    print("Every stage agrees with the reference.")
    backend = ops.backends.running(model.device, model.dtype)
    faults = backend.guard.faults.values() if isinstance(backend, ops.backends.Graphed) else ()
    for fault in faults:
        print(f"But a faster path was turned off. {fault}")
    return 1 if faults else 0


def _report_system(device: "torch.device") -> None:
    """What a bug report needs. It names neither the user nor the machine."""
    import torch

    described = {
        "fakmodels": installed_version("fakmodels"),
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": str(torch.__version__),
    }
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        described["CUDA"] = str(torch.version.cuda)
        described["Triton"] = installed_version("triton", "triton-windows")
        described["GPU"] = f"{torch.cuda.get_device_name(device)}, compute capability {major}.{minor}"
    for name, value in described.items():
        print(f"{name:15}{value}")
