"""`fakmodels eval`, against transformers and against `chat`."""

import json
import math

import pytest
import torch

import fakmodels
from fakmodels.cli import main
from fakmodels.text import label_chat
from tests.checkpoints import oracle
from tests.training.helpers import adapted, load, read_lines, write_rows


def evaluate(model, rows, **options):
    return fakmodels.evaluate(model, rows, **{"max_new_tokens": 5} | options)


@torch.no_grad()
def stock_logprobs(folder, ids):
    """Of each token but the first."""
    ids = torch.tensor(ids)
    return oracle(folder)(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def reply_logprob(folder, prompt, reply):
    chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    [(ids, learnt)] = label_chat(fakmodels.load_tokenizer(folder), chat).sequences
    return stock_logprobs(folder, ids)[torch.tensor(learnt[1:])]


def test_the_command_scores_every_row(checkpoint, tmp_path, capsys):
    folder, data = checkpoint("llama"), write_rows(tmp_path / "rows.jsonl", 12)
    flags = ["--model", folder, "--data", data, "--output", tmp_path / "out.jsonl", "--max-new-tokens", 3]
    assert main(["eval", *map(str, flags), "--device", "cpu"]) == 0
    figures = json.loads(capsys.readouterr().out)
    logprobs = torch.cat([reply_logprob(folder, row["prompt"], row["completion"]) for row in read_lines(data)])
    assert (figures["rows"], figures["tokens"], figures["exact_match"]) == (12, len(logprobs), 0)
    assert figures["loss"] == pytest.approx(-logprobs.mean().item(), rel=1e-5)
    assert figures["perplexity"] == pytest.approx(math.exp(figures["loss"]))
    kept = read_lines(tmp_path / "out.jsonl")
    assert [line["row"] for line in kept] == read_lines(data)
    question = [{"role": "user", "content": kept[7]["row"]["prompt"]}]
    assert kept[7]["answer"] == fakmodels.chat(
        load(folder), fakmodels.load_tokenizer(folder), question, max_new_tokens=3
    )


def test_exact_match_and_a_reward_judge_the_generated_answers(checkpoint):
    model, tokenizer = load(checkpoint("qwen2")), fakmodels.load_tokenizer(checkpoint("qwen2"))
    chats = [[{"role": "user", "content": f"Say {n}"}] for n in range(4)]
    said = [reply.text for reply in fakmodels.chat(model, tokenizer, chats, max_new_tokens=5)]
    rows = [
        {"question": f"Say {n}", "answer": f" {text}\n" if n else "Other", "bonus": n} for n, text in enumerate(said)
    ]

    def reward(completions, bonus):
        return [len(completions[0]) + bonus[0]]

    figures = evaluate(model, [*rows, {"text": "This row has no answer."}], reward=reward)
    assert (figures["rows"], figures["exact_match"]) == (5, 0.75)
    assert figures["reward"] == pytest.approx(sum(map(len, said)) / 4 + 1.5)
    prompts_alone = evaluate(model, [{"prompt": "Say 2", "bonus": 2}], reward=reward)
    assert (prompts_alone["loss"], prompts_alone["reward"]) == (None, len(said[2]) + 2)
    assert evaluate(model, rows, generate=False)["exact_match"] is None


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
@pytest.mark.parametrize("window", [16, 21])
def test_a_long_text_is_scored_whole_by_a_sliding_window(checkpoint, tmp_path, family, window):
    folder, text = checkpoint(family), "The quick brown fox jumps over the lazy dog. " * 3 + "The end."
    (tmp_path / "text.txt").write_text(text)
    tokenizer = fakmodels.load_tokenizer(folder)
    ids, bos = [*tokenizer.encode(text), tokenizer.eos_id], tokenizer.encode("")
    logprobs = stock_logprobs(folder, ids[:window]).tolist()
    while (done := len(logprobs) + 1) < len(ids):
        new = ids[done : done + window // 2]
        context = bos + ids[:done][len(bos) - (window - window // 2) :]
        logprobs += stock_logprobs(folder, context + new)[-len(new) :].tolist()
    figures = evaluate(load(folder), tmp_path / "text.txt", window=window)
    assert (figures["tokens"], figures["window"]) == (len(ids) - 1, window)
    assert figures["loss"] == pytest.approx(-sum(logprobs) / len(logprobs), rel=1e-5)


def test_preferences_are_scored_by_the_likelier_reply(checkpoint):
    folder = checkpoint("llama")
    rows = [{"prompt": "Hi", "chosen": "ab" * (n + 1), "rejected": "cd cd"} for n in range(6)]
    wins = [
        reply_logprob(folder, "Hi", row["chosen"]).sum() > reply_logprob(folder, "Hi", "cd cd").sum() for row in rows
    ]
    assert 0 < sum(wins) < 6
    assert evaluate(load(folder), rows)["preference_accuracy"] == pytest.approx(int(sum(wins)) / 6)


def test_the_base_is_shown_beside_an_adapter_and_the_model_is_left_as_it_was(checkpoint, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", 3)
    model = adapted(checkpoint("llama"), dropout=0.5).train()
    figures = evaluate(model, data, base=True)
    assert all(module.training for module in model.modules())
    assert figures["base"] | {"window": 512} == evaluate(load(checkpoint("llama")), data)
    assert figures["loss"] == evaluate(model.eval(), data)["loss"] != figures["base"]["loss"]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "no row to score"),
        ([{"prompt": "Hi"}], {}, "no answers to score"),
        ([{"text": "Hi"}, {"words": "Hi"}], {}, "row 2: expected the keys"),
        ([{"text": "Hi"}], {"base": True}, "has none"),
        ([{"text": "Hi"}], {"window": 513}, "past the model's context"),
        ([{"text": "Hi"}], {"reward": len}, "needs rows with prompts"),
        ([{"prompt": "Hi"}], {"reward": lambda completions, answer: []}, "missing a required argument: 'answer'"),
        ([{"question": "Which?", "choices": ["a"]}], {"reward": len}, "row 1: with question and choices"),
        (
            [{"prompt": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}]}],
            {},
            "ends in a reply",
        ),
    ],
)
def test_mistakes_are_named(checkpoint, rows, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(load(checkpoint("llama")), rows, **options)


def test_a_column_that_is_not_scored_is_named(checkpoint, caplog):
    """Without the columns that training was given, these rows are plain texts, and their loss means something else."""
    model = load(checkpoint("llama"))
    rows = [{"text": "Hi", "label": "Ho"}]
    evaluate(model, rows, prompt_column="text", completion_column="label", generate=False)
    assert "Unread" not in caplog.text
    evaluate(model, rows)
    assert "Unread columns: label (1 row); --prompt-column" in caplog.text


def test_a_prompt_past_the_context_is_scored_in_windows_and_gets_no_answer(checkpoint):
    figures = evaluate(load(checkpoint("llama")), [{"prompt": "Hi " * 600, "answer": "Ho"}])
    assert figures["loss"] > 0
    assert (figures["exact_match"], figures["cut_off"]) == (0, 1)


def test_the_output_never_replaces_the_data(checkpoint, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", 2)
    with pytest.raises(ValueError, match="would replace the data"):
        evaluate(load(checkpoint("llama")), data, output=data)
    assert len(read_lines(data)) == 2


def test_a_row_that_fails_is_counted_and_costs_no_other(checkpoint, tmp_path, capsys):
    (tmp_path / "reward.py").write_text("def judge(completions, total):\n    return [float(total[0])]\n")
    (tmp_path / "rows.csv").write_text("prompt,total\nOne,1\nTwo,n/a\nThree,3\n")
    flags = ["--model", checkpoint("llama"), "--data", tmp_path / "rows.csv", "--output", tmp_path / "out.jsonl"]
    flags += ["--reward", f"{tmp_path}/reward.py:judge", "--max-new-tokens", 2, "--device", "cpu"]
    assert main(["eval", *map(str, flags)]) == 1
    figures = json.loads(capsys.readouterr().out)
    assert (figures["reward"], figures["failed"]) == (2, 1)
    lines = read_lines(tmp_path / "out.jsonl")
    assert all("answer" in line for line in lines)
    assert "line 3: judge raised ValueError" in lines[1]["error"]


def test_a_loss_that_is_not_finite_is_blamed_on_its_own_row(checkpoint, tmp_path):
    model, tokenizer = load(checkpoint("qwen2")), fakmodels.load_tokenizer(checkpoint("qwen2"))
    rows = [{"text": "a fine row"}, {"text": "fine too"}, {"text": "# a row"}]
    expected = evaluate(model, rows[:2])["loss"]
    poison = tokenizer.encode("#")[-1]
    model.model.embed_tokens.register_forward_hook(lambda _, ids, x: x.where(ids[0][..., None] != poison, math.nan))
    figures = evaluate(model, rows, output=tmp_path / "out.jsonl")
    assert ["error" in line for line in read_lines(tmp_path / "out.jsonl")] == [False, False, True]
    assert figures["loss"] == pytest.approx(expected, rel=1e-5)


def test_an_interruption_keeps_the_answers_so_far(checkpoint, tmp_path):
    def reward(completions, prompts):
        if prompts == ["Three"]:
            raise KeyboardInterrupt
        return [1.0]

    rows = [{"prompt": text} for text in ("One", "Two", "Three")]
    with pytest.raises(KeyboardInterrupt):
        evaluate(load(checkpoint("llama")), rows, reward=reward, batch_size=1, output=tmp_path / "out.jsonl")
    assert [path.name for path in tmp_path.iterdir()] == ["out.unfinished.jsonl"]
    assert [line.get("reward") for line in read_lines(tmp_path / "out.unfinished.jsonl")] == [1, 1, None]
