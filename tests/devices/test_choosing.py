"""Devices that are missing, too small or without bfloat16."""

import subprocess

import psutil
import pytest
import torch

import fakmodels
from fakmodels import ops
from fakmodels.generation.replay import Recordings
from fakmodels.utils import devices, nvidia

GIB = 2**30


@pytest.fixture(autouse=True)
def _nothing_remembered():
    for remembering in (nvidia.installed_gpus, devices._warn_once):
        remembering.cache_clear()
    yield
    nvidia.installed_gpus.cache_clear()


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


def assert_passed_over(caplog, advice):
    """With one line by default, and an error if the card is asked for."""
    assert [devices.choose_device(None).type for _ in range(2)] == ["cpu", "cpu"]
    (line,) = caplog.messages
    assert line.startswith("Using cpu, since ") and advice in line and "\n" not in line
    with pytest.raises(ValueError) as refusal:
        devices.choose_device("cuda")
    assert line.endswith(str(refusal.value))


@pytest.mark.parametrize(
    ("cuda", "capability", "advice"),
    [
        ("13.0", (7, 0), "no kernels for the Card (compute capability 7.0): run `pip install torch==2.13.0+cu126 "),
        ("13.0", (6, 1), "whl/cu126`"),
        ("12.6", (12, 0), "torch==2.13.0+cu130 "),
        ("13.0", (3, 7), "no current build has"),
        ("13.0", (11, 0), "install a build that lists sm_110"),
    ],
)
def test_a_card_that_the_build_lacks_is_told_what_to_install(one_card, monkeypatch, caplog, cuda, capability, advice):
    pretend_build(monkeypatch, cuda)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert_passed_over(caplog, advice)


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


def cu(version):
    return f"run `pip install torch==2.13.0+cu{version} --index-url https://download.pytorch.org/whl/cu{version}`"


def pretend_driver(monkeypatch, listing):
    def nvidia_smi(command, **_):
        if isinstance(listing, Exception):
            raise listing
        return subprocess.CompletedProcess(command, 0, listing)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(subprocess, "run", nvidia_smi)


@pytest.mark.parametrize(
    ("cuda", "driver", "advice"),
    [
        ("13.0", "550.54.15", "install NVIDIA's driver 580 or later, or run `pip install torch==2.13.0+cu126 "),
        ("12.6", "470.256.02", "470.256.02 is too old for torch 2.13.0+any: install NVIDIA's driver 525 or later"),
        (None, "581.29", "has no CUDA, so it cannot use the RTX 4070: run `pip install torch==2.13.0+cu130 "),
        (None, "560.94", "torch==2.13.0+cu126 "),
        (None, "472.12", "install NVIDIA's driver 580 or later, then run `pip install torch==2.13.0+cu130 "),
    ],
)
def test_a_card_that_torch_does_not_see_is_told_what_to_install(monkeypatch, caplog, cuda, driver, advice):
    pretend_build(monkeypatch, cuda)
    pretend_driver(monkeypatch, f"RTX 4070, {driver}\r\n")
    assert_passed_over(caplog, advice)


@pytest.mark.parametrize(
    ("cuda", "listing", "ending"),
    [
        ("13.0", "RTX 5090, 570.86, 12.0", "any: install NVIDIA's driver 580 or later"),
        (None, "RTX 5090, 570.86, 12.0", "5090: install NVIDIA's driver 580 or later, then " + cu(130)),
        (None, "Tesla V100, 580.1, 7.0", "V100: " + cu(126)),
        ("13.0", "Tesla V100, 550.1, 7.0", "any: " + cu(126)),
        ("13.0", "Tesla V100, 515.1, 7.0", "any: install NVIDIA's driver 525 or later, then " + cu(126)),
        (None, "RTX 4070, 580.1, [N/A]", "4070: " + cu(130)),
        (None, "Tesla K80, 470.1, 3.7", "no current build of torch has kernels for the Tesla K80"),
    ],
)
def test_the_advice_suits_the_card_as_well_as_the_driver(monkeypatch, cuda, listing, ending):
    pretend_build(monkeypatch, cuda)
    pretend_driver(monkeypatch, listing)
    assert nvidia.why_unseen().endswith(ending)


def test_a_build_that_needs_a_newer_driver_is_advised_with_it(one_card, monkeypatch):
    pretend_build(monkeypatch, "12.6")
    pretend_driver(monkeypatch, "RTX 5090, 570.86, 12.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (12, 0))
    assert nvidia.why_undriven(0).endswith("driver 580 or later, then " + cu(130))


def test_a_driver_too_old_to_tell_the_capability_is_still_found(monkeypatch):
    monkeypatch.setattr(nvidia, "_listing", lambda fields: "" if "compute_cap" in fields else "T4, 470.256.02\n")
    assert nvidia.installed_gpus() == [("T4", "470.256.02", None)]


@pytest.mark.parametrize(
    "listing",
    [
        "RTX 4070, 580.65\n",
        "No devices were found\n",
        "Card, [N/A]",
        FileNotFoundError(),
        subprocess.TimeoutExpired("", 1),
    ],
    ids=["hidden", "none", "no version", "no driver", "stuck driver"],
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
