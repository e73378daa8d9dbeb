"""An estimate of what a training step holds in memory, and how a run fits into what is free.

Weights, gradients and the optimiser's state take what they take. Activations grow with the tokens of a pass, and can
shrink in two ways. To split a batch into several passes costs nothing, so that comes first. Activation checkpointing
runs each layer twice, and is for when even the smallest pass would not fit.
"""

from dataclasses import dataclass

import torch
from torch import nn

from .. import ops
from ..checkpoint.sharding import Sharding
from ..data import Item
from ..decoder import Decoder
from ..layers.lora import LoRA
from ..layers.matrices import mapped_tables
from ..utils.devices import free_memory, gibibytes
from .objectives import objective_of
from .passes import tokens_in_pass
from .recipe import Recipe
from .rollouts import CacheSize
from .run_settings import choose_precision

_RUNTIME = 320 * 2**20  # Python and torch
_LEAST_PASS = 512  # tokens. A shorter pass would save little memory, and reads all the weights just the same.
_GATHERED_LAYERS = 3  # at once: the one that runs, the buffer in which it came, and the next
_USABLE = 0.8  # of the free memory. The rest is for the allocator's gaps, and for what the estimate misses.


@dataclass
class Estimate:
    """In bytes, for one process and its largest batch."""

    tokens: int
    least_tokens: int  # to which its passes can be cut
    shards: int  # between which the weights are split; 0 if they are not
    weights: int  # with a teacher's
    gathered: int  # what a pass holds of the other shards' weights, and of their gradients
    training: int  # gradients and the optimiser's state
    summing: int  # what the gradients gain if a batch is split
    logits: int  # a chunk of them, with what the loss makes of it
    cache: CacheSize  # for sampling
    activations: int
    checkpointed: int  # the activations, if only each layer's input is kept

    def divide(self, device: torch.device) -> tuple[int | None, float]:
        """The bytes of the free memory that sampling may take, and those that are then left for activations.

        A CPU's cache needs no bound, since its pages cost nothing until they are written.
        """
        mapped = self.weights if device.type == "cpu" and not self.shards else 0  # a mapped file's pages count as free
        room = _USABLE * free_memory(device) - mapped - self.gathered - self.training - self.logits
        if device.type == "cpu" or not self.cache.full:
            return None, room - self.cache.full
        cache_bytes = max(self.cache.least, min(self.cache.full, int(room / 2)))
        return cache_bytes, room - cache_bytes

    def tokens_that_fit(self, room: float, checkpointing: bool) -> int:
        """In one pass, whose activations have this room: all of the largest batch's, or fewer."""
        activations = self.checkpointed if checkpointing else self.activations
        return self.tokens if activations <= room else int(self.tokens * (room - self.summing) / activations)

    @property
    def least(self) -> int:
        """All that a step needs with the smallest passes and activation checkpointing."""
        summing = self.summing if self.least_tokens < self.tokens else 0
        return self._fixed + summing + self.checkpointed * self.least_tokens // self.tokens

    @property
    def _fixed(self) -> int:
        return _RUNTIME + self.weights + self.gathered + self.training + self.logits + self.cache.full

    def __str__(self) -> str:
        cache = f", cache for sampling {gibibytes(self.cache.full)}" if self.cache.full else ""
        each = f" in each of {self.shards} shards" if self.shards else ""
        gathered = f", gathered {gibibytes(self.gathered)}" if self.shards else ""
        split = f" and {gibibytes(self.least)} in passes of {self.least_tokens:,} tokens"
        return (
            f"about {gibibytes(self._fixed + self.activations)}{each} for a batch of {self.tokens:,} tokens, or "
            f"{gibibytes(self._fixed + self.checkpointed)} with activation checkpointing"
            f"{split if self.least_tokens < self.tokens else ''} "
            f"(weights {gibibytes(self.weights)}{gathered}, gradients and optimiser {gibibytes(self.training)}{cache})"
        )


def estimate(
    model: Decoder,
    examples: list[Item],
    recipe: Recipe,
    device: torch.device,
    teacher: Decoder | None = None,
    processes: int = 1,
) -> Estimate:
    """The models may be on the meta device. What will be trained must be marked already."""
    spec = model.spec
    objective = objective_of(recipe)
    batch = objective.largest_batch(examples, recipe)
    tokens = tokens_in_pass([length for lengths in batch for length in lengths], recipe.packing, device)
    longest = max(tokens_in_pass(lengths, recipe.packing, device) for lengths in batch)
    training = _training_bytes(model, recipe, device, processes, objective.has_several_passes(recipe))

    # Bytes a value. A CPU computes in float32, and in the fast precision saves bfloat16 around bfloat16 weights.
    computed_size = 4 if device.type == "cpu" else model.dtype.itemsize
    rounds = model.dtype == torch.bfloat16 and choose_precision(recipe) == "fast"
    saved_size = 2 if rounds else computed_size

    saved = [layer.saved_values(spec.width, copies=saved_size < computed_size) for layer in spec.layers]
    one_backward_pass = 2 * max(saved) * computed_size
    layer_inputs = len(spec.layers) * spec.streams * spec.width * computed_size
    models = [model] if teacher is None else [model, teacher]
    vocabularies = sum(each.spec.vocab_size for each in models)
    caches = [objective.sampling_cache(each, examples, recipe, device) for each in models]  # one at a time
    teaching = 0 if teacher is None else _inference_values(teacher) * computed_size
    weights = sum(_weight_bytes(each, device) for each in models)
    gathered = 0
    for each in models if recipe.shard else ():
        is_trained = each is model and recipe.method == "full"
        split, at_once = _split_bytes(each, Sharding(0, processes, device, is_trained))
        weights -= split - split // processes
        gathered += at_once + (at_once * 4 // each.dtype.itemsize if is_trained else 0)
    return Estimate(
        tokens=tokens,
        least_tokens=min(tokens, max(longest, _LEAST_PASS)) if may_split(model, recipe) else tokens,
        shards=processes if recipe.shard else 0,
        weights=weights,
        gathered=gathered,
        training=training,
        summing=_training_bytes(model, recipe, device, processes, sums_passes=True) - training,
        logits=min(tokens * vocabularies, ops.most_logits(device)) * _logit_size(device),
        cache=CacheSize(max(each.least for each in caches), max(each.full for each in caches)),
        activations=tokens * (sum(saved) * saved_size + one_backward_pass + teaching),
        checkpointed=tokens * (layer_inputs + one_backward_pass + teaching),
    )


def may_split(model: Decoder, recipe: Recipe) -> bool:
    """Routers are balanced within a pass, dropout draws for each, and shards must all make the same number."""
    has_dropout = any(isinstance(module, LoRA) and module.dropout for module in model.modules())
    return not (recipe.router_loss_weight or has_dropout or recipe.shard)


def _inference_values(model: Decoder) -> int:
    """For each token of a pass with no gradient: one layer's values, and the final state."""
    spec = model.spec
    return max(layer.saved_values(spec.width, copies=False) for layer in spec.layers) + spec.width


def _logit_size(device: torch.device) -> int:
    """A CPU's kernel works in place. torch's operators hold the logits, a float32 copy, and its log-softmax."""
    return 4 if device.type == "cpu" else 2 + 4 + 4


def _weight_bytes(model: Decoder, device: torch.device) -> int:
    tied = model.spec.tied
    buffers = [buffer for name, buffer in model.named_buffers() if not (tied and name.startswith("lm_head."))]
    total = sum(tensor.nbytes for tensor in (*model.parameters(), *buffers))
    seldom_read = [each for each in mapped_tables(model, device).values() if not getattr(each, "requires_grad", False)]
    return total - sum(table.nbytes for table in seldom_read)


def _split_bytes(model: Decoder, sharding: Sharding) -> tuple[int, int]:
    """Of all the matrices that are split, and of those that are gathered at once."""

    def within(root: nn.Module) -> int:
        tensors = {tensor for module in root.modules() for _, tensor in sharding.tensors_of(module)}
        return sum(tensor.nbytes for tensor in tensors)

    total = within(model)
    layers = [within(layer) for layer in model.model.layers]
    return total, total - sum(layers) + _GATHERED_LAYERS * max(layers)


def _training_bytes(model: Decoder, recipe: Recipe, device: torch.device, processes: int, sums_passes: bool) -> int:
    is_split = recipe.shard and recipe.method == "full"
    # A copy of the best step's weights lies on the host, unless they are sharded.
    keeps_best = recipe.keep == "best" and recipe.eval_fraction != 0 and (device.type == "cpu" or is_split)
    total = 0
    objective = objective_of(recipe)
    for parameter in model.parameters():
        if parameter.requires_grad:
            stored = parameter.element_size()
            size = stored if processes == 1 else max(stored, 4)  # several processes widen the weights
            gradient = max(size, 4) if sums_passes else size
            moments = 2 * size
            low_half = 2 if size == 2 else 0
            best = stored if keeps_best else 0
            extra = objective.extra_bytes(parameter, recipe)
            total += parameter.numel() * (size - stored + gradient + moments + low_half + best + extra)
    total //= processes if is_split else 1
    if recipe.method == "full":  # the head's gradient is summed in float32, then scaled into a copy of its own dtype
        total += model.spec.vocab_size * model.spec.width * (4 + model.dtype.itemsize)
    return total
