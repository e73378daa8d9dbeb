"""An estimate of what a training step holds in memory."""

import heapq
from dataclasses import dataclass

import torch

from ..decoder import Decoder
from ..devices import free_memory, gibibytes
from ..spec import LayerSpec, MoESpec
from .data import Example
from .recipe import Recipe

_RUNTIME = 2**29  # Python, torch, and a chunk of logits


@dataclass
class Estimate:
    """In bytes, for one process and its largest batch."""

    tokens: int
    weights: int
    training: int  # gradients and the optimiser's state
    activations: int
    checkpointed: int  # the activations, if only each layer's input is kept

    def is_short_on(self, device: torch.device) -> bool:
        """Whether a step that keeps all of its activations would come near the end of the free memory."""
        mapped = self.weights if device.type == "cpu" else 0  # the system counts a mapped file's pages as free
        return mapped + self.training + self.activations > 0.8 * free_memory(device)

    def __str__(self) -> str:
        fixed = _RUNTIME + self.weights + self.training
        return (
            f"about {gibibytes(fixed + self.activations)} for a batch of {self.tokens:,} tokens, or "
            f"{gibibytes(fixed + self.checkpointed)} with activation checkpointing "
            f"(weights {gibibytes(self.weights)}, gradients and optimiser {gibibytes(self.training)})"
        )


def estimate(model: Decoder, examples: list[Example], recipe: Recipe, device: torch.device) -> Estimate:
    """The model may be on the meta device. What it will train must be marked already."""
    longest = heapq.nlargest(recipe.batch_size, (len(each.ids) for each in examples))
    tokens = sum(longest) if recipe.packing else longest[0] * len(longest)
    spec, trained = model.spec, [each for each in model.parameters() if each.requires_grad]
    per_weight = {2: 10 if recipe.grad_accum > 1 else 8, 4: 12, 8: 24}
    training = sum(each.numel() * per_weight[each.element_size()] for each in trained)
    if recipe.method == "full":  # the head's gradient is summed in float32, then scaled into a copy
        training += 8 * spec.vocab_size * spec.width
    buffers = (each for name, each in model.named_buffers() if not (spec.tied and name.startswith("lm_head.")))
    weights = sum(each.nbytes for each in (*model.parameters(), *buffers))
    size = tokens * (4 if device.type == "cpu" else model.dtype.itemsize)
    saved = [size * _saved_values(layer, spec.width) for layer in spec.layers]
    working = 2 * max(saved)  # one layer's backward pass
    return Estimate(tokens, weights, training, sum(saved) + working, size * spec.width * len(saved) + working)


def _saved_values(layer: LayerSpec, width: int) -> int:
    """Per token: the norms' inputs and outputs, q, k, v and attention's output, and the gates."""
    attention, ffn = layer.attention, layer.ffn
    q, k = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    gates = ffn.k * (2 * ffn.expert.inner + width) if isinstance(ffn, MoESpec) else 2 * ffn.inner
    return width * (6 if layer.residual == "sandwich" else 4) + 2 * (q + k) + (q + k) * bool(attention.qk_norm) + gates
