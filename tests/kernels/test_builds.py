"""The ops' case list on the builds that this process does not load, and the choice of a build."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fakmodels.ops.backends.cpu import build
from fakmodels.ops.backends.cpu.launch import Kernels

ROOT = Path(__file__).parents[2]
ARM = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
SANITIZERS = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CPU_INFO = Path("/proc/cpuinfo")
HAS_AVX512 = CPU_INFO.exists() and {"avx512vbmi", "avx512_vnni"} <= set(CPU_INFO.read_text().split())
ON_AVX512 = pytest.mark.skipif(not HAS_AVX512, reason="needs AVX-512, which qemu does not emulate")
HAS_AVX_VNNI = CPU_INFO.exists() and "avx_vnni" in CPU_INFO.read_text().split()
ON_AVX_VNNI = pytest.mark.skipif(not HAS_AVX_VNNI, reason="needs AVX-VNNI, which qemu does not emulate")


def need(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    if (missing or platform.machine() != "x86_64") and not os.environ.get("CI"):
        pytest.skip(f"needs x86-64 Linux with {', '.join(programs)}")


def driver(folder, name, compiler, flags=()):
    """Without OpenMP, so these also run the pthread form."""
    flags = [*flags, "-rdynamic", "-D_GNU_SOURCE"]
    build.compile_kernels(folder / "driver", name, [compiler], flags, [Path(__file__).with_name("driver.c")])
    return str(folder / "driver")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "compiler", "flags", "emulator"),
    [
        pytest.param("neon", "aarch64-linux-gnu-gcc", [], [*ARM, "-cpu", "neoverse-n1"], id="neon"),
        pytest.param("scalar", "gcc", [], [], id="scalar"),
        pytest.param("avx2", "gcc", SANITIZERS, [], id="avx2 sanitised"),
        pytest.param("avx-vnni", "gcc", [], [], id="avx-vnni", marks=ON_AVX_VNNI),
        pytest.param("avx512bw", "gcc", [], [], id="avx512bw", marks=ON_AVX512),
        pytest.param("avx512", "gcc", SANITIZERS, [], id="avx512 sanitised", marks=ON_AVX512),
    ],
)
def test_the_case_list_passes(tmp_path, name, compiler, flags, emulator):
    need(compiler, *emulator[:1])
    command = " ".join([*emulator, driver(tmp_path, name, compiler, flags)])
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qxs", "-p", "tests.kernels.remote", "tests/ops", "-k", "cpu"],
        env=os.environ | {"KERNEL_DRIVER": command, "ASAN_OPTIONS": "detect_leaks=0"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert int(re.search(r"(\d+) launches went", result.stdout)[1]) > 1000


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "emulator", "without", "with_vectors"),
    [("gcc", ["qemu-x86_64"], "Nehalem", "Haswell"), ("aarch64-linux-gnu-gcc", ARM, "cortex-a53", "neoverse-n1")],
)
def test_the_vector_build_is_chosen_only_where_it_runs(tmp_path, compiler, emulator, without, with_vectors):
    need(compiler, emulator[0])
    program = driver(tmp_path, "scalar", compiler)
    answers = [subprocess.check_output([*emulator, "-cpu", cpu, program, "ask"]) for cpu in (without, with_vectors)]
    assert answers == [b"0\n", b"1\n"]


@ON_AVX512
def test_avx512_is_chosen_where_it_runs():
    assert Kernels().build == "avx512"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the builds for x86-64")
@pytest.mark.parametrize(
    ("features", "chosen"),
    [
        ("", "scalar"),
        ("avx2", "avx2"),
        ("avx2 avx_vnni", "avx-vnni"),
        ("avx2 avx512bw", "avx512bw"),
        ("avx2 avx_vnni avx512bw avx512", "avx512"),
    ],
)
def test_the_best_build_that_the_features_allow_is_chosen(features, chosen, monkeypatch):
    monkeypatch.delenv("FAKMODELS_CPU_BUILD", raising=False)
    monkeypatch.setattr(build, "ensure_library", build.library_path)  # spares compiling each
    assert build.choose(set(features.split())) == chosen
    monkeypatch.setenv("FAKMODELS_CPU_BUILD", "neon")
    with pytest.raises(ValueError, match=f"this processor runs {chosen}"):
        build.choose(set(features.split()))


def test_without_a_compiler_one_line_says_so_and_forcing_the_kernels_is_an_error(tmp_path):
    for package in ("fakmodels", "ops"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("*.so", "tmp*"))
    program = """
import torch
from fakmodels import ops
print(ops.linear(torch.ones(2), torch.ones(1, 2)).item(), ops.backend(), ops.backend())
try:
    with ops.use_backend("cpu"):
        ops.backend()
except OSError as error:
    print(error)
"""
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "FAKMODELS_BACKEND")}
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=tmp_path,
        env=environment | {"CC": "no-such-cc"},
        capture_output=True,
        text=True,
    )
    assert result.stdout.startswith("2.0 portable portable\nno C compiler")
    assert result.stderr.count("\n") == 1
    assert "slower portable" in result.stderr
