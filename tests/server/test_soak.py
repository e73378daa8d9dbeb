"""Good, bad and abandoned requests at once. FAKMODELS_SOAK sets how many: the full soak is 2,000."""

import json
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

import fakmodels
from tests.server.conftest import CONTEXT, wait_until
from tests.server.test_refusals import BAD_BODIES, BAD_FIELDS, CHAT, GOOD, schema

REQUESTS = int(os.environ.get("FAKMODELS_SOAK", 200))
BAD = [*BAD_BODIES, *(GOOD | change for change, _ in BAD_FIELDS)]
SCHEMA = {"type": "array", "items": {"enum": ["a", 1, None]}, "maxItems": 4}


def good_case(chance, model, tokenizer):
    """A request, and the answer that it gets alone."""
    system = chance.choice(["Be brief. " * 12, "Be kind. " * 30])
    question = "".join(chance.choices("the cat is 日é", k=chance.randrange(1, 200)))
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    settings = chance.choice([{}, {"temperature": 1.0, "seed": chance.randrange(99)}])
    definition = chance.choice([None, None, SCHEMA])
    limit = chance.randrange(1, 40)
    reply = fakmodels.chat(model, tokenizer, messages, max_new_tokens=limit, schema=definition, draft="off", **settings)
    body = {"model": "tiny", "messages": messages, "max_tokens": limit} | settings
    return body | (schema(definition) if definition else {}), reply.text


@pytest.mark.slow
def test_a_soak_ends_with_flat_memory_and_no_wrong_answer(server, model, tokenizer, endless):
    cases = [good_case(random.Random(seed), model, tokenizer) for seed in range(16)]

    def visit(seed):
        chance = random.Random(seed)
        body, expected = chance.choice(cases)
        kind = chance.choice(["whole", "whole", "stream", "stream", "bad", "leave"])
        try:
            if kind == "whole":
                assert server.client.chat.completions.create(**body).choices[0].message.content == expected
            elif kind == "stream":
                chunks = server.client.chat.completions.create(**body, stream=True)
                assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
            elif kind == "bad":
                assert server.fetch(CHAT, chance.choice(BAD)).status in (400, 429)
            else:
                leave(server, endless, chance.choice(["in the body", "at once", "in the answer"]))
        except openai.RateLimitError:  # those who have just left may still hold their places
            return "refused"
        return kind

    process = psutil.Process(server.process.pid)
    outcomes = Counter()
    mebibytes = []
    with ThreadPoolExecutor(8) as pool:
        # A thread keeps the memory of the largest body that it has read, so let each see the large ones first.
        large = [body for body in BAD if len(str(body)) > CONTEXT for _ in range(8)]
        assert {response.status for response in pool.map(server.fetch, [CHAT] * len(large), large)} == {400}
        for quarter in range(4):
            outcomes.update(pool.map(visit, range(quarter, REQUESTS, 4)))
            wait_until(lambda: server.load() == 0)
            mebibytes.append(round(process.memory_info().rss / 2**20, 1))
    print(dict(outcomes), "MiB after each quarter:", mebibytes)
    assert outcomes["refused"] < REQUESTS / 20
    assert mebibytes[-1] - mebibytes[1] < 0.05 * mebibytes[1]


def leave(server, endless, when):
    content = json.dumps(endless | {"stream": when == "in the answer"}).encode()
    sent = content[:9] if when == "in the body" else content
    connection = server.send("/v1/completions", sent, {"Content-Length": str(len(content))})
    if when == "in the answer":
        with connection.getresponse() as response:
            response.readline()
    connection.close()
