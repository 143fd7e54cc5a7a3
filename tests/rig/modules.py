"""A small classifier, its plain PyTorch loop, and running a user's script on a layout."""

import functools

import cloudpickle
import torch
from torch import nn

import dstrain
from tests.rig.oracle import Outcome
from tests.rig.runs import metrics

_random = torch.Generator().manual_seed(0)
X, Y = torch.randn(23, 5, generator=_random), torch.randint(3, (23,), generator=_random)
# Five steps over 23 examples cross an epoch's end, where a step has three.
OPTIONS = {
    "global_batch_size": 10,
    "max_steps": 5,
    "learning_rate": 0.01,
    "shuffle": False,
    "precision": "fp32",
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def trainer(
    options, model=None, loss=nn.functional.cross_entropy, data=(X, Y), tests=None, **arguments
):
    config = dstrain.RunConfig(**options)
    return dstrain.Trainer(model or network(), loss, data, tests, config=config, **arguments)


def outcome(trainer):
    lines = metrics(trainer.train().output_dir)
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    losses, norms = ([line[key] for line in lines] for key in ("loss", "grad_norm"))
    return Outcome(losses, norms, trainer.cpu_model().state_dict())


def plain(
    model=None,
    loss=nn.functional.cross_entropy,
    batches=None,
    optimizer=None,
    after_step=None,
    steps=5,
    rate=0.01,
):
    """By default AdamW, with a rate that falls linearly to 0, and clipping at 1."""
    model, result = model or network(), Outcome()
    batches = batches or list(zip(X.split(10), Y.split(10), strict=True))
    is_default = optimizer is None
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), weight_decay=0)
    for step in range(steps):
        if is_default:
            optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
        x, y = batches[step % len(batches)]
        model.zero_grad(set_to_none=step == 0)
        (value := loss(model(x), y)).backward()
        result.losses.append(value.item())
        result.grad_norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        if after_step:
            after_step(step + 1)
    result.weights = model.state_dict()
    return result


class At(dstrain.Callback):
    """Sets fields of the progress after one step, on the last rank alone."""

    def __init__(self, step, **fields):
        self.step, self.fields = step, fields

    def on_step(self, progress):
        world = dstrain.World()
        if progress.step == self.step and world.rank == world.size - 1:
            vars(progress).update(self.fields)


def call_pickled(call):
    return cloudpickle.dumps(cloudpickle.loads(call)())


class Echo(dstrain.Task):
    def train_step(self, model, batch, context):
        return nn.functional.mse_loss(model["decoder"](model["encoder"](batch)), batch)


def stored_pair(options, *callbacks):
    """The Trainer that made a fixture, so it must stay as it is."""
    models = {"encoder": network(), "decoder": nn.Linear(3, 5)}
    rows = torch.arange(115.0).view(23, 5) % 7 / 8
    decay = functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    own = {"scheduler": {"decoder": decay}, "scheduler_interval": "epoch", "callbacks": callbacks}
    return trainer(options, models, Echo(), {"a": rows[:4], "b": rows[4:]}, **own)
