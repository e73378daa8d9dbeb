"""Which of a checkpoint's tensors make up each of a model's. Every one on either side is accounted for."""

import torch

from ...decoder import Decoder
from ...families import Family
from ...layers.matrices import Matrices
from .reading import FLOATS, Stored, pieces

HEAD = "lm_head.weight"
TABLE = "model.embed_tokens.weight"


def our_name(cls: type[Decoder], stored_name: str) -> str | None:
    """None for what is no part of the text model."""
    family = cls if issubclass(cls, Family) else Family
    return family.tensor_name(stored_name)


def by_our_names(cls: type[Decoder], tensors: dict[str, Stored]) -> dict[str, Stored]:
    renamed: dict[str, Stored] = {}
    for stored_name, stored in tensors.items():
        name = our_name(cls, stored_name)
        if name in renamed:
            raise ValueError(f"the checkpoint holds {name} twice, under two names")
        if name is not None:
            renamed[name] = stored
    return renamed


def drop_repeated_head(tensors: dict[str, Stored]) -> bool:
    """A tied checkpoint may store its table twice, or as the head alone. False if the two differ."""
    if HEAD not in tensors:
        return True
    head = tensors[HEAD]
    table = tensors.setdefault(TABLE, head)
    if (head.shape, head.dtype) != (table.shape, table.dtype) or not head.is_float_matrix:
        return False
    if not all(torch.equal(a, b) for a, b in zip(pieces(head), pieces(table), strict=True)):
        return False
    del tensors[HEAD]
    return True


def match_tensors(model: Decoder, tensors: dict[str, Stored], skip: set[str]) -> dict[str, list[Stored]]:
    """For each of the model's tensors but those in `skip`, the stored ones that make it up."""
    unmatched = {name: stored for name, stored in tensors.items() if not model.ignores_tensor(name)}
    sources: dict[str, list[Stored]] = {}
    for name, like in model.state_dict().items():
        if name in skip or (model.spec.tied and name.startswith("lm_head.")):
            continue
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        parts = module.expert_tensors(path, leaf) if isinstance(module, Matrices) and name not in tensors else []
        shape = tuple(like.shape)
        if parts:
            count, outputs, inputs = shape
            shape = (count * outputs // len(parts), inputs)
        dtypes = FLOATS if like.is_floating_point() else (like.dtype,)
        sources[name] = [_take(unmatched, part, shape, dtypes) for part in parts or [name]]
    if unmatched:
        more = f" and {len(unmatched) - 1} more" if len(unmatched) > 1 else ""
        raise ValueError(f"the checkpoint holds {min(unmatched)}{more}, which this architecture does not have")
    return sources


def _take(tensors: dict[str, Stored], name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Stored:
    if name not in tensors:
        raise ValueError(f"the checkpoint lacks {name}")
    stored = tensors.pop(name)
    if stored.shape != shape:
        raise ValueError(f"{name} has shape {list(stored.shape)}, but the config implies {list(shape)}")
    if stored.dtype not in dtypes:
        raise ValueError(f"{name} has the unsupported dtype {stored.dtype_name}")
    return stored
