"""A new architecture from a config file alone: build it, teach it to count, save it and load it again."""

import tempfile
from pathlib import Path

import torch

import fakmodels

torch.manual_seed(0)
model = fakmodels.build(Path(__file__).with_name("parallel_geglu.toml"))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
ids = torch.arange(32)[None]
for _ in range(30):
    model(ids, labels=ids).backward()
    optimizer.step()
    optimizer.zero_grad()

with tempfile.TemporaryDirectory() as folder:
    fakmodels.save(model, folder)
    print(fakmodels.generate(fakmodels.load(folder), [[0, 1, 2]], max_new_tokens=5))
