import pytest
import transformers

import fakmodels
from tests.checkpoints import oracle


@pytest.fixture
def both(checkpoint):
    """both(family) is our wrapped model and the stock one, on the same weights."""

    def models(family):
        return fakmodels.hf.wrap(fakmodels.load(checkpoint(family), "cpu")), oracle(checkpoint(family))

    return models


@pytest.fixture
def tokenizer(checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("qwen2"))
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer
