"""Options as other servers spell them, brought to the one spelling that `protocol` checks.

Clients are written for OpenAI, vLLM, llama.cpp, Ollama, OpenRouter and Anthropic. What they ask is honoured if we can,
and refused by name if we cannot. An option is dropped only where it has no bearing on the answer.
"""

import re
import uuid
from collections.abc import Collection, Mapping
from typing import Any

from .errors import ApiError

Json = dict[str, Any]

# Options that are not implemented, each with the values that ask for nothing. So does null, in any field.
_NEUTRAL: dict[str, list[Any]] = {
    # OpenAI
    "audio": [],
    "best_of": [1],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "modalities": [["text"]],
    "moderation": [],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
    "verbosity": ["medium"],
    "web_search_options": [],
    # vLLM
    "allowed_token_ids": [],
    "bad_words": [[]],
    "chat_template": [],
    "documents": [[]],
    "guided_grammar": [""],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "priority": [0],
    "prompt_logprobs": [],
    "return_token_ids": [False],
    "return_tokens_as_token_ids": [False],
    "thinking_token_budget": [-1],
    "truncate_prompt_tokens": [],
    "use_beam_search": [False],
    # llama.cpp
    "dry_multiplier": [0],
    "dynatemp_range": [0],
    "grammar": [""],
    "id_slot": [-1],
    "lora": [[]],
    "min_keep": [0, 1],
    "mirostat": [0],
    "n_probs": [0],
    "reasoning_format": ["auto", "deepseek"],
    "repeat_last_n": [-1],
    "return_progress": [False],
    "samplers": [],
    "tfs_z": [1],
    "timings_per_token": [False],
    "top_n_sigma": [-1],
    "typical_p": [1],
    "xtc_probability": [0],
}
_LABELS = {"metadata", "request_id", "safety_identifier", "session_id"}
_HINTS = {"keep_alive", "n_cache_reuse", "prediction", "prompt_cache_options", "prompt_cache_retention"}  # for speed
# These only tune something that is off here.
_IDLE = {"dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers", "dynatemp_exponent"}
_IDLE |= {"mirostat_eta", "mirostat_tau", "n_keep", "spaces_between_special_tokens", "xtc_threshold"}
_SYNONYMS = {
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "repeat_penalty": "repetition_penalty",
}
_MINUS_ONE = {"max_tokens": 2**62, "seed": None, "top_k": 0}  # no limit, a random seed, and no filter
_STRUCTURES = {"json_schema": "json", "guided_json": "json", "guided_regex": "regex", "guided_choice": "choice"}


def without_idle(given: Json, ignored: Collection[str], neutral: Mapping[str, list[Any]]) -> Json:
    """The options that ask for something. One that is in `neutral`, with another value, is refused."""
    options = {
        key: given[key] for key in given if key not in ignored and given[key] not in (None, *neutral.get(key, ()))
    }
    for key in options.keys() & neutral:
        raise ApiError(400, f"{key} is not supported", key, "unsupported_parameter")
    return options


def respelt(given: Json) -> Json:
    """The options that chats and completions both have."""
    options = without_idle(given, _LABELS | _HINTS | _IDLE, _NEUTRAL)
    for synonym, key in _SYNONYMS.items():
        if synonym in options:
            options[key] = options.pop(synonym)
    for key, meaning in _MINUS_ONE.items():
        if options.get(key) == -1:
            options[key] = meaning
    for key in [key for key in _STRUCTURES if key in options]:
        if "structured_outputs" in options:
            raise ApiError(400, f"{key} cannot go with another form for the answer", key)
        options["structured_outputs"] = {_STRUCTURES[key]: options.pop(key)}
    if options.pop("cache_prompt", True) is False:
        options["cache_salt"] = uuid.uuid4().hex
    return options


def with_one_thinking_switch(given: Json) -> Json:
    """A chat's options, with what they say of reasoning as `thinking`, `reasoning_effort` and `include_reasoning`."""
    options = dict(given)
    said = [options.pop(key, None) for key in ("thinking", "enable_thinking", "think", "reasoning")]
    if isinstance(options.get("chat_template_kwargs"), dict):
        variables = options["chat_template_kwargs"] = dict(options["chat_template_kwargs"])
        said += [variables.pop(key, None) for key in ("thinking", "enable_thinking")]
    for key in ("reasoning_budget", "thinking_budget_tokens"):
        if (budget := options.pop(key, -1)) not in (-1, 0):
            raise ApiError(400, f"{key} is supported only as 0 or -1", key, "unsupported_parameter")
        said.append(False if budget == 0 else None)

    for statement in said:
        for key, value in _meaning(statement).items():
            if value is not None and options.setdefault(key, value) != value:
                raise ApiError(400, f"the request sets {key} in two ways that disagree", key)
    return options


def _meaning(statement: Any) -> Json:
    match statement:
        case None | bool():
            return {"thinking": statement}
        case str():  # Ollama's `think` may be an effort
            return {"reasoning_effort": statement}
        case {"type": "enabled" | "adaptive" | "disabled" as kind}:  # Anthropic's and DeepSeek's
            return {"thinking": kind != "disabled"}
        case dict() if statement.keys() <= {"effort", "enabled", "exclude", "max_tokens", "summary"}:  # OpenRouter's
            return {
                "thinking": statement.get("enabled", True if statement.get("max_tokens") else None),
                "reasoning_effort": statement.get("effort"),
                "include_reasoning": False if statement.get("exclude") else None,
            }
    raise ApiError(400, f"thinking must be true, false or an effort, not {statement!r:.60}", "thinking")


def regex_of(choices: list[str]) -> str:
    """Rust's expressions have fewer special characters than `re.escape` escapes."""
    return "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", choice) for choice in choices)
