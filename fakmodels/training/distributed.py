"""One process or several. accelerate joins them in a group, and torch replicates (DDP) or shards (FSDP2) the model.

No `Accelerator` is made. It would fix one device and one mixed precision for the rest of the program, and would fail if
an earlier one, such as a `Trainer`'s, had fixed others.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

from .. import ops
from ..checkpoint.sharding import Sharding
from ..decoder import Decoder
from ..layers.matrices import without_frozen_host_modules
from ..utils.devices import choose_device, choose_dtype
from .recipe import Recipe

log = logging.getLogger("fakmodels")
_GROUP_SIZES = ("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")  # torch's launcher, and MPI's
_PATIENCE = timedelta(hours=12)  # the others wait while the first process writes a whole model, perhaps to a slow disk


def process_device(device: torch.device | str | None) -> torch.device:
    """Under `accelerate launch`, each process has the GPU of its own number."""
    chosen = choose_device(device or ("cpu" if _launched_with("USE_CPU") in ("1", "true") else None))
    if chosen.type == "cuda" and "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    return chosen


def launched_with_fsdp() -> bool:
    return _launched_with("USE_FSDP") == "true"


def launched_count() -> int:
    """How many processes the launcher started, whether or not they have joined a group."""
    return max(int(os.environ.get(name, 1)) for name in _GROUP_SIZES)


def _launched_with(option: str) -> str:
    return os.environ.get(f"ACCELERATE_{option}", "").lower()


def _in_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def leave_process_group() -> None:
    if _in_group():
        distributed.destroy_process_group()


class Processes:
    """The processes of a run, as one of them sees them."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        if _launched_with("USE_DEEPSPEED") == "true" or _launched_with("MIXED_PRECISION") not in ("", "no", "bf16"):
            raise ValueError("DeepSpeed, and mixed precision other than bf16, are not implemented")
        if launched_count() > 1:
            from accelerate import PartialState

            PartialState(cpu=device.type == "cpu", timeout=_PATIENCE)  # joins the group, unless that has been done
        self.device = device
        self.sharded = recipe.shard
        self.shards_state = recipe.shard and recipe.method == "full"  # each process has all of an adapter's
        self.index = distributed.get_rank() if _in_group() else 0
        self.count = distributed.get_world_size() if _in_group() else 1
        self.is_first = self.index == 0  # which alone writes and prints
        if self.sharded and not _in_group():
            raise ValueError("sharding needs several processes, under `accelerate launch`")
        self.frozen_sharding = Sharding(self.index, self.count, device) if self.sharded else None
        self.sharding = Sharding(self.index, self.count, device, self.shards_state) if self.sharded else None
        self.mixed = recipe.mixed_precision or _launched_with("MIXED_PRECISION") == "bf16"
        if self.mixed and (device.type == "cpu" or not self._has_bfloat16()):
            log.warning("Mixed precision is not used on %s, where it would not be faster", device)
            self.mixed = False

    def __str__(self) -> str:
        if self.sharded:
            return f"{self.count} shards"
        return str(self.device) if self.count == 1 else f"{self.count} replicas"

    def runnable(self, frozen: Decoder) -> Decoder:
        """The model itself, or in a sharded run a variant that gathers its matrices."""
        if self.frozen_sharding is None:
            return frozen
        from .fsdp import shard_frozen

        return shard_frozen(frozen, self.frozen_sharding)

    def wrap(self, model: Decoder, is_graphed: bool) -> nn.Module:
        """What to call for the loss. Gradients are summed between processes in float32, so trained weights widen.

        A graph holds only a replica's own work, and FSDP only an adapter's base. Then nothing exchanges the gradients,
        which must be given to `average`.
        """
        if self.count == 1 and not self.sharded:
            return model
        is_bfloat16 = any(each.requires_grad and each.dtype == torch.bfloat16 for each in model.parameters())
        if is_bfloat16:
            log.info("Several processes keep the weights in float32; they are saved in bfloat16")
        may_round = is_bfloat16 and self._has_bfloat16()
        self.mixed |= may_round and self.device.type != "cpu"
        if self.sharding and self.sharding.is_trained:
            from .fsdp import shard_trained

            in_bfloat16 = self.mixed or (may_round and ops.current_precision() == "fast")
            return shard_trained(model, self.sharding, in_bfloat16, casts_inputs=self.mixed)
        if model.model.norm.weight.requires_grad:  # and so does every weight
            with without_frozen_host_modules(model):
                model.float()
        if is_graphed or self.sharded:
            for weight in model.parameters():
                if weight.requires_grad:  # all start from the first one's
                    weight.data = weight.data.contiguous()
                    distributed.broadcast(weight.data, 0)
            return self.runnable(model)
        with without_frozen_host_modules(model):
            return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)

    def _has_bfloat16(self) -> bool:
        return choose_dtype(torch.bfloat16, self.device) == torch.bfloat16

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self.mixed else nullcontext()

    def accumulating(self, wrapped: nn.Module, last: bool) -> AbstractContextManager[Any]:
        """Replicas exchange gradients once a step. Shards do so each time, or they would hold them whole."""
        is_replica = isinstance(wrapped, nn.parallel.DistributedDataParallel)
        return wrapped.no_sync() if is_replica and not last else nullcontext()  # type: ignore[operator]

    def total(self, *values: Tensor | float) -> list[float]:
        """Each value summed over the processes. It waits for the device at most once."""
        known = torch.tensor([0 if isinstance(value, Tensor) else value for value in values], dtype=torch.float32)
        if self.count == 1 and not any(isinstance(value, Tensor) for value in values):
            return known.tolist()
        pairs = zip(values, ops.upload(known, self.device), strict=True)
        mine = torch.stack([value.float() if isinstance(value, Tensor) else uploaded for value, uploaded in pairs])
        return self.summed(mine).tolist()

    def average(self, tensor: Tensor) -> None:
        """In place."""
        if self.count > 1:
            self.summed(tensor).div_(self.count)

    def summed(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.count > 1:
            distributed.all_reduce(tensor)
        return tensor

    @contextmanager
    def failing_together(self, kind: type[Exception]) -> Iterator[None]:
        """If the block raises such an error in any process, it does in all. They can then still save together."""
        try:
            yield
        except kind as error:
            self._gathered(str(error))
            raise
        for message in self._gathered(None):
            if message is not None:
                raise kind(message)

    def _gathered(self, message: str | None) -> list[str | None]:
        messages = [message] * self.count
        if self.count > 1:
            distributed.all_gather_object(messages, message)
        return messages

    def any(self, holds_here: bool) -> bool:
        """Whether something holds in any process."""
        (count,) = self.total(holds_here)
        return count > 0

    def least(self, value: float) -> float:
        """The smallest of the processes' values."""
        return min(self.total(*(value if index == self.index else 0.0 for index in range(self.count))))

    def wait_for_all(self) -> None:
        if self.count > 1:
            distributed.barrier()


def local_part(tensor: Tensor) -> Tensor:
    """This process's part of a tensor that may be sharded."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


@torch.no_grad()
def assign(tensor: Any, whole: Tensor) -> None:
    """Copy in this process's part."""
    if hasattr(tensor, "full_tensor"):
        from torch.distributed.tensor import distribute_tensor

        whole = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
    tensor.copy_(whole)
