"""What a trial found, and the files that keep it: one for each GPU, driver, version and plan."""

import dataclasses
import hashlib
import importlib.metadata
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from .. import ops
from ..utils.files import read_settings, write_json
from ..utils.nvidia import installed_gpus
from ..utils.validation import validated

STEP = "a step as a CUDA graph"
# No fault of a kernel: the GPU was full, the child was stopped from outside, or it could not start.
_PASSING_TROUBLE = re.compile(
    r"out of memory|ALLOC_FAILED|KeyboardInterrupt|signal (1|2|9|15)\b|could not be run|hung at: starting"
)


@dataclass(frozen=True)
class Verdict:
    """On one kind of call, or on the captured step, against the portable back end."""

    kind: str
    error: float
    limit: float
    seconds: float
    portable_seconds: float
    failure: str | None  # what it raised

    @property
    def fault(self) -> str | None:
        if self.failure:
            return f"failed ({self.failure})"
        return None if self.agrees else "gave wrong values"

    @property
    def agrees(self) -> bool:
        return self.error <= self.limit

    @property
    def is_on(self) -> bool:
        return not self.fault and self.seconds < self.portable_seconds


@dataclass(frozen=True)
class Result:
    system: dict[str, str]
    plan: str  # its key
    title: str
    verdicts: tuple[Verdict, ...] = ()
    without_triton: str | None = None  # why only the graph was tried
    failure: str | None = None  # why there are no verdicts

    def failed(self, failure: str) -> "Result":
        return dataclasses.replace(self, failure=failure)

    @property
    def is_worth_keeping(self) -> bool:
        failures = [self.failure or "", *(verdict.failure or "" for verdict in self.verdicts)]
        return not any(map(_PASSING_TROUBLE.search, failures))

    @property
    def veto(self) -> str | None:
        """Why nothing may be on. Any kernel, or the graph, could be the cause of either."""
        if any(each.kind == STEP and not each.agrees for each in self.verdicts):
            return f"on this GPU {STEP} gave wrong values"
        return self.failure

    @property
    def fault(self) -> str | None:
        """What went wrong, in one sentence."""
        if self.veto:
            return f"Using the portable path, since {self.veto}"
        faulty = [verdict for verdict in self.verdicts if verdict.fault]
        if not faulty:
            return None
        others = f" and {len(faulty) - 1} more" if len(faulty) > 1 else ""
        return f"Using the portable path for {faulty[0].kind!r}{others}, since on this GPU it {faulty[0].fault}"

    @property
    def outcome(self) -> str:
        """What is on, in one sentence."""
        if self.veto:
            return f"For {self.title}: {self.veto}"
        kernels = [verdict.is_on for verdict in self.verdicts if verdict.kind != STEP]
        triton = f"Triton was right and faster in {sum(kernels)} of {len(kernels)} kinds of call"
        parts = [self.without_triton or triton]
        parts += [f"CUDA graphs are {'on' if each.is_on else 'off'}" for each in self.verdicts if each.kind == STEP]
        return f"For {self.title}: {'; '.join(parts)}"

    def report(self) -> list[str]:
        if not self.verdicts:
            return [self.outcome]
        lines = [self.outcome, f"{'error':9}{'limit':9}{'µs':>9}{'portable':>10}  {'used':6}kind of call"]
        for each in self.verdicts:
            errors = f"{each.error:<9.1e}{each.limit:<9.1e}"
            times = f"{each.seconds * 1e6:9.0f}{each.portable_seconds * 1e6:10.0f}"
            reason = "" if each.is_on else f": {each.fault or 'not faster'}"
            used = "yes" if each.is_on and not self.veto else "no"
            lines.append(f"{errors}{times}  {used:6}{each.kind}{reason}")
        return lines


def system(device: torch.device) -> dict[str, str]:
    """All that a result depends on, beside the model. It names neither the user nor the machine."""
    described = {
        "fakmodels": f"{_version('fakmodels')}, sources {_hash_of_sources()}",
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": str(torch.__version__),
    }
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        described["CUDA"] = str(torch.version.cuda)
        described["Triton"] = _version("triton", "triton-windows")
        described["GPU"] = f"{torch.cuda.get_device_name(device)}, compute capability {major}.{minor}"
        described["driver"] = next((gpu.driver for gpu in installed_gpus()), "unknown")
    return described


def _version(*distributions: str) -> str:
    found = (each for name in distributions for each in importlib.metadata.distributions(name=name))
    return next((each.version for each in found), "not installed")


def _hash_of_sources() -> str:
    """An edit to a checkout is a new version too."""
    package = Path(__file__).parents[1]
    files = [*Path(ops.__file__).parent.rglob("*.py"), *package.glob("proof/*.py"), *package.glob("verification/*.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(files))).hexdigest()[:12]


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fakmodels" / "proofs"


def _path(result: Result) -> Path:
    system_key = hashlib.sha256(repr(result.system).encode()).hexdigest()[:16]
    return folder() / f"{system_key}-{result.plan}.json"


def write(result: Result) -> None:
    write_json(_path(result), dataclasses.asdict(result))


def read(like: Result) -> Result | None:
    """The kept result for the same system and plan."""
    kept = _read(_path(like))
    return kept if kept and (kept.system, kept.plan) == (like.system, like.plan) else None


def all_kept(system: dict[str, str]) -> list[Result]:
    results = map(_read, sorted(folder().glob("*.json")))
    return [each for each in results if each and each.system == system]


def _read(path: Path) -> Result | None:
    """A damaged file counts as none, so the trial runs again and replaces it."""
    try:
        return validated(Result, read_settings(path), path.name)
    except (OSError, ValueError):
        return None
