"""llama.cpp as a peer: built natively from the source in the llama-cpp-python sdist, and given the same weights."""

import json
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import gguf
import torch

import fakmodels

from . import tiled
from .harness import WORK, Figures, held_to_avx2, threads

VERSION = "0.3.38"
FORMATS = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
_AVX2_ALONE = ["-DGGML_NATIVE=OFF", *(f"-DGGML_{part}=ON" for part in ("AVX", "AVX2", "BMI2", "FMA", "F16C"))]
_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3": gguf.MODEL_ARCH.QWEN3, "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE}


def program(name: str) -> Path:
    build = WORK / ("llama.cpp-avx2" if held_to_avx2() else "llama.cpp")
    if not (build / "bin" / name).exists():
        source = WORK / f"llama_cpp_python-{VERSION}"
        if not source.exists():
            download = ["download", "--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"]
            _run(sys.executable, "-m", "pip", *download, "-d", WORK)
            with tarfile.open(WORK / f"{source.name}.tar.gz") as archive:
                archive.extractall(WORK, filter="data")
        unwanted = ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI")
        off = [f"-DLLAMA_{part}=OFF" for part in unwanted]
        _run(
            "cmake",
            "-S",
            source / "vendor/llama.cpp",
            "-B",
            build,
            "-DCMAKE_BUILD_TYPE=Release",
            *(_AVX2_ALONE if held_to_avx2() else ["-DGGML_NATIVE=ON"]),
            *off,
        )
        _run("cmake", "--build", build, "-j", str(threads()), "--target", name)
    return build / "bin" / name


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def gguf_of(name: str, folder: Path, format: str) -> Path:
    """Every matrix but the routers is in the one format, as ours are."""
    path = WORK / f"{name}-{FORMATS[format]}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        if name in tiled.TILED:
            tiled.write_gguf(name, partial, FORMATS[format])
        elif format == "bf16":
            _write(folder, partial)
        else:
            command = [program("llama-quantize"), "--pure", gguf_of(name, folder, "bf16"), partial, FORMATS[format]]
            subprocess.run(command, check=True, capture_output=True)
        partial.rename(path)
    return path


def _write(folder: Path, path: Path) -> None:
    """For speed alone: its vocabulary is made up, and Llama's q and k are not permuted."""
    model = fakmodels.load(folder, "cpu")
    config = json.loads((folder / "config.json").read_text())
    architecture = _ARCHITECTURES[config["model_type"]]
    attention = model.spec.layers[0].attention
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    tiled.add_vocabulary(writer, config["vocab_size"])
    settings = {
        "vocab_size": config["vocab_size"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "block_count": config["num_hidden_layers"],
        "feed_forward_length": config["intermediate_size"],
        "head_count": attention.heads,
        "head_count_kv": attention.kv_heads,
        "key_length": attention.head_dim,
        "value_length": attention.head_dim,
        "layer_norm_rms_eps": config["rms_norm_eps"],
        "rope_freq_base": config["rope_theta"],
        "expert_count": config.get("num_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
    }
    for key, value in settings.items():
        if value is not None:
            getattr(writer, f"add_{key}")(value)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for key, parameter in model.named_parameters():
        if experts := re.fullmatch(r"model\.layers\.(\d+)\.mlp\.experts\.(.*)_proj", key):
            parts = experts[2].split("_")
            tensors = zip(
                (f"blk.{experts[1]}.ffn_{p}_exps.weight" for p in parts), parameter.chunk(len(parts), 1), strict=True
            )
        else:
            tensors = zip([names.get_name(key, try_suffixes=[".weight"])], [parameter], strict=True)
        for gguf_name, tensor in tensors:
            if tensor.dim() == 1 or key.endswith("mlp.gate.weight"):
                writer.add_tensor(gguf_name, tensor.detach().float().numpy())
            else:
                bits = tensor.detach().contiguous().view(torch.uint8).numpy()
                writer.add_tensor(gguf_name, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def bench(path: Path, flash: str, prompt: int, new: int, depth: int = 0, repeats: int = 1) -> list[float]:
    """Tokens/s of each repeat, of a prompt or of new tokens."""
    sizes = {"-p": prompt, "-n": new, "-d": depth, "-r": repeats, "-t": threads(), "-fa": flash, "-o": "json"}
    command = [program("llama-bench"), "-m", path, *(str(word) for pair in sizes.items() for word in pair)]
    if prompt:  # its warm-up would be the whole prompt again
        command.append("--no-warmup")
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)[0]["samples_ts"]


def best_flash(path: Path, prompt: int, new: int, depth: int = 0) -> str:
    """Whether flash attention is the faster setting for this kind of test."""
    speeds: Figures = {flash: max(bench(path, flash, prompt, new, depth, 2 if new else 1)) for flash in ("on", "off")}
    print(f"  llama.cpp, flash attention, for {prompt=} {new=} {depth=}: {speeds}", file=sys.stderr)
    return max(speeds, key=speeds.__getitem__)
