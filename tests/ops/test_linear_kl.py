import math
from contextlib import nullcontext

import pytest
import torch

from fakmodels import ops
from tests.ops import cases
from tests.ops.cases import ALL, BF16, FP32, Case, assert_agrees, expected, results
from tests.ops.test_gradients import gradcheck

EVERYTHING = {"softcap": 2.0, "teacher_softcap": 3.0, "temperature": 1.5, "varies": True}


def divergence(rows, widths, vocabularies, *, dtype=FP32, head=None, teacher=None, varies=False, **options):
    """The teacher is a constant, so it is not among the tensors that are differentiated."""
    constants = {"x": 2 * torch.randn(1, rows, widths[1]).to(dtype)}
    constants |= cases.projection("head", vocabularies[1], widths[1], **teacher or {})

    def call(o, t):
        exact = torch.float64 if t["x"].dtype == torch.float64 else None
        given = cases.placed(constants, t["x"].device, exact)
        flags = {name: t[name] for name in ("mask", "reverse") if name in t}
        return o.linear_kl(t["x"], cases.weight(t, "head"), given["x"], cases.weight(given, "head"), **options, **flags)

    tensors = {"x": torch.randn(1, rows, widths[0]).to(dtype)}
    tensors |= cases.projection("head", vocabularies[0], widths[0], **head or {})
    if varies:
        tensors |= {"mask": torch.arange(rows)[None] % 3 != 1, "reverse": torch.arange(rows)[None] % 2 == 0}
    return Case(call, tensors)


@pytest.fixture
def small_chunks(monkeypatch):
    for name in ("_CPU_CHUNK", "_GPU_CHUNK"):
        monkeypatch.setattr(ops.core.head_chunks, name, 5 * 150)
    for name in ("_CPU_COMPARED", "_GPU_COMPARED"):
        monkeypatch.setattr(ops.core.head_chunks, name, 2 * 70)


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize(
    "options", [{}, {"reverse": True}, EVERYTHING | {"head": ALL}], ids=["forward", "reverse", "all"]
)
def test_gradcheck(options, reduction):
    assert gradcheck(divergence(5, (3, 4), (7, 6), reduction=reduction, **options))


@pytest.mark.parametrize(
    ("stored", "teacher_stored", "vocabularies", "reduction"),
    [
        (FP32, FP32, (70, 70), "none"),
        (BF16, "int4", (70, 75), "sum"),
        ("int8", BF16, (75, 70), "sum"),
        ("mxfp4", "int8", (75, 70), "none"),
    ],
)
@ops.precision("exact")
def test_it_agrees_with_the_reference(backend, device, small_chunks, stored, teacher_stored, vocabularies, reduction):
    heads = {"head": ALL | {"stored": stored}, "teacher": ALL | {"stored": teacher_stored}}
    case = divergence(13, (32, 64), vocabularies, reduction=reduction, **heads, **EVERYTHING)
    assert_agrees(results(case, device), expected(case))


def test_it_agrees_with_the_reference_in_bfloat16(backend, device):
    heads = {"head": {"stored": BF16}, "teacher": {"stored": BF16}}
    case = divergence(9, (32, 64), (70, 70), dtype=BF16, varies=True, **heads)
    assert_agrees(results(case, device), expected(case), BF16)


def test_values_worked_out_by_hand():
    fair, loaded = torch.zeros(2, 1), torch.tensor([[math.log(3)], [0.0]])  # the teacher gives 3/4 and 1/4
    found = ops.linear_kl(torch.ones(2, 1), fair, torch.ones(2, 1), loaded, reverse=torch.tensor([False, True]))
    forward = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert found.tolist() == pytest.approx([forward, 0.5 * math.log(4 / 3)], rel=1e-5)


def test_the_teacher_gets_no_gradient():
    x, head, teacher_x, teacher_head = (torch.randn(4, 4, requires_grad=True) for _ in range(4))
    ops.linear_kl(x, head, teacher_x, teacher_head).sum().backward()
    assert x.grad.any() and head.grad.any()
    assert teacher_x.grad is None and teacher_head.grad is None


@pytest.mark.parametrize(("reduction", "times"), [("sum", 1), ("none", 2)])
def test_the_sum_finds_each_logit_once_and_no_chunk_is_larger(monkeypatch, small_chunks, reduction, times):
    backend = type(ops.backends.running(torch.device("cpu"), FP32))
    project, rows = backend.project, []
    monkeypatch.setattr(backend, "project", lambda self, heads, x: rows.append(len(x)) or project(self, heads, x))
    results(divergence(18, (8, 4), (75, 75), reduction=reduction, varies=True), "cpu")
    assert rows == [5, 5, 5, 5, 2, 2] * times  # two heads, on the twelve rows that the mask leaves


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_a_promised_count_changes_nothing_and_needs_no_wait(backend, device, monkeypatch, reduction):
    mask = torch.tensor([0, 1, 0, 0, 1, 1, 0], device=device).bool()
    x, head = (torch.randn(shape, device=device, requires_grad=True) for shape in ((7, 8), (11, 8)))
    teacher = torch.randn(7, 4, device=device).masked_fill(~mask[:, None], torch.nan), torch.randn(11, 4, device=device)
    outcomes = []
    for promise in (nullcontext(), ops.at_most_labels(5)):
        with promise, monkeypatch.context() as patch:
            for wait in ("nonzero", "item", "tolist", "__bool__") if outcomes else ():
                patch.setattr(torch.Tensor, wait, None)
            found = ops.linear_kl(x, head, *teacher, mask=mask, reduction=reduction)
            outcomes.append((found, torch.autograd.grad(found.sum(), (x, head))))
    torch.testing.assert_close(*outcomes)


def test_without_a_row_the_sum_is_zero():
    x = torch.randn(3, 4, requires_grad=True)
    total = ops.linear_kl(x, torch.randn(5, 4), x, torch.randn(5, 4), mask=torch.zeros(3), reduction="sum")
    total.backward()
    assert total == 0 and not x.grad.any()


@pytest.mark.parametrize(
    "wrong",
    [
        {"teacher_x": torch.ones(3, 4)},
        {"teacher_weight": torch.ones(5, 3)},
        {"mask": torch.ones(3)},
        {"reverse": torch.ones(2, 1)},
        {"temperature": 0},
        {"teacher_softcap": -1},
        {"reduction": "mean"},
    ],
    ids=min,
)
def test_a_bad_argument_is_named(wrong):
    right = {"teacher_x": torch.ones(2, 4), "teacher_weight": torch.ones(5, 4)}
    with pytest.raises(ValueError, match=min(wrong)):
        ops.linear_kl(torch.ones(2, 3), torch.ones(5, 3), **right | wrong)
