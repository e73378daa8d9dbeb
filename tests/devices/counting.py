"""Counts what a piece of work asks of a device: operator calls, bytes written, and waits.

Meta tensors stand for a device's own. Whatever the host reads from one is counted as a wait, and given a constant.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
ALLOCATIONS = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view)
# torch has one kernel for each of these on CUDA and on MPS, but takes them apart on a meta tensor.
FUSED_ON_A_DEVICE = ("rms_norm", "scaled_dot_product_attention")


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


class Counts(TorchDispatchMode):
    """Views, allocations and the host's own arithmetic are no calls: they launch nothing."""

    def __init__(self):
        super().__init__()
        self.calls, self.arguments = Counter(), {}  # by the operator's name; the arguments of its last call
        self.written = self.waits = self.downloaded = 0
        self._is_fused = False

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # the default imports the compiler

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if operator.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), COMPOSITE):
            with self:  # in inference mode `to` and `reshape` arrive whole, and would pass for views
                return operator._op_dk(COMPOSITE, *arguments, **options)
        if operator is aten._local_scalar_dense.default and arguments[0].is_meta:
            self.waits += 1
            return 0
        if operator is aten._to_copy.default and arguments[0].is_meta and options.get("device") == torch.device("cpu"):
            self.waits += 1
            self.downloaded += arguments[0].nbytes
            return torch.ones(arguments[0].shape, dtype=options.get("dtype") or arguments[0].dtype)
        result = operator(*arguments, **options)
        is_on_host = all(x.is_cpu for x in _tensors(arguments, result))
        if not (self._is_fused or is_on_host or operator.is_view or operator.overloadpacket in ALLOCATIONS):
            is_scatter = operator.overloadpacket is aten.index_put_  # it returns the whole target
            self._add(operator.overloadpacket.__name__, arguments, arguments[2] if is_scatter else result)
        return result

    def _add(self, name, arguments, written):
        self.calls[name] += 1
        self.arguments[name] = arguments
        self.written += sum(x.nbytes for x in _tensors(written))

    def as_one_call(self, name):
        function = getattr(F, name)

        def fused(x, *arguments, **options):
            self._is_fused = x.is_meta
            result = function(x, *arguments, **options)
            if self._is_fused:
                self._add(name, (x, *arguments), result)
            self._is_fused = False
            return result

        return fused


@contextmanager
def counted():
    counts = Counts()
    with ExitStack() as stack:
        for name in FUSED_ON_A_DEVICE:
            stack.enter_context(mock.patch.object(F, name, counts.as_one_call(name)))
        yield stack.enter_context(counts)
