"""Running a model whose weights are split between processes, with FSDP2.

Each layer's weights are gathered just before it runs, in either pass, and are freed just after. Those outside the
layers, such as the embedding and the head, stay gathered from the start of a pass to its end.

Weights that are trained become FSDP's own parameters, and their gradients and optimiser state are split with them.
Frozen ones may be packed, which FSDP cannot hold. So it is given their bytes, and the matrices are views of what it
gathers. That is done to a variant of the model, in which an adapter's weights stay whole and are the model's own.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from ..checkpoint.sharding import WORD, Sharding, is_stand_in
from ..decoder import Decoder
from ..layers.matrices import without_frozen_host_modules
from ..layers.torch_internals import is_view


def shard_trained(model: Decoder, sharding: Sharding, in_bfloat16: bool, casts_inputs: bool) -> Decoder:
    """In place. The weights are kept in float32, and may be gathered in bfloat16."""
    mesh = _mesh(sharding)
    stand_ins = {name: weight for name, weight in model.named_parameters() if is_stand_in(weight)}
    parts = {name: _own_rows(weight, sharding, mesh) for name, weight in stand_ins.items()}
    policy = MixedPrecisionPolicy(
        param_dtype=torch.bfloat16 if in_bfloat16 else None,
        reduce_dtype=torch.float32,
        cast_forward_inputs=casts_inputs,  # a CPU's activations stay in float32, as in one process
    )
    model.float()
    _copy_views_from(*model.model.layers)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    model.load_state_dict(parts, strict=False, assign=True)
    _reshard_without_backward(model, root=model)
    return model


def shard_frozen(model: Decoder, sharding: Sharding) -> Decoder:
    """A variant that gathers its matrices. To call only its trunk leaves the head gathered, as a teacher's must be."""
    variant = model.variant(lambda module: module)
    trunk = variant.model
    for module in (variant, trunk, *trunk.layers):
        _separate_hooks(module)
    _copy_views_from(trunk, *trunk.layers)
    mesh = _mesh(sharding)
    in_layers = set(trunk.layers.modules())
    ends = [module for module in variant.modules() if module not in in_layers]
    with without_frozen_host_modules(variant):
        for layer in trunk.layers:
            _Gathered(layer.modules(), sharding).attach(layer, mesh, reshards=True)
        _Gathered(ends, sharding).attach(trunk, mesh, reshards=False)
    _reshard_without_backward(variant, root=trunk)
    return variant


class _Gathered(nn.Module):
    """The bytes of some modules' matrices, as parameters."""

    def __init__(self, modules: Iterable[nn.Module], sharding: Sharding) -> None:
        super().__init__()
        self.holders: dict[Tensor, list[tuple[nn.Module, str]]] = {}  # of each tensor: two, for a tied head's
        for module in modules:
            for name, tensor in sharding.tensors_of(module):
                self.holders.setdefault(tensor, []).append((module, name))
        self.parts = [sharding.part_of(tensor).values.view(WORD) for tensor in self.holders]
        wholes = (torch.empty(len(part) * sharding.count, dtype=WORD, device="meta") for part in self.parts)
        self.words = nn.ParameterList(nn.Parameter(whole, requires_grad=False) for whole in wholes)

    def attach(self, unit: nn.Module, mesh: DeviceMesh, reshards: bool) -> None:
        """Have them gathered whenever `unit` is called."""
        others = set(unit.parameters())
        unit.add_module("gathered", self)
        unit.register_forward_pre_hook(self._hand_out, prepend=True)  # FSDP puts its own before this
        fully_shard(unit, mesh=mesh, reshard_after_forward=reshards, ignored_params=others)
        parts = {str(index): DTensor.from_local(part, mesh, [Shard(0)]) for index, part in enumerate(self.parts)}
        self.words.load_state_dict(parts, assign=True)

    def _hand_out(self, *_: Any) -> None:
        """What an op saves of these views is valid again in the backward pass, as FSDP refills the same storage."""
        for words, (like, holders) in zip(self.words, self.holders.items(), strict=True):
            view = words.view(like.dtype)[: like.numel()].view(like.shape)
            for module, name in holders:
                setattr(module, name, nn.Parameter(view, False) if isinstance(like, nn.Parameter) else view)


def _mesh(sharding: Sharding) -> DeviceMesh:
    return init_device_mesh(sharding.device.type, (sharding.count,))


def _own_rows(stand_in: Tensor, sharding: Sharding, mesh: DeviceMesh) -> Tensor:
    """In float32. The stand-in gives its part up, so that there are never two copies of all."""
    values, start = sharding.part_of(stand_in)
    vars(stand_in).clear()
    rows = values[: max(0, stand_in.numel() - start)].view(-1, *stand_in.shape[1:])
    return DTensor.from_local(rows.float(), mesh, [Shard(0)], shape=stand_in.shape, stride=stand_in.stride())


def _separate_hooks(module: nn.Module) -> None:
    """A variant's modules share their tables of hooks with the model's."""
    vars(module).update({name: each.copy() for name, each in vars(module).items() if isinstance(each, OrderedDict)})


def _copy_views_from(*modules: nn.Module) -> None:
    """FSDP hooks a module's result, and the hook on a view would be lost if that were changed in place."""
    for module in modules:
        module.register_forward_hook(lambda _, __, x: x.clone() if isinstance(x, Tensor) and is_view(x) else x)


def _reshard_without_backward(model: Decoder, root: Any) -> None:
    """FSDP frees its outermost weights only in the backward pass."""
    model.register_forward_hook(lambda *_: None if torch.is_grad_enabled() else root.reshard())
