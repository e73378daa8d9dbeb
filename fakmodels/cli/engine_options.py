"""The flags of the commands that generate."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from .options import ModelOptions
from .terminal import note

if TYPE_CHECKING:
    from ..decoder import Decoder
    from ..generation import Engine
    from ..text import Tokenizer


@dataclass(kw_only=True)
class EngineOptions(ModelOptions):
    draft: str | None = None
    """Speculative decoding: a smaller model, in any form of --model; mtp; ngram; or off. By default mtp or ngram."""
    draft_quantize: Literal["int8", "int4", "fp8"] | None = None
    """Quantise the draft model as it loads."""
    precision: Literal["fast", "exact"] | None = None
    """fast, the default, rounds a matmul's inputs where that saves time. exact never does."""

    @property
    def draft_model(self) -> str | None:
        return None if self.draft in ("mtp", "ngram", "off") else self.draft

    def load(self) -> "Decoder":
        if self.draft_quantize and self.draft_model is None:
            raise ValueError("--draft-quantize needs a model as --draft")
        return super().load()

    def start_engine(self, model: "Decoder", tokenizer: "Tokenizer", **limits: Any) -> "Engine":
        from ..checkpoint import load
        from ..generation import Engine

        draft: Any = self.draft
        if self.draft_model:
            draft = load(self.draft_model, model.device, quantize=self.draft_quantize)
        engine = Engine(model, tokenizer, **limits, draft=draft, precision=self.precision, exclusive=True)
        labelled = {"": model} | {f"{name}: ": adapter.model for name, adapter in engine.adapters.items()}
        for label, each in labelled.items():
            usage = each.origin.usage
            if usage.prompt_template:
                note(f"{label}This model was trained on prompts of the form {usage.prompt_template!r}")
            if usage.system:
                note(f"{label}A chat with no system prompt gets that of its training: {usage.system!r:.300}")
        return engine
