"""Gemma 4's trunk: it finds each layer's own input, and runs the layers that borrow keys only where they matter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import ops
from ...layers import Embedding, Linear, RMSNorm
from ...layers.context import Context
from ...layers.hooks import built_in
from ...layers.registry import implements
from ...layers.trunk import Trunk
from .specs import Gemma4Spec


@built_in
class PerLayerTable(Embedding):
    """Half of the E2B's parameters, of which a token reads one row."""

    stays_mapped = True
    divide = Embedding.divide


@built_in
@implements(Gemma4Spec)
class Gemma4Trunk(Trunk):
    def __init__(self, spec: Gemma4Spec) -> None:
        super().__init__(spec)
        self.input_width = spec.input_width
        self.lenders = [index for index, layer in enumerate(spec.layers) if layer.attention.sharing == "lends"]
        makers = [index for index, layer in enumerate(spec.layers) if layer.attention.sharing != "borrows"]
        self.first_without_state = makers[-1] + 1
        if spec.input_width:
            all_inputs = len(spec.layers) * spec.input_width
            self.embed_tokens_per_layer = PerLayerTable(
                spec.input_vocab_size, all_inputs, padding_idx=spec.padding_idx, scale=spec.input_width**0.5
            )
            self.per_layer_model_projection = Linear(spec.width, all_inputs, bias=False)
            self.per_layer_projection_norm = RMSNorm(spec.input_width, **vars(spec.norm))

    def run_layers(self, x: Tensor, input_ids: Tensor | None, context: Context) -> Tensor:
        """The last layers store nothing, so a prompt need run them only for the tokens whose logits it wants."""
        own_inputs = self._own_inputs(x, input_ids)
        keep = None
        for index, (layer, own_input) in enumerate(zip(self.layers, own_inputs, strict=True)):
            if index == self.first_without_state and self.may_drop_positions(context, index):
                assert context.batch is not None
                keep = context.batch.keep
                x = keep(x)
                if not x.shape[1]:
                    return x
                context = context.of_kept()
            if own_input is not None:
                own_input = ops.multiply(keep(own_input) if keep else own_input, 0.5**0.5)
            if index in self.lenders and torch.compiler.is_compiling():  # a compiled checkpoint can lend nothing
                x = layer(x, context, context.state(index), own_input)
            else:
                x = self.call(layer, x, context, context.state(index), own_input)
        return x

    def _own_inputs(self, x: Tensor, input_ids: Tensor | None) -> Sequence[Tensor | None]:
        """For each layer, [batch, length, input_width]: a projection of the embedding, plus a row of the table."""
        if self.input_width is None:
            return [None] * len(self.layers)
        if input_ids is None:
            raise ValueError("this model looks up per-layer inputs by token: pass input_ids, and not inputs_embeds")
        pieces = len(self.layers), self.input_width
        projected = ops.multiply(self.per_layer_model_projection(x), x.shape[2] ** -0.5).unflatten(2, pieces)
        looked_up = self.embed_tokens_per_layer(input_ids).unflatten(2, pieces)
        return ops.add(self.per_layer_projection_norm(projected), looked_up).unbind(2)
