"""Reads a row as a better and a worse reply to one prompt, as TRL, LLaMA-Factory and OpenAI write them."""

from itertools import takewhile

from ..cache.prefixes import common_prefix
from .dataset import Dataset, Reading
from .example import Example, Pair, labelled_example, labelled_tokens
from .formats import Chat, read_chat
from .row import Row, key_of
from .shapes import CHAT_KEYS, CHOSEN_KEYS, FILLED_TEMPLATE, PROMPT_KEYS, REJECTED_KEYS, Columns, Shape
from .sources import Place
from .texts import with_eos
from .turns import read_turn

Sides = tuple[list[Example], list[Example]]


def pair_keys(row: Row) -> tuple[str, str] | None:
    """The keys of the chosen and the rejected reply, if the row has both."""
    return next((keys for keys in zip(CHOSEN_KEYS, REJECTED_KEYS, strict=True) if set(keys) <= set(row.keys)), None)


def add_pair(dataset: Dataset, row: Row, place: Place, reading: Reading) -> None:
    keys = pair_keys(row)
    if keys is None:
        raise ValueError(f"expected the keys chosen and rejected, but found {', '.join(row.keys) or 'none':.200}")
    chosen, rejected = keys
    shape = Shape(_prompt_key(row, reading.columns), chosen)
    rows = row, row.with_cell(chosen, row.take(rejected))
    if shape.prompt is None and all(isinstance(row.peek(key), str) for key in keys):
        sides = _text_sides(dataset, [each.text(chosen) for each in rows], reading)
    else:
        sides = _chat_sides(dataset, [read_chat(each, shape, reading.columns) for each in rows], reading)
    if sides is None:
        return
    if sides[0] == sides[1]:
        dataset.notes["skipped because both replies are the same, as far as they fit"] += 1
    elif not all(map(labelled_tokens, sides)):
        dataset.too_long += 1
    else:
        dataset.examples.append(Pair(*sides))


def _prompt_key(row: Row, columns: Columns) -> str | None:
    """A chat that ends in a reply is no prompt: some sets repeat the chosen one under `messages`."""
    for named in columns.prompts:
        if key_of(named) not in row.keys:
            raise ValueError(f"expected the key {named!r}, but found {', '.join(row.keys):.200}")
    if columns.prompts:
        return FILLED_TEMPLATE if columns.template else key_of(columns.prompt)
    chat = row.first_filled(*CHAT_KEYS)
    if chat and (turns := row.array(chat)) and read_turn(turns[-1]).role != "assistant":
        return chat
    return row.first_filled(*PROMPT_KEYS) or next((key for key in PROMPT_KEYS if key in row.keys), None)


def _chat_sides(dataset: Dataset, chats: list[Chat], reading: Reading) -> Sides | None:
    if not all(chat.has_prompt and chat.expected is not None for chat in chats):
        dataset.empty += 1
        return None
    better, worse = (
        [turn.message for turn in takewhile(lambda turn: not turn.is_learnt, chat.turns)] for chat in chats
    )
    if better != worse:
        dataset.notes["skipped because the two chats differ before their last reply"] += 1
        return None
    labelled = [reading.label(chat) for chat in chats]
    dataset.note(*labelled)
    chosen, rejected = ([labelled_example(*sequence) for sequence in each.sequences] for each in labelled)
    if not chosen or not rejected:
        dataset.too_long += 1
        return None
    return chosen, rejected


def _text_sides(dataset: Dataset, texts: list[str], reading: Reading) -> Sides | None:
    """Two whole texts, with no chat template. Their prompt is the start that they share."""
    if not all(text.strip() for text in texts):
        dataset.empty += 1
        return None
    whole = [with_eos(reading.tokenizer.encode(text), reading.tokenizer) for text in texts]
    dataset.cut += any(len(ids) > reading.max_length for ids in whole)
    kept = [ids[: reading.max_length] for ids in whole]
    shared = common_prefix(*kept)
    if shared == 0:
        raise ValueError("chosen and rejected need a prompt beside them, or must both start with it")
    dataset.notes["read as two plain texts, with no chat template, because there is no prompt"] += 1
    chosen, rejected = (labelled_example(ids, [index >= shared for index in range(len(ids))]) for ids in kept)
    return [chosen], [rejected]
