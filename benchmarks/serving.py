"""Speculation, many clients and many prompts, on real weights and real text.

Each is a section of `python -m benchmarks`. `python -m benchmarks.serving SECTION --help` has their sizes.
"""

import contextlib
import itertools
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import openai
import tyro

from fakmodels.cli.options import cpu_limit

from . import llama_cpp, release, servers, workloads
from .harness import HEADER, WORK, Figures, Row, by_turns

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = tuple(llama_cpp.FORMATS)
_CACHE_FLAGS = ("--kv-unified", "--no-kv-unified")  # either may be llama-server's faster


def speculation(
    rounds: int = 1,
    model: str = MODEL,
    formats: tuple[str, ...] = FORMATS,
    prompts: int = 4,
    tokens: int = 64,
    their_drafts: tuple[int, ...] = (2, 4, 7),
    their_thresholds: tuple[float, ...] = (0.0, 0.6),
) -> Iterator[Row]:
    """Greedy chat with SmolLM2-135M in 8 bits as the draft, against plain decoding and against llama.cpp.

    Args:
        rounds: Turns for each contestant, at each prompt.
        model: A hub id.
        formats: Of the model's weights.
        prompts: How many of the six questions are asked.
        tokens: The most in an answer.
        their_drafts: The lengths of draft that llama.cpp tries, to find its best.
        their_thresholds: The probabilities that it tries, below which it stops drafting.
    """
    questions = workloads.QUESTIONS[:prompts]
    for format in formats:
        flags = _their_best_draft(model, format, list(itertools.product(their_drafts, their_thresholds)), tokens)
        with (
            servers.ours(model, format, servers.our_weights(DRAFT, "int8")) as drafting,
            servers.ours(model, format, "off") as plain,
            servers.theirs(model, format, *_their_draft(), *flags) as peer,
            servers.theirs(model, format, *flags[-2:]) as plain_peer,  # a draft can slow it down
        ):
            sides = [drafting, plain, peer, plain_peer]
            _warm_up(sides, tokens)
            ours, ours_plain, theirs, theirs_plain = _decode_rates(sides, questions, tokens, rounds)
        case = f"{_short(model)}, {format}: chat with a draft"
        yield Row(case, "tokens/s", ours, "no draft", ours_plain)
        ways = {"llama-server": theirs, "llama-server with no draft": theirs_plain}
        faster = max(ways, key=lambda way: statistics.median(ways[way]))
        yield Row(case, "tokens/s", ours, faster, ways[faster], " ".join(flags))


def _short(model: str) -> str:
    """A hub id, as the other sections name their models."""
    return Path(model).name.lower().removesuffix("-instruct")


def _their_draft() -> list[object]:
    return ["--spec-type", "draft-simple", "--spec-draft-model", servers.their_weights(DRAFT, "int8")]


def _their_best_draft(model: str, format: str, candidates: list[tuple[int, float]], tokens: int) -> list[str]:
    """The fastest of the candidates on the first question; then the faster setting of flash attention."""

    def speed(flags: list[str]) -> float:
        with servers.theirs(model, format, *_their_draft(), *flags) as client:
            [[rate]] = _decode_rates([client], workloads.QUESTIONS[:1], tokens, rounds=1)
        print(f"  llama.cpp, {format}, {' '.join(flags)}: {rate:.1f} tokens/s", file=sys.stderr)
        return rate

    drafts = [["--spec-draft-n-max", str(length), "--spec-draft-p-min", str(least)] for length, least in candidates]
    best_speed, best = max((speed([*flags, "--flash-attn", "on"]), flags) for flags in drafts)
    flash = "off" if speed([*best, "--flash-attn", "off"]) > best_speed else "on"
    return [*best, "--flash-attn", flash]


def ngrams(
    rounds: int = 1, model: str = MODEL, formats: tuple[str, ...] = ("int8",), prompts: int = 3, tokens: int = 80
) -> Iterator[Row]:
    """Drafts from the text so far, against plain decoding: where the answer repeats the prompt, and where not.

    Args:
        rounds: Turns for each contestant, at each prompt.
        model: A hub id.
        formats: Of the model's weights.
        prompts: How many texts are edited (of three), and how many questions asked (of six).
        tokens: The most in an answer.
    """
    for format in formats:
        with servers.ours(model, format, "ngram") as drafting, servers.ours(model, format, "off") as plain:
            _warm_up([drafting, plain], tokens)
            for work, texts in (("editing a text", workloads.EDITS), ("chat", workloads.QUESTIONS)):
                ours, ours_plain = _decode_rates([drafting, plain], texts[:prompts], tokens, rounds)
                yield Row(f"{_short(model)}, {format}: {work}, n-grams", "tokens/s", ours, "no draft", ours_plain)


def _warm_up(clients: list[openai.OpenAI], tokens: int) -> None:
    for client in clients:
        servers.ask(client, workloads.as_chat(workloads.WARM_UP), tokens)


def _decode_rates(clients: list[openai.OpenAI], texts: Sequence[str], tokens: int, rounds: int) -> list[list[float]]:
    """For each server, each round's tokens/s after the first token. They take turns at every text."""
    rates: list[list[float]] = [[] for _ in clients]
    for _ in range(rounds):
        turns = [[servers.ask(client, workloads.as_chat(text), tokens) for client in clients] for text in texts]
        for samples, answers in zip(rates, zip(*turns, strict=True), strict=True):
            decoded = sum(answer.tokens - 1 for answer in answers)
            samples.append(decoded / sum(answer.decode_seconds for answer in answers))
    return rates


def clients(
    rounds: int = 1,
    model: str = MODEL,
    format: str = "int4",
    count: int = 16,
    tokens: int = 64,
    their_flags: str = "",
) -> Iterator[Row]:
    """Clients with one system prompt of 300 tokens come at once, against llama-server. Then come as many others.

    Args:
        rounds: Turns for each server, which starts afresh each time.
        model: A hub id.
        format: Of the model's weights.
        count: Clients in a burst, up to 16.
        tokens: The mean of their limits, which run from a quarter of it to seven quarters.
        their_flags: More flags for llama-server.
    """
    limits = [round(tokens * (0.25 + 1.5 * (index + 0.5) / count)) for index in range(count)]
    chats = workloads.customer_chats(2 * count)

    def two_bursts(server: partial[contextlib.AbstractContextManager[openai.OpenAI]]) -> Figures:
        with server(clients=count) as client:
            return _burst("first", client, chats[:count], limits) | _burst("warm", client, chats[count:], limits)

    sides = {"fakmodels": partial(two_bursts, partial(servers.ours, model, format, "off"))}
    for flag in _CACHE_FLAGS:
        sides[flag] = partial(two_bursts, partial(servers.theirs, model, format, flag, *their_flags.split()))
    samples = by_turns(rounds, sides)

    def against_their_best(case: str, unit: str, figure: str, best: Callable[..., str]) -> Row:
        flag = best(_CACHE_FLAGS, key=lambda flag: statistics.median(samples[flag][figure]))
        return Row(case, unit, samples["fakmodels"][figure], "llama-server", samples[flag][figure], flag)

    for burst in ("first", "warm"):
        case = f"{_short(model)}, {format}: {count} clients, {burst} burst"
        yield against_their_best(case, "tokens/s", f"{burst} rate", max)
        yield against_their_best(f"{case}, median time to a first token", "s", f"{burst} wait", min)


def _burst(name: str, client: openai.OpenAI, chats: list[workloads.Chat], limits: list[int]) -> Figures:
    started = time.perf_counter()
    with ThreadPoolExecutor(len(chats)) as pool:
        answers = list(pool.map(partial(servers.ask, client), chats, limits))
    return {
        f"{name} rate": sum(answer.tokens for answer in answers) / (time.perf_counter() - started),
        f"{name} wait": statistics.median(answer.first_token_seconds for answer in answers),
    }


def prompts_file(
    rounds: int = 1, model: str = MODEL, format: str = "int4", count: int = 1000, tokens: int = 96
) -> Iterator[Row]:
    """`generate.py --prompts-file` from start to exit, against the last release.

    Args:
        rounds: Turns for each.
        model: A hub id.
        format: Of the model's weights.
        count: Prompts, up to 1,000.
        tokens: The most in an answer.
    """
    path = WORK / "prompts.txt"
    path.write_text("\n".join(workloads.unequal_prompts(count)))
    weights = servers.our_weights(model, "bf16")
    flags = ["--model", weights, "--device", "cpu", "--prompts-file", path, "--max-new-tokens", str(tokens)]
    if format != "bf16":  # each side quantises as it loads, since a release need not read what a later one saves
        flags += ["--quantize", format]
    ours, peer = by_turns(
        rounds,
        {
            "fakmodels": partial(_generate, Path(__file__).parents[1], os.environ, [*flags, "--draft", "off"]),
            "release": partial(_generate, release.source(), release.environment(), flags),
        },
    ).values()
    case = f"{_short(model)}, {format}: {count:,} unequal prompts"
    yield Row(case, "tokens/s", ours["rate"], "the last release", peer["rate"])


def _generate(checkout: Path, environment: Mapping[str, str], flags: list[str | Path]) -> Figures:
    command = [sys.executable, "generate.py", *flags]
    started = time.perf_counter()
    result = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - started
    counted = re.search(r"answer: (\d+) tokens", result.stderr)
    if not counted:
        raise RuntimeError(f"generate.py failed in {checkout}:\n{result.stderr}")
    return {"rate": int(counted[1]) / seconds, "seconds": seconds}


if __name__ == "__main__":
    os.environ.setdefault("OMP_NUM_THREADS", str(cpu_limit()))
    WORK.mkdir(parents=True, exist_ok=True)
    sections = {section.__name__.replace("_", "-"): section for section in (speculation, ngrams, clients, prompts_file)}
    rows = tyro.extras.subcommand_cli_from_dict(sections)
    print(HEADER, flush=True)
    for row in rows:
        print(row, flush=True)
