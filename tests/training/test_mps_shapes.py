"""What training does for MPS, which keeps a graph and buffers for each shape that it meets. These run on a CPU."""

import random

import pytest
import torch

import fakmodels
from fakmodels.checkpoint.loading import find_architecture
from fakmodels.data.batches import Layout, rounded_up
from fakmodels.training.memory import estimate
from tests.training.helpers import examples, load


@pytest.mark.parametrize("packing", [True, False])
def test_batches_have_few_lengths(packing):
    draw = random.Random(0)
    batches = [examples(*(draw.randrange(10, 250) for _ in range(4))) for _ in range(200)]
    plain, few = ({Layout(each, packing, padded).is_real.shape for each in batches} for padded in (int, rounded_up))
    assert len(plain) > 80
    assert len(few) <= 12


@pytest.mark.parametrize("packing", [True, False])
def test_their_padding_changes_neither_the_loss_nor_the_routers(checkpoint, packing):
    model = load(checkpoint("gpt_oss"))
    losses = []
    for padded in (int, rounded_up):
        batch = Layout(examples(9, 2, 14), packing, padded, is_masked=padded is rounded_up).arguments()
        losses.append(model(**batch, router_loss_weight=0.5).item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_a_gpus_estimate_holds_a_chunk_of_logits():
    """2,048 tokens of Qwen3 fill a chunk of 2**27 logits, for which torch's operators hold over a gibibyte."""
    with torch.device("meta"):
        model = fakmodels.Decoder(find_architecture("qwen3-0.6b").spec)
    memory = estimate(model, examples(2048, prompt=0), fakmodels.Recipe(), torch.device("cuda"))
    assert 1.0 < memory.logits / 2**30 < 1.5
