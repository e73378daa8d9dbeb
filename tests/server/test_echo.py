"""A completion that repeats its prompt, with log-probabilities from passes between the engine's steps."""

import asyncio
import itertools

import pytest
import torch

import fakmodels
from fakmodels.server.metrics import Metrics
from fakmodels.server.protocol import CompletionBody
from fakmodels.server.worker import Worker
from tests import checkpoints
from tests.generation.helpers import set_limits
from tests.server.test_refusals import refusal

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, for this endpoint
TEXT = "Once upon a time"


@pytest.mark.parametrize("answer", ["", "X"])
def test_a_prompt_is_scored_in_chunks_as_transformers_scores_it(scripted, folder, tokenizer, monkeypatch, answer):
    set_limits(monkeypatch, pass_tokens_while_decoding=5)
    scripted.say(answer)
    prompts = [tokenizer.encode(TEXT)[:length] for length in (1, 5, 6, 13)]
    options = {"model": "tiny", "echo": True, "logprobs": 2, "max_tokens": 1}
    choices = scripted.openai.completions.create(**options, prompt=prompts, n=2).choices
    oracle = checkpoints.oracle(folder)
    for prompt, choice in zip(prompts, choices[1::2], strict=True):
        ids = torch.tensor(prompt + tokenizer.encode(answer or "<|im_end|>"))  # a lone stop token has an entry too
        expected = oracle(ids[None]).logits[0, :-1].log_softmax(-1)
        scores = choice.logprobs
        assert choice.text == tokenizer.decode(prompt) + answer
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert scores.token_logprobs[1:] == pytest.approx(expected.gather(1, ids[1:, None])[:, 0].tolist(), abs=1e-4)
        assert [max(top.values()) for top in scores.top_logprobs[1:]] == pytest.approx(
            expected.amax(1).tolist(), abs=1e-4
        )
        assert scores.text_offset == [0, *itertools.accumulate(map(len, scores.tokens[:-1]))]

    chunks = scripted.openai.completions.create(**options, prompt=prompts[-1], stream=True)
    streamed = [chunk.choices[0].logprobs for chunk in chunks]
    assert [token for each in streamed if each for token in each.tokens] == scores.tokens


def test_an_echo_needs_no_new_token_and_no_logprobs(scripted):
    (choice,) = scripted.openai.completions.create(model="tiny", prompt=TEXT, echo=True, max_tokens=0).choices
    assert (choice.text, choice.logprobs) == (TEXT, None)


def test_an_echo_is_bounded(server):
    body = {"prompt": [7] * 30_000, "echo": True, "logprobs": 20, "n": 8}
    assert refusal(server.fetch("/v1/completions", body)) == (400, "echo")


def test_answers_go_on_during_a_chore_which_ends_when_it_is_unwanted(model, tokenizer):
    engine = fakmodels.Engine(model, tokenizer)
    worker = Worker(engine, Metrics(engine), capacity=4)

    def passes(count):
        for _ in range(count):
            yield
        return "done"

    async def ask():
        worker.start()
        endless = asyncio.create_task(worker.chore(lambda: passes(10**12)))
        job = await worker.submit(CompletionBody(prompt=TEXT, max_tokens=3))
        finishes = [event.finish async for events in job.events() for _, event in events]
        endless.cancel()
        return finishes[-1], await worker.chore(lambda: passes(2))

    assert asyncio.run(asyncio.wait_for(ask(), 60)) == ("length", "done")
    worker.stop()
