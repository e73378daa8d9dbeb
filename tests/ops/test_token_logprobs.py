import pytest
import torch

from fakmodels import ops
from tests.ops import cases
from tests.ops.cases import BF16, Case, assert_agrees, expected, results
from tests.ops.test_gradients import gradcheck


def logprobs(rows, width, vocabulary, softcap=None, **kind):
    def call(o, t):
        return o.token_logprobs(t["x"], cases.weight(t, "head"), t["labels"], softcap=softcap)

    return Case(call, cases.loss(rows, width, vocabulary, **kind).tensors)


@pytest.fixture
def small_chunks(monkeypatch):
    for name in ("_CPU_CHUNK", "_GPU_CHUNK"):
        monkeypatch.setattr(ops.core.head_chunks, name, 3 * 70)


@pytest.mark.parametrize("options", [{}, {"softcap": 2.0, "bias": True, "rank": 2}])
def test_gradcheck(options):
    assert gradcheck(logprobs(5, 3, 7, **options))


@pytest.mark.parametrize("stored", [torch.float32, BF16, "int8", "int4", "mxfp4"])
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0, "bias": True, "rank": 2}])
@ops.precision("exact")
def test_it_agrees_with_the_reference_in_several_chunks(backend, device, small_chunks, stored, options):
    case = logprobs(13, 64, 70, stored=stored, **options)
    assert_agrees(results(case, device), expected(case))


def test_rows_without_a_label_give_zero_and_get_no_gradient():
    x = torch.randn(2, 3, 8, requires_grad=True)
    head = torch.randn(11, 8, requires_grad=True)
    out = ops.token_logprobs(x, head, torch.full((2, 3), -100))
    out.sum().backward()
    assert out.shape == (2, 3)
    assert not out.any() and not x.grad.any() and not head.grad.any()


def test_no_logits_wait_for_the_backward_pass():
    saved = []
    x = torch.randn(40, 4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()) or tensor, lambda t: t):
        ops.token_logprobs(x, torch.randn(500, 4), torch.randint(500, (40,)))
    assert sum(saved) == 40 * 4 + 500 * 4 + 40


def test_a_label_outside_the_vocabulary_is_refused():
    with pytest.raises(IndexError, match="label"):
        ops.token_logprobs(torch.randn(2, 4), torch.randn(5, 4), torch.tensor([1, 5]))


def test_chunks_for_mps_have_few_sizes():
    plans = {total: ops.core.head_chunks.few_sizes(total, 883) for total in range(1, 3000)}
    assert all(sum(sizes) == total for total, sizes in plans.items())
    assert {size for sizes in plans.values() for size in sizes} == {1, 4, 16, 64, 256}
