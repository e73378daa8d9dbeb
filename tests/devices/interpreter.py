"""Running the kernels in Triton's interpreter, which is made quicker with no change to what it computes."""

import dataclasses
import functools

import pytest
import torch


@functools.cache
def quicken():
    """It patches `triton.language` again at every call of a helper. Once per launch and module is enough.

    It also repeats every 32-bit sum and product in 64 bits, for an assertion that it then never makes.
    """
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    assert not builder.options.debug
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def fresh_launch(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, fresh_launch


def guarded_backend(device):
    """One that has checked nothing yet, as a GPU's default is at first."""
    from fakmodels.ops.backends.triton.backend import Triton

    if device.type == "mps":
        pytest.skip("Triton does not run on MPS")
    quicken()
    return Triton(torch.empty(0, device=device).device, is_guarded=True)
