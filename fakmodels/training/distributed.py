"""One process or several: accelerate for the group and for data parallel, torch's FSDP2 for sharding."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..decoder import Decoder
from ..utils.devices import choose_device, choose_dtype
from .recipe import Recipe

log = logging.getLogger("fakmodels")


def process_device(device: torch.device | str | None) -> torch.device:
    """Under `accelerate launch`, each process has the GPU of its own number."""
    chosen = choose_device(device or ("cpu" if _launched_with("USE_CPU") in ("1", "true") else None))
    if chosen.type == "cuda" and "LOCAL_RANK" in os.environ:
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    return chosen


def launched_with_fsdp() -> bool:
    return _launched_with("USE_FSDP") == "true"


def _launched_with(option: str) -> str:
    return os.environ.get(f"ACCELERATE_{option}", "").lower()


def leave_process_group() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _check_trackers(names: tuple[str, ...]) -> None:
    from accelerate import tracking

    for name in names:
        installed = [str(each) for each in tracking.get_available_trackers()]
        if name not in installed:
            raise ValueError(f"the tracker {name!r} is not installed; here are: {', '.join(installed) or 'none'}")


class Processes:
    """The processes of a run, as one of them sees them."""

    def __init__(self, recipe: Recipe, device: torch.device, folder: os.PathLike[str] | None) -> None:
        from accelerate import Accelerator, DistributedDataParallelKwargs

        _check_trackers(recipe.trackers)
        if _launched_with("USE_DEEPSPEED") == "true" or _launched_with("MIXED_PRECISION") not in ("", "no", "bf16"):
            raise ValueError("DeepSpeed, and mixed precision other than bf16, are not implemented")
        self.accelerator = Accelerator(
            cpu=device.type == "cpu",
            device_placement=False,
            mixed_precision="no",  # it would hold for the rest of the process, so `autocast` chooses
            log_with=list(recipe.trackers) or None,
            project_dir=folder,
            kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)],
        )
        self.device = device
        self.sharded = recipe.shard
        self.index: int = self.accelerator.process_index
        self.count: int = self.accelerator.num_processes
        self.is_first = self.index == 0  # which alone writes and prints
        if self.sharded and self.count == 1:
            raise ValueError("sharding needs several processes, under `accelerate launch`")
        self.mixed = recipe.mixed_precision or _launched_with("MIXED_PRECISION") == "bf16"
        if self.mixed and (device.type == "cpu" or choose_dtype(torch.bfloat16, device) != torch.bfloat16):
            log.warning("Mixed precision is not used on %s, where it would not be faster", device)
            self.mixed = False

    def __str__(self) -> str:
        if self.count == 1:
            return str(self.device)
        return f"{self.count} {'shards' if self.sharded else 'replicas'}"

    def wrap(self, model: Decoder) -> nn.Module:
        """What to call for the loss. Gradients are summed between processes in float32, so trained weights widen."""
        if self.count == 1:
            return model
        if any(each.requires_grad and each.dtype == torch.bfloat16 for each in model.parameters()):
            log.info("Several processes keep the weights in float32; they are saved in bfloat16")
            self.mixed = self.device.type != "cpu"
        if self.sharded:
            return self._shard(model)
        trains_every_weight = model.model.norm.weight.requires_grad
        return self.accelerator.prepare_model(model.float() if trains_every_weight else model)

    def _shard(self, model: Decoder) -> Decoder:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        # accelerate would not shard on CPUs, and would part the head from the module that computes the loss.
        mesh = init_device_mesh(self.device.type, (self.count,))
        is_fast = model.dtype == torch.bfloat16 and ops.current_precision() == "fast"
        policy = MixedPrecisionPolicy(
            param_dtype=torch.bfloat16 if self.mixed or is_fast else None,  # of the gathered weights
            reduce_dtype=torch.float32,
            cast_forward_inputs=self.mixed,  # a CPU's activations stay in float32, as in one process
        )
        for module in (*model.model.layers, model):
            fully_shard(module.float(), mesh=mesh, mp_policy=policy)
        return model

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self.mixed else nullcontext()

    def accumulating(self, wrapped: nn.Module, last: bool) -> AbstractContextManager[Any]:
        """Replicas exchange gradients once a step. Shards do so each time, or they would hold them whole."""
        return nullcontext() if last or self.sharded else self.accelerator.no_sync(wrapped)

    def total(self, *values: Tensor | float) -> list[float]:
        """Each value summed over the processes."""
        mine = torch.stack([torch.as_tensor(value, dtype=torch.float32, device=self.device) for value in values])
        return self.summed(mine).tolist()

    def summed(self, tensor: Tensor) -> Tensor:
        return self.accelerator.reduce(tensor, "sum")

    @contextmanager
    def failing_together(self, kind: type[Exception]) -> Iterator[None]:
        """If the block raises such an error in any process, it does in all. They can then still save together."""
        from accelerate.utils import gather_object

        try:
            yield
        except kind as error:
            gather_object([str(error)])
            raise
        if messages := gather_object([]):
            raise kind(messages[0])

    def any(self, holds_here: bool) -> bool:
        """Whether something holds in any process."""
        (count,) = self.total(holds_here)
        return count > 0

    def wait_for_all(self) -> None:
        self.accelerator.wait_for_everyone()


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
