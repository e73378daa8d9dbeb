"""The ops' tests on the builds that this process does not load, and the choice of a build.

Each build runs in a driver of its own, perhaps under an emulator, and remote.py sends it every launch that those tests
make. The slow tests run COMPACT, which must reach every kernel and format. `-m release` runs all of them.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fakmodels.ops.backends.cpu import build
from fakmodels.ops.backends.cpu.launch import Kernels

from fakmodels import ops
from tests.kernels.platforms import ARM, LINUX, WINDOWS
from tests.ops.cases import WIDENED

ROOT = Path(__file__).parents[2]
SANITIZERS = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
CPU_INFO = Path("/proc/cpuinfo")
CPU_FLAGS = set(CPU_INFO.read_text().split()) if CPU_INFO.exists() else set()
ON_AVX512 = pytest.mark.skipif(
    not {"avx512vbmi", "avx512_vnni"} <= CPU_FLAGS, reason="needs AVX-512, which qemu does not emulate"
)
ON_AVX_VNNI = pytest.mark.skipif("avx_vnni" not in CPU_FLAGS, reason="needs AVX-VNNI, which qemu does not emulate")
NEOVERSE = ARM._replace(emulator=(*ARM.emulator, "-cpu", "neoverse-n1"))
BUILDS = [
    pytest.param("neon", NEOVERSE, [], id="neon"),
    pytest.param("scalar", LINUX, [], id="scalar"),
    pytest.param("avx2", LINUX, SANITIZERS, id="avx2 sanitised"),
    pytest.param("avx-vnni", LINUX, [], id="avx-vnni", marks=ON_AVX_VNNI),
    pytest.param("avx512bw", LINUX, [], id="avx512bw", marks=ON_AVX512),
    pytest.param("avx512", LINUX, SANITIZERS, id="avx512 sanitised", marks=ON_AVX512),
]
KERNELS_TESTS = [
    "tests/ops",
    "tests/kernels/test_launch.py",
    "tests/generation/test_sampling.py",
    "tests/devices/test_banks.py",
    "tests/devices/test_latent_kernels.py",
]
# Parts of the tests' names, for pytest's -k.
COMPACT = [
    "test_outputs_and_gradients_equal_the_reference",  # every op and dtype, at small and awkward sizes
    "x37-stored",  # GGUF's types and the imported formats, by one row, by a few, and by enough for a panel
    "linear-3x1100x33",  # past the matmuls' tiles
    "linear-17x1100x33",
    "linear-3x96x1100",
    "linear-70x96x1100",
    "attention-129x16",
    "gated_delta-130x16x16",
    "test_every_matmul and not moe and not 300",
    "test_no_integer_sum_overflows",
    "are_read_exactly",
    "test_cached_equals_uncached",
    "test_chunks_and_steps_give_what_one_pass_does",
    "test_rope_frequencies",
    "test_quantising_is_no_worse_than_plain_rounding",
    "test_the_gguf_package_reads_back_weights",
    "test_one_adamw_step",
    "test_each_back_end_makes_the_same_draws",
    "test_the_extremes_are_greedy",
    "test_banked",
    "test_each_token_takes_its_own_pair",
    "test_choices",
    "test_block_means_equal_the_reference",
    "test_cached_equals_the_reference and not published",
    "test_hashes_equal_the_reference",
]


def driver(folder, name, target, flags=()):
    """The command that serves this build's library. That has no OpenMP, so it also runs the pool."""
    library = folder / "kernels.dll"
    if name == "scalar":
        library = build.ensure_library(name)  # which every install has
    elif target is WINDOWS:
        build.compile_library(library, name, target.compiler)
    else:
        build.compile_kernels(library, name, target.compiler, [*flags, "-shared", "-fPIC"])
    return [*target.program(folder / "driver", [Path(__file__).with_name("driver.c")], flags), str(library)]


def feature_printer(folder, target):
    main = folder / "main.c"
    main.write_text('#include <stdio.h>\nint cpu_features(void);\nint main(void) { printf("%d", cpu_features()); }')
    return target.program(folder / "features", [main, build.SOURCES / "cpu_features.c"])


def check_build(folder, name, target, flags, environment, chosen):
    """The chosen tests pass on this build, and between them launch every kernel and multiply every format."""
    settings = {
        "KERNEL_DRIVER": shlex.join(driver(folder, name, target, flags)),
        "KERNEL_BUILD": name,
        "KERNEL_REPORT": str(folder / "launched.json"),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    tests = [*KERNELS_TESTS, "-k", f"(cpu or adamw) and ({chosen})"]
    command = [sys.executable, "-m", "pytest", "-qxs", "-p", "tests.kernels.remote", *tests]
    result = subprocess.run(command, env=environment | settings, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]

    launched = json.loads((folder / "launched.json").read_text())
    sources = "".join(path.read_text(encoding="utf-8") for path in build.SOURCES.glob("*.c"))
    unused = set(re.findall(r"^KERNEL\((\w+)", sources, re.MULTILINE)) - launched.keys()
    assert {kernel for kernel in unused if name == "avx2" or "bf16" not in kernel} == set()
    formats = {name for name, format in ops.formats.FORMATS.items() if not format.is_reordered}
    assert set(launched["integer_matmul"]) >= formats - set(WIDENED)
    assert set(launched["float_matmul"]) >= {*formats, "float32", "bfloat16", "float16"}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "target", "flags"), BUILDS)
def test_each_kernel_and_format_agrees_with_the_reference(tmp_path, name, target, flags, environment):
    check_build(tmp_path, name, target, flags, environment, " or ".join(COMPACT))


@pytest.mark.release
@pytest.mark.parametrize(("name", "target", "flags"), [*BUILDS, pytest.param("avx2", WINDOWS, [], id="windows avx2")])
def test_all_the_ops_tests_pass(tmp_path, name, target, flags, environment):
    # Every build divides its work alike, and repeating the largest cases takes minutes under qemu.
    chosen = "not any_number_of_threads" if target is NEOVERSE else "test_"
    check_build(tmp_path, name, target, flags, environment, chosen)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "without", "with_vectors"),
    [(LINUX._replace(emulator=("qemu-x86_64",)), "Nehalem", "Haswell"), (ARM, "cortex-a53", "neoverse-n1")],
)
def test_the_vector_build_is_chosen_only_where_it_runs(tmp_path, target, without, with_vectors, environment):
    command = feature_printer(tmp_path, target)
    answers = [subprocess.check_output(command, env=environment | {"QEMU_CPU": cpu}) for cpu in (without, with_vectors)]
    assert answers == [b"0", b"1"]


@pytest.mark.parametrize(
    "target", [pytest.param(LINUX, id="linux"), pytest.param(WINDOWS, id="windows", marks=pytest.mark.release)]
)
def test_the_features_found_are_those_that_linux_lists(tmp_path, target, environment):
    found = int(subprocess.check_output(feature_printer(tmp_path, target), env=environment))
    flags = ["avx2", "avx2 avx_vnni", "avx512bw", "avx512vbmi avx512_vnni", "avx512vbmi avx512_vnni avx512_bf16"]
    assert found == sum((set(names.split()) <= CPU_FLAGS) << bit for bit, names in enumerate(flags))


@ON_AVX512
def test_avx512_is_chosen_where_it_runs(monkeypatch):
    monkeypatch.delenv("FAKMODELS_CPU_BUILD", raising=False)
    assert Kernels().build == "avx512"


@pytest.mark.skipif(build.MACHINE != "x86_64", reason="the builds for x86-64")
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
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("*.so", "*.dll", "tmp*"))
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
