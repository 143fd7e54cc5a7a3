"""A GAN that learns a cloud of points around (2, -1): two models, updated in turn."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dstrain


class Adversarial(dstrain.Task):
    def train_step(
        self, model: nn.ModuleDict, batch: list[Tensor], context: dstrain.Context
    ) -> Tensor:
        real, noise = batch
        fake_scores = model["critic"](model["generator"](noise))
        if context.phase == "generator":
            return F.softplus(-fake_scores).mean()
        return (F.softplus(fake_scores) + F.softplus(-model["critic"](real))).mean()

    def predict_step(self, model: nn.ModuleDict, batch: Tensor, context: dstrain.Context) -> Tensor:
        return model["generator"](batch)


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs))


torch.manual_seed(0)
# The noise is part of the data, so that it does not depend on the number of ranks.
points, noise = torch.randn(4096, 2) * 0.5 + torch.tensor([2.0, -1.0]), torch.randn(4096, 2)
config = dstrain.RunConfig(
    global_batch_size=64,
    num_train_epochs=20,
    learning_rate=1e-2,
    adam_beta1=0.5,
    ema_decay=0.99,
    precision="fp32",  # in bf16, these small networks settle less close to the cloud
)
models = {"critic": network(1), "generator": network(2)}
trainer = dstrain.Trainer(models, Adversarial(), (points, noise), config=config)
trainer.train()
centre = trainer.predict(noise).mean(0)
if trainer.world.rank == 0:
    print(f"The generated points centre on {centre[0]:.2f}, {centre[1]:.2f}")
