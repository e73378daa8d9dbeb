"""The package as others install it."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.posix import needs_posix

ROOT = Path(__file__).parents[2]
CLEAN = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "FAKMODELS_BACKEND")}

WAYS = ["wheel from the sdist", "editable", "git URL, no compiler"]
WAYS += [pytest.param("compiler from ziglang", marks=needs_posix)]  # on Windows, so is every other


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


@pytest.mark.slow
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
    if way == "wheel from the sdist":
        run(sys.executable, "-m", "build", source)
        target = list((source / "dist").glob("*.whl"))
    elif way.startswith("git URL"):
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m source"):
            run("git", *words.split(), cwd=source)
        target = [f"git+{source.as_uri()}"]
    else:
        for library in ROOT.glob("ops/backends/cpu/kernels-*"):
            shutil.copy(library, source / "ops/backends/cpu")  # spares compiling a third time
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
