"""Fill a model on the meta device from a checkpoint, with no second copy of anything in memory."""

from typing import cast

import torch
from torch import Tensor, nn

from .. import ops
from ..decoder import Decoder
from ..layers import Embedding
from ..layers.division import Cut
from ..layers.feed_forward import Experts
from ..layers.halves import Joined
from ..layers.matrices import Matrices, float32_names, mapped_tables, named_matrices, placement
from ..utils.devices import check_fits
from ..utils.errors import errors_in
from .packing import adopt_stored_formats, report_awkward, to_quantize
from .quantized.matrices import Repacked
from .rounding import round_unbiased
from .safetensors.names import match_tensors
from .safetensors.reading import FLOATS, Stored
from .sharding import Sharding
from .slicing import Slicing, of_each_half, sliced, sliced_packed, sliced_pieces, sliced_shape, stored_cuts


def stored_dtype(tensors: dict[str, Stored]) -> torch.dtype:
    """That of the largest float tensor: norms and biases are sometimes stored wider."""
    floats = [stored for stored in tensors.values() if stored.dtype in FLOATS]
    largest = max(floats, key=lambda stored: stored.nbytes, default=None)
    return largest.dtype if largest and largest.dtype else torch.float32


def fill(
    model: Decoder,
    tensors: dict[str, Stored],
    replacements: dict[str, Tensor],
    device: torch.device,
    dtype: torch.dtype,
    quantize: str | None,
    *,
    mixed: bool = False,
    sharding: Sharding | None = None,
    slicing: Slicing | None = None,
) -> None:
    """`tensors` and an adapter's `replacements` must together be exactly the model's.

    Each stored tensor is mapped if it can be used as it is, and otherwise converted. With `mixed`, a 16-bit matrix
    can be used on a CPU whatever `dtype` is. With `slicing`, modules get slices, and cannot run until it connects them.
    """
    adopt_stored_formats(model, tensors, quantize)
    matrices = {f"{path}.{name}" for path, _, name in named_matrices(model)}
    whole = {name: stored for name, stored in tensors.items() if stored.packed_as and name in matrices}
    others = {name: stored for name, stored in tensors.items() if name not in whole}
    packed_parts = (f"{name}_{part}" for name in whole for part in ("blocks", "scales"))
    sources = match_tensors(model, others, skip={*replacements, *packed_parts})
    packing, awkward = to_quantize(model) if quantize else ({}, [])
    report_awkward(awkward)
    state = model.state_dict(keep_vars=True)
    tables = mapped_tables(model, device)
    place = placement(model, device)
    in_float32 = float32_names(model)
    cuts = stored_cuts(model, slicing.cuts(model, packing)) if slicing else {}

    def is_used_as_stored(name: str) -> bool:
        first, *others = sources[name]
        # Among quantised matrices even a norm's weight is copied: reading it would map megabytes of its neighbours.
        suits = first.dtype == dtype or (mixed and first.is_float_matrix and first.dtype_name in ("F16", "BF16"))
        is_among_copies = packing or (sharding and state[name].dim() == 1)
        as_stored = not state[name].is_floating_point() or name in tables or (suits and not is_among_copies)
        return place(name).type == "cpu" and not others and as_stored and first.maps

    def is_mapped(name: str) -> bool:
        cut = cuts.get(name)
        is_one_run = cut is None or (len(cut.part.spans) == 1 and cut.axis == -state[name].dim())
        return is_one_run and is_used_as_stored(name)

    def keep_own_part(name: str, stored: Stored) -> None:
        if sharding:
            sharding.cut(model, name.rpartition(".")[0])
            stored.release()

    copied = [state[name] for name in sources if not is_mapped(name)]
    dense_weights = sum(tensor.numel() for tensor in copied if tensor.is_floating_point())
    fixed_bytes = sum(tensor.nbytes for tensor in copied if not tensor.is_floating_point())
    fixed_bytes += sum(tensor.numel() * dtype.itemsize for tensor in replacements.values())
    fixed_bytes += sum(
        each.stop - each.start
        for name, each in whole.items()
        if name not in tables and not _stays_in_file(each, device)
    )
    bytes_per_weight = ops.formats.named(quantize).bytes_per_weight if quantize else dtype.itemsize
    needed = fixed_bytes + dense_weights * bytes_per_weight
    check_fits(needed, dense_weights, device, fixed_bytes, holders(device, sharding, slicing))
    if slicing:
        slicing.begin()

    for name, parts in sources.items():
        like, cut = state[name], cuts.get(name)
        if quantize and name in packing:
            module, leaf = packing[name], name.rpartition(".")[2]
            waits = cut and quantize == "fp8" and module.cuts[leaf].axis == -1  # since a scale may span the cut
            packed = _quantized(name, parts, like, None if waits else cut, module.inputs_first, quantize, device)
            module.pack(leaf, sliced_packed(packed, module.cuts[leaf]) if waits else packed)
        elif name in in_float32:
            _assign(model, name, _converted(parts, like, cut, torch.float32, device))
        elif is_mapped(name):
            _assign(model, name, parts[0].map()[cut.part.first_slice] if cut else parts[0].map())
        else:
            its_dtype = parts[0].dtype if is_used_as_stored(name) or not like.is_floating_point() else dtype
            _assign(model, name, _converted(parts, like, cut, its_dtype, place(name)))
        keep_own_part(name, parts[0])
    for name, tensor in replacements.items():
        rounded = tensor.float() if name in in_float32 else round_unbiased(tensor, dtype, name)
        _assign(model, name, sliced(rounded, cuts.get(name)).to(place(name), copy=True))
    for name, stored in whole.items():
        _pack_whole(model, name, stored, place(name))
        keep_own_part(name, stored)
    for embedding in model.modules():
        if isinstance(embedding, Embedding):
            embedding.model_dtype = dtype
    if model.spec.tied:
        model.tie_weights()


def holders(device: torch.device, sharding: Sharding | None, slicing: Slicing | None) -> int:
    """How many devices share the weights. Under tensor parallelism, a CPU's processes have one memory."""
    if slicing and device.type != "cpu":
        return slicing.size
    return sharding.count if sharding else 1


def _stays_in_file(stored: Stored, device: torch.device) -> bool:
    return device.type == "cpu" and (stored.maps or bool(stored.halves))


def _pack_whole(model: Decoder, name: str, stored: Stored, device: torch.device) -> None:
    """A packed matrix that is one entry: a GGUF file's tensor, or what an importer has gathered."""
    path, _, leaf = name.rpartition(".")
    module = cast(Matrices, model.get_submodule(path))
    format = str(stored.packed_as)
    keeps_bias = f"{name}_bias" in model.origin.adapter_tensors  # to be saved again by that name
    cut = module.cuts.get(leaf)
    if isinstance(stored, Repacked):
        packed = stored.repack(device.type == "cpu" and cut is None, cut)
        expected = tuple(sliced_shape(module.matrix(leaf).shape, cut))
        if packed.shape != expected:
            raise ValueError(f"{name} has shape {list(packed.shape)}, but the config implies {list(expected)}")
        module.pack(leaf, packed.map(lambda tensor: tensor.to(device)))
    elif cut:
        module.pack(leaf, _sliced_gguf(module, stored, cut).map(lambda tensor: tensor.to(device)))
    elif isinstance(module, Experts) and stored.halves and device.type == "cpu" and not keeps_bias:
        gate, up = (ops.Packed.from_gguf(half.map(), format) for half in stored.halves)
        module.hold_apart(gate, up)
    else:
        data = stored.map() if device.type == "cpu" else stored.read().to(device)
        module.pack(leaf, ops.Packed.from_gguf(data, format))


def _sliced_gguf(module: Matrices, stored: Stored, cut: Cut) -> ops.Packed:
    def own(tensor: Stored, cut: Cut) -> ops.Packed:
        return sliced_packed(ops.Packed.from_gguf(tensor.read(), str(stored.packed_as)), cut)

    if not (isinstance(module, Experts) and stored.halves):
        return own(stored, cut)
    gate, up = (own(half, of_each_half(cut)) for half in stored.halves)
    return Joined(gate, up, module.spec.interleaved)


def _assign(model: Decoder, name: str, tensor: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    is_parameter = isinstance(getattr(module, leaf), nn.Parameter)
    setattr(module, leaf, nn.Parameter(tensor) if is_parameter else tensor)


def _converted(
    parts: list[Stored], like: Tensor, cut: Cut | None, dtype: torch.dtype | None, device: torch.device
) -> Tensor:
    result = torch.empty(sliced_shape(like.shape, cut), dtype=dtype, device=device)
    start = 0
    for piece in sliced_pieces(parts, cut):
        result.view(-1)[start : start + piece.numel()] = piece.view(-1)
        start += piece.numel()
    return result


def _quantized(
    name: str, parts: list[Stored], like: Tensor, cut: Cut | None, inputs_first: bool, format: str, device: torch.device
) -> ops.Packed:
    like = like.new_empty(sliced_shape(like.shape, cut))
    result = ops.Packed.empty((like.mT if inputs_first else like).shape, format, device)
    assert result.scales is not None
    blocks, scales = result.blocks.flatten(0, -3), result.scales.flatten(0, -2)  # the experts' rows in turn
    start = 0
    for piece in sliced_pieces(parts, cut):
        matrix = piece.mT if inputs_first else piece
        with errors_in(name):
            packed = ops.quantize(matrix.to(device), format)
        assert packed.scales is not None
        stop = start + matrix.shape[:-1].numel()
        blocks[start:stop] = packed.blocks.flatten(0, -3)
        scales[start:stop] = packed.scales.flatten(0, -2)
        start = stop
    return result
