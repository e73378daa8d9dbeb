"""A model's tokenizer and chat template, read from the files that it was published with."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from .chat_formats import CALL_ENDS, ChatFormat, format_of, unpublished_templates
from .folder import Published, copy_tokenizer, read_tokenizer, write_tokenizer
from .messages import Messages, Tools, normalize_messages
from .template import ChatTemplate, Variables
from .vocabulary import Vocabulary, unescape


class Tokenizer:
    """Turns text and chats into token ids, and ids into text."""

    def __init__(self, folder: Path, published: Published | None = None) -> None:
        """`published` is what was read from a GGUF file, which is then the `folder`."""
        self.folder = Path(folder)
        self._has_files = published is None
        self.published = published = published or read_tokenizer(self.folder)
        self.vocabulary = Vocabulary(published.backend)
        self._sources = published.templates or unpublished_templates(self.vocabulary)
        self._templates: dict[str, ChatTemplate] = {}  # compiled on first use: plain prompts need none

        self.eos_id: int | None = self.token_id(self.published.named_tokens.get("eos_token", ""))
        self.vocab_size: int = self.vocabulary.backend.get_vocab_size()
        self.has_chat_template: bool = bool(self._sources)

    def __getstate__(self) -> dict[str, object]:
        """Compiled templates can be neither pickled nor copied, and are made again on first use."""
        return vars(self) | {"_templates": {}}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A plain prompt. Special-token strings are read as tokens, and BOS is never doubled."""
        ids: list[int] = self.vocabulary.encode(text, add_special_tokens=add_special_tokens).ids
        bos = self.vocabulary.encode("", add_special_tokens=add_special_tokens).ids[:1]
        return ids[1:] if bos and ids[:2] == bos + bos else ids

    def decode(self, ids: Iterable[int], *, skip_special_tokens: bool = False) -> str:
        """Ids that only the model has, in the padding of its vocabulary, give no text."""
        ids = [int(token_id) for token_id in ids]
        return str(self.vocabulary.backend.decode(ids, skip_special_tokens=skip_special_tokens))

    def render_chat(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        add_generation_prompt: bool = True,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
        variables: Variables | None = None,
        continue_final_message: bool = False,
    ) -> str:
        """The chat as the model's template writes it, to be read. For the model, use `encode_chat`."""
        variables = self.template(tools).variables(tools, thinking, reasoning_effort, variables)
        return unescape(self._render(messages, variables, add_generation_prompt, continue_final_message))

    def encode_chat(
        self,
        messages: Messages,
        *,
        tools: Tools | None = None,
        add_generation_prompt: bool = True,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
        variables: Variables | None = None,
        continue_final_message: bool = False,
        parse_special_tokens: bool = False,
        check: Callable[[str], None] | None = None,
    ) -> list[int]:
        """The chat's ids. In a message, a special token's string is plain text, unless `parse_special_tokens`.

        `variables` go to the template. `continue_final_message` leaves the last message open, for the model to go on.
        `check` sees the text before that is tokenised, and may raise.
        """
        variables = self.template(tools).variables(tools, thinking, reasoning_effort, variables)
        text = self._render(messages, variables, add_generation_prompt, continue_final_message)
        if check:
            check(unescape(text))
        return list(self.vocabulary.encode(unescape(text) if parse_special_tokens else text).ids)

    @property
    def chat_format(self) -> ChatFormat:
        return format_of(self.vocabulary, "".join(self._sources.values()))

    @cached_property
    def end_of_turn_ids(self) -> tuple[int, ...]:
        """The ids that end a reply, by the tokenizer's and the templates' account."""
        closers = []
        for name in ("default", "tool_use"):
            with suppress(ValueError):  # a missing or broken template is reported when a chat needs it
                closers += self._template_named(name).answer_ends
        if "<|end|>" in closers and self.chat_format.has_channels:  # there it also ends the reasoning
            closers = ["<|return|>" if closer == "<|end|>" else closer for closer in closers]
        ids = [self.eos_id, *map(self.token_id, (*closers, *CALL_ENDS))]
        return tuple(dict.fromkeys(token_id for token_id in ids if token_id is not None))

    def token_id(self, token: str) -> int | None:
        """The id of a whole token, or None if the vocabulary lacks it."""
        token_id: int | None = self.vocabulary.backend.token_to_id(token)
        return token_id

    def is_special(self, token_id: int) -> bool:
        return token_id in self.vocabulary.added and self.vocabulary.added[token_id].special

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to a text in progress. It may be part of a character."""
        return self.vocabulary.token_bytes(token_id)

    def save(self, folder: Path) -> None:
        """Copy the tokenizer's files unchanged, or write some, in place of any other tokenizer's in `folder`."""
        if self._has_files:
            copy_tokenizer(self.folder, Path(folder))
        else:
            write_tokenizer(self.published, Path(folder))

    def template(self, tools: Tools | None = None) -> ChatTemplate:
        """The template for a chat with these tools."""
        return self._template_named("tool_use" if tools and "tool_use" in self._sources else "default")

    def _template_named(self, name: str) -> ChatTemplate:
        if not self._sources:
            raise ValueError("this model has no chat template, so it takes plain text and not messages")
        if name not in self._sources:
            raise ValueError(f"this model has no chat template named {name}, only {', '.join(sorted(self._sources))}")
        if name not in self._templates:
            self._templates[name] = ChatTemplate(
                self._sources[name], self.published.named_tokens, self.vocabulary, self.chat_format
            )
        return self._templates[name]

    def _render(self, messages: Messages, variables: Variables, add_prompt: bool, leave_open: bool) -> str:
        template = self.template(variables["tools"])
        chat = self.vocabulary.escape(normalize_messages(messages))
        if leave_open:
            return template.render_open(chat, variables)
        return template.render(chat, variables, add_generation_prompt=add_prompt)
