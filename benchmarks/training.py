"""Fine-tuning against transformers with PEFT, and against the last release. A step includes the optimiser."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from fakmodels.utils.devices import free_memory

from . import release
from .contestants import ours_training, transformers_training
from .harness import Row, Samples, has_bfloat16
from .models import MODELS, folder_of, size_of
from .workers import race, worker

TOKENS = 512
_FULL_FOOTPRINT = 6  # a full fine-tune's memory, at most, over that of its bfloat16 weights


def lora(rounds: int, models: Sequence[str] = MODELS, tokens: int = TOKENS) -> Iterator[Row]:
    for name in models:
        yield from _lora_against_peft(name, False, rounds, tokens)


def checkpointed_lora(rounds: int, models: Sequence[str] = MODELS, tokens: int = TOKENS) -> Iterator[Row]:
    for name in models:
        yield from _lora_against_peft(name, True, rounds, tokens)


def _peers_dtype() -> str:
    return "bfloat16" if has_bfloat16() else "float32"


def _lora_against_peft(name: str, checkpointing: bool, rounds: int, tokens: int) -> Iterator[Row]:
    """PEFT trains float32 adapters by default, as we do. Beside bfloat16 weights it is also run with bfloat16 ones."""
    settings = folder_of(name), "lora", checkpointing, tokens
    dtype = _peers_dtype()
    peers = {f"PEFT {dtype}": worker(transformers_training, *settings, dtype, "float32")}
    if dtype == "bfloat16":
        peers["PEFT bfloat16, adapters too"] = worker(transformers_training, *settings, dtype, "bfloat16")
    samples = race(rounds, {"fakmodels": worker(ours_training, *settings), **peers})
    case = f"{name}, LoRA with checkpointing" if checkpointing else f"{name}, LoRA"
    for peer in peers:
        yield from _rows(case, tokens, samples["fakmodels"], peer, samples[peer])


def full(rounds: int, models: Sequence[str] = MODELS, tokens: int = TOKENS) -> Iterator[Row]:
    for name in models:
        folder = folder_of(name)
        settings = folder, "full", False, tokens
        dtype = _peers_dtype()
        peer = f"transformers {dtype}"
        sides = {
            "fakmodels": worker(ours_training, *settings),
            peer: worker(transformers_training, *settings, dtype, dtype),
        }
        note = ""
        if _two_runs_fit(folder, dtype):
            samples = race(rounds, sides)
        else:
            note = "one side after the other, as both do not fit in memory"
            samples = {side: race(rounds, {side: contestant})[side] for side, contestant in sides.items()}
        yield from _rows(f"{name}, full fine-tuning", tokens, samples["fakmodels"], peer, samples[peer], note)


def _two_runs_fit(folder: Path, peers_dtype: str) -> bool:
    one_run = _FULL_FOOTPRINT * size_of(folder)
    return one_run * (2 if peers_dtype == "bfloat16" else 3) < free_memory(torch.device("cpu"))


def lora_against_release(rounds: int, models: Sequence[str] = MODELS, tokens: int = TOKENS) -> Iterator[Row]:
    for name in models:
        settings = folder_of(name), "lora", False, tokens
        sides = {
            "fakmodels": worker(ours_training, *settings),
            release.COMMIT: worker(ours_training, *settings, source=release.source()),
        }
        ours, peer = race(rounds, sides).values()
        yield from _rows(f"{name}, LoRA", tokens, ours, release.COMMIT, peer)


def _rows(case: str, tokens: int, ours: Samples, peer_name: str, peer: Samples, note: str = "") -> Iterator[Row]:
    yield Row(f"{case}: {tokens} tokens a step", "tokens/s", ours["speed"], peer_name, peer["speed"], note)
    yield Row(f"{case}: peak memory", "MiB", [max(ours["peak"])], peer_name, [max(peer["peak"])])


def large_steps(rounds: int) -> Iterator[Row]:
    """Two steps each, whatever `rounds` says: these are about memory. Writes a 13.8 GB checkpoint."""

    def second_step(name: str, checkpointing: bool, tokens: int, rank: int) -> dict[str, float]:
        with worker(ours_training, folder_of(name), "lora", checkpointing, tokens, rank) as run_round:
            return run_round()

    idle, short, long = (second_step("qwen3-0.6b", False, tokens, 16)["peak"] for tokens in (1, 512, 5120))
    note = f"ten times the tokens; growth over a 1-token step's {idle:,.0f} MiB"
    yield Row("qwen3-0.6b, LoRA: memory at 5,120 tokens", "MiB", [long - idle], "at 512", [short - idle], note)
    figures = second_step("gpt-oss-20b", True, 512, 8)
    note = f"{figures['speed']:.1f} tokens/s"
    yield Row("gpt-oss-20b, LoRA rank 8 with checkpointing: peak memory", "MiB", [figures["peak"]], note=note)
