"""`embed` and /v1/embeddings, on folders laid out as Qwen3-Embedding's are."""

import json
import shutil

import openai
import pytest
import tokenizers
import torch
import transformers
from fastapi.testclient import TestClient
from openai.types import CreateEmbeddingResponse

import fakmodels
from fakmodels import server
from fakmodels.exporting import export
from tests import checkpoints
from tests.generation.helpers import set_limits

TEXTS = ["Où est 日本?", "a", " The End ", "the end of the road is near, and " * 3, "b<|im_end|>"]
QUERY = "Instruct: find it\nQuery:"
MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def write_settings(folder, pooling=None, steps=("Pooling", "Normalize"), transformer=None, **whole):
    paths = ["", *(f"{index}_{step}" for index, step in enumerate(steps, 1))]
    modules = [
        {"idx": index, "name": str(index), "path": paths[index], "type": f"sentence_transformers.models.{step}"}
        for index, step in enumerate(["Transformer", *steps])
    ]
    pooling = pooling or {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": checkpoints.AWKWARD["hidden_size"], **pooling},
        "config_sentence_transformers.json": {"prompts": {"query": QUERY, "document": ""}, **whole},
    }
    for name, content in (files | ({"sentence_bert_config.json": transformer} if transformer else {})).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The bare trunk of an untied model, with a tokenizer that ends each text with a token."""
    folder = checkpoints.write(tmp_path_factory.mktemp("embedder"), "qwen3", tie_word_embeddings=False)
    transformers.AutoModel.from_pretrained(folder).save_pretrained(trunk := tmp_path_factory.mktemp("trunk"))
    shutil.copytree(trunk, folder, dirs_exist_ok=True)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    end = "<|endoftext|>", backend.token_to_id("<|endoftext|>")
    backend.post_processor = tokenizers.processors.TemplateProcessing(single=f"$A {end[0]}", special_tokens=[end])
    backend.save(str(folder / "tokenizer.json"))
    return write_settings(folder)


@pytest.fixture
def folder(published, tmp_path, monkeypatch):
    set_limits(monkeypatch, pass_tokens_while_decoding=32)  # so that some texts are packed, and some are chunked
    return shutil.copytree(published, tmp_path / "model")


def embed(folder, texts=TEXTS, **options):
    return fakmodels.embed(fakmodels.load(folder, "cpu"), fakmodels.load_tokenizer(folder), texts, **options)


def client_for(folder):
    tokenizer = fakmodels.load_tokenizer(folder)
    engine = fakmodels.Engine(fakmodels.load(folder, "cpu"), tokenizer)
    app = server.create_app(engine, tokenizer, name="tiny", access=server.Access(), capacity=2)
    return TestClient(app, base_url="http://127.0.0.1")


def test_the_last_state_is_normed(folder):
    trunk = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    last = torch.cat([trunk(**tokenizer(QUERY + text, return_tensors="pt")).last_hidden_state[:, -1] for text in TEXTS])
    torch.testing.assert_close(embed(folder, prompt_name="query"), last / last.norm(dim=1, keepdim=True))
    torch.testing.assert_close(embed(folder, TEXTS[0], prompt=QUERY, dimensions=8), last[0, :8] / last[0, :8].norm())
    assert embed(folder, []).shape == (0, last.shape[1])


CHAT = {kind: {"method": "forward", "method_output_name": "last_hidden_state"} for kind in ("text", "message")}
CHAT["message"]["format"] = "flat"


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pooling": {"pooling_mode": MODES}, "steps": ["Pooling"]},
        {"pooling": {"pooling_mode": MODES, "include_prompt": False}, "default_prompt_name": "query"},
        {"pooling": {"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}, "truncate_dim": 70},
        {"transformer": {"max_seq_length": 12, "do_lower_case": True}},
        {"transformer": {"modality_config": CHAT, "module_output_name": "token_embeddings"}},
    ],
)
def test_embeddings_are_those_of_sentence_transformers(folder, tmp_path, settings):
    from sentence_transformers import SentenceTransformer

    oracle = SentenceTransformer(str(write_settings(folder, **settings)), device="cpu", local_files_only=True)
    oracle.save(str(tmp_path / "saved"), create_model_card=False)  # in today's layout
    for name in (None, "query"):
        expected = oracle.encode(TEXTS, prompt_name=name, convert_to_tensor=True)
        for each in (folder, tmp_path / "saved"):
            torch.testing.assert_close(embed(each, prompt_name=name), expected, rtol=1e-4, atol=1e-4)


def test_a_long_text_is_cut_with_a_warning(folder, caplog):
    write_settings(folder, transformer={"max_seq_length": 4})
    long, short = embed(folder, ["xyzxyz", "xyz"])
    torch.testing.assert_close(long, short)
    assert "1 of the texts were cut" in caplog.text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda folder: write_settings(folder, steps=["Pooling", "Dense"]), "Dense"),
        (lambda folder: write_settings(folder, {"pooling_mode": "median"}), "median"),
        (lambda folder: write_settings(folder, transformer={"model_args": {"is_causal": False}}), "model_args"),
        (lambda folder: checkpoints.edit_config(folder, is_causal=False), "is_causal|both directions"),
        (lambda folder: (folder / "modules.json").write_text("{}"), "list of modules"),
    ],
)
def test_settings_that_are_not_implemented_are_refused(folder, change, words):
    change(folder)
    with pytest.raises(ValueError, match=words):
        embed(folder)


def test_a_model_with_no_head_gives_no_logits_and_is_not_saved_as_if_it_had_one(folder, tmp_path):
    model = fakmodels.load(folder, "cpu", quantize="int8")
    assert (
        torch.cosine_similarity(fakmodels.embed(model, fakmodels.load_tokenizer(folder), TEXTS), embed(folder)).min()
        > 0.99
    )
    for options in ({}, {"labels": torch.tensor([[1, 2]])}):
        with pytest.raises(ValueError, match="without a head"):
            model(torch.tensor([[1, 2]]), **options)
    with pytest.raises(ValueError, match="lm_head"):
        fakmodels.save(model, tmp_path / "saved")


def test_the_settings_go_with_a_model_that_is_saved_or_exported(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("qwen3"), tmp_path / "source")
    write_settings(source, {"pooling_mode": "mean"}, transformer={"do_lower_case": True}, truncate_dim=16)
    fakmodels.save(fakmodels.load(source, "cpu"), tmp_path / "saved")
    export(source, tmp_path / "exported", dtype="float16", device="cpu")
    expected = embed(source, prompt_name="query")
    assert torch.equal(embed(tmp_path / "saved", prompt_name="query"), expected)
    torch.testing.assert_close(embed(tmp_path / "exported", prompt_name="query"), expected, atol=2e-3, rtol=0)

    fakmodels.save(fakmodels.load(checkpoint("qwen3"), "cpu"), tmp_path / "saved")
    export(checkpoint("qwen3"), tmp_path / "exported", device="cpu", overwrite=True)
    for name in ("saved", "exported"):
        with pytest.raises(ValueError, match="is not an embedding model"):
            embed(tmp_path / name)


def test_a_model_with_no_settings_is_refused_by_name(tmp_path):
    folder = checkpoints.write(tmp_path / "chatty", "qwen3")
    with pytest.raises(ValueError, match="chatty is not an embedding model"):
        embed(folder)
    with client_for(folder) as client:
        assert (
            "tiny is not an embedding" in client.post("/v1/embeddings", json={"input": "a"}).json()["error"]["message"]
        )


def test_the_server_gives_the_librarys_vectors(folder):
    ids = [fakmodels.load_tokenizer(folder).encode(text) for text in TEXTS]
    with client_for(folder) as client:
        create = openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="any", http_client=client).embeddings.create
        for given, options in [(TEXTS, {}), (ids, {"encoding_format": "float"})]:
            response = create(model="tiny", input=given, dimensions=8, **options)
            response = CreateEmbeddingResponse.model_validate(response.to_dict())
            vectors = torch.tensor([each.embedding for each in response.data])
            torch.testing.assert_close(vectors, embed(folder, dimensions=8))
            assert response.usage.prompt_tokens == sum(map(len, ids))

        bad = [("input", each) for each in ([], [[]], [-1], ["a"] * 2049, "a" * 10**6, [1] * 10**5)]
        for field, value in [*bad, ("dimensions", 999), ("prompt_name", "other"), ("encoding_format", "hex")]:
            response = client.post("/v1/embeddings", json={"input": "a", field: value})
            assert (response.status_code, response.json()["error"]["param"]) == (400, field)
        assert "without a head" in client.post("/v1/completions", json={"prompt": "a"}).json()["error"]["message"]
