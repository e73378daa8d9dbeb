"""Copies of a tree of modules that share its weights, so that a variant of a model costs no memory."""

import copy
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from .torch_internals import members_of, set_members

Module = TypeVar("Module", bound=nn.Module)


def sharing_copy(module: Module, substitute: Callable[[nn.Module], nn.Module | None]) -> Module:
    """New modules around the same tensors. Each submodule is replaced by what `substitute` gives; None drops it."""
    children, parameters, buffers = members_of(module)
    substitutes = {name: substitute(child) for name, child in children.items()}
    copies = {name: sharing_copy(child, substitute) for name, child in substitutes.items() if child is not None}
    twin = copy.copy(module)
    set_members(twin, [copies, dict(parameters), dict(buffers)])
    return twin
