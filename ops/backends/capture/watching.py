"""A step that is being recorded may call primitives, allocate and make views. A replay would miss anything else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

Step = Callable[[], Tensor]


class NotReplayable(Exception):
    """A step cannot be captured. The message says what stopped it."""


@contextmanager
def only_views() -> Iterator[None]:
    """Raises NotReplayable at any other call of torch's."""
    with _OnlyViews(), _NoHostReads():
        yield


class _NoHostReads(TorchFunctionMode):
    """These hand a tensor's values to Python without dispatching, so a replay would freeze them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__):
            raise NotReplayable(f"the step reads a tensor with {func.__name__}()")
        return func(*args, **(kwargs or {}))


class _OnlyViews(TorchDispatchMode):
    """Lets torch allocate and make views, and nothing more: only primitives are replayed."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or func is torch.ops.aten.empty.memory_format):
            raise NotReplayable(f"the step calls torch's {func.overloadpacket.__name__}")
        result = func(*args, **(kwargs or {}))
        # Under inference mode `reshape` and `to` arrive whole, and they may copy.
        if func.is_view and isinstance(result, Tensor) and result.untyped_storage() is not args[0].untyped_storage():
            raise NotReplayable(f"the step calls torch's {func.overloadpacket.__name__}")
        return result
