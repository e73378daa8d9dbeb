"""A checkpoint's own draft head, for multi-token prediction (MTP).

It is one more layer. From the model's final state at a position and the token after it, it makes a state from which the
model's own head predicts the token after that. Fed its own state and that guess, it goes on. It only ever guesses, so
it is no submodule of the model: it has no part in the state dict, and does not train.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from ..decoder import Decoder
from ..layers import Linear, RMSNorm
from ..layers.hooks import built_in
from ..spec import AttentionSpec, Spec

PREFIX = "mtp."


@built_in
class DraftHead(Decoder):
    """A decoder of one layer like the model's last of attention, with no embedding and no head of its own."""

    def __init__(self, of: Spec) -> None:
        layer = next(layer for layer in reversed(of.layers) if isinstance(layer.attention, AttentionSpec))
        super().__init__(replace(of, layers=(layer,), tied=False))
        del self.model.embed_tokens
        self.register_module("lm_head", None)
        self.pre_fc_norm_embedding = RMSNorm(of.width, **vars(of.norm))
        self.pre_fc_norm_hidden = RMSNorm(of.width, **vars(of.norm))
        self.fc = Linear(2 * of.width, of.width, bias=False)

    def inputs(self, embeddings: Tensor, states: Tensor) -> Tensor:
        """What its layer reads, from the states at some positions and the embeddings of the tokens after them."""
        return self.fc(torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)], dim=-1))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.kept.clear()
        nn.Module._apply(self, fn, recurse)  # noqa: SLF001
        return self


def stored_name(name: str) -> str:
    """A checkpoint's name for a tensor of the head."""
    return PREFIX + name.removeprefix("model.")


def head_name(stored: str) -> str:
    name = stored.removeprefix(PREFIX)
    return f"model.{name}" if name.startswith(("layers.", "norm.")) else name
