"""`python -m benchmarks [SECTION ...]` measures the tables of docs/performance.md. It needs Linux, cc and cmake."""

import dataclasses
import inspect
import json
import os
import pkgutil
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import tyro

from fakmodels.cli.options import cpu_limit

from . import page
from .harness import HEADER, WORK, Row, held_to_avx2, hold_to_avx2

SECTIONS = {
    "prefill": "generation.prefill",
    "decode": "generation.decode",
    "steps": "generation.steps",
    "lora": "training.lora",
    "lora-checkpointed": "training.checkpointed_lora",
    "full": "training.full",
    "gpt-oss-decode": "generation.gpt_oss_decode",
    "gpt-oss-prefill": "generation.gpt_oss_prefill",
    "release-decode": "generation.decode_against_release",
    "release-lora": "training.lora_against_release",
    "release-prefill": "generation.prefill_against_release",
    "release-engine": "release_engine.against_release",
    "host": "host.step_time",
    "adapters": "adapters.mixed_step",
    "long-context": "generation.long_context",
    "experts": "generation.experts",
    "transformers": "generation.against_transformers",
    "speculation": "serving.speculation",
    "ngrams": "serving.ngrams",
    "clients": "serving.clients",
    "prompts-file": "serving.prompts_file",
    "large-steps": "training.large_steps",
    "dpo": "objectives.dpo",
    "grpo": "objectives.grpo",
    "distill": "objectives.distill",
    "distill-answers": "objectives.distill_answers",
    "wrapped-sft": "objectives.wrapped_sft",
    "portable": "portable.decode",
    "gguf": "gguf_files.against_llama_cpp",
    "imported": "imported.decode",
    "kernels": "kernels.against_torch",
    "quality": "quality.against_gguf",
    "q4_k_m": "quality.plain",
    "calibrated": "quality.calibrated",
    "qwen3.5-decode": "qwen_and_gemma.qwen_decode",
    "qwen3.5-prefill": "qwen_and_gemma.qwen_prefill",
    "qwen3.5-lora": "qwen_and_gemma.qwen_lora",
    "gemma4-decode": "qwen_and_gemma.gemma_decode",
    "gemma4-prefill": "qwen_and_gemma.gemma_prefill",
    "delta-rule": "qwen_and_gemma.delta_rule",
}
ON_THE_PAGE = tuple(name for name in page.sections_of(page.PAGE.read_text(encoding="utf-8")) if name in SECTIONS)


Sections = Annotated[tuple[str, ...], tyro.conf.arg(help=f"Any of {', '.join(SECTIONS)}.")]


def main(
    sections: tyro.conf.Positional[Sections] = ON_THE_PAGE,
    rounds: int = 3,
    threads: int = cpu_limit(),
    models: tuple[str, ...] | None = None,
    formats: tuple[str, ...] | None = None,
    tokens: int | None = None,
    avx2: bool = False,
    write: bool = False,
    chart: Path | None = None,
) -> None:
    """Run fakmodels and its peers by turns, with equal threads.

    Args:
        rounds: Turns for each contestant, after one to warm up. Decoding gets twice as many.
        threads: For every contestant.
        models: In place of a section's own, such as qwen3-0.6b, smollm2-135m or smollm2-1.7b.
        formats: Of bf16, int8 and int4, for the sections that generate.
        tokens: In a prompt or a training step, in place of 512. For the serving sections, in a reply.
        avx2: Hold our kernels, torch and llama.cpp to AVX2. llama.cpp is built a second time for that.
        write: Rewrite the tables and the chart in docs/ from the latest rows.
        chart: Draw the latest speed ratios of every section to this SVG file.
    """
    unknown = set(sections) - SECTIONS.keys()
    if unknown:
        raise SystemExit(f"unknown section {min(unknown)!r}: choose from {', '.join(SECTIONS)}")
    os.environ |= {"OMP_NUM_THREADS": str(threads), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}  # before torch is imported
    if avx2:
        hold_to_avx2()
    WORK.mkdir(parents=True, exist_ok=True)
    failed = []
    for section in sections:
        try:
            _run(section, rounds, {"models": models, "formats": formats, "tokens": tokens})
        except ChildProcessError as error:  # out of memory, say: that must not cost the other sections
            print(f"\n{section} stopped: {error}", flush=True)
            failed.append(section)
    if write:
        page.PAGE.write_text(page.with_tables(page.PAGE.read_text(encoding="utf-8"), _latest), encoding="utf-8")
        _draw(ON_THE_PAGE, page.CHART)
    if chart:
        _draw(SECTIONS, chart)
    if failed:
        raise SystemExit(f"these sections did not finish: {', '.join(failed)}")


def _run(section: str, rounds: int, choices: dict[str, Any]) -> None:
    """A section is a function of the rounds and of those choices that apply to it, and yields rows."""
    function = pkgutil.resolve_name(f"benchmarks.{SECTIONS[section]}")
    parameters = inspect.signature(function).parameters
    chosen = {name: value for name, value in choices.items() if value is not None and name in parameters}
    started = time.monotonic()
    print(f"\n### {section}\n\n{HEADER}", flush=True)
    for row in function(rounds, **chosen):
        print(row, flush=True)
        _keep(section, row)
    print(f"  {section} took {time.monotonic() - started:.0f} s", file=sys.stderr)


def _results_path(section: str) -> Path:
    return WORK / (f"{section}-avx2.json" if held_to_avx2() else f"{section}.json")


def _latest(section: str) -> list[Row]:
    path = _results_path(section)
    return [Row(**fields) for fields in json.loads(path.read_text())] if path.exists() else []


def _keep(section: str, row: Row) -> None:
    """A row that is run again replaces the earlier one, and leaves the rest of its section."""
    rows = {(each.case, each.peer_name): each for each in [*_latest(section), row]}
    _results_path(section).write_text(json.dumps([dataclasses.asdict(each) for each in rows.values()]))


def _draw(sections: Iterable[str], path: Path) -> None:
    page.draw(page.speed_ratios([row for section in sections for row in _latest(section)]), path)


if __name__ == "__main__":
    tyro.cli(main)
