"""A training loop of one's own: teach SmolLM2 one answer with LoRA, and save the adapter to the given folder."""

import sys

import torch

import fakmodels

torch.manual_seed(0)
model = fakmodels.load("smollm2-135m")
tokenizer = fakmodels.load_tokenizer("smollm2-135m")
fakmodels.add_lora(model, rank=4)

question = [{"role": "user", "content": "What is the password?"}]
prompt = tokenizer.encode_chat(question)
answer = [*tokenizer.encode("Seven green teapots.", add_special_tokens=False), tokenizer.eos_id]
ids = torch.tensor([prompt + answer], device=model.device)
labels = torch.tensor([[-100] * len(prompt) + answer], device=model.device)

optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=3e-3)
for _ in range(12):
    model(ids, labels=labels).backward()
    optimizer.step()
    optimizer.zero_grad()

print(fakmodels.chat(model, tokenizer, question, max_new_tokens=20))
fakmodels.save_adapter(model, sys.argv[1] if len(sys.argv) > 1 else "runs/password")
