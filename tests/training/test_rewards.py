"""Several rewards, and those that were written for TRL."""

import asyncio
from xml.etree import ElementTree

import pytest
from trl.rewards import get_soft_overlong_punishment, think_format_reward

import fakmodels
from fakmodels.data import Prompt
from fakmodels.data.rewards import Reward
from tests.training.helpers import load, read_lines, run_here, trained

ASKED = [{"role": "user", "content": "2 + 5?"}]
PROMPT = Prompt([1], "2 + 5?", {"prompt": "2 + 5?", "total": "7"}, "row 1", ASKED)
GRPO = {"objective": "grpo", "group_size": 4, "max_new_tokens": 4, "steps": 2, "lr": 1e-2}


def totals(functions, completions=("<think>\nHm\n</think>\n7", "8"), ids=([1] * 9, [1]), **options):
    return [score.total for score in Reward(functions, [PROMPT], **options).of(PROMPT, completions, ids)]


def has_total(prompts, completions, total, **kwargs):
    assert prompts == [ASKED] * 2
    kwargs["log_metric"]("calls", 1)
    return [float(wanted in completion[0]["content"]) for completion, wanted in zip(completions, total, strict=True)]


def test_trls_own_functions_run_unchanged():
    too_long = get_soft_overlong_punishment(max_completion_len=10, soft_punish_cache=4)
    assert totals([think_format_reward, too_long, has_total], weights=(1, 2, 10), is_trl=True) == [9.5, 0]
    assert totals(too_long) == [-0.75, 0]


@pytest.mark.parametrize(
    "function", [think_format_reward, lambda completions: [None, 1], lambda completions, trainer_state: []]
)
def test_without_the_flag_the_error_names_it(function):
    with pytest.raises(ValueError, match="add --trl-rewards"):
        totals(function)


def test_a_reward_that_does_not_apply_is_left_out_of_the_sum():
    assert totals([lambda completions: [None, None], lambda completions: [2, None]], is_trl=True) == [2, None]


def test_a_coroutine_is_awaited_even_inside_a_notebooks_loop():
    async def length(completions):
        await asyncio.sleep(0)
        return list(map(len, completions))

    async def notebook():
        return totals(length, ["a", "bcd"])

    assert asyncio.run(notebook()) == [1, 3]


def test_each_reward_needs_its_weight():
    with pytest.raises(ValueError, match="for each of the 2 rewards"):
        totals([think_format_reward] * 2, weights=1.0)


def test_an_answer_that_no_reward_applies_to_has_no_advantage(checkpoint):
    def weights(rewards):
        model = load(checkpoint("qwen2"))
        recipe = fakmodels.Recipe(**GRPO | {"steps": 1}, trl_rewards=True)
        fakmodels.train(model, [{"prompt": "Hi"}], None, recipe, reward=lambda completions: rewards, progress=False)
        return trained(model)

    def has_moved(weights):
        return any(each.any() for name, each in weights.items() if name.endswith(".b"))

    assert has_moved(weights([5, 5, 5, 0]))
    assert not has_moved(weights([5, 5, 5, None]))
    assert not has_moved(weights([None] * 4))


def test_several_rewards_are_weighted_and_each_has_a_curve(checkpoint, tmp_path):
    code = (
        "def long(completions): return list(map(len, completions))\ndef one(completions): return [1] * len(completions)"
    )
    (tmp_path / "r.py").write_text(code)
    (tmp_path / "rows.csv").write_text("prompt\nHi\nHo\n")
    names = [f"{tmp_path}/r.py:long", f"{tmp_path}/r.py:one"]
    flags = [part for name, value in GRPO.items() for part in (f"--{name}", value)]
    flags += ["--reward", *names, "--reward-weight", 0.5, -3, "--eval-fraction", 0.5, "--output", tmp_path / "out"]
    run_here("--model", checkpoint("qwen2"), "--data", tmp_path / "rows.csv", *flags)
    for line in read_lines(tmp_path / "out/metrics.jsonl") + read_lines(tmp_path / "out/held_out.jsonl"):
        assert line["reward"] == pytest.approx(0.5 * line["reward/long"] - 3 * line["reward/one"])
    assert len(ElementTree.parse(tmp_path / "out/loss.svg").findall("{*}polyline")) == 6
    model = load(tmp_path / "out")
    scores = fakmodels.evaluate(model, [{"prompt": "Hi"}], reward=names, reward_weight=(2, 1), max_new_tokens=3)
    assert scores["reward"] == 2 * scores["rewards"]["long"] + scores["rewards"]["one"]
