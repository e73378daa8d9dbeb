"""Where a model's files are: a folder, or a hub repository, given by its id or by a model's name."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..families import Config
from ..files import read_settings
from .catalog import config_file, read_entry, unknown_model
from .peft_config import ADAPTER_CONFIG
from .safetensors_io import INDEX, SINGLE, weight_files


@dataclass(frozen=True)
class Source:
    location: str  # an absolute path, or a hub id
    revision: str | None = None

    def fetch(self, *names: str, optional: tuple[str, ...] = ()) -> Path:
        """The folder that holds those of the files that exist.

        A hub model already in the cache is used without the network. Naming a revision looks it up again.
        """
        if os.path.isabs(self.location):
            return Path(self.location)
        import huggingface_hub  # slow to import, and a folder does not need it
        from huggingface_hub import errors

        def download(*, offline: bool) -> Path:
            patterns = [*names, *optional]
            return Path(
                huggingface_hub.snapshot_download(
                    self.location, revision=self.revision, allow_patterns=patterns, local_files_only=offline
                )
            )

        if self.revision is None:
            with suppress(errors.LocalEntryNotFoundError):
                folder = download(offline=True)
                if any((folder / name).exists() for name in names):
                    return folder
        try:
            return download(offline=False)
        except errors.GatedRepoError:
            raise PermissionError(
                f"{self.location} is gated: accept its terms at https://huggingface.co/{self.location}, "
                "then run `hf auth login`"
            ) from None
        except errors.RepositoryNotFoundError:
            raise FileNotFoundError(
                f"there is no folder or hub repository {self.location} (for a private one, run `hf auth login`)"
            ) from None
        except errors.RevisionNotFoundError:
            raise FileNotFoundError(f"{self.location} has no revision {self.revision!r}") from None
        except (errors.LocalEntryNotFoundError, errors.HTTPError) as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0].removesuffix(": None.")
            raise ConnectionError(
                f"{self.location} is not in the cache, and the hub did not send it: {cause}"
            ) from None

    def fetch_weights(self) -> Path:
        """Only the files that the index names: a repository may hold its weights twice."""
        folder = self.fetch(INDEX, SINGLE)
        missing = [name for name in weight_files(folder) if not (folder / name).exists()]
        return self.fetch(*missing) if missing else folder


def find_source(source: str | Path, revision: str | None = None) -> Source:
    """A folder with a model in it comes before a model's name, and any folder before a hub id."""
    folder, path = Path(source).expanduser(), config_file(source)
    is_model = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    if folder.is_dir() and (is_model or path is None):
        if revision is not None:
            raise ValueError(f"{source} is a folder, and has no revision {revision!r}")
        return Source(str(folder.resolve()))
    if path is not None:
        entry = read_entry(path)
        if entry.repository is None:
            raise ValueError(f"{source} names no repository, so it has no weights or tokenizer; it can only be built")
        beside = path.parent / Path(entry.repository).expanduser()
        return Source(str(beside.resolve()) if beside.is_dir() else entry.repository, revision)
    if folder.is_file():
        raise NotADirectoryError(f"{source} is a file: give the folder that holds config.json and the safetensors")
    if isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        return Source(source, revision)
    raise unknown_model(source)


def find_base(source: str | Path, revision: str | None = None) -> tuple[Source, Source | None]:
    """Where the weights are, and the adapter if the source is one."""
    found = find_source(source, revision)
    folder = found.fetch("config.json", ADAPTER_CONFIG)
    if (folder / ADAPTER_CONFIG).exists() and not (folder / "config.json").exists():
        return find_source(*adapter_base(folder)), found
    return found, None


def find_model(source: str | Path, adapter: str | Path | None, revision: str | None) -> tuple[Source, Source | None]:
    base, own_adapter = find_base(source, revision)
    if own_adapter and adapter:
        raise ValueError(f"{source} is an adapter already: give its base as the model to use another one")
    return base, own_adapter or (find_source(adapter) if adapter else None)


def adapter_base(folder: Path) -> tuple[str, str | None]:
    """The source and revision of the model that an adapter was trained on."""
    config = Config(read_settings(folder / ADAPTER_CONFIG))
    source, advice = config.get("base_model_name_or_path", str, ""), "give the base as the model, and this as adapter"
    if not source:
        raise ValueError(f"the adapter in {folder} does not name its base: {advice}")
    if (os.path.isabs(source) or source.startswith(".")) and not os.path.isdir(source):
        raise FileNotFoundError(f"the adapter in {folder} was trained on {source}, which is not there: {advice}")
    return source, config.get("revision", str, None)
