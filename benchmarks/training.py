"""Fine-tuning against transformers with PEFT. The figure is the last step's, optimiser included."""

from collections.abc import Iterator
from functools import partial

from .contestants import ours_training, transformers_training
from .harness import Row, by_turns, fresh
from .models import folder_of


def against_peft(rounds: int) -> Iterator[Row]:
    folder = folder_of("qwen3-0.6b")
    for case, method, checkpointing in (
        ("LoRA", "lora", False),
        ("LoRA with checkpointing", "lora", True),
        ("full fine-tuning", "full", False),
    ):
        contestants = {"fakmodels": ours_training, "transformers": transformers_training}
        settings = folder, method, checkpointing, 512, 2
        ours, peer = by_turns(
            rounds, {name: partial(fresh, run, *settings) for name, run in contestants.items()}
        ).values()
        for key, what, unit in (("speed", "512 tokens a step", "tokens/s"), ("peak", "peak memory", "MiB")):
            yield Row(f"qwen3-0.6b, {case}: {what}", unit, ours[key], "transformers float32", peer[key])


def large_steps(rounds: int) -> Iterator[Row]:
    """One step each, whatever `rounds` says: these are about memory. Writes a 13.8 GB checkpoint."""
    idle, short, long = (fresh(ours_training, folder_of("qwen3-0.6b"), "lora", False, n, 1) for n in (1, 512, 5120))
    note = f"ten times the tokens; growth over a 1-token step's {idle['peak']:,.0f} MiB"
    growth = [long["peak"] - idle["peak"]], "at 512", [short["peak"] - idle["peak"]]
    yield Row("qwen3-0.6b, LoRA: memory at 5,120 tokens", "MiB", *growth, note)
    figures = fresh(ours_training, folder_of("gpt-oss-20b"), "lora", True, 512, 1, 8)
    note = f"{figures['speed']:.1f} tokens/s"
    yield Row("gpt-oss-20b, LoRA rank 8 with checkpointing: peak memory", "MiB", [figures["peak"]], note=note)
