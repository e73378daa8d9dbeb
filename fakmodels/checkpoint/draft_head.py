"""Loading the draft head that lies beside a model's tensors."""

import logging

import torch

from ..decoder import Decoder
from ..families.draft_head import PREFIX, DraftHead, head_name
from ..spec import Spec
from .load_weights import fill
from .quantized.matrices import import_matrices
from .quantized.methods import importer_for
from .safetensors.reading import Stored


def empty_head(spec: Spec) -> DraftHead:
    with torch.device("meta"):
        return DraftHead(spec)


def take_head_tensors(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Removes them, and returns them by the head's own names."""
    return {head_name(name): tensors.pop(name) for name in list(tensors) if name.startswith(PREFIX)}


def attach_head(model: Decoder, tensors: dict[str, Stored], quantize: str | None, *, mixed: bool) -> None:
    """The model's answers do not depend on its head, so one that cannot be used only costs speed."""
    if not tensors:
        return
    head = empty_head(model.spec)
    try:
        if importer := importer_for(model.origin.config):
            tensors = import_matrices(head, tensors, importer)
        fill(head, tensors, {}, model.device, model.dtype, quantize, mixed=mixed)
    except (ValueError, MemoryError) as error:
        logging.getLogger("fakmodels").warning("The draft head (mtp) is left out, since %s", error)
    else:
        model.use_draft_head(head.requires_grad_(False).eval())
