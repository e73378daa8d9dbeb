"""The guard between a GPU's fast paths and a wrong answer.

A kernel can be right in Triton's interpreter and wrong once it is compiled for a card. So before each variant of a
kernel first serves a call, it and the portable primitive both run on scratch inputs of the call's widths. If they
differ, or the kernel raises, that is said once and the portable primitive serves that variant from then on. Nothing is
timed, and nothing outlives the process.
"""

import logging
import math
from collections.abc import Callable, Hashable, Iterator
from contextvars import Context
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
_ROUNDINGS = 4  # that a row may be off by: each side rounds a few times, and adds in its own order
_FINEST_ROUNDING = 2**-10  # TF32's, which a user may have allowed for torch's float32 matmuls
_NEGLIGIBLE = 0.01  # the size of a row that holds only what is left of terms near 1 which cancel


class Draw:
    """Makes scratch tensors: the same ones each time, and without touching torch's own seed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def like(self, x: Any, *leading: int) -> Any:
        """Normal values in x's dtype, layout and shape, but for these sizes of its first axes. None stays None."""
        if x is None:
            return None
        shape = *leading, *x.shape[len(leading) :]
        empty = torch.empty_permuted(shape, x.dim_order(), dtype=x.dtype, device=self.device)
        return empty.normal_(generator=self._generator)

    def indices(self, size: int, *shape: int) -> Tensor:
        return torch.randint(size, shape, generator=self._generator, device=self.device)

    def arange(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self.device)


class Guard:
    """Knows which variants have been checked on one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.faults: dict[str, str] = {}  # the notice that was given for each cause
        self._is_sound: dict[Hashable, bool] = {}  # by kernel and variant

    def run(
        self,
        kernel: Callable[..., T],
        portable: Callable[..., T],
        scratch: Callable[..., tuple[Any, ...]],
        variant: Hashable,
        *arguments: Any,
    ) -> T:
        """`kernel(*arguments)` if this variant of it is sound, or else `portable(*arguments)`.

        `variant` holds whatever selects the kernel's code, such as widths, dtypes and tiles, and no count of rows.
        `scratch(draw, *arguments)` makes arguments of the same variant, which either side may write to.
        """
        key = kernel, variant
        is_sound = self._is_sound.get(key)
        if is_sound is None and not self._is_capturing():
            # An empty context, so that the portable side does not take itself for a part of a graph's warm-up.
            is_sound = self._is_sound[key] = Context().run(self._check, kernel, portable, scratch, arguments)
        if is_sound:
            try:
                return kernel(*arguments)
            except Exception as error:  # another alignment compiles anew, which fails before anything is written
                self._note_failure(portable, error)
                self._is_sound[key] = False
        return portable(*arguments)

    def note(self, cause: str, notice: str) -> None:
        """Give a notice, unless one has been given for this cause."""
        if cause not in self.faults:
            self.faults[cause] = notice
            logging.getLogger("fakmodels").warning("%s", notice)

    @torch.no_grad()
    def _check(
        self, kernel: Callable[..., T], portable: Callable[..., T], scratch: Callable[..., Any], arguments: Any
    ) -> bool:
        ours, theirs = (scratch(Draw(self.device), *arguments) for _ in range(2))
        expected = portable(*theirs)
        try:
            actual = kernel(*ours)
        except Exception as error:
            self._note_failure(portable, error)
            return False
        # The arguments count too: some are written to, and the rest must not be.
        problem = mismatch((actual, ours), (expected, theirs))
        if problem:
            name = _name(portable)
            self.note(name, f"Triton's {name} {problem} on {self.device}: using the portable path where it does.")
        return not problem

    def _note_failure(self, portable: Callable[..., Any], error: Exception) -> None:
        if isinstance(error, torch.OutOfMemoryError):  # which is no fault of the kernel
            raise error
        cause = summary(error)
        self.note(cause, f"Triton's {_name(portable)} failed ({cause}): using the portable path for all that fail so.")

    def _is_capturing(self) -> bool:
        """A comparison waits for the device, which a capture forbids. Our own captures follow a warm-up."""
        return self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def mismatch(actual: Any, expected: Any) -> str | None:
    """How two results differ by more than rounding, if they do. Each is a tensor, or nested tuples with tensors."""
    ours = list(_tensors(actual))
    theirs = list(_tensors(expected))
    if [x.shape for x in ours] != [x.shape for x in theirs]:
        return "gives the wrong shapes"
    roundings = [torch.finfo(x.dtype).eps for x in ours + theirs if x.is_floating_point()]
    limit = _ROUNDINGS * max([_FINEST_ROUNDING, *roundings])
    errors = [_worst_error(x, y) for x, y in zip(ours, theirs, strict=True) if x is not y and x.numel()]
    worst = max(errors, default=0.0)
    return f"gives wrong values (off by {worst:.1%}, where rounding explains {limit:.1%})" if worst > limit else None


def _worst_error(actual: Tensor, expected: Tensor) -> float:
    """In float32, and by rows, so that one wrong row among many shows. A small row is measured by the others' size."""
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    expected = expected.float()
    errors = (actual.float() - expected).masked_fill_(~expected.isfinite(), 0).norm(dim=-1)
    sizes = expected.nan_to_num(0, 0, 0).norm(dim=-1)
    sizes = sizes.clamp(min=sizes.square().mean().sqrt() + _NEGLIGIBLE)
    return (errors / sizes).nan_to_num(math.inf, math.inf).max().item()


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _tensors(part)


def _name(primitive: Callable[..., Any]) -> str:
    return primitive.__name__.lstrip("_")


def summary(error: BaseException) -> str:
    """An error's first cause, in one short line. Triton's compiler begins its own text with a place in the source."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    first_line, _, _ = text.strip().partition("\n")
    return f"{type(error).__name__}: {first_line:.160}"
