"""Whether calling a module runs any code of a user's. Shortcuts that would skip such code step aside for it."""

import inspect
from typing import Any, TypeVar

from torch import nn

from .torch_internals import global_hooks, hooks_of

Class = TypeVar("Class", bound=type[nn.Module])
PlainClasses = dict[type, dict[str, Any]]  # the methods of each class that was found unchanged
_PACKAGE = __name__.partition(".")[0]
_ORIGINAL_METHODS: dict[type, dict[str, Any]] = {}


def built_in(cls: Class) -> Class:
    """Marks a module whose code does nothing that a replay would miss, and notes its methods as they were written."""
    names = {"forward", "__call__", "__getattr__"}
    for base in cls.__mro__:
        if base.__module__.startswith(f"{_PACKAGE}."):
            names |= {name for name, value in vars(base).items() if _is_code(value)}
    names -= {"__init__", "extra_repr", "reset_parameters", "ignores_tensor", "divide"}  # no pass runs these
    _ORIGINAL_METHODS[cls] = {name: _lookup(cls, name) for name in names}
    return cls


def _is_code(value: object) -> bool:
    return inspect.isfunction(value) or isinstance(value, property)


def _lookup(cls: type, name: str) -> Any:
    return next(vars(base)[name] for base in cls.__mro__ if name in vars(base))


built_in(nn.ModuleList)


def is_watched(module: nn.Module) -> bool:
    """Whether the module has a hook, its own or a global one, or a `forward` set on the instance."""
    return any(len(hooks) > 0 for hooks in hooks_of(module) + global_hooks()) or "forward" in module.__dict__


def is_ours(module: nn.Module, plain_classes: PlainClasses) -> bool:
    """Whether it is of this package, as a user's `built_in` module is not, and runs no code of a user's."""
    return type(module).__module__.startswith(f"{_PACKAGE}.") and not users_code(module, plain_classes=plain_classes)


def users_code(root: nn.Module, *, recurse: bool = True, plain_classes: PlainClasses | None = None) -> str | None:
    """Says where a user's code would run in a call of this module, or returns None if nowhere.

    Calls that share `plain_classes` look at each class only once.
    """
    if any(global_hooks()):
        return "a global hook is registered"
    plain_classes = {} if plain_classes is None else plain_classes
    for path, module in root.named_modules() if recurse else [("", root)]:
        name = path or "the model"
        cls = type(module)
        if cls not in plain_classes:
            original = next((_ORIGINAL_METHODS[base] for base in cls.__mro__ if base in _ORIGINAL_METHODS), None)
            if original is None:
                return f"{name} is a {cls.__module__}.{cls.__name__}"
            changed = _changed_methods(cls, original)
            if changed:
                return f"{name} has a changed {min(changed)}"
            plain_classes[cls] = original
        replaced = vars(module).keys() & plain_classes[cls].keys()
        if replaced:
            return f"{name} has a changed {min(replaced)}"
        if any(hooks_of(module)):
            return f"{name} has a hook"
    return None


def _changed_methods(cls: type, original: dict[str, Any]) -> list[str]:
    """Overridden or patched methods, and new properties, which could stand in for a weight."""
    changed = [name for name, method in original.items() if _lookup(cls, name) is not method]
    for base in cls.__mro__:
        changed += [name for name, value in vars(base).items() if isinstance(value, property) and name not in original]
    return changed
