"""The same GGUF file in fakmodels and in llama.cpp: a prompt, decoding, and our peak memory."""

import subprocess
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from . import llama_cpp
from .contestants import PROMPT
from .generation import decode_rows, prefill_row
from .harness import WORK, Row
from .models import REAL
from .servers import their_weights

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
        case = f"{name}, {mix.upper()} file"
        weights = path, "as stored"
        yield prefill_row(case, weights, path, llama_cpp.best_flash(path, tokens, 0), rounds, tokens)
        yield from decode_rows(case, weights, path, llama_cpp.best_flash(path, 0, _NEW_TOKENS), rounds, _NEW_TOKENS)
