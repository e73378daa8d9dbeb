"""A request's `model` picks an adapter, or the base, on every route."""

import json
import shutil
from dataclasses import replace

import openai
import pytest
import torch

import fakmodels
from fakmodels import cli
from fakmodels import server as serving
from fakmodels.origin import Usage
from tests.server.conftest import Scripted
from tests.training.helpers import adapted, load

CHAT = [{"role": "user", "content": "Hello there"}]
NAMES = ("tiny", "sql", "team/terse")


@pytest.fixture(scope="module")
def sources(folder, tmp_path_factory):
    """A base that also embeds, and its adapters."""
    root = tmp_path_factory.mktemp("adapters")
    base = shutil.copytree(folder, root / "base")
    steps = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in steps.items()]
    (base / "modules.json").write_text(json.dumps(modules), encoding="utf-8")
    (base / "1_Pooling").mkdir()
    (base / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}', encoding="utf-8")
    terse = adapted(base, rank=2)
    terse.origin = replace(terse.origin, usage=Usage(thinking=False))
    fakmodels.save_adapter(terse, root / "lr=2")
    fakmodels.save_adapter(adapted(base), root / "sql")
    return base, {"sql": root / "sql", "team/terse": root / "lr=2"}


@pytest.fixture(scope="module")
def served(sources, tokenizer):
    base, adapters = sources
    served = Scripted(load(base), tokenizer, adapters=adapters)
    del served.engine.submit  # so that the model itself writes
    yield served
    served.server.should_exit = True
    served.thread.join()


def test_they_are_listed_and_no_other_is_served(served):
    assert [(each.id, getattr(each, "parent", None)) for each in served.openai.models.list()] == [
        ("tiny", None),
        ("sql", "tiny"),
        ("team/terse", "tiny"),
    ]
    assert served.openai.models.retrieve("team/terse").id == "team/terse"
    with pytest.raises(openai.NotFoundError, match="'tiny' or 'sql' or 'team/terse', not 'sq'"):
        served.openai.chat.completions.create(model="sq", messages=CHAT)


@torch.no_grad()
def test_every_route_answers_as_the_adapter_alone_does(served, sources, tokenizer):
    base, adapters = sources
    texts = set()
    for name in NAMES:
        alone = load(base, adapter=adapters.get(name))
        text = fakmodels.chat(alone, tokenizer, CHAT, max_new_tokens=6, temperature=0)
        texts.add(text)
        chat = served.openai.chat.completions.create(model=name, messages=CHAT, max_tokens=6, temperature=0)
        response = served.openai.responses.create(model=name, input=CHAT, max_output_tokens=6, temperature=0)
        message = served.anthropic.messages.create(
            model=name, messages=CHAT, max_tokens=6, extra_body={"temperature": 0}
        )
        assert chat.choices[0].message.content == response.output_text == message.content[0].text == text
        assert chat.model == response.model == message.model == name
        prompt = tokenizer.encode_chat(CHAT, thinking=alone.origin.usage.thinking)
        assert served.anthropic.messages.count_tokens(model=name, messages=CHAT).input_tokens == len(prompt)

        echo = served.openai.completions.create(model=name, prompt=prompt, max_tokens=1, echo=True, logprobs=0)
        logprobs = alone(torch.tensor([prompt]))[0].log_softmax(dim=1)
        expected = logprobs[range(len(prompt) - 1), prompt[1:]].tolist()
        assert echo.choices[0].logprobs.token_logprobs[1 : len(prompt)] == pytest.approx(expected, abs=1e-3)
        vector = served.openai.embeddings.create(model=name, input="Hello there").data[0].embedding
        assert vector == pytest.approx(fakmodels.embed(alone, tokenizer, "Hello there").tolist(), abs=1e-3)
    assert len(texts) == len(NAMES)


def test_the_flags(sources, monkeypatch, capsys):
    base, adapters = sources
    engines = []
    monkeypatch.setattr(serving, "create_app", lambda engine, *_, **__: engines.append(engine))
    monkeypatch.setattr(serving, "run", lambda *_: None)

    def serve(*given):
        flags = [part for each in given for part in ("--adapter", str(each))]
        return cli.main(["serve", "--model", str(base), "--name", "tiny", "--port", "0", "--device", "cpu", *flags])

    assert serve(*(f"{name}={folder}" for name, folder in adapters.items())) == serve(adapters["team/terse"]) == 0
    named, lone = engines
    assert list(named.adapters) == list(adapters) and named.model.origin.adapter is None
    assert not lone.adapters and lone.model.origin.adapter == adapters["team/terse"]

    sql = adapters["sql"]
    mistakes = {
        (f"a={sql}", sql): "must be NAME=FOLDER",
        (f"={sql}",): "must be NAME=FOLDER",
        (f"a={sql}", f"a={sql}"): "the name 'a' is taken",
        (f"tiny={sql}",): "the name 'tiny' is taken",
        (f"a={base}",): "adapter",
    }
    for given, complaint in mistakes.items():
        capsys.readouterr()
        assert serve(*given) == 1 and complaint in capsys.readouterr().err
