"""The flags of the commands that generate."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, cast

from .options import ModelOptions

if TYPE_CHECKING:
    from ..decoder import Decoder
    from ..generation import Engine
    from ..generation.speculation import Draft
    from ..text import Tokenizer


@dataclass(kw_only=True)
class EngineOptions(ModelOptions):
    draft: str | None = None
    """What guesses tokens ahead: a smaller model with the same vocabulary, ngram (the default), or off."""
    draft_quantize: Literal["int8", "int4"] | None = None
    """Quantise the draft model as it loads."""
    precision: Literal["fast", "exact", "auto"] | None = None
    """exact keeps the inputs of every matmul in floats; fast rounds them wherever that saves time."""

    def start_engine(
        self, model: "Decoder", tokenizer: "Tokenizer", max_batch: int, cache_bytes: int | None = None
    ) -> "Engine":
        from ..generation import Engine

        return Engine(
            model,
            tokenizer,
            max_batch=max_batch,
            cache_bytes=cache_bytes,
            draft=self._load_draft(model),
            precision=self.precision,
            exclusive=True,
        )

    def _load_draft(self, model: "Decoder") -> "Draft":
        from ..checkpoint import load

        if self.draft is not None and self.draft not in ("ngram", "off"):
            return load(self.draft, model.device, quantize=self.draft_quantize)
        if self.draft_quantize:
            raise ValueError("--draft-quantize needs a model as --draft")
        return cast("Draft", self.draft)
