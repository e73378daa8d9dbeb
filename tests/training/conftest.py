import pytest

from fakmodels.training.optimizer import AdamW


@pytest.fixture
def gradients(monkeypatch):
    """Those of each step, as the optimiser would apply them. No weight changes."""
    seen = []

    def step(self, lr, grad_scale):
        seen.append({name: each.grad * grad_scale for name, each in self.parameters.items()})
        self.steps_taken += 1

    monkeypatch.setattr(AdamW, "step", step)
    return seen
