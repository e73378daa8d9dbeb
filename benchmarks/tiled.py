"""Qwen3.5 and Gemma 4 in their published shapes, as a checkpoint and as GGUF files, for speed alone.

Every matrix repeats one random tile, so a file is written as fast as the disk takes it, in little memory.
The GGUF files have the tensors and settings that llama.cpp's converter gives these models, and no vocabulary.
"""

import json
import math
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch

import fakmodels
from fakmodels.checkpoint.loading import find_architecture

TILED = {"qwen3.5-0.8b": gguf.MODEL_ARCH.QWEN35, "gemma-4-e2b": gguf.MODEL_ARCH.GEMMA4}
Shapes = dict[str, tuple[int, ...]]

_TILE_WEIGHTS = 32 * 100_003  # whole blocks of a packed format, and no whole number of rows
_DECAY = -3.0  # a state lasts some thirty tokens
_KEY_NORM = 0.1  # Gemma 4 does not scale its scores
# Those that the converter joins, with the name that they then have.
_JOINED = {
    "in_proj_qkv": "attn_qkv_gate",
    "in_proj_z": "attn_qkv_gate",
    "in_proj_b": "ssm_beta_alpha",
    "in_proj_a": "ssm_beta_alpha",
}


@cache
def _tile() -> torch.Tensor:
    return (torch.randn(_TILE_WEIGHTS, generator=torch.Generator().manual_seed(0)) * 0.02).bfloat16()


def _shapes(name: str) -> Shapes:
    state = fakmodels.build(name, device="meta").state_dict()
    return {key: tuple(tensor.shape) for key, tensor in state.items() if key != "lm_head.weight"}  # both are tied


def _raw(tensor: torch.Tensor) -> bytes:
    return tensor.view(torch.uint8).numpy().tobytes()


def _repeat(file: BinaryIO, data: bytes, size: int) -> None:
    for start in range(0, size, len(data)):
        file.write(data[: size - start])


def write_checkpoint(name: str, folder: Path) -> None:
    config = (find_architecture(name).config or {}) | {"torch_dtype": "bfloat16", "eos_token_id": None}
    offset = find_architecture(name).spec.norm.offset
    shapes = _shapes(name)
    header = {}
    end = 0
    for key, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
    text += b" " * (-(len(text) + 8) % 64)

    folder.mkdir(parents=True, exist_ok=True)
    tile = _raw(_tile())
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key, shape in shapes.items():
            if len(shape) > 1:
                _repeat(file, tile, 2 * math.prod(shape))
            else:
                has_offset = "norm" in key and "linear_attn" not in key
                value = _vector_value(key) - (offset if has_offset else 0)
                file.write(_raw(torch.full(shape, value, dtype=torch.bfloat16)))
    (folder / "config.json").write_text(json.dumps(config))  # last, as it marks the folder as whole


def _vector_value(key: str) -> float:
    return _DECAY if key.endswith("A_log") else _KEY_NORM if "k_norm" in key else 1.0


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """A made-up one, without which llama-server cannot write what it generates."""
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= {f"t{index}": kinds.NORMAL for index in range(len(tokens), size)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types([int(kind) for kind in tokens.values()])


def write_gguf(name: str, path: Path, format: str) -> None:
    """`format` is llama.cpp's name for that of the matrices."""
    kind = gguf.GGMLQuantizationType[format]
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    spec = find_architecture(name).spec
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[TILED[name]])
    add_vocabulary(writer, spec.vocab_size)
    own_settings = _gemma_settings if TILED[name] == gguf.MODEL_ARCH.GEMMA4 else _qwen_settings
    for key, value in (_common_settings(spec) | own_settings(spec)).items():
        getattr(writer, f"add_{key}")(value)

    matrices, small = _gguf_tensors(name, spec)
    for key, tensor in small.items():
        writer.add_tensor_info(key, tensor.shape, tensor.numpy().dtype, tensor.nbytes)
    sizes = {key: math.prod(shape) // block_weights * block_bytes for key, shape in matrices.items()}
    for key, shape in matrices.items():
        writer.add_tensor_info(key, shape, np.dtype("float32"), sizes[key], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    tile = gguf.quants.quantize(_tile().float().numpy().reshape(-1, 32), kind).tobytes()
    contents = [(_raw(tensor), tensor.nbytes) for tensor in small.values()] + [(tile, size) for size in sizes.values()]
    with path.open("ab") as file:
        for data, size in contents:
            file.write(bytes(-file.tell() % writer.data_alignment))
            _repeat(file, data, size)


def _gguf_tensors(name: str, spec: Any) -> tuple[Shapes, dict[str, torch.Tensor]]:
    """The matrices' shapes, and the tensors that stay in float32."""
    names = gguf.get_tensor_name_map(TILED[name], len(spec.layers))
    matrices: Shapes = {}
    small = {}
    for key, shape in _shapes(name).items():
        parts = key.split(".")
        if parts[-2] in _JOINED:
            joined = f"blk.{parts[2]}.{_JOINED[parts[-2]]}.weight"
            rows, width = shape
            matrices[joined] = (matrices.get(joined, (0,))[0] + rows, width)
            continue
        spelt = key.replace("dt_bias", "dt_proj.bias").replace("layer_scalar", "layer_scalar.weight")
        gguf_name = names.get_name(spelt, try_suffixes=[".weight", ".bias"])
        assert gguf_name, key
        if "conv1d" in key:
            small[gguf_name] = _tile()[: math.prod(shape)].float().view(shape).squeeze(1)
        elif len(shape) == 1:
            small[gguf_name] = torch.full(shape, -math.exp(_DECAY) if key.endswith("A_log") else _vector_value(key))
        else:
            matrices[gguf_name] = shape
    if TILED[name] == gguf.MODEL_ARCH.GEMMA4:  # pairs that stand still have their frequency divided by a huge number
        small["rope_freqs.weight"] = torch.where(spec.layers[-1].attention.rope.frequencies() > 0, 1.0, 1e30)
    return matrices, small


def _common_settings(spec: Any) -> dict[str, Any]:
    full = spec.layers[-1].attention
    return {
        "vocab_size": spec.vocab_size,
        "context_length": spec.context,
        "embedding_length": spec.width,
        "block_count": len(spec.layers),
        "feed_forward_length": [layer.ffn.inner for layer in spec.layers],
        "head_count": full.heads,
        "head_count_kv": full.kv_heads,
        "key_length": full.head_dim,
        "value_length": full.head_dim,
        "layer_norm_rms_eps": spec.norm.eps,
        "rope_freq_base": full.rope.theta,
        "rope_dimension_count": full.rope.dim,
    }


def _qwen_settings(spec: Any) -> dict[str, Any]:
    delta = spec.layers[0].attention
    return {
        "rope_dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm_conv_kernel": delta.taps,
        "ssm_state_size": delta.key_dim,
        "ssm_group_count": delta.key_heads,
        "ssm_time_step_rank": delta.value_heads,
        "ssm_inner_size": delta.value_heads * delta.value_dim,
    }


def _gemma_settings(spec: Any) -> dict[str, Any]:
    sliding = spec.layers[0].attention
    return {
        "sliding_window": sliding.window,
        "sliding_window_pattern": [layer.attention.window is not None for layer in spec.layers],
        "key_length_swa": sliding.head_dim,
        "value_length_swa": sliding.head_dim,
        "rope_freq_base_swa": sliding.rope.theta,
        "rope_dimension_count_swa": sliding.rope.dim,
        "shared_kv_layers": sum(layer.attention.sharing == "borrows" for layer in spec.layers),
        "embedding_length_per_layer_input": spec.input_width,
        "final_logit_softcapping": spec.logit_softcap,
    }
