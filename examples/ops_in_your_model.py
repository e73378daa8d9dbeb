"""The ops inside a model of one's own: a one-layer network that learns to repeat the token before the last."""

import torch
from torch import nn

from fakmodels import ops

VOCABULARY, WIDTH, HEADS = 16, 32, 2


class Echo(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(VOCABULARY, WIDTH))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)  # torch's layers and the ops mix freely
        self.sinks = nn.Parameter(torch.zeros(HEADS))
        self.gate, self.up, self.down = (nn.Parameter(torch.randn(WIDTH, WIDTH) / 8) for _ in range(3))
        self.rope = ops.Rope(WIDTH // HEADS)

    def forward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = ops.embedding(ids, self.table)
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)  # [batch, heads, length, dim] each
        table = self.rope.table(torch.arange(ids.shape[1])[None])
        x = ops.attention(ops.rope(q, *table), ops.rope(k, *table), v, sinks=self.sinks, window=4)
        x = ops.gated_ffn(x.transpose(1, 2).flatten(2), self.gate, self.up, self.down, activation="gelu_tanh")
        return ops.linear_cross_entropy(x, self.table, labels)


torch.manual_seed(0)
model = Echo()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(201):
    ids = torch.randint(VOCABULARY, (16, 12))
    loss = model(ids, nn.functional.pad(ids[:, :-1], (1, 0), value=-100))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.3f}")
