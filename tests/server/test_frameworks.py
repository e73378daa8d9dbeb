"""Agent frameworks and lm-eval, with their defaults. They come with the `clients` extra."""

import asyncio

import pytest
import torch

from tests.server.conftest import KEY
from tests.server.test_apis import FORECAST, Forecast

pytestmark = pytest.mark.release


def weather(city: str) -> str:
    """Look up the weather."""
    return f"7 °C in {city}"


@pytest.fixture(autouse=True)
def on_loopback(scripted, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{scripted.url}/v1")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", scripted.url)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")


def test_the_agents_sdk(scripted):
    import agents

    agents.set_tracing_disabled(True)
    agent = agents.Agent(name="Forecaster", model="tiny", tools=[agents.function_tool(weather)], output_type=Forecast)

    async def run():
        result = agents.Runner.run_streamed(agent, "Weather in Malmö?")
        kinds = [event.data.type async for event in result.stream_events() if event.type == "raw_response_event"]
        return kinds, result.final_output

    kinds, answer = asyncio.run(run())
    assert answer == FORECAST
    assert kinds.count("response.function_call_arguments.delta") > 3
    assert "7 °C in Malmö" in scripted.prompts[1] and "<think>\nI must ask.\n</think>" in scripted.prompts[1]


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(scripted, provider):
    from pydantic_ai import Agent

    async def run():
        async with Agent(f"{provider}:tiny", tools=[weather], output_type=Forecast).run_stream("Malmö?") as result:
            return await result.get_output()

    assert asyncio.run(run()) == FORECAST
    _, second = scripted.prompts
    assert "7 °C in Malmö" in second and "<think>\nI must ask.\n</think>" in second


@pytest.mark.parametrize("answer", ["", "A"])
def test_lm_eval_scores_over_http(scripted, folder, model, tokenizer, answer):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    scripted.say(answer)
    served = LocalCompletionsAPI(
        base_url=f"{scripted.url}/v1/completions", model="tiny", tokenizer=str(folder), batch_size=2
    )
    pairs = [("Once upon", " a time"), ("The end", " is near")]
    scores = served.loglikelihood([Instance("loglikelihood", {}, pair, 0) for pair in pairs])
    for (context, continuation), (score, _) in zip(pairs, scores, strict=True):
        ids = torch.tensor(tokenizer.encode(context + continuation))
        each = model(ids[None])[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        assert score == pytest.approx(each[len(tokenizer.encode(context)) - 1 :].sum().item(), rel=1e-4)
