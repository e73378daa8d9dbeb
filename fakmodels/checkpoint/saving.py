"""`save`: a complete model folder, in the layout that transformers reads wherever it can.

A model that transformers could not build has the `model_type` "fakmodels". Its config.json holds a `format_version`,
the whole `spec`, and the original config under `published`. A packed matrix NAME is stored as NAME_blocks and
NAME_scales in int8, int4 and MXFP4, and as NAME.FORMAT.blocks and NAME.FORMAT.scales in the other formats. An unknown
version or field is refused.
"""

import logging
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..decoder import Decoder
from ..families.draft_head import stored_name
from ..layers.feed_forward import Experts
from ..layers.matrices import Matrices, named_matrices
from ..origin import Usage
from ..text import Tokenizer
from ..utils.devices import gibibytes
from ..utils.files import write_json
from .architecture import CONFIG, OWN_TYPE, config_to_save, saved_spec
from .gguf.mxfp4 import for_safetensors
from .notes import MODEL_NOTES, notes_of
from .peft.config import ADAPTER_CONFIG
from .replaced import check_matches_spec
from .rounding import round_unbiased
from .safetensors.writing import write_shards
from .sentence_folders import copy_sentence_files
from .sources.source import GENERATION_CONFIG
from .sources.tokenizer_choice import own_tokenizer

log = logging.getLogger("fakmodels")
SHARD_BYTES = 2**31  # a shard is held in memory while it is written


def save(
    model: Decoder,
    folder: str | Path,
    *,
    tokenizer: Tokenizer | None = None,
    dtype: torch.dtype | None = None,
    dequantize: bool = False,
) -> None:
    """Write the weights, with any LoRA merged in, the configs and the tokenizer (by default the model's own).

    A packed matrix with an adapter is written dense, since packing it again could erase the adapter. So is one from
    a GGUF file, whose types safetensors cannot name, and with `dequantize` so are all but MXFP4 experts. Dense weights
    are rounded without bias to `dtype`, which is the model's by default.
    """
    dtype = dtype or model.dtype
    folder = Path(folder).expanduser()
    if (folder / ADAPTER_CONFIG).exists():  # transformers would apply it on top of the merged weights
        raise FileExistsError(f"{folder} holds an adapter: save the whole model to a folder of its own")
    check_matches_spec(model)
    unpacked = _matrices_to_unpack(model, dequantize)
    if unpacked:
        size = sum(torch.Size(module.matrix(name).shape).numel() for module, name in unpacked) * dtype.itemsize
        cause = "Leaving GGUF" if model.origin.file else "Dequantising" if dequantize else "Merging the adapter"
        log.warning("%s unpacks %d matrices, to %s on disk", cause, len(unpacked), gibibytes(size))
    matrices = [module.matrix(name) for _, module, name in named_matrices(model) if (module, name) not in unpacked]
    formats = {matrix.format.removesuffix("_gguf") for matrix in matrices if isinstance(matrix, ops.Packed)}
    config = config_to_save(model, formats, dtype)
    tokenizer = tokenizer or own_tokenizer(model)

    folder.mkdir(parents=True, exist_ok=True)
    published = config["model_type"] != OWN_TYPE
    tensors = chain(_tensors(model, unpacked, dtype, published), _head_tensors(model, dtype, published, dequantize))
    write_shards(folder, tensors, SHARD_BYTES)
    if tokenizer is not None:
        tokenizer.save(folder)
    copy_sentence_files(model.origin.folder, folder)
    _write_or_remove(folder / GENERATION_CONFIG, _generation_config(model, tokenizer))
    _write_or_remove(folder / MODEL_NOTES, {} if model.origin.usage == Usage() else notes_of(model.origin.usage))
    write_json(folder / CONFIG, config)


def _write_or_remove(path: Path, settings: Mapping[str, Any]) -> None:
    if settings:
        write_json(path, settings)
    else:
        path.unlink(missing_ok=True)


def _generation_config(model: Decoder, tokenizer: Tokenizer | None) -> Mapping[str, Any]:
    """A base model stops at the end of a text. Once it is tuned on chats, other tools must stop at a turn's end too."""
    origin = model.origin
    is_tuned = model.retrained or any(module.adapter(name) for _, module, name in named_matrices(model))
    if not is_tuned or tokenizer is None or not tokenizer.has_chat_template:
        return origin.generation_config
    stated = origin.generation_config.get("eos_token_id", (origin.config or {}).get("eos_token_id"))
    stop_ids = stated if isinstance(stated, list) else [stated]
    turn_ends = [token for token in tokenizer.end_of_turn_ids if token not in stop_ids]
    if not turn_ends or stated is None or tokenizer.eos_id not in stop_ids:  # other ids are someone's choice
        return origin.generation_config
    return {**origin.generation_config, "eos_token_id": [*stop_ids, *turn_ends]}


def _matrices_to_unpack(model: Decoder, dequantize: bool) -> set[tuple[Matrices, str]]:
    """The packed ones that have an adapter, or a type that only GGUF can name.

    transformers takes all of gpt-oss's experts in MXFP4, or none.
    """
    packed = {}
    for _, module, name in named_matrices(model):
        if isinstance(matrix := module.matrix(name), ops.Packed):
            is_published = matrix.format == "mxfp4_gguf" and module.inputs_first
            packed[module, name] = "mxfp4" if is_published else matrix.format
    unpacked = {
        (module, name)
        for (module, name), format in packed.items()
        if module.adapter(name) or format in ops.formats.GGUF or (dequantize and format != "mxfp4")
    }
    mxfp4 = {matrix for matrix, format in packed.items() if format == "mxfp4"}
    return unpacked | mxfp4 if unpacked & mxfp4 else unpacked


def _tensors(
    model: Decoder, unpacked: set[tuple[Matrices, str]], dtype: torch.dtype, published: bool
) -> Iterator[tuple[str, Tensor]]:
    """In the published layout, each expert's matrices are stored apart, unless the family keeps the stacks."""
    tied = model.spec.tied and saved_spec(model).tied
    state = model.state_dict(keep_vars=True)  # it lacks the buffers that are not persistent
    for path, module in model.named_modules():
        if path.endswith("_lora") or (module is model.lm_head and tied):
            continue
        tensors: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
        if isinstance(module, Experts) and module.is_apart and (bias := module.bias_of("gate_up_proj")) is not None:
            del tensors["gate_proj_bias"], tensors["up_proj_bias"]
            tensors["gate_up_proj_bias"] = bias
        if isinstance(module, Matrices):
            tensors |= _merged_and_packed(path, module, unpacked, dtype)
            yield from ((f"{path}.{name}", module.get_buffer(name)) for name in module.float32_buffers)
        else:
            tensors |= {name: each for name, each in module.named_buffers(recurse=False) if f"{path}.{name}" in state}
        for name, tensor in tensors.items():
            if tensor.is_floating_point() and dtype != model.dtype:
                tensor = round_unbiased(tensor, dtype, f"{path}.{name}")
            if (
                published
                and isinstance(module, Experts)
                and not module.saved_stacked
                and (names := module.expert_tensors(path, name))
            ):
                yield from zip(names, tensor.detach().flatten(0, 1).chunk(len(names)), strict=True)
            else:
                yield f"{path}.{name}", tensor.detach()


def _head_tensors(
    model: Decoder, dtype: torch.dtype, published: bool, dequantize: bool
) -> Iterator[tuple[str, Tensor]]:
    if head := model.draft_head:
        for name, tensor in _tensors(head, _matrices_to_unpack(head, dequantize), dtype, published):
            yield stored_name(name), tensor


def _merged_and_packed(
    path: str, module: Matrices, unpacked: set[tuple[Matrices, str]], dtype: torch.dtype
) -> dict[str, Tensor]:
    tensors = {}
    for name in module.matrix_names:
        matrix = module.matrix(name)
        if module.adapter(name) or (module, name) in unpacked:
            tensors[name] = _merged(path, module, name, dtype)
        elif isinstance(matrix, ops.Packed):
            matrix = for_safetensors(matrix)
            assert matrix.scales is not None
            stem = f"{name}_" if matrix.format in ops.formats.UNNAMED else f"{name}.{matrix.format}."
            tensors[f"{stem}blocks"] = matrix.blocks
            tensors[f"{stem}scales"] = matrix.scales
    return tensors


def _merged(path: str, module: Matrices, name: str, dtype: torch.dtype) -> Tensor:
    """The dense matrix with its adapter in it, laid out as stored. One expert at a time is held in float32."""
    result = torch.empty(module.matrix(name).shape, dtype=dtype, device="cpu")
    for index, part in enumerate(module.merged(name)):
        result.view(-1, *part.shape)[index] = round_unbiased(part, dtype, f"{path}.{name}.{index}")
    return result.mT if module.inputs_first else result
