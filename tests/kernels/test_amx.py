import torch
from fakmodels.ops.backends.cpu import matmul

from fakmodels import ops


def test_with_amx_torch_takes_large_products_and_only_in_fast(monkeypatch):
    monkeypatch.setattr(matmul, "_HAS_AMX", True)
    x, weight = torch.randn(128, 1024), torch.randn(2048, 1024).bfloat16()
    exact = (x.double() @ weight.double().T).float()
    with ops.use_backend("cpu"):
        handed_over = ops.linear(x, weight)
        too_few = ops.linear(x[:127], weight)
        with ops.precision("exact"):
            torch.testing.assert_close(ops.linear(x, weight), exact, atol=1e-3, rtol=0)
    assert not torch.equal(too_few, too_few.bfloat16().float())
    assert torch.equal(handed_over, torch.nn.functional.linear(x.bfloat16(), weight).float())
    # It rounds x, and then the result once: the sums between are not in bfloat16.
    rounded_input = x.bfloat16().double() @ weight.double().T
    torch.testing.assert_close(handed_over.double(), rounded_input, atol=1e-3, rtol=2**-8)


@torch.no_grad()
def test_with_amx_the_logits_of_mistrals_vocabulary_are_not_rounded(monkeypatch):
    monkeypatch.setattr(matmul, "_HAS_AMX", True)
    x, head = torch.randn(128, 96).bfloat16().float(), torch.randn(32_000, 96).bfloat16()
    with ops.use_backend("cpu"):
        torch.testing.assert_close(ops.linear(x, head), x @ head.float().T, atol=1e-3, rtol=0)
