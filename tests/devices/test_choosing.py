"""Devices that are missing, too small or without bfloat16."""

import subprocess

import psutil
import pytest
import torch

import fakmodels
from fakmodels import ops
from fakmodels.generation.replay import Recordings
from fakmodels.utils import devices

GIB = 2**30


@pytest.fixture(autouse=True)
def _nothing_remembered():
    devices._warn_once.cache_clear()


@pytest.fixture
def one_card(monkeypatch):
    """torch reports one card, with 6 GiB free and no bfloat16."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_name": "Card",
        "get_device_capability": (7, 5),
        "mem_get_info": (5 * GIB, 8 * GIB),
        "memory_reserved": 3 * GIB,
        "memory_allocated": 2 * GIB,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    return torch.device("cuda")


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "xla", "cpu:3"])
def test_a_missing_device_is_named_with_those_that_are_here(name):
    with pytest.raises(ValueError, match=f"no device '{name}' here: choose from .*cpu"):
        fakmodels.build("tiny-llama", device=name)


def test_a_containers_memory_limit_counts(tmp_path):
    assert devices._container_room(tmp_path) == 2**63
    (tmp_path / "memory.max").write_text(f"{2**36}\n")
    assert 2**35 < devices._container_room(tmp_path) < 2**36


def test_a_card_is_the_default_and_a_second_one_is_refused(one_card):
    assert devices.choose_device(None) == one_card
    for name in ("cuda:1", "mps"):
        with pytest.raises(ValueError, match=r"choose from cuda, cpu$"):
            devices.choose_device(name)


def test_a_card_without_bfloat16_gets_float32_and_a_line(one_card, caplog):
    assert devices.choose_dtype("float16", one_card) == torch.float16 and not caplog.text
    assert devices.choose_dtype("bfloat16", one_card) == torch.float32
    assert "cuda has no bfloat16: using float32" in caplog.text


def test_float64_is_refused_on_mps():
    with pytest.raises(ValueError, match="mps has no float64"):
        devices.choose_dtype("float64", torch.device("mps"))


def test_a_small_card_is_told_what_would_fit(one_card):
    devices.check_fits(6 * GIB, 3 * GIB, one_card)
    with pytest.raises(MemoryError, match=r"need 16.0 GiB, but cuda has 6.0 GiB free.*: quantize int4 \(4.5 GiB\)"):
        devices.check_fits(16 * GIB, 8 * GIB, one_card)
    with pytest.raises(MemoryError, match="Even int4 would not fit"):
        devices.check_fits(2000 * GIB, 1000 * GIB, one_card)


def test_float16_is_advised_to_a_card_that_lacks_bfloat16(one_card):
    with pytest.raises(MemoryError, match=r"What would fit: dtype float16 \(4.0 GiB\), quantize int8"):
        devices.check_fits(8 * GIB, 2 * GIB, one_card)


def test_building_on_a_small_card_is_refused_before_any_allocation(one_card):
    with pytest.raises(MemoryError, match=r"cuda has 6\.0 GiB free"):
        fakmodels.build("qwen3-8b", device="cuda", dtype="float16")


BUILT_FOR = {"13.0": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120", "12.6": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90a"}


def pretend_build(monkeypatch, cuda, more=""):
    monkeypatch.setattr(torch, "__version__", "2.13.0+any")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: f"{BUILT_FOR.get(cuda, '')} {more}".split())
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


def assert_passed_over(caplog, cause):
    """With one line by default, and an error if the card is asked for."""
    assert [devices.choose_device(None).type for _ in range(2)] == ["cpu", "cpu"]
    (line,) = caplog.messages
    assert line.startswith("Using cpu, since ") and cause in line and "docs/devices.md" in line and "\n" not in line
    with pytest.raises(ValueError) as refusal:
        devices.choose_device("cuda")
    assert line.endswith(str(refusal.value))


@pytest.mark.parametrize(("cuda", "capability"), [("13.0", (7, 0)), ("12.6", (12, 0)), ("13.0", (11, 0))])
def test_a_card_that_the_build_lacks_is_passed_over(one_card, monkeypatch, caplog, cuda, capability):
    pretend_build(monkeypatch, cuda)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert_passed_over(caplog, "has no kernels for the Card")


@pytest.mark.parametrize(
    ("cuda", "more", "capability"),
    [("13.0", "", (8, 9)), ("12.6", "", (6, 1)), ("12.6", "", (9, 0)), ("12.6", "compute_90", (12, 0))],
)
def test_a_card_runs_code_of_its_generation_and_older_ptx(one_card, monkeypatch, caplog, cuda, more, capability):
    pretend_build(monkeypatch, cuda, more)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert devices.choose_device(None) == one_card and not caplog.text


def test_a_second_card_is_taken_if_the_first_cannot_be(one_card, monkeypatch, caplog):
    pretend_build(monkeypatch, "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: [(6, 1), (8, 6)][index])
    assert devices.choose_device(None) == torch.device("cuda:1") and "Using cuda:1, since" in caplog.text


def pretend_driver(monkeypatch, listing):
    def nvidia_smi(command, **_):
        if isinstance(listing, Exception):
            raise listing
        return subprocess.CompletedProcess(command, 0, listing)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(subprocess, "run", nvidia_smi)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize("cuda", ["13.0", None])
def test_a_card_that_torch_does_not_see_is_passed_over(monkeypatch, caplog, cuda):
    pretend_build(monkeypatch, cuda)
    pretend_driver(monkeypatch, b"GPU 0: NVIDIA GeForce RTX 4070 (UUID: GPU-0)\r\n")
    assert_passed_over(caplog, "torch 2.13.0+any cannot use the GPU")


def test_a_card_that_is_hidden_on_purpose_is_not_mentioned(monkeypatch, caplog):
    pretend_driver(monkeypatch, b"GPU 0: NVIDIA GeForce RTX 4070 (UUID: GPU-0)\n")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device(None).type == "cpu" and not caplog.text


@pytest.mark.parametrize(
    "listing",
    [b"No devices were found\n", FileNotFoundError(), subprocess.TimeoutExpired("", 1)],
    ids=["none", "no driver", "stuck driver"],
)
def test_nothing_is_advised_where_nothing_would_help(monkeypatch, caplog, listing):
    pretend_build(monkeypatch, "13.0")
    pretend_driver(monkeypatch, listing)
    assert devices.choose_device(None).type == "cpu" and not caplog.text


def test_a_mac_keeps_mps_and_hears_of_the_cpu_once_for_packed_weights(monkeypatch, caplog):
    model = fakmodels.build("tiny-llama")
    pretend_driver(monkeypatch, FileNotFoundError())
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.choose_device(None) == torch.device("mps")
    monkeypatch.setattr(fakmodels.Decoder, "device", torch.device("mps"))
    Recordings(model)
    assert not caplog.text
    model.lm_head.pack("weight", ops.quantize(model.lm_head.weight, "int4"))
    Recordings(model), Recordings(model)
    assert caplog.text.count("try --device cpu") == 1


def test_free_memory_is_known_without_the_swaps(monkeypatch):
    def no_counters():
        raise RuntimeError("PdhAddEnglishCounterW failed")

    monkeypatch.setattr(psutil, "swap_memory", no_counters)
    assert 0 < devices.free_memory(torch.device("cpu")) <= psutil.virtual_memory().total
