"""Running contestants by turns, each in a fresh process, and the rows that come of it."""

import json
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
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
        peer = f"{_spread(self.peer)}, {self.peer_name} | **{self.ratio:.2f}**" if self.peer else " | "
        return f"| {self.case} | {self.unit} | {_spread(self.ours)} | {peer} | {self.note} |"


HEADER = "| Case | Unit | fakmodels | Peer | Ratio | Note |\n|---|---|---|---|---|---|"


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


def fresh(function: Callable[..., Figures], *arguments: Any) -> Figures:
    """The function's figures from a new process, and that process's peak resident MiB, mapped pages included."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def _with_peak(function: Callable[..., Figures], *arguments: Any) -> Figures:
    figures = function(*arguments)
    return {"peak": peak_mib()} | figures


def peak_mib() -> float:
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
    program, source = WORK / "machine", Path(__file__).with_name("machine.c")
    if not program.exists():
        subprocess.run(
            ["cc", "-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", source, "-o", program], check=True
        )
    return json.loads(subprocess.check_output([program]))


def share(rate: float, limit: list[float], what: str) -> str:
    typical = statistics.median(limit)
    return f"{rate / typical:.0%} of {typical / 1e9:.0f} {what}"
