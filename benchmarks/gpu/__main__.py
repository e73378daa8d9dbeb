"""Generating and fine-tuning on a GPU, beside transformers and PEFT.

Weights are random, so nothing is downloaded. Each side of each model has a process of its own. They all compile their
kernels at once, and are then timed one after another. Whatever fails or runs out of time is listed as such.
"""

import argparse
import gc
import importlib
import json
import subprocess
import sys
import threading
from typing import Any

import torch

from fakmodels.utils.devices import choose_device

from .tasks import TABLES, Case, for_peers

Result = dict[str, Any]
_READY = "ready\n"


def measure(side: str, case: Case, device: torch.device, shrink: int) -> None:
    """Warm up, wait for a line, and print each result as a line of JSON."""
    module = importlib.import_module(f"{__package__}.{side}")

    def run(task: Any, is_warm_up: bool) -> Result:
        try:
            return module.measure(case, task, device, shrink, is_warm_up)
        except Exception as error:  # one failure must not cost the other figures
            return {"runner": side, "error": f"{type(error).__name__}: {error}".splitlines()[0][:100]}
        finally:
            gc.collect()
            torch.cuda.empty_cache()

    for task in case.tasks:
        run(task, is_warm_up=True)
    print(_READY, end="", flush=True)
    input()
    for task in case.tasks:
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        result = run(task, is_warm_up=False)
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
        print(json.dumps({"task": task.label, "peak": peak, **result}), flush=True)


def results_of(jobs: list[tuple[str, Case]], seconds: float) -> list[dict[str, Result]]:
    """For each job, by task."""
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", __package__, *sys.argv[1:], "--job"]
    processes = [subprocess.Popen([*command, str(index)], **pipes) for index in range(len(jobs))]
    limit = threading.Timer(seconds, lambda: [process.kill() for process in processes])
    limit.start()
    try:
        for process in processes:
            while process.stdout.readline() not in (_READY, ""):
                pass
        outputs = [process.communicate("go\n")[0].splitlines() for process in processes]
    finally:
        limit.cancel()
    results = [[json.loads(line) for line in lines if line.startswith('{"task"')] for lines in outputs]
    return [{result["task"]: result for result in each} for each in results]


def cells(result: Result | None) -> list[str]:
    """Its rate and its peak."""
    if result is None or "error" in result:
        return [result["error"] if result else "it ended early, or ran out of time", ""]
    return [f"{result['rate']:,.1f}", f"{result['peak'] / 2**30:.1f}"]


def report(case: Case, ours: dict[str, Result], peers: dict[str, Result]) -> None:
    for task in case.tasks:
        our, their = ours.get(task.label), peers.get(task.label)
        peer = [their["runner"], *cells(their)] if their else ["", "", ""]
        ratio = f"{our['rate'] / their['rate']:.2f}" if our and their and "rate" in our and "rate" in their else ""
        print("|", " | ".join([f"{case.model}, {case.format}", task.label, *cells(our), *peer, ratio]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", default="generation", choices=[*TABLES, "all"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--minutes", type=float, default=10, help="the limit for the whole run")
    parser.add_argument("--model", help="a config in place of the table's models, which gets the first one's tasks")
    parser.add_argument("--shrink", type=int, default=1, help="divides every length, for a quick trial")
    parser.add_argument("--job", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    cases = [case for name, table in TABLES.items() if options.table in (name, "all") for case in table]
    if options.model:
        cases = [cases[0]._replace(model=options.model)]
    try:
        device = choose_device(options.device)
    except ValueError as error:
        parser.error(str(error))
    peer_cases = for_peers(cases)
    # The peers go first, since they hold their compiled models until then.
    jobs = [*(("peers", case) for case in peer_cases), *(("ours", case) for case in cases)]
    if options.job is not None:
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        return measure(*jobs[options.job], device, options.shrink)

    results = results_of(jobs, 60 * options.minutes)
    peers: dict[str, dict[str, Result]] = {case.model: {} for case in cases}
    for case, found in zip(peer_cases, results, strict=False):
        peers[case.model] |= found
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{card}, torch {torch.__version__}\n")
    print("| Model | Task | Tokens/s | Peak GiB | Peer, in bf16 | Tokens/s | Peak GiB | Ratio |\n" + "|---" * 8 + "|")
    for case, ours in zip(cases, results[len(peer_cases) :], strict=True):
        report(case, ours, peers[case.model])


if __name__ == "__main__":
    main()
