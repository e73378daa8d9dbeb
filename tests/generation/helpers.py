"""What the tests of the engine share."""

import copy

import numpy as np
import torch

from fakmodels import ops
from fakmodels.cache import Run
from fakmodels.generation.constraint import Constraint
from fakmodels.generation.grammar import PROSE
from fakmodels.generation.schemas import json_rule

ENDLESS = {"stop_ids": (), "temperature": 0.0}
QUESTION = [{"role": "user", "content": "Hello there"}]


def prompt(length):
    return torch.randint(300, (length,)).tolist()


def set_limits(monkeypatch, like="cpu", **changes):
    """Engines on any device then behave as they do on that kind."""
    limits = ops.backends.limits(torch.device(like))._replace(**changes)
    monkeypatch.setattr(ops.backends, "limits", lambda device: limits)


def read(runner, row, ids):
    """A chunk of a prompt, with no logits."""
    row = runner.cache.rows[row]
    assert runner.cache.make_room(row, row.length + len(ids))
    runner.run([Run(row, ids, wanted=0, is_chunk=True)])


def bytes_for(model, tokens):
    """Of the pages of one text."""
    return sum(pool.page_bytes for pool in model.new_cache().pools) * -(-tokens // 16)


def finish_all(engine):
    events = []
    while engine.busy:
        events += engine.step()
    return events


@torch.no_grad()
def assert_greedy(model, request):
    """One pass with no cache: if its best token at each place is ours, it would have written the same."""
    logits = model(torch.tensor([request.tokens]))[0, len(request.prompt) - 1 : -1]
    assert logits.argmax(dim=1).tolist() == request.ids


def for_schema(tokenizer, schema, prompt_ids, stop_ids, strict=True, **options):
    return Constraint.for_reply(tokenizer, json_rule(schema, strict), prompt_ids, stop_ids, **options)


def for_call(tokenizer, tools, prompt_ids, stop_ids, required=True, **options):
    return Constraint.for_reply(tokenizer, None if required else PROSE, prompt_ids, stop_ids, tools=tools, **options)


def allowed(constraint, vocabulary):
    return np.unpackbits(constraint.mask(vocabulary), count=vocabulary, bitorder="little").astype(bool)


def allows(constraint, token):
    return bool(allowed(constraint, 1024)[token])


def allows_reply(constraint, ids, stop_id):
    for token in ids:
        if not allows(constraint, token):
            return False
        constraint.accept(token)
    return allows(constraint, stop_id)


def blurred(model, blur=0.1):
    """A draft that is often right, and often not."""
    draft = copy.deepcopy(model)
    for parameter in draft.parameters():
        parameter.data += blur * parameter.std() * torch.randn_like(parameter)
    return draft
