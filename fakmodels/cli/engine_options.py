"""The flags of the commands that generate."""

import json
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from .options import ModelOptions
from .terminal import note

if TYPE_CHECKING:
    from ..decoder import Decoder
    from ..generation import Engine
    from ..parallel import Link, Member, Team
    from ..text import Tokenizer


@dataclass(kw_only=True)
class EngineOptions(ModelOptions):
    draft: str | None = None
    """Speculative decoding: a smaller model, in any form of --model; mtp; ngram; or off. By default mtp or ngram."""
    draft_quantize: Literal["int8", "int4", "fp8"] | None = None
    """Quantise the draft model as it loads."""
    precision: Literal["fast", "exact"] | None = None
    """fast, the default, rounds a matmul's inputs where that saves time. exact never does."""
    tensor_parallel: int = 1
    """Divide the model among so many processes, which take a GPU each or share the CPU's threads."""

    @property
    def draft_model(self) -> str | None:
        return None if self.draft in ("mtp", "ngram", "off") else self.draft

    def team(self) -> "AbstractContextManager[Team | None]":
        """A block around the command. Its other processes start as the model loads."""
        if not 1 <= self.tensor_parallel <= 64:
            raise ValueError(f"--tensor-parallel must be from 1 to 64, not {self.tensor_parallel}")
        if self.tensor_parallel == 1:
            return nullcontext()
        from ..parallel import Team
        from ..utils.devices import choose_device

        return Team(self.tensor_parallel, choose_device(self.device), self._follow)

    def load(self, member: "Member | None" = None) -> "Decoder":
        if self.draft_quantize and self.draft_model is None:
            raise ValueError("--draft-quantize needs a model as --draft")
        if member is None:
            return super().load()
        from ..checkpoint import load
        from ..parallel import load_share

        options = {"dtype": self.dtype, "quantize": self.quantize, "adapter": self.adapter, "revision": self.revision}
        return load_share(member, lambda **share: load(self.model, **options, **share))  # type: ignore[arg-type]

    def start_engine(
        self, model: "Decoder", tokenizer: "Tokenizer", team: "Team | None" = None, **limits: Any
    ) -> "Engine":
        from ..generation import Engine

        new_engine: Any = Engine
        if team is not None:
            from ..parallel import Leader

            team.tell(json.dumps(limits).encode())
            new_engine = partial(Leader, team)
        engine: Engine = new_engine(model, tokenizer, **limits, **self._engine_settings(model))
        labelled = {"": model} | {f"{name}: ": adapter.model for name, adapter in engine.adapters.items()}
        for label, each in labelled.items():
            usage = each.origin.usage
            if usage.prompt_template:
                note(f"{label}This model was trained on prompts of the form {usage.prompt_template!r}")
            if usage.system:
                note(f"{label}A chat with no system prompt gets that of its training: {usage.system!r:.300}")
        return engine

    def _engine_settings(self, model: "Decoder") -> dict[str, Any]:
        from ..checkpoint import load

        draft = load(self.draft_model, model.device, quantize=self.draft_quantize) if self.draft_model else self.draft
        return {"draft": draft, "precision": self.precision, "exclusive": True}

    def _follow(self, link: "Link") -> None:
        """What each of the other processes does."""
        from ..parallel import Follower

        self.set_up_process()
        model = self.load(link)
        tokenizer = self.load_tokenizer()
        Follower(link, model, tokenizer, **json.loads(link.listen()), **self._engine_settings(model)).follow()
