"""Tensors that are split between processes, as a folder of safetensors files to which each writes its own parts."""

import shutil
import warnings
from pathlib import Path

import torch
from torch import Tensor

Listing = set[tuple[str, tuple[int, ...], torch.dtype | None]]  # names, shapes and dtypes


def write_sharded(folder: Path, tensors: dict[str, Tensor], *, joined: bool = False) -> None:
    """Every process must call it. If `joined`, the first then merges the parts into one file, a tensor at a time."""
    from torch.distributed import checkpoint

    writer = checkpoint.HuggingFaceStorageWriter(str(folder), save_distributed=True, enable_consolidation=joined)
    try:
        checkpoint.save({name: tensor.detach() for name, tensor in tensors.items()}, storage_writer=writer)
    except checkpoint.CheckpointException as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise OSError(f"cannot write to {folder}: {_first_cause(error)}") from None


def list_sharded(folder: Path) -> Listing:
    """Of the whole tensors. A tensor whose parts do not cover it is left out."""
    import safetensors
    from torch.distributed import checkpoint

    try:
        stored = checkpoint.HuggingFaceStorageReader(str(folder)).read_metadata().state_dict_metadata
    except safetensors.SafetensorError as error:
        raise ValueError(f"a file in {folder} is cut off or damaged ({error!s:.200})") from None
    return {
        (name, tuple(each.size), each.properties.dtype)
        for name, each in stored.items()
        if isinstance(each, checkpoint.TensorStorageMetadata)
        and sum(chunk.sizes.numel() for chunk in each.chunks) == each.size.numel()
    }


def read_sharded(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Fill this process's parts, however many processes wrote the folder."""
    from torch.distributed import checkpoint

    reader = checkpoint.HuggingFaceStorageReader(str(folder))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # each process reads by itself
        try:
            targets = {name: tensor.detach() for name, tensor in tensors.items()}
            checkpoint.load(targets, storage_reader=reader, no_dist=True)
        except checkpoint.CheckpointException as error:
            raise OSError(f"cannot read {folder}: {_first_cause(error)}") from None


def _first_cause(error: "torch.distributed.checkpoint.CheckpointException") -> BaseException:
    cause, _ = next(iter(error.failures.values()))
    return cause
