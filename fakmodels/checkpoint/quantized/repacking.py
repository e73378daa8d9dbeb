"""From codes and scales as checkpoints hold them to packed matrices. No value changes."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ... import ops
from ..slicing import check_reordered
from .importer import E4M3, Layer, Scheme

BLOCK = ops.formats.BLOCK


def fp8(layer: Layer, scales: Tensor, scheme: Scheme) -> ops.Packed:
    """Its `weight`, times a scale for each of the scheme's blocks."""
    codes = layer.take("weight", [E4M3], layer.outputs, layer.inputs, as_stored=True).view(torch.uint8)
    spread = _for_each_group(scales, scheme, "fp8", *codes.shape)
    return layer.packed(layer.wanted(codes), spread.view(torch.int32), "fp8")


def nvfp4(layer: Layer, codes_name: str, factor: Tensor) -> ops.Packed:
    """Those codes, times its `weight_scale`, times one factor."""
    codes = layer.take(codes_name, ["U8"], layer.outputs, layer.inputs // 2, as_stored=True)
    scales = layer.take("weight_scale", [E4M3], layer.outputs, layer.inputs // 16).view(torch.uint8)
    factors = factor.float().reshape(1, 1).view(torch.uint8).expand(layer.outputs, -1)
    both = torch.cat([factors, scales], dim=1).view(torch.int16)
    return layer.packed(layer.wanted(codes), both, "nvfp4")


def affine(
    layer: Layer, stream: Tensor, scales: Tensor, mins: Tensor, scheme: Scheme, groups: Tensor | None = None
) -> ops.Packed:
    """code * scale + min. `stream` has rows of the wanted codes, lowest bits first. `groups` has each input's."""
    stream = stream.view(torch.uint8)
    outputs, inputs = layer.outputs, layer.inputs
    order = None if groups is None else _order_of(groups, scheme.group or inputs)
    if order is not None:
        check_reordered(layer.cut)
    if scheme.bits not in (4, 8) or order is not None:
        codes = numbers_in(stream, scheme.bits)
        codes = codes if order is None else codes.index_select(1, order)
        stream = codes if scheme.bits > 4 else codes[:, 0::2] | codes[:, 1::2] << 4
    format = "affine8" if scheme.bits > 4 else "affine4"
    pairs = torch.stack([_for_each_group(part, scheme, format, outputs, inputs) for part in (scales, mins)], dim=2)
    packed = layer.packed(stream, pairs.flatten(1).view(torch.int32), format)
    return packed if order is None else packed.reordered(order)


def numbers_in(stream: Tensor, bits: int) -> Tensor:
    """One uint8 for each number of `bits` bits along the last axis, whose bytes hold them lowest bits first."""
    stream = stream.flatten().view(torch.uint8).view(*stream.shape[:-1], -1)
    count = stream.shape[-1] * 8 // bits
    eights = torch.nn.functional.pad(stream, (0, -stream.shape[-1] % bits)).unflatten(-1, (-1, bits))
    numbers = []
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        number = eights[..., byte] >> shift
        if shift + bits > 8:
            number |= eights[..., byte + 1] << 8 - shift
        numbers.append(number & 2**bits - 1)
    return torch.stack(numbers, dim=-1).flatten(-2)[..., :count]


def _order_of(groups: Tensor, size: int) -> Tensor | None:
    """The inputs, group by group. None if that is how they lie."""
    neighbours = torch.arange(len(groups), device="cpu") // size
    ascending, order = groups.long().sort(stable=True)
    if not torch.equal(ascending, neighbours):
        raise ValueError(f"g_idx does not give {size} inputs to each group")
    return None if torch.equal(groups.long(), neighbours) else order


def _for_each_group(of_blocks: Tensor, scheme: Scheme, format: str, outputs: int, inputs: int) -> Tensor:
    """float32 [outputs, groups], for groups that our format allows. The scheme's last blocks may be partial."""
    shared_by = scheme.group or inputs
    group = ops.formats.named(format).group_for(inputs, shared_by)
    rows = torch.arange(outputs, device="cpu") // (scheme.rows or outputs)
    columns = torch.arange(0, inputs, group, device="cpu") // shared_by
    return of_blocks.float().index_select(1, columns).index_select(0, rows)


def stacked(parts: Iterable[ops.Packed], shape: Sequence[int]) -> ops.Packed:
    """The experts [experts, out, in] whose rows these are, in turn. One part at a time is held beside them."""
    stack = None
    orders: list[Tensor] = []
    in_order = torch.arange(shape[-1], dtype=torch.int32, device="cpu")
    for index, given in enumerate(parts):
        part, order = given.as_stored() if given.is_reordered else (given, in_order)
        stack = stack or ops.Packed.empty(shape, part.format, torch.device("cpu"), part.group)
        if (part.format, part.group) != (stack.format, stack.group):
            raise ValueError("its experts are quantised in different ways, which is not implemented")
        assert stack.scales is not None and part.scales is not None
        rows = slice(index * len(part.blocks), (index + 1) * len(part.blocks))
        stack.blocks.flatten(0, 1)[rows] = part.blocks
        stack.scales.flatten(0, 1)[rows] = part.scales
        orders.append(order)
    assert stack is not None
    if all(order is in_order for order in orders):
        return stack
    by_expert = torch.stack(orders).unflatten(0, (shape[0], -1))
    if (by_expert != by_expert[:, :1]).any():
        raise ValueError("an expert's gate and up have different g_idx, which is not implemented")
    return stack.reordered(by_expert[:, 0])


def narrowest(packed: ops.Packed) -> ops.Packed:
    """int4 holds symmetric codes exactly if float16 holds their scales. For small groups, it takes less room."""
    if packed.format != "affine4" or packed.scales is None or packed.group > 128:
        return packed
    scales, mins = packed.scales.view(torch.float32).unflatten(-1, (-1, 2)).unbind(-1)
    if not (torch.equal(mins, -8 * scales) and torch.equal(scales.half().float(), scales)):
        return packed
    return ops.Packed(packed.blocks, scales.half().repeat_interleave(packed.group // BLOCK, dim=-1).view(torch.int16))


def check_values(packed: ops.Packed) -> None:
    """Kernels take for granted what is checked here."""
    if packed.is_reordered:
        packed, order = packed.as_stored()
        if (order.sort().values != torch.arange(order.shape[-1], device="cpu")).any():
            raise ValueError("its order of inputs leaves some out")
    assert packed.scales is not None
    floats = packed.scales
    if packed.format == "nvfp4":
        floats = packed.scales[..., :2].flatten().clone()
        if packed.scales.view(torch.uint8)[..., 4:].max() >= 0x7F:
            raise ValueError("it has a scale that is negative or NaN")
    if not floats.view(torch.float32).isfinite().all():
        raise ValueError("it has a scale that is not finite")
    if packed.format == "fp8" and (packed.blocks.max() == 0xFF or packed.blocks.view(torch.int8).max() == 0x7F):
        raise ValueError("it has a weight that is NaN")
