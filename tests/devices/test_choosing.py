"""Devices that are missing, too small or without bfloat16."""

import pytest
import torch

import fakmodels
from fakmodels import devices

GIB = 2**30


@pytest.fixture
def one_card(monkeypatch):
    """torch reports one card, with 6 GiB free and no bfloat16."""
    answers = {
        "is_available": True,
        "device_count": 1,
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


def test_bfloat16_is_not_advised_to_a_card_that_lacks_it(one_card):
    with pytest.raises(MemoryError, match="What would fit: quantize int8"):
        devices.check_fits(8 * GIB, 2 * GIB, one_card)


def test_building_on_a_small_card_is_refused_before_any_allocation(one_card):
    with pytest.raises(MemoryError, match=r"cuda has 6\.0 GiB free"):
        fakmodels.build("qwen3-8b", device="cuda", dtype="float16")
