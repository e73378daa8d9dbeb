"""`fakmodels export`."""

from dataclasses import dataclass
from typing import Literal

from ..utils.validation import Names
from .options import ModelOptions


@dataclass(kw_only=True)
class Options(ModelOptions):
    """Write a model folder or a GGUF file, with any adapter merged in before any quantising, and check it."""

    output: str
    """The folder to write, or a file whose name ends in .gguf, which gets a Modelfile for Ollama beside it."""
    quantize: Literal["int8", "int4", "fp8", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"] | None = None  # type: ignore[assignment]
    """int8, int4 or fp8 for a folder, and the others for a GGUF file. By default the weights are not quantised."""
    calibrate: str | None = None
    """Training data of any kind. Quantising then keeps each layer's output on it, which is slower and more faithful."""
    calibration_tokens: int = 32_768
    """About how many of its tokens to calibrate on."""
    prompt_column: str | None = None
    """With --calibrate: the column of prompts, unless it has a usual name such as prompt or question."""
    completion_column: Names = None
    """With --calibrate: the column of answers, unless it has a usual name such as completion or answer."""
    overwrite: bool = False
    """Replace the file, or the model in a folder that is not empty. Other files there are kept."""


def run(options: Options) -> None:
    from ..exporting import export

    export(
        options.model,
        options.output,
        adapter=options.adapter,
        quantize=options.quantize,
        calibrate=options.calibrate,
        calibration_options={
            "tokens": options.calibration_tokens,
            "prompt_column": options.prompt_column,
            "completion_column": options.completion_column,
        },
        tokenizer=options.load_tokenizer() if options.tokenizer else None,
        dtype=options.dtype,
        device=options.device,
        revision=options.revision,
        overwrite=options.overwrite,
    )
