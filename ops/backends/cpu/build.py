"""Compiles the kernels, once per instruction set. It imports nothing of the package's, so the build hook can run it."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).with_name("kernels")
FLAGS = ("-std=gnu11", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fno-strict-aliasing", "-fvisibility=hidden")
BUILD_FLAGS = {
    "scalar": ("-O1",),  # only a fallback, and -O3 would take as long to compile as the rest of the install
    "avx2": ("-DUSE_AVX2", "-mavx2", "-mfma", "-mf16c"),
    "avx512": ("-DUSE_AVX512", "-mfma", "-mf16c", *(f"-mavx512{part}" for part in ("bw", "dq", "vl", "vbmi", "vnni"))),
    "neon": ("-DUSE_NEON", "-march=armv8.2-a+dotprod"),
}
_VECTOR_BUILDS = {"x86_64": ("avx2", "avx512"), "aarch64": ("neon",), "arm64": ("neon",)}
BUILDS = ("scalar", *_VECTOR_BUILDS.get(platform.machine(), ()))  # each asks more of the processor than the last


def library_path(build: str) -> Path:
    """Named after the sources, so that a library left over from other ones is never loaded."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))))
    return SOURCES.with_name(f"kernels-{build}-{digest.hexdigest()[:12]}.so")


def compile_kernels(output: Path, build: str, compiler: Sequence[str], flags: Sequence[str]) -> None:
    sources = [str(path) for path in sorted(SOURCES.glob("*.c"))]
    command = [*compiler, *FLAGS, *BUILD_FLAGS[build], *flags, "-pthread", *sources, "-lm", "-o", str(output)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        cause = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr.strip()[:200])
        raise OSError(f"{compiler[0]} could not compile the C kernels" + (f": {cause}" if cause else ""))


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
