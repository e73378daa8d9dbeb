"""How far quantisation moves SmolLM2: our quantisers against the gguf package's, both through our kernels."""

import pydoc_data.topics
from collections.abc import Iterator

import gguf
import torch

import fakmodels
from fakmodels import ops
from fakmodels.layers.matrices import named_matrices

from .harness import Row
from .models import folder_of

TOPICS = ("assignment", "calls", "class", "comparisons", "exceptions", "import", "naming", "types")


def from_gguf(matrix: torch.Tensor, kind: str) -> ops.Packed:
    """The gguf package's Q8_0 or Q4_0 blocks, in our order. Nothing is lost."""
    raw = torch.from_numpy(gguf.quants.quantize(matrix.detach().float().numpy(), gguf.GGMLQuantizationType[kind]))
    blocks = raw.view(matrix.shape[0], matrix.shape[1] // 32, -1)
    scales = blocks[..., :2].contiguous().view(torch.int16).squeeze(-1)
    codes = blocks[..., 2:].contiguous()
    if kind == "Q8_0":
        return ops.Packed(codes.view(torch.int8), scales)
    nibbles = torch.cat((codes & 15, codes >> 4), dim=-1)  # GGUF pairs input i with i + 16
    return ops.Packed(nibbles[..., 0::2] | nibbles[..., 1::2] << 4, scales)


@torch.no_grad()
def against_gguf(rounds: int) -> Iterator[Row]:
    """The mean KL divergence from float32 over 512 tokens of each of eight topics of Python's reference manual."""
    folder = folder_of("smollm2-135m")
    tokenizer = fakmodels.load_tokenizer(folder)
    exact = fakmodels.load(folder, "cpu", torch.float32)
    texts = [torch.tensor([tokenizer.encode(pydoc_data.topics.topics[topic])[:512]]) for topic in TOPICS]
    expected = [exact(ids)[0].log_softmax(dim=1) for ids in texts]

    def divergence(model: fakmodels.Decoder) -> list[float]:
        pairs = zip(expected, (model(ids)[0].log_softmax(dim=1) for ids in texts), strict=True)
        return [torch.cat([(p.exp() * (p - q)).sum(dim=1) for p, q in pairs]).mean().item()]

    for format, kind, bits in (("int8", "Q8_0", 8.5), ("int4", "Q4_0", 4.5)):
        peer = fakmodels.load(folder, "cpu")
        for _, module, name in named_matrices(peer):
            module.pack(name, from_gguf(module.matrix(name), kind))
        ours = divergence(fakmodels.load(folder, "cpu", quantize=format))
        yield Row(
            f"smollm2-135m, {format}: KL from float32",
            "nats",
            ours,
            kind,
            divergence(peer),
            f"both {bits} bits a weight",
        )
