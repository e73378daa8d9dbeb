"""The private state of torch's that we read, since it has no public way to ask."""

from typing import Any

from torch import Tensor, nn


def global_hooks() -> list[dict[int, Any]]:
    home = nn.modules.module
    forward = [home._global_forward_hooks, home._global_forward_pre_hooks]
    return [*forward, home._global_backward_hooks, home._global_backward_pre_hooks]


def forward_hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_hooks, module._forward_pre_hooks]


def hooks_of(module: nn.Module) -> list[dict[int, Any]]:
    return [*forward_hooks_of(module), module._backward_hooks, module._backward_pre_hooks]


def has_gradient_hook(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def members_of(module: nn.Module) -> list[dict[str, Any]]:
    """The live dicts of its submodules, parameters and buffers."""
    return [module._modules, module._parameters, module._buffers]


def set_members(module: nn.Module, members: list[dict[str, Any]]) -> None:
    """Give it these very dicts, in the order of `members_of`."""
    module._modules, module._parameters, module._buffers = members


def writes_to(tensor: Tensor) -> int:
    """How often it has been changed in place. Writes through `.data`, and in inference mode, are not counted."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None
