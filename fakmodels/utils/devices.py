"""Choosing a device and a dtype, and saying so beforehand when a model will not fit."""

import ctypes
import functools
import logging
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil
import torch

from .. import ops
from . import nvidia

log = logging.getLogger("fakmodels")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}


def choose_device(device: torch.device | str | None) -> torch.device:
    """The one asked for, or else CUDA, MPS or the CPU, whichever comes first."""
    if device is None:
        return _best_device()
    present = _present_devices()
    try:
        chosen = torch.device(device)
    except RuntimeError:
        chosen = None
    if chosen is not None and chosen.type == "cuda" and (problem := nvidia.why_unusable(chosen.index or 0)):
        raise ValueError(problem)
    if chosen is None or (chosen.type != "meta" and f"{chosen.type}:{chosen.index or 0}" not in present):
        names = ", ".join(name.removesuffix(":0") for name in present)
        raise ValueError(f"there is no device {str(device)!r} here: choose from {names}")
    return chosen


def _best_device() -> torch.device:
    """A GPU that torch cannot use is passed over, with a line that says so."""
    present = list(map(torch.device, _present_devices()))
    best = next(each for each in present if each.type != "cuda" or not nvidia.why_unusable(each.index))
    best = best if best.index else torch.device(best.type)
    if problem := nvidia.why_unusable(0):
        _warn_once(f"Using {best}, since {problem}")
    return best


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def advise_on_decoding(device: torch.device, matrices: Iterable[torch.Tensor | ops.Packed]) -> None:
    if device.type == "mps" and any(isinstance(matrix, ops.Packed) for matrix in matrices):
        _warn_once("MPS unpacks these weights for every matmul, where the CPU reads them packed: try --device cpu")


def _present_devices() -> list[str]:
    """The best first."""
    present = []
    if torch.cuda.is_available():
        present += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if torch.backends.mps.is_available():
        present.append("mps:0")
    return [*present, "cpu:0"]


def choose_dtype(dtype: torch.dtype | str, device: torch.device) -> torch.dtype:
    """The one asked for, unless the device lacks bfloat16. float16 would be no safe stand-in: it overflows."""
    chosen = DTYPES.get(dtype, dtype) if isinstance(dtype, str) else dtype
    if not isinstance(chosen, torch.dtype) or chosen not in DTYPES.values():
        raise ValueError(f"unsupported dtype {dtype}: choose from float32, bfloat16, float16")
    if chosen == torch.float64 and device.type == "mps":
        raise ValueError("mps has no float64: choose float32, or device cpu")
    if chosen == torch.bfloat16 and not _has_bfloat16(device):
        log.warning("%s has no bfloat16: using float32", device)
        return torch.float32
    return chosen


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type != "mps" or torch.backends.mps.is_macos_or_newer(14, 0)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return min(psutil.virtual_memory().available, _container_room()) + _free_swap()


def _free_swap() -> int:
    try:
        return psutil.swap_memory().free
    except RuntimeError:  # on a Windows whose performance counters are off
        return 0


def _container_room(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """A container's memory limit, less what this process holds. psutil sees only the host's memory."""
    limits = [
        path.read_text().strip()
        for path in (cgroup / "memory.max", cgroup / "memory/memory.limit_in_bytes")
        if path.exists()
    ]
    if not limits or limits[0] == "max":
        return 2**63
    memory = psutil.Process().memory_info()
    return int(limits[0]) - (memory.rss - memory.shared)  # mapped files can be dropped


def trim_heap() -> None:
    """Give freed memory back to the system. glibc keeps any that lies below memory in use."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def check_fits(needed: float, weights: int, device: torch.device, fixed: int = 0, shards: int = 1) -> None:
    """Refuse to allocate `needed` bytes. They hold this many dense `weights`, and `fixed` bytes that cannot shrink."""
    if device.type == "meta":
        return
    free = free_memory(device) * shards  # each has a device like this one
    if needed <= free:
        return
    bytes_per_weight = {"dtype bfloat16": 2.0} if _has_bfloat16(device) else {"dtype float16": 2.0}
    for format in ops.formats.FORMATS.values():
        if format.quantizable:
            bytes_per_weight[f"quantize {format.name}"] = format.bytes_per_weight
    sizes = {option: fixed + weights * size for option, size in bytes_per_weight.items()}
    options = [f"{option} ({gibibytes(size)})" for option, size in sizes.items() if size <= free]
    if device.type != "cpu" and needed <= free_memory(torch.device("cpu")):
        options.append("device cpu")
    advice = f"What would fit: {', '.join(options)}" if options else "Even int4 would not fit: choose a smaller model"
    holders = f"{device} has" if shards == 1 else f"{shards} processes have"
    raise MemoryError(f"the weights need {gibibytes(needed)}, but {holders} {gibibytes(free)} free. {advice}")


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
