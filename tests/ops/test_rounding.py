"""Every matmul that the cases make on the C kernels, against an exact oracle for the rounding that it was allowed.

A whole op cannot be held that closely: a last-digit difference in its first matmul may change how the second one's
input is rounded. So each matmul is checked on the very input that it was given.
"""

from itertools import pairwise

import pytest
import torch

from fakmodels import ops
from tests.checkpoints import relative_error
from tests.ops import cases
from tests.ops.cases import BF16, FP32, GGUF, IMPORTED, LARGE, PACKED, SMALL, WIDENED, differentiate, expected, placed

WITH_MATMULS = (cases.linear, cases.multi_linear, cases.ffn, cases.moe, cases.loss)


def is_roundable(entry):
    (build,) = entry.values
    coarse = build.keywords.get("stored") in (BF16, *PACKED, *IMPORTED, *GGUF)
    return build.func in WITH_MATMULS and coarse and cases.activation_dtype(build) == FP32


ROUNDABLE = [entry for entry in SMALL + LARGE if is_roundable(entry)]


def in_8_bits(x):
    """Each block of 32 as whole multiples of its largest magnitude over 127, and how far a near tie may move it."""
    blocks = x.double().unflatten(1, (-1, 32))
    step = blocks.abs().amax(dim=2, keepdim=True).clamp(min=1e-300) / 127
    multiples = blocks / step
    near_tie = (multiples % 1 - 0.5).abs() < 1e-4  # float32 may round these either way
    return (multiples.round() * step).flatten(1), (near_tie * step).flatten(1)


def in_8_bits_as_stored(x, matrix, offsets):
    """A block is 32 stored columns, which in a reordered matrix are not neighbours."""
    if not matrix.is_reordered:
        return in_8_bits(x)
    _, order = matrix.as_stored()
    order = order.expand_as(x) if offsets is None else order.repeat_interleave(offsets.diff(), dim=0)
    return [part.gather(1, order.argsort()) for part in in_8_bits(x.gather(1, order.long()))]


def per_expert(x, matrix, offsets):
    if offsets is None:
        return x @ matrix.T
    return torch.cat([x[start:stop] @ matrix[e].T for e, (start, stop) in enumerate(pairwise(offsets.tolist()))])


def roundings_of(tensor, may_round):
    return [tensor.double(), tensor.bfloat16().double()] if may_round else [tensor.double()]


def is_close(actual, wanted, slack=0.0):
    return not wanted.numel() or bool(((actual - wanted).abs() <= 1e-5 * wanted.abs().max() + slack).all())


class Audited:
    """A back end whose every matmul is checked as it is made."""

    project = ops.backends.Backend.project

    def __init__(self, backend):
        self.backend = backend
        self.inputs = []  # what `matmul_input` returned, and what it was given
        self.checked = 0

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def matmul_input(self, x):
        self.inputs.append((self.backend.matmul_input(x), x))
        return self.inputs[-1][0]

    def given(self, x):
        return next((given for prepared, given in self.inputs if prepared is x), x)

    def matmul(self, x, matrix, offsets=None, *, bias=None, scale=1.0, into=None, rounding="none"):
        added = 0.0 if into is None else into.double()
        y = self.backend.matmul(x, matrix, offsets, bias=bias, scale=scale, into=into, rounding=rounding)
        x = self.given(x)
        if bias is not None:
            added = added + (bias if offsets is None else bias.repeat_interleave(offsets.diff(), dim=0))
        weights = ops.reference.unpack(matrix, torch.float64)
        may_round = rounding == "fast"
        slack = 0.0
        if isinstance(matrix, ops.Packed) and not matrix.transposed and may_round and matrix.format not in WIDENED:
            rounded, doubt = in_8_bits_as_stored(x, matrix, offsets)
            operands = [(rounded, weights)]
            slack = abs(scale) * per_expert(doubt, weights.abs(), offsets)
        else:  # whether bfloat16 pays depends on the processor and on the sizes
            operands = [(a, b) for a in roundings_of(x, may_round) for b in roundings_of(weights, may_round)]
        wanted = (scale * per_expert(a, b, offsets) + added for a, b in operands)
        assert any(is_close(y, one, slack) for one in wanted), f"{list(x.shape)} by {list(matrix.shape)}, {rounding}"
        self.checked += 1
        return y

    def outer(self, grad, x, offsets=None, *, into=None, rounding="none"):
        added = 0.0 if into is None else into.double()
        total = self.backend.outer(grad, x, offsets, into=into, rounding=rounding)
        grad = self.given(grad)

        def outer_of(a, b):
            if offsets is None:
                return a.T @ b
            return torch.stack([a[start:stop].T @ b[start:stop] for start, stop in pairwise(offsets.tolist())])

        may_round = rounding == "fast"
        wanted = (outer_of(a, b) + added for a in roundings_of(grad, may_round) for b in roundings_of(x, may_round))
        assert any(is_close(total, one) for one in wanted), f"outer of {list(grad.shape)} and {list(x.shape)}"
        self.checked += 1
        return total


@pytest.fixture
def audited(monkeypatch):
    with ops.use_backend("cpu"):
        backend = Audited(ops.backends.running(torch.device("cpu"), FP32))
    monkeypatch.setattr(ops.backends, "running", lambda device, dtype: backend)
    return backend


@pytest.mark.parametrize("build", ROUNDABLE)
def test_every_matmul_equals_an_exact_oracle_in_each_precision_on_the_cpu(build, audited):
    case = build()
    with ops.precision("exact"), torch.no_grad():
        case.call(ops, case.tensors)
    tensors = placed(case.tensors)
    with ops.precision("fast"):
        differentiate(case.call(ops, tensors), tensors)
    assert audited.checked >= 3


@pytest.mark.parametrize("stored", ["int8", "int4", "q5_1"])
def test_the_oracle_sees_one_input_that_is_off_by_one_step(stored, audited, monkeypatch):
    right = audited.backend.matmul

    def one_step_off(x, *arguments, **options):
        x = audited.given(x)
        moved = x.clone()
        moved[0, x[0, :32].abs().argmin()] += x[0, :32].abs().max() / 127
        return right(moved, *arguments, **options)

    monkeypatch.setattr(audited.backend, "matmul", one_step_off)
    with torch.no_grad(), pytest.raises(AssertionError, match="fast"):
        ops.linear(torch.randn(3, 1120), cases.matrix(40, 1120, stored=stored))


EXTREME_BYTES = {
    "q8_0": (0x80, 0x7F),
    "mxfp4_gguf": (0xFF, 0x77),
    "nvfp4": (0xFF, 0x77),
}  # or 0x00 and 0xFF


@pytest.mark.parametrize(
    ("stored", "byte"),
    [
        (stored, byte)
        for stored in (*GGUF, "nvfp4", "affine4", "affine8")
        if stored not in WIDENED
        for byte in EXTREME_BYTES.get(stored, (0x00, 0xFF))
    ],
)
def test_no_integer_sum_overflows_at_the_extremes_on_the_cpu(stored, byte, audited):
    """Every code is the least or the greatest, and every input rounds to 127 or -127."""
    packed = cases.matrix(5, 256, stored=stored)
    factors = ([place + offset for place in GGUF[stored][0] for offset in (0, 1)] or [0]) if stored in GGUF else []
    packed.blocks[..., [place for place in range(packed.blocks.shape[-1]) if place not in factors]] = byte
    with torch.no_grad():
        for rows in (2, 14):
            ops.linear(torch.tensor([[1.0], [-1.0]]).repeat(rows // 2, 256), packed)
    assert audited.checked == 2


def mean_error(actual, wanted):
    return ((actual - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize(
    "build",
    [
        cases.case(cases.ffn, 33, 64, 96, stored=BF16, **cases.ALL),
        cases.case(cases.moe, 33, 64, 96, layout="interleaved", stored=BF16, **cases.ALL),
        cases.case(cases.loss, 33, 64, 96, stored=BF16, **cases.ALL),
        cases.case(cases.norm, 33, 64, stored=BF16),
    ],
)
def test_fast_gradients_are_within_a_few_roundings_of_the_reference(build, backend, device):
    case = build()
    with ops.precision("fast"):
        actual = cases.results(case, device)
    for name, wanted in expected(case).items():
        assert mean_error(actual[name].cpu(), wanted) <= torch.finfo(BF16).eps, name


@pytest.mark.parametrize("length", [5, 70])
def test_fast_attention_is_that_of_its_rounded_inputs(length, backend, device):
    """With scores this large, a backward pass that read other keys than the forward pass would be far off."""
    case = cases.attention(length, 16, window=40, extras="sinks segments")
    tensors = case.tensors | {name: 8 * case.tensors[name] for name in "qk"}
    rounded = tensors | {name: tensors[name].bfloat16() for name in "qkv"}
    wanted = expected(cases.Case(case.call, rounded))
    fast = cases.Case(lambda o, t: o.attention(**t, window=40, allow_rounding=True), tensors)
    with ops.precision("fast"):
        actual = cases.results(fast, device)
    for name in ("output", "v"):
        assert relative_error(actual[name], wanted[name]) <= torch.finfo(BF16).eps, name
