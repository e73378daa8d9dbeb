"""The package as others install it."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from fakmodels.ops.backends.cpu import build
from packaging.requirements import Requirement

from tests.posix import needs_posix

ROOT = Path(__file__).parents[2]
CLEAN = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "FAKMODELS_BACKEND")}

WAYS = [
    pytest.param("wheel from the sdist", marks=pytest.mark.slow),
    pytest.param("editable", marks=pytest.mark.slow),
    pytest.param("git URL, no compiler", marks=pytest.mark.slow),
    pytest.param("wheel from the sdist, compiling every build", marks=pytest.mark.release),
    pytest.param("compiler from ziglang", marks=[pytest.mark.release, needs_posix]),  # on Windows, so is every other
]


def run(*command, cwd=ROOT, **environment):
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=CLEAN | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def test_importing_prints_nothing_and_changes_no_setting():
    program = """
import sys, torch
def settings():
    return [
        torch.get_num_threads(), torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(), *torch.get_rng_state(),
    ]
before = settings()
import fakmodels
from fakmodels import *
from fakmodels.ops import *
from fakmodels.layers import *
assert settings() == before and "transformers" not in sys.modules
"""
    result = run(sys.executable, "-c", program)
    assert result.stdout + result.stderr == ""


@pytest.mark.parametrize(
    "installed",
    [
        "torch 2.10.0+cu128",
        "torch 2.10.0a0+b4e4ee81d3.nv25.12",
        "huggingface_hub 1.5.0",
        "huggingface_hub 1.27.0",
        "accelerate 1.12.0",
        "transformers 5.15.0",
        "tokenizers 0.22.2",
        "datasets 4.0.0",
        "fastapi 0.133.0",
        "numpy 2.0.2",
        "psutil 5.9.5",
        "pydantic 2.12.3",
        "rich 13.9.4",
        "safetensors 0.7.0",
    ],
)
def test_what_notebooks_and_containers_come_with_is_kept(installed):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    name, version = installed.split()
    requirements = map(Requirement, project["dependencies"] + extras["hf"] + extras["datasets"])
    (requirement,) = [each for each in requirements if each.name == name]
    assert version in requirement.specifier


def lend_libraries(source):
    """Spares compiling. The builds that this processor does not choose are never opened, so empty files serve."""
    folder = source / "ops/backends/cpu"
    for name in build.BUILDS:
        (folder / build.library_path(name).name).touch()
    for name in ("scalar", build.choose(build.processor_features())):
        shutil.copy(build.ensure_library(name), folder)


def wheel_from_the_sdist(source, compiling):
    run(sys.executable, "-m", "build", "--sdist", source)
    (sdist,) = (source / "dist").glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        archive.extractall(sdist.parent, filter="data")
    unpacked = sdist.with_name(sdist.name.removesuffix(".tar.gz"))
    if not compiling:
        lend_libraries(unpacked)
    run(sys.executable, "-m", "build", "--wheel", unpacked)
    (wheel,) = (unpacked / "dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        carried = {Path(name).name for name in archive.namelist()}
    assert carried >= {build.library_path(name).name for name in build.BUILDS}
    return wheel


@pytest.mark.parametrize("way", WAYS)
def test_an_install_works_beside_a_users_own_ops_and_configs(tmp_path, checkpoint, way):
    source, project, environment = tmp_path / "source", tmp_path / "project", tmp_path / "environment"
    for name in run("git", "ls-files").stdout.splitlines():
        if (ROOT / name).exists() and not name.startswith("tests/"):
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    has_kernels = "no compiler" not in way
    compiler = {} if has_kernels else {"CC": "no-such-cc"}
    if way == "compiler from ziglang":
        (tmp_path / "cc").symlink_to(shutil.which("false"))
        compiler = {"CC": "", "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    if way.startswith("wheel"):
        target = [wheel_from_the_sdist(source, compiling="compiling" in way)]
    elif way.startswith("git URL"):
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m source"):
            run("git", *words.split(), cwd=source)
        target = [f"git+{source.as_uri()}"]
    else:
        if way == "editable":
            lend_libraries(source)
        target = ["editables", "-e", source]

    # The dependencies come from this environment, after the new one's own packages.
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    paths = sysconfig.get_paths("venv", {"base": environment, "platbase": environment})
    packages, scripts = Path(paths["purelib"]), Path(paths["scripts"])
    python = shutil.which("python", path=scripts)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *target, **compiler)
    (packages / "zz-dependencies.pth").write_text("\n".join(site.getsitepackages()))
    where = run(
        python, "-c", "import importlib.util as u; print(u.find_spec('ops'), u.find_spec('configs'))", cwd=tmp_path
    )
    assert where.stdout == "None None\n"
    for folder in ("ops", "configs"):
        (project / folder).mkdir(parents=True)
        (project / folder / "__init__.py").write_text("raise ImportError('this one belongs to the user')")

    def fakmodels(*flags):
        return run(scripts / "fakmodels", *flags, cwd=project, PYTHONPATH=str(project), CC="no-such-cc")

    model, data = checkpoint("qwen3"), ROOT / "examples/data/ships-log.jsonl"
    fakmodels("train", "--model", model, "--data", data, "--output", "run", "--steps", 2, "--device", "cpu")
    report = fakmodels("generate", "--model", "run", "--prompt", "Hi", "--max-new-tokens", 3, "--device", "cpu").stderr
    assert report.count("slower portable") == (not has_kernels)
    assert ("back end cpu (" if has_kernels else "back end portable") in report
    assert "(scalar" not in report
    assert "qwen3-0.6b" in fakmodels("models").stdout
    package = Path(run(python, "-c", "import fakmodels; print(*fakmodels.__path__)", cwd=project).stdout.strip())
    assert package.is_relative_to(tmp_path)
    assert (package / "py.typed").exists()
