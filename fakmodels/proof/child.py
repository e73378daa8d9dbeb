"""Run a trial in a process of its own, so that a kernel which crashes or hangs takes nothing else with it.

The two talk through files in one folder. Nobody can block on those, as on a pipe that a compiler has inherited.
"""

import contextlib
import dataclasses
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch

from .. import ops
from ..utils.files import read_settings
from ..utils.validation import validated
from .plan import Plan
from .result import Result

PLAN = "plan.pickle"
PROGRESS = "progress.txt"  # a line for each thing that the child begins
FINDINGS = "findings.json"
_ERRORS = "errors.txt"
_ARGUMENTS = ["-P", "-m", "fakmodels.verification.trial"]
_PATIENCE = 120.0  # seconds without a line of progress. The slowest stage is one kernel's compilation.


def run(plan: Plan, blank: Result) -> Result:
    """`blank`, with the child's findings or with the reason why it has none."""
    torch.cuda.empty_cache()  # the child needs room on the same GPU
    try:
        with tempfile.TemporaryDirectory(prefix="fakmodels-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            (folder / PLAN).write_bytes(pickle.dumps(plan))
            (folder / PROGRESS).write_text("starting\n", encoding="utf-8")
            status = _exit_status(folder)
            if not (folder / FINDINGS).exists():
                return blank.failed(_failure(folder, status))
            return validated(Result, dataclasses.asdict(blank) | read_settings(folder / FINDINGS), FINDINGS)
    except (OSError, ValueError, AttributeError, pickle.PicklingError) as error:  # the last two from a local class
        return blank.failed(f"the trial could not be run ({ops.backends.summary(error)})")


def _exit_status(folder: Path) -> int | None:
    """None if the child stopped making progress."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with (folder / _ERRORS).open("wb") as errors:
        command = [sys.executable, *_ARGUMENTS, str(folder)]
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=errors, stderr=errors)
    try:
        while True:
            progress = (folder / PROGRESS).stat().st_size
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(_PATIENCE)
            if (folder / PROGRESS).stat().st_size == progress:
                return None
    finally:  # after Ctrl-C too
        if process.poll() is None:
            _kill(process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """With any compiler that it started. A process stuck in the driver may never end, so the wait is bounded."""
    with contextlib.suppress(psutil.Error):
        for descendant in psutil.Process(process.pid).children(recursive=True):
            descendant.kill()
    process.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)


def _failure(folder: Path, status: int | None) -> str:
    stage = _lines(folder / PROGRESS)[-1]
    if status is None:
        return f"the trial hung at: {stage}"
    ending = f"signal {-status}" if status < 0 else f"exit status {status}"
    lines = _lines(folder / _ERRORS)
    errors = [line for line in lines if "Error" in line and not line.startswith(" ")]  # CUDA's are followed by advice
    last_words = "".join(f", {line:.160}" for line in (errors or lines)[-1:])
    return f"the trial died at: {stage} ({ending}{last_words})"


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8", errors="replace").strip().splitlines()
