"""`wrap`, and the class that it returns."""

import copy
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from .. import ops
from ..cache import Cache
from ..checkpoint import save, save_adapter
from ..checkpoint.safetensors.names import HEAD, TABLE
from ..checkpoint.safetensors.reading import SINGLE
from ..checkpoint.safetensors.writing import write_tensors
from ..decoder import Decoder
from ..generation.settings import notice_once
from ..layers.linear import Linear
from ..layers.matrices import named_matrices
from ..layers.routing import balancing_loss
from ..layers.torch_internals import members_of, set_members
from ..lora import has_adapter
from . import generating, mixing
from .backbone import Backbone, arithmetic, run_trunk
from .configs import config_of, generation_config_of, origin_to_save


def wrap(model: Decoder, *, precision: ops.Precision | None = None) -> "FakmodelsForCausalLM":
    """A transformers model that shares this one's modules, so that training either trains both.

    `wrap(fakmodels.load(name))` takes the place of `AutoModelForCausalLM.from_pretrained(name)`. PEFT's LoRA keeps
    the fused kernels unless it has dropout or DoRA, which run PEFT's own, slower code. PEFT's `adapter_names` gives
    each row of a batch its own adapter, and plain LoRA adapters then share the engine's steps.

    TRL's trainers replace `forward` with one that calls `base_model` and their own loss, which has no hook for ours.

    `precision` is as in `ops.precision`. By default it is that of the block around each call, or else "fast".
    """
    if not isinstance(model, Decoder):
        raise TypeError(f"wrap takes a model from fakmodels.load or fakmodels.build, not a {type(model).__name__}")
    return FakmodelsForCausalLM(model, precision)


class FakmodelsForCausalLM(PreTrainedModel, GenerationMixin):
    decoder: Decoder
    lm_head: Any  # ours, or what PEFT has put in its place
    base_model_prefix = "model"
    supports_activation_checkpointing = supports_gradient_checkpointing = True

    def __init__(self, decoder: Decoder, precision: ops.Precision | None) -> None:
        super().__init__(config_of(decoder))
        object.__setattr__(self, "decoder", decoder)  # as a submodule, it would change every parameter's name
        set_members(self, members_of(decoder))  # the same dicts, so a module that PEFT replaces is replaced in both
        self.precision = precision
        self.training = decoder.training
        self.generation_config = generation_config_of(decoder, self.config)
        self._tied_weights_keys = {HEAD: TABLE} if decoder.spec.tied else {}
        self._keys_to_ignore_on_save = list(self._tied_weights_keys)
        self._no_split_modules = [type(decoder.model.layers[0]).__name__]
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> Any:
        for name in ("output_hidden_states", "output_router_logits", "return_dict"):
            if kwargs.get(name) is None:
                kwargs[name] = getattr(self.config, name, None)
        loss_options = {name: kwargs.pop(name, None) for name in ("num_items_in_batch", "shift_labels")}
        with arithmetic(self.decoder, self.precision):
            inputs = input_ids, attention_mask, position_ids, past_key_values, inputs_embeds, use_cache
            trunk, routing = run_trunk(self.decoder, *inputs, **kwargs)
            kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            logits = self.decoder.logits_of(trunk.last_hidden_state[:, kept])

        loss = aux_loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.decoder.spec.vocab_size, **loss_options)
        if routing:
            length = trunk.last_hidden_state.shape[1]
            real = torch.ones_like(trunk.last_hidden_state[..., 0]) if attention_mask is None else attention_mask
            aux_loss = balancing_loss(routing, real[:, -length:].flatten() != 0)
        if loss is not None and aux_loss is not None:
            loss = loss + getattr(self.config, "router_aux_loss_coef", 0.0) * aux_loss
        rest = {name: value for name, value in trunk.items() if name != "last_hidden_state"}
        output = MoeCausalLMOutputWithPast(loss=loss, aux_loss=aux_loss, logits=logits, **rest)
        return output.to_tuple() if kwargs["return_dict"] is False else output

    @property
    def base_model(self) -> Backbone:
        return Backbone(self.decoder, self.precision)

    @property
    def dtype(self) -> torch.dtype:
        return self.decoder.dtype

    @torch.no_grad()
    def generate(
        self, inputs: Tensor | None = None, generation_config: GenerationConfig | None = None, **kwargs: Any
    ) -> Any:
        """On our engine. For what that cannot do, such as beams, it says so and runs transformers' loop."""
        config = copy.deepcopy(self.generation_config)
        if generation_config is not None:
            config.update(**{name: value for name, value in generation_config.to_dict().items() if value is not None})
        others = config.update(**kwargs)  # the arguments that are no settings
        others.pop("tokenizer", None)  # which only stop_strings need
        input_ids = others.pop("input_ids", inputs)
        mask, criteria, streamer = (
            others.pop(name, None) for name in ("attention_mask", "stopping_criteria", "streamer")
        )

        beyond = ["no input_ids"] if input_ids is None else generating.beyond_the_engine(config, others)
        if getattr(self.prepare_inputs_for_generation, "__self__", None) is not self:  # as PEFT's soft prompts have it
            beyond.append("a replaced prepare_inputs_for_generation")
        mix = mixing.mix_of(self.decoder)
        if mix is None and mixing.adapter_names(self.decoder):
            beyond.append("adapter_names with more than plain LoRA")
        if beyond:
            message = f"generate runs transformers' loop, with no cache, because of {', '.join(beyond)}. That is slow."
            notice_once(self.decoder, message, logging.WARNING)
            return super().generate(inputs, generation_config, **kwargs | {"use_cache": False})
        with arithmetic(self.decoder, self.precision):
            sequences = generating.generate(self.decoder, input_ids, mask, config, criteria or (), streamer, mix)
        return GenerateDecoderOnlyOutput(sequences=sequences) if config.return_dict_in_generate else sequences

    # Weights

    def init_weights(self) -> None:
        """They are loaded already."""

    def tie_weights(self, *arguments: Any, **options: Any) -> None:
        if self.decoder.spec.tied:
            self.decoder.tie_weights()

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def get_output_embeddings(self) -> nn.Module:
        """TRL reads the head's `weight`, so a packed head is given as a frozen dense copy."""
        head = self.lm_head
        if isinstance(head, Linear) and head.adapter() is not None:
            raise ValueError("TRL and transformers would miss the adapter on lm_head: leave it out of LoRA's targets")
        matrix = head.matrix() if isinstance(head, Linear) else None
        if not isinstance(matrix, ops.Packed):
            return head
        if "dense head" not in self.decoder.kept:
            dense = self.decoder.kept["dense head"] = Linear(head.in_features, head.out_features, False, device="meta")
            dense.weight = nn.Parameter(matrix.unpack(self.dtype), requires_grad=False)
        return self.decoder.kept["dense head"]

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *arguments: Any, **options: Any) -> nn.Module:
        decoder = self.decoder
        head = self.lm_head
        if not all(isinstance(getattr(module, "weight", None), Tensor) for module in (head, self.model.embed_tokens)):
            raise ValueError("a packed embedding cannot be resized: load the model unquantised")
        table = super().resize_token_embeddings(new_num_tokens, *arguments, **options)
        size = table.num_embeddings
        head.weight = self.lm_head.weight  # transformers has put a plain nn.Linear in the place of ours
        head.out_features = size
        self.lm_head = head
        decoder.spec = replace(decoder.spec, vocab_size=size)
        config = decoder.origin.config and {**decoder.origin.config, "vocab_size": size}
        grown = (TABLE,) if decoder.spec.tied else (TABLE, HEAD)  # an adapter must now be saved with these
        whole = tuple(dict.fromkeys((*decoder.origin.adapter_tensors, *grown)))
        decoder.origin = replace(decoder.origin, config=config, adapter_tensors=whole)
        return table

    def save_pretrained(self, save_directory: str | Path, is_main_process: bool = True, **options: Any) -> None:
        """What `fakmodels.save` writes, without a tokenizer. With an adapter of ours, it writes that alone."""
        if options.get("push_to_hub"):
            raise ValueError("save the model first, and then upload its folder")
        if not is_main_process:
            return
        if has_adapter(self.decoder):
            save_adapter(self.decoder, save_directory)
            # Trainer reads an adapter back only for PEFT's models. For any other, it looks for this file.
            if re.fullmatch(r"checkpoint-\d+", Path(save_directory).name):
                write_tensors(Path(save_directory) / SINGLE, self._trainable())
            return
        model = self.decoder.variant(lambda module: module)
        model.origin = origin_to_save(self, model.origin)
        if options.get("state_dict") is not None:  # as gathered from shards
            model.load_state_dict(options["state_dict"], assign=True)
        save(model, save_directory)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """`Trainer` resumes from a saved file, which may hold each expert's matrices apart."""
        tensors = dict(state_dict)
        for path, module, name in named_matrices(self.decoder):
            parts = module.expert_tensors(path, name)
            if parts and all(part in tensors for part in parts):
                tensors[f"{path}.{name}"] = torch.cat(list(map(tensors.pop, parts))).view(module.matrix(name).shape)
        result = self.decoder.load_state_dict(tensors, strict, assign)
        if has_adapter(self.decoder) and self._trainable().keys() <= tensors.keys():
            result.missing_keys.clear()  # the frozen base, which Trainer would list in a warning
        return result

    def _trainable(self) -> dict[str, Tensor]:
        return {name: each.detach() for name, each in self.named_parameters() if each.requires_grad}

    # Modes

    def train(self, mode: bool = True) -> Self:
        self.training = self.decoder.train(mode).training
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The decoder's own keeps the head tied."""
        self.decoder._apply(fn, recurse)  # noqa: SLF001
        return self

    def _replicate_for_data_parallel(self) -> Self:
        """Trainer's default on several GPUs. Each replica would run the first GPU's weights."""
        raise ValueError(
            "a model of fakmodels cannot run under nn.DataParallel: start the script with `accelerate launch`, "
            "or keep to one GPU with CUDA_VISIBLE_DEVICES=0"
        )

    def _set_gradient_checkpointing(self, enable: bool = True, *arguments: Any, **options: Any) -> None:
        self.decoder.checkpoint_activations(enable)

    @property
    def is_activation_checkpointing(self) -> bool:
        return self.decoder.model.checkpointing

    is_gradient_checkpointing = is_activation_checkpointing

    def enable_input_require_grads(self) -> None:
        """Our checkpointing needs no such hook, which would keep steps from being replayed."""

    def disable_input_require_grads(self) -> None:
        """There is no hook to remove."""
