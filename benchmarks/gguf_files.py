"""The same GGUF file in fakmodels and in llama.cpp: a prompt, decoding, and our peak memory."""

import subprocess
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import median

from . import contestants, llama_cpp
from .contestants import PROMPT
from .harness import WORK, Row, limits, share
from .models import REAL
from .servers import their_weights
from .workers import RunRound, race, worker

_NEW_TOKENS = 48


def file_of(name: str, mix: str) -> Path:
    """The model as llama.cpp's own converter and quantiser write it, with their usual mix of types."""
    path = WORK / "gguf-files" / f"{name}-{mix}.gguf"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(".partial")
        command = [llama_cpp.program("llama-quantize"), their_weights(REAL[name], "bf16"), partial, mix.upper()]
        subprocess.run(command, check=True, capture_output=True)
        partial.rename(path)
    return path


def against_llama_cpp(
    rounds: int, models: Sequence[str] = ("smollm2-1.7b",), formats: Sequence[str] = ("q4_k_m",), tokens: int = PROMPT
) -> Iterator[Row]:
    """`formats` are llama-quantize's names, such as q4_k_m, q5_k_m, q4_0 and q8_0."""
    for name, mix in product(models, formats):
        path = file_of(name, mix)
        yield from _prefill(f"{name}, {mix.upper()} file", path, rounds, tokens)
        yield from _decode(f"{name}, {mix.upper()} file", path, rounds)


def _prefill(case: str, path: Path, rounds: int, tokens: int) -> Iterator[Row]:
    sides = {
        "fakmodels": worker(contestants.ours_prefilling, path, "as stored", tokens),
        "llama.cpp": _llama_cpp(path, tokens, 0),
    }
    ours, peer = race(rounds, sides).values()
    yield Row(f"{case}: prefill {tokens}", "tokens/s", ours["speed"], "llama.cpp", peer["speed"])
    yield _memory(f"{case}: peak memory in prefill", path, max(ours["peak"]), tokens)


def _decode(case: str, path: Path, rounds: int) -> Iterator[Row]:
    """The memory's speed drifts most, so decoding gets twice the rounds."""
    sides = {
        "fakmodels": worker(contestants.ours_decoding, path, "as stored", _NEW_TOKENS),
        "llama.cpp": _llama_cpp(path, 0, _NEW_TOKENS),
        "machine": limits,
    }
    ours, peer, machine = race(2 * rounds, sides).values()
    note = share(median(ours["speed"]) * median(ours["read"]), machine["bandwidth"], "GB/s")
    yield Row(f"{case}: decode", "tokens/s", ours["speed"], "llama.cpp", peer["speed"], note)
    yield _memory(f"{case}: peak memory in decoding", path, max(ours["peak"]), _NEW_TOKENS)


def _llama_cpp(path: Path, prompt: int, new: int) -> RunRound:
    flash = llama_cpp.best_flash(path, prompt, new)
    return lambda: {"speed": median(llama_cpp.bench(path, flash, prompt, new))}


def _memory(case: str, path: Path, peak: float, tokens: int) -> Row:
    """Only the part of the cache that holds tokens is allowed for."""
    import fakmodels

    file = path.stat().st_size / 2**20
    keys = fakmodels.load(path, "cpu").new_cache()
    keys.reserve(tokens)
    cache = keys.nbytes / 2**20
    note = f"the file ({file:,.0f}) + the cache ({cache:,.0f}) + {peak - file - cache:,.0f} MiB"
    return Row(case, "MiB", [peak], note=note)
