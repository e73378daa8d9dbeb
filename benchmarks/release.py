"""The last release as a peer: its source, taken from this repository's history."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from .harness import WORK

COMMIT = "d044142"


def source() -> Path:
    """A folder that holds that commit, with its kernels compiled. A program that is run from there imports it."""
    folder = WORK / f"fakmodels-{COMMIT}"
    if folder.exists():
        return folder
    repository = Path(__file__).parents[1]
    archive = subprocess.run(["git", "archive", COMMIT], cwd=repository, check=True, stdout=subprocess.PIPE).stdout
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        partial = Path(scratch) / "source"
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(partial, filter="data")
        compile_kernels = "from fakmodels import ops; assert ops.backend() == 'cpu'"
        subprocess.run([sys.executable, "-c", compile_kernels], cwd=partial, env=_importing(partial), check=True)
        partial.rename(folder)
    return folder


def environment() -> dict[str, str]:
    """For a subprocess that is to import the release. Give it `cwd=source()` too: `python -m` looks there first."""
    return _importing(source())


def _importing(folder: Path) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": str(folder)}
