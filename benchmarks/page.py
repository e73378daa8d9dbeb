"""The tables and the chart of docs/performance.md. A table stands between `<!-- NAME -->` and `<!-- end -->`."""

import re
from pathlib import Path

from .harness import HEADER, Row

PAGE = Path(__file__).parents[1] / "docs/performance.md"
CHART = PAGE.with_suffix(".svg")
_TABLE = re.compile(r"<!-- (?P<name>\S+) -->\n.*?<!-- end -->", re.DOTALL)
_SPEED_ROW = re.compile(
    r"^\| (?P<case>[^|]+) \| (?:tokens/s|steps/h) \|[^|]+\| [^|]+?, (?P<peer>llama\.cpp|transformers|PEFT|TRL)[^|]*"
    r"\| \*\*(?P<ratio>[\d.]+)\*\* \|",
    re.MULTILINE,
)


def table(rows: list[Row]) -> str:
    return "\n".join([HEADER, *map(str, rows)])


def table_names(text: str) -> list[str]:
    return [match["name"] for match in _TABLE.finditer(text)]


def with_table(text: str, name: str, rows: list[Row], caption: str) -> str:
    """The page with the table of that name replaced, if it has one."""
    written = f"<!-- {name} -->\n{table(rows)}\n\n*{caption}*\n<!-- end -->"
    return _TABLE.sub(lambda match: written if match["name"] == name else match[0], text)


def speed_ratios(text: str) -> dict[str, float]:
    """Of the tables in this text. Where a peer was run in several ways, its fastest counts."""
    ratios: dict[str, float] = {}
    for match in _SPEED_ROW.finditer(text):
        label = f"{match['case']}, against {match['peer']}"
        ratio = float(match["ratio"])
        ratios[label] = min(ratio, ratios.get(label, ratio))
    return ratios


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
