"""Running contestants by turns, and the rows that come of it."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

WORK = Path(os.environ.get("FAKMODELS_BENCHMARKS", "~/.cache/fakmodels-benchmarks")).expanduser()
Figures = dict[str, float]
Samples = dict[str, list[float]]


@dataclass
class Row:
    case: str
    unit: str
    ours: list[float]
    peer_name: str = ""
    peer: list[float] = field(default_factory=list)
    note: str = ""

    @property
    def ratio(self) -> float:
        return statistics.median(self.ours) / statistics.median(self.peer)

    def __str__(self) -> str:
        return f"{self.without_note()} {self.note} |"

    def without_note(self) -> str:
        peer = f"{_spread(self.peer)}, {self.peer_name} | **{self.ratio:.2f}**" if self.peer else " | "
        return f"| {self.case}, {self.unit} | {_spread(self.ours)} | {peer} |"


HEADER = "| Case | fakmodels | Peer | Ratio | Note |\n|---|---|---|---|---|"


def _spread(samples: list[float]) -> str:
    def number(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    middle = number(statistics.median(samples))
    return f"{middle} ({number(min(samples))}–{number(max(samples))})" if len(samples) > 1 else middle


def seconds(work: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def threads() -> int:
    return int(os.environ["OMP_NUM_THREADS"])


def hold_to_avx2() -> None:
    """Keep every contestant to AVX2, whatever the processor has. Call it before torch is imported."""
    os.environ["FAKMODELS_CPU_BUILD"] = "avx2"
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"
    os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    os.environ["MKL_ENABLE_INSTRUCTIONS"] = "AVX2"


def held_to_avx2() -> bool:
    return os.environ.get("FAKMODELS_CPU_BUILD") == "avx2"


def has_bfloat16() -> bool:
    return not held_to_avx2() and "bf16" in Path("/proc/cpuinfo").read_text()


def peak_mib() -> float:
    """This process's peak resident memory, mapped pages included."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def by_turns(rounds: int, contestants: Mapping[str, Callable[[], Figures]]) -> dict[str, Samples]:
    samples: dict[str, Samples] = {name: defaultdict(list) for name in contestants}
    for _ in range(rounds):
        for name, contestant in contestants.items():
            figures = contestant()
            print(f"  {name}: {figures}", file=sys.stderr)
            for key, value in figures.items():
                samples[name][key].append(value)
    return samples


def limits() -> Figures:
    """The machine's read bandwidth in bytes/s, and its float32 operations/s."""
    program = WORK / ("machine-avx2" if held_to_avx2() else "machine")
    if not program.exists():
        source = Path(__file__).with_name("machine.c")
        processor = "-march=haswell" if held_to_avx2() else "-march=native"
        subprocess.run(["cc", "-O2", processor, "-ffp-contract=fast", "-fopenmp", source, "-o", program], check=True)
    return json.loads(subprocess.check_output([program]))


def share(rate: float, limit: list[float], what: str) -> str:
    typical = statistics.median(limit)
    return f"{rate / typical:.0%} of {typical / 1e9:.0f} {what}"
