"""Bad shapes, dtypes, devices and sizes are refused before a kernel runs."""

import pytest
import torch

from fakmodels import ops
from tests.ops import cases
from tests.ops.cases import TINY, placed

ANY_LEADING_AXES = (
    "linear",
    "multi_linear",
    "head_linear",
    "ffn",
    "multiply",
    "log_decay",
    "layer_norm",
    "stream_norm",
)


@pytest.mark.parametrize("build", TINY)
def test_spoiling_any_one_argument_is_refused(build, device):
    case = build()
    tensors = placed(case.tensors, device)
    for name, tensor in tensors.items():
        spoilt = [tensor.detach().to(torch.int16)]
        if len(tensors) > 1:
            spoilt += [tensor.to("meta")] + ([] if name == "ids" or build.func is cases.norm else [tensor[None, None]])
        if name in ("x", "gate", "q") and build.func is not cases.rope and len(tensors) > 1:
            spoilt.append(tensor[..., :-1])
        for wrong in spoilt:
            if name == "x" and wrong.dim() > tensor.dim() and build.func.__name__ in ANY_LEADING_AXES:
                continue
            with pytest.raises((ValueError, TypeError)) as refusal:
                case.call(ops, tensors | {name: wrong})
            assert "\n" not in str(refusal.value)


REFUSALS = [
    ("unknown activation 'gelu'", lambda z, n: ops.gated_activation(z(2), z(2), activation="gelu")),
    ("activation", lambda z, n: ops.gated_activation(z(2), z(2))),
    ("limit must be positive", lambda z, n: ops.gated_activation(z(2), z(2), activation="silu", limit=float("nan"))),
    ("up must have shape", lambda z, n: ops.gated_activation(z(5), z(4), activation="silu")),
    ("up must have shape", lambda z, n: ops.gated_activation(z(2, 5), z(5), activation="silu")),
    ("dtypes differ", lambda z, n: ops.gated_activation(z(2), z(2).half(), activation="silu")),
    ("down must have shape", lambda z, n: ops.gated_ffn(z(2, 3), z(4, 3), z(4, 3), z(4, 3), activation="silu")),
    ("or narrower", lambda z, n: ops.linear(z(2, 3).bfloat16(), z(4, 3))),
    ("or narrower", lambda z, n: ops.linear(z(2, 3).bfloat16(), z(4, 3).half())),
    ("at least one axis", lambda z, n: ops.linear(z(), z(4, 1))),
    ("not list", lambda z, n: ops.linear([1.0], z(4, 1))),
    ("dense tensor", lambda z, n: ops.linear(torch.eye(2).to_sparse(), z(4, 2))),
    ("bias of weight", lambda z, n: ops.linear(z(2, 3), ops.Weight(z(4, 3), bias=z(3)))),
    ("LoRA B", lambda z, n: ops.linear(z(2, 3), ops.Weight(z(4, 3), lora=(z(2, 3), z(4, 1))))),
    ("blocks must have shape", lambda z, n: ops.Packed(z(4, 2, 32).byte(), z(4, 2).byte())),
    ("no packed format", lambda z, n: ops.Packed(z(4, 2, 16), z(4, 2))),
    ("multiple of 32", lambda z, n: ops.quantize(z(4, 33), "int8")),
    ("unknown quantisation", lambda z, n: ops.quantize(z(4, 32), "int3")),
    ("not finite", lambda z, n: ops.quantize(z(4, 32) / 0, "int4")),
    ("not finite", lambda z, n: ops.quantize(z(4, 32).index_fill(1, n(7), torch.nan), "int8")),
    ("not finite", lambda z, n: ops.quantize((z(4, 32) + 1).index_fill(1, n(7), torch.nan), "int4")),
    ("too large for int8", lambda z, n: ops.quantize(z(4, 32) + 1e10, "int8")),
    ("token id -1", lambda z, n: ops.embedding(n(0, -1), z(5, 3))),
    ("token id 5", lambda z, n: ops.embedding(n(5, 0), z(5, 3))),
    ("token id 4294967296", lambda z, n: ops.embedding(n(2**32), z(5, 3))),
    ("token id 5", lambda z, n: ops.embedding(n(5).int(), z(5, 3))),
    ("padding_idx", lambda z, n: ops.embedding(n(0), z(5, 3), padding_idx=5)),
    ("label 7", lambda z, n: ops.linear_cross_entropy(z(1, 3), z(7, 3), n(7))),
    ("label -1", lambda z, n: ops.linear_cross_entropy(z(1, 3), z(7, 3), n(-1))),
    ("eps", lambda z, n: ops.rms_norm(z(3), z(3), eps=-1)),
    ("eps must be a number", lambda z, n: ops.rms_norm(z(3), z(3), eps=None)),
    ("even head size", lambda z, n: ops.rope(z(1, 1, 2, 3), z(1, 2, 1), z(1, 2, 1))),
    ("cos must have shape", lambda z, n: ops.rope(z(1, 1, 2, 4), z(1, 3, 2), z(1, 3, 2))),
    ("RoPE type 'dynamic'", lambda z, n: ops.Rope(8, scaling="dynamic")),
    ("cannot share", lambda z, n: ops.attention(z(1, 3, 2, 4), z(1, 2, 2, 4), z(1, 2, 2, 4))),
    ("cannot line up", lambda z, n: ops.attention(z(1, 1, 3, 4), z(1, 1, 2, 4), z(1, 1, 2, 4))),
    ("v must have shape", lambda z, n: ops.attention(z(1, 1, 2, 4), z(1, 1, 2, 4), z(1, 1, 3, 4))),
    ("window", lambda z, n: ops.attention(*[z(1, 1, 2, 4)] * 3, window=0)),
    ("softcap", lambda z, n: ops.attention(*[z(1, 1, 2, 4)] * 3, softcap=0)),
    ("sinks must have shape", lambda z, n: ops.attention(*[z(1, 1, 2, 4)] * 3, sinks=z(2))),
    ("key index 1", lambda z, n: ops.attention(*[z(1, 1, 1, 4)] * 3, indices=n(1)[None, None])),
    ("key index -2", lambda z, n: ops.attention(*[z(1, 1, 1, 4)] * 3, indices=n(-2)[None, None])),
    ("with room", lambda z, n: ops.cached_attention(*[z(1, 1, 2, 4)] * 3, *[z(1, 1, 1, 4)] * 2, n(0, 1)[None])),
    ("cache row 1", lambda z, n: ops.cached_attention(*[z(1, 1, 1, 4)] * 5, n(0)[None], rows=n(1))),
    ("keys must have", lambda z, n: ops.cached_attention(*[z(1, 1, 1, 4)] * 3, *[z(1, 1, 2, 2)] * 2, n(0)[None])),
    ("k must be", lambda z, n: ops.route(z(2, 3), 4, renormalize=True)),
    ("k must be", lambda z, n: ops.route(z(2, 3), 0, renormalize=True)),
    ("k must be", lambda z, n: ops.sigmoid_route(z(2, 4), z(4), 3, renormalize=True, groups=2)),
    ("equal groups", lambda z, n: ops.sigmoid_route(z(2, 5), z(5), 1, renormalize=True, groups=2)),
    ("kept groups", lambda z, n: ops.sigmoid_route(z(2, 4), z(4), 1, renormalize=True, kept_groups=2)),
    ("bias must have", lambda z, n: ops.sigmoid_route(z(2, 4), z(3), 1, renormalize=True)),
    ("each of 3 heads", lambda z, n: ops.head_linear(z(2, 3, 4), z(7, 4), slice(0, 2))),
    ("rows must be 4", lambda z, n: ops.head_linear(z(2, 3, 4), z(9, 4), slice(0, 4), transposed=True)),
    ("still must have", lambda z, n: ops.append_rope(z(1, 2, 3, 4), z(1, 1, 3, 4), z(1, 3, 2), z(1, 3, 2))),
    ("k must be", lambda z, n: ops.top_k_keys(z(2, 3), 0)),
    ("expert 2", lambda z, n: ops.moe(z(3), z(1), n(2), *[z(2, 3, 3)] * 3, activation="silu")),
    ("expert -1", lambda z, n: ops.moe(z(3), z(1), n(-1), *[z(2, 3, 3)] * 3, activation="silu")),
    ("even number", lambda z, n: ops.moe(z(3), z(1), n(0), z(2, 3, 3), None, z(2, 3, 1), activation="silu")),
    ("not be empty", lambda z, n: ops.moe(z(3), z(1), n(0), [], [], [], activation="silu")),
    ("one shape", lambda z, n: ops.moe(z(3), z(1), n(0), *[[z(3, 3), z(2, 3)]] * 3, activation="silu")),
    ("unknown back end", lambda z, n: ops.use_backend("cuda").__enter__()),
]


@pytest.mark.parametrize(("message", "call"), REFUSALS, ids=[message for message, _ in REFUSALS])
def test_the_message_names_the_cause(message, call, backend, device):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call(lambda *shape: torch.zeros(shape, device=device), lambda *values: torch.tensor(values, device=device))


def test_sizes_that_overflow_are_refused(backend, device):
    def huge(*shape, dtype=torch.float32):
        return torch.zeros((), dtype=dtype, device=device).expand(shape)

    for call in (
        lambda: ops.linear(huge(2**33, 2), huge(2**33, 2)),
        lambda: ops.gated_ffn(huge(2**33, 2), huge(2**33, 2), huge(2**33, 2), huge(2, 2**33), activation="silu"),
        lambda: ops.embedding(huge(2**33, dtype=torch.long), huge(2, 2**33)),
        lambda: ops.attention(huge(1, 1, 2**25, 2), huge(1, 1, 2**25, 2), huge(1, 1, 2**25, 2**37)),
    ):
        with pytest.raises(ValueError, match="overflows 64-bit"):
            call()


def test_real_sizes_are_accepted(backend):
    with torch.device("meta"):
        x, gate, table = torch.empty(2048, 4096), torch.empty(12288, 4096), torch.empty(151_936, 4096)
        assert ops.gated_ffn(x, gate, gate, gate.T, activation="silu").shape == (2048, 4096)
        assert ops.embedding(torch.empty(2048, dtype=torch.long), table).shape == (2048, 4096)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_logits_still_choose_real_and_distinct_experts(backend, device):
    logits = torch.tensor([[torch.nan] * 4, [0, torch.nan, 1, 2], [-torch.inf] * 4, [0] + [-torch.inf] * 3])
    for row in ops.route(logits.to(device), 3, renormalize=True)[1].tolist():
        assert len(set(row)) == 3 and set(row) <= {0, 1, 2, 3}
