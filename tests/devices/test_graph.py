"""What a CUDA graph needs of a step, with meta tensors in place of the GPU's. test_gpu.py captures real ones."""

from unittest import mock

import pytest
import torch
from fakmodels.ops.backends import NotReplayable
from fakmodels.ops.backends.capture import graph
from fakmodels.ops.core.host import run_for_graph

from fakmodels import ops
from fakmodels.generation.inputs import Form
from fakmodels.generation.replay import Recording
from fakmodels.layers.matrices import named_matrices
from tests.devices.cases import FAMILIES, built
from tests.models.new_families import TINY


class AsInAGraph(ops.backends.Backend):
    """Runs a step under the rules of a capture."""

    def capture(self, step, shared):
        with run_for_graph(), graph._NoWaiting():
            self.result = step()
        return step


@pytest.mark.parametrize("wait", [torch.Tensor.tolist, bool])
def test_a_step_that_waits_is_refused(wait):
    with pytest.raises(NotReplayable, match="waits for the GPU"):
        AsInAGraph().capture(lambda: wait(torch.ones(1, device="meta")), {})


def test_the_hosts_work_parts_a_step_into_two_graphs_with_one_pool():
    cuda, backend, x = mock.MagicMock(), graph.Graphed(torch.device("cpu")), torch.ones(2)
    cuda.CUDAGraph.side_effect = cuda.first, cuda.second
    cuda.work.side_effect = lambda x: x + 1
    with mock.patch.object(torch, "cuda", cuda):
        replay = graph.GraphPool(x.device)._captured(lambda: backend.on_host(cuda.work, x.shape, x.dtype, x))
    cuda.work.assert_not_called()
    assert cuda.second.capture_begin.call_args.args == (cuda.first.pool(),)
    cuda.reset_mock()
    x += 1
    assert replay().tolist() == [3, 3]
    assert [name for name, *_ in cuda.mock_calls] == ["first.replay", "work", "second.replay"]


def test_portable_attention_over_a_large_cache_is_not_put_in_a_graph():
    def attend(slots):
        q, ring, positions = torch.ones(2, 1, 1, 8), torch.ones(2, 1, slots, 8), torch.zeros(2, 1).long()
        with ops.backends.as_chosen(graph.Graphed(q.device)), run_for_graph():
            return ops.cached_attention(q, q, q, ring, ring, positions)

    assert attend(4096).eq(1).all()
    with pytest.raises(NotReplayable, match="too large"):
        attend(4097)


@pytest.mark.parametrize("format", [None, pytest.param("q4_0", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("qwen3_5_moe_text", "gemma4_text")))
        for name in (*FAMILIES, *TINY)
    ],
)
@torch.no_grad()
def test_the_engines_step_of_each_family_never_waits(family, format):
    model = built(family, device="meta", dtype=torch.bfloat16)
    for _, module, name in list(named_matrices(model)) if format else ():
        shape = module.matrix(name).shape
        if shape[-1] % 32 == 0:
            module.pack(name, ops.Packed.empty(shape, format, model.device))
    cache = model.new_cache()
    cache.arrange(4, 5)
    cache.reserve(32)
    backend = AsInAGraph()
    Recording(model, cache, backend, 6, Form(), {})
    assert backend.result.shape == (6, model.spec.vocab_size)
