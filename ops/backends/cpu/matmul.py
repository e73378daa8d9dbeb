"""Choosing a product's kernel, and how its work is divided."""

import torch
from torch import Tensor

from ...formats import BLOCK
from ...packed import Matrix, Packed
from . import arguments
from .arguments import empty, floats
from .launch import Kernels

_FEW_TOKENS = 24  # up to here, reading the weights is the limit
_STREAM_BYTES = 2**19  # of weights in such a task: long enough to stream, short enough to even out the threads
_HAS_AMX = torch.cpu._is_amx_tile_supported()


def suits_amx(x: Tensor, matrix: Matrix) -> bool:
    """Whether to leave a product to torch, whose tile instructions have many times the vector units' peak.

    They round x and the result to bfloat16, so they get only large products, and never a head's logits.
    """
    large = x.shape[0] >= 128 and matrix.shape[0] * matrix.shape[1] >= 2**21 and matrix.shape[0] < 2**15
    return _HAS_AMX and large and isinstance(matrix, Tensor) and matrix.dtype == torch.bfloat16


def matmul(
    kernels: Kernels,
    x: Tensor,
    matrix: Matrix,
    offsets: Tensor | None,
    bias: Tensor | None,
    scale: float,
    y: Tensor,
    accumulate: bool,
    exact: bool,
) -> None:
    tokens, inputs = x.shape
    outputs, experts = matrix.shape[-2], 1 if offsets is None else matrix.shape[0]
    if isinstance(matrix, Packed):
        transposed, row_bytes = matrix.transposed, inputs * matrix.blocks.shape[-1] // BLOCK
    else:
        transposed, row_bytes = matrix.stride(-1) != 1 and matrix.stride(-2) == 1, inputs * matrix.element_size()
    stored = arguments.matrix(matrix.mT if transposed else matrix)
    division = _divide(tokens, outputs, min(experts, max(tokens, 1)), row_bytes)
    product = (
        *stored,
        transposed,
        tokens,
        inputs,
        outputs,
        offsets,
        experts,
        *arguments.dense(bias),
        float(scale),
        accumulate,
        y,
        *division,
    )

    if exact or transposed or not inputs or not isinstance(matrix, Packed) or matrix.format == "mxfp4":
        x = x.float()
        kernels.launch("matmul", *product, x, *x.stride())
        return
    blocks = _round_up(inputs // BLOCK, 4)
    rounded = empty(tokens, blocks, BLOCK, dtype=torch.int8), empty(tokens, blocks), empty(tokens, blocks), blocks
    kernels.launch("round_inputs", floats(x), tokens, inputs, arguments.FORMATS[matrix.format], *rounded)
    kernels.launch("integer_matmul", *product, *rounded)


def _divide(tokens: int, outputs: int, groups: int, row_bytes: int) -> tuple[int, int]:
    """Tokens and outputs per task. The outputs are whole blocks, as a packed matrix's transpose needs."""
    threads = torch.get_num_threads()
    if tokens <= _FEW_TOKENS * groups:
        rounds = max(1, round(groups * outputs * row_bytes / (threads * _STREAM_BYTES)))
        across = -(-rounds * threads // groups)
        return 512, _round_up(max(1, -(-outputs // across)), BLOCK)
    # Tiles pay once per task for copying x's rows, and once for widening the weights: keep tasks large, but plentiful.
    task_tokens, task_outputs = 516, 256
    while groups * -(-tokens // groups // task_tokens) * -(-outputs // task_outputs) < 4 * threads:
        if task_outputs > 128 or (task_outputs > 64 and task_tokens <= 132):
            task_outputs //= 2
        elif task_tokens > 72:
            task_tokens = _round_up(task_tokens // 2, 12)
        else:
            break
    return task_tokens, task_outputs


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
