import gc
import importlib.util
import logging
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from fakmodels import ops
from fakmodels.text import Tokenizer
from tests import checkpoints
from tests.devices import interpreter
from tests.standins import STYLES, write_tokenizer
from tests.text.own_markup import OWN_MARKUP, write_own_markup

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Triton's interpreter is slow, so it gets the ops that have kernels, and the block layouts.
# tests/devices/test_triton.py has whole models.
INTERPRETED = (
    *(f"tests.ops.test_{name}" for name in ("agreement", "attention", "isolation", "torch_compat", "values")),
    "tests.ops.test_sparse",
    "tests.models.test_configs",
)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests that take `device` run: cpu, cuda or mps")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with Ctrl-C ignored
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    if config.getoption("device").startswith("cuda"):
        torch.cuda.init()  # before any test hides it
    if config.getoption("device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
        config.addinivalue_line("filterwarnings", "ignore:::triton.runtime.interpreter")  # numpy's, as on masked lanes


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Hides the GPU from a test, its fixtures and its child processes, unless --device gives it one."""
    with pytest.MonkeyPatch.context() as patch:
        if item.config.getoption("device") == "cpu" or "device" not in item.fixturenames:
            patch.setenv("CUDA_VISIBLE_DEVICES", "-1")
            if torch.backends.cuda.is_built():
                patch.setattr(torch.cuda, "is_available", lambda: False)
            if torch.backends.mps.is_built():
                patch.setattr(torch.backends.mps, "is_available", lambda: False)
        return (yield)


def pytest_collection_finish():
    """The imported libraries hold millions of objects, which every full garbage collection would visit again."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report its objects as leaked at exit


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        kind = torch.device(metafunc.config.getoption("device")).type
        backends = ["portable", "cpu"] if kind == "cpu" else ["portable"]
        if importlib.util.find_spec("triton"):
            if kind == "cuda" and "device" in metafunc.fixturenames:
                backends.append("triton")
            elif kind == "cpu" and metafunc.module.__name__.startswith(INTERPRETED):
                backends.append(pytest.param("triton", marks=pytest.mark.slow))
        metafunc.parametrize("backend", backends, indirect=True)


@pytest.fixture
def backend(request):
    """Runs the test once on each back end."""
    if request.param == "triton":
        interpreter.quicken()
    with ops.use_backend(request.param):
        yield request.param


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("device"))


@pytest.fixture(autouse=True)
def _seeded_and_restored(request):
    if request.config.getoption("device") == "cpu":
        torch.default_generator.manual_seed(0)  # to seed the absent devices too takes 2 ms a test
    else:
        torch.manual_seed(0)
    threads, handlers = torch.get_num_threads(), logging.getLogger("fakmodels").handlers[:]
    yield
    torch.set_num_threads(threads)
    logging.getLogger("fakmodels").handlers = handlers


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(family) is a folder that transformers wrote, shared by all tests: copy it before changing it."""
    folders = {}

    def folder(family):
        if family not in folders:
            folders[family] = checkpoints.write(tmp_path_factory.mktemp(family.replace(":", "-")), family)
        return folders[family]

    return folder


@pytest.fixture(scope="session")
def smollm2():
    """The real model's folder. Offline, its tests are skipped, except in CI."""
    import huggingface_hub

    try:
        patterns = ["*.json", "model.safetensors", "merges.txt"]
        return huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"SmolLM2 is not available: {error}")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    folders = {style: tmp_path_factory.mktemp("tokenizer") for style in STYLES}
    for style, folder in folders.items():
        write_tokenizer(folder, style)
    return folders


@pytest.fixture(scope="session")
def tokenizers(folders, tmp_path_factory):
    others = {style: write_own_markup(tmp_path_factory.mktemp(style), style) for style in OWN_MARKUP}
    return {style: Tokenizer(folder) for style, folder in (folders | others).items()}
