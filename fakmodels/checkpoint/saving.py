"""`save`: a complete model folder, in the layout that transformers reads wherever it can."""

import logging
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from .. import ops
from ..decoder import Decoder
from ..devices import gibibytes
from ..files import write_json
from ..layers.feed_forward import Experts
from ..layers.matrices import Matrices, named_matrices
from ..text import Tokenizer
from .architecture import OWN_TYPE, config_to_save
from .load_weights import HEAD, TABLE, per_expert_names
from .peft_config import ADAPTER_CONFIG
from .safetensors_io import INDEX, SINGLE, write_tensors
from .tokenizer_choice import own_tokenizer

log = logging.getLogger("fakmodels")
SHARD_BYTES = 2**31  # a shard is held in memory while it is written


def save(model: Decoder, folder: str | Path, *, tokenizer: Tokenizer | None = None) -> None:
    """Write the weights, with any LoRA merged in, the configs and the tokenizer (by default the model's own).

    A packed matrix with an adapter is written dense, since packing it again could erase the adapter.
    """
    folder, origin = Path(folder).expanduser(), model.origin
    if (folder / ADAPTER_CONFIG).exists():  # transformers would apply it on top of the merged weights
        raise FileExistsError(f"{folder} holds an adapter: save the whole model to a folder of its own")
    unpacked = _matrices_to_unpack(model)
    _check_ours(model)
    if unpacked:
        size = sum(torch.Size(module.matrix(name).shape).numel() for module, name in unpacked) * model.dtype.itemsize
        log.warning("Merging the adapter unpacks %d matrices, to %s on disk", len(unpacked), gibibytes(size))
    matrices = [module.matrix(name) for _, module, name in named_matrices(model) if (module, name) not in unpacked]
    config = config_to_save(model, {matrix.format for matrix in matrices if isinstance(matrix, ops.Packed)})
    tokenizer = tokenizer or own_tokenizer(model)

    folder.mkdir(parents=True, exist_ok=True)
    _write_shards(folder, _tensors(model, unpacked, published=config["model_type"] != OWN_TYPE))
    if tokenizer is not None:
        tokenizer.save(folder)
    if origin.generation_config:
        write_json(folder / "generation_config.json", origin.generation_config)
    else:
        (folder / "generation_config.json").unlink(missing_ok=True)
    write_json(folder / "config.json", config)


def _check_ours(model: Decoder) -> None:
    """A wrapped or replaced module would be saved under names that nothing loads."""
    with torch.device("meta"):
        expected = {name: tensor.shape for name, tensor in Decoder(model.spec).state_dict().items()}
    state, missing = model.state_dict(keep_vars=True), set(expected)
    for name, tensor in state.items():
        missing.discard(dense_name := re.sub(r"_(blocks|scales|lora\.[ab])$", "", name))
        if dense_name not in expected or (name == dense_name and tensor.shape != expected[name]):
            raise ValueError(f"{name} is not as the model's spec has it: merge or remove wrappers before saving")
    if missing:
        raise ValueError(f"the model lacks {min(missing)}, which its spec has")
    if model.spec.tied and HEAD in state and state[HEAD] is not state[TABLE] and not state[HEAD].equal(state[TABLE]):
        raise ValueError("the spec ties the head to the embedding, but they differ: the head would be lost")


def _matrices_to_unpack(model: Decoder) -> set[tuple[Matrices, str]]:
    packed = [
        (module, name) for _, module, name in named_matrices(model) if isinstance(module.matrix(name), ops.Packed)
    ]
    adapted = {(module, name) for module, name in packed if module.adapter(name)}
    mxfp4 = {(module, name) for module, name in packed if getattr(module.matrix(name), "format", "") == "mxfp4"}
    return adapted | mxfp4 if adapted & mxfp4 else adapted  # transformers takes all experts packed, or none


def _tensors(model: Decoder, unpacked: set[tuple[Matrices, str]], published: bool) -> Iterator[tuple[str, Tensor]]:
    for path, module in model.named_modules():
        if path.endswith("_lora") or (module is model.lm_head and model.spec.tied):
            continue
        tensors: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
        for name in module.matrix_names if isinstance(module, Matrices) else ():
            assert isinstance(module, Matrices)
            matrix = module.matrix(name)
            if module.adapter(name) or (module, name) in unpacked:
                tensors[name] = _merged(module, name, model.dtype)
            elif isinstance(matrix, ops.Packed):
                tensors |= {f"{name}_blocks": matrix.blocks, f"{name}_scales": matrix.scales}
        for name, tensor in tensors.items():
            if published and isinstance(module, Experts) and not module.inputs_first and name in module.matrix_names:
                names = per_expert_names(path, module, name)
                yield from zip(names, tensor.detach().flatten(0, 1).chunk(len(names)), strict=True)
            else:
                yield f"{path}.{name}", tensor.detach()


@torch.no_grad()
def _merged(module: Matrices, name: str, dtype: torch.dtype) -> Tensor:
    """The dense matrix with its adapter in it, laid out as stored. One expert at a time is held in float32."""
    matrix, lora = module.matrix(name), module.adapter(name)
    result = torch.empty(matrix.shape, dtype=dtype, device="cpu")
    for index in range(matrix.shape[0]) if len(matrix.shape) == 3 else [slice(None)]:
        part = matrix[index]
        dense = part.unpack() if isinstance(part, ops.Packed) else part.to(torch.promote_types(dtype, torch.float32))
        result[index] = dense if lora is None else dense + lora.scale * lora.b[index] @ lora.a[index]
    return result.mT if module.inputs_first else result


def _write_shards(folder: Path, tensors: Iterator[tuple[str, Tensor]]) -> None:
    """Every shard is complete before any old file goes."""
    with ExitStack() as renames:
        shards: list[tuple[Path, list[str]]] = []
        total = 0
        for shard in _in_shards(tensors):
            aside = folder / f".{uuid.uuid4().hex}.partial"
            renames.callback(aside.unlink, missing_ok=True)
            write_tensors(aside, shard)
            shards.append((aside, list(shard)))
            total += sum(tensor.nbytes for tensor in shard.values())
            shard.clear()
        count = len(shards)
        names = [SINGLE] if count == 1 else [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        for (aside, _), name in zip(shards, names, strict=True):
            aside.replace(folder / name)
    if count > 1:
        weight_map = {key: name for (_, keys), name in zip(shards, names, strict=True) for key in keys}
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
        names.append(INDEX)
    for stale in (folder / SINGLE, folder / INDEX, *folder.glob("model-*-of-*.safetensors")):
        if stale.name not in names:
            stale.unlink(missing_ok=True)


def _in_shards(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = tensor.cpu().contiguous(), size + tensor.nbytes
    yield shard
