"""The flags of every command that loads a model."""

import difflib
import importlib.metadata
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import tyro

from ..utils.scripts import run_file
from .terminal import note_error

if TYPE_CHECKING:
    from ..decoder import Decoder
    from ..text import Tokenizer

T = TypeVar("T")
# Flags that may be repeated, or be followed by several values, which replace those of a recipe file.
_LISTS = ("--data", "--eval-data", "--completion-column", "--reward", "--reward-weight")
_FLAG = re.compile(r"--[\w-]+")


def parse_options(options: type[T], command: str, arguments: Sequence[str], **more: Any) -> T:
    if mistake := _flag_mistake(options, arguments):
        note_error(mistake)
        raise SystemExit(2)  # as the parser does
    wants_help = not {"-h", "--help"}.isdisjoint(arguments)
    markers = (tyro.conf.DisallowNone,) if wants_help else ()  # `--flag None` works, but clutters each line of help
    return tyro.cli(options, prog=f"fakmodels {command}", args=_gathered(arguments), config=markers, **more)


def _flag_mistake(options: Any, arguments: Sequence[str]) -> str | None:
    """The parser would keep only the last value of a repeated flag, and has a long complaint for a mistyped one."""
    kinds = {f"--{field.name}".replace("_", "-"): field.type for field in fields(options)} | {"--help": bool}
    seen = set()
    for given in filter(_FLAG.fullmatch, (argument.partition("=")[0] for argument in arguments)):
        flag = given.replace("_", "-").replace("--no-", "--")
        if flag not in kinds:
            return f"unknown flag {given}{suggestion(flag, kinds)}"
        may_repeat = flag in _LISTS or tyro.conf.UseAppendAction in getattr(kinds[flag], "__metadata__", ())
        if flag in seen and not may_repeat:
            return f"{flag} can be given only once"
        seen.add(flag)
    return None


def _gathered(arguments: Sequence[str]) -> list[str]:
    """With all the values of each list after one flag."""
    others: list[str] = []
    lists: dict[str, list[str]] = {}
    current = others
    for argument in arguments:
        given, has_value, value = argument.partition("=")
        flag = given.replace("_", "-")
        if flag in _LISTS and has_value:
            lists.setdefault(flag, [flag]).append(value)
            current = others
        elif flag in _LISTS:
            current = lists.setdefault(flag, [flag])
        else:
            current = others if _FLAG.fullmatch(given) or argument == "-h" else current
            current.append(argument)
    return [*others, *chain.from_iterable(lists.values())]


def suggestion(given: str, known: Iterable[str]) -> str:
    """The end of a sentence that names what was probably meant; or nothing."""
    names = {name.lstrip("-"): name for name in known}
    word = given.lstrip("-").lower()
    longer = [name for name in names if word and name.startswith(word)]
    nearest = longer or difflib.get_close_matches(word, names, n=1)
    return f": did you mean {names[nearest[0]]}?" if nearest else ""


def installed_version(*distributions: str) -> str:
    """Of the first that is there."""
    found = (each for name in distributions for each in importlib.metadata.distributions(name=name))
    return next((each.version for each in found), "not installed")


@dataclass(kw_only=True)
class ModelOptions:
    model: str
    """A name from `fakmodels models`, a hub id, a model's or an adapter's folder, a .gguf file or owner/repo:Q4_K_M."""
    device: str | None = None
    """cpu, cuda, cuda:1 or mps. By default the best one here."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """How weights are stored. By default as in the file; float32 is the most accurate."""
    quantize: Literal["int8", "int4", "fp8", "none"] | None = None
    """Quantise the weights as they load. By default only an adapter's base is, as it was in training."""
    adapter: str | None = None
    """A LoRA adapter's folder or hub id."""
    tokenizer: str | None = None
    """The model whose tokenizer to use in place of this one's. For a GGUF file, also a pre-tokenizer's name."""
    revision: str | None = None
    """A hub branch, tag or commit. Without one, a model in the cache is used as it is."""
    threads: int | None = None
    """CPU threads. By default one per core, within the container's limit."""
    plugin: str | None = None
    """A Python file of yours to run first, which defines the blocks or the family of your own model."""

    def set_up_process(self) -> None:
        import torch

        if self.threads is not None and not 1 <= self.threads <= 1024:
            raise ValueError(f"--threads must be from 1 to 1024, not {self.threads}")
        if self.threads or "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(self.threads or min(torch.get_num_threads(), cpu_limit()))
        if self.plugin:
            run_file(Path(self.plugin).expanduser())

    def load(self) -> "Decoder":
        from ..checkpoint import load

        return load(self.model, self.device, self.dtype, self.quantize, self.adapter, revision=self.revision)

    def load_tokenizer(self) -> "Tokenizer":
        from ..checkpoint.sources.tokenizer_choice import load_tokenizer, named_tokenizer

        if self.tokenizer:
            return named_tokenizer(self.tokenizer, self.model, revision=self.revision)
        return load_tokenizer(self.model, adapter=self.adapter, revision=self.revision)


def cpu_limit(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may use. torch counts the host's, and threads beyond a quota are throttled."""
    limit = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup 2, cgroup 1
        if (cgroup / names[0]).exists():
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota not in ("max", "-1"):
                limit = min(limit, max(1, math.floor(int(quota) / int(period))))
    return limit
