"""A new family in one file, from outside the package: Mistral, checked against transformers.

The package has a Mistral of its own. A program's class takes precedence, and a notice says so.
"""

import tempfile

import torch
import transformers

import fakmodels
from fakmodels.spec import FFNSpec, LayerSpec, NormSpec, Spec


class Mistral(fakmodels.Family):
    model_types = ("mistral",)  # from here on, `load` and `build` use this class for them

    @classmethod
    def read_config(cls, config: fakmodels.Config) -> Spec:
        config.defaults = {"sliding_window": 4096, "rope_theta": 1e4, "rms_norm_eps": 1e-6, "hidden_act": "silu"}
        attention = config.attention(window=config.size("sliding_window", None))
        ffn = FFNSpec(inner=config.size("intermediate_size"), activation=config.activation("hidden_act"))
        norm = NormSpec(eps=config.get("rms_norm_eps", float), round_first=True)
        return config.spec([LayerSpec(attention=attention, ffn=ffn)] * config.layer_count(), norm)


sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 8}
reference = transformers.MistralForCausalLM(
    transformers.MistralConfig(sliding_window=5, initializer_range=0.2, **sizes)
)
with tempfile.TemporaryDirectory() as folder:
    reference.save_pretrained(folder)
    model = fakmodels.load(folder, device="cpu")
    ids = torch.randint(99, (1, 20))
    print(f"{type(model).__name__} agrees:", torch.allclose(model(ids), reference(ids).logits, atol=1e-4))
