"""How far quantisation moves SmolLM2: our quantisers against the gguf package's and llama.cpp's, on our kernels.

For Q4_K_M, every file, time and divergence is kept in the folder `quality` of the benchmarks' cache. Delete a file to
have it made again. `python -m benchmarks.quality MODEL STAGE...` makes and measures single files.
"""

import json
import pydoc_data.topics
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import gguf
import torch
import tyro

import fakmodels
from fakmodels import ops
from fakmodels.calibration import divergence
from fakmodels.layers.matrices import named_matrices

from . import llama_cpp
from .harness import WORK, Figures, Row, seconds, threads
from .models import REAL, folder_of
from .servers import FAKMODELS, their_weights

TOPICS = ("assignment", "calls", "class", "comparisons", "exceptions", "import", "naming", "types")
KEPT = WORK / "quality"
Stage = Literal["ours-plain", "theirs-plain", "ours-calibrated", "theirs-calibrated"]


def from_gguf(matrix: torch.Tensor, kind: str) -> ops.Packed:
    """The gguf package's Q8_0 or Q4_0 blocks, in our order. Nothing is lost."""
    raw = torch.from_numpy(gguf.quants.quantize(matrix.detach().float().numpy(), gguf.GGMLQuantizationType[kind]))
    blocks = raw.view(matrix.shape[0], matrix.shape[1] // 32, -1)
    scales = blocks[..., :2].contiguous().view(torch.int16).squeeze(-1)
    codes = blocks[..., 2:].contiguous()
    if kind == "Q8_0":
        return ops.Packed(codes.view(torch.int8), scales)
    nibbles = torch.cat((codes & 15, codes >> 4), dim=-1)  # GGUF pairs input i with i + 16
    return ops.Packed(nibbles[..., 0::2] | nibbles[..., 1::2] << 4, scales)


def _manual(folder: Path) -> list[list[int]]:
    """What is measured on: 512 tokens of each of eight topics of Python's reference manual."""
    tokenizer = fakmodels.load_tokenizer(folder)
    return [tokenizer.encode(pydoc_data.topics.topics[topic])[:512] for topic in TOPICS]


def _calibration_text() -> Path:
    """What both sides calibrate on: the beginnings of 36 modules of Python's library, about 20,000 tokens."""
    path = KEPT / "calibration.txt"
    if not path.exists():
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))[::4][:36]
        path.write_text("\n\n".join(module.read_text(encoding="utf-8")[:2000] for module in modules), encoding="utf-8")
    return path


def against_gguf(rounds: int) -> Iterator[Row]:
    folder = folder_of("smollm2-135m")
    exact = fakmodels.load(folder, "cpu", torch.float32)
    texts = _manual(folder)
    for format, kind, bits in (("int8", "Q8_0", 8.5), ("int4", "Q4_0", 4.5)):
        peer = fakmodels.load(folder, "cpu")
        for _, module, name in named_matrices(peer):
            module.pack(name, from_gguf(module.matrix(name), kind))
        ours = divergence(exact, fakmodels.load(folder, "cpu", quantize=format), texts)
        theirs = divergence(exact, peer, texts)
        yield Row(
            f"smollm2-135m, {format}: KL from float32", "nats", [ours], kind, [theirs], f"both {bits} bits a weight"
        )


def plain(rounds: int, models: Sequence[str] = ("smollm2-1.7b",)) -> Iterator[Row]:
    for model in models:
        yield _row(f"{model}, Q4_K_M", "llama-quantize", measured(model, "ours-plain"), measured(model, "theirs-plain"))


def calibrated(rounds: int, models: Sequence[str] = ("smollm2-1.7b",)) -> Iterator[Row]:
    for model in models:
        ours, theirs = measured(model, "ours-calibrated"), measured(model, "theirs-calibrated")
        yield _row(f"{model}, calibrated Q4_K_M", "llama-quantize with an importance matrix", ours, theirs)


def _row(case: str, peer: str, ours: Figures, theirs: Figures) -> Row:
    sizes = f"{ours['bytes']:,} bytes against {theirs['bytes']:,}"
    time = f"; exported in {ours['seconds']:.0f} s on {ours['threads']} threads" if "seconds" in ours else ""
    return Row(f"{case}: KL from bfloat16", "nats", [ours["divergence"]], peer, [theirs["divergence"]], sizes + time)


def measured(model: str, stage: Stage) -> Figures:
    """The figures of one file, which is made first if need be."""
    KEPT.mkdir(parents=True, exist_ok=True)
    path = KEPT / f"{model}-{stage}.gguf"
    notes = path.with_suffix(".json")
    if not path.exists():
        make = _export if stage.startswith("ours") else _llama_quantize
        taken = seconds(make, model, path, stage.endswith("calibrated"))
        notes.write_text(json.dumps({"seconds": taken, "threads": threads()}))
    figures = json.loads(notes.read_text()) if notes.exists() else {}
    if "divergence" not in figures:
        folder = folder_of(model)
        figures["divergence"] = divergence(fakmodels.load(folder, "cpu"), fakmodels.load(path, "cpu"), _manual(folder))
        notes.write_text(json.dumps(figures))
    return figures | {"bytes": path.stat().st_size}


def _export(model: str, path: Path, calibrating: bool) -> None:
    flags = ["--model", folder_of(model), "--quantize", "q4_k_m", "--threads", threads(), "--device", "cpu"]
    if calibrating:
        flags += ["--calibrate", _calibration_text()]
    _run(*FAKMODELS, "export", *flags, "--output", path, "--overwrite")


def _llama_quantize(model: str, path: Path, calibrating: bool) -> None:
    source = their_weights(REAL[model], "bf16")
    flags = ["--imatrix", _importance_matrix(model, source)] if calibrating else []
    partial = path.with_suffix(".partial")
    _run(llama_cpp.program("llama-quantize"), *flags, source, partial, "Q4_K_M", threads())
    partial.rename(path)


def _importance_matrix(model: str, source: Path) -> Path:
    """Of the head too, which llama.cpp leaves out by default."""
    path = KEPT / f"{model}-imatrix.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial.gguf")
        flags = ["-c", 512, "-b", 512, "-t", threads(), "--no-ppl", "--process-output"]
        _run(llama_cpp.program("llama-imatrix"), "-m", source, "-f", _calibration_text(), "-o", partial, *flags)
        partial.rename(path)
    return path


def _run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)


def main(model: str, stages: tuple[Stage, ...], /) -> None:
    """Make and measure these Q4_K_M files, on as many threads as OMP_NUM_THREADS says."""
    for stage in stages:
        print(stage, measured(model, stage), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
