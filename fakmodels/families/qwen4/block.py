"""Qwen4's layer and trunk, in which hyper-connections take the place of the norms and of the residual sums."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from ... import ops
from ...cache.recurrent import RecurrentState
from ...layers import Block
from ...layers.branch import entering
from ...layers.context import Context
from ...layers.hooks import built_in
from ...layers.registry import implements
from ...layers.trunk import Trunk
from ...ops import reference
from ...spec import LayerSpec, MixerSpec, NormSpec, Spec
from ..reference import ReferenceModel, reference_for
from .ngrams import Ngrams, NgramSpec
from .streams import HyperConnection, StreamMixer, StreamsSpec, reference_norm, reference_read, written


@dataclass(frozen=True, kw_only=True)
class Qwen4LayerSpec(LayerSpec):
    residual: Literal["pre"] = "pre"
    streams: StreamsSpec
    ngrams: NgramSpec | None = None  # which are added before the layer

    def saved_values(self, width: int, copies: bool) -> int:
        connections = 2 * (self.streams.saved_values(width) - width)  # in place of two norms
        ngrams = self.ngrams.saved_values(copies) if self.ngrams else 0
        return super().saved_values(width, copies) + connections + ngrams


@dataclass(frozen=True, kw_only=True)
class Qwen4Spec(Spec):
    layers: tuple[Qwen4LayerSpec, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        channels = self.streams * self.width
        for layer in self.layers:
            if layer.streams != self.layers[0].streams or (layer.ngrams and layer.ngrams.channels != channels):
                raise ValueError("all layers and their n-grams must have the same streams")

    @property
    def streams(self) -> int:
        return self.layers[0].streams.count

    @property
    def mixers(self) -> list[MixerSpec]:
        return [*super().mixers, *(layer.ngrams for layer in self.layers if layer.ngrams)]


@built_in
@implements(Qwen4LayerSpec)
class Qwen4Block(Block):
    spec: Qwen4LayerSpec

    def __init__(self, width: int, spec: Qwen4LayerSpec, norm: NormSpec) -> None:
        super().__init__(width, spec, norm)
        del self.input_layernorm, self.post_attention_layernorm
        if spec.ngrams:
            self.ple = Ngrams(width, spec.ngrams, norm)
        self.attn_hyper_connection = HyperConnection(width, spec.streams, norm)
        self.mlp_hyper_connection = HyperConnection(width, spec.streams, norm)

    def forward(
        self,
        x: Tensor,
        context: Context | None = None,
        cache: Any = None,
        is_last: bool = False,
        input_ids: Tensor | None = None,
        ngram_cache: RecurrentState | None = None,
    ) -> Tensor:
        """As `Block`, on [batch, length, streams * width]."""
        context = context or Context.counting_from_zero(x)
        if self.spec.ngrams:
            if input_ids is None:
                raise ValueError("this model looks up n-grams of tokens: pass input_ids, and not inputs_embeds")
            x = ops.add(x, self.ple(x, input_ids, context, ngram_cache))

        mixer = getattr(self, self.spec.attention.module_name)
        mixed, logits = self.attn_hyper_connection(x, context)
        x = written(x, mixer(entering(mixed, None, mixer, context), context, cache), logits)
        if is_last and context.batch:
            x = context.batch.keep(x)
        if not x.shape[1]:
            return x

        mixed, logits = self.mlp_hyper_connection(x, context)
        with self._ffn_arguments(context) as others:
            return written(x, self.mlp(entering(mixed, None, self.mlp, context), *others), logits)


@built_in
@implements(Qwen4Spec)
class Qwen4Trunk(Trunk):
    def __init__(self, spec: Qwen4Spec) -> None:
        super().__init__(spec)
        del self.norm
        self.hyper_connection_mixer = StreamMixer(spec.width, spec.layers[0].streams, spec.norm)
        self.streams = spec.streams
        with_ngrams = [index for index, layer in enumerate(spec.layers) if layer.ngrams]
        self.ngram_states = {index: state for state, index in enumerate(with_ngrams, start=len(spec.layers))}

    @property
    def norm(self) -> StreamMixer:  # type: ignore[override]
        return self.hyper_connection_mixer

    def run_layers(self, x: Tensor, input_ids: Tensor | None, context: Context) -> Tensor:
        x = ops.copy_streams(x, self.streams).flatten(2)
        for index, layer in enumerate(self.layers):
            is_last = index == len(self.layers) - 1 and self.may_drop_positions(context, index)
            ngram_cache = context.state(self.ngram_states[index]) if index in self.ngram_states else None
            x = self.call(layer, x, context, context.state(index), is_last, input_ids, ngram_cache)
        return x


@reference_for.register
def _final_mixer(spec: Qwen4Spec, trunk: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    mixer = trunk.hyper_connection_mixer
    return reference_read(reference_norm(x, mixer.hc_norm, ref), mixer, ref)


@reference_for.register
def _block(spec: Qwen4LayerSpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    if spec.ngrams:
        x = ref.rounded(x + reference_for(spec.ngrams, module.ple, x, ref))
    for connection, body_spec, body in (
        (module.attn_hyper_connection, spec.attention, getattr(module, spec.attention.module_name)),
        (module.mlp_hyper_connection, spec.ffn, module.mlp),
    ):
        normed = reference_norm(x, connection.hc_norm, ref)
        y = reference_for(body_spec, body, reference_read(normed, connection, ref), ref)
        logits = ref.linear(normed.flatten(2), connection.block_inject_weight)
        x = ref.rounded(reference.write_streams(x.view(normed.shape), y, logits)).flatten(2)
    return x
