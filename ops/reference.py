"""Each op as plain, slow, obvious torch, with autograd doing the backward: the oracle.

Everything is computed in the input's dtype, so pass float64 for the last digits. Arguments are not checked. Nothing
here calls the ops' code: `NgramHash`, `Packed`, `Rope` and `Weight` are read only for their fields. GGUF's types are
unpacked by the `gguf` package.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .core.recurrence import NgramHash
from .core.weight import Weight
from .quant.packed import Matrix, Packed
from .quant.tables import NF4
from .rope import Rope

__all__ = [
    "add",
    "append_rope",
    "attention",
    "cached_attention",
    "causal_conv",
    "copy_streams",
    "embedding",
    "gate_streams",
    "gated_activation",
    "gated_delta",
    "gated_ffn",
    "hash_ngrams",
    "head_linear",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_kl",
    "moe",
    "read_streams",
    "rms_norm",
    "rope",
    "rope_table",
    "route",
    "sharded_embedding",
    "sigmoid_route",
    "silu",
    "softcap",
    "stream_norm",
    "token_logprobs",
    "top_k_keys",
    "unpack",
    "write_streams",
]

Step = Callable[[int, int, Tensor], tuple[Tensor, Tensor]]  # a token's entry, column and state: its output and state

_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]


def unpack(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """A dense or packed matrix's values."""
    if not isinstance(matrix, Packed):
        return matrix.to(dtype)
    if matrix.scales is None:
        dense = _unpack_gguf(matrix.blocks, matrix.format).to(dtype)
    elif matrix.format in ("int8", "int4", "mxfp4"):
        dense = _unpack_blocks(matrix.blocks, matrix.scales, dtype)
    else:
        dense = _unpack_groups(matrix.blocks.cpu(), matrix.scales.cpu(), matrix.format).to(matrix.blocks.device, dtype)
    return dense.mT if matrix.transposed else dense


def _unpack_gguf(blocks: Tensor, format: str) -> Tensor:
    import gguf

    kind = gguf.GGMLQuantizationType[format.removesuffix("_gguf").upper()]
    one_row = blocks.cpu().flatten()[None].contiguous().numpy()
    size, _ = gguf.GGML_QUANT_SIZES[kind]
    values = torch.from_numpy(gguf.dequantize(one_row, kind)) if blocks.numel() else torch.empty(0)
    return values.view(*blocks.shape[:-2], blocks.shape[-2] * size).to(blocks.device)


def _unpack_blocks(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    device = blocks.device
    if scales.dtype == torch.uint8:
        scales = torch.tensor([2.0 ** (byte - 127) for byte in range(256)], dtype=dtype, device=device)[scales.int()]
        meanings = _E2M1
    else:
        scales = scales.view(torch.float16)
        meanings = [code - 8.0 for code in range(16)]
    if blocks.dtype == torch.int8:
        values = blocks.to(dtype)
    else:
        pairs = torch.tensor([(meanings[byte % 16], meanings[byte // 16]) for byte in range(256)], device=device)
        values = F.embedding(blocks.int(), pairs.to(dtype)).flatten(-2)
    return (values * scales.to(dtype)[..., None]).flatten(-2)


def _unpack_groups(blocks: Tensor, scales: Tensor, format: str) -> Tensor:
    """In float32, which is how these formats' values are defined."""
    codes = blocks.flatten(-2)
    if blocks.shape[-1] == 16:
        codes = torch.stack([codes % 16, codes // 16], dim=-1).flatten(-2)
    rows, width = codes.shape[-2:]
    if not codes.numel():
        return codes.float()

    def spread(of_groups: Tensor) -> Tensor:
        return of_groups.repeat_interleave(width // of_groups.shape[-1], dim=-1)

    if format == "nvfp4":
        factor = scales[..., :2].flatten().clone().view(torch.float32).view(*codes.shape[:-1], 1)
        small = scales.view(torch.float8_e4m3fn)[..., 4:].float()
        return torch.tensor(_E2M1, device="cpu")[codes.int()] * spread(small * factor)
    floats = scales[..., :rows, :].view(torch.float32)
    if format == "fp8":
        return codes.view(torch.float8_e4m3fn).float() * spread(floats)
    if format == "nf4":
        return torch.tensor(NF4, device="cpu")[codes.int()] * spread(floats)
    values = (codes * spread(floats[..., 0::2]).double() + spread(floats[..., 1::2])).float()
    if format.endswith("_reordered"):
        inputs = scales[..., rows:, :].reshape(*codes.shape[:-2], 1, width).long()
        return values.scatter(-1, inputs.expand_as(values), values)
    return values


def _packed_part(packed: Packed, index: int | Tensor) -> Packed:
    return Packed(packed.blocks[index], None if packed.scales is None else packed.scales[index], format=packed.format)


def embedding(
    ids: Tensor, weight: Matrix, *, scale: float = 1.0, padding_idx: int | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    flat = ids.flatten()
    if isinstance(weight, Packed) and weight.format.endswith("_reordered"):
        rows = unpack(weight, dtype or torch.float32)[flat]
    elif isinstance(weight, Packed):
        rows = unpack(_packed_part(weight, flat), dtype or torch.float32)
    else:
        rows = weight[flat].to(dtype or weight.dtype)
    if padding_idx is not None:
        rows = torch.where(flat[:, None] == padding_idx, rows.detach(), rows)
    return rows.view(*ids.shape, rows.shape[1]) * scale


def sharded_embedding(ids: Tensor, shards: Sequence[Matrix], *, dtype: torch.dtype | None = None) -> Tensor:
    """The shards are never joined, since they may be larger than memory."""
    total, first = None, 0
    for shard in shards:
        is_inside = (first <= ids) & (ids < first + shard.shape[0])
        rows = embedding((ids - first) * is_inside, shard, dtype=dtype)
        total = rows if total is None else torch.where(is_inside[..., None], rows, total)
        first += shard.shape[0]
    assert total is not None
    return total


def linear(x: Tensor, weight: Weight | Matrix) -> Tensor:
    if not isinstance(weight, Weight):
        return x @ unpack(weight, x.dtype).T
    assert not isinstance(weight.base, Sequence)
    if weight.banked is not None:
        raise ValueError("the reference takes no bank: give it each token's own pair as `lora`")
    y = linear(x, weight.base)
    if weight.lora is not None:
        a, b, *scale = weight.lora
        y = y + linear(linear(x, a), b) * (scale[0] if scale else 1)
    return y if weight.bias is None else y + weight.bias.to(x.dtype)


def head_linear(x: Tensor, weight: Weight | Matrix, rows: slice, *, transposed: bool = False) -> Tensor:
    base: Any = weight.base if isinstance(weight, Weight) else weight
    whole = linear(torch.eye(unpack(base, x.dtype).shape[1], dtype=x.dtype, device=x.device), weight).T
    parts = torch.stack([part[rows] for part in whole.chunk(x.shape[-2])])
    return torch.einsum("...hr,hri->...hi" if transposed else "...hi,hri->...hr", x, parts)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


def multiply(x: Tensor, y: Tensor | float) -> Tensor:
    return (x * y).to(x.dtype)


def sigmoid(x: Tensor) -> Tensor:
    return (1 + torch.tanh(x / 2)) / 2


def silu(x: Tensor, scale: float = 1.0) -> Tensor:
    return scale * x * sigmoid(scale * x)


def softcap(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap)


def rms_norm(
    x: Tensor, weight: Tensor | None, *, eps: float = 1e-6, offset: float = 0.0, round_first: bool = False
) -> Tensor:
    """`round_first` changes only the rounding of 16-bit results, which this does not imitate."""
    gain = offset + (1 if weight is None else weight.to(x.dtype))
    return gain * x / torch.sqrt((x * x).mean(-1, keepdim=True) + eps)


def copy_streams(x: Tensor, count: int) -> Tensor:
    return x.unsqueeze(-2).repeat_interleave(count, dim=-2)


def stream_norm(x: Tensor, weight: Tensor, *, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    return rms_norm(x, weight, eps=eps, offset=offset)


def read_streams(x: Tensor, logits: Tensor) -> Tensor:
    return torch.einsum("...sw,...sw->...w", sigmoid(logits), x) / x.shape[-2]


def write_streams(x: Tensor, y: Tensor, logits: Tensor) -> Tensor:
    return x + torch.einsum("...s,...w->...sw", 2 * sigmoid(logits / x.shape[-2]), y)


def gate_streams(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = torch.einsum("...sw,...sw->...s", q, k) / math.sqrt(q.shape[-1])
    sizes = torch.where(scores.abs() < 1e-6, 1e-6, scores.abs())
    return torch.einsum("...s,...w->...sw", sigmoid(torch.sign(scores) * sizes**0.5), v)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float = 1e-6) -> Tensor:
    return rms_norm(x - x.mean(-1, keepdim=True), weight, eps=eps) + bias.to(x.dtype)


def rope_table(settings: Rope, positions: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
    """What `settings.table(positions)` gives, found in float64."""
    frequencies = torch.tensor([_frequency(settings, i) for i in range(settings.dim // 2)], dtype=torch.float64)
    angles = positions.cpu()[..., None] * frequencies
    periods = positions.cpu()[..., None].clamp(min=0) // settings.original_context
    amplitude = settings.amplitude * (1 + settings.growth * torch.log(1 + periods.double()))
    cos, sin = (amplitude * wave for wave in (angles.cos(), angles.sin()))
    return cos.to(dtype).to(positions.device), sin.to(dtype).to(positions.device)


def _frequency(settings: Rope, i: int) -> float:
    dim = settings.dim
    context = settings.original_context
    slow = settings.slow_turns
    fast = settings.fast_turns
    if i + 1 > settings.turning * dim / 2:
        return 0.0
    plain = settings.theta ** (-2 * i / dim) / (settings.divisors[i] if settings.divisors else 1)
    slowed = float(settings.scaling == "linear")  # the share of the frequency that is divided by the factor
    if settings.scaling == "llama3":
        slowed = (fast - context * plain / math.tau) / (fast - slow)
    if settings.scaling == "yarn":
        low, high = (dim / 2 * math.log(context / (math.tau * turns), settings.theta) for turns in (fast, slow))
        if settings.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, dim - 1)
        slowed = (i - low) / (high - low) if high != low else float(i > low)
    slowed = min(max(slowed, 0), 1)
    return (1 - slowed) * plain + slowed * plain / settings.factor


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, partial: bool = False) -> Tensor:
    half = cos.shape[-1]
    if partial:
        return torch.cat((rope(x[..., : 2 * half], cos, sin), x[..., 2 * half :]), -1)
    cos, sin = (wave.to(x.dtype).repeat(1, 1, 2)[:, None] for wave in (cos, sin))
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


def append_rope(still: Tensor, x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    halves = torch.cat((x[..., 0::2], x[..., 1::2]), -1) if interleaved else x
    return torch.cat((still, rope(halves, cos, sin)), -1)


def gated_activation(gate: Tensor, up: Tensor, *, activation: str, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    match activation:
        case "silu":
            return gate * torch.sigmoid(gate) * up
        case "gelu_tanh":
            return gate / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) * up
        case "gelu_erf":
            return gate / 2 * (1 + torch.erf(gate / math.sqrt(2))) * up
        case "clamped_swiglu":  # not with `clamp`, whose gradient right at the limit depends on torch's version
            gate = gate.masked_fill(gate > limit, limit)
            up = up.masked_fill(up > limit, limit).masked_fill(up < -limit, -limit)
            return gate * torch.sigmoid(alpha * gate) * (up + 1)
    raise ValueError(f"unknown activation {activation!r}")


def gated_ffn(x: Tensor, gate: Weight | Matrix, up: Weight | Matrix, down: Weight | Matrix, **gating: Any) -> Tensor:
    return linear(gated_activation(linear(x, gate), linear(x, up), **gating), down)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    sinks: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    indices: Tensor | None = None,
    mask: Tensor | None = None,
    segments: Tensor | None = None,
) -> Tensor:
    batch, heads, length, dim = q.shape
    count = k.shape[2]
    k, v = (tensor.repeat_interleave(heads // k.shape[1], dim=1) for tensor in (k, v))
    scores = q @ k.mT * (1 / math.sqrt(dim) if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)

    j = torch.arange(count, device=q.device)
    i = j[count - length :, None]
    sees = (j <= i) & (i - j < (window or count))
    if mask is not None:
        sees = sees & mask[:, None, None, :]
    if segments is not None:
        example = F.pad((segments[:, 1:] != segments[:, :-1]).cumsum(1), (1, 0))
        sees = sees & (example[:, None, count - length :, None] == example[:, None, None, :])
    if indices is not None:
        listed = (indices if indices.dim() == 4 else indices[:, None]).long() + 1  # so -1 has a column of its own
        sees = sees & sees.new_zeros(*listed.shape[:3], 1 + count).scatter(3, listed, True)[..., 1:]

    # One more column, dropped after the softmax: the sink, or somewhere for a query that sees no key to look.
    if sinks is None:
        extra = torch.where(sees.any(-1, keepdim=True), -math.inf, 0).to(q.dtype)
    else:
        extra = sinks.to(q.dtype)[:, None, None]
    scores = torch.cat((scores.masked_fill(~sees, -math.inf), extra.expand(batch, heads, length, 1)), -1)
    return scores.softmax(-1)[..., :-1] @ v


def _examples(mask: Tensor | None, segments: Tensor | None, entry: int, length: int) -> list[list[int]]:
    """The columns of the real tokens of each example in a row."""
    examples: list[list[int]] = [[]]
    for column in range(length):
        if segments is not None and column and segments[entry, column] != segments[entry, column - 1]:
            examples.append([])
        if mask is None or mask[entry, column]:
            examples[-1].append(column)
    return examples


def choose_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor | None = None,
    *,
    budget: int,
    block: int = 1,
    mask: Tensor | None = None,
    segments: Tensor | None = None,
) -> Tensor:
    batch, length, _ = k.shape
    by_head = torch.einsum("bhqd,bkd->bqkh", q, k).clamp(min=0)
    scores = (by_head if weights is None else by_head * weights[:, :, None]).sum(-1).tolist()
    out = torch.full((batch, length, budget + block - 1), -1, dtype=torch.int32)
    for entry in range(batch):
        for example in _examples(mask, segments, entry, length):
            for count, query in enumerate(example, start=1):
                finished = count - count % block
                blocks = [example[start : start + block] for start in range(0, finished, block)]
                ranked = sorted((-scores[entry][query][members[-1]], members) for members in blocks)
                keys = sorted(key for _, members in ranked[: budget // block] for key in members)
                keys += example[finished:count]
                out[entry, query, : len(keys)] = torch.tensor(keys)
    return out.to(q.device)


def block_means(
    k: Tensor, positions: Tensor, block: int, *, mask: Tensor | None = None, segments: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    batch, length, _ = k.shape
    means = torch.zeros_like(k)
    firsts = positions.new_zeros(batch, length)
    for entry in range(batch):
        for example in _examples(mask, segments, entry, length):
            for stop in range(block, len(example) + 1, block):
                members = example[stop - block : stop]
                means[entry, members[-1]] = k[entry, members].detach().mean(0)
                firsts[entry, members[-1]] = positions[entry % len(positions), members[0]]
    return means, firsts


def cached_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    *,
    rows: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """One token at a time: store it, then attend to what the ring holds."""
    out = torch.zeros_like(q)
    capacity = keys.shape[2]
    for entry, column in (positions >= 0).nonzero().tolist():
        row = entry if rows is None else int(rows[entry])
        position = int(positions[entry, column])
        if k is not None and v is not None:
            keys[row, :, position % capacity] = k[entry, :, column]
            values[row, :, position % capacity] = v[entry, :, column]
        slots = [earlier % capacity for earlier in range(max(0, position + 1 - capacity), position + 1)]
        held = (ring[row, None][:, :, slots].to(q.dtype) for ring in (keys, values))
        out[entry, :, column] = attention(q[entry, None, :, column, None], *held, **options)[0, :, 0]
    return out


def _recur(out: Tensor, zeros: Tensor, step: Step, mask: Tensor | None, segments: Tensor | None) -> Tensor:
    """Fill out [batch, length, ...] one real token at a time. Each example starts from the state `zeros`."""
    for entry in range(out.shape[0]):
        state = zeros
        for column in range(out.shape[1]):
            if segments is not None and column and segments[entry, column] != segments[entry, column - 1]:
                state = zeros
            if mask is None or mask[entry, column]:
                out[entry, column], state = step(entry, column, state)
    return out


def _recur_in_ring(out: Tensor, ring: Tensor, step: Step, positions: Tensor, rows: Tensor | None) -> Tensor:
    slots = ring.shape[1]
    for entry, listed in enumerate(positions.tolist()):
        real = [position for position in listed if position >= 0]
        if not real:
            continue
        row = entry if rows is None else int(rows[entry])
        state = ring[row, (real[0] - 1) % slots].to(out.dtype) if real[0] else out.new_zeros(ring.shape[2:])
        for position in real:
            out[entry, listed.index(position)], state = step(entry, listed.index(position), state)
        ring[row, real[-1] % slots] = state
    return out


def _conv_step(x: Tensor, weight: Tensor, dilation: int) -> Step:
    def step(entry: int, column: int, window: Tensor) -> tuple[Tensor, Tensor]:
        met = torch.cat((window, x[entry, column, None]))
        total = (met[::dilation] * weight.T.to(x.dtype)).sum(0)
        return total * torch.sigmoid(total), met[1:]

    return step


def causal_conv(
    x: Tensor,
    weight: Tensor,
    *,
    dilation: int = 1,
    mask: Tensor | None = None,
    segments: Tensor | None = None,
    allow_rounding: bool = False,
) -> Tensor:
    zeros = x.new_zeros((weight.shape[1] - 1) * dilation, x.shape[2])
    return _recur(torch.zeros_like(x), zeros, _conv_step(x, weight, dilation), mask, segments)


def cached_causal_conv(
    x: Tensor, weight: Tensor, windows: Tensor, positions: Tensor, *, rows: Tensor | None = None, dilation: int = 1
) -> Tensor:
    return _recur_in_ring(torch.zeros_like(x), windows, _conv_step(x, weight, dilation), positions, rows)


def hash_ngrams(
    ids: Tensor, hashing: NgramHash, *, mask: Tensor | None = None, segments: Tensor | None = None
) -> Tensor:
    """In Python's integers. The state is the tokens before, latest first."""
    multipliers, sizes, offsets = (each.tolist() for each in hashing[:3])
    ends = torch.full((len(multipliers) - 1,), hashing.end, device=ids.device)

    def step(entry: int, column: int, before: Tensor) -> tuple[Tensor, Tensor]:
        tokens = [int(ids[entry, column]), *before.tolist()]
        rows = []
        for head, (size, offset) in enumerate(zip(sizes, offsets, strict=True)):
            mixed = 0
            for back in range(2 + head * len(before) // len(sizes)):
                mixed ^= tokens[back] * multipliers[back]
            rows.append(((mixed + 2**63) % 2**64 - 2**63) % size + offset)
        return ends.new_tensor(rows), ends if tokens[0] == hashing.end else ends.new_tensor(tokens[:-1])

    return _recur(ends.new_zeros(*ids.shape, len(sizes)), ends, step, mask, segments)


def log_decay(x: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
    return -torch.exp(log_rate.to(x.dtype)) * torch.logaddexp(x + bias.to(x.dtype), torch.zeros_like(x))


def _delta_step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, normalize: bool) -> Step:
    if normalize:
        q = q / torch.sqrt((q * q).sum(-1, keepdim=True) + 1e-6) / math.sqrt(q.shape[-1])
        k = k / torch.sqrt((k * k).sum(-1, keepdim=True) + 1e-6)
    key_heads = [head * k.shape[1] // v.shape[1] for head in range(v.shape[1])]

    def step(entry: int, column: int, state: Tensor) -> tuple[Tensor, Tensor]:
        query = q[entry, key_heads, column, :, None]
        key = k[entry, key_heads, column, :, None]
        state = torch.exp(g[entry, :, column, None, None].to(v.dtype)) * state
        correction = beta[entry, :, column, None].to(v.dtype) * (v[entry, :, column] - (key * state).sum(1))
        state = state + key * correction[:, None]
        return (query * state).sum(1), state

    return step


def gated_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    normalize: bool = False,
    mask: Tensor | None = None,
    segments: Tensor | None = None,
    allow_rounding: bool = False,
) -> Tensor:
    zeros = v.new_zeros(v.shape[1], k.shape[3], v.shape[3])
    step = _delta_step(q, k, v, g, beta, normalize)
    return _recur(torch.zeros_like(v.transpose(1, 2)), zeros, step, mask, segments).transpose(1, 2)


def cached_gated_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    positions: Tensor,
    *,
    rows: Tensor | None = None,
    normalize: bool = False,
) -> Tensor:
    step = _delta_step(q, k, v, g, beta, normalize)
    return _recur_in_ring(torch.zeros_like(v.transpose(1, 2)), states, step, positions, rows).transpose(1, 2)


def top_k_keys(scores: Tensor, k: int) -> Tensor:
    length, count = scores.shape[-2:]
    chosen = []
    for number, row in enumerate(scores.reshape(-1, count).tolist()):
        best = _best(row[: count - length + number % length + 1], k)
        chosen.append(best + [-1] * (k - len(best)))
    return torch.tensor(chosen, device=scores.device).view(*scores.shape[:-1], k)


def _best(values: list[float], k: int) -> list[int]:
    return sorted(range(len(values)), key=lambda index: (-values[index], index))[:k]


def route(logits: Tensor, k: int, *, renormalize: bool) -> tuple[Tensor, Tensor]:
    experts = torch.tensor([_best(row, k) for row in logits.tolist()], dtype=torch.long, device=logits.device)
    weights = logits.softmax(1).gather(1, experts.view(-1, k))
    return weights / weights.sum(1, keepdim=True) if renormalize else weights, experts.view(-1, k)


def sigmoid_route(
    logits: Tensor, bias: Tensor, k: int, *, renormalize: bool, scale: float = 1, groups: int = 1, kept_groups: int = 1
) -> tuple[Tensor, Tensor]:
    size = logits.shape[1] // groups
    chosen = []
    for row in (logits.sigmoid() + bias).tolist():
        kept = _best([sum(sorted(row[start : start + size])[-2:]) for start in range(0, len(row), size)], kept_groups)
        chosen.append(_best([score if index // size in kept else -math.inf for index, score in enumerate(row)], k))
    experts = torch.tensor(chosen, dtype=torch.long, device=logits.device).view(-1, k)
    weights = logits.sigmoid().gather(1, experts)
    return scale * (weights / weights.sum(1, keepdim=True) if renormalize else weights), experts


def moe(
    x: Tensor,
    weights: Tensor,
    experts: Tensor,
    gate: Any,
    up: Any,
    down: Any,
    *,
    interleaved: bool = False,
    check_experts: bool = True,
    **gating: Any,
) -> Tensor:
    """One expert at a time, so only one is ever unpacked."""
    total = None
    for expert in experts.unique().tolist() or [0]:
        chosen = (experts == expert).any(-1)
        gates = linear(x[chosen], _expert(gate, expert))
        if up is not None:
            ups = linear(x[chosen], _expert(up, expert))
        elif interleaved:
            gates, ups = gates.unflatten(1, (-1, 2)).unbind(2)
        else:
            gates, ups = gates.chunk(2, dim=1)
        outputs = linear(gated_activation(gates, ups, **gating), _expert(down, expert))
        share = (weights.to(x.dtype) * (experts == expert)).sum(-1)
        total = x.new_zeros(*x.shape[:-1], outputs.shape[1]) if total is None else total
        total = total.index_put((chosen,), total[chosen] + share[chosen][:, None] * outputs)
    assert total is not None
    return total


def _expert(stack: Any, index: int) -> Any:
    if isinstance(stack, Packed):
        return _packed_part(stack, index)
    if not isinstance(stack, Weight):
        return stack[index]
    lora: Any = stack.lora and (stack.lora[0][index], stack.lora[1][index], *stack.lora[2:])
    bias = None if stack.bias is None else stack.bias[index]
    return Weight(_expert(stack.base, index), bias=bias, lora=lora, banked=stack.banked)


def linear_cross_entropy(
    x: Tensor,
    weight: Weight | Matrix,
    labels: Tensor,
    *,
    softcap: float | None = None,
    num_items: int | Tensor | None = None,
) -> Tensor:
    logits = linear(x, weight)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    total = F.cross_entropy(logits.flatten(0, -2), labels.flatten().long(), reduction="sum")
    return total / max(int((labels != -100).sum() if num_items is None else num_items), 1)


def linear_kl(
    x: Tensor,
    weight: Weight | Matrix,
    teacher_x: Tensor,
    teacher_weight: Weight | Matrix,
    *,
    mask: Tensor | None = None,
    reverse: bool | Tensor = False,
    temperature: float = 1.0,
    softcap: float | None = None,
    teacher_softcap: float | None = None,
    reduction: str = "none",
) -> Tensor:
    student = linear(x, weight)
    teacher = linear(teacher_x, teacher_weight).detach()
    if softcap is not None:
        student = softcap * torch.tanh(student / softcap)
    if teacher_softcap is not None:
        teacher = teacher_softcap * torch.tanh(teacher / teacher_softcap)
    vocabulary = min(student.shape[-1], teacher.shape[-1])
    student = F.log_softmax(student[..., :vocabulary] / temperature, dim=-1)
    teacher = F.log_softmax(teacher[..., :vocabulary] / temperature, dim=-1)
    forward = F.kl_div(student, teacher, reduction="none", log_target=True).sum(-1)
    backward = F.kl_div(teacher, student, reduction="none", log_target=True).sum(-1)
    divergences = torch.where(torch.as_tensor(reverse, device=x.device).bool(), backward, forward)
    if mask is not None:
        divergences = torch.where(mask.bool(), divergences, 0)
    return divergences.sum() if reduction == "sum" else divergences


def token_logprobs(x: Tensor, weight: Weight | Matrix, labels: Tensor, *, softcap: float | None = None) -> Tensor:
    logits = linear(x, weight)
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    return -F.cross_entropy(logits.flatten(0, -2), labels.flatten().long(), reduction="none").view(labels.shape)
