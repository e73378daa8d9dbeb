"""Stand-ins for Triton's kernels, CUDA graphs and the clock, with which a CPU has every outcome of a trial.

As `python -m tests.devices.pretend_gpu FAULT FOLDER` this is a trial's child process, with that fault in its RoPE.
"""

import os
import sys
from collections import Counter
from pathlib import Path

import torch
from fakmodels.ops.backends.capture.graph import Graphed
from fakmodels.ops.backends.triton.proved import Proved

from fakmodels import ops
from fakmodels.verification import comparing, measures, trial
from fakmodels.verification.comparing import Comparing


class PretendGpu:
    """Each kernel is the portable primitive at half its time, and a graph halves the time of all that is in it."""

    def __init__(self, patch):
        self.now = 0.0
        self.faults = {}  # by the start of a label: a function of the right result and the arguments
        self.slow = ()  # starts of labels
        self.slow_to_launch = ()  # the same, but only outside a graph
        self.graph_time = 0.5
        self.graph_fault = lambda step: step
        self.kernel_calls = Counter()  # outside trials
        self.replays = 0
        self._in_graph = False
        add = ops.backends.Backend.add
        patch(ops.backends.Backend, "add", lambda *arguments: self._spend(100) or add(*arguments))
        patch(measures, "seconds", self._seconds)
        patch(comparing, "_CALLS_PER_GRAPH", 1)
        patch(ops.backends, "why_no_triton", lambda device: None)
        patch(Graphed, "graph", lambda backend, step: self._capture(step))
        for backend in (Comparing, Proved):
            patch(backend, "run", self._with_pretend_kernels(backend.run))

    def _seconds(self, work, *_):
        start = self.now
        work()
        return self.now - start

    def _spend(self, seconds):
        self.now += seconds * (self.graph_time if self._in_graph else 1)

    def _with_pretend_kernels(self, run):
        def pretend(backend, label, _, portable, *arguments, **options):
            def timed_portable(*arguments, **options):
                self._spend(2)
                return portable(*arguments, **options)

            def kernel(*arguments, **options):
                is_slow = label.startswith(self.slow) or (label.startswith(self.slow_to_launch) and not self._in_graph)
                self._spend(3 if is_slow else 1)
                self.kernel_calls[label] += isinstance(backend, Proved)
                result = portable(*arguments, **options)
                fault = next((fault for start, fault in self.faults.items() if label.startswith(start)), None)
                return fault(result, *arguments) if fault else result

            return run(backend, label, kernel, timed_portable, *arguments, **options)

        return pretend

    def _capture(self, step):
        step = self.graph_fault(step)

        def replay():
            self.replays += 1
            self._in_graph = True
            try:
                return step()
            finally:
                self._in_graph = False

        return replay

    def used(self, start):
        return sum(count for label, count in self.kernel_calls.items() if label.startswith(start))


FAULTS = {"none": lambda result, *_: result, "exit": lambda *_: os._exit(7)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    PretendGpu(setattr).faults["RoPE"] = FAULTS[sys.argv[1]]
    trial.main(Path(sys.argv[2]))
