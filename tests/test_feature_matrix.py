"""Each family, in each format, with each feature: it works, or is refused in the line that REFUSALS gives.

A fault seldom needs all three to meet, so few of the combinations are run each time. The default tests meet every
family, and every format with every feature. The slow ones complete all pairs, and `-m release` runs the rest.
"""

import functools
import itertools
import json
import math
import re
from typing import NamedTuple

import pytest
import torch
from fastapi.testclient import TestClient

import fakmodels
from fakmodels import server
from fakmodels.families.family import _FAMILIES
from tests import checkpoints
from tests.checkpoints import relative_error
from tests.generation.helpers import ENDLESS, QUESTION, finish_all
from tests.gguf import helpers as gguf
from tests.gguf.helpers import exported, logits
from tests.models import new_families
from tests.training.helpers import adapted, fit, load, write_mxfp4

MODELS = list(itertools.product(checkpoints.EVERY_FAMILY, ("dense", "int8", "int4", "gguf")))
MODELS += [("gpt_oss", "mxfp4"), ("gpt_oss", "mxfp4-gguf")]
MODELS += [(family, "dense") for family in ("gemma3", *new_families.WRAPPED)]  # in other formats, they are the above
NOT_IN_GGUF = "smollm3|olmo.|phi3.*|granite|qwen4.*|deepseek_v32"
# Patterns for the family, the format and the feature, and the line. The first row that matches counts.
REFUSALS = [
    (NOT_IN_GGUF, "gguf", ".*", "cannot be written as GGUF, only llama, mistral"),
    (NOT_IN_GGUF, ".*", "export_gguf", "cannot be written as GGUF, only llama, mistral"),
    (".*", "int[48]", "export_gguf", "make a GGUF file from the original weights"),
    (".*", "(?!dense).*", "full_fine_tune", "cannot be fully fine-tuned: use LoRA"),
]
ROWS = [{"prompt": "Hi", "completion": "Ahoy there"}]
PAIRS = [{"prompt": "Hi", "chosen": "Ahoy", "rejected": "Go away"}]
SMALL = {"rank": 2, "lr": 1e-3, "warmup": 0.0, "schedule": "constant"}


def write_family(folder, family):
    """Each with a tokenizer, and with sizes that can be packed."""
    if family == "gemma3":
        return nested(gguf.write_model(folder, "gemma3_text"), family)
    if family in gguf.MODELS:
        return gguf.write_model(folder, family)
    window = {"sliding_window": 64} if family == "ministral" else {}  # in GGUF it becomes the context
    return checkpoints.write(folder, family, **window)


def nested(folder, model_type):
    def rename(tensors):
        tensors |= {f"language_model.{name}": tensors.pop(name) for name in list(tensors)}

    path = folder / "config.json"
    path.write_text(json.dumps({"model_type": model_type, "text_config": json.loads(path.read_text())}))
    return checkpoints.edit_tensors(folder, rename)


class Case:
    """One family in one format. Its features share what it makes, and must not change that."""

    def __init__(self, family, format, dense, folder):
        self.family = family
        self.format = format
        self.dense = dense
        self.folder = folder

    @functools.cached_property
    def source(self):
        if self.format in ("int8", "int4"):
            fakmodels.save(load(self.dense, quantize=self.format), self.folder / "packed")
            return self.folder / "packed"
        source = self.dense
        if self.format.startswith("mxfp4"):
            source = write_mxfp4(self.folder / "mxfp4")
        if self.format.endswith("gguf"):
            source = exported(source, self.folder / "model.gguf", quantize="q4_k_m")
        return source

    @functools.cached_property
    def tokenizer(self):
        return fakmodels.load_tokenizer(self.source)

    @functools.cached_property
    def base(self):
        return load(self.source)

    @functools.cached_property
    def tuned(self):
        """With an adapter."""
        return adapted(self.source, std=0.004).eval()

    @functools.cached_property
    def adapter(self):
        fakmodels.save_adapter(self.tuned, self.folder / "adapter")
        return self.folder / "adapter"

    @functools.cached_property
    def undrafted(self):
        request, _ = repetitive_answer(self.tuned, "off")
        return request


def sft(case):
    model = load(case.source)
    first, second = fit(model, ROWS, case.folder / "run", steps=2, **SMALL).metrics
    assert second["loss"] < first["loss"]
    assert torch.equal(logits(load(case.folder / "run")), logits(model))


def dpo(case):
    """From an adapter, so that the reference has one too."""
    first, second = fit(load(case.adapter), PAIRS, objective="dpo", steps=2, **SMALL).metrics
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert second["loss"] < first["loss"]


def grpo(case):
    def by_place(completions):
        return list(range(len(completions)))

    sampling = {"group_size": 2, "max_new_tokens": 3, "temperature": 5.0}  # so hot that the answers differ
    recipe = fakmodels.Recipe(objective="grpo", steps=1, beta=0.1, **sampling, **SMALL)
    (step,) = fakmodels.train(load(case.source), ROWS, None, recipe, progress=False, reward=by_place).metrics
    assert step["kl"] == 0 < step["grad_norm"]


def full_fine_tune(case):
    model = load(case.source)
    first, second = fit(model, ROWS, case.folder / "full", method="full", steps=2, lr=1e-4).metrics
    assert second["loss"] < first["loss"]
    assert torch.equal(logits(load(case.folder / "full")), logits(model))


def assert_exports(case, name):
    merged = load(exported(case.adapter, case.folder / name))
    expected = logits(case.tuned)
    assert relative_error(logits(merged), expected) < 1e-4 < 1e-2 < relative_error(logits(case.base), expected)


def export_folder(case):
    assert_exports(case, "merged")


def export_gguf(case):
    assert_exports(case, "merged.gguf")


def logprobs(answer):
    return [token.logprob for token in answer.logprobs]


def serve(case):
    engine = fakmodels.Engine(case.base, case.tokenizer, max_batch=1)
    app = server.create_app(engine, case.tokenizer, name="tiny", access=server.Access(), capacity=1)
    body = {"messages": QUESTION, "max_tokens": 4, "temperature": 0, "logprobs": True}
    with TestClient(app, "http://localhost") as client:
        (choice,) = client.post("/v1/chat/completions", json=body).json()["choices"]
    reply = fakmodels.chat(case.base, case.tokenizer, QUESTION, max_new_tokens=4, temperature=0, logprobs=0)
    assert (choice["message"]["content"] or "") == reply.text
    served = [token["logprob"] for token in choice["logprobs"]["content"]]
    assert served == pytest.approx(logprobs(reply), abs=1e-5)


def repetitive_answer(model, draft):
    """Held to two tokens, even a random model repeats itself, and agrees with its base."""
    engine = fakmodels.Engine(model, draft=draft, exclusive=True)
    options = {"max_new_tokens": 20, "logit_bias": {50: 100.0, 60: 100.0}, "logprobs": 0}
    request = engine.add([50, 60, 60, 50] * 4, **options, **ENDLESS)
    finish_all(engine)
    return request, engine.stats


def checked_drafting(case, draft):
    """The engine's counts, once the answer has proved to be the one without drafts."""
    request, stats = repetitive_answer(case.tuned, draft)
    assert request.ids == case.undrafted.ids
    assert logprobs(request) == pytest.approx(logprobs(case.undrafted), abs=1e-4)
    return stats


def ngrams(case):
    assert checked_drafting(case, "ngram").drafted > 0


def draft_model(case):
    assert checked_drafting(case, case.base).accepted > 0


FEATURES = {
    feature.__name__: feature
    for feature in (sft, dpo, grpo, full_fine_tune, export_folder, export_gguf, serve, ngrams, draft_model)
}


class Combination(NamedTuple):
    family: str
    format: str
    feature: str

    @property
    def refusal(self):
        return next((line for *patterns, line in REFUSALS if all(map(re.fullmatch, patterns, self))), None)

    def essentials(self):
        return {self.family, (self.format, self.feature), self.refusal}

    def pairs(self):
        return set(itertools.combinations(self, 2))


def cover(combinations, traits, chosen=()):
    """`chosen`, and few enough others to show every trait. A refusal shows only what no working combination can."""
    chosen = set(chosen)
    for refused in (False, True):
        shown = {trait for each in chosen if refused or not each.refusal for trait in traits(each)}
        candidates = [each for each in combinations if bool(each.refusal) == refused]
        for least_new in (3, 2, 1):
            for each in candidates:
                if len(traits(each) - shown) >= least_new:
                    chosen.add(each)
                    shown |= traits(each)
    return chosen


ALL = [Combination(*model, feature) for model in MODELS for feature in FEATURES]
QUICK = cover(ALL, Combination.essentials)
PAIRWISE = cover(ALL, Combination.pairs, QUICK)


def marked(combination):
    marks = () if combination in QUICK else pytest.mark.slow if combination in PAIRWISE else pytest.mark.release
    return pytest.param(combination, id="-".join(combination), marks=marks)


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    @functools.cache
    def dense_folder(family):
        return write_family(tmp_path_factory.mktemp("dense"), family)

    @functools.cache
    def case_of(family, format):
        return Case(family, format, dense_folder(family), tmp_path_factory.mktemp("case"))

    return case_of


@pytest.mark.parametrize("combination", [marked(each) for each in ALL])
def test_it_works_or_is_refused(combination, case_of):
    case, feature = case_of(combination.family, combination.format), FEATURES[combination.feature]
    if combination.refusal is None:
        feature(case)
        return
    with pytest.raises(ValueError, match=combination.refusal) as refusal:
        feature(case)
    assert "\n" not in str(refusal.value)


def test_every_model_type_and_every_pair_that_works_is_run():
    def working_pairs(combinations):
        return {pair for each in combinations if not each.refusal for pair in each.pairs()}

    assert {each.family.partition(":")[0] for each in QUICK} == _FAMILIES.keys()
    assert working_pairs(PAIRWISE) == working_pairs(ALL)
    assert len(PAIRWISE) < len(ALL) / 2
