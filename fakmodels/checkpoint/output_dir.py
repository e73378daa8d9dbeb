"""Output folders: one that holds other work is written to only on request, and then only our own names go."""

from collections.abc import Iterable
from pathlib import Path

from ..text import TOKENIZER_FILES
from .adapter import ADAPTER_NOTES, ADAPTER_WEIGHTS
from .peft_config import ADAPTER_CONFIG
from .safetensors_io import INDEX, SINGLE

_MODEL_FILES = (
    *("config.json", ADAPTER_CONFIG, ADAPTER_WEIGHTS, ADAPTER_NOTES),
    *(SINGLE, INDEX, "model-*-of-*.safetensors", "generation_config.json", *TOKENIZER_FILES),
)


def check_output(folder: Path, overwrite: bool, inputs: Iterable[str | Path | None], advice: str = "") -> None:
    """`inputs` are the folders being read. Hidden files, which systems and killed writes leave, are no one's work."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"the output {folder} is a file, not a folder")
    sources = [Path(source).expanduser() for source in inputs if source]
    if any(source.exists() and source.samefile(folder) for source in sources):
        raise ValueError(f"{folder} is being read from: choose another output folder")
    held = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    if held and not overwrite:
        raise FileExistsError(f"{folder} already holds {held[0]}: choose another folder, or add {advice}--overwrite")


def remove_model(folder: Path) -> None:
    """Whatever model or adapter is there, so that none of it mixes with the next."""
    for pattern in _MODEL_FILES:
        for path in folder.glob(pattern):
            path.unlink()
