"""Compiles the kernels, once per instruction set. It imports nothing of the package's, so the build hook can run it."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple


class Build(NamedTuple):
    machines: tuple[str, ...]  # as `platform.machine` names them; empty for any
    needs: set[str]  # of the features that cpu_features.c reports
    flags: str


_X86 = ("x86_64",)
_AVX2 = "-DUSE_AVX2 -mavx2 -mfma -mf16c"
_AVX512 = "-DUSE_AVX512 -mfma -mf16c -mavx512bw -mavx512dq -mavx512vl"
ALL_BUILDS = {  # the best first
    "avx512": Build(_X86, {"avx512"}, f"{_AVX512} -mavx512vbmi -mavx512vnni"),
    "avx512bw": Build(_X86, {"avx512bw"}, _AVX512),
    "avx-vnni": Build(_X86, {"avx2", "avx_vnni"}, f"{_AVX2} -mavxvnni"),
    "avx2": Build(_X86, {"avx2"}, _AVX2),
    "neon": Build(("aarch64", "arm64"), {"dotprod"}, "-DUSE_NEON -march=armv8.2-a+dotprod"),
    "scalar": Build((), set(), "-O1"),  # only a fallback, and -O3 would take as long to compile as the others together
}
BUILDS = [name for name, build in ALL_BUILDS.items() if platform.machine() in build.machines or not build.machines]

SOURCES = Path(__file__).with_name("kernels")
FLAGS = ("-std=gnu11", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-fvisibility=hidden")


def processor_features() -> frozenset[str]:
    probe = ctypes.CDLL(str(ensure_library("scalar")))
    names = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(probe, "feature_names"))).decode().split()
    return frozenset(name for bit, name in enumerate(names) if probe.cpu_features() >> bit & 1)


def choose(features: Set[str]) -> str:
    """The build that FAKMODELS_CPU_BUILD names, or else the best that this processor runs and the compiler can make."""
    runnable = [name for name in BUILDS if ALL_BUILDS[name].needs <= features]
    if forced := os.environ.get("FAKMODELS_CPU_BUILD"):
        if forced not in runnable:
            raise ValueError(f"FAKMODELS_CPU_BUILD is {forced!r}, but this processor runs {', '.join(runnable)}")
        return forced
    for name in runnable[:-1]:
        try:
            ensure_library(name)
            return name
        except OSError as error:
            logging.getLogger("fakmodels").warning("Using slower kernels than %s: %s", name, error)
    return runnable[-1]


def library_path(build: str) -> Path:
    """Named after the sources, so that a library left over from other ones is never loaded."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))))
    return SOURCES.with_name(f"kernels-{build}-{digest.hexdigest()[:12]}.so")


def compile_kernels(
    output: Path, build: str, compiler: Sequence[str], flags: Sequence[str], extra_sources: Sequence[Path] = ()
) -> None:
    """Compile the sources side by side, and link them."""
    command = [*compiler, *FLAGS, *ALL_BUILDS[build].flags.split(), *flags, "-pthread"]
    sources = [*sorted(SOURCES.glob("*.c")), *extra_sources]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [f"{folder}/{source.stem}.o" for source in sources]
        list(pool.map(lambda source, to: _run([*command, "-c", str(source), "-o", to]), sources, objects))
        _run([*command, *objects, "-lm", "-o", str(output)])


def _run(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        cause = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr.strip()[:200])
        raise OSError(f"{command[0]} could not compile the C kernels" + (f": {cause}" if cause else ""))


def ensure_library(build: str) -> Path:
    """The build's library, compiled now if it is not there. Raises OSError if that cannot be done."""
    path = library_path(build)
    if path.exists():
        return path
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if os.name != "posix" or not shutil.which(compiler[0]):
        raise OSError(f"no C compiler ({compiler[0]}) was found to build the kernels; install gcc or clang")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        aside = Path(folder) / path.name
        try:
            compile_kernels(aside, build, compiler, ("-shared", "-fPIC", *_openmp_flags()))
        except OSError:  # a compiler without OpenMP gets the pthread form
            compile_kernels(aside, build, compiler, ("-shared", "-fPIC"))
        for stale in path.parent.glob(f"kernels-{build}-*.so"):
            if stale != path:
                stale.unlink(missing_ok=True)
        aside.replace(path)
    return path


def _openmp_flags() -> tuple[str, ...]:
    return ("-fopenmp",) if platform.system() == "Linux" else ()  # on a Mac, a second runtime would clash with torch's
