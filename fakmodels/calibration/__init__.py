"""Quantising a model so as to keep what its layers give on some text, and measuring how far it has moved.

    used, held_back = split_texts(data, tokenizer, model.spec)
    name = "model.layers.5.mlp.down_proj.weight"
    packed = calibrate(model, used, {name: "q4_k"})
    copy.model.layers[5].mlp.down_proj.pack("weight", packed[name])
    print(divergence(model, copy, held_back))

The method is GPTQ's. The model runs on the texts one layer at a time, and xᵀx is summed over each matrix's inputs x.
The weights of the strongest inputs are rounded first, and the rest are adjusted to make up for the error. An expert
sees only the tokens that were routed to it. Beside the model and its quantised copy, this needs one hidden state for
each token, and about four float32 square matrices of the largest input width.
"""

from .layerwise import calibrate
from .measure import divergence
from .texts import split_texts

__all__ = ["calibrate", "divergence", "split_texts"]
