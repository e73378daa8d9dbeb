"""Generation against llama.cpp and transformers."""

import compileall
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

from . import llama_cpp
from .contestants import LONG_PROMPT, PROMPT, ours_after_a_long_prompt, ours_generating, transformers_generating
from .harness import Figures, Row, by_turns, fresh, limits, seconds, share
from .models import folder_of

NEW_TOKENS = {"qwen3-0.6b": 128, "smollm2-135m": 256}


def against_llama_cpp(rounds: int) -> Iterator[Row]:
    for name, new in NEW_TOKENS.items():
        folder = folder_of(name)
        probe = llama_cpp.gguf_of(name, folder, "int4")
        flash = llama_cpp.best_flash(probe, PROMPT, 0), llama_cpp.best_flash(probe, 0, new)
        for format, theirs in llama_cpp.FORMATS.items():
            batch = 8 if format == "bf16" else 0
            ours, peer, machine = by_turns(
                rounds,
                {
                    "fakmodels": partial(fresh, ours_generating, folder, format, new, PROMPT, batch),
                    "llama.cpp": partial(_llama_cpp, llama_cpp.gguf_of(name, folder, format), flash, new),
                    "machine": limits,
                },
            ).values()
            case, label = f"{name}, {format}", f"llama.cpp {theirs}"
            note = share(median(ours["decode"]) * ours["read"][0], machine["bandwidth"], "GB/s")
            yield Row(f"{case}: decode", "tokens/s", ours["decode"], label, peer["decode"], note)
            note = share(median(ours["prefill"]) * ours["operations"][0], machine["flops"], "GFLOP/s")
            yield Row(f"{case}: prefill {PROMPT}", "tokens/s", ours["prefill"], label, peer["prefill"], note)
            if batch:
                yield Row(f"{case}: 8 prompts at once", "tokens/s", ours["batch"], "one prompt", ours["decode"])
            note = f"weights and cache + {median(ours['peak']) - ours['held'][0]:.0f} MiB"
            yield Row(f"{case}: peak memory", "MiB", ours["peak"], note=note)


def _llama_cpp(path: Path, flash: tuple[str, str], new: int) -> Figures:
    return {
        "prefill": llama_cpp.bench(path, flash[0], PROMPT, 0)[0],
        "decode": llama_cpp.bench(path, flash[1], 0, new)[0],
    }


def long_context(rounds: int) -> Iterator[Row]:
    """The prompt takes minutes, so each side reads it once and then decodes `rounds` times."""
    for name, new in NEW_TOKENS.items():
        folder, new = folder_of(name), new // 2
        flash = llama_cpp.best_flash(llama_cpp.gguf_of(name, folder, "int4"), 0, 16, depth=1024)
        for format, theirs in llama_cpp.FORMATS.items():
            peer = llama_cpp.bench(llama_cpp.gguf_of(name, folder, format), flash, 0, new, LONG_PROMPT, rounds)
            figures = fresh(ours_after_a_long_prompt, folder, format, new, rounds)
            ours = [figures[f"decode {i}"] for i in range(rounds)]
            yield Row(f"{name}, {format}: decode after {LONG_PROMPT:,}", "tokens/s", ours, f"llama.cpp {theirs}", peer)


def experts(rounds: int) -> Iterator[Row]:
    name, new = "qwen3-30b-a3b-4-layers", 256
    folder = folder_of(name)
    path = llama_cpp.gguf_of(name, folder, "int4")
    flash = llama_cpp.best_flash(path, 0, 64)
    ours, peer, machine = by_turns(
        rounds,
        {
            "fakmodels": partial(fresh, ours_generating, folder, "int4", new, 0),
            "llama.cpp": lambda: {"decode": llama_cpp.bench(path, flash, 0, new)[0]},
            "machine": limits,
        },
    ).values()
    note = share(median(ours["decode"]) * ours["read"][0], machine["bandwidth"], "GB/s")
    yield Row(f"{name}, int4: decode", "tokens/s", ours["decode"], "llama.cpp Q4_0", peer["decode"], note)
    yield from _against_transformers("gpt-oss-20b-2-layers", "mxfp4", rounds, prompt=64)


def whole_gpt_oss(rounds: int) -> Iterator[Row]:
    """Writes a 13.8 GB checkpoint."""
    folder = folder_of("gpt-oss-20b")
    generating = partial(ours_generating, folder, "mxfp4", new=24, prompt=128, again=True)
    ours, machine = by_turns(rounds, {"fakmodels": partial(fresh, generating), "machine": limits}).values()
    for key, what in (("decode", "decode, first 24 tokens"), ("again", "decode, after the prefills")):
        note = share(median(ours[key]) * ours["read"][0], machine["bandwidth"], "GB/s")
        yield Row(f"gpt-oss-20b, mxfp4: {what}", "tokens/s", ours[key], note=note)
    yield Row("gpt-oss-20b, mxfp4: prefill 128", "tokens/s", ours["prefill"])
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 2**20
    yield Row("gpt-oss-20b, mxfp4: peak memory", "MiB", ours["peak"], "its files", [size])


def against_transformers(rounds: int) -> Iterator[Row]:
    yield from _against_transformers("qwen3-0.6b", "bf16", rounds, PROMPT)
    folder, flags = folder_of("smollm2-135m"), ["--device", "cpu", "--prompt", "Hi", "--max-new-tokens", "1"]
    for package in ("fakmodels", "ops"):  # as pip has compiled the peer
        compileall.compile_dir(package, quiet=1)
    ours = [sys.executable, "generate.py", "--model", folder, *flags]
    commands = {"fakmodels": ours, "transformers": [sys.executable, "-c", _FIRST_TOKEN, folder]}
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
    # Without bfloat16 instructions the peer's prefill in that dtype takes minutes, so it is kept short.
    has_bfloat16 = "bf16" in Path("/proc/cpuinfo").read_text()
    folder, dtypes = folder_of(name), ("bfloat16", "float32")
    contestants = {"fakmodels": partial(fresh, ours_generating, folder, format, 64, prompt)}
    for dtype in dtypes:
        length = prompt if dtype == "float32" or has_bfloat16 else prompt // 8
        contestants[dtype] = partial(fresh, transformers_generating, folder, dtype, 16, length)
    samples = by_turns(rounds, contestants)
    for key, what, unit, best in (
        ("decode", "decode", "tokens/s", max),
        ("prefill", f"prefill {prompt}", "tokens/s", max),
        ("peak", "peak memory", "MiB", min),
    ):
        dtype = best(dtypes, key=lambda dtype, key=key: median(samples[dtype][key]))
        yield Row(
            f"{name}, {format}: {what}", unit, samples["fakmodels"][key], f"transformers {dtype}", samples[dtype][key]
        )
