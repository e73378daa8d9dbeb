"""What a run learns from: answers (sft), preferences (dpo), rewards for its own (grpo), or a teacher (distill)."""

from ..recipe import Recipe
from .distill import Distill
from .dpo import Dpo
from .grpo import Grpo
from .objective import Objective, Setup, Tally, Totals
from .sft import Sft

__all__ = ["Objective", "Setup", "Tally", "Totals", "foreign_options", "objective_of"]

_OBJECTIVES: dict[str, type[Objective]] = {"sft": Sft, "dpo": Dpo, "grpo": Grpo, "distill": Distill}


def foreign_options(objective: type[Objective]) -> list[str]:
    """The recipe's fields that only other objectives take."""
    return [option for each in _OBJECTIVES.values() for option in each.options if option not in objective.options]


def objective_of(recipe: Recipe) -> type[Objective]:
    """The recipe's, if it can follow the rest of the recipe."""
    chosen = _OBJECTIVES[recipe.objective]
    for option in foreign_options(chosen):
        if getattr(recipe, option) != getattr(Recipe, option):
            takers = " or ".join(name for name, each in _OBJECTIVES.items() if option in each.options)
            raise ValueError(f"{option} is for the objective {takers}, and this is {recipe.objective}")
    chosen.check(recipe)
    return chosen
