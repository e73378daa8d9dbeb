"""Every family against transformers, on small checkpoints of awkward sizes."""

import functools
import itertools

import pytest
import torch

import fakmodels
from fakmodels import ops
from tests import checkpoints
from tests.checkpoints import EVERY_FAMILY, FAMILIES, GEMMA3_ROPE, YARN_ROPE, gradients, relative_error

LIMIT = 1e-4
IDS = torch.randint(419, (2, 40), generator=torch.Generator().manual_seed(3))
IDS[:, 5] = 0  # Gemma's padding id, whose row gets no gradient from the lookup
# Past every window and RoPE threshold of the table, and a chunk of the delta rule.
LONG_IDS = torch.cat([IDS, IDS.flip(0, 1)[:, :35]], dim=1)
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
VARIANTS = {family: (family, {}) for family in EVERY_FAMILY} | {
    "llama-biases-gelu": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "llama-tied-linear": ("llama", {"tie_word_embeddings": True, "rope_parameters": GEMMA3_ROPE["full_attention"]}),
    "qwen2-window": ("qwen2", QWEN_WINDOW),
    "qwen2-window-off": ("qwen2", QWEN_WINDOW | {"use_sliding_window": False}),
    "qwen3-window-biases": ("qwen3", QWEN_WINDOW | {"attention_bias": True, "tie_word_embeddings": False}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN}),
    "qwen3-yarn-tuned": (
        "qwen3",
        {"rope_parameters": YARN | {"beta_fast": 8, "beta_slow": 2, "attention_factor": 0.8}},
    ),
    "qwen3_moe-unnormalised": ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": []}),
    "qwen3_moe-stacked-window": ("qwen3_moe", QWEN_WINDOW | {"save_options": {"save_original_format": False}}),
    "qwen3_moe-square": ("qwen3_moe", {"moe_intermediate_size": 72, "save_options": {"save_original_format": False}}),
    "deepseek_v3-plain-queries": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "norm_topk_prob": False},
    ),
    "deepseek_v32-mscales": (
        "deepseek_v32",
        {
            "rope_parameters": YARN | {"mscale": 0.6, "mscale_all_dim": 1.3},
            "index_head_dim": 12,
            "attention_bias": True,
        },
    ),
    "gemma2-uncapped": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "gemma3-caps": ("gemma3_text", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 5.0}),
    "gemma3-layer-types": ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}),
    "gpt_oss-square": ("gpt_oss", {"intermediate_size": 72, "rope_parameters": YARN_ROPE | {"truncate": True}}),
    "gpt_oss-plain": (
        "gpt_oss",
        {"attention_bias": False, "pad_token_id": 0, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    ),
}


@pytest.fixture(scope="module")
def variant(tmp_path_factory, checkpoint):
    """variant(name) gives its folder, and transformers' model of it."""

    @functools.cache
    def find(name):
        family, changes = VARIANTS[name]
        folder = checkpoints.write(tmp_path_factory.mktemp(name), family, **changes) if changes else checkpoint(family)
        return folder, checkpoints.oracle(folder)

    return find


def assert_same_gradients(ours, theirs):
    assert ours.keys() == theirs.keys()
    worst = max((relative_error(ours[name], theirs[name]), name) for name in ours)
    assert worst[0] <= LIMIT, worst


def assert_same_loss_and_gradients(model, loss, theirs, wanted):
    assert relative_error(loss, wanted) <= 1e-5
    assert_same_gradients(gradients(model, loss), gradients(theirs, wanted))


def run_apart(theirs, examples):
    """Each example by itself: all their logits [tokens, vocabulary], and the mean loss over all their labels."""
    outputs = [theirs(example[None], labels=example[None]) for example in examples]
    counts = [len(example) - 1 for example in examples]
    loss = sum(out.loss * count for out, count in zip(outputs, counts, strict=True)) / sum(counts)
    return torch.cat([out.logits[0] for out in outputs]), loss


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_loss_and_every_gradient(name, variant, backend, device):
    folder, theirs = variant(name)
    model, ids = fakmodels.load(folder, device), LONG_IDS.to(device)
    labels = LONG_IDS.masked_fill(LONG_IDS % 4 == 1, -100)
    wanted = theirs(LONG_IDS, labels=labels)
    assert relative_error(model(ids), wanted.logits) <= LIMIT
    assert_same_loss_and_gradients(model, model(ids, labels=labels.to(device)), theirs, wanted.loss)


@pytest.mark.parametrize("name", VARIANTS)
@torch.no_grad()
def test_cached_decoding_well_past_the_window(name, variant, backend, device):
    folder, theirs = variant(name)
    model, wanted = fakmodels.load(folder, device), theirs(LONG_IDS).logits
    plans = [[8, 1, 11, 2, 1, 17]]
    if name in EVERY_FAMILY:
        plans += [[2, 1, 1, 66, 1, 3, 1]]
    if name in ("gemma3_text", "gpt_oss"):  # their window is 8
        plans += [[7] + [1] * 33, [9, 1, 30], [20, 1, 19]]
    for chunks in plans:
        length, cache = sum(chunks), model.new_cache(2)
        if "longrope" in name:
            cache.expect(length)
        parts = [model(ids, cache=cache) for ids in LONG_IDS[:, :length].to(device).split(chunks, dim=1)]
        assert relative_error(torch.cat(parts, dim=1), wanted[:, :length]) <= LIMIT


@pytest.mark.parametrize("name", VARIANTS)
@torch.no_grad()
def test_what_is_saved_loads_in_transformers(name, variant, tmp_path):
    folder, theirs = variant(name)
    model = fakmodels.load(folder, "cpu")
    fakmodels.save(model, tmp_path)
    assert relative_error(checkpoints.oracle(tmp_path)(IDS).logits, theirs(IDS).logits) <= 1e-6
    assert torch.equal(fakmodels.load(tmp_path, "cpu")(IDS), model(IDS))


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_padded_rows_equal_their_solo_runs(family, variant, backend, device):
    """One row is padded on the left, one on the right, and one for the whole of the cache's first two passes."""
    folder, theirs = variant(family)
    model = fakmodels.load(folder, device)
    ids, places = LONG_IDS[[0, 1, 0]], torch.arange(75)
    mask = torch.stack([places >= 9, places < 21, places >= 73])
    wanted, wanted_loss = run_apart(theirs, [row[real] for row, real in zip(ids, mask, strict=True)])
    labels = ids.masked_fill(~mask | (mask.cumsum(dim=1) == 1), -100).to(device)
    ids, mask = ids.to(device), mask.long().to(device)
    assert_same_loss_and_gradients(model, model(ids, attention_mask=mask, labels=labels), theirs, wanted_loss)

    cache = model.new_cache(3)
    with torch.no_grad():
        passes = itertools.pairwise([0, 50, 73, 74, 75])
        cached = [model(ids[:, a:b], attention_mask=mask[:, :b], cache=cache) for a, b in passes]
    for logits in (model(ids, attention_mask=mask), torch.cat(cached, dim=1)):
        assert logits.isfinite().all()
        assert relative_error(logits[mask.bool()], wanted) <= LIMIT


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_packed_examples_equal_separate_ones(family, variant, backend, device):
    folder, theirs = variant(family)
    model = fakmodels.load(folder, device).checkpoint_activations(backend != "portable")
    examples = LONG_IDS[0].split([2, 20, 50, 3])
    wanted, wanted_loss = run_apart(theirs, examples)
    ids = LONG_IDS[:1].to(device)
    positions = torch.cat([torch.arange(len(example)) for example in examples])[None].to(device)
    assert relative_error(model(ids, position_ids=positions)[0], wanted) <= LIMIT
    assert_same_loss_and_gradients(model, model(ids, position_ids=positions, labels=ids), theirs, wanted_loss)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_balancing_loss(family, variant, backend, device):
    folder, theirs = variant(family)
    model, mask = fakmodels.load(folder, device), (torch.arange(40) < torch.tensor([[40], [25]])).long()
    labels = IDS.masked_fill(mask == 0, -100)
    out = theirs(IDS, attention_mask=mask, labels=labels, output_router_logits=True)
    wanted = out.loss + (0.9 - theirs.router_aux_loss_coef) * out.aux_loss
    loss = model(IDS.to(device), attention_mask=mask.to(device), labels=labels.to(device), router_loss_weight=0.9)
    assert_same_loss_and_gradients(model, loss, theirs, wanted)


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "gpt_oss"])
@torch.no_grad()
def test_sliding_layers_hold_only_their_window(family, checkpoint, backend, device):
    model = fakmodels.load(checkpoint(family), device)
    cache = model.new_cache()
    cache.reserve(400)
    for ids in IDS[:1].to(device).repeat(1, 10).split([300, 1, 99], 1):
        model(ids, cache=cache)
        assert cache.nbytes == (64 + 400) * 2 * (2 * 14 * 4)  # positions, in keys and values of 2 heads of 14 floats


def typical_error(logits, exact, family):
    """Over tokens: nearly the worst, or with experts the median, since near-tied ones may change for a token."""
    return (logits.cpu() - exact).norm(dim=2).quantile(0.5 if family in ("qwen3_moe", "gpt_oss") else 0.9)


@torch.no_grad()
def errors_in_16_bits(folder, theirs, family, dtype, device):
    """Ours over transformers' own: for the whole text, for a cached prompt, and for the tokens decoded after it."""
    model = fakmodels.load(folder, device, dtype)
    exact = theirs(IDS).logits
    their_logits = checkpoints.oracle(folder, dtype)(IDS).logits
    cache = model.new_cache(2)
    prompt, *decoded = [model(ids, cache=cache) for ids in IDS.to(device).split([28] + [1] * 12, 1)]
    runs = {
        "whole": (model(IDS.to(device)), slice(None)),
        "prompt": (prompt, slice(28)),
        "decoded": (torch.cat(decoded, 1), slice(28, None)),
    }
    return {
        name: typical_error(logits, exact[:, tokens], family)
        / typical_error(their_logits[:, tokens], exact[:, tokens], family)
        for name, (logits, tokens) in runs.items()
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_16_bit_modes_are_within_transformers_own_error(family, dtype, variant, backend, device):
    errors = errors_in_16_bits(*variant(family), family, dtype, device)
    assert max(errors.values()) <= (1 if device.type == "cpu" else 1.5), errors  # a GPU rounds as often as they do


def test_that_check_sees_a_fault_in_decoding_alone(variant, monkeypatch):
    owner = type(ops.backends.select(torch.device("cpu"), torch.float32))
    right = owner.cached_attention

    def zeros_for_one_token_a_row(backend, q, *arguments, **options):
        return torch.zeros_like(q) if len(q) == 2 else right(backend, q, *arguments, **options)

    monkeypatch.setattr(owner, "cached_attention", zeros_for_one_token_a_row)
    errors = errors_in_16_bits(*variant("llama"), "llama", torch.bfloat16, torch.device("cpu"))
    assert [name for name, error in errors.items() if error > 1] == ["decoded"]


@pytest.mark.parametrize("family", FAMILIES)
def test_fast_is_no_further_from_float32_than_transformers_bfloat16(family, tmp_path):
    """All three hold the same bfloat16 weights, so only the arithmetic differs."""
    folder = checkpoints.write(tmp_path, family, dtype=torch.bfloat16)
    in_float32 = checkpoints.oracle(folder)
    in_bfloat16 = checkpoints.oracle(folder, torch.bfloat16)
    model = fakmodels.load(folder, "cpu")
    exact = in_float32(IDS, labels=IDS)
    theirs = in_bfloat16(IDS, labels=IDS)
    with ops.precision("fast"):
        logits = model(IDS)
        loss = model(IDS, labels=IDS)
    assert typical_error(logits, exact.logits, family) <= typical_error(theirs.logits, exact.logits, family)
    exact_gradients = gradients(in_float32, exact.loss)
    their_error = checkpoints.gradient_error(gradients(in_bfloat16, theirs.loss), exact_gradients)
    assert checkpoints.gradient_error(gradients(model, loss), exact_gradients) <= their_error


def test_gemma_rounds_its_embedding_scale_as_transformers_does(checkpoint, backend, device):
    embedding = fakmodels.load(checkpoint("gemma"), device, "bfloat16").model.embed_tokens
    wanted = checkpoints.oracle(checkpoint("gemma"), torch.bfloat16).model.embed_tokens(IDS)
    assert torch.equal(embedding(IDS.to(device)).bfloat16().cpu(), wanted)


@pytest.mark.parametrize("inner", [96, 160])
@ops.precision("exact")
def test_mxfp4_experts(inner, tmp_path, backend, device):
    """Transformers unpacks them, and saves the stacked copy of the same weights. 96 makes the matrices square."""
    folder = checkpoints.write_mxfp4(tmp_path / "packed", intermediate_size=inner)
    theirs, model = checkpoints.oracle(folder), fakmodels.load(folder, device, "float32")
    wanted, ids = theirs(IDS, labels=IDS), IDS.to(device)
    assert model.model.layers[0].mlp.experts.matrix("down_proj").format == "mxfp4"
    ours = gradients(model, model(ids, labels=ids))
    assert_same_gradients(ours, {name: grad for name, grad in gradients(theirs, wanted.loss).items() if name in ours})
    theirs.save_pretrained(tmp_path / "stacked", save_original_format=False)
    fakmodels.save(model, tmp_path / "saved")
    with torch.no_grad():
        cache = model.new_cache(2)
        for logits in (
            torch.cat([model(chunk, cache=cache) for chunk in ids.split([38, 1, 1], 1)], 1),
            fakmodels.load(tmp_path / "stacked", device)(ids),
            checkpoints.oracle(tmp_path / "saved")(IDS).logits,
        ):
            assert relative_error(logits, wanted.logits) <= LIMIT


@pytest.mark.parametrize("original_names", [True, False])
@torch.no_grad()
def test_the_text_model_inside_gemma_3s_image_text_checkpoints(original_names, checkpoint, tmp_path, backend, device):
    import transformers

    text = checkpoints.oracle(checkpoint("gemma3_text"))
    text.config.final_logit_softcapping = 2.0  # which the image-text class does not apply
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=vision | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=1
    )
    theirs = transformers.Gemma3ForConditionalGeneration(config).eval()
    theirs.model.language_model.load_state_dict(text.model.state_dict())
    theirs.save_pretrained(tmp_path / "both", save_original_format=original_names)
    prefix = b'"language_model.model.layers' if original_names else b'"model.language_model.layers'
    assert prefix in (tmp_path / "both" / "model.safetensors").read_bytes()
    model, wanted = fakmodels.load(tmp_path / "both", device), theirs(IDS).logits
    assert relative_error(model(IDS.to(device)), wanted) <= LIMIT
    fakmodels.save(model, tmp_path / "text")
    assert relative_error(checkpoints.oracle(tmp_path / "text")(IDS).logits, wanted) <= LIMIT
