"""What a run learns from: answers (sft), preferences between two answers (dpo), or rewards for its own (grpo)."""

from .dpo import Dpo
from .grpo import Grpo
from .objective import Objective, Setup, Tally
from .sft import Sft

__all__ = ["OBJECTIVES", "Objective", "Setup", "Tally"]

OBJECTIVES: dict[str, type[Objective]] = {"sft": Sft, "dpo": Dpo, "grpo": Grpo}
