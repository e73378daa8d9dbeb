"""Choosing a matmul's arithmetic, rounding its input, and dividing its work."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...core.precision import Rounding
from ...quant import formats
from ...quant.packed import Matrix, Packed
from . import arguments
from .arguments import ceil_div, empty, floats, round_up
from .launch import Kernels

Arithmetic = Literal["float32", "bfloat16", "int8"]  # of the products; sums are always float32

_STREAM_BYTES = 2**20  # of weights in a task of few tokens: long enough to stream, short enough to even out the threads
_WHOLE_STRIPS = 24  # tokens: a multiple of what each kernel takes at a time
_TASK_TOKENS = 22 * _WHOLE_STRIPS  # so that a chunk of 512 converts its weights once
_TASK_OUTPUTS = 256  # one panel of weights, which stays in L2
_SMALLEST_VOCABULARY = 32_000  # of the named models: Mistral's
_HAS_AMX = torch.cpu._is_amx_tile_supported()  # noqa: SLF001


class Input(NamedTuple):
    """The x [tokens, inputs] of several matmuls, and each rounding of it that one of them has needed."""

    x: Tensor
    rounded: dict[str, Tensor]  # by the format of the weights that it suits

    def narrowest(self) -> Tensor:
        """x, or its bfloat16 copy if there is one."""
        pairs = self.rounded.get("bfloat16")
        return self.x if pairs is None else pairs.view(torch.bfloat16)[:, : self.x.shape[1]]


def as_input(x: Tensor | Input) -> Input:
    return x if isinstance(x, Input) else Input(x, {})


def choose_arithmetic(matrix: Matrix, rounding: Rounding, has_bf16: bool) -> Arithmetic:
    if rounding == "none" or not matrix.shape[-1]:
        return "float32"
    # A packed matrix's transpose has its scales along the outputs, where no integer sum can share one.
    if isinstance(matrix, Packed) and not matrix.transposed:
        return "float32" if matrix.format in formats.WIDENED else "int8"
    return "bfloat16" if has_bf16 else "float32"


def suits_amx(x: Tensor, matrix: Matrix) -> bool:
    """Whether to leave a matmul to torch, whose tile instructions have many times the vector units' peak.

    They round x and the result to bfloat16, so they get only large matmuls, and none as wide as a head's.
    """
    outputs, inputs = matrix.shape
    large = x.shape[0] >= 128 and outputs * inputs >= 2**21 and outputs < _SMALLEST_VOCABULARY
    return _HAS_AMX and large and isinstance(matrix, Tensor) and matrix.dtype == torch.bfloat16


class Matmuls:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self._few_tokens = kernels.constant("most_dot_tokens")  # up to here, reading the weights is the limit
        self._run_inputs = kernels.constant("run_inputs")
        self._run_bytes = kernels.constant("run_bytes")

    def _rounded(self, input: Input, format: str) -> Tensor:
        if format not in input.rounded:
            is_packed = format in formats.FORMATS
            input.rounded[format] = self._round_to_int8(input.x, format) if is_packed else self._round_to_bf16(input.x)
        return input.rounded[format]

    def _round_to_int8(self, x: Tensor, format: str) -> Tensor:
        """[runs, tokens, bytes], where those bytes are a `Run` of integer.h."""
        tokens, width = x.shape
        runs = empty(ceil_div(width, self._run_inputs), tokens, self._run_bytes, dtype=torch.uint8)
        self.kernels.launch("round_to_int8", x=floats(x), tokens=tokens, width=width, format=format, runs=runs)
        return runs

    def _round_to_bf16(self, x: Tensor) -> Tensor:
        """[tokens, words], where a word holds two."""
        tokens, width = x.shape
        pairs = empty(tokens, ceil_div(width, 2))
        if _is_transposed(x):
            kernel, stored = "round_transposed_to_bf16", x.mT
        else:
            kernel, stored = "round_to_bf16", x
        self.kernels.launch(kernel, x=arguments.matrix(stored), tokens=tokens, width=width, out=pairs)
        return pairs

    def _reordered(self, x: Tensor, order: Tensor, offsets: Tensor | None) -> Tensor:
        """Each row of x, with its columns in its expert's order."""
        tokens, width = x.shape
        order = arguments.with_dense_rows(order)
        out = empty(tokens, width)
        self.kernels.launch(
            "reorder_inputs",
            x=floats(x),
            tokens=tokens,
            width=width,
            order=order,
            expert_stride=order.stride(0),
            offsets=offsets,
            experts=1 if offsets is None else len(order),
            out=out,
        )
        return out

    def multiply(
        self,
        input: Input,
        matrix: Matrix,
        rounding: Rounding,
        into: Tensor | None,
        offsets: Tensor | None = None,
        bias: Tensor | None = None,
        scale: float = 1.0,
    ) -> Tensor:
        """scale * x @ matrix.T + bias in float32, or added to `into`."""
        if isinstance(matrix, Packed) and matrix.is_reordered:
            matrix, order = matrix.as_stored()
            if matrix.transposed:  # a backward pass, whose results come in the stored order
                assert bias is None
                y = self.multiply(input, matrix, rounding, None, offsets, scale=scale)
                y = self._reordered(y, order.argsort().int(), offsets)
                return y if into is None else into.add_(y)
            input = as_input(self._reordered(input.x, order, offsets))
        tokens, inputs = input.x.shape
        outputs = matrix.shape[-2]
        experts = 1 if offsets is None else matrix.shape[0]
        transposed = _is_transposed(matrix)
        groups = min(experts, max(tokens, 1))  # experts that can have tokens
        if tokens <= self._few_tokens * groups and not transposed:
            division = _divide_streams(outputs, groups, inputs * _bytes_per_weight(matrix))
        else:
            division = _divide_tiles(tokens, outputs, groups)
        y = empty(tokens, outputs) if into is None else floats(into)
        matmul_fields = {
            "w": arguments.matrix(matrix.mT if transposed else matrix),
            "transposed": transposed,
            "tokens": tokens,
            "inputs": inputs,
            "outputs": outputs,
            "offsets": offsets,
            "experts": experts,
            "bias": arguments.dense(bias),
            "scale": scale,
            "accumulate": into is not None,
            "y": y,
            "task_tokens": division.tokens,
            "task_outputs": division.outputs,
        }
        arithmetic = choose_arithmetic(matrix, rounding, self.kernels.has_bf16)
        if arithmetic == "int8":
            assert isinstance(matrix, Packed)
            self.kernels.launch("integer_matmul", m=matmul_fields, runs=self._rounded(input, matrix.format))
        else:
            pairs = arithmetic == "bfloat16"  # two in each 32-bit word
            x = self._rounded(input, "bfloat16") if pairs else input.x.float()
            x_row, x_step = x.stride()
            self.kernels.launch("float_matmul", m=matmul_fields, x=x, pairs=pairs, x_row=x_row, x_step=x_step)
        return y if into is None or y is into else into.copy_(y)


def _is_transposed(matrix: Matrix) -> bool:
    """Whether the stored rows are the matrix's columns."""
    if isinstance(matrix, Packed):
        return matrix.transposed
    return matrix.stride(-1) != 1 and matrix.stride(-2) == 1


def _bytes_per_weight(matrix: Matrix) -> float:
    return formats.named(matrix.format).bytes_per_weight if isinstance(matrix, Packed) else matrix.element_size()


class _Division(NamedTuple):
    """The size of a task. Its outputs are whole blocks, as a packed matrix's transpose needs."""

    tokens: int
    outputs: int


def _divide_streams(outputs: int, groups: int, row_bytes: float) -> _Division:
    """For few tokens: the same number of tasks for each thread."""
    threads = torch.get_num_threads()
    rounds = max(1, round(groups * outputs * row_bytes / (threads * _STREAM_BYTES)))
    tasks_per_group = ceil_div(rounds * threads, groups)
    return _Division(_TASK_TOKENS, round_up(max(1, ceil_div(outputs, tasks_per_group)), formats.BLOCK))


def _divide_tiles(tokens: int, outputs: int, groups: int) -> _Division:
    """Tiles pay once per task for copying x's rows, and once for converting the weights: large tasks, but plenty.

    Until each thread has two, the task is halved along its longer side.
    """
    task = _Division(_TASK_TOKENS, _TASK_OUTPUTS)
    while (
        groups * ceil_div(tokens // groups, task.tokens) * ceil_div(outputs, task.outputs) < 2 * torch.get_num_threads()
    ):
        if task.outputs > 128 or (task.outputs > 64 and task.tokens <= 6 * _WHOLE_STRIPS):
            task = _Division(task.tokens, task.outputs // 2)
        elif task.tokens > 3 * _WHOLE_STRIPS:
            task = _Division(round_up(task.tokens // 2, _WHOLE_STRIPS), task.outputs)
        else:
            break
    return task
