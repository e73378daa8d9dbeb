"""A value that is not finite spoils the outputs of its own example, and of no other."""

import pytest
import torch

from fakmodels import ops
from tests.devices.cases import tiny
from tests.ops import cases

SEGMENTS = torch.tensor([[0, 0, 0, 1, 1, 1, 2, 2, 2]] * 2)
MASK = torch.tensor([[False] + [True] * 8] * 2)
# The builder, the axis of tokens, and the inputs that later tokens read
OPS = {
    "attention": (lambda: cases.attention(9, 8), 2, ["k", "v"]),
    "gated_delta": (lambda: cases.gated_delta(9, 4, 4), 2, ["k", "v", "g", "beta"]),
    "causal_conv": (lambda: cases.causal_conv(9, 5), 1, ["x"]),
}


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(("token", "spoilt"), [(4, [4, 5]), (0, [])], ids=["packed", "padding"])
@pytest.mark.parametrize("op", OPS)
def test_only_the_rest_of_the_example_is_spoilt(op, token, spoilt, value, backend, device):
    build, axis, names = OPS[op]
    call, tensors = build()
    tensors |= {"segments": SEGMENTS, "mask": MASK}
    sound = call(ops, cases.placed(tensors, device)).movedim(axis, 1)
    others = [place for place in range(9) if place not in spoilt]
    for name in names:
        bad = tensors[name].clone()
        bad.movedim(axis, 1)[0, token] = value
        out = call(ops, cases.placed(tensors | {name: bad}, device)).movedim(axis, 1)
        assert not any(out[0, place].isfinite().all() for place in spoilt), name
        assert torch.equal(out[0, others], sound[0, others]) and torch.equal(out[1], sound[1]), name


def test_sparse_attention_reads_no_key_of_another_example():
    call, tensors = cases.attention(9, 8, extras="indices")
    tensors["v"][:, :, 0] = torch.nan
    assert call(ops, tensors | {"segments": SEGMENTS})[:, :, 3:].isfinite().all()


@pytest.mark.parametrize("family", ["tiny-gpt-oss", "qwen3_5_moe_text"])
def test_a_model_blames_only_the_example_with_a_nan(family):
    model = tiny(family)
    ids = torch.tensor([[3, 4, 5, 3, 7, 5, 3, 4, 5]])
    model.model.embed_tokens.register_forward_hook(lambda _, __, out: out.masked_fill(ids[..., None] == 7, torch.nan))
    logits = model(ids, position_ids=torch.arange(9)[None] % 3)
    assert logits.isnan().any(dim=2)[0].nonzero().flatten().tolist() == [4, 5]
