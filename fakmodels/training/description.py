"""What run.json tells a person: what was trained, on what, and with the settings that were really used."""

from dataclasses import asdict
from typing import Any

from ..checkpoint.packing import quantization
from ..data import labelled_tokens, sequences_of, token_count
from ..data.sources import names_in
from ..layers.matrices import named_matrices
from .objectives import Objective, foreign_options
from .run_settings import LORA_SETTINGS, RunSettings
from .splits import Splits, default_max_length


def describe(
    objective: Objective, settings: RunSettings, splits: Splits, data: object, eval_data: object
) -> dict[str, Any]:
    setup = objective.setup
    origin = setup.model.origin
    start = origin.source or "a model with random weights"
    if origin.adapter:
        start = f"{start} with the adapter {origin.adapter}"
    trained = "A LoRA adapter for" if setup.recipe.method == "lora" else "Every weight of"
    sequences = sequences_of(splits.examples)
    items = f"{len(splits.examples):,} {objective.item.__name__.lower()}s"
    way = f"to follow {setup.recipe.teacher}" if setup.recipe.teacher else f"by {setup.recipe.objective}"
    summary = (
        f"{trained} {start}, trained {way} on {items} from {_named(data)}, "
        f"with {len(splits.held_out):,} held out{'' if eval_data is None else f' from {_named(eval_data)}'}."
    )
    return {
        "summary": summary,
        "model": origin.source,
        "data": {
            "names": names_in(data),
            "held_out_names": names_in(eval_data),
            "trained_on": len(splits.examples),
            "held_out": len(splits.held_out),
            "tokens": token_count(sequences),
            "labelled_tokens": labelled_tokens(sequences),
        },
        "settings": _used_settings(objective, settings, splits),
    }


def _named(data: object) -> str:
    return ", ".join(names_in(data)) or "rows in memory"


def _used_settings(objective: Objective, settings: RunSettings, splits: Splits) -> dict[str, Any]:
    """The recipe with each default worked out, less what has no bearing on this run."""
    setup = objective.setup
    model = setup.model
    recipe = setup.recipe
    unused = {*foreign_options(type(objective)), *LORA_SETTINGS}
    used = {name: value for name, value in asdict(recipe).items() if name not in unused}
    used |= {
        "steps": settings.steps,
        "epochs": round(settings.steps / max(settings.steps_per_epoch, 1), 3),
        "lr": settings.lr,
        "max_length": recipe.max_length or default_max_length(model.spec),
        "thinking": {True: "on", False: "off", None: None}[splits.usage.thinking],
        "activation_checkpointing": "on" if model.model.checkpointing else "off",
        "precision": settings.precision,
        "pass_tokens": settings.pass_tokens,
        "eval_every": settings.eval_every if splits.held_out else None,
        "keep": recipe.keep if splits.held_out else "last",
        "dtype": settings.fixed["dtype"],
        "quantize": quantization(model),
        "device": setup.processes.device.type,
        "processes": setup.processes.count,
    }
    if "beta" in used:
        used["beta"] = objective.beta
    if setup.reward:
        used |= {"reward": recipe.reward or setup.reward.names, "reward_weight": setup.reward.weights}
    if recipe.method == "lora":
        used |= _adapter_settings(objective)
    return {name: value for name, value in used.items() if value is not None}


def _adapter_settings(objective: Objective) -> dict[str, Any]:
    """Read off the model, since an adapter that is trained further keeps its own. Those that vary are lists."""
    found: dict[str, set[Any]] = {name: set() for name in LORA_SETTINGS}
    for path, module, matrix in named_matrices(objective.setup.model):
        if lora := module.adapter(matrix):
            rank = lora.a.shape[-2]
            found["rank"].add(rank)
            found["alpha"].add(round(lora.scale * rank, 6))
            found["targets"].add(path.rpartition(".")[2])
            found["dropout"].add(lora.dropout)
    return {name: sorted(each) if len(each) > 1 or name == "targets" else min(each) for name, each in found.items()}
