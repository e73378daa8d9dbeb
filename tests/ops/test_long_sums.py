"""On MPS, torch's matmul is wrong from 32,767 terms up, so longer sums are taken in pieces."""

import pytest
import torch
from fakmodels.ops.backends.portable import grouped, matmul
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from fakmodels import ops
from tests.ops import cases
from tests.ops.cases import ALL, assert_agrees, case, expected, results

aten = torch.ops.aten


class LongestSum(TorchDispatchMode):
    terms = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (aten.mm, aten.bmm, aten.addmm, aten.addmm_, aten.baddbmm):
            self.terms = max(self.terms, args[-1].shape[-2])
        return function(*args, **(kwargs or {}))


def test_the_limit_on_mps_is_below_what_torch_gets_wrong():
    with FakeTensorMode():
        assert matmul.most_terms(torch.empty(1, device="mps")) < 32_767
    assert matmul.most_terms(torch.empty(1)) is None


@pytest.mark.parametrize(
    "build",
    [
        case(cases.linear, 50, 40, 33, **ALL),
        case(cases.linear, 50, 64, 33, stored="int4"),
        case(cases.norm, 50, 8),
        case(cases.loss, 50, 8, 70, **ALL),
        case(cases.attention, 50, 8, extras="sinks"),
        *(
            case(cases.moe, tokens, 32, 32, stored=stored, **ALL)
            for tokens in (1, 150)
            for stored in (cases.FP32, "int8")
        ),
    ],
)
@ops.precision("exact")
def test_no_matmul_of_either_pass_sums_more_than_the_limit(build, monkeypatch):
    monkeypatch.setattr(matmul, "most_terms", lambda x: 20)
    monkeypatch.setattr(grouped, "reads_offsets", lambda x: False)
    example = build()
    with ops.use_backend("portable"), LongestSum() as longest:
        actual = results(example, "cpu")
    assert longest.terms == 20
    assert_agrees(actual, expected(example))


@pytest.mark.parametrize("length", [1, 3])
def test_attention_over_a_long_cache_sums_in_pieces_too(length, monkeypatch):
    monkeypatch.setattr(matmul, "most_terms", lambda x: 20)
    q, rings = torch.randn(1, 2, length, 8), torch.randn(2, 1, 2, 60, 8)
    arguments = q, None, None, *rings, torch.arange(50, 50 + length)[None]
    with ops.use_backend("portable"), LongestSum() as longest:
        actual = ops.cached_attention(*arguments)
    assert longest.terms == 20
    torch.testing.assert_close(actual, ops.reference.cached_attention(*arguments))
