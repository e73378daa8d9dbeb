"""Generating and fine-tuning on a GPU, beside transformers and PEFT.

Weights are random, so nothing is downloaded. Each side of each model runs in a process of its own. Ours go first, and
the peers share the time that is left. Whatever fails or runs out of time is listed as such.
"""

import argparse
import gc
import importlib
import json
import subprocess
import sys
import time
from typing import Any

import torch

from fakmodels.utils.devices import choose_device

from .tasks import TABLES, Case

Result = dict[str, Any]


def measure(side: str, case: Case, device: torch.device, shrink: int) -> None:
    """Print each result as a line of JSON, as soon as it is known."""
    rates = importlib.import_module(f"{__package__}.{side}").rates
    is_cuda = device.type == "cuda"
    for task in case.tasks:
        gc.collect()
        if is_cuda:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)
        try:
            for runner, rate in rates(case, task, device, shrink):
                peak = torch.cuda.max_memory_allocated(device) if is_cuda else None
                print(json.dumps({"task": task.label, "runner": runner, "rate": rate, "peak": peak}), flush=True)
        except Exception as error:  # one failure must not cost the other figures
            cause = f"{type(error).__name__}: {error}".splitlines()[0][:100]
            print(json.dumps({"task": task.label, "runner": side, "error": cause}), flush=True)


def run_side(side: str, index: int, limit: float) -> list[Result]:
    command = [sys.executable, "-m", __package__, *sys.argv[1:], "--side", side, "--case", str(index)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.communicate(timeout=max(limit, 0))[0]
            failure = process.returncode and f"exit status {process.returncode}"
        except subprocess.TimeoutExpired:
            process.kill()
            output = process.communicate()[0]
            failure = "out of time: raise --minutes"
    results = [json.loads(line) for line in output.splitlines() if line.startswith('{"task"')]
    if failure:
        results.append({"task": "the rest", "runner": side, "error": failure})
    return results


def report(case: Case, ours: list[Result], peers: list[Result]) -> None:
    order = [*(task.label for task in case.tasks), "the rest"]
    for result in sorted(ours + peers, key=lambda result: order.index(result["task"])):
        cells = [result.get("error", ""), "", ""]
        if "rate" in result:
            best = max((peer.get("rate", 0) for peer in peers if peer["task"] == result["task"]), default=0)
            peak = f"{result['peak'] / 2**30:.1f}" if result["peak"] else ""
            cells = [f"{result['rate']:,.1f}", f"{result['rate'] / best:.2f}x" if best else "", peak]
        weights = case.format if result in ours else "bf16"
        print("|", " | ".join([f"{case.model}, {weights}", result["task"], result["runner"], *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", default="generation", choices=TABLES)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--minutes", type=float, default=4.8, help="the limit for the whole run")
    parser.add_argument("--model", help="a config in place of the table's models, which gets the first one's tasks")
    parser.add_argument("--shrink", type=int, default=1, help="divides every length, for a quick trial")
    parser.add_argument("--side", choices=["ours", "peers"], help=argparse.SUPPRESS)
    parser.add_argument("--case", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    cases = TABLES[options.table]
    if options.model:
        cases = [cases[0]._replace(model=options.model)]
    try:
        device = choose_device(options.device)
    except ValueError as error:
        parser.error(str(error))
    if options.side:
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        return measure(options.side, cases[options.case], device, options.shrink)

    end = time.monotonic() + 60 * options.minutes
    ours = [run_side("ours", index, end - time.monotonic()) for index in range(len(cases))]
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{card}, torch {torch.__version__}\n")
    print("| Model | Task | Runner | Tokens/s | To the best peer | Peak GiB |\n" + "|---" * 6 + "|")
    for index, case in enumerate(cases):
        report(case, ours[index], run_side("peers", index, (end - time.monotonic()) / (len(cases) - index)))


if __name__ == "__main__":
    main()
