"""Writing tensors as one safetensors file, or as shards of which one is in memory at a time."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
from torch import Tensor

from ...utils.files import check_replaceable, write_json, written_aside
from .reading import INDEX, SINGLE

SHARD_PATTERN = "model-*-of-*.safetensors"


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    with written_aside(path) as aside:
        aside.touch()
        mode = aside.stat().st_mode
        try:
            safetensors.torch.save_file(tensors, aside, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write to {path.parent}: {error}") from None
        aside.chmod(mode)  # safetensors makes its files private


def write_shards(folder: Path, tensors: Iterator[tuple[str, Tensor]], shard_bytes: int) -> None:
    """Every shard is complete before any old file goes."""
    old_files = [folder / SINGLE, folder / INDEX, *folder.glob(SHARD_PATTERN)]
    check_replaceable(old_files)
    aside = folder / ".shards.partial"
    shutil.rmtree(aside, ignore_errors=True)  # left by a process that was killed
    aside.mkdir()
    try:
        contents: list[list[str]] = []  # the names of each shard's tensors
        total = 0
        for number, shard in enumerate(_in_shards(tensors, shard_bytes)):
            write_tensors(aside / str(number), shard)
            contents.append(list(shard))
            total += sum(tensor.nbytes for tensor in shard.values())
            shard.clear()
        files = _file_names(len(contents))
        for number, file in enumerate(files):
            (aside / str(number)).replace(folder / file)
    finally:
        shutil.rmtree(aside, ignore_errors=True)

    if len(files) > 1:
        weight_map = {name: file for file, names in zip(files, contents, strict=True) for name in names}
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
        files.append(INDEX)
    for stale in old_files:
        if stale.name not in files:
            stale.unlink(missing_ok=True)


def _file_names(count: int) -> list[str]:
    if count == 1:
        return [SINGLE]
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def _in_shards(tensors: Iterator[tuple[str, Tensor]], shard_bytes: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > shard_bytes:
            yield shard
            shard = {}
            size = 0
        shard[name] = tensor.cpu().contiguous()
        size += tensor.nbytes
    yield shard
