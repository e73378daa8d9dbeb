"""The hand-written backward passes against finite differences, and proof that this check can fail."""

import sys

import pytest
import torch
from torch.autograd.gradcheck import GradcheckError

from fakmodels import ops
from tests.ops import cases
from tests.ops.cases import TINY, is_float, placed


def gradcheck(case):
    tensors = placed(case.tensors, dtype=torch.float64)
    leaves = {name: tensor for name, tensor in tensors.items() if is_float(tensor)}

    def call(*values):
        return case.call(ops, tensors | dict(zip(leaves, values, strict=True)))

    return torch.autograd.gradcheck(call, tuple(leaves.values()), atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("build", TINY)
def test_gradcheck(build):
    assert gradcheck(build())


@pytest.mark.parametrize("stored", cases.PACKED)
def test_gradcheck_through_packed_weights(stored):
    assert gradcheck(cases.linear(2, 32, 3, stored=stored, bias=True, rank=1))


@pytest.mark.parametrize("build", TINY)
def test_backward_is_written_by_hand(build, device, monkeypatch):
    case = build()
    tensors = placed(case.tensors, device)
    out = case.call(ops, tensors)
    node = out.grad_fn
    while not isinstance(node, torch.autograd.function.BackwardCFunction):  # past a view or the loss's division
        node = node.next_functions[0][0]
    entries, enter = [], torch.autograd._engine_run_backward
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", lambda *a, **k: entries.append(1) or enter(*a, **k))
    cases.differentiate(out, tensors)
    assert len(entries) == 1


def test_a_second_derivative_is_an_error(backend, device):
    x = torch.randn(2, 3, device=device, requires_grad=True)
    (grad,) = torch.autograd.grad(ops.gated_activation(x, x, activation="silu").square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


@pytest.mark.parametrize("second", [torch.autograd.grad, lambda total, x: total.backward()])
@pytest.mark.parametrize("build", [each for each in cases.ONE_EACH if each.values[0].func is not cases.add])
def test_a_second_derivative_never_leaves_an_op_out(build, second):
    """Beside torch's own operators, and where the op's incoming gradient is a constant."""
    case = build()
    tensors = cases.placed(case.tensors)
    x = next(tensor for tensor in tensors.values() if tensor.requires_grad)
    out = case.call(ops, tensors)
    total = sum(each.sum() for each in ([out] if isinstance(out, torch.Tensor) else out)) + x.pow(3).sum()
    (grad,) = torch.autograd.grad(total, x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        second(grad.sum(), x)


def without_silu_slope(monkeypatch):
    monkeypatch.setattr(ops.backends.portable.gates, "_step", lambda g, gating: (g.sigmoid(), 0))


def without_sink_gradient(monkeypatch):
    function = sys.modules[ops.attention.__module__].Attention
    backward = function.backward

    def faulty(ctx, grad):
        grads = backward(ctx, grad)
        return *grads[:4], grads[4] * 0, *grads[5:]

    monkeypatch.setattr(function, "backward", faulty)


def without_renormalisation(monkeypatch):
    function = sys.modules[ops.route.__module__].Route
    backward = function.backward

    def faulty(ctx, *grads):
        ctx.renormalize = False
        return backward(ctx, *grads)

    monkeypatch.setattr(function, "backward", faulty)


def without_repeated_ids(monkeypatch):
    def faulty(self, grad, ids, rows, dtype):
        return grad.new_zeros(rows, grad.shape[1]).index_copy(0, ids, grad)

    monkeypatch.setattr(ops.backends.Backend, "scatter_rows", faulty)


@pytest.mark.parametrize(
    ("drop_a_term", "build"),
    [
        (without_silu_slope, lambda: cases.gate(2, 3, activation="silu")),
        (without_silu_slope, lambda: cases.ffn(2, 3, 4)),
        (without_silu_slope, lambda: cases.moe(2, 3, 2)),
        (without_sink_gradient, lambda: cases.attention(2, 2, extras="sinks")),
        (without_renormalisation, lambda: cases.route(2, 4, 2, True)),
        (without_repeated_ids, lambda: cases.embedding(3, 4, 2)),
    ],
)
def test_each_gradient_check_can_fail(drop_a_term, build, monkeypatch):
    case = build()
    assert gradcheck(case)
    drop_a_term(monkeypatch)
    with pytest.raises(GradcheckError, match="Jacobian mismatch"):
        gradcheck(case)


def test_gradcheck_across_the_delta_rules_chunks(monkeypatch):
    monkeypatch.setattr(ops.backends.portable.delta, "CHUNK", 3)
    case = cases.gated_delta(8, 2, 2, heads=(1, 2), decay=1.0, normalize=True, extras="mask segments")
    tensors = cases.placed(case.tensors, dtype=torch.float64)

    def call(*values):
        return case.call(ops, dict(zip(tensors, values, strict=True)))

    assert torch.autograd.gradcheck(call, tuple(tensors.values()), fast_mode=True)
