"""A pytest plugin that sends every C launch to the driver named by KERNEL_DRIVER, and lists them in KERNEL_REPORT."""

import ctypes
import json
import os
import shlex
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from fakmodels.ops.backends.cpu.launch import Kernels

MOST_BYTES = 2**23
launched = {}  # for each kernel, the formats that it was given


def formats_in(arguments):
    for name, value in arguments.items():
        if isinstance(value, dict):
            yield from formats_in(value)
        elif name == "format":
            yield value


def pytest_configure():
    command = shlex.split(os.environ["KERNEL_DRIVER"])
    driver = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    unlisted_launch = Kernels.launch

    def launch(kernels, name, /, **arguments):
        unlisted_launch(kernels, name, **arguments)
        launched.setdefault(name, set()).update(formats_in(arguments))

    def submit(_, name, arguments):
        tensors = [value for value in arguments if isinstance(value, torch.Tensor) and value.data_ptr()]
        buffers = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}
        if sum(buffers.values()) > MOST_BYTES:
            pytest.skip("too large to send to the driver")
        counts = torch.get_num_threads(), len(buffers), len(arguments)
        message = [struct.pack("64sqqq", f"{name}_kernel".encode(), *counts)]
        message += [struct.pack("q", size) + ctypes.string_at(address, size) for address, size in buffers.items()]
        for value in arguments:
            if isinstance(value, torch.Tensor) and value.data_ptr():
                base = value.untyped_storage().data_ptr()
                message.append(struct.pack("qq", list(buffers).index(base), value.data_ptr() - base))
            elif isinstance(value, torch.Tensor):
                message.append(struct.pack("qq", -1, 0))
            else:
                message.append(struct.pack("qd" if isinstance(value, float) else "qq", -1, value or 0))
        driver.stdin.write(b"".join(message))
        driver.stdin.flush()
        results = [driver.stdout.read(size) for size in buffers.values()]
        if driver.stdout.read(1) != b".":
            pytest.exit(f"the driver died in {name}", returncode=1)
        for address, result in zip(buffers, results, strict=True):
            ctypes.memmove(address, result, len(result))

    Kernels.launch = launch
    Kernels.submit = submit
    if os.environ["KERNEL_BUILD"] == "avx2":  # it emulates the products of bfloat16 pairs, so any machine tests those
        Kernels.has_bf16 = True


def pytest_sessionfinish():
    Path(os.environ["KERNEL_REPORT"]).write_text(json.dumps(launched, default=sorted))
