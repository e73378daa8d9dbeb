"""Reading activations with hooks: what SmolLM2 would say if it stopped after each layer."""

import torch

import fakmodels

model = fakmodels.load("smollm2-135m")
tokenizer = fakmodels.load_tokenizer("smollm2-135m")
last_states = []
for layer in model.model.layers:
    layer.register_forward_hook(lambda module, inputs, output: last_states.append(output[0, -1]))

with torch.no_grad():
    model(torch.tensor([tokenizer.encode("The capital of France is")], device=model.device))
    guesses = model.lm_head(model.model.norm(torch.stack(last_states))).argmax(dim=1)
for number, guess in enumerate(guesses.tolist(), 1):
    print(f"after layer {number}: {tokenizer.decode([guess])!r}")
