"""Each family and format, split, answers as it does whole."""

import logging
from functools import partial

import pytest
import torch

import fakmodels
from fakmodels import ops
from fakmodels.checkpoint.loading import find_architecture
from fakmodels.checkpoint.quantized.matrices import import_matrices
from fakmodels.checkpoint.quantized.methods import importer_for
from fakmodels.checkpoint.quantized.mlx import with_conversion_undone
from fakmodels.checkpoint.safetensors.names import by_our_names
from fakmodels.checkpoint.safetensors.reading import open_tensors
from fakmodels.checkpoint.slicing import sliced_packed
from fakmodels.generation import speculation
from fakmodels.generation.head_drafter import HeadDrafter
from fakmodels.layers.division import Cut, Part, Share
from fakmodels.parallel import Leader, Team
from fakmodels.parallel.splitting import Splitter
from tests import checkpoints
from tests.generation.helpers import ENDLESS, finish_all
from tests.generation.test_many_adapters import write_adapters
from tests.gguf.helpers import add_draft_head, exported, write_model
from tests.models.test_quantized_folders import DATA, FORMATS
from tests.parallel.ranks import held_bytes, on_each_rank, share_of

PROMPTS = [[7 * index % 61 + 3 for index in range(37)], [9], [3, 4, 3, 4, 3, 4, 3]]
OF_EACH_RULE = {"qwen2", "gpt_oss", "olmo2", "phi3", "qwen3_5_moe_text", "gemma4_text", "qwen4_moe_text", "glm_moe_dsa"}
slow = partial(pytest.param, marks=pytest.mark.slow)
release = partial(pytest.param, marks=pytest.mark.release)
FAMILIES = [each if each in OF_EACH_RULE else release(each) for each in checkpoints.EVERY_FAMILY]


def answers(model, **options):
    """The ids and the log-probabilities of a batch, in which each adapter has its own requests."""
    engine = fakmodels.Engine(model, precision="exact", **options)
    settings = {"max_new_tokens": 5, "logprobs": 0, **ENDLESS}
    requests = [engine.add(ids, adapter=name, **settings) for name in (None, *engine.adapters) for ids in PROMPTS]
    finish_all(engine)
    assert [request.error for request in requests if request.error] == []
    assert engine.replay_obstacle is None
    return [each.ids for each in requests], [token.logprob for each in requests for token in each.logprobs]


def assert_as_whole(size, source, work=answers, **options):
    """Returns the largest share of the weights."""
    whole = fakmodels.load(source, "cpu", **options)
    ids, logprobs = work(whole)
    results = on_each_rank(size, source, lambda model: (work(model), held_bytes(model)), **options)
    (first, _), *_ = results
    assert first[0] == ids
    assert first[1] == pytest.approx(logprobs, abs=1e-4 if whole.dtype == torch.float32 else 5e-3)
    assert all(result == first for result, _ in results)  # to the bit, or they would not stay in step
    return max(held for _, held in results) / held_bytes(whole)


@pytest.fixture
def folder(family, checkpoint, tmp_path):
    """Qwen4's hyper-connections stay whole. They are under 1% of a published model, and a fifth of the usual tiny one.

    Its n-gram table is whole too, as a mapping that the processes share.
    """
    if family.startswith("qwen4"):
        return checkpoints.write(tmp_path, family, hc_lowrank=2, ple_embed_dim=8)
    return checkpoint(family)


@pytest.mark.parametrize("family", FAMILIES)
def test_two_answer_as_one_and_hold_little_more_than_half(folder):
    assert assert_as_whole(2, folder) <= 0.6


@pytest.mark.parametrize(
    "family", [slow(each) if each in OF_EACH_RULE else release(each) for each in checkpoints.EVERY_FAMILY]
)
def test_four_answer_as_one_with_fewer_key_heads_than_that(folder):
    assert assert_as_whole(4, folder) <= 0.45


def test_heads_that_are_shared_out_unevenly_leave_each_the_same_room(tmp_path):
    """As in SmolLM2-135M. One has twice the other's keys, and yet both must evict and wait alike."""
    folder = checkpoints.write(tmp_path, "llama", num_attention_heads=9, num_key_value_heads=3)

    def context(model):
        return fakmodels.Engine(model, cache_bytes=40_000).context

    assert on_each_rank(2, folder, context) == [80, 80]
    assert assert_as_whole(2, folder, partial(answers, cache_bytes=40_000)) <= 0.6


def test_the_portable_back_end_traces_the_exchanges(checkpoint):
    assert_as_whole(2, checkpoint("olmo2"), ops.use_backend("portable")(answers))


@pytest.mark.parametrize("quantize", ["int4", slow("int8"), "fp8"])
@pytest.mark.parametrize("family", ["gpt_oss", slow("qwen3_moe")])
def test_weights_are_quantised_as_in_one_process(tmp_path, family, quantize):
    sizes = checkpoints.BLOCKS_OF_32 | {"head_dim": 32, "moe_intermediate_size": 96}
    folder = checkpoints.write(tmp_path / "dense", family, **sizes)
    assert_as_whole(2, folder, quantize=quantize)
    fakmodels.save(fakmodels.load(folder, "cpu", quantize=quantize), tmp_path / "packed")
    assert_as_whole(2, tmp_path / "packed")


@pytest.mark.slow
def test_published_mxfp4_experts(tmp_path):
    assert_as_whole(4, checkpoints.write_mxfp4(tmp_path), dtype="float32")


REFUSED = {
    "gptq-reordered": "o_proj.*act-order",
    "compressed-experts": "experts: its 32 inner channels, in blocks of 32, do not divide among 2 processes",
    "mlx-qwen3.5": "experts: its 32 inner channels",
}


@pytest.mark.parametrize(
    "name", [each if each in ("awq", "block-fp8", "gptq-reordered") else release(each) for each in FORMATS]
)
def test_imported_folders(name):
    if name in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[name]):
            share_of(DATA / name, ops.Group(0, 2))
    else:
        assert_as_whole(2, DATA / name, dtype="float32")


@pytest.mark.parametrize("name", FORMATS)
def test_an_importer_gives_any_slice_of_a_matrix(name):
    architecture = find_architecture(DATA / name)
    stored = with_conversion_undone(by_our_names(architecture.cls, open_tensors(DATA / name)))
    tensors = import_matrices(architecture.on_meta(), stored, importer_for(architecture.config))
    for matrix in (each for each in tensors.values() if each.packed_as):
        whole = matrix.repack(False, None)
        *stack, outputs, inputs = whole.shape
        for rows in (slice(outputs // 2), slice(1, 2)) if not stack else ():  # whole words of AWQ's, and part of one
            cut = Cut(-2, Part((range(outputs)[rows],), outputs))
            assert matrix.repack(False, cut).unpack().equal(whole.unpack()[rows])
        if not whole.is_reordered:
            cut = Cut(-1, Part((range(inputs - 32, inputs),), inputs))
            assert matrix.repack(False, cut).unpack().equal(whole.unpack()[..., -32:])


def test_imported_experts(tmp_path):
    """In FP8, whose blocks of scales the cuts run through."""

    def pack(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            scales = torch.rand([-(-size // 64) for size in tensors[name].shape]) / 50
            tensors |= {name: (tensors[name] * 100).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    folder = checkpoints.write(tmp_path, "qwen3_moe", hidden_size=64, moe_intermediate_size=192)
    checkpoints.edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [64, 64]})
    assert assert_as_whole(2, checkpoints.edit_tensors(folder, pack)) <= 0.6


@pytest.mark.parametrize("name", ["llama", slow("qwen3_moe"), slow("gpt_oss"), slow("qwen3_5_moe_text")])
def test_gguf_files(tmp_path, name):
    folder = write_model(tmp_path / "model", name, head_dim=32, shared_expert_intermediate_size=64)
    assert_as_whole(2, exported(folder, tmp_path / "model.gguf", quantize="q8_0"), dtype="float32")


@pytest.mark.slow
def test_k_quants_whose_blocks_do_not_divide_evenly(tmp_path):
    folder = write_model(tmp_path / "model", "qwen3", hidden_size=256, intermediate_size=768, head_dim=256)
    file = exported(folder, tmp_path / "model.gguf", quantize="q4_k_m")
    assert assert_as_whole(2, file, dtype="float32") <= 0.51


@pytest.mark.parametrize("format", [name for name in ops.formats.FORMATS if not name.endswith("_reordered")])
def test_a_slice_of_a_packed_stack_has_the_stacks_values(format):
    layout = ops.formats.named(format)
    packed = ops.Packed.empty([2, 6, 24 * layout.block], format, torch.device("cpu"))
    for tensor in filter(lambda each: each is not None, (packed.blocks, packed.scales)):
        tensor.view(torch.uint8).random_(60)  # so that every float is finite
    rows = Part((range(1, 2), range(4, 6)), 6)
    assert sliced_packed(packed, Cut(-2, rows)).unpack().equal(packed.unpack()[:, [1, 4, 5]])
    for blocks in (range(12, 24), range(3, 10), range(5, 8)):  # whole groups, through groups, and within one
        columns = Part((blocks,), 24) * layout.block
        assert sliced_packed(packed, Cut(-1, columns)).unpack().equal(packed.unpack()[..., columns.first_slice])


@pytest.mark.parametrize("family", ["gpt_oss", slow("glm_moe_dsa"), *map(release, ("phi3", "qwen4_moe_text"))])
def test_adapters_alone_and_in_a_bank(checkpoint, tmp_path, family):
    adapters = write_adapters(checkpoint(family), tmp_path)
    assert_as_whole(2, checkpoint(family), adapter=adapters["all"])
    assert_as_whole(2, checkpoint(family), partial(answers, adapters=adapters))


@pytest.mark.slow
def test_a_draft_head_and_a_draft_model_stay_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(HeadDrafter, "_worth_a_step", lambda drafter, rows, *_: rows)
    monkeypatch.setattr(speculation, "_LEAST_GAIN", 0)
    folder = add_draft_head(write_model(tmp_path, "qwen3_5_text"))
    assert_as_whole(2, folder, partial(answers, draft="mtp"))
    assert_as_whole(2, folder, lambda model: answers(model, draft=fakmodels.load(folder, "cpu")))


def test_a_subclass_with_no_rule_of_its_own_stays_whole_and_is_named(checkpoint, monkeypatch, caplog):
    """OLMo's norms would be wrong under its parent's rule."""
    monkeypatch.delattr("fakmodels.families.olmo.OlmoAttention.divide")
    with caplog.at_level(logging.WARNING, "fakmodels"):
        assert assert_as_whole(2, checkpoint("olmo2")) > 0.55
    assert "whole copy of 18% of the weights, such as model.layers.0.self_attn.q_proj" in caplog.text


@pytest.mark.parametrize(
    ("size", "options", "cause"),
    [
        (3, {}, "model.layers.0.self_attn: its 2 key/value heads do not divide among 3 processes"),
        (8, {}, "model.layers.0.self_attn: its 6 heads do not divide among 8 processes"),
        (2, {"quantize": "int4"}, "self_attn: 48 inputs of its o_proj for a process do not divide into blocks of 32"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_before_anything_begins(tmp_path, size, options, cause):
    folder = checkpoints.write(tmp_path, "llama", **checkpoints.BLOCKS_OF_32)
    with pytest.raises(ValueError, match=cause):
        fakmodels.load(folder, "cpu", **options, slicing=Splitter(0, size, begin=pytest.fail))


def test_the_larger_part_of_a_feed_forward_block_goes_to_each_in_turn():
    counts = [[Share(rank, 2, 256, turn).channels(768).count for rank in range(2)] for turn in range(2)]
    assert counts == [[512, 256], [256, 512]]


def test_each_of_two_holds_at_most_three_fifths_of_smollm2(smollm2):
    whole = held_bytes(fakmodels.load(smollm2, "cpu"))
    shares = [held_bytes(share_of(smollm2, ops.Group(rank, 2))) / whole for rank in range(2)]
    assert shares == pytest.approx([0.533, 0.467], abs=0.001)


def test_a_recorded_step_holds_the_exchanges_of_a_real_group(device, checkpoint, tmp_path, caplog, monkeypatch):
    """On a GPU, that is a CUDA graph with NCCL in it. A group of one process takes every path that a larger does."""
    if device.type == "mps":
        pytest.skip("MPS has no process groups")
    device = torch.device("cuda", 0) if device.type == "cuda" else device
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "")
    calls = []
    all_reduce = torch.distributed.all_reduce

    def noted(tensor, *arguments, **options):
        calls.append(tensor.is_cuda and torch.cuda.is_current_stream_capturing())
        all_reduce(tensor, *arguments, **options)

    monkeypatch.setattr(torch.distributed, "all_reduce", noted)
    with Team(1, device, follow=pytest.fail) as team, caplog.at_level(logging.WARNING, "fakmodels"):
        model = share_of(checkpoint("qwen3"), team.join())
        assert torch.distributed.get_backend() == ("nccl" if device.type == "cuda" else "gloo")
        engine = Leader(team, model, None, precision="exact", draft="off")
        request = engine.add(PROMPTS[0], max_new_tokens=12, **ENDLESS)
        finish_all(engine)
    expected = fakmodels.generate(
        fakmodels.load(checkpoint("qwen3"), device), PROMPTS[:1], 12, precision="exact", **ENDLESS
    )
    assert [request.ids] == expected
    assert "without a CUDA graph" not in caplog.text
    if device.type == "cuda":  # the embedding's sum and two for each layer, captured once and never called again
        assert calls[-5:] == [True] * 5
    else:
        assert len(calls) >= 12 * 5
