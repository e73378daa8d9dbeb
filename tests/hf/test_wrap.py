"""The wrapped model against the stock one, call by call."""

import copy

import peft
import pytest
import torch
import transformers

import fakmodels
from fakmodels.generation import runner
from fakmodels.layers.linear import fusable_weight
from tests import checkpoints
from tests.checkpoints import oracle, relative_error

IDS = torch.randint(5, 400, (3, 12), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[1] * 12, [0] * 4 + [1] * 8, [0] * 2 + [1] * 10])
PADDED_AT_BOTH_ENDS = MASK * torch.tensor([[1] * 9 + [0] * 3, [1] * 12, [1] * 11 + [0]])
PROMPTS = {"input_ids": IDS, "attention_mask": MASK, "pad_token_id": 0}


def _assert_replayed(runner):
    assert runner.replay_obstacle is None


@pytest.mark.parametrize("family", checkpoints.FAMILIES)
def test_outputs_equal_the_stock_models(both, family):
    ours, stock = both(family)
    assert isinstance(ours, transformers.PreTrainedModel)
    assert type(ours.config) is type(stock.config)
    mask = PADDED_AT_BOTH_ENDS
    labels = IDS.masked_fill((mask * mask.roll(1, 1)) == 0, -100)
    options = {"attention_mask": mask, "labels": labels, "output_hidden_states": True, "num_items_in_batch": 31}
    if family in ("qwen3_moe", "gpt_oss"):
        options["output_router_logits"] = True
    actual, expected = ours(IDS, **options), stock(IDS, **options)
    real = mask == 1
    assert actual.loss.item() == pytest.approx(expected.loss.item(), rel=1e-5)
    assert relative_error(actual.logits[real], expected.logits[real]) < 1e-4
    for state, wanted in zip(actual.hidden_states, expected.hidden_states, strict=True):
        assert relative_error(state[real], wanted[real]) < 1e-4
    hidden = ours.base_model(IDS).last_hidden_state
    assert relative_error(hidden, stock.base_model(IDS).last_hidden_state) < 1e-4


def test_granites_hidden_states_are_those_before_its_division(tmp_path):
    config = transformers.AutoConfig.for_model("granite", **checkpoints.AWKWARD | {"head_dim": 12}, logits_scaling=4.0)
    stock = transformers.AutoModelForCausalLM.from_config(config).eval()
    stock.save_pretrained(tmp_path)
    ours = fakmodels.hf.wrap(fakmodels.load(tmp_path, "cpu"))
    assert relative_error(ours.base_model(IDS).last_hidden_state, stock.base_model(IDS).last_hidden_state) < 1e-4
    assert relative_error(ours(IDS).logits, stock(IDS).logits) < 1e-4


def test_it_shares_the_models_modules_and_leaves_it_as_it_was(checkpoint):
    model = fakmodels.load(checkpoint("qwen3"), "cpu")
    before = model(IDS)
    wrapped = fakmodels.hf.wrap(model)
    assert wrapped.model is model.model and wrapped.lm_head is model.lm_head
    assert wrapped.state_dict().keys() == model.state_dict().keys()
    assert model(IDS).equal(before)
    wrapped.config.use_cache = False
    assert wrapped.config.use_cache is False
    getattr(wrapped, "activation_checkpointing_enable", wrapped.gradient_checkpointing_enable)()  # or its older name
    assert model.model.checkpointing and wrapped.is_activation_checkpointing
    twin = copy.deepcopy(wrapped).double()
    assert twin.lm_head.weight is twin.decoder.model.embed_tokens.weight
    assert model.dtype == torch.float32
    with pytest.raises(TypeError, match="output_attentions"):
        wrapped(IDS, output_attentions=True)


def test_a_built_model_can_be_wrapped(checkpoint):
    model = fakmodels.Decoder(fakmodels.load(checkpoint("gemma2"), "cpu").spec).eval()
    wrapped = fakmodels.hf.wrap(model)
    assert wrapped(IDS).logits.equal(model(IDS))
    assert wrapped.generate(IDS, max_new_tokens=3)[:, 12:].tolist() == fakmodels.generate(model, IDS, 3)


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
@torch.no_grad()
def test_a_loop_of_ones_own_can_pass_the_cache_back(both, name):
    ours, stock = both("llama")
    _, cache = ours(IDS[:, :11], attention_mask=MASK[:, :11], use_cache=True, return_dict=False)
    last = ours(IDS[:, 11:], attention_mask=MASK, **{name: cache}).logits
    assert relative_error(last, stock(IDS, attention_mask=MASK).logits[:, 11:]) < 1e-4


class EndsInEven(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores):
        return (input_ids[:, -1] % 2 == 0) & (input_ids.shape[1] > 14)


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 9},
        {"max_length": 17, "repetition_penalty": 1.5},
        {"max_new_tokens": 20, "eos_token_id": list(range(0, 419, 5))},
        {"max_new_tokens": 20, "stopping_criteria": transformers.StoppingCriteriaList([EndsInEven()])},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=4, do_sample=True, top_k=1)},
    ],
)
def test_generate_gives_the_stock_models_tokens_on_our_engine(both, options, monkeypatch, caplog):
    ours, stock = both("gemma3_text")
    monkeypatch.setattr(runner.Runner, "log_replay_obstacle", _assert_replayed)
    assert ours.generate(**PROMPTS, **options).tolist() == stock.generate(**PROMPTS, **options).tolist()
    assert "transformers' loop" not in caplog.text


def test_what_the_engine_lacks_runs_in_transformers_loop_and_says_so(both, caplog):
    ours, stock = both("llama")
    options = PROMPTS | {"num_beams": 2, "max_new_tokens": 4}
    assert ours.generate(**options).equal(stock.generate(**options))
    assert "because of num_beams" in caplog.text


def test_samples_follow_torchs_seed_and_are_streamed(both):
    ours, _ = both("llama")
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(ours.generate(IDS[:1], do_sample=True, num_return_sequences=3, max_new_tokens=6).tolist())
    assert runs[0] == runs[1] != runs[2]
    assert len({tuple(row) for row in runs[0]}) == 3

    class Collector(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            self.append("end")

    streamed = Collector([None])
    assert [None, *ours.generate(IDS[:1], max_new_tokens=5, streamer=streamed)[0].tolist(), "end"] == streamed


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe"])
def test_a_resized_model_saves_for_both_libraries(both, family, tmp_path):
    ours, _ = both(family)
    before = ours(IDS).logits
    ours.resize_token_embeddings(430, pad_to_multiple_of=16)
    ours.generation_config.eos_token_id = 431
    ids = torch.cat([IDS, torch.full((3, 1), 431)], dim=1)
    logits = ours(ids).logits
    assert logits.shape[-1] == ours.config.vocab_size == 432
    assert relative_error(logits[:, :12, :419], before) < 1e-5

    ours.save_pretrained(tmp_path)
    assert not (tmp_path / "tokenizer.json").exists()  # it would be the one from before the new tokens
    assert relative_error(oracle(tmp_path)(ids).logits, logits) < 1e-4
    again = fakmodels.load(tmp_path, "cpu")
    assert again(ids).equal(logits)
    assert again.origin.generation_config["eos_token_id"] == 431


def with_lora(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    return peft.get_peft_model(model, config).eval()


def test_pefts_plain_layers_keep_the_fused_kernels(both, monkeypatch):
    ours, stock = map(with_lora, both("llama"))
    expected = stock(IDS, labels=IDS).loss
    expected.backward()
    tokens = stock.generate(**PROMPTS, max_new_tokens=6)
    with stock.disable_adapter():
        without = stock(IDS).logits

    monkeypatch.setattr(torch.nn.Linear, "forward", None)  # PEFT's own code calls it for A and B
    monkeypatch.setattr(runner.Runner, "log_replay_obstacle", _assert_replayed)
    loss = ours(IDS, labels=IDS).loss
    loss.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = [
        {name: each.grad for name, each in model.named_parameters() if each.requires_grad} for model in (ours, stock)
    ]
    assert checkpoints.gradient_error(*gradients) < 1e-4
    assert ours.generate(**PROMPTS, max_new_tokens=6).equal(tokens)
    with ours.disable_adapter():
        assert relative_error(ours(IDS).logits, without) < 1e-4
    ours.merge_adapter()
    assert ours.generate(**PROMPTS, max_new_tokens=6).equal(tokens)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}, {"modules_to_save": ["lm_head"]}])
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_pefts_other_layers_run_their_own_code(both, options):
    ours, stock = (with_lora(model, **options) for model in both("llama"))
    assert relative_error(ours(IDS).logits, stock(IDS).logits) < 1e-4
    assert ours.generate(**PROMPTS, max_new_tokens=4).equal(stock.generate(**PROMPTS, max_new_tokens=4))


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
        peft.LoraConfig(target_modules=["embed_tokens", "q_proj"], init_lora_weights=False, task_type="CAUSAL_LM"),
        peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[7], task_type="CAUSAL_LM"),
    ],
)
def test_pefts_methods_on_the_embedding(both, config):
    adapted = []
    for model in both("llama"):
        torch.manual_seed(0)
        adapted.append(peft.get_peft_model(model, copy.deepcopy(config)).eval())
    ours, stock = adapted
    assert relative_error(ours(IDS).logits, stock(IDS).logits) < 1e-4
    assert ours.generate(input_ids=IDS, max_new_tokens=4).equal(stock.generate(input_ids=IDS, max_new_tokens=4))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_our_adapter_is_saved_with_the_resized_embedding(checkpoint, tmp_path, family):
    model = fakmodels.hf.wrap(fakmodels.add_lora(fakmodels.load(checkpoint(family), "cpu"), rank=2))
    model.resize_token_embeddings(427)
    model.save_pretrained(tmp_path)
    assert fakmodels.load(checkpoint(family), "cpu", adapter=tmp_path)(IDS).equal(model(IDS).logits)


def test_pefts_dropout_and_hooks_are_not_skipped(both):
    model = with_lora(both("llama")[0], lora_dropout=0.5)
    layer = model.get_submodule("base_model.model.model.layers.0.mlp.up_proj")
    assert fusable_weight(layer) is not None
    assert fusable_weight(layer.train()) is None
    layer.eval().lora_A["default"].register_forward_hook(lambda *_: None)
    assert fusable_weight(layer) is None
