"""The reference model, from which DPO and GRPO measure how far the policy has moved."""

from torch import nn

from ...decoder import Decoder
from ...layers.lora import LoRA


def frozen_reference(model: Decoder) -> Decoder:
    """The model as it is now. Only the weights that will be trained are copied, and a new adapter is left out."""
    reference = model.variant(lambda module: None if isinstance(module, LoRA) and not module.b.any() else module)
    copies = {
        parameter: nn.Parameter(parameter.detach().clone(), requires_grad=False)
        for parameter in reference.parameters()
        if parameter.requires_grad
    }
    for module in reference.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, copies.get(parameter, parameter))
    return reference.eval()
