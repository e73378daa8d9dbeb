"""The systems that C is compiled for here, and what runs the result."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from contextlib import contextmanager
from typing import NamedTuple

import pytest
from fakmodels.ops.backends.cpu import build


class Platform(NamedTuple):
    compiler: build.Compiler
    emulator: tuple[str, ...] = ()

    def program(self, output, sources, flags=()):
        """The command that runs these sources."""
        output = output.with_suffix(".exe")
        libraries = [] if self.compiler.system == "win32" else ["-pthread", "-ldl"]
        command = [*self.compiler.command, "-O1", *flags, f"-I{build.SOURCES}", *sources, *libraries, "-o", output]
        subprocess.run(command, check=True)
        return [*self.emulator, str(output)]


LINUX = Platform(build.Compiler(("gcc",), "linux"))
ARM = Platform(build.Compiler(("aarch64-linux-gnu-gcc",), "linux"), ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"))
WINDOWS = Platform(build.zig("win32", "x86_64"), ("wine",))


def need(*programs):
    """In CI nothing is skipped."""
    missing = [name for name in programs if not (shutil.which(name) or importlib.util.find_spec(name))]
    if (missing or (sys.platform, platform.machine()) != ("linux", "x86_64")) and not os.environ.get("CI"):
        pytest.skip(f"needs x86-64 Linux with {', '.join(programs)}")


@contextmanager
def wine_in(prefix):
    """The environment of a new Wine, whose server is up until the block ends."""
    need("wine", "ziglang")
    environment = {key: value for key, value in os.environ.items() if key != "DISPLAY"}
    environment |= {"WINEPREFIX": str(prefix), "WINEDEBUG": "-all"}
    environment["WINEDLLOVERRIDES"] = "mscoree,mshtml,winedbg.exe,winemenubuilder.exe=d"  # no downloads, no dialogues
    # Started apart, or its services would inherit a test's pipes and hold them open.
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.run(["wineserver", "--persistent"], env=environment, check=True, **quiet)
    try:
        subprocess.run(["wineboot", "--init"], env=environment, check=True, timeout=600, **quiet)
        yield environment
    finally:
        subprocess.run(["wineserver", "--kill"], env=environment, **quiet)
        shutil.rmtree(prefix, ignore_errors=True)  # it is large
