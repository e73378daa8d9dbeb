"""One list of cases for every back end, and the means to run a case through the ops and through the reference.

TINY is for gradcheck and for behaviour, SMALL is quick even in an interpreter, and LARGE crosses the tile sizes.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

from fakmodels import ops
from tests.checkpoints import relative_error

ACTIVATIONS = ("silu", "gelu_tanh", "gelu_erf", "clamped_swiglu")
FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16
PACKED = ("int8", "int4", "mxfp4")
# The formats that checkpoints are imported into, and about how large a code is
IMPORTED = {"nvfp4": 3, "fp8": 100, "nf4": 0.5, "affine4": 5, "affine8": 70}
IMPORTED |= {f"{name}_reordered": IMPORTED[name] for name in ("affine4", "affine8")}
# GGUF's types: where a block's float16 factors lie, and about how large its other bytes make a weight
GGUF = {
    "q8_0": ((0,), 70),
    "q4_0": ((0,), 5),
    "q4_1": ((0, 2), 9),
    "q5_0": ((0,), 9),
    "q5_1": ((0, 2), 18),
    "iq4_nl": ((0,), 70),
    "mxfp4_gguf": ((), 3),
    "q2_k": ((80, 82), 20),
    "q3_k": ((108,), 45),
    "q4_k": ((0, 2), 320),
    "q5_k": ((0, 2), 650),
    "q6_k": ((208,), 1400),
    "iq4_xs": ((0,), 1300),
    "iq1_s": ((0,), 8),
    "iq1_m": ((), 8),
    "iq2_xxs": ((0,), 50),
    "iq2_xs": ((0,), 50),
    "iq2_s": ((0,), 50),
    "iq3_xxs": ((0,), 150),
    "iq3_s": ((0,), 150),
}
WIDENED = ("fp8", "nf4", *(name for name in GGUF if name.startswith(("iq1", "iq2", "iq3"))))  # x is never rounded


class Case(NamedTuple):
    call: Callable  # (ops or ops.reference, tensors) -> a tensor
    tensors: dict  # on the CPU; the floating-point ones are differentiated


def matrix(*shape, stored=FP32, group=None):
    """Random weights that keep activations near 1. Packed ones use every code, and scales of both signs."""
    if stored in GGUF:
        return gguf_matrix(shape, stored)
    if stored in IMPORTED:
        return imported_matrix(shape, stored, group)
    if stored not in PACKED:
        return (torch.randn(shape) * max(shape[-1], 1) ** -0.5).to(stored)
    blocks = (*shape[:-1], shape[-1] // 32)
    size = (torch.rand(blocks) + 0.5) * shape[-1] ** -0.5
    if stored == "int8":
        return ops.Packed(torch.randint(-127, 128, (*blocks, 32)).to(torch.int8), (size / 70).half().view(torch.int16))
    codes = torch.randint(256, (*blocks, 16)).to(torch.uint8)
    if stored == "int4":
        return ops.Packed(codes, (size / 5 * torch.randn(blocks).sign()).half().view(torch.int16))
    return ops.Packed(codes, ((size / 3).log2().round() + 127).to(torch.uint8))


def imported_matrix(shape, name, group):
    packed = ops.Packed.empty(shape, name.removesuffix("_reordered"), "cpu", group)
    blocks = packed.blocks.random_(256)
    size = (torch.rand(packed.scales.shape) + 0.5) * max(shape[-1], 1) ** -0.5 / IMPORTED[name]
    if name == "nvfp4":
        packed.scales.view(torch.uint8).random_(127)
        packed.scales[..., :2] = (size[..., :1] / 100).view(torch.int16)
        return packed
    if name == "fp8":
        blocks[blocks % 128 == 127] = 0  # NaN
    scales = (size * torch.randn(size.shape).sign()).half().float()
    if name.startswith("affine"):
        scales[..., 1::2] = scales[..., 0::2] * -IMPORTED[name] * (torch.rand(size[..., 1::2].shape) + 1).bfloat16()
    packed.scales.copy_(scales.view(torch.int32))
    return packed if name == packed.format else packed.reordered(torch.rand(*shape[:-2], shape[-1]).argsort())


def gguf_matrix(shape, name):
    places, typical = GGUF[name]
    packed = ops.Packed.empty(shape, name, "cpu")
    blocks = packed.blocks.random_(256)
    size = (torch.rand(*blocks.shape[:-1], 1) + 0.5) * max(shape[-1], 1) ** -0.5 / typical
    for place in places:
        blocks[..., place : place + 2] = (size * torch.randn(size.shape).sign()).half().view(torch.uint8)
    if name == "iq1_m":  # its float16 lies in the top four bits of the last four words
        for index in range(4):
            quarter = size.half().view(torch.int16)[..., 0] >> 4 * index & 15
            blocks[..., 49 + 2 * index] = blocks[..., 49 + 2 * index] & 15 | quarter << 4
    elif not places:
        blocks[..., :1] = size.log2().round() + 127
    return packed


def projection(name, *shape, stored=FP32, bias=False, rank=0, group=None):
    *stack, outputs, inputs = shape
    tensors = {name: matrix(*shape, stored=stored, group=group)}
    if bias:
        tensors[f"{name}.bias"] = torch.randn(*stack, outputs).to(BF16 if isinstance(stored, str) else stored)
    if rank:
        tensors |= {f"{name}.a": matrix(*stack, rank, inputs), f"{name}.b": matrix(*stack, outputs, rank)}
    return tensors


def weight(t, name):
    lora = (t[f"{name}.a"], t[f"{name}.b"], 0.7) if f"{name}.a" in t else None
    return ops.Weight(t[name], bias=t.get(f"{name}.bias"), lora=lora)


def embedding(count, vocabulary, width, dtype=FP32, stored=FP32, **options):
    def call(o, t):
        exact = getattr(t["table"], "dtype", None) == torch.float64
        return o.embedding(t["ids"], t["table"], dtype=torch.float64 if exact else dtype, **options)

    ids = torch.randint(vocabulary, (2, count))
    return Case(call, {"ids": ids, "table": matrix(vocabulary, width, stored=stored)})


def sharded_embedding(count, rows, width, shard_rows, stored=FP32):
    def call(o, t):
        shards = [t[name] for name in tables]
        exact = getattr(shards[0], "dtype", None) == torch.float64
        return o.sharded_embedding(t["ids"], shards, dtype=torch.float64 if exact else FP32)

    starts = range(0, rows, shard_rows)
    tables = {f"from {start}": matrix(min(shard_rows, rows - start), width, stored=stored) for start in starts}
    return Case(call, tables | {"ids": torch.randint(rows, (2, count))})


def linear(rows, inputs, outputs, dtype=FP32, **kind):
    tensors = {"x": torch.randn(rows, inputs).to(dtype)} | projection("w", outputs, inputs, **kind)
    return Case(lambda o, t: o.linear(t["x"], weight(t, "w")), tensors)


def multi_linear(rows, inputs, widths, dtype=FP32, **kind):
    """The outputs, one after another."""
    names = [f"w{index}" for index in range(len(widths))]
    tensors = {"x": torch.randn(rows, inputs).to(dtype)}
    for name, outputs in zip(names, widths, strict=True):
        tensors |= projection(name, outputs, inputs, **kind)

    def call(o, t):
        weights = [weight(t, name) for name in names]
        each = o.multi_linear(t["x"], weights) if o is ops else [o.linear(t["x"], one) for one in weights]
        return torch.cat([y.flatten() for y in each])

    return Case(call, tensors)


def norm(*shape, dtype=FP32, stored=FP32, **options):
    tensors = {"x": torch.randn(shape).to(dtype), "w": torch.randn(shape[-1]).to(stored)}
    return Case(lambda o, t: o.rms_norm(t["x"], t["w"], eps=1e-2, **options), tensors)


def rope(length, dim, dtype=FP32, table_rows=2):
    angles = torch.randn(table_rows, length, dim // 2) * 3

    def call(o, t):
        return o.rope(t["x"].transpose(1, 2), *(1.3 * wave.to(t["x"].device) for wave in (angles.cos(), angles.sin())))

    return Case(call, {"x": torch.randn(2, length, 3, dim).to(dtype)})


def residual_norm(*shape, dtype=FP32, stored=FP32, has_branch=True, **options):
    """The sum, and then its norm."""
    tensors = {name: torch.randn(shape).to(dtype) for name in ("x", "branch")[: 1 + has_branch]}

    def call(o, t):
        if o is ops:
            return torch.cat(o.residual_norm(t["x"], t.get("branch"), ops.Norm(t["w"], 1e-2, **options)))
        total = t["x"] + t.get("branch", 0)
        return torch.cat((total, o.rms_norm(total, t["w"], eps=1e-2, **options)))

    return Case(call, tensors | {"w": torch.randn(shape[-1]).to(stored)})


def normed_rope(length, heads, dim, dtype=FP32, stored=FP32, table_rows=2, **options):
    angles = torch.randn(table_rows, length, dim // 2) * 3

    def call(o, t):
        table = [1.3 * wave.to(t["x"].device) for wave in (angles.cos(), angles.sin())]
        if o is ops:
            return o.normed_rope(t["x"], ops.Norm(t["w"], 1e-2, **options), *table)
        return o.rope(o.rms_norm(t["x"], t["w"], eps=1e-2, **options).transpose(1, 2), *table).transpose(1, 2)

    return Case(call, {"x": torch.randn(2, length, heads, dim).to(dtype), "w": torch.randn(dim).to(stored)})


def add(*shape, dtype=FP32):
    return Case(lambda o, t: o.add(t["x"], t["y"]), {name: torch.randn(shape).to(dtype) for name in "xy"})


def softcap(*shape, dtype=FP32):
    return Case(lambda o, t: o.softcap(t["x"], 1.5), {"x": 2 * torch.randn(shape).to(dtype)})


def bare_norm(*shape, dtype=FP32):
    """No weight, and rows that lie apart."""
    return Case(lambda o, t: o.rms_norm(t["x"][..., 1:], None, eps=1e-2), {"x": torch.randn(shape).to(dtype)})


def partial_rope(length, dim, pairs, dtype=FP32):
    angles = torch.randn(2, length, pairs) * 3

    def call(o, t):
        cos, sin = (wave.to(t["x"].device) for wave in (angles.cos(), angles.sin()))
        return o.rope(t["x"].transpose(1, 2), cos, sin, partial=True)

    return Case(call, {"x": torch.randn(2, length, 3, dim).to(dtype)})


def multiply(*shape, by, dtype=FP32, stored=FP32):
    """`by` is a number, or the other tensor's shape."""
    tensors = {"x": torch.randn(shape).to(dtype)}
    if isinstance(by, tuple):
        tensors["y"] = torch.randn(by).to(stored)
    return Case(lambda o, t: o.multiply(t["x"], t.get("y", by)), tensors)


def sigmoid(*shape, dtype=FP32):
    return Case(lambda o, t: o.sigmoid(t["x"][..., 1:]), {"x": 2 * torch.randn(shape).to(dtype)})


def silu(*shape, dtype=FP32):
    return Case(lambda o, t: o.silu(t["x"][..., 1:], 0.3), {"x": 6 * torch.randn(shape).to(dtype)})


def drawn(dtype, **shapes):
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def copy_streams(tokens, streams, width, dtype=FP32):
    return Case(lambda o, t: o.copy_streams(t["x"], streams), drawn(dtype, x=(2, tokens, width)))


def stream_norm(tokens, streams, width, dtype=FP32, stored=FP32):
    tensors = drawn(dtype, x=(2, tokens, streams, width)) | drawn(stored, weight=(streams, width))
    return Case(lambda o, t: o.stream_norm(**t, eps=1e-2, offset=1.0), tensors)


def read_streams(*shape, dtype=FP32):
    return Case(lambda o, t: o.read_streams(**t), drawn(dtype, x=(2, *shape), logits=(2, *shape)))


def write_streams(tokens, streams, width, dtype=FP32):
    tensors = drawn(dtype, x=(2, tokens, streams, width), y=(2, tokens, width), logits=(2, tokens, streams))
    return Case(lambda o, t: o.write_streams(**t), tensors)


def gate_streams(tokens, streams, width, dtype=FP32):
    """The scores have both signs, and keep away from 0, where the root is steep."""
    tensors = drawn(dtype, q=(2, tokens, streams, width), v=(2, tokens, width))
    signs = torch.randn(2, tokens, streams, 1).sign()
    tensors["k"] = (tensors["q"] * signs * (0.1 + torch.rand(width))).to(dtype)
    return Case(lambda o, t: o.gate_streams(**t), tensors)


STREAMS = (copy_streams, stream_norm, read_streams, write_streams, gate_streams)


def log_decay(rows, heads, stored=FP32):
    tensors = {"x": 8 * torch.randn(2, rows, heads)}
    tensors |= {name: torch.randn(heads).to(stored) for name in ("log_rate", "bias")}
    return Case(lambda o, t: o.log_decay(**t), tensors)


def padding_and_packing(length, extras):
    tensors = {}
    if "mask" in extras:  # left padding in one row, and holes in the other
        tensors["mask"] = torch.stack((torch.arange(length) >= length // 2, torch.rand(length) > 0.3))
    if "segments" in extras:  # a value that comes back is a new example
        tensors["segments"] = (torch.rand(2, length) < 3 / length).cumsum(1) % 2
    return tensors


def causal_conv(length, channels, taps=4, dtype=FP32, stored=FP32, extras="", dilation=1):
    tensors = {"x": torch.randn(2, length, channels).to(dtype), "weight": matrix(channels, taps, stored=stored)}
    return Case(lambda o, t: o.causal_conv(**t, dilation=dilation), tensors | padding_and_packing(length, extras))


def gated_delta(length, key_dim, value_dim, heads=(2, 4), dtype=FP32, extras="", decay=0.1, normalize=False):
    key_heads, value_heads = heads
    size = 1 if normalize else 0.7 * key_dim**-0.5  # long keys would make the state grow without bound
    tensors = {
        "q": torch.randn(2, key_heads, length, key_dim).to(dtype),
        "k": (size * torch.randn(2, key_heads, length, key_dim)).to(dtype),
        "v": torch.randn(2, value_heads, length, value_dim).to(dtype),
        "g": -decay * torch.rand(2, value_heads, length) ** 4,
        "beta": torch.rand(2, value_heads, length).to(dtype),
    }
    return Case(lambda o, t: o.gated_delta(**t, normalize=normalize), tensors | padding_and_packing(length, extras))


def gate(*shape, activation, dtype=FP32):
    tensors = {name: (3 * torch.randn(shape)).to(dtype) for name in ("gate", "up")}
    return Case(lambda o, t: o.gated_activation(*t.values(), activation=activation, alpha=1.4, limit=2.5), tensors)


def ffn(rows, width, inner, activation="silu", dtype=FP32, **kind):
    def call(o, t):
        return o.gated_ffn(
            t["x"], *(weight(t, name) for name in ("gate", "up", "down")), activation=activation, limit=1
        )

    tensors = {"x": torch.randn(1, rows, width).to(dtype)} | projection("gate", inner, width, **kind)
    return Case(call, tensors | projection("up", inner, width, **kind) | projection("down", width, inner, **kind))


def attention(length, dim, *, heads=(4, 2), past=0, v_dim=None, dtype=FP32, extras="", top=3, **options):
    """`extras` names the optional tensors: sinks, mask, segments, indices, head_indices."""
    keys, extras = past + length, extras.split()
    tensors = {
        "q": torch.randn(2, heads[0], length, dim).to(dtype),
        "k": torch.randn(2, heads[1], keys, dim).to(dtype),
        "v": torch.randn(2, heads[1], keys, v_dim or dim).to(dtype),
    }
    if "sinks" in extras:
        tensors["sinks"] = (1 + torch.randn(heads[0])).to(dtype)
    tensors |= padding_and_packing(keys, extras)
    if "indices" in extras:  # with repeats, empty places and future keys
        tensors["indices"] = torch.randint(-1, keys, (2, length, top))
    if "head_indices" in extras:
        tensors["indices"] = torch.randint(-1, keys, (2, heads[0], length, top), dtype=torch.int32)
    return Case(lambda o, t: o.attention(**t, **options), tensors)


def route(tokens, experts, k, renormalize, dtype=FP32):
    logits = torch.randn(tokens, experts).to(dtype)
    return Case(lambda o, t: o.route(t["logits"], k, renormalize=renormalize)[0], {"logits": logits})


def sigmoid_route(tokens, experts, k, renormalize, dtype=FP32, **options):
    bias = torch.randn(experts) / 4

    def call(o, t):
        return o.sigmoid_route(t["logits"], bias.to(t["logits"].device), k, renormalize=renormalize, **options)[0]

    return Case(call, {"logits": torch.randn(tokens, experts).to(dtype)})


def head_linear(tokens, heads, width, size, rows, transposed=False, dtype=FP32, **kind):
    """x is a part of wider heads, as a query's still channels are."""
    channels = rows[1] - rows[0] if transposed else width
    tensors = {"x": torch.randn(tokens, heads, channels + 2).to(dtype)} | projection("w", heads * size, width, **kind)

    def call(o, t):
        return o.head_linear(t["x"][..., :-2], weight(t, "w"), slice(*rows), transposed=transposed)

    return Case(call, tensors)


def append_rope(length, channels, dim, interleaved, heads=3, dtype=FP32, table_rows=2):
    """All heads turn the same channels, as keys do."""
    angles = torch.randn(table_rows, length, dim // 2) * 3

    def call(o, t):
        table = (1.3 * wave.to(t["x"].device) for wave in (angles.cos(), angles.sin()))
        x = t["x"].expand(heads, *t["x"].shape).transpose(0, 1)
        return o.append_rope(t["still"].transpose(1, 2)[..., 1:], x, *table, interleaved=interleaved)

    still = torch.randn(2, length, heads, 1 + channels)
    return Case(call, {"x": torch.randn(2, length, dim).to(dtype), "still": still.to(dtype)})


def layer_norm(rows, width, dtype=FP32, stored=FP32):
    tensors = {name: torch.randn(width).to(stored) for name in ("weight", "bias")}
    tensors["x"] = (torch.randn(rows, width) + 2).to(dtype)
    return Case(lambda o, t: o.layer_norm(t["x"], t["weight"], t["bias"], eps=0.1), tensors)


def moe(tokens, width, inner, layout="stacked", experts=3, k=2, activation="silu", dtype=FP32, **kind):
    """Layouts: stacked, listed, or gate and up in one matrix, as halves or interleaved."""
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    if layout in ("halves", "interleaved"):
        shapes = {"gate": (2 * inner, width), "down": (width, inner)}
    tensors = {
        "x": torch.randn(tokens, width).to(dtype),
        "weights": torch.rand(tokens, k).to(dtype),
        "experts": torch.rand(tokens, experts).argsort(1)[:, :k].contiguous(),
    }
    for name, shape in shapes.items():
        if layout == "listed":
            for expert in range(experts):
                tensors |= projection(f"{name}{expert}", *shape, **kind)
        else:
            tensors |= projection(name, experts, *shape, **kind)

    def call(o, t):
        if layout == "listed":
            found = {name: [weight(t, f"{name}{expert}") for expert in range(experts)] for name in shapes}
        else:
            found = {"up": None} | {name: weight(t, name) for name in shapes}
        options = {"activation": activation, "limit": 1, "interleaved": layout == "interleaved"}
        return o.moe(t["x"], t["weights"], t["experts"], **found, **options)

    return Case(call, tensors)


def loss(rows, width, vocabulary, dtype=FP32, softcap=None, num_items=None, **kind):
    def call(o, t):
        return o.linear_cross_entropy(t["x"], weight(t, "head"), t["labels"], softcap=softcap, num_items=num_items)

    labels = torch.randint(vocabulary, (1, rows))
    labels[:, 1::3] = -100
    tensors = {"x": torch.randn(1, rows, width).to(dtype), "labels": labels}
    return Case(call, tensors | projection("head", vocabulary, width, **kind))


def case(build, *sizes, **options):
    words = [build.__name__, "x".join(map(str, sizes)), *(f"{name}={value}" for name, value in options.items())]
    return pytest.param(partial(build, *sizes, **options), id="-".join(words).replace("torch.", "").replace(" ", "+"))


def in_pairs(first, second, third):
    """Combinations in which every two values of different axes meet at least once. The longest axis comes first."""
    assert len(first) >= len(second) >= len(third)
    return [(a, b, third[(i + j) % len(third)]) for i, a in enumerate(first) for j, b in enumerate(second)]


ALL = {"bias": True, "rank": 2}
# (activations, weights)
PRECISIONS = [{"stored": stored} for stored in (BF16, FP16, *PACKED)] + [
    {"dtype": dtype, "stored": stored}
    for dtype, stored in ((BF16, BF16), (FP16, FP16), (BF16, "int4"), (BF16, "mxfp4"))
]

TINY = [
    case(embedding, 4, 5, 3, scale=1.7),
    case(linear, 3, 5, 4),
    case(linear, 3, 5, 4, **ALL),
    case(multi_linear, 3, 5, (4, 2, 2), **ALL),
    case(norm, 3, 5),
    case(norm, 2, 2, 2, 6, offset=1.0),
    case(rope, 3, 4),
    case(rope, 3, 4, table_rows=1),
    case(add, 2, 3),
    case(softcap, 2, 3),
    *(case(gate, 3, 5, activation=name) for name in ACTIVATIONS),
    *(case(ffn, 3, 5, 4, activation=name, **ALL) for name in ACTIVATIONS),
    case(attention, 9, 2, window=4, extras="sinks"),
    case(attention, 4, 3, heads=(2, 1), past=2, v_dim=2, softcap=1.5, scale=0.9),
    case(attention, 6, 2, heads=(2, 2), extras="mask segments"),
    case(attention, 5, 2, heads=(2, 1), v_dim=3, softcap=1.5, extras="sinks indices"),
    case(attention, 4, 2, heads=(2, 1), past=2, window=4, extras="head_indices mask segments"),
    case(bare_norm, 3, 5),
    case(partial_rope, 3, 7, 2),
    case(multiply, 2, 3, by=1.7),
    case(multiply, 2, 3, 4, by=(2, 1, 4)),
    case(sigmoid, 2, 3),
    case(log_decay, 2, 3),
    case(silu, 2, 3),
    *(case(op, 2, 3, 4) for op in STREAMS),
    case(sharded_embedding, 4, 7, 3, 3),
    case(causal_conv, 9, 2, taps=3, dilation=2, extras="mask segments"),
    case(causal_conv, 6, 3, extras="mask segments"),
    case(gated_delta, 4, 3, 2, heads=(1, 1), decay=2.0),
    case(gated_delta, 6, 2, 2, heads=(1, 2), normalize=True, extras="mask segments"),
    case(route, 4, 5, 2, True),
    case(route, 4, 5, 2, False),
    case(sigmoid_route, 4, 5, 2, False),
    case(sigmoid_route, 4, 9, 3, True, scale=2.5, groups=3, kept_groups=2),
    case(head_linear, 3, 2, 4, 5, (2, 5), rank=2),
    case(head_linear, 3, 2, 4, 5, (0, 2), transposed=True, rank=2),
    case(append_rope, 3, 0, 4, False, table_rows=1),
    case(append_rope, 3, 3, 4, True),
    case(layer_norm, 3, 5),
    case(moe, 4, 3, 2, **ALL),
    case(moe, 4, 3, 2, layout="listed", activation="gelu_tanh", **ALL),
    case(moe, 4, 3, 2, layout="halves", **ALL),
    case(moe, 4, 3, 2, layout="interleaved", activation="clamped_swiglu", **ALL),
    case(loss, 5, 4, 7),
    case(loss, 5, 4, 7, softcap=1.5, num_items=11, **ALL),
]

# For what does not depend on an op's options: the last case of each op, which is its fullest, and dense attention
ONE_EACH = [
    *{entry.values[0].func: entry for entry in TINY}.values(),
    case(attention, 6, 2, heads=(2, 1), window=4, extras="sinks mask segments"),
]

SMALL = [
    *TINY,
    case(embedding, 13, 7, 33, padding_idx=2),
    *(case(linear, rows, 33, 17, bias=True) for rows in (1, 2, 3, 7, 13, 17)),
    case(linear, 7, 33, 17, stored=BF16),
    *(case(gate, 7, 33, activation=name, dtype=dtype) for name in ACTIVATIONS for dtype in (FP32, BF16, FP16)),
    # Every op multiplies through `Projection`, so linear and moe meet each precision, and the others a few.
    *(case(embedding, 7, 11, 96, scale=1.7, **precision) for precision in PRECISIONS),
    *(case(linear, rows, 96, 33, **ALL, **precision) for precision in PRECISIONS for rows in (1, 13)),
    *(case(multi_linear, 7, 96, (33, 5, 5), **ALL, **precision) for precision in PRECISIONS[::3]),
    *(case(ffn, 7, 32, 96, **ALL, **precision) for precision in PRECISIONS[1::2]),
    *(case(moe, 7, 32, 64, layout="interleaved", **ALL, **precision) for precision in PRECISIONS),
    *(case(loss, 7, 32, 70, softcap=3.0, **precision) for precision in PRECISIONS[::2]),
    *(case(moe, 3, 64, 32, layout=layout, stored="mxfp4") for layout in ("stacked", "listed", "halves")),
    case(moe, 1, 33, 5, experts=5, stored=BF16, bias=True),
    case(norm, 7, 33, stored=BF16, offset=1.0),
    case(norm, 2, 96, stored=FP16),
    case(attention, 1, 16, past=17, extras="sinks"),
    case(attention, 1, 5),
    case(attention, 17, 14, heads=(6, 2), window=1),
    case(attention, 70, 16, heads=(2, 1), window=33, softcap=2.0, extras="sinks segments"),
    case(attention, 13, 33, heads=(3, 1), past=7, v_dim=5, scale=-0.3, extras="mask"),
    case(bare_norm, 7, 34),
    case(partial_rope, 7, 70, 17),
    *(case(multiply, 2, 7, 33, by=by, stored=BF16) for by in ((2, 7, 33), (33,), (1,), (2, 7, 1), (7, 1))),
    case(sigmoid, 7, 34),
    case(log_decay, 7, 19, stored=BF16),
    *(case(silu, 7, 34, dtype=dtype) for dtype in (FP32, BF16)),
    *(case(op, 3, 4, 33, dtype=dtype) for op in STREAMS for dtype in (FP32, BF16)),
    case(stream_norm, 3, 2, 33, stored=BF16),
    *(case(sharded_embedding, 7, 11, 96, 4, stored=stored) for stored in (BF16, "int4")),
    case(causal_conv, 23, 17, dilation=3, extras="mask segments"),
    case(causal_conv, 1, 5),
    case(causal_conv, 9, 33, stored=BF16),
    *(case(causal_conv, 13, 17, taps=taps, extras="mask segments") for taps in (1, 2, 5)),
    case(gated_delta, 1, 5, 3),
    case(gated_delta, 33, 16, 16, normalize=True),
    case(gated_delta, 70, 5, 19, extras="mask segments"),
    case(route, 13, 33, 8, False),
    case(route, 1, 5, 5, True),
    case(sigmoid_route, 13, 33, 8, True, groups=11, kept_groups=5),
    case(sigmoid_route, 1, 6, 2, False, groups=3, kept_groups=1, dtype=BF16),
    *(
        case(head_linear, tokens, 3, 64, 19, rows, transposed=rows[0] == 0, rank=3, **precision)
        for precision in PRECISIONS[::2]
        for tokens, rows in ((1, (0, 7)), (5, (7, 19)))
    ),
    case(append_rope, 7, 33, 38, True, heads=5, dtype=BF16),
    case(layer_norm, 7, 33, stored=BF16),
    case(layer_norm, 7, 33, dtype=FP16, stored=FP16),
    *(
        entry
        for dtype in (BF16, FP16)
        for entry in (
            case(norm, 7, 33, dtype=dtype, stored=dtype, round_first=True),
            case(norm, 7, 33, dtype=dtype, offset=1.0),
            case(rope, 7, 14, dtype=dtype),
            case(add, 7, 33, dtype=dtype),
            case(softcap, 7, 33, dtype=dtype),
            case(attention, 17, 16, dtype=dtype, window=7, softcap=3.0, extras="sinks"),
            case(attention, 13, 16, dtype=dtype, extras="indices"),
            case(route, 13, 17, 4, True, dtype=dtype),
            case(multiply, 7, 33, by=(7, 33), dtype=dtype, stored=dtype),
            case(sigmoid, 7, 33, dtype=dtype),
            case(causal_conv, 7, 33, dtype=dtype, stored=dtype),
            case(gated_delta, 7, 8, 17, dtype=dtype, normalize=True),
        )
    ),
]

LARGE = [
    *(case(embedding, 300, 70, 1100, stored=stored, padding_idx=3) for stored in (FP32, BF16)),
    *(
        case(linear, rows, inputs, outputs, stored=stored, bias=True)
        for rows, (inputs, outputs), stored in in_pairs(
            (1, 2, 3, 7, 13, 17, 70, 300), ((5, 300), (1100, 33), (300, 1100)), (FP32, BF16, FP16)
        )
    ),
    *(
        case(linear, rows, inputs, outputs, stored=stored, **ALL)
        for rows, (inputs, outputs), stored in in_pairs(
            (1, 2, 3, 7, 17, 70, 300), ((32, 5), (96, 1100), (1120, 300)), PACKED
        )
    ),
    *(
        case(linear, rows, inputs, 37, stored=stored, bias=True)
        for stored in GGUF
        for rows, width in ((1, 544), (3, 1120), (23, 576))  # in blocks of 32, each leaves another part of a step
        for inputs in [width if ops.formats.named(stored).block == 32 else 768]
    ),
    *(
        case(linear, rows, inputs, 37, stored=stored, bias=True, group=group)
        for stored in IMPORTED
        for rows, inputs, group in ((1, 544, 544), (2, 1280, 128), (3, 1120, 32), (23, 576, 64), (14, 96, 96))
    ),
    *(case(embedding, 7, 11, 512, scale=1.7, stored=stored) for stored in ("q5_0", "q6_k")),
    *(case(moe, 7, 256, 128, layout="stacked", stored=stored, **ALL) for stored in ("fp8", "affine4_reordered")),
    case(moe, 40, 128, 256, layout="interleaved", stored="nvfp4", **ALL),
    case(loss, 17, 256, 300, stored="affine4_reordered", rank=2),
    *(case(linear, 70, 1280, 300, stored=stored, **ALL) for stored in ("q4_k", "q5_1")),
    case(linear, 13, 256, 33, dtype=BF16, stored="q4_k", **ALL),
    case(ffn, 7, 256, 512, stored="q5_k", **ALL),
    case(loss, 17, 256, 300, stored="q6_k", rank=2),
    *(
        case(moe, tokens, 256, 256, layout=layout, stored=stored, **ALL)
        for tokens, layout, stored in ((1, "stacked", "q4_k"), (7, "listed", "q8_0"), (40, "interleaved", "mxfp4_gguf"))
    ),
    case(linear, 1100, 33, 70, **ALL),
    *(case(norm, rows, width, offset=1.0) for rows, width in ((1, 1100), (300, 5), (70, 300), (300, 1100))),
    *(case(rope, length, dim) for length, dim in ((1, 128), (70, 66), (300, 96))),
    case(add, 300, 1100),
    case(softcap, 300, 1100),
    *(case(gate, *shape, activation=name) for name in ACTIVATIONS for shape in ((1, 131_072), (300, 1100))),
    *(case(ffn, rows, 300, 1100, stored=BF16, **ALL) for rows in (1, 3, 70)),
    case(ffn, 300, 96, 352, stored="int4", activation="gelu_erf", rank=17),
    *(case(attention, length, 16) for length in (64, 65, 97, 129, 300)),
    *(case(attention, 270, 33, window=window, extras="sinks") for window in (1, 7, 64, 100, 129, 1000)),
    *(case(attention, length, 128, heads=(8, 2), past=300, extras="sinks") for length in (1, 2, 7, 130)),
    case(attention, 130, 256, heads=(2, 1), softcap=2.0),
    case(attention, 130, 96, heads=(3, 3), v_dim=33, past=70, window=97, extras="mask"),
    case(attention, 130, 14, heads=(7, 1), v_dim=70, extras="mask segments sinks"),
    case(attention, 300, 64, heads=(2, 1), window=130, past=13, softcap=2.0, extras="segments"),
    case(attention, 300, 64, top=70, extras="indices sinks"),
    case(attention, 130, 576, heads=(20, 1), v_dim=512, top=110, extras="indices mask segments"),
    case(attention, 1, 40, past=400, v_dim=72, top=300, window=350, softcap=2.0, extras="indices sinks"),
    case(multiply, 300, 1100, by=(1100,)),
    case(sigmoid, 300, 1100),
    case(log_decay, 300, 48),
    case(causal_conv, 70, 1100, stored=BF16, extras="mask segments"),
    case(causal_conv, 20, 33, taps=17),
    case(causal_conv, 70, 600, dilation=3, stored=BF16, extras="mask"),
    case(causal_conv, 70, 5, taps=17, dilation=2),
    *(case(op, 13, 4, 1100) for op in STREAMS),
    case(sharded_embedding, 300, 1000, 160, 70),
    case(gated_delta, 64, 128, 128, heads=(1, 1), normalize=True),
    case(gated_delta, 130, 33, 70, heads=(3, 3), normalize=True, extras="segments"),
    case(gated_delta, 130, 16, 16, heads=(1, 3), normalize=True, decay=100.0, extras="mask"),
    case(gated_delta, 5, 300, 3, heads=(1, 1)),
    case(route, 300, 128, 8, True),
    case(route, 70, 300, 17, False),
    case(sigmoid_route, 70, 256, 8, True, scale=2.5, groups=8, kept_groups=4),
    *(
        case(head_linear, tokens, 2, 256, 56, rows, transposed=rows[0] == 0, stored=stored)
        for stored in ("fp8", "nvfp4", "affine4_reordered", "q4_k")
        for tokens, rows in ((3, (0, 24)), (40, (24, 56)))
    ),
    case(append_rope, 70, 512, 64, True),
    *(
        case(moe, tokens, 96, 160, layout=layout, experts=13, k=3, stored=stored, **ALL)
        for tokens in (1, 17, 300)
        for layout, stored in (("stacked", BF16), ("listed", "int8"), ("halves", "int4"), ("interleaved", "mxfp4"))
    ),
    case(moe, 70, 300, 33, experts=70, k=8, bias=True),
    case(loss, 300, 96, 1100, stored=BF16, softcap=3.0),
    case(loss, 70, 33, 5003, **ALL),
]


def is_float(tensor):
    return isinstance(tensor, torch.Tensor) and tensor.is_floating_point()


def placed(tensors, device="cpu", dtype=None, frozen=()):
    """Fresh copies, with the floating-point ones as leaves that want a gradient."""

    def place(name, tensor):
        if isinstance(tensor, ops.Packed):
            return tensor.map(lambda part: part.to(device))
        if not is_float(tensor):
            return tensor.to(device, copy=True)
        return tensor.detach().to(device, dtype, copy=True).requires_grad_(name not in frozen)

    return {name: place(name, tensor) for name, tensor in tensors.items()}


def upstream(out):
    """A gradient for `out` that is the same in every dtype."""
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return (grad * 16).round().div(16).to(out.device, out.dtype)


def differentiate(out, tensors, grad=None):
    """The output and every gradient, by name."""
    leaves = {name: tensor for name, tensor in tensors.items() if is_float(tensor) and tensor.requires_grad}
    if not leaves:
        return {"output": out}
    grad = upstream(out) if grad is None else grad
    grads = torch.autograd.grad(out, list(leaves.values()), grad, retain_graph=True, materialize_grads=True)
    return {"output": out.detach(), **dict(zip(leaves, grads, strict=True))}


def results(case, device, frozen=()):
    tensors = placed(case.tensors, device, frozen=frozen)
    return differentiate(case.call(ops, tensors), tensors)


def expected(case):
    """The reference's results, in float64 on the CPU."""
    tensors = placed(case.tensors, dtype=torch.float64)
    return differentiate(case.call(ops.reference, tensors), tensors)


def tolerance(activations, result):
    """1e-5 in float32. A 16-bit result of float32 work is rounded once; 16-bit work rounds at every step."""
    if activations != FP32:
        return 3 * torch.finfo(activations).eps
    return 1e-5 + (torch.finfo(result).eps / 2 if result != FP32 else 0)


def assert_agrees(actual, wanted, activations=FP32):
    assert actual.keys() == wanted.keys()
    for name, tensor in actual.items():
        # A gradient that cancels to zero, as q's does when it sees one key, is compared with its terms' size of 1.
        error = relative_error(tensor, wanted[name]) if wanted[name].any() else tensor.abs().sum() / tensor.numel()
        assert not tensor.numel() or error <= tolerance(activations, tensor.dtype), f"{name} is off by {error:.2e}"


def assert_identical(actual, wanted):
    assert actual.keys() == wanted.keys()
    assert [name for name in actual if not torch.equal(actual[name], wanted[name])] == []


def activation_dtype(build):
    return build.keywords.get("dtype", FP32)


def is_interpreted(backend):
    return backend == "triton" and os.environ.get("TRITON_INTERPRET") == "1"


def needs_speed(backend):
    if is_interpreted(backend):
        pytest.skip("too large for an interpreter")
