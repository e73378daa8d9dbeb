"""GGUF files come from strangers. A bad one gets a quick, short refusal."""

import json
import random
import struct
import subprocess
import sys

import gguf
import numpy
import pytest
from gguf import GGMLQuantizationType as Type

import fakmodels
from fakmodels.checkpoint.sources.tokenizer_choice import named_tokenizer
from tests.gguf.helpers import load, rewritten


def key(name, value):
    return lambda keys, tensors: keys.update({name: value})


def tensor(name, kind, *shape):
    data = numpy.zeros(shape, dtype=numpy.float32 if kind == Type.F32 else numpy.uint8)
    return lambda keys, tensors: tensors.update({name: (kind, data)})


LIES = {
    "unsupported GGUF architecture 'phi3': supported are llama": key("general.architecture", "phi3"),
    "only a model can be read": key("general.type", "adapter"),
    "such as Mixtral": key("llama.expert_count", 8),
    "claims 1,000,000 layers": key("llama.block_count", 10**6),
    "llama.block_count must be of type int": key("llama.block_count", "2"),
    r"holds 'blk.1.attn_norm.weight', which|holds 'blk.1": key("llama.block_count", 1),
    r"ffn_gate.weight has shape \[160, 96\], but the keys imply \[99999, 96\]": key("llama.feed_forward_length", 99999),
    "llama.rope.dimension_count = 8": key("llama.rope.dimension_count", 8),
    "llama.attention.value_length = 8": key("llama.attention.value_length", 8),
    "is_causal": key("llama.attention.causal", False),
    "unsupported RoPE type 'longrope'": key("llama.rope.scaling.type", "longrope"),
    "eos_token_id is 5000, outside the vocabulary": key("tokenizer.ggml.eos_token_id", 5000),
    "token_type must be a list of int, one a token": key("tokenizer.ggml.token_type", [1, 1]),
    "the merge 'zz z' is of tokens that the vocabulary lacks": key("tokenizer.ggml.merges", ["zz z"]),
    "unsupported kind of tokenizer 'bert'": key("tokenizer.ggml.model", "bert"),
    "unsupported type TQ2_0": tensor("output.weight", Type.TQ2_0, 419, 66),
    "only matrices may be packed": tensor("output_norm.weight", Type.Q8_0, 102),
    "holds 'extra.weight', which this architecture does not have": tensor("extra.weight", Type.F32, 3),
    "RoPE needs a divisor for each of 8 pairs": tensor("rope_freqs.weight", Type.F32, 3),
    "llama.rope.scaling.attn_factor = 2": key("llama.rope.scaling.attn_factor", 2.0),
    "eos_token_ids has an id outside": key("tokenizer.ggml.eos_token_ids", [-5, 10**6]),
    "lacks blk.0.attn_v.weight": lambda keys, tensors: tensors.pop("blk.0.attn_v.weight"),
    "holds no model": lambda keys, tensors: tensors.clear(),
}


@pytest.mark.parametrize("message", LIES)
def test_a_lie_is_named(message, file_of, tmp_path):
    path = rewritten(file_of("llama"), tmp_path / "bad.gguf", LIES[message])
    with pytest.raises(ValueError, match=rf"bad\.gguf: .*({message})"):
        fakmodels.load_tokenizer(path)
        load(path)


def long_tokens(keys, tensors):
    tokens = ["a" * first + "b" * second for first in range(1, 101) for second in range(101)]
    lists = {"tokens": tokens, "token_type": [1] * len(tokens), "scores": [0.0] * len(tokens)}
    keys.update({f"tokenizer.ggml.{name}": each for name, each in lists.items()})


@pytest.mark.parametrize(
    ("name", "lie", "message"),
    [
        ("gemma", long_tokens, "too long to find their merges"),
        ("gemma2", key("gemma2.rope.freq_base_swa", 99.0), "freq_base_swa = 99"),
        ("gemma4_text", tensor("rope_freqs.weight", Type.F32, 16), "must keep the first of RoPE's pairs"),
        ("qwen3_5_text", key("qwen35.nextn_predict_layers", -(2**31)), "must be fewer than the layers"),
    ],
)
def test_a_lie_about_one_family(name, lie, message, file_of, tmp_path):
    path = rewritten(file_of(name), tmp_path / "bad.gguf", lie)
    with pytest.raises(ValueError, match=message):
        fakmodels.load_tokenizer(path)
        load(path)


def test_sentencepiece_takes_no_pre_tokenizer(file_of):
    with pytest.raises(ValueError, match="takes no pre-tokenizer such as smollm"):
        named_tokenizer("smollm", file_of("gemma"))


def test_a_header_that_lies_about_itself(file_of, tmp_path):
    whole = file_of("llama").read_bytes()
    last_offset = gguf.GGUFReader(file_of("llama")).tensors[-1].field
    last_offset = last_offset.offset + sum(part.nbytes for part in last_offset.parts[:-1])
    tokens = whole.index(b"tokenizer.ggml.tokens") + len("tokenizer.ggml.tokens") + 8

    def with_number(place, number):
        return whole[:place] + struct.pack("<Q", number) + whole[place + 8 :]

    for message, content in [
        ("is not a GGUF file", b""),
        ("is not a GGUF file", b"<html>"),
        ("version 50331648", b"GGUF" + struct.pack(">I", 3) + whole[8:]),
        ("cut off", whole[:-64]),
        ("cut off", whole[:2000]),
        ("claims 1,099,511,627,776 tensors", with_number(8, 2**40)),
        ("claims 1,099,511,627,776 keys", with_number(16, 2**40)),
        ("arrays claim", with_number(tokens, 2**40)),
        ("cut off", with_number(tokens + 8, 2**63)),
        ("overlap", with_number(last_offset, 0)),
        ("not aligned", with_number(last_offset, 4)),
        ("cut off", with_number(last_offset, 2**64 - 32)),
    ]:
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            load(path)
    with pytest.raises(FileNotFoundError, match=r"other\.gguf is missing"):
        load(tmp_path / "other.gguf")


def mutated(whole, fields, draw):
    """Cut off, or with a byte changed, or with one of the header's numbers made small, near or huge."""
    how = draw.randrange(10)
    if how == 0:
        return whole[: draw.randrange(len(whole) if draw.randrange(2) else fields[-1][0])]
    place, size = draw.choice(fields)
    if how < 3 or size > 8:
        place, size = place + draw.randrange(size), 1
    old = int.from_bytes(whole[place : place + size], "little")
    new = draw.choice(
        [0, 1, old + 1, old - 1, old * 2, old // 2, -1, 2 ** draw.randrange(8 * size), draw.randrange(42)]
    )
    return whole[:place] + (new % 256**size).to_bytes(size, "little") + whole[place + size :]


def header_fields(path):
    """The place and size of each number and string, but for most of a long array's."""
    reader = gguf.GGUFReader(path)
    found = []
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:16])]:
        place = field.offset
        for part in field.parts[:9]:
            found += [(place, part.nbytes)] * (3 if part is field.parts[-1] else 1) if part.nbytes else []
            place += part.nbytes
    return found


CAPPED = """
import json, logging, resource, sys
import fakmodels, psutil, torch
def use(path):
    fakmodels.load(path, "cpu")(torch.tensor([[1, 2]]))
    tokenizer = fakmodels.load_tokenizer(path)
    tokenizer.decode(tokenizer.encode("the user"))
logging.disable()
use(sys.argv[1])
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for path in sys.argv[2:]:
    outcome = "accepted"
    try:
        use(path)
    except (ValueError, FileNotFoundError) as error:
        outcome = "refused" if len(str(error)) < 700 else f"{path} refused at length"
    except BaseException as error:
        outcome = f"{path} crashed with {error!r:.300}"
    print(json.dumps(outcome))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space")
@pytest.mark.slow
def test_seeded_mutations_are_refused_or_harmless_under_a_memory_cap(file_of, tmp_path):
    draw = random.Random(0)
    paths = []
    for name in ("llama", "gpt_oss", "qwen3_5_moe_text", "gemma4_text"):
        source = file_of(name, "q8_0")
        whole, fields = source.read_bytes(), header_fields(source)
        for index in range(200):
            paths.append(tmp_path / f"{name}-{index}.gguf")
            paths[-1].write_bytes(mutated(whole, fields, draw))
    result = subprocess.run([sys.executable, "-c", CAPPED, source, *paths], capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr[-2000:]
    outcomes = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(outcomes) == len(paths)
    assert set(outcomes) == {"accepted", "refused"}
    assert outcomes.count("refused") > len(paths) / 2
