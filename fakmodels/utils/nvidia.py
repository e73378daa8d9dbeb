"""NVIDIA GPUs that torch cannot use, and what to install so that it can."""

import functools
import re
import subprocess
from typing import NamedTuple

import torch

_OLDEST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA
_CAPABILITIES = {12: range(50, 100), 13: range(75, 1000)}  # of the GPUs that the build below is for
_BUILDS = {12: "cu126", 13: "cu130"}


class Gpu(NamedTuple):
    name: str
    driver: str
    capability: int | None = None  # 86 for 8.6

    @property
    def release(self) -> int:
        return int(self.driver.partition(".")[0])


@functools.cache
def installed_gpus() -> list[Gpu]:
    """As the driver lists them, whatever torch sees."""
    listing = _listing("name,driver_version,compute_cap") or _listing("name,driver_version")  # old drivers refuse it
    rows = re.findall(r"^(.+?), (\d+\.[\d.]+)(?:, (\d+)\.(\d))?", listing, re.MULTILINE)
    return [Gpu(name, driver, int(major + minor) if major else None) for name, driver, major, minor in rows]


def _listing(fields: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


def why_unseen() -> str | None:
    """Why torch finds no GPU although there is one, if the build or the driver is the reason."""
    if not installed_gpus():
        return None
    gpu = installed_gpus()[0]
    builds = _builds_for(gpu.capability)
    if not builds:
        return f"no current build of torch has kernels for the {gpu.name}"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA, so it cannot use the {gpu.name}: {_advice(builds)}"
    cuda = int(torch.version.cuda.partition(".")[0])
    needed = _OLDEST_DRIVER.get(cuda, 0)
    if gpu.release >= needed:
        return None
    problem = f"the {gpu.name}'s driver {gpu.driver} is too old for torch {torch.__version__}"
    if cuda not in builds:  # a new driver alone would not help
        return f"{problem}: {_advice(builds)}"
    instead = f", or {_advice(builds)}" if _driven(builds) else ""
    return f"{problem}: install NVIDIA's driver {needed} or later{instead}"


def why_undriven(index: int) -> str | None:
    """Why this build of torch has no kernels for a GPU that it sees."""
    if torch.version.cuda is None:  # ROCm names its architectures in another way
        return None
    major, minor = torch.cuda.get_device_capability(index)
    capability = 10 * major + minor
    built = torch.cuda.get_arch_list()
    if not built or any(_runs(architecture, capability) for architecture in built):
        return None
    name = torch.cuda.get_device_name(index)
    problem = f"torch {torch.__version__} has no kernels for the {name} (compute capability {major}.{minor})"
    builds = _builds_for(capability)
    if not builds:
        return f"{problem}, and no current build has"
    if torch.version.cuda.startswith(f"{max(builds)}."):
        return f"{problem}: install a build that lists sm_{capability}"
    return f"{problem}: {_advice(builds)}"


def _builds_for(capability: int | None) -> list[int]:
    """As major versions of CUDA."""
    return [cuda for cuda, served in _CAPABILITIES.items() if capability is None or capability in served]


def _driven(builds: list[int]) -> list[int]:
    """Those that the installed driver is new enough for."""
    return [cuda for cuda in builds if all(gpu.release >= _OLDEST_DRIVER[cuda] for gpu in installed_gpus())]


def _advice(builds: list[int]) -> str:
    if driven := _driven(builds):
        return _install(max(driven))
    return f"install NVIDIA's driver {_OLDEST_DRIVER[max(builds)]} or later, then {_install(max(builds))}"


def _runs(architecture: str, capability: int) -> bool:
    """Machine code (sm_86) runs on later GPUs of its generation, and PTX (compute_86) on all later ones."""
    form, _, number = architecture.partition("_")
    built = int(number.rstrip("af"))
    return built <= capability and (form == "compute" or built // 10 == capability // 10)


def _install(cuda: int) -> str:
    version = torch.__version__.partition("+")[0]
    index = f"https://download.pytorch.org/whl/{_BUILDS[cuda]}"
    return f"run `pip install torch=={version}+{_BUILDS[cuda]} --index-url {index}`"
