"""The pool of threads that serves where there is no OpenMP."""

import subprocess
from pathlib import Path

import pytest
from fakmodels.ops.backends.cpu import build

from tests.kernels.platforms import LINUX, WINDOWS

SOURCES = [build.SOURCES / "pool.c", Path(__file__).with_name("pool_check.c")]
REPORTS = {"counts": "5 threads, 0 wrong", "callers": "3 callers, 0 wrong", "forks": "5 children, 0 wrong"}


@pytest.mark.parametrize(
    ("target", "ways"),
    [
        pytest.param(LINUX, ["counts", "callers", "forks"], id="linux"),
        pytest.param(WINDOWS, ["counts", "callers"], id="windows", marks=pytest.mark.release),
    ],
)
def test_threads_last_through_other_counts_other_callers_and_forks(tmp_path, target, ways, environment):
    program = target.program(tmp_path / "check", SOURCES)
    for way in ways:
        assert subprocess.check_output([*program, way], env=environment, timeout=300).decode() == REPORTS[way]
