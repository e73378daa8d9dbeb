"""PEFT's `adapter_names` gives the same on the wrapped model as on the stock one."""

import peft
import pytest
import torch

from tests.checkpoints import relative_error

NAMES = ["first", "__base__", "second", "first"]
IDS = torch.randint(3, 250, (4, 7), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(7) >= torch.tensor([[0], [2], [4], [1]])).long()
GREEDY = {"attention_mask": MASK, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}


def with_two_adapters(models, **others):
    def config(rank, targets):
        return peft.LoraConfig(r=rank, target_modules=targets, task_type="CAUSAL_LM", **others)

    adapted = []
    for model in models:
        model = peft.get_peft_model(model, config(4, "all-linear"), "first")
        model.add_adapter("second", config(2, ["v_proj", "down_proj"]))
        torch.manual_seed(0)
        for name, parameter in sorted(model.named_parameters()):
            if ".first." in name or ".second." in name:
                parameter.data.normal_(0, 0.2)
        adapted.append(model.eval())
    return adapted


@pytest.mark.parametrize("others", [{}, {"modules_to_save": ["lm_head"]}], ids=["pairs", "a whole head"])
@torch.no_grad()
def test_forward_and_generate(both, caplog, others):
    ours, stock = with_two_adapters(both("llama"), **others)
    positions = (MASK.cumsum(dim=1) - 1).clamp(min=0)
    expected = stock(IDS, attention_mask=MASK, position_ids=positions, adapter_names=NAMES).logits
    actual = ours(IDS, attention_mask=MASK, adapter_names=NAMES).logits
    assert relative_error(actual[MASK > 0], expected[MASK > 0]) < 1e-4

    expected = stock.generate(IDS, adapter_names=NAMES, **GREEDY)
    assert torch.equal(ours.generate(IDS, adapter_names=NAMES, **GREEDY), expected)
    assert ("transformers' loop" in caplog.text) == bool(others) and "cannot be replayed" not in caplog.text
    assert torch.equal(ours.generate(IDS, **GREEDY), stock.generate(IDS, **GREEDY))
    assert not torch.equal(stock.generate(IDS, **GREEDY), expected)


def test_several_samples_and_too_few_names(both):
    ours, _ = with_two_adapters(both("llama"))
    twice = GREEDY | {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    once = ours.generate(IDS, adapter_names=NAMES, **GREEDY)
    assert torch.equal(ours.generate(IDS, adapter_names=NAMES, **twice), once.repeat_interleave(2, dim=0))
    with pytest.raises(ValueError, match="2 names for 4 prompts"):
        ours.generate(IDS, adapter_names=NAMES[:2], **GREEDY)
