"""A long text is read and tokenised in blocks, with the result that the whole would give."""

import json
import random
import tracemalloc

import pytest
import tokenizers

from fakmodels.data import Example, load_examples, text_files, texts
from fakmodels.text import Tokenizer

WORDS = ["the", "ship's", "sails", "1234567", "e\u0301", "日本語。", "🦙", " ", "  ", "\n", "\n\n", ",", "</s>"]


def prose(count, seed=0):
    choose = random.Random(seed).choice
    return "".join(choose(WORDS) + choose(["", " "]) for _ in range(count)) + "end"


def trained_backend(kind):
    """With merges, which a cut in the wrong place would change."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "byte-level":
        backend.normalizer = tokenizers.normalizers.NFC()
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:  # SentencePiece puts a space first, and merges across words
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        backend.normalizer = tokenizers.normalizers.Sequence(steps)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, special_tokens=["<s>", "</s>"], show_progress=False)
    backend.train_from_iterator([prose(50, seed) for seed in range(40)], trainer)
    if kind != "byte-level":
        single = "<s> $A </s>" if kind == "adds eos" else "<s> $A"
        backend.post_processor = tokenizers.processors.TemplateProcessing(single, None, [("<s>", 0), ("</s>", 1)])
    return backend


@pytest.fixture
def tokenizer_of(tmp_path):
    def tokenizer_of(kind):
        trained_backend(kind).save(str(tmp_path / "tokenizer.json"))
        (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
        return Tokenizer(tmp_path)

    return tokenizer_of


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(texts, "BLOCK", 1024)
    monkeypatch.setattr(text_files, "BLOCK", 1024)


@pytest.mark.parametrize("text", [prose(4000), "thesails" * 600], ids=["prose", "one word"])
@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece", "adds eos"])
def test_blocks_give_the_tokens_of_the_whole(tokenizer_of, tmp_path, kind, text):
    tokenizer = tokenizer_of(kind)
    whole = tokenizer.encode(text) + ([] if kind == "adds eos" else [tokenizer.eos_id])
    (tmp_path / "book.txt").write_text(text + " \n" * 1000, encoding="utf-8", newline="\r\n")
    for source in (tmp_path / "book.txt", [{"text": text}]):
        assert load_examples(source, tokenizer, max_length=10**6).examples == [Example(whole, [-100, *whole[1:]])]


@pytest.mark.parametrize("name", ["book.txt", "book.jsonl", "book.csv"])
def test_a_corpus_is_never_held_or_tokenised_whole(tokenizer_of, tmp_path, monkeypatch, name):
    tokenizer = tokenizer_of("byte-level")
    chapter = prose(800)
    line = json.dumps({"text": chapter}, ensure_ascii=False) if name == "book.jsonl" else f'"{chapter}"'
    header = "text\n" if name == "book.csv" else ""
    (tmp_path / name).write_text(header + f"{line}\n" * 80, encoding="utf-8")
    lengths = set()
    encode = tokenizer.encode

    def measured_encode(text, **options):
        lengths.add(len(text))
        return encode(text, **options)

    monkeypatch.setattr(tokenizer, "encode", measured_encode)
    tracemalloc.start()
    try:
        load_examples(tmp_path / name, tokenizer, max_length=512)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert max(lengths) < 4 * texts.BLOCK  # the tokenizer's own memory is not traced
    assert peak < 3 * (tmp_path / name).stat().st_size


def test_a_bad_byte_deep_in_a_text_is_named_by_line(tokenizer_of, tmp_path):
    (tmp_path / "book.txt").write_bytes(b"the ship\n" * 5000 + b"\xe9")
    with pytest.raises(ValueError, match=r"book\.txt, line 5001: not UTF-8"):
        load_examples(tmp_path / "book.txt", tokenizer_of("byte-level"), max_length=512)
