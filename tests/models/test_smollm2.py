"""Real weights, against transformers."""

import functools

import pytest
import torch

import fakmodels
from fakmodels import ops
from tests import checkpoints
from tests.checkpoints import gradients

TEXT = (
    "A tide is the rise and fall of the sea, caused by the pull of the Moon and the Sun. Most coasts see two high "
    "tides a day, about twelve and a half hours apart. When the Sun and the Moon line up, their pulls add, and the "
    "tide is at its largest; sailors call this a spring tide, although it has nothing to do with the season. A week "
    "later they pull at right angles, and the range is small. Harbour masters print tables a year ahead, so that "
    "ships with a deep keel know when they can cross the bar."
)


@functools.cache
@torch.no_grad()
def in_transformers(folder, dtype=torch.float32):
    ids = torch.tensor([fakmodels.load_tokenizer(folder).encode(TEXT)])
    return ids, checkpoints.oracle(folder, dtype)(ids).logits


def perplexity(logits, ids):
    return torch.nn.functional.cross_entropy(logits[0, :-1].float().cpu(), ids[0, 1:]).exp().item()


@torch.no_grad()
def test_float32_logits(smollm2, backend, device):
    ids, wanted = in_transformers(smollm2)
    assert checkpoints.relative_error(fakmodels.load(smollm2, device, "float32")(ids.to(device)), wanted) <= 1e-4


@torch.no_grad()
def test_its_bfloat16_weights_on_a_cpu(smollm2, backend):
    """`exact` keeps float32's perplexity. The default, which rounds, is nearer to float32 than transformers is."""

    def whole_and_cached():
        cache = model.new_cache()
        parts = [model(chunk, cache=cache) for chunk in ids.split([ids.shape[1] - 3, 1, 1, 1], 1)]
        return model(ids), torch.cat(parts, 1)

    (ids, wanted), model = in_transformers(smollm2), fakmodels.load(smollm2, "cpu")
    assert model.dtype == torch.bfloat16 and perplexity(wanted, ids) < 30
    with ops.precision("exact"):
        for logits in whole_and_cached():
            assert perplexity(logits, ids) == pytest.approx(perplexity(wanted, ids), rel=1e-3)
    _, theirs = in_transformers(smollm2, torch.bfloat16)
    for logits in whole_and_cached():
        assert (logits - wanted).norm() <= (theirs - wanted).norm()


@pytest.mark.slow
def test_fast_is_no_further_from_float32_than_transformers_bfloat16(smollm2):
    def transformers_in(dtype):
        model = checkpoints.oracle(smollm2, dtype)
        out = model(ids, labels=ids)
        return out.logits.detach(), gradients(model, out.loss)

    ids, _ = in_transformers(smollm2)
    exact_logits, exact_gradients = transformers_in(torch.float32)
    their_logits, their_gradients = transformers_in(torch.bfloat16)
    model = fakmodels.load(smollm2, "cpu")
    with ops.precision("fast"):
        our_logits = model(ids).detach()
        our_gradients = gradients(model, model(ids, labels=ids))
    assert (our_logits - exact_logits).norm() <= (their_logits - exact_logits).norm()
    their_error = checkpoints.gradient_error(their_gradients, exact_gradients)
    assert checkpoints.gradient_error(our_gradients, exact_gradients) <= their_error
