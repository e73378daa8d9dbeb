"""From texts to vectors. Short texts are packed into one pass, and a long one is read and pooled in several."""

import logging
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..decoder import Decoder
from ..generation.scoring import Passes, in_chunks, pass_tokens
from ..text import Tokenizer
from ..utils.errors import not_finite
from .settings import read_embedding_settings

log = logging.getLogger("fakmodels")


@torch.no_grad()
def embed(
    model: Decoder,
    tokenizer: Tokenizer,
    texts: str | Sequence[str],
    *,
    prompt_name: str | None = None,
    prompt: str | None = None,
    dimensions: int | None = None,
) -> Tensor:
    """[texts, width], or [width] for one text, in float32 on the CPU: pooled and normed as the model's folder says.

    `prompt` goes before each text, and `prompt_name` picks one of the folder's, such as "query". `dimensions` keeps
    that many leading features, before the norm. A text is cut to the folder's limit, with a warning.
    """
    embedder = Embedder(model, tokenizer)
    embedder.check_dimensions(dimensions)
    if prompt is not None and prompt_name is not None:
        raise ValueError("give prompt or prompt_name, not both")
    prompt = embedder.settings.prompt(prompt_name) if prompt is None else prompt
    whole = [embedder.encode(text, prompt) for text in ([texts] if isinstance(texts, str) else texts)]
    encoded = [embedder.checked(embedder.cut(text)) for text in whole]
    if cut := sum(before != after for before, after in zip(whole, encoded, strict=True)):
        log.warning("%d of the texts were cut to the model's limit of %d tokens", cut, embedder.settings.most_tokens)

    vectors = torch.empty(len(encoded), dimensions or embedder.width, device="cpu")
    done = 0
    for batch in embedder.batches(encoded):
        vectors[done : done + len(batch)] = _finish(embedder.vectors(batch, dimensions))
        done += len(batch)
    return vectors[0] if isinstance(texts, str) else vectors


def _finish(passes: Passes[Tensor]) -> Tensor:
    while True:
        try:
            next(passes)
        except StopIteration as end:
            return end.value


class Text(NamedTuple):
    ids: list[int]
    unpooled: int = 0  # tokens at its start
    added: tuple[int, int] = (0, 0)  # how many tokens the tokenizer put before it, and after it


class Embedder:
    def __init__(self, model: Decoder, tokenizer: Tokenizer) -> None:
        self.settings = read_embedding_settings(model, tokenizer)
        pooled = model.spec.width * len(self.settings.poolings)
        self.width = min(pooled, self.settings.width or pooled)
        self._model = model
        self._tokenizer = tokenizer

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and (type(dimensions) is not int or not 1 <= dimensions <= self.width):
            raise ValueError(f"dimensions must be from 1 to {self.width}, not {dimensions!r}")

    def encode(self, text: str, prompt: str) -> Text:
        if not isinstance(text, str):
            raise TypeError(f"each text must be a string, not {text!r:.60}")
        if self.settings.lowers_case:
            text, prompt = text.lower(), prompt.lower()
        tokenizer = self._tokenizer
        if self.settings.is_chat:
            chat = [{"role": "system", "content": prompt}] if prompt else []
            chat.append({"role": "user", "content": text})
            return Text(tokenizer.encode_chat(chat, add_generation_prompt=False, parse_special_tokens=True))
        unpooled = 0
        if prompt and not self.settings.pools_prompt:
            ids = tokenizer.vocabulary.encode(prompt, add_special_tokens=True).ids
            unpooled = len(ids) - tokenizer.is_special(ids[-1])
        encoding = tokenizer.vocabulary.encode(prompt + text, add_special_tokens=True)
        sources = encoding.sequence_ids  # None for a token that is not of the text
        before, after = (len(list(takewhile(lambda each: each is None, way))) for way in (sources, sources[::-1]))
        return Text(encoding.ids, unpooled, (before, after))

    def cut(self, text: Text) -> Text:
        """The tokens that the tokenizer added stay. A chat stays whole, since it would lose its markup."""
        ids, _, (before, after) = text
        excess = len(ids) - self.settings.most_tokens
        if excess <= 0 or self.settings.is_chat:
            return text
        start = before if self.settings.keeps_end else len(ids) - after - excess
        return text._replace(ids=ids[:start] + ids[start + excess :])

    def checked(self, text: Text) -> Text:
        if len(text.ids) <= text.unpooled:
            raise ValueError("a text is empty, so it has no states to pool")
        if len(text.ids) > self.settings.most_tokens:
            raise ValueError(f"a text has {len(text.ids):,} tokens, past the limit of {self.settings.most_tokens:,}")
        return text

    def batches(self, texts: Sequence[Text]) -> Iterator[list[Text]]:
        """In order: as many texts as fit in a pass, or one that is longer."""
        size = pass_tokens(self._model)
        batch: list[Text] = []
        tokens = 0
        for text in texts:
            if batch and tokens + len(text.ids) > size:
                yield batch
                batch, tokens = [], 0
            batch.append(text)
            tokens += len(text.ids)
        if batch:
            yield batch

    def vectors(self, batch: list[Text], dimensions: int | None) -> Passes[Tensor]:
        model = self._model
        pool = _Pool(batch, self.settings.poolings, model.spec.width, model.device)
        if len(batch) == 1:
            for hidden in in_chunks(model, model.model, batch[0].ids, pass_tokens(model)):
                pool.add(hidden)
                yield
        else:
            ids = torch.tensor([[token for text in batch for token in text.ids]], device=model.device)
            pool.add(model.model(ids, position_ids=pool.positions[None])[0])
        vectors = pool.vectors()[:, :dimensions].cpu()
        if not vectors.isfinite().all():
            raise not_finite()
        return (normalize(vectors, dim=1) if self.settings.normalizes else vectors)[:, : self.width]


class _Pool:
    """Pools the hidden states of texts that lie end to end, all at once or in chunks."""

    def __init__(self, texts: list[Text], poolings: list[str], width: int, device: torch.device) -> None:
        tokens = [
            (index, position, text.unpooled, len(text.ids))
            for index, text in enumerate(texts)
            for position in range(len(text.ids))
        ]
        self._owners, self.positions, self._starts, self._stops = torch.tensor(tokens, device=device).T.contiguous()
        self._texts = torch.arange(len(texts), device=device)
        self._poolings = poolings
        self._pooled = {
            mode: torch.full(
                (len(texts), width), -torch.inf if mode == "max" else 0, dtype=torch.float32, device=device
            )
            for mode in poolings
        }
        self._done = 0

    def add(self, hidden: Tensor) -> None:
        """The next tokens' states. Every way to pool but "max" is a weighted sum, and so a matmul."""
        chunk = slice(self._done, self._done + len(hidden))
        self._done = chunk.stop
        hidden = hidden.float()
        owners, position, start, stop = (
            each[chunk] for each in (self._owners, self.positions, self._starts, self._stops)
        )
        is_pooled = position >= start
        weights = {
            "cls": position == start,
            "mean": 1 / (stop - start),
            "mean_sqrt_len_tokens": (stop - start).rsqrt(),
            "weightedmean": 2 * (position + 1) / ((stop - start) * (start + 1 + stop)),  # by its place, counted from 1
            "lasttoken": position == stop - 1,
        }
        for mode, pooled in self._pooled.items():
            if mode == "max":
                kept = hidden.masked_fill(~is_pooled[:, None], -torch.inf)
                pooled.scatter_reduce_(0, owners[:, None].expand_as(kept), kept, "amax")
            else:
                is_own = (owners == self._texts[:, None]) & is_pooled  # [texts, tokens]
                pooled.addmm_(is_own * weights[mode].float(), hidden)

    def vectors(self) -> Tensor:
        return torch.cat([self._pooled[mode] for mode in self._poolings], dim=1)
