"""The benchmarks' own arithmetic. No test here depends on a speed."""

import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import page
from benchmarks.generation import step_rows
from benchmarks.gpu import ours
from benchmarks.gpu.tasks import TABLES
from benchmarks.harness import Row
from benchmarks.kernels import ffn_operations
from benchmarks.quality import against_gguf, from_gguf
from fakmodels import ops


def test_an_ffn_counts_the_matmuls_that_torch_counts_and_three_operations_for_each_gated_element():
    with FlopCounterMode(display=False) as counter:
        ops.reference.gated_ffn(
            torch.ones(6, 5), torch.ones(8, 5), torch.ones(8, 5), torch.ones(5, 8), activation="silu"
        )
    assert ffn_operations(tokens=6, width=5, inner=8) == counter.get_total_flops() + 3 * 6 * 8
    assert ffn_operations(tokens=6, width=5, inner=8) == 1584


def test_a_row_gives_medians_their_spread_and_their_ratio():
    row = Row("decode", "tokens/s", [30, 10, 20], "a peer", [8, 8, 9])
    assert str(row) == "| decode, tokens/s | 20 (10–30) | 8 (8–9), a peer | **2.50** |  |"


def test_a_table_is_rewritten_in_place_and_the_chart_takes_each_peer_at_its_fastest():
    text = "Before.\n<!-- lora -->\nold\n<!-- end -->\n<!-- full -->\nkept\n<!-- end -->\n"
    rows = [
        Row("LoRA", "tokens/s", [1200, 1200], "PEFT float32", [600, 600]),
        Row("LoRA", "tokens/s", [1200], "PEFT bfloat16, adapters too", [1000]),
        Row("LoRA: peak memory", "MiB", [10], "PEFT float32", [20]),
        Row("a draft", "tokens/s", [3], "no draft", [1]),
    ]
    written = page.with_tables(text, {"lora": rows, "full": []}.get)
    assert written.splitlines()[:2] == ["Before.", "<!-- lora -->"]
    assert [line.split(" | ")[-1] for line in written.splitlines()[4:7]] == ["**1.20** |", "**0.50** |", "**3.00** |"]
    assert written.endswith("** |\n<!-- end -->\n<!-- full -->\nkept\n<!-- end -->\n")
    assert page.sections_of(written) == ["lora", "full"]
    assert page.speed_ratios(rows) == {"LoRA, against PEFT bfloat16, adapters too": 1.2}


def test_a_step_is_set_against_the_larger_of_its_two_floors():
    seconds = {"step of 1": [0.020], "step of 4": [0.025], "step of 8": [0.048], "prefill token": [0.004]}
    _, four, eight = step_rows("a model", seconds)
    assert (four.peer_name, four.ratio) == ("one token's step", pytest.approx(1.25))
    assert (eight.peer_name, eight.ratio) == ("the prefill rate", pytest.approx(1.5))


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
@ops.precision("exact")
def test_the_peers_blocks_reach_our_kernels_without_loss(kind):
    matrix, blocks = torch.randn(5, 96), gguf.GGMLQuantizationType[kind]
    expected = gguf.quants.dequantize(gguf.quants.quantize(matrix.numpy(), blocks), blocks)
    assert torch.equal(ops.linear(torch.eye(96), from_gguf(matrix, kind)).T, torch.from_numpy(expected))


@pytest.mark.release
@pytest.mark.usefixtures("smollm2")
def test_quantising_moves_the_real_model_no_more_than_ggufs_quantisers():
    int8, int4 = against_gguf(rounds=1)
    assert int8.ratio < 1.05
    assert int4.ratio < 1


@pytest.mark.parametrize("table", TABLES)
def test_our_side_of_the_gpu_benchmark_runs_on_a_cpu(table):
    case = TABLES[table][0]._replace(model="tiny-qwen3")
    for task in case.tasks:
        assert ours.measure(case, task, torch.device("cpu"), shrink=128, is_warm_up=False)["rate"] > 0


@pytest.mark.slow
def test_the_gpu_benchmark_sets_each_rate_against_the_best_peer():
    options = ["quantized", "--device", "cpu", "--model", "tiny-qwen3", "--shrink", "128"]
    command = [sys.executable, "-m", "benchmarks.gpu", *options]
    table = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True).stdout
    rows = [line.split(" | ") for line in table.splitlines() if line.startswith("| tiny")]
    assert len(rows) == 2, table
    for _, _, rate, _, _, their_rate, _, ratio in rows:
        expected = float(rate.replace(",", "")) / float(their_rate.replace(",", ""))
        assert float(ratio.removesuffix(" |")) == pytest.approx(expected, rel=0.01, abs=0.01)
