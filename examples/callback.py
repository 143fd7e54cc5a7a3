"""A callback that reads a full gradient, keeps state across resumes, and stops the run."""

from typing import Any

import torch
from torch import nn

import dstrain


class StopWhenFlat(dstrain.Callback):
    def __init__(self) -> None:
        self.flat_steps = 0

    def on_backward(self, progress: dstrain.Progress) -> None:
        is_flat = progress.gradient("weight").norm() < 1e-3
        self.flat_steps = self.flat_steps + 1 if is_flat else 0
        if self.flat_steps == 3:
            progress.stop_requested = True

    def state_dict(self) -> dict[str, Any]:
        return {"flat_steps": self.flat_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.flat_steps = state["flat_steps"]


torch.manual_seed(0)
x = torch.randn(256, 3)
y = x @ torch.tensor([[1.0], [-2.0], [0.5]])
config = dstrain.RunConfig(optim="sgd", learning_rate=0.1, max_steps=10_000, precision="fp32")
dstrain.Trainer(
    nn.Linear(3, 1), nn.MSELoss(), (x, y), config=config, callbacks=[StopWhenFlat()]
).train()
