"""Compiling a grammar's rules in a child process first, to learn whether it is safe to compile them here.

llguidance recurses through a schema and multiplies out its unions. A few kilobytes can overflow its stack or fill the
memory, and either ends the process without an exception. No count of keywords foresees every such schema, so a child
meets it first, under the limits below. This file is also that child's program, and imports nothing of the package.
"""

import contextlib
import functools
import json
import subprocess
import sys
import threading

STACK_BYTES = 2**20  # less than any thread of the parent has
MEMORY_BYTES = 256 * 2**20
PROCESSOR_SECONDS = 2
_WALL_SECONDS = 30  # for Windows, which limits neither memory nor processor time


@functools.lru_cache(maxsize=32)
def first_failure(*rules: str) -> tuple[int, str] | None:
    """The index of the first rule that cannot be compiled, and why."""
    command = [sys.executable, "-P", __file__]
    try:
        child = subprocess.run(command, input=json.dumps(rules).encode(), capture_output=True, timeout=_WALL_SECONDS)
    except subprocess.TimeoutExpired:
        return 0, f"it takes more than {_WALL_SECONDS} seconds to compile"
    if not child.stdout:
        raise RuntimeError(f"cannot start a process to compile a schema: {child.stderr.decode(errors='replace')}")
    errors = [json.loads(line) for line in child.stdout.splitlines()[1:]]
    if len(errors) < len(rules):  # the child died on the next one
        limits = f"{PROCESSOR_SECONDS} seconds, {MEMORY_BYTES >> 20} MiB of memory or {STACK_BYTES >> 20} MiB of stack"
        errors.append(f"it is too complex, and compiling it passes the limit of {limits}")
    return next(((index, error) for index, error in enumerate(errors) if error), None)


def _compile_each(rules: list[str]) -> None:
    """Print a line to show that all is ready, and then one with each rule's error, which is empty if there is none."""
    import llguidance

    vocabulary = llguidance.LLTokenizer("byte")
    limits = llguidance.LLParserLimits(verbose_errors=False)
    print("ready", flush=True)
    for rule in rules:
        matcher = llguidance.LLMatcher(vocabulary, f"start: {rule}", log_level=0, limits=limits)
        print(json.dumps(matcher.get_error()), flush=True)


def _limit_this_process() -> None:
    threading.stack_size(STACK_BYTES)
    if sys.platform != "win32":
        import resource

        limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_CPU: PROCESSOR_SECONDS, resource.RLIMIT_DATA: MEMORY_BYTES}
        for kind, limit in limits.items():
            with contextlib.suppress(ValueError):  # a lower one holds already, or macOS does not take it
                resource.setrlimit(kind, (limit, limit))


if __name__ == "__main__":
    _limit_this_process()
    threading.Thread(target=_compile_each, args=[json.load(sys.stdin)]).start()
