"""A model as one GGUF file, with each matrix in the type that it has in memory."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch
from torch import Tensor

from ... import ops
from ...decoder import Decoder
from ...origin import Usage
from ...spec import AttentionSpec, Spec
from ...text import Tokenizer
from ...text.gguf_vocabulary import write_vocabulary
from ...utils.config_reader import ConfigReader
from ..architecture import Architecture, saved_spec
from ..notes import GGUF_NOTES, notes_of
from .container import FORMAT_OF, block_sizes
from .layout import Contents, GgufLayout, rope
from .mxfp4 import for_gguf
from .reading import ROPE_FREQS, SAMPLING
from .settings import difference, layout_for, read_settings, rope_divisors, write_settings
from .slots import Slot, block_order, head_slots, slots

log = logging.getLogger("fakmodels")
DENSE_TYPE_OF = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_TYPE_OF = {format: name for name, format in FORMAT_OF.items()} | {"mxfp4": "MXFP4"}


def describe(model: Decoder) -> dict[str, Any]:
    """The architecture's keys. They are read back, so a model that they would not describe is refused."""
    layout = layout_for(model.origin.config)
    spec = saved_spec(model)
    if not layout.has_windows:
        spec = _within_window(spec)
    try:
        keys = write_settings(layout, spec, model.origin.config or {})
        plain = Architecture(type(model), spec, None).on_meta()  # with no adapter, and nothing packed
        shapes = {name: shape for slot in slots(plain, layout) for name, shape in slot.shapes.items()}
        read_back = read_settings(layout, Contents(ConfigReader(keys), shapes, rope_divisors(layout, spec)))
    except (AttributeError, KeyError):  # a layer of another kind than the family's
        raise ValueError(f"GGUF's {layout.name} architecture has no place for some of this model's layers") from None
    if where := difference(spec, read_back.spec):
        raise ValueError(f"GGUF's {layout.name} architecture cannot describe this model: {where} would change")
    if model.draft_head:  # one more layer, of attention
        keys |= {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1}
        keys["attention.recurrent_layers"].append(False)
    return {f"{layout.name}.{key}": value for key, value in keys.items()}


def _within_window(spec: Spec) -> Spec:
    """The same model for texts that fit its window, as llama.cpp has none for this architecture."""
    context = spec.context
    layers = []
    for layer in spec.layers:
        if isinstance(layer.attention, AttentionSpec) and layer.attention.window:
            context = min(context, layer.attention.window)
            layer = replace(layer, attention=replace(layer.attention, window=None))
        layers.append(layer)
    return replace(spec, layers=tuple(layers), context=context)


def stop_ids(model: Decoder, tokenizer: Tokenizer) -> list[int]:
    """All that end a reply here."""
    ids = dict.fromkeys([*model.origin.stop_ids, *tokenizer.end_of_turn_ids])
    return [each for each in ids if 0 <= each < model.spec.vocab_size]


def sampling(model: Decoder) -> dict[str, Any]:
    """The settings of generation_config.json that take effect, by its names."""
    config = ConfigReader(model.origin.generation_config, "generation_config.json: ")
    stated = {name: config.get(name, kind, None) for name, (_, kind) in SAMPLING.items()}
    stated = {name: SAMPLING[name][1](value) for name, value in stated.items() if value is not None}
    if config.get("do_sample", bool, False):
        return {"temperature": 1.0} | stated
    return {name: value for name, value in stated.items() if name == "repetition_penalty"}


def vocabulary_keys(model: Decoder, tokenizer: Tokenizer) -> dict[str, Any]:
    with_merges = layout_for(model.origin.config).lists_merges
    keys = write_vocabulary(tokenizer.published, model.spec.vocab_size, stop_ids(model, tokenizer), with_merges)
    suppressed = ConfigReader(model.origin.generation_config).get("suppress_tokens", list, [])
    suppressed = [token_id for token_id in suppressed if token_id in range(model.spec.vocab_size)]
    return keys | ({"tokenizer.ggml.suppress_tokens": suppressed} if suppressed else {})


def write_gguf(model: Decoder, tokenizer: Tokenizer, path: Path, mix: str | None) -> None:
    """The model has no adapter. `mix` names its mix of types, if it has one. One tensor is copied at a time."""
    layout = layout_for(model.origin.config)
    keys = describe(model)
    if (context := keys[f"{layout.name}.context_length"]) < model.spec.context:
        log.warning("llama.cpp has no sliding window for this model, so the file's context is %d tokens", context)
    _report_other_yarn(layout, rope(model.spec))
    keys |= {f"general.sampling.{SAMPLING[name][0]}": value for name, value in sampling(model).items()}
    keys |= vocabulary_keys(model, tokenizer)
    if model.origin.usage != Usage():
        keys[GGUF_NOTES] = json.dumps(notes_of(model.origin.usage))

    writer = gguf.GGUFWriter(path, layout.name)
    writer.add_type("model")
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType[_file_type(model, layout, mix)])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_keys(writer, keys)
    try:
        _write_tensors(writer, model, layout)
    finally:
        writer.close()


def _report_other_yarn(layout: GgufLayout, ours: ops.Rope) -> None:
    """llama.cpp rounds the ramp's ends to whole channels, and reads them only for Mistral. No key can prevent it."""
    theirs = replace(ours, truncate=True)
    if layout.name != "mistral3":
        theirs = replace(theirs, slow_turns=1.0, fast_turns=32.0)
    if ours.scaling == "yarn" and difference(ours, theirs, "rope"):
        log.warning(
            "llama.cpp and Ollama put the ends of YaRN's ramp elsewhere than this model, so their logits differ"
        )


def _file_type(model: Decoder, layout: GgufLayout, mix: str | None) -> str:
    if mix:
        return f"MOSTLY_{mix.upper()}"
    if any(_type_of(slot) == "MXFP4" for slot in slots(model, layout)):
        return "MOSTLY_MXFP4_MOE"
    return "ALL_F32" if model.dtype == torch.float32 else f"MOSTLY_{DENSE_TYPE_OF[model.dtype]}"


def _add_keys(writer: Any, keys: Mapping[str, Any]) -> None:
    for key, value in keys.items():
        kind = gguf.GGUFValueType.get_type(value)
        if kind == gguf.GGUFValueType.INT32 and not key.startswith("general.sampling."):
            kind = gguf.GGUFValueType.UINT32
        writer.add_key_value(key, value, kind)


def _write_tensors(writer: Any, model: Decoder, layout: GgufLayout) -> None:
    divisors = rope_divisors(layout, model.spec)
    placed = list(slots(model, layout))
    if model.draft_head:
        placed += head_slots(model.draft_head, layout, len(model.spec.layers))
    if divisors:
        _list_tensor(writer, ROPE_FREQS, (len(divisors),), "F32")
    for slot in placed:
        for name, shape in slot.shapes.items():
            _list_tensor(writer, name, shape, _type_of(slot))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    if divisors:
        writer.write_tensor_data(numpy.array(divisors, dtype=numpy.float32))
    for slot in placed:
        for part in _parts(slot):
            writer.write_tensor_data(part.contiguous().view(torch.uint8).numpy())


def _list_tensor(writer: Any, name: str, shape: tuple[int, ...], type_name: str) -> None:
    values, block_bytes = block_sizes(type_name)
    size = torch.Size(shape).numel() // values * block_bytes
    writer.add_tensor_info(name, shape, numpy.float32, size, gguf.GGMLQuantizationType[type_name])


def _type_of(slot: Slot) -> str:
    """llama.cpp wants all but the large matrices in float32."""
    value = slot.value
    if isinstance(value, ops.Packed):
        return _TYPE_OF[value.format]
    return DENSE_TYPE_OF[value.dtype] if slot.is_matrix and not slot.module.is_router else "F32"


@torch.no_grad()
def _parts(slot: Slot) -> list[Tensor]:
    value = slot.value
    type_name = _type_of(slot)
    if isinstance(value, ops.Packed):
        data = for_gguf(value).blocks.cpu().flatten(-2)
    else:
        data = value.detach().cpu().float() if type_name == "F32" else value.detach().cpu()
    if slot.changes_values:
        data = slot.to_file(data)
    if (columns := slot.columns()) is not None:
        blocks = block_order(columns, block_sizes(type_name)[0])
        assert blocks is not None  # the mix chooses a type whose blocks lie within a head
        data = data.unflatten(1, (len(blocks), -1))[:, blocks].flatten(1)
    if (rows := slot.rows()) is not None:
        data = data.index_select(slot.row_axis, rows)
    return slot.split(data)
