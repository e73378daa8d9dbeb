"""`python -m benchmarks [SECTION ...]` prints the tables of docs/performance.md. It needs Linux, cc and cmake."""

import dataclasses
import json
import os
import pkgutil
from pathlib import Path

import tyro

from fakmodels.cli.options import cpu_limit

from .harness import HEADER, WORK, Row

SECTIONS = {
    "llama.cpp": "generation.against_llama_cpp",
    "long-context": "generation.long_context",
    "experts": "generation.experts",
    "transformers": "generation.against_transformers",
    "gpt-oss-20b": "generation.whole_gpt_oss",
    "speculation": "serving.speculation",
    "ngrams": "serving.ngrams",
    "clients": "serving.clients",
    "prompts-file": "serving.prompts_file",
    "training": "training.against_peft",
    "large-steps": "training.large_steps",
    "kernels": "kernels.against_torch",
    "quality": "quality.against_gguf",
}


def main(
    sections: tyro.conf.Positional[tuple[str, ...]] = tuple(SECTIONS),
    rounds: int = 3,
    threads: int = cpu_limit(),
    chart: Path | None = None,
) -> None:
    """Run fakmodels and its peers by turns, with equal threads.

    Args:
        sections: Which to run.
        rounds: Turns for each contestant.
        threads: For every contestant.
        chart: Draw the latest speed ratios of every section to this SVG file.
    """
    if unknown := set(sections) - SECTIONS.keys():
        raise SystemExit(f"unknown section {min(unknown)!r}: choose from {', '.join(SECTIONS)}")
    os.environ |= {"OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}  # before torch is imported
    WORK.mkdir(parents=True, exist_ok=True)
    for section in sections:
        print(f"\n### {section}\n\n{HEADER}", flush=True)
        rows = []
        for row in pkgutil.resolve_name(f"benchmarks.{SECTIONS[section]}")(rounds):
            print(row, flush=True)
            rows.append(dataclasses.asdict(row))
        (WORK / f"{section}.json").write_text(json.dumps(rows))
    if chart:
        results = [WORK / f"{section}.json" for section in SECTIONS]
        _draw([Row(**row) for path in results if path.exists() for row in json.loads(path.read_text())], chart)


def _draw(rows: list[Row], path: Path) -> None:
    import matplotlib.pyplot as plt

    rows = [row for row in rows if row.unit == "tokens/s" and row.peer_name.startswith(("llama.cpp", "transformers"))]
    plt.rcParams |= {"svg.fonttype": "none", "font.size": 8, "axes.spines.top": False, "axes.spines.right": False}
    _, axes = plt.subplots(figsize=(8, 0.22 * len(rows) + 0.8), layout="constrained")
    labels, ratios = [f"{row.case}, against {row.peer_name}" for row in rows], [row.ratio for row in rows]
    bars = axes.barh(labels, ratios, color=["#3a7ca5" if ratio >= 1 else "#c8553d" for ratio in ratios])
    axes.bar_label(bars, fmt="%.2f", padding=2)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="tokens/s, as a ratio to the peer", ylim=(len(rows) - 0.4, -0.6))
    plt.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    tyro.cli(main)
