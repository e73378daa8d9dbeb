"""NVIDIA GPUs that torch cannot use."""

import os
import subprocess

import torch

_ADVICE = 'choose a build of torch and a driver from the table under "Installing" in docs/devices.md'


def why_unusable(index: int) -> str | None:
    """None if torch can use this GPU, or if there is none."""
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} cannot use the GPU: {_ADVICE}" if _driver_lists_a_gpu() else None
    if torch.version.cuda is None or index >= torch.cuda.device_count():  # ROCm names architectures in another way
        return None
    major, minor = torch.cuda.get_device_capability(index)
    built = torch.cuda.get_arch_list()
    if not built or any(_runs(architecture, 10 * major + minor) for architecture in built):
        return None
    return f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}: {_ADVICE}"


def _driver_lists_a_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):  # hidden on purpose
        return False
    try:
        return b"GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return False


def _runs(architecture: str, capability: int) -> bool:
    """Machine code (sm_86) runs on later GPUs of its generation, and PTX (compute_86) on all later ones."""
    form, _, number = architecture.partition("_")
    built = int(number.rstrip("af"))
    return built <= capability and (form == "compute" or built // 10 == capability // 10)
