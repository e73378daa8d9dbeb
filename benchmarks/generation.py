"""Generation against llama.cpp, transformers and the last release. No side uses drafts."""

import compileall
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

from . import contestants, llama_cpp, release
from .contestants import LONG_PROMPT, PROMPT, STEP_SIZES
from .harness import Figures, Row, Samples, by_turns, has_bfloat16, limits, seconds, share
from .models import MODELS, folder_of, size_of
from .servers import race_llama_cpp
from .workers import race, worker

FORMATS = tuple(llama_cpp.FORMATS)
_DECODE_BYTES = 40e9  # read in one round of decoding: about a second's worth
_BYTES_PER_BFLOAT16_BYTE = {"bf16": 1, "int8": 17 / 32, "int4": 9 / 32}


def _new_tokens(name: str, format: str) -> int:
    model_bytes = size_of(folder_of(name)) * _BYTES_PER_BFLOAT16_BYTE[format]
    return min(128, max(12, round(_DECODE_BYTES / model_bytes)))


def _gguf(name: str, format: str) -> Path:
    return llama_cpp.gguf_of(name, folder_of(name), format)


def _best_flash(name: str, prompt: int, new: int, depth: int = 0) -> str:
    return llama_cpp.best_flash(_gguf(name, "int4"), prompt, new, depth)


def _share_of_bandwidth(ours: Samples, machine: Samples) -> str:
    return share(median(ours["speed"]) * median(ours["read"]), machine["bandwidth"], "GB/s")


def prefill(
    rounds: int, models: Sequence[str] = MODELS, formats: Sequence[str] = FORMATS, tokens: int = PROMPT
) -> Iterator[Row]:
    for name in models:
        flash = _best_flash(name, tokens, 0)
        for format in formats:
            case = f"{name}, {format}"
            yield prefill_row(case, (folder_of(name), format), _gguf(name, format), flash, rounds, tokens)


def prefill_row(case: str, weights: tuple[Path, str], theirs: Path, flash: str, rounds: int, tokens: int) -> Row:
    sides = {"fakmodels": worker(contestants.ours_prefilling, *weights, tokens)}
    samples, *peer = race_llama_cpp(rounds, sides, theirs, flash, tokens, 0)
    ours = samples["fakmodels"]
    note = f"{median(ours['speed']) * median(ours['operations']) / 1e9:,.0f} GFLOP/s"
    return Row(f"{case}: prefill {tokens}", "tokens/s", ours["speed"], *peer, note)


def decode(rounds: int, models: Sequence[str] = MODELS, formats: Sequence[str] = FORMATS) -> Iterator[Row]:
    for name in models:
        flash = _best_flash(name, 0, _new_tokens(name, "int4"))
        for format in formats:
            yield from _decode(name, format, flash, rounds)


def _decode(name: str, format: str, flash: str, rounds: int) -> Iterator[Row]:
    weights = folder_of(name), format
    return decode_rows(f"{name}, {format}", weights, _gguf(name, format), flash, rounds, _new_tokens(name, format))


def decode_rows(case: str, weights: tuple[Path, str], theirs: Path, flash: str, rounds: int, new: int) -> Iterator[Row]:
    """The memory's speed drifts most, so decoding gets twice the rounds."""
    sides = {"fakmodels": worker(contestants.ours_decoding, *weights, new), "machine": limits}
    samples, *peer = race_llama_cpp(2 * rounds, sides, theirs, flash, 0, new)
    ours = samples["fakmodels"]
    yield Row(f"{case}: decode", "tokens/s", ours["speed"], *peer, _share_of_bandwidth(ours, samples["machine"]))
    peak = max(ours["peak"])
    note = f"the weights + {peak - median(ours['held']) / 2**20:,.0f} MiB"
    yield Row(f"{case}: peak memory", "MiB", [peak], note=note)


def steps(
    rounds: int, models: Sequence[str] = MODELS, formats: Sequence[str] = FORMATS, tokens: int = PROMPT
) -> Iterator[Row]:
    """Steps of several tokens, as drafts and batches make them, against the least that they could cost."""
    for name, format in product(models, formats):
        (ours,) = race(
            rounds, {"fakmodels": worker(contestants.ours_stepping, folder_of(name), format, tokens)}
        ).values()
        yield from step_rows(f"{name}, {format}", ours)


def step_rows(case: str, samples: Samples) -> Iterator[Row]:
    """A step cannot beat one token's step, which reads the weights, nor the arithmetic of as many prompt tokens."""
    ms = {key: [1000 * taken for taken in samples[key]] for key in samples}
    yield Row(f"{case}: a step of 1", "ms", ms["step of 1"])
    for size in STEP_SIZES[1:]:
        at_prefill_rate = [size * taken for taken in ms["prefill token"]]
        floors = {"one token's step": ms["step of 1"], "the prefill rate": at_prefill_rate}
        larger = max(floors, key=lambda floor, floors=floors: median(floors[floor]))
        yield Row(f"{case}: a step of {size}", "ms", ms[f"step of {size}"], larger, floors[larger])


def decode_against_release(
    rounds: int, models: Sequence[str] = MODELS, formats: Sequence[str] = FORMATS
) -> Iterator[Row]:
    for name, format in product(models, formats):
        settings = folder_of(name), format, _new_tokens(name, format)
        yield _against_release(f"{name}, {format}: decode", 2 * rounds, contestants.ours_decoding, *settings)


def prefill_against_release(
    rounds: int, models: Sequence[str] = MODELS, formats: Sequence[str] = FORMATS, tokens: int = PROMPT
) -> Iterator[Row]:
    for name, format in product(models, formats):
        settings = folder_of(name), format, tokens
        yield _against_release(f"{name}, {format}: prefill {tokens}", rounds, contestants.ours_prefilling, *settings)


def _against_release(case: str, rounds: int, contestant: Callable[..., None], *arguments: object) -> Row:
    sides = {
        "fakmodels": worker(contestant, *arguments),
        release.COMMIT: worker(contestant, *arguments, source=release.source()),
    }
    ours, peer = race(rounds, sides).values()
    return Row(case, "tokens/s", ours["speed"], release.COMMIT, peer["speed"])


def gpt_oss_decode(rounds: int, models: Sequence[str] = ("gpt-oss-20b",)) -> Iterator[Row]:
    """Writes a 13.8 GB checkpoint."""
    for name in models:
        folder = folder_of(name)
        sides = {"fakmodels": worker(contestants.ours_decoding, folder, "mxfp4", 16), "machine": limits}
        ours, machine = race(2 * rounds, sides).values()
        yield Row(f"{name}, mxfp4: decode", "tokens/s", ours["speed"], note=_share_of_bandwidth(ours, machine))
        yield Row(f"{name}, mxfp4: peak memory", "MiB", [max(ours["peak"])], "its files", [size_of(folder) / 2**20])


def gpt_oss_prefill(rounds: int, models: Sequence[str] = ("gpt-oss-20b",), tokens: int = PROMPT) -> Iterator[Row]:
    return prefill_against_release(rounds, models, ["mxfp4"], tokens)


def long_context(
    rounds: int, models: Sequence[str] = ("qwen3-0.6b", "smollm2-135m"), formats: Sequence[str] = FORMATS
) -> Iterator[Row]:
    """The prompt takes minutes, so each side reads it once and then decodes `rounds` times."""
    new = 64
    for name in models:
        folder = folder_of(name)
        flash = _best_flash(name, 0, 16, depth=1024)
        for format in formats:
            peer = llama_cpp.bench(_gguf(name, format), flash, 0, new, LONG_PROMPT, rounds)
            side = worker(contestants.ours_after_a_long_prompt, folder, format, new)
            (ours,) = race(rounds, {"fakmodels": side}).values()
            case = f"{name}, {format}: decode after {LONG_PROMPT:,}"
            yield Row(case, "tokens/s", ours["speed"], "llama-bench", peer)


def experts(rounds: int) -> Iterator[Row]:
    name = "qwen3-30b-a3b-4-layers"
    yield from _decode(name, "int4", _best_flash(name, 0, 64), rounds)
    yield from _against_transformers("gpt-oss-20b-2-layers", "mxfp4", rounds, prompt=64)


def against_transformers(rounds: int, models: Sequence[str] = ("smollm2-360m",), tokens: int = PROMPT) -> Iterator[Row]:
    for name in models:
        yield from _against_transformers(name, "bf16", rounds, tokens)
    folder = folder_of("smollm2-135m")
    for package in ("fakmodels", "ops"):  # as pip has compiled the peer
        compileall.compile_dir(package, quiet=1)
    flags = ["--device", "cpu", "--prompt", "Hi", "--max-new-tokens", "1"]
    commands = {
        "fakmodels": [sys.executable, "generate.py", "--model", folder, *flags],
        "transformers": [sys.executable, "-c", _FIRST_TOKEN, folder],
    }
    ours, peer = by_turns(rounds, {name: partial(_timed, command) for name, command in commands.items()}).values()
    yield Row("smollm2-135m: command to first token", "s", ours["seconds"], "transformers", peer["seconds"])


_FIRST_TOKEN = """
import os, sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
chat = [{"role": "user", "content": "Hi"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1)[0, -1]), flush=True)
"""


def _timed(command: list) -> Figures:
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        taken = seconds(process.stdout.read, 1)
        process.communicate()
    assert process.returncode == 0
    return {"seconds": taken}


def _against_transformers(name: str, format: str, rounds: int, prompt: int) -> Iterator[Row]:
    """Each figure is set against transformers' better dtype for it."""
    folder = folder_of(name)
    dtypes = "bfloat16", "float32"
    sides = {"fakmodels": worker(contestants.ours_generating, folder, format, 64, prompt)}
    for dtype in dtypes:
        # Without bfloat16 instructions the peer's prefill in that dtype takes minutes, so it is kept short.
        length = prompt if dtype == "float32" or has_bfloat16() else prompt // 8
        sides[dtype] = worker(contestants.transformers_generating, folder, dtype, 16, length)
    samples = race(rounds, sides)
    for key, what, unit, best in (
        ("decode", "decode", "tokens/s", max),
        ("prefill", f"prefill {prompt}", "tokens/s", max),
        ("peak", "peak memory", "MiB", min),
    ):
        dtype = best(dtypes, key=lambda dtype, key=key: median(samples[dtype][key]))
        yield Row(
            f"{name}, {format}: {what}", unit, samples["fakmodels"][key], f"transformers {dtype}", samples[dtype][key]
        )
