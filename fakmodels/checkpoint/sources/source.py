"""Where a model's files are: a folder, a GGUF file, or a hub repository, given by its id or by a model's name."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...utils.config_reader import ConfigReader
from ...utils.files import read_settings
from ..architecture import CONFIG
from ..gguf.container import is_gguf
from ..notes import MODEL_NOTES
from ..peft.config import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ..quantized.methods import SIDE_FILES
from ..safetensors.reading import INDEX, SINGLE
from ..sentence_folders import SENTENCE_FILES
from .catalog import config_file, read_entry, unknown_model

if TYPE_CHECKING:
    from .hub import Repository

GENERATION_CONFIG = "generation_config.json"
_HUB_ID = re.compile(r"(hf\.co/)?(?P<id>\w[\w.-]*/\w[\w.-]*(?P<tag>:\w[\w./+-]*)?)")  # Ollama writes the prefix
_USUAL_TAG = "Q4_K_M"  # as in llama.cpp and Ollama


@dataclass(frozen=True)
class Source:
    location: str  # an absolute path, or a hub id, which a colon and a GGUF file's tag may follow
    revision: str | None = None

    @property
    def is_gguf(self) -> bool:
        return os.path.isfile(self.location) if os.path.isabs(self.location) else ":" in self.location

    def fetch_gguf(self, before_download: Callable[[int], None] = lambda size: None) -> Path:
        """The file, or the first of its parts. The callback gets the bytes of all of them."""
        repository = self._repository()
        if repository is None:
            return Path(self.location)
        return repository.fetch_gguf(self.location.partition(":")[2], before_download)

    def fetch(self, *names: str, optional: tuple[str, ...] = ()) -> Path:
        """The folder that holds those of the files that exist."""
        repository = self._repository()
        return repository.fetch(names, optional) if repository else Path(self.location)

    def fetch_weights(self, before_download: Callable[[Path, int], None]) -> Path:
        """The folder that holds the weights and configs. The callback gets the folder and the weights' bytes."""
        repository = self._repository()
        if repository is None:
            return Path(self.location)
        beside = [CONFIG, GENERATION_CONFIG, MODEL_NOTES, *SIDE_FILES, *SENTENCE_FILES]
        return repository.fetch_weights(beside, before_download)

    def file_names(self, folder: Path) -> set[str]:
        """Those in a folder that `fetch` gave, and those that could be downloaded to it."""
        repository = self._repository()
        listed = repository.listing(folder) if repository else {}
        return {*listed, *(path.name for path in folder.glob("*"))}

    def _repository(self) -> "Repository | None":
        if os.path.isabs(self.location):
            return None
        from .hub import Repository  # slow to import, and a folder does not need it

        return Repository(self.location.partition(":")[0], self.revision)


class ModelSources(NamedTuple):
    base: Source
    adapter: Source | None


def find_model(source: str | Path, adapter: str | Path | None = None, revision: str | None = None) -> ModelSources:
    """Where the weights are, and the adapter to apply: the one given, or else one that lies in the source."""
    found = find_source(source, revision)
    given = find_adapter(adapter) if adapter else None
    if found.is_gguf:
        return ModelSources(found, given)
    folder = found.fetch(CONFIG, ADAPTER_CONFIG)
    names = found.file_names(folder)
    files = sorted(name for name in names if name.lower().endswith(".gguf"))
    if files and not names & {SINGLE, INDEX, ADAPTER_CONFIG}:
        return ModelSources(_usual_gguf(found, files), given)
    if ADAPTER_CONFIG not in names:
        return ModelSources(found, given)
    if CONFIG in names and names & {SINGLE, INDEX}:  # transformers, too, applies the adapter to the weights beside it
        return ModelSources(found, given or (found if ADAPTER_WEIGHTS in names else None))
    if given:
        raise ValueError(f"{source} is an adapter already: give its base as the model to use another one")
    return ModelSources(_adapters_base(folder), found)  # a config.json without weights is a copy of the base's


def find_adapter(adapter: str | Path) -> Source:
    found = find_source(adapter)
    if found.is_gguf:
        raise ValueError(f"{adapter} is a GGUF file, and an adapter must be a folder in PEFT's format")
    return found


def find_source(source: str | Path, revision: str | None = None) -> Source:
    """A folder with a model in it comes before a model's name, and any folder before a hub id."""
    folder = Path(source).expanduser()
    toml = config_file(source)
    is_model = any((folder / name).is_file() for name in (CONFIG, ADAPTER_CONFIG))
    if folder.is_dir() and (is_model or toml is None):
        if revision is not None:
            raise ValueError(f"{source} is a folder, and has no revision {revision!r}")
        return Source(str(folder.resolve()))
    if toml is not None:
        entry = read_entry(toml)
        if entry.repository is None:
            raise ValueError(f"{source} names no repository, so it has no weights or tokenizer; it can only be built")
        beside = toml.parent / Path(entry.repository).expanduser()
        return Source(str(beside.resolve()) if beside.is_dir() else entry.repository, revision)
    if is_gguf(folder):
        if revision is not None:
            raise ValueError(f"{source} is a file, and has no revision {revision!r}")
        return Source(str(folder.parent.resolve() / folder.name))  # a link's own name leads to a split file's parts
    if folder.is_file():
        raise NotADirectoryError(f"{source} is a file: give the folder that holds config.json and the safetensors")
    hub_id = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if folder.suffix.lower() == ".gguf" and not (hub_id and hub_id["tag"]) and (not hub_id or folder.parent.is_dir()):
        raise FileNotFoundError(f"{source} is missing")
    if hub_id:
        return Source(hub_id["id"], revision)
    raise unknown_model(source)


def _usual_gguf(source: Source, files: list[str]) -> Source:
    if os.path.isabs(source.location):
        raise ValueError(f"{source.location} holds GGUF files: give one of them, such as {files[0]}")
    from .hub import gguf_advice, tagged

    if not tagged(_USUAL_TAG, files):
        raise ValueError(f"{source.location} holds GGUF files. {gguf_advice(source.location, files)}")
    return Source(f"{source.location}:{_USUAL_TAG}", source.revision)


def _adapters_base(folder: Path) -> Source:
    config = ConfigReader(read_settings(folder / ADAPTER_CONFIG), f"{folder / ADAPTER_CONFIG}: ")
    base = config.get("base_model_name_or_path", str, "")
    advice = "give the base as the model, and this as adapter"
    if not base:
        raise ValueError(f"the adapter in {folder} does not name its base: {advice}")
    revision = config.get("revision", str, None)
    if os.path.isdir(base):
        revision = None  # PEFT records one for a folder too
    try:
        return find_source(base, revision)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"the adapter in {folder} was trained on {base}, which is not there: {advice}"
        ) from None
