"""One forward and backward pass, as the host prepares it.

A CUDA graph fixes every shape, and replays whatever values it finds in its inputs. So for a graph a batch is padded to
a bucket: one of a few counts of tokens, of labelled tokens and, where answers share a prompt, of distinct tokens. Ids,
labels and the examples' boundaries remain values, which only the device reads. Padding has no label and no token sees
it, so it adds nothing to the loss or the gradients.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .. import ops
from ..data import Example, Item, labelled_tokens, token_count
from ..data.batches import Layout, rounded_up
from ..layers.shared_prefixes import SharedPrefixes

Inputs = dict[str, Tensor]  # the model's arguments, and whatever else the objective's loss reads
_ARGUMENTS = ("input_ids", "labels", "position_ids", "attention_mask")


class Pass:
    """Its inputs are on the host. An objective may add its own, whose shapes must follow from the bucket."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.inputs: Inputs = layout.arguments()
        self.most_labels: int | None = None  # set in a bucket

    @classmethod
    def bucketed(cls, examples: list[Example], vocabulary: int, *, is_masked: bool, shares_prefixes: bool) -> "Pass":
        computed = length = rounded_up(max(1, token_count(examples)))
        shared = None
        if shares_prefixes:
            plain = Layout(examples, packing=True).arguments()
            shared = SharedPrefixes.of(plain["input_ids"], plain["position_ids"])
            computed = rounded_up(len(shared.distinct))
            # Only attention meets the whole row, and padding costs it little. So coarser lengths save graphs.
            length = computed if length == computed else rounded_up(length, per_octave=2)

        bucketed = cls(Layout(examples, True, lambda _: length, is_masked))
        if shared is not None:
            bucketed.inputs |= vars(shared.padded(computed, length))
        quarter = computed // 4
        labelled = max(1, labelled_tokens(examples))
        bucketed.most_labels = min(length, labelled + -labelled % quarter)

        labels = bucketed.inputs["labels"]  # a graph could not refuse them
        ops.backends.PORTABLE.checked_indices(bucketed.inputs["input_ids"], vocabulary, "token id")
        ops.backends.PORTABLE.checked_indices(labels[labels != ops.IGNORED], vocabulary, "label")
        return bucketed

    @property
    def bucket(self) -> Hashable:
        """Passes with the same one can replay the same graph."""
        return self.most_labels, *((name, tensor.shape) for name, tensor in self.inputs.items())

    @property
    def size(self) -> tuple[int, int]:
        """What its memory goes by: the tokens that the layers compute, and then those of the whole row."""
        ids = self.inputs["input_ids"]
        return self.inputs.get("distinct", ids).numel(), ids.numel()

    def uploaded(self, device: torch.device) -> Inputs:
        return {name: ops.upload(tensor, device) for name, tensor in self.inputs.items()}

    @contextmanager
    def promised(self) -> Iterator[None]:
        """Tells the ops what the host knows of a bucket, so that they need not wait for the device to find it out."""
        if self.most_labels is None:
            yield
            return
        with ops.trusting_indices(), ops.at_most_labels(self.most_labels):
            yield


def model_arguments(inputs: Inputs) -> Inputs:
    return {name: inputs[name] for name in _ARGUMENTS if name in inputs}


def shared_prefixes(inputs: Inputs) -> SharedPrefixes | None:
    """Those that the host has found, for a bucket."""
    return SharedPrefixes(inputs["distinct"], inputs["sources"]) if "distinct" in inputs else None


def lengths_of(item: Item) -> list[int]:
    return [len(sequence.ids) for sequence in item.sequences]


def tokens_in_pass(lengths: list[int], packing: bool, device: torch.device) -> int:
    """For sequences of these lengths, with the most padding that they may get on that device."""
    rows, longest = (1, sum(lengths)) if packing else (len(lengths), max(lengths))
    return rows * (longest if device.type == "cpu" else rounded_up(longest))
