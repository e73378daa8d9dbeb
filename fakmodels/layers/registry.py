"""Which module a spec describes. A subclass of a spec gets its parent's module, until it is given one of its own."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..spec import SpecPart
from .hooks import Class

_MODULES: dict[type, type[nn.Module]] = {}


def implements(kind: type[SpecPart]) -> Callable[[Class], Class]:
    """Marks the module for this kind of spec. It takes the arguments of the module for the kind's parent."""

    def register(module: Class) -> Class:
        _MODULES[kind] = module
        return module

    return register


def module_for(spec: SpecPart) -> Any:
    for kind in type(spec).__mro__:
        if kind in _MODULES:
            return _MODULES[kind]
    raise TypeError(f"no module implements {type(spec).__name__}")
