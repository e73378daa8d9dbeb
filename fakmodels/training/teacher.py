"""The model that a student is distilled from."""

import logging

import torch

from ..checkpoint.building import meta_model
from ..checkpoint.loading import find_architecture, load
from ..checkpoint.sharding import Sharding
from ..checkpoint.sources.tokenizer_choice import load_tokenizer
from ..decoder import Decoder
from ..spec import Spec
from ..text import Tokenizer
from .recipe import Recipe
from .splits import default_max_length

log = logging.getLogger("fakmodels")


def find_teacher(
    recipe: Recipe, student: Spec, tokenizer: Tokenizer | None, device: torch.device, sharding: Sharding | None = None
) -> Decoder | None:
    """The recipe's, if it has one. It is checked before its weights are fetched, which on the meta device none are."""
    if recipe.teacher is None:
        return None
    if tokenizer is None:
        raise ValueError("the student came with no tokenizer to compare with the teacher's: pass one")
    _check_same_tokens(recipe.teacher, load_tokenizer(recipe.teacher), tokenizer)
    architecture = find_architecture(recipe.teacher)
    context, max_length = architecture.spec.context, recipe.max_length or default_max_length(student)
    if max_length > context:
        log.warning("max_length %d is past the teacher's context of %d tokens", max_length, context)
    if device.type == "meta":
        return meta_model(architecture, None, recipe.teacher_quantize)
    return load(recipe.teacher, device, quantize=recipe.teacher_quantize, sharding=sharding).requires_grad_(False)


def _check_same_tokens(name: str, teacher: Tokenizer, student: Tokenizer) -> None:
    """The teacher reads the student's ids, and their logits are compared id by id."""
    for token_id in range(max(teacher.vocab_size, student.vocab_size)):
        tokens = [each.vocabulary.backend.id_to_token(token_id) for each in (teacher, student)]
        if tokens[0] != tokens[1]:
            theirs, ours = ("no token" if token is None else ascii(token) for token in tokens)
            difference = f"id {token_id:,} is {theirs:.60} to the teacher, and {ours:.60} to the student"
            raise ValueError(f"the teacher {name} must have the student's tokenizer, but {difference}")
