"""Run a model over a text and record what goes into and comes out of each layer."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..checkpoint.architecture import OWN_TYPE, config_to_save
from ..checkpoint.packing import formats_held
from ..checkpoint.safetensors.names import our_name
from ..decoder import Decoder
from ..families.reference import STEPS, Trace
from ..generation.runner import Runner
from ..layers.matrices import named_matrices
from ..utils.devices import free_memory, gibibytes


def whole_text(model: Decoder, ids: Tensor) -> Trace:
    """As training runs it: all at once, with autograd on."""
    with torch.enable_grad():
        trace = _record(model.model.layers, lambda: model(ids.to(model.device), logits_to_keep=STEPS), model.dtype)
        return _with_roundings(trace, model)


@torch.no_grad()
def through_cache(model: Decoder, ids: Tensor) -> Trace:
    """As generation runs it: the prompt in two chunks, then token by token."""
    cache = model.new_cache()
    chunks = _chunks(ids.to(model.device))
    cache.reserve(ids.shape[1])
    cache.expect(ids.shape[1])

    def run() -> Tensor:
        return torch.cat([model(chunk, cache=cache, logits_to_keep=1) for chunk in chunks], dim=1)

    trace = _record(model.model.layers, run, model.dtype)
    trace.cache = cache.dtype
    return _with_roundings(trace, model)


def _with_roundings(trace: Trace, model: Decoder) -> Trace:
    """Note what the current precision permits, as `ops.precision` documents it."""
    precision = ops.current_precision()
    packed = frozenset(formats_held(model))
    if precision == "fast":
        integer = packed.difference(ops.formats.WIDENED)
        return replace(trace, integer_formats=integer, bfloat16_inputs=bool(packed) or model.dtype == torch.bfloat16)
    return trace


@torch.no_grad()
def replayed(model: Decoder, ids: Tensor) -> Tensor:
    """The logits of `through_cache` again, from generation's captured step. A replay runs no hooks."""
    cache = model.new_cache()
    cache.reserve(ids.shape[1])
    cache.expect(ids.shape[1])
    for chunk in _chunks(ids.to(model.device))[:-STEPS]:
        model(chunk, cache=cache, logits_to_keep=1)
    runner = Runner(model, cache)
    return torch.cat([runner.step({0: [token]}).float().cpu() for token in ids[0, -STEPS:].tolist()])


def _chunks(ids: Tensor) -> tuple[Tensor, ...]:
    prompt = ids.shape[1] - STEPS
    return ids.split([prompt - prompt // 3, prompt // 3, *[1] * STEPS], dim=1)


@torch.no_grad()
def in_transformers(model: Decoder, ids: Tensor) -> Trace | str:
    """The same folder in transformers, on the CPU in float32, or else the reason why that cannot be compared."""
    matrices = [(module.matrix(name), module.adapter(name)) for _, module, name in named_matrices(model)]
    if any(adapter for _, adapter in matrices):
        return "it would not have the adapter"
    if model.origin.file:
        return "it is a GGUF file"
    if model.origin.folder is None or config_to_save(model, {*formats_held(model)})["model_type"] == OWN_TYPE:
        return "it cannot hold this model (quantised, or with a changed architecture)"
    if find_spec("transformers") is None:
        return "it is not installed"
    needed = 5 * sum(torch.Size(matrix.shape).numel() for matrix, _ in matrices)  # float32, and room to convert
    free = free_memory(torch.device("cpu"))
    if needed > free:
        return f"it needs {gibibytes(needed)}, and {gibibytes(free)} is free"
    import transformers

    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {"trust_remote_code": False, "use_safetensors": True, "local_files_only": True}
    options |= {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    if "mxfp4" in formats_held(model):  # or it would fetch kernels from the hub
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    try:
        other = transformers.AutoModelForCausalLM.from_pretrained(model.origin.folder, **options)
    except Exception as error:  # each release fails in its own way on a model that it does not know
        return f"it could not load the folder: {(str(error) or type(error).__name__).strip().splitlines()[0]}"
    ours = model.state_dict()
    for name, tensor in other.state_dict(keep_vars=True).items():  # round each as loading has rounded ours
        twin = ours.get(our_name(type(model), name) or "")
        if tensor.is_floating_point():
            tensor.data = tensor.to(model.dtype if twin is None else twin.dtype).float()
    kept = torch.arange(ids.shape[1])[-STEPS:]  # given a count, it may run its last layers on only that many tokens
    return _record(other.get_decoder().layers, lambda: other(ids, logits_to_keep=kept).logits, torch.float32)


def _record(layers: Iterable[Any], run: Callable[[], Tensor], weights: torch.dtype) -> Trace:
    """Only layers, indexers and expert stacks are hooked: a hook on a projection would switch the fused kernels off."""
    states: dict[int, list[Tensor]] = defaultdict(list)
    experts: dict[int, list[Tensor]] = defaultdict(list)
    keys: dict[int, list[Tensor]] = defaultdict(list)

    def keep_states(index: int, layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> None:
        if index == 0:
            embedded, *_ = inputs
            states[0].append(embedded.detach().squeeze(0).cpu())
        if isinstance(output, tuple):  # some of transformers' layers return more than their hidden states
            output, *_ = output
        states[index + 1].append(output.detach().squeeze(0).cpu())

    def keep_experts(index: int, stack: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
        experts[index] += [x.cpu().long() for x in (*inputs, *named.values()) if not x.is_floating_point()]

    def keep_keys(index: int, indexer: nn.Module, inputs: tuple[Any, ...], chosen: Tensor | None) -> None:
        if chosen is not None:
            keys[index].append(chosen.squeeze(0).cpu().long())

    def for_every_token(latest: Tensor) -> Tensor:
        """The first passes may have had no need to choose."""
        return nn.functional.pad(latest, (0, 0, sum(map(len, states[0])) - len(latest), 0), value=-1)

    with ExitStack() as hooks:
        for index, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_hook(partial(keep_states, index)))
            stack = getattr(layer.mlp, "experts", getattr(layer, "experts", None))
            if isinstance(stack, nn.Module):
                hooks.enter_context(stack.register_forward_pre_hook(partial(keep_experts, index), with_kwargs=True))
            if indexer := getattr(getattr(layer, "self_attn", None), "indexer", None):
                hooks.enter_context(indexer.register_forward_hook(partial(keep_keys, index)))
        logits = run()[0, -STEPS:].detach()
    return Trace(
        states=[torch.cat(parts).float() for parts in states.values()],
        experts={index: torch.cat(parts) for index, parts in experts.items() if parts},
        keys={index: for_every_token(torch.cat(parts)) for index, parts in keys.items()},
        logits=logits.cpu().float(),
        weights=weights,
        activations=logits.dtype,
    )
