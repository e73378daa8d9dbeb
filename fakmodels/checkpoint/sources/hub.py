"""Files from the Hugging Face hub, through the cache that transformers uses too.

A snapshot is the cache's folder for one commit, and its listing has the size of every file of that commit. With the
listing, a cached model is known to be whole without the network, and a download is checked before it starts.
"""

import errno
import logging
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from glob import escape
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import tqdm

from ...utils.devices import gibibytes
from ...utils.files import read_settings, write_json
from ..gguf.container import PART
from ..safetensors.reading import INDEX, SINGLE, has_weights, weight_files

log = logging.getLogger("fakmodels")
_FAILURES = (OSError, RuntimeError, errors.HTTPError, errors.XetDownloadError)  # Xet's own are RuntimeError
_TYPE = re.compile(r"\b(?:[IT]?Q\d|B?F\d|MXFP\d)\w*", re.IGNORECASE)
# Image towers, draft heads and calibration data lie beside a model, with tags of the same form.
_BESIDE_MODEL = re.compile(r"mmproj|(^|/)(mtp|eagle3|dflash)-|(^|/)imatrix[^/]*$|\.imatrix\.gguf$", re.IGNORECASE)
_DISK_FAULTS = (errno.ENOSPC, errno.EACCES, errno.EROFS)
_CLIENT_KEEPS_LISTINGS = hasattr(huggingface_hub, "get_cached_repo_tree")  # Kaggle's is too old to


@dataclass
class Repository:
    name: str
    revision: str | None

    def fetch(self, names: Sequence[str], optional: Sequence[str] = ()) -> Path:
        """A snapshot with the files that match these patterns. It is of use if it has any of `names`.

        The hub is asked only for a revision, or for a file that the cache is known to lack. If it does not answer,
        the cache is used as it is.
        """
        patterns = [*names, *optional]
        cached = self._cached_snapshot()
        usable = cached if cached and any((cached / name).exists() for name in names) else None
        if cached and self.revision is None and (usable or self.listing(cached)) and not self._lacks(cached, patterns):
            return cached
        if usable and self._is_away():
            if lacking := self._lacks(usable, patterns):
                log.warning("%s is used from the cache, which lacks %s", self.name, ", ".join(lacking))
            return usable
        # Moving on to a later commit would leave behind the weights that are already here.
        commit = cached.name if cached and self.revision is None and has_weights(cached) else self.revision
        return self._download(self._look_up(commit), patterns)

    def fetch_weights(self, beside: Sequence[str], check: Callable[[Path, int], None]) -> Path:
        """A snapshot with the weights and the files `beside` them, all of one commit.

        Before any weights are downloaded, `check` is given the snapshot and the bytes of all of them.
        """
        snapshot = self.fetch(beside[:1], optional=[*beside[1:], INDEX])
        if has_weights(snapshot):
            return snapshot
        snapshot = self._download(self._look_up(self.revision), [*beside, INDEX])
        listing = self.listing(snapshot)
        names = [SINGLE] if SINGLE in listing else weight_files(snapshot)  # a repository may hold its weights twice
        if all(name in listing for name in names):  # or else opening them names the one that is missing
            check(snapshot, sum(listing[name] for name in names))
            self._download(snapshot, names)
        return snapshot

    def fetch_gguf(self, tag: str, check: Callable[[int], None]) -> Path:
        """The GGUF file that a tag such as Q4_K_M names, with its other parts. `check` is given their bytes first."""
        cached = self._cached_snapshot()
        held = [path.relative_to(cached).as_posix() for path in cached.rglob("*")] if cached else []
        names = tagged(tag, [*held, *self.listing(cached)] if cached else [])
        if cached and _is_one_model(names) and set(names) <= set(held) and (self.revision is None or self._is_away()):
            return cached / names[0]
        snapshot = self._look_up(self.revision)
        listing = self.listing(snapshot)
        names = tagged(tag, listing)
        if not names:
            raise FileNotFoundError(f"{self.name} has no GGUF file tagged {tag}. {gguf_advice(self.name, listing)}")
        if not _is_one_model(names):
            raise ValueError(f"{self.name}:{tag} could be {' or '.join(names):.300}: give the file's name as the tag")
        check(sum(listing[name] for name in names))
        return self._download(snapshot, list(map(escape, names))) / names[0]

    def listing(self, snapshot: Path) -> dict[str, int]:
        """The size of each file of the commit. It is empty for a snapshot that was downloaded file by file."""
        if not _CLIENT_KEEPS_LISTINGS:
            return read_settings(_listing_file(snapshot)) if _listing_file(snapshot).exists() else {}
        try:
            files = huggingface_hub.get_cached_repo_tree(self.name, revision=snapshot.name)
        except errors.CachedRepoTreeNotFoundError:
            return {}
        return {file.path: file.size for file in files}

    def _lacks(self, snapshot: Path, patterns: Sequence[str]) -> dict[str, int]:
        return {
            name: size
            for name, size in self.listing(snapshot).items()
            if any(fnmatchcase(name, pattern) for pattern in patterns) and not (snapshot / name).exists()
        }

    def _cached_snapshot(self) -> Path | None:
        try:
            return self._snapshot(self.revision, [], local_files_only=True)
        except errors.LocalEntryNotFoundError:
            return None

    def _is_away(self) -> bool:
        try:
            self._check_access()
        except _FAILURES as error:
            return not isinstance(error, errors.RevisionNotFoundError)
        return False

    def _check_access(self) -> None:
        """Fail at once if the hub is out of reach. A download would first retry for half a minute."""
        huggingface_hub.HfApi().repo_info(self.name, revision=self.revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)

    def _look_up(self, revision: str | None) -> Path:
        """The revision's snapshot. No file is downloaded, but the cache keeps the commit's listing."""
        with self._one_line_errors():
            self._check_access()
            snapshot = self._snapshot(revision, [])
            snapshot.mkdir(parents=True, exist_ok=True)
            if not _CLIENT_KEEPS_LISTINGS:
                tree = huggingface_hub.HfApi().list_repo_tree(self.name, revision=snapshot.name, recursive=True)
                sizes = {file.path: file.size for file in tree if isinstance(file, huggingface_hub.RepoFile)}
                write_json(_listing_file(snapshot), sizes)
        return snapshot

    def _download(self, snapshot: Path, patterns: Sequence[str]) -> Path:
        lacking = self._lacks(snapshot, patterns)
        size = sum(lacking.values())
        free = shutil.disk_usage(snapshot).free
        if size > free:
            reason = f"{self.name} needs {gibibytes(size)} on disk, but the cache has {gibibytes(free)} free"
            raise OSError(errno.ENOSPC, f"{reason}: make room, or set HF_HOME")
        has_tensors = any(name.endswith((".safetensors", ".gguf")) for name in lacking)
        if has_tensors:
            log.info("Downloading %s (%s)", self.name, gibibytes(size))
        with self._one_line_errors():
            return self._snapshot(snapshot.name, list(map(escape, lacking)), bars=has_tensors and sys.stderr.isatty())

    def _snapshot(self, revision: str | None, patterns: list[str], bars: bool = False, **options: Any) -> Path:
        folder = huggingface_hub.snapshot_download(
            self.name, revision=revision, allow_patterns=patterns, tqdm_class=None if bars else _Hidden, **options
        )
        return Path(str(folder))

    @contextmanager
    def _one_line_errors(self) -> Iterator[None]:
        """The client's warnings are held back too: it logs each of its retries."""
        client_log = logging.getLogger("huggingface_hub")
        level = client_log.level
        if level == logging.WARNING:  # the default; whoever has set another level keeps it
            client_log.setLevel(logging.ERROR)
        try:
            yield
        except errors.GatedRepoError:
            terms = f"https://huggingface.co/{self.name}"
            raise PermissionError(
                f"{self.name} is gated: accept its terms at {terms}, then run `hf auth login`"
            ) from None
        except errors.RepositoryNotFoundError:
            advice = "for a private one, run `hf auth login`"
            raise FileNotFoundError(f"there is no folder or hub repository {self.name} ({advice})") from None
        except errors.RevisionNotFoundError:
            raise FileNotFoundError(f"{self.name} has no revision {self.revision!r}") from None
        except _FAILURES as error:
            if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
                raise
            first_line = str(error.__cause__ or error).strip().partition("\n")[0]
            cause = first_line.removesuffix(": None.") or type(error).__name__
            raise ConnectionError(
                f"{self.name} is not in the cache, and the hub did not send it: {cause:.300}"
            ) from None
        finally:
            client_log.setLevel(level)


def _listing_file(snapshot: Path) -> Path:
    """In the repository's folder of the cache, so that it is deleted with the rest."""
    return snapshot.parents[1] / f"listing-{snapshot.name}.json"


def gguf_advice(repository: str, files: Iterable[str]) -> str:
    stems = {PART.sub("", name).removesuffix(".gguf") for name in _gguf_models(files)}
    tags = sorted({(_TYPE.findall(stem) or re.split(r"[-./]", stem))[-1] for stem in stems})
    return f"Give {repository}:TAG, with one of {', '.join(tags):.400}" if tags else "It has none at all"


def _gguf_models(files: Iterable[str]) -> list[str]:
    return sorted({name for name in files if name.lower().endswith(".gguf") and not _BESIDE_MODEL.search(name)})


def tagged(tag: str, files: Iterable[str]) -> list[str]:
    """The files whose name is the tag, or else those whose names end with it, or else those that hold it."""
    word = re.escape(PART.sub("", tag).lower().removesuffix(".gguf"))
    for pattern in (word, rf".*[-./]{word}", rf"(.*[-./])?{word}[-.].*"):
        names = [name for name in _gguf_models(files) if re.fullmatch(rf"{pattern}\.gguf", PART.sub("", name).lower())]
        if names:
            break
    return names


def _is_one_model(names: list[str]) -> bool:
    return len({PART.sub("", name) for name in names}) == 1


class _Hidden(tqdm):
    """In place of the bars that the client would draw."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})
