"""Compiles the kernels, once per instruction set. It imports nothing of the package's, so the build hook can run it."""

import ctypes
import hashlib
import importlib.util
import logging
import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Build(NamedTuple):
    machine: str | None  # None for any
    needs: set[str]  # of the features that cpu_features.c reports
    flags: str


class Compiler(NamedTuple):
    command: tuple[str, ...]
    system: str = sys.platform  # that it compiles for
    is_zig: bool = False


ZIG_PACKAGE = "ziglang~=0.17.1"
_ZIG_SYSTEMS = {"win32": "windows-gnu", "darwin": "macos", "linux": "linux-gnu.2.28"}
_X86, _ARM = "x86_64", "aarch64"
# Python's own machine. `platform.machine` says ARM64 on Windows even to a Python that runs there emulated.
_NAME = sysconfig.get_platform().removeprefix("win-") if sys.platform == "win32" else platform.machine()
MACHINE = {"amd64": _X86, "arm64": _ARM}.get(_NAME, _NAME)

_DOTPROD = "-march=armv8.2-a+dotprod"
_AVX2 = "-DUSE_AVX2 -mavx2 -mfma -mf16c"
_AVX512 = "-DUSE_AVX512 -mfma -mf16c -mavx512bw -mavx512dq -mavx512vl"
ALL_BUILDS = {  # the best first
    "avx512": Build(_X86, {"avx512"}, f"{_AVX512} -mavx512vbmi -mavx512vnni"),
    "avx512bw": Build(_X86, {"avx512bw"}, _AVX512),
    "avx-vnni": Build(_X86, {"avx2", "avx_vnni"}, f"{_AVX2} -mavxvnni"),
    "avx2": Build(_X86, {"avx2"}, _AVX2),
    "neon": Build(_ARM, {"dotprod"}, f"-DUSE_NEON {_DOTPROD}"),
    "scalar": Build(None, set(), "-O1"),  # only a fallback; -O3 would take as long to compile as the others together
}
BUILDS = [name for name, build in ALL_BUILDS.items() if build.machine in (MACHINE, None)]

_SUFFIX = ".dll" if sys.platform == "win32" else ".so"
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
    """Named after the sources and flags, so that a library left over from other ones is never loaded."""
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))))
    digest.update(" ".join([*FLAGS, ALL_BUILDS[build].flags]).encode())
    return SOURCES.with_name(f"kernels-{build}-{digest.hexdigest()[:12]}{_SUFFIX}")


def ensure_library(build: str) -> Path:
    """The build's library, compiled now if it is not there. Raises OSError if that cannot be done."""
    path = library_path(build)
    if path.exists():
        return path
    compiler = find_compiler()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        aside = Path(folder) / path.name
        compile_library(aside, build, compiler)
        if not path.exists():  # another process may have made it meanwhile, and Windows cannot replace a loaded one
            aside.replace(path)
    for stale in set(path.parent.glob(f"kernels-{build}-*{_SUFFIX}")) - {path}:
        with suppress(OSError):  # nor remove one
            stale.unlink()
    return path


def needs_zig() -> bool:
    """Whether CC names no compiler and the system has none. Windows' usual ones, MSVC and GCC, will not do."""
    if os.environ.get("CC"):
        return False
    return sys.platform == "win32" or not _is_working(["cc"])


def find_compiler() -> Compiler:
    if needs_zig():
        if importlib.util.find_spec("ziglang") is None:
            raise OSError(f"no C compiler was found to build the kernels: run `pip install {ZIG_PACKAGE}`")
        return zig()
    named = os.environ.get("CC") or "cc"
    command = [word.strip('"') for word in shlex.split(named, posix=sys.platform != "win32")]
    if not _is_working(command):
        raise OSError(f"no C compiler ({named}) was found to build the kernels: unset CC, or name gcc or clang in it")
    return Compiler(tuple(command))


def zig(system: str = sys.platform, machine: str = MACHINE) -> Compiler:
    """The clang in the ziglang package. Without a target it would use every instruction of this processor."""
    target = f"{machine}-{_ZIG_SYSTEMS[system]}"
    return Compiler((sys.executable, "-m", "ziglang", "cc", "-target", target, "-g0"), system, is_zig=True)


def compile_library(output: Path, build: str, compiler: Compiler) -> None:
    flags = ["-shared"] if compiler.system == "win32" else ["-shared", "-fPIC"]
    if compiler.system == "linux" and not compiler.is_zig:  # elsewhere, a second OpenMP would clash with torch's
        with suppress(OSError):  # a compiler without it gets the pool
            return compile_kernels(output, build, compiler, [*flags, "-fopenmp"])
    return compile_kernels(output, build, compiler, flags)


def compile_kernels(
    output: Path, build: str, compiler: Compiler, flags: Sequence[str], extra_sources: Sequence[Path] = ()
) -> None:
    """Compile the sources side by side, and link them."""
    instructions = ALL_BUILDS[build].flags
    if compiler.is_zig:
        instructions = instructions.replace(_DOTPROD, "-mcpu=baseline+v8_2a+dotprod")
    command = [*compiler.command, *FLAGS, *flags]
    compile_only = [*command, *instructions.split(), "-c"]  # given them when linking, zig rebuilds its C library
    libraries = [] if compiler.system == "win32" else ["-pthread", "-lm"]
    sources = [*sorted(SOURCES.glob("*.c")), *extra_sources]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = [f"{folder}/{source.stem}.o" for source in sources]
        list(pool.map(lambda source, to: _run([*compile_only, str(source), "-o", to]), sources, objects))
        _run([*command, *objects, *libraries, "-o", str(output)])


def _is_working(compiler: list[str]) -> bool:
    """A Mac without its developer tools has a `cc` that only fails."""
    try:
        _run([*compiler, "--version"])
    except OSError:
        return False
    return True


def _run(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=False)
    if result.returncode:
        cause = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr.strip()[:200])
        raise OSError("the C kernels could not be compiled" + (f": {cause}" if cause else ""))
