"""One call of every op, and one tiny model of every family, for the checks in this folder to run their own way."""

import json
import tempfile
from pathlib import Path

import torch

import fakmodels
from fakmodels import ops
from fakmodels.layers.lora import LoRA
from fakmodels.layers.matrices import named_matrices
from tests.checkpoints import relative_error
from tests.models import new_families

FAMILIES = ["tiny-llama", "tiny-qwen3", "tiny-qwen3-moe", "tiny-gemma", "tiny-gpt-oss"]
ROPE = ops.Rope(16, scaling="yarn", factor=4.0, original_context=64)


def normal(*shape):
    return torch.randn(shape) * 0.3


def packed(format, *shape):
    if format != "mxfp4":
        matrix = ops.quantize(normal(*shape), format)
        return [matrix.blocks, matrix.scales]
    scales = torch.randint(122, 126, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    return [torch.randint(256, (*scales.shape, 16), dtype=torch.uint8), scales]


def _qkv(n):
    return [3 * normal(2, n, heads, 16).transpose(1, 2) for heads in (4, 2, 2)]


def _routed(n):
    return [normal(n, 32), torch.rand(n, 2), torch.rand(n, 4).argsort(dim=1)[:, :2]]


def _labels(n):
    return torch.randint(50, (n,)).index_fill(0, torch.tensor([1, 4]), -100)


def _lora_linear(x, blocks, scales, bias, a, b):
    return ops.linear(x, ops.Weight(ops.Packed(blocks, scales), bias=bias, lora=(a, b, 2.0)))


def _divergence(x, weight, labels, blocks, scales):
    teacher = labels[:, None].mul(torch.arange(32, device=x.device)).sin().to(x.dtype), ops.Packed(blocks, scales)
    options = {"mask": labels >= 0, "reverse": labels % 2 == 0, "teacher_softcap": 3.0, "temperature": 1.5}
    return ops.linear_kl(x, weight, *teacher, **options) + ops.linear_kl(x, weight, *teacher, reduction="sum") / 8


def _packed_moe(x, weights, experts, blocks, scales, bias, a, b, down):
    both = ops.Weight(ops.Packed(blocks, scales), bias=bias, lora=(a, b, 2.0))
    return ops.moe(x, weights, experts, both, None, down, activation="clamped_swiglu", interleaved=True)


def _cached(q, k, v, sinks, positions):
    keys, values = q.new_zeros(2, 2, 20, 16), q.new_zeros(2, 2, 20, 16)
    with torch.no_grad():
        return ops.cached_attention(q, k, v, keys, values, positions, sinks=sinks, window=5) + values.mean()


# name: the call, and its arguments for a length
CASES = {
    "embedding": (
        lambda ids, table: ops.embedding(ids, table, scale=1.5, padding_idx=2),
        lambda n: [torch.randint(5, (2, n)), normal(9, 24)],
    ),
    "linear": (
        lambda x, weight, bias: ops.linear(x, ops.Weight(weight, bias=bias)),
        lambda n: [normal(2, n, 24), normal(10, 24), normal(10)],
    ),
    **{
        f"linear {format} with LoRA": (
            _lora_linear,
            lambda n, format=format: [normal(n, 96), *packed(format, 40, 96), normal(40), normal(3, 96), normal(40, 3)],
        )
        for format in ("int8", "int4", "mxfp4")
    },
    "gated_activation": (
        lambda gate, up: ops.gated_activation(gate, up, activation="gelu_erf"),
        lambda n: [normal(n, 24), normal(n, 24)],
    ),
    "gated_activation, clamped": (
        lambda gate, up: ops.gated_activation(gate, up, activation="clamped_swiglu", limit=0.25),
        lambda n: [normal(n, 24), normal(n, 24)],
    ),
    "gated_ffn": (
        lambda *tensors: ops.gated_ffn(*tensors, activation="gelu_tanh"),
        lambda n: [normal(n, 24), normal(37, 24), normal(37, 24), normal(24, 37)],
    ),
    "rms_norm": (lambda x, weight: ops.rms_norm(x, weight, offset=1.0), lambda n: [normal(n, 24), normal(24)]),
    "rope": (
        lambda x, positions: ops.rope(x, *ROPE.table(positions)),
        lambda n: [_qkv(n)[0], torch.arange(n)[None]],
    ),
    "add and softcap": (lambda x, y: ops.softcap(ops.add(x, y), 0.5), lambda n: [normal(n, 24), normal(n, 24)]),
    "attention": (ops.attention, _qkv),
    "attention with every option": (
        lambda q, k, v, sinks, mask, segments: ops.attention(
            q, k, v, sinks=sinks, window=4, softcap=2.0, mask=mask, segments=segments
        ),
        lambda n: [*_qkv(n), normal(4), torch.rand(2, n) > 0.2, torch.arange(n).expand(2, n) // 5],
    ),
    "sparse attention": (
        lambda q, k, v, ranks: ops.attention(q, k, v, indices=ops.top_k_keys(ranks.float(), 3)),
        lambda n: [*_qkv(n), torch.randint(99, (2, n, n))],
    ),
    "cached_attention": (_cached, lambda n: [*_qkv(n), normal(4), torch.arange(n) - torch.tensor([[0], [1]])]),
    "route": (lambda logits: ops.route(logits, 2, renormalize=True)[0], lambda n: [normal(n, 5)]),
    "sigmoid_route": (
        lambda logits, bias: ops.sigmoid_route(logits, bias / 9, 2, renormalize=True, groups=3, kept_groups=2)[0],
        lambda n: [normal(n, 6), torch.arange(6)],
    ),
    "head_linear": (
        lambda x, matrix, a, b: ops.head_linear(x, ops.Weight(matrix, lora=(a, b)), slice(0, 5), transposed=True),
        lambda n: [normal(n, 3, 5), normal(24, 32), normal(2, 32), normal(24, 2)],
    ),
    "append_rope": (
        lambda still, x, positions: ops.append_rope(still, x, *ops.Rope(8).table(positions), interleaved=True),
        lambda n: [normal(2, 3, n, 5), normal(2, 3, n, 8), torch.arange(n)[None]],
    ),
    "layer_norm": (lambda *tensors: ops.layer_norm(*tensors), lambda n: [normal(n, 8), normal(8), normal(8)]),
    "moe": (
        lambda *tensors: ops.moe(*tensors, activation="silu"),
        lambda n: [*_routed(n), normal(5, 24, 32), normal(5, 24, 32), normal(5, 32, 24)],
    ),
    "moe on lists": (
        lambda x, weights, experts, *stacks: ops.moe(x, weights, experts, *map(list, stacks), activation="silu"),
        lambda n: [*_routed(n), normal(5, 24, 32), normal(5, 24, 32), normal(5, 32, 24)],
    ),
    "moe mxfp4 with LoRA": (
        _packed_moe,
        lambda n: [
            *_routed(n),
            *packed("mxfp4", 5, 48, 32),
            *(normal(5, *shape) for shape in ((48,), (3, 32), (48, 3), (32, 24))),
        ],
    ),
    "linear_cross_entropy": (
        lambda x, weight, labels: ops.linear_cross_entropy(x, weight, labels, softcap=2.0),
        lambda n: [normal(n, 24), normal(50, 24), _labels(n)],
    ),
    "linear_kl": (_divergence, lambda n: [normal(n, 24), normal(50, 24), _labels(n), *packed("int8", 53, 32)]),
    "token_logprobs": (
        lambda x, weight, labels, a, b: ops.token_logprobs(x, ops.Weight(weight, lora=(a, b, 2.0)), labels),
        lambda n: [normal(n, 24), normal(50, 24), _labels(n), normal(3, 24), normal(50, 3)],
    ),
}


def results(call, arguments, device="cpu", dtype=torch.float32):
    """The output, and then the gradient of each float argument."""
    arguments = [x.detach().to(device, dtype if x.is_floating_point() else None) for x in arguments]
    leaves = [x.requires_grad_() for x in arguments if x.is_floating_point()]
    out = call(*arguments)
    if not out.requires_grad:
        return [out]
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [out, *torch.autograd.grad(out, leaves, upstream)]


def assert_close(actual, expected, tolerance=1e-5):
    errors = [relative_error(a, b) for a, b in zip(actual, expected, strict=True)]
    assert all(error <= tolerance for error in errors), errors


def built(family, **options):
    """From the name of a config, or of one of `new_families.TINY`."""
    if family not in new_families.TINY:
        return fakmodels.build(family, **options)
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "config.json"
        settings = new_families.settings_of(family) | {"model_type": family.partition(":")[0]}
        config.write_text(json.dumps(settings), encoding="utf-8")
        return fakmodels.build(config, **options)


def tiny(family, device="cpu", dtype=torch.float32):
    """Weights are drawn large, so that a fault would move the output."""
    torch.manual_seed(0)
    model = built(family)
    for name, parameter in model.named_parameters():
        parameter.data += torch.randn_like(parameter) * (0.1 if "norm" in name or parameter.dim() > 1 else 1.0)
    new_families.keep_scores_from_zero(model)
    return model.to(device, dtype)


def pack_and_adapt(model, format):
    """As for QLoRA: every matrix that can be is packed, and each but the embedding and head gets an adapter."""
    model.requires_grad_(False)
    for path, module, name in list(named_matrices(model)):
        matrix = module.matrix(name)
        *stack, outputs, inputs = matrix.shape
        if inputs % 32 == 0:
            module.pack(name, ops.quantize(matrix, format))
        if ".layers." in path:
            a, b = (torch.randn(*stack, *shape).to(matrix.device) / 20 for shape in ((4, inputs), (outputs, 4)))
            module.adapt(name, LoRA(a, b, 2.0))
    return model


def loss_and_gradients(model, ids, call=None, **options):
    loss = (model if call is None else call)(ids, labels=ids, **options)
    trained = [p for name, p in model.named_parameters() if p.requires_grad and ".indexer." not in name]
    return [loss, *torch.autograd.grad(loss, trained)]
