"""NVIDIA cards that torch cannot use, and what to install so that it can."""

import functools
import subprocess
from typing import NamedTuple

import torch

_OLDEST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA
_OLDEST_CARD = {12: 50, 13: 75}  # the compute capability that torch's builds for it begin at
_BUILDS = {12: "cu126", 13: "cu130"}


class Card(NamedTuple):
    name: str
    driver: str


@functools.cache
def installed_cards() -> list[Card]:
    """As the driver lists them, whatever torch sees."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.rpartition(", ") for line in listing.stdout.splitlines())
    return [Card(name, driver) for name, _, driver in rows if name and driver.partition(".")[0].isdigit()]


def why_unseen() -> str | None:
    """Why torch finds no GPU although there is a card, if the build or the driver is the reason."""
    if not installed_cards():
        return None
    name, driver = installed_cards()[0]
    release = int(driver.partition(".")[0])
    cuda = max((major for major, oldest in _OLDEST_DRIVER.items() if release >= oldest), default=None)
    if torch.version.cuda is None:
        first = "" if cuda else f"install NVIDIA's driver {_OLDEST_DRIVER[13]} or later, then "
        return f"torch {torch.__version__} has no CUDA, so it cannot use the {name}: {first}{_install(cuda or 13)}"
    needed = _OLDEST_DRIVER.get(int(torch.version.cuda.partition(".")[0]), 0)
    if release >= needed:
        return None
    instead = f", or {_install(cuda)}" if cuda else ""
    problem = f"the {name}'s driver {driver} is too old for torch {torch.__version__}"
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
    cuda = max((major for major, oldest in _OLDEST_CARD.items() if capability >= oldest), default=None)
    if cuda is None:
        return f"{problem}, and no current build has"
    if torch.version.cuda.startswith(f"{cuda}."):
        return f"{problem}: install a build that lists sm_{capability}"
    return f"{problem}: {_install(cuda)}"


def _runs(architecture: str, capability: int) -> bool:
    """Machine code (sm_86) runs on later cards of its generation, and PTX (compute_86) on all later ones."""
    form, _, number = architecture.partition("_")
    built = int(number.rstrip("af"))
    return built <= capability and (form == "compute" or built // 10 == capability // 10)


def _install(cuda: int) -> str:
    version = torch.__version__.partition("+")[0]
    index = f"https://download.pytorch.org/whl/{_BUILDS[cuda]}"
    return f"run `pip install torch=={version}+{_BUILDS[cuda]} --index-url {index}`"
