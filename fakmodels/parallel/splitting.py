"""From a model to one process's share of it.

Each module with a rule (see layers/division.py) is loaded narrower, and then gets a class that ends its `forward` with
an exchange. So it still takes and gives what the whole module does, and nothing around it knows. Any other module stays
whole on each process. Embeddings and the head are divided by the vocabulary.
"""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..decoder import Decoder
from ..layers import Embedding
from ..layers.branch import Branch, Input, finished
from ..layers.division import Cut, Division, Part, Share
from ..layers.hooks import built_in
from ..layers.matrices import Matrices, named_matrices
from ..utils.devices import gibibytes
from ..utils.errors import errors_in
from .processes import Member

log = logging.getLogger("fakmodels")
_NOTABLE = 0.1  # of a model's weights, if they stay whole


def load_share(member: Member, load: Callable[..., Decoder]) -> Decoder:
    """`load` is `fakmodels.load`, with all its arguments but the device. This waits for the other processes."""
    torch.set_num_threads(max(1, torch.get_num_threads() // member.size))
    splitter = Splitter(member.rank, member.size, member.begin)
    model = load(device=member.device, slicing=splitter).requires_grad_(False)
    splitter.connect(model, member.join())
    held = sum(tensor.nbytes for tensor in {*model.parameters(), *model.buffers()})
    log.info("Split over %d processes, of which the first holds %s of weights", member.size, gibibytes(held))
    return model


class Splitter:
    """A `Slicing` for the loader. Afterwards it connects what was loaded."""

    def __init__(self, rank: int, size: int, begin: Callable[[], None] = lambda: None) -> None:
        self.rank = rank
        self.size = size
        self._begin = begin
        self._divisions: dict[str, list[Division]] = {}  # by a module's path, for each process
        self._whole: Counter[str] = Counter()  # the share of the weights that stays whole, by its modules' names

    def cuts(self, model: Decoder, to_pack: Collection[str]) -> dict[str, Cut]:
        """Every process's are worked out, so that all refuse alike."""
        self._divisions = {}
        turns: Counter[type] = Counter()
        for path, module in _divisible(model):
            share = Share(0, self.size, max(_blocks(path, module, to_pack).values(), default=1), turns[type(module)])
            turns[type(module)] += 1
            with errors_in(f"cannot split {path}"):
                self._divisions[path] = [module.divide(share._replace(rank=rank)) for rank in range(self.size)]
                for division in self._divisions[path]:
                    _check_blocks(path, module, division, to_pack)
        if not model.spec.tied or "model.embed_tokens" in self._divisions:
            parts = (Share(rank, self.size).part(model.spec.vocab_size, "tokens") for rank in range(self.size))
            self._divisions["lm_head"] = [Division(None, {"weight": part}) for part in parts]
        cuts: dict[str, Cut] = {}
        for path, divisions in self._divisions.items():
            cuts |= _cuts_of(path, model.get_submodule(path), divisions[self.rank])
        self._whole = _left_whole(model, cuts)
        return cuts

    def begin(self) -> None:
        if self._whole.total() > _NOTABLE:
            ((name, _),) = self._whole.most_common(1)
            percent = round(100 * self._whole.total())
            log.warning("Each process holds a whole copy of %d%% of the weights, such as %s", percent, name)
        self._begin()

    def connect(self, model: Decoder, group: ops.Group) -> None:
        for path, divisions in self._divisions.items():
            module: Any = model.get_submodule(path)
            own = divisions[self.rank]
            if own.spec is None:
                kind = _LookedUp if isinstance(module, Embedding) else _Gathered
                _extend(module, kind, group, [each.outputs["weight"] for each in divisions])
                continue
            module.spec = own.spec
            _extend(module, _Summed, group, [])
            for name in own.across:
                _extend(getattr(module, name), _Across, group, [each.across[name] for each in divisions])
            for name in own.inputs if group.rank else ():
                _drop_bias(module, name)
        layers = zip(model.spec.layers, model.model.layers, strict=True)
        narrower = (replace(spec, attention=_mixer_spec(spec.attention, block)) for spec, block in layers)
        model.spec = replace(model.spec, layers=tuple(narrower))  # from which caches are made
        model.group = group


# Which tensors are cut


def _divisible(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    for name, child in module.named_children():
        if "divide" in vars(type(child)):
            yield path + name, child
        else:
            yield from _divisible(child, f"{path}{name}.")


def _matrix_at(path: str, module: nn.Module, name: str) -> tuple[str, Matrices, str] | None:
    """What a rule's name means: one of the module's own matrices, or a projection in it. As `named_matrices`."""
    if isinstance(module, Matrices) and name in module.matrix_names:
        return path, module, name
    member = getattr(module, name)
    return (f"{path}.{name}", member, "weight") if isinstance(member, Matrices) else None


def _blocks(path: str, module: nn.Module, to_pack: Collection[str]) -> dict[tuple[Matrices, str], int]:
    """For each matrix in a module, how many of its inputs are stored together."""
    blocks = {}
    for within, owner, name in named_matrices(module):
        matrix = owner.matrix(name)
        dense_block = ops.formats.BLOCK if ".".join(filter(None, (path, within, name))) in to_pack else 1
        blocks[owner, name] = ops.formats.named(matrix.format).block if isinstance(matrix, ops.Packed) else dense_block
    return blocks


def _check_blocks(path: str, module: nn.Module, division: Division, to_pack: Collection[str]) -> None:
    blocks = _blocks(path, module, to_pack)
    for name, part in division.inputs.items():
        found = _matrix_at(path, module, name)
        block = blocks[found[1:]] if found else 1
        if not part.is_in_runs_of(block):
            raise ValueError(f"{part.count} inputs of its {name} for a process do not divide into blocks of {block}")


def _cuts_of(path: str, module: nn.Module, division: Division) -> dict[str, Cut]:
    cuts = {}
    for axis, parts in ((-2, division.outputs), (-1, division.inputs)):
        for name, part in parts.items():
            if found := _matrix_at(path, module, name):
                place, owner, leaf = found
                cuts[f"{place}.{leaf}"] = Cut(axis, part)
                if axis == -2 and owner.bias_of(leaf) is not None:
                    cuts[f"{place}.{'bias' if leaf == 'weight' else leaf + '_bias'}"] = Cut(-1, part)
            else:
                name = f"{name}.weight" if isinstance(getattr(module, name), nn.Module) else name
                cuts[f"{path}.{name}"] = Cut(-module.get_parameter(name).dim(), part)
    return cuts


def _left_whole(model: Decoder, cuts: Collection[str]) -> Counter[str]:
    """Tables that stay mapped do not count, since the processes share their pages."""
    sizes = {
        f"{path}.{name}": torch.Size(module.matrix(name).shape).numel()
        for path, module, name in named_matrices(model)
        if not module.stays_mapped
    }
    total = sum(sizes.values())
    return Counter({name: size / total for name, size in sizes.items() if name not in cuts})


# Connecting the parts


class _Exchanging:
    """Goes before a module's own class."""

    group: ops.Group
    spans: list[range]  # that each process has of the axis in question

    def alone(self, *arguments: Any, **options: Any) -> Tensor:
        return super().forward(*arguments, **options)  # type: ignore[misc]


class _Summed(_Exchanging):
    """The sum comes before any norm of the output, and before the residual stream is added."""

    spec: Any

    def forward(self, x: Input, *others: Any, **options: Any) -> Tensor:
        if any(isinstance(each, ops.fusion.Residual) for each in (*others, *options.values())):
            raise TypeError(f"each process's {type(self).__name__} would add the residual stream")
        part = self.alone(x._replace(residual=None) if isinstance(x, Branch) else x, *others, **options)
        return finished(x, ops.all_reduce(part, self.group))


class _Gathered(_Exchanging):
    def forward(self, x: Tensor) -> Tensor:
        return ops.all_gather(self.alone(x), self.spans, self.group)


class _LookedUp(_Exchanging):
    def forward(self, ids: Tensor) -> Tensor:
        return ops.all_look_up(ids, self.alone, self.spans, self.group)


class _Across(_Exchanging):
    """Each process norms all the channels, and keeps its own."""

    def forward(self, x: Tensor) -> Tensor:
        own = self.spans[self.group.rank]
        return self.alone(ops.all_gather(x, self.spans, self.group)).narrow(-1, own.start, len(own))


def _extend(module: Any, kind: type, group: ops.Group, parts: list[Part]) -> None:
    module.__class__ = _extended(kind, module.__class__)
    module.group = group
    module.spans = [span for part in parts for span in part.spans]
    if isinstance(module, Embedding):
        module.padding_idx = None  # which only a gradient heeds, and which may be another process's row


@functools.cache
def _extended(kind: type, cls: type[nn.Module]) -> type:
    return built_in(type(cls.__name__, (kind, cls), {"__module__": cls.__module__}))


def _drop_bias(module: nn.Module, name: str) -> None:
    found = _matrix_at("", module, name)
    if found and (bias := found[1].bias_of(found[2])) is not None:
        bias.data = torch.zeros_like(bias)


def _mixer_spec(whole: Any, block: nn.Module) -> Any:
    mixer: Any = getattr(block, whole.module_name)
    return mixer.spec if isinstance(mixer, _Summed) else whole
