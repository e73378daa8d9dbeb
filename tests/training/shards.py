"""A program for `accelerate launch`: many runs of train.py in one group of processes, which is slow to start.

--runs names a JSON list of their flags. Beside each run's folder, each process notes how its memory grew in loading.
"""

import gc
import json
import os
import re
import sys
from pathlib import Path

from fakmodels.cli import main, train_job
from fakmodels.utils.devices import trim_heap


def resident(field):
    """In bytes, with the pages of mapped files."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_growth(action):
    gc.collect()
    trim_heap()  # or the action could hide in what was freed before it
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    result = action()
    return result, resident("VmHWM") - before


def run(flags):
    def measured(*arguments, **options):
        model, peak = peak_growth(lambda: load(*arguments, **options))
        Path(f"{flags[flags.index('--output') + 1]}.peak{os.environ['RANK']}").write_text(str(peak))
        return model

    load = train_job.load
    if sys.platform == "linux":
        train_job.load = measured
    assert main(["train", *flags]) == 0
    train_job.load = load


if __name__ == "__main__":
    leave, train_job.leave_process_group = train_job.leave_process_group, lambda: None
    for each in json.loads(Path(sys.argv[-1]).read_text()):
        run(each)
    leave()
