"""The gated delta layer. In place of keys and values, each head keeps one matrix, which every token corrects."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal

import torch
from einops import rearrange
from torch import Tensor, nn

from ... import ops
from ...cache.keys import new_state
from ...cache.recurrent import RecurrentState
from ...layers import Linear, RMSNorm
from ...layers.branch import Input, tensor_of
from ...layers.context import Context
from ...layers.division import Division, Share
from ...layers.hooks import built_in, users_code
from ...layers.linear import allows_rounding, project, project_back
from ...layers.norm import is_plain_norm
from ...layers.registry import implements
from ...ops import reference
from ...spec import MixerSpec, NormSpec, Size
from ...utils.validation import MustBe
from ..reference import ReferenceModel, reference_for

_CHUNK = 64  # tokens, for each of which the backward pass needs one state


@dataclass(frozen=True, kw_only=True)
class GatedDeltaSpec(MixerSpec):
    module_name: ClassVar[str] = "linear_attn"

    key_heads: Size
    value_heads: Size
    key_dim: Size
    value_dim: Size
    taps: Annotated[int, MustBe("from 2 to 16", ge=2, le=16)]  # of the convolution over q, k and v
    norm: NormSpec  # on each head's output
    gate: Literal["silu", "sigmoid"] = "silu"  # after that

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value_heads % self.key_heads:
            raise ValueError(f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly")

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of q, k and v."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim

    def saved_values(self, copies: bool) -> int:
        values = self.value_heads * self.value_dim
        around_convolution = 2 * sum(self.widths)
        around_gate = 4 * values  # z, and the output before its norm, after it and after the gate
        return around_convolution + around_gate + values * self.key_dim // _CHUNK


@new_state.register
def _state(spec: GatedDeltaSpec, device: torch.device, dtype: torch.dtype) -> RecurrentState:
    last_inputs = spec.taps - 1, sum(spec.widths)
    matrices = spec.value_heads, spec.key_dim, spec.value_dim
    return RecurrentState([last_inputs, matrices], device, torch.promote_types(dtype, torch.float32))


@built_in
class CausalConv(nn.Module):
    """A causal depthwise convolution and then SiLU. Its weight is [channels, 1, taps], as in `nn.Conv1d`."""

    def __init__(self, channels: int, taps: int, dilation: int = 1) -> None:
        super().__init__()
        self.dilation = dilation
        self.weight = nn.Parameter(torch.empty(channels, 1, taps))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[2] ** -0.5
        if not self.weight.is_meta:
            nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor, *state: Any, **options: Any) -> Tensor:
        """[batch, length, channels] to the same. With a cache's `state`, it goes on from there."""
        convolve: Callable[..., Tensor] = ops.cached_causal_conv if state else ops.causal_conv
        return convolve(x, self.weight[:, 0], *state, dilation=self.dilation, **options)


@built_in
@implements(GatedDeltaSpec)
class GatedDelta(nn.Module):
    def __init__(self, width: int, spec: GatedDeltaSpec) -> None:
        super().__init__()
        self.spec = spec
        values = spec.value_heads * spec.value_dim
        self.in_proj_qkv = Linear(width, sum(spec.widths), bias=False)
        self.in_proj_z = Linear(width, values, bias=False)  # the output's gate
        self.in_proj_a = Linear(width, spec.value_heads, bias=False)  # how much is forgotten
        self.in_proj_b = Linear(width, spec.value_heads, bias=False)  # how much is written
        self.conv1d = CausalConv(sum(spec.widths), spec.taps)
        self.A_log = nn.Parameter(torch.empty(spec.value_heads))
        self.dt_bias = nn.Parameter(torch.empty(spec.value_heads))
        self.norm = RMSNorm(spec.value_dim, **vars(spec.norm))
        self.out_proj = Linear(values, width, bias=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Heads start with memories from about one token to about a thousand."""
        if not self.A_log.is_meta:
            nn.init.uniform_(self.A_log, -7.0, 0.0)
            nn.init.ones_(self.dt_bias)

    def forward(self, x: Input, context: Context | None = None, cache: RecurrentState | None = None) -> Tensor:
        """[batch, length, width] to the same."""
        context = context or Context.counting_from_zero(tensor_of(x))
        qkv, z, a, b = project(x, self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b)
        if cache is not None and context.batch is not None and (weights := self._fusable_weights()):
            qkv, z, a, b = (each.flatten(0, 1) for each in (qkv, z, a, b))
            windows, states = cache.rings
            gated = ops.cached_delta_mixer(qkv, z, a, b, weights, windows, states, context.batch.places)
            return project_back(x, gated.unflatten(0, context.batch.shape), self.out_proj)
        decay = ops.log_decay(a, self.A_log, self.dt_bias)
        beta = ops.sigmoid(b)
        if cache is None or context.batch is None:
            out = self._whole(context, qkv, decay, beta)
        else:
            out = cache.advance(self._cached, context.batch, qkv, decay, beta)
        if self.spec.gate == "sigmoid":
            gated = ops.multiply(self.norm(out), ops.sigmoid(z).view(out.shape))
        else:
            gated = ops.gated_activation(z.view(out.shape), self.norm(out), activation="silu")
        return project_back(x, gated.flatten(2), self.out_proj)

    def divide(self, share: Share) -> Division:
        heads, key_heads = share.heads(self.spec.value_heads, self.spec.key_heads, "key")
        keys, values = key_heads * self.spec.key_dim, heads * self.spec.value_dim
        outputs = dict.fromkeys(("in_proj_qkv", "conv1d"), keys + keys + values) | {"in_proj_z": values}
        outputs |= dict.fromkeys(("in_proj_a", "in_proj_b", "A_log", "dt_bias"), heads)
        spec = replace(self.spec, value_heads=heads.count, key_heads=key_heads.count)
        return Division(spec, outputs, {"out_proj": values})

    def _fusable_weights(self) -> ops.MixerWeights | None:
        """For one op in place of the calls of the convolution and the norm, or None if either must be called."""
        conv, norm = self.conv1d, self.norm
        if type(conv) is not CausalConv or users_code(conv) or not is_plain_norm(norm):
            return None
        taps = conv.weight[:, 0]
        of_norm = norm.weight, norm.eps, norm.offset, norm.round_first
        return ops.MixerWeights(taps, self.A_log, self.dt_bias, *of_norm, self.spec.gate)

    def _whole(self, context: Context, qkv: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        """[batch, length, value_heads, value_dim], from states of zero."""
        coarse = allows_rounding(self.out_proj)
        options: dict[str, Any] = {"mask": context.mask, "segments": context.segments, "allow_rounding": coarse}
        qkv = self.conv1d(qkv, **options)
        return ops.gated_delta(*self._by_head(qkv, decay, beta), normalize=True, **options).transpose(1, 2)

    def _cached(self, rings: list[Tensor], places: ops.Places, qkv: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        last_inputs, matrices = rings
        qkv = self.conv1d(qkv, last_inputs, places)
        heads = self._by_head(qkv, decay, beta)
        return ops.cached_gated_delta(*heads, matrices, places, normalize=True).transpose(1, 2)

    def _by_head(self, qkv: Tensor, decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return ops.by_head(qkv, decay, beta, self.spec.key_dim, self.spec.value_dim)


@reference_for.register
def _reference(spec: GatedDeltaSpec, module: Any, x: Tensor, ref: ReferenceModel) -> Tensor:
    projected = ref.in_bfloat16(ref.linear(x, module.in_proj_qkv))
    qkv = ref.in_bfloat16(ref.rounded(reference.causal_conv(projected, module.conv1d.weight[:, 0].cpu())))
    q, k, v = qkv.split(list(spec.widths), dim=2)
    decay = reference.log_decay(ref.linear(x, module.in_proj_a), module.A_log.cpu(), module.dt_bias.cpu())
    beta = ref.rounded(ref.linear(x, module.in_proj_b).sigmoid())
    heads = ref.heads(q, spec.key_dim), ref.heads(k, spec.key_dim), ref.heads(v, spec.value_dim)
    out = ref.rounded(reference.gated_delta(*heads, decay.mT, beta.mT, normalize=True))
    normed = rearrange(ref.norm(out, module.norm.weight, spec.norm), "copy head token dim -> copy token (head dim)")
    gate = getattr(nn.functional, spec.gate)(ref.linear(x, module.in_proj_z))
    return ref.linear(ref.rounded(normed * gate), module.out_proj)
