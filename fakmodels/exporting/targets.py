"""What an export can be: a model folder, or a GGUF file with a Modelfile."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .. import ops
from ..checkpoint import save
from ..checkpoint.gguf import writing
from ..checkpoint.gguf.container import PART
from ..checkpoint.gguf.mixes import MIXES, choose_formats
from ..checkpoint.gguf.settings import layout_for
from ..checkpoint.output_dir import check_output, is_half_moved, move_model, scratch_in
from ..checkpoint.packing import is_foreign, quantization, report_awkward, to_quantize
from ..decoder import Decoder
from ..text import Tokenizer
from ..text.gguf_vocabulary import read_vocabulary
from ..utils.files import check_replaceable, is_among
from .checks import check_tokenizer
from .modelfile import modelfile, modelfile_path, ollama_advice

Inputs = Sequence[str | Path | None]  # what is being read
_OTHER_FORMATS = (".onnx", ".safetensors")


def target_for(output: Path, quantize: str | None, overwrite: bool) -> "FolderTarget | FileTarget":
    if output.suffix.lower() in _OTHER_FORMATS:
        raise ValueError(f"export cannot write a {output.suffix} file: give a folder, or a name that ends in .gguf")
    if output.suffix.lower() == ".gguf":
        if quantize and quantize not in MIXES:
            raise ValueError(f"a GGUF file cannot be {quantize}: choose from {', '.join(MIXES)}")
        return FileTarget(output, quantize, overwrite)
    if quantize in MIXES:
        raise ValueError(f"{quantize} is for GGUF files: end --output in .gguf, or choose int8, int4 or fp8")
    if quantize:
        ops.formats.quantizable(quantize)
    return FolderTarget(output, quantize, overwrite)


@dataclass
class FolderTarget:
    path: Path
    quantize: str | None
    overwrite: bool

    def check_free(self, inputs: Inputs) -> None:
        check_output(self.path, self.overwrite or is_half_moved(self.path), inputs)

    def check_model(self, model: Decoder, tokenizer: Tokenizer | None) -> int:
        """Refuse a model that cannot be written. Returns the most tokens on which the export will be the same model."""
        if self.quantize and quantization(model) not in (None, self.quantize) and not is_foreign(model):
            raise ValueError(
                f"this model is already {quantization(model)}: make {self.quantize} from the original weights"
            )
        return model.spec.context

    @contextmanager
    def scratch(self, inputs: Inputs) -> Iterator[Path]:
        with scratch_in(self.path) as scratch:
            check_output(self.path, self.overwrite, inputs)  # another process may have written there meanwhile
            yield scratch

    def formats(self, model: Decoder) -> dict[str, str]:
        chosen, awkward = to_quantize(model)
        report_awkward(awkward)
        return dict.fromkeys(chosen, str(self.quantize))

    def write(self, model: Decoder, tokenizer: Tokenizer | None, scratch: Path) -> Path:
        save(model, scratch / "model", tokenizer=tokenizer)
        return scratch / "model"

    def put_in_place(self, written: Path) -> None:
        move_model(written, self.path)


@dataclass
class FileTarget:
    path: Path
    quantize: str | None
    overwrite: bool
    advice: str = ""  # what to do with it, once it is written

    def check_free(self, inputs: Inputs) -> None:
        if self.path.is_dir():
            raise IsADirectoryError(f"the output {self.path} is a folder, not a file")
        if PART.search(self.path.name):
            raise ValueError(f"{self.path.name} is the name of one part of a split file, and export writes one whole")
        if is_among(self.path, inputs):
            raise ValueError(f"{self.path} is being read from: choose another name")
        for path in (self.path, modelfile_path(self.path)):
            if path.exists() and not self.overwrite:
                raise FileExistsError(f"{path} exists already: choose another name, or add --overwrite")

    def check_model(self, model: Decoder, tokenizer: Tokenizer | None) -> int:
        keys = writing.describe(model)
        if quantization(model) and not is_foreign(model):
            raise ValueError(f"this model is already {quantization(model)}: make a GGUF file from the original weights")
        if model.dtype not in writing.DENSE_TYPE_OF:
            raise ValueError(f"a GGUF file cannot be {model.dtype}: give --dtype float32")
        if tokenizer is None:
            raise ValueError("a GGUF file needs a tokenizer, and this model has none: give --tokenizer")
        kept = read_vocabulary(writing.vocabulary_keys(model, tokenizer))
        assert kept is not None
        check_tokenizer(Tokenizer(self.path, kept), tokenizer)
        return int(keys[f"{layout_for(model.origin.config).name}.context_length"])

    @contextmanager
    def scratch(self, inputs: Inputs) -> Iterator[Path]:
        """In a hidden folder of its own, since the file's may hold anything."""
        hidden = self.path.with_name(f".{self.path.name}.export")
        try:
            with scratch_in(hidden) as scratch:
                self.check_free(inputs)
                yield scratch
        finally:
            with suppress(OSError):  # another process holds it
                hidden.rmdir()

    def formats(self, model: Decoder) -> dict[str, str]:
        return choose_formats(model, str(self.quantize))

    def write(self, model: Decoder, tokenizer: Tokenizer | None, scratch: Path) -> Path:
        assert tokenizer is not None
        written = scratch / self.path.name
        writing.write_gguf(model, tokenizer, written, self.quantize)
        written.with_name("Modelfile").write_bytes(modelfile(self.path, model, tokenizer))
        self.advice = ollama_advice(self.path, model, tokenizer)
        return written

    def put_in_place(self, written: Path) -> None:
        check_replaceable([written, self.path])
        written.replace(self.path)
        written.with_name("Modelfile").replace(modelfile_path(self.path))
