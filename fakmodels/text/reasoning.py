"""The tags between which a model reasons. gpt-oss has channels in their place, which the reader knows."""

from typing import NamedTuple

from .vocabulary import Vocabulary


class ReasoningTags(NamedTuple):
    opener: str
    closer: str
    margin: str = ""  # between either tag and the reasoning
    before_answer: str = ""  # these two surround an answer that follows reasoning
    after_answer: str = ""

    def write(self, reasoning: str) -> str:
        return f"{self.opener}{self.margin}{reasoning.strip()}{self.margin}{self.closer}"

    def left_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener)


THINK = ReasoningTags("<think>", "</think>", "\n")
_BY_TOKEN = {
    "<|channel>": ReasoningTags("<|channel>thought", "<channel|>", "\n"),  # Gemma 4
    "[THINK]": ReasoningTags("[THINK]", "[/THINK]"),  # Ministral 3
    "<|start_of_cite|>": ReasoningTags("<think>", "</think>", "", "<response>", "</response>"),  # Granite 3.3
}
# These are read as text, even from a vocabulary that makes them special tokens.
REASONING_TOKENS = ("<think>", "</think>", "<|channel>", "<channel|>", "[THINK]", "[/THINK]")


def reasoning_tags(vocabulary: Vocabulary) -> ReasoningTags:
    known = (tags for token, tags in _BY_TOKEN.items() if vocabulary.backend.token_to_id(token) is not None)
    return next(known, THINK)
