"""The tables and the chart of docs/performance.md. A table stands between `<!-- SECTION ... -->` and `<!-- end -->`."""

import re
from collections.abc import Callable
from pathlib import Path

from .harness import Row

PAGE = Path(__file__).parents[1] / "docs/performance.md"
CHART = PAGE.with_suffix(".svg")
_HEADER = "| Case | fakmodels | Peer | Ratio |\n|---|---|---|---|"
_TABLE = re.compile(r"<!-- (?P<sections>[^>]+) -->\n.*?<!-- end -->", re.DOTALL)
_OUTSIDE_PEERS = "llama", "transformers", "PEFT", "TRL"
_RATES = "tokens/s", "steps/h"


def sections_of(text: str) -> list[str]:
    return [section for match in _TABLE.finditer(text) for section in match["sections"].split()]


def with_tables(text: str, rows_of: Callable[[str], list[Row]]) -> str:
    """The page with new rows in each table whose sections all have some."""

    def rewritten(match: re.Match[str]) -> str:
        sections = [rows_of(section) for section in match["sections"].split()]
        if not all(sections):
            return match[0]
        lines = [row.without_note() for rows in sections for row in _against_the_best(rows)]
        return "\n".join([f"<!-- {match['sections']} -->", _HEADER, *lines, "<!-- end -->"])

    return _TABLE.sub(rewritten, text)


def _against_the_best(rows: list[Row]) -> list[Row]:
    """Where a peer was run in several ways, the one that does best counts."""
    cases: dict[str, list[Row]] = {}
    for row in rows:
        if row.peer:
            cases.setdefault(row.case, []).append(row)
    best = []
    for ways in cases.values():
        ways = [row for row in ways if row.peer_name.startswith(_OUTSIDE_PEERS)] or ways
        hardest = min if ways[0].unit in _RATES else max
        best.append(hardest(ways, key=lambda row: row.ratio))
    return best


def speed_ratios(rows: list[Row]) -> dict[str, float]:
    rates = [row for row in rows if row.unit in _RATES and row.peer_name.startswith(_OUTSIDE_PEERS)]
    return {f"{row.case}, against {row.peer_name}": row.ratio for row in _against_the_best(rates)}


def draw(ratios: dict[str, float], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"font.size": 8, "axes.spines.top": False, "axes.spines.right": False}
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "fakmodels"}  # the same figures give the same file
    _, axes = plt.subplots(figsize=(9, 0.2 * len(ratios) + 0.8), layout="constrained")
    colors = ["#3a7ca5" if ratio >= 1 else "#c8553d" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), list(ratios.values()), color=colors)
    axes.bar_label(bars, fmt="%.2f", padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed as a ratio to the peer; above 1, fakmodels is faster", ylim=(len(ratios) - 0.4, -0.6))
    plt.savefig(path, metadata={"Date": None, "Creator": None})
