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
    """Speculative decoding: a smaller model of the same vocabulary, in any form of --model; ngram (default); or off."""
    draft_quantize: Literal["int8", "int4"] | None = None
    """Quantise the draft model as it loads."""
    precision: Literal["fast", "exact"] | None = None
    """fast (default) rounds a matmul's inputs where that saves time; exact never; auto mostly for quantised weights."""

    @property
    def draft_model(self) -> str | None:
        return None if self.draft in ("ngram", "off") else self.draft

    def load(self) -> "Decoder":
        if self.draft_quantize and self.draft_model is None:
            raise ValueError("--draft-quantize needs a model as --draft")
        return super().load()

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

        if self.draft_model is None:
            return cast("Draft", self.draft)
        return load(self.draft_model, model.device, quantize=self.draft_quantize)
