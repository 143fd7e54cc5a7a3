"""Models, losses and optimizers: each matches a plain PyTorch loop on any layout."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import nn

import dstrain
from dstrain import UserError
from tests.rig import tiny
from tests.rig.modules import At, X, Y, network, outcome, plain, trainer
from tests.rig.runs import (
    DDP1,
    DDP2,
    DDP3,
    ZERO1,
    ZERO2,
    ZERO3,
    ZERO3_OFFLOAD,
    assert_same,
    metrics,
    on,
)


@on(DDP1, DDP2, DDP3, ZERO1, ZERO2, ZERO3, ZERO3_OFFLOAD)
def test_a_classifier_matches_a_plain_loop(script, layout, tmp_path):
    def train(options):
        return outcome(trainer(options, loss=nn.CrossEntropyLoss()))

    assert_same(script(layout, train, per_device_train_batch_size=2), expected := plain())
    torch.testing.assert_close(
        load_file(tmp_path / "run0/model.safetensors"), dict(expected.weights), atol=1e-5, rtol=0
    )


@pytest.mark.deepspeed
def test_it_resumes_across_layouts(script, tmp_path):
    for step, layout in enumerate((ZERO3, DDP3, ZERO1, ZERO2), start=1):
        stop = At(step, interruption="the test")
        result = script(
            layout,
            lambda o, stop=stop: trainer(o, callbacks=[stop]).train(),
            output_dir=tmp_path / "out",
        )
        assert (result.step, result.interruption) == (step, "the test")
    assert_same(script(DDP1, lambda o: outcome(trainer(o)), output_dir=tmp_path / "out"), plain())
    assert_same(script(ZERO3, lambda o: outcome(trainer(o)), output_dir=tmp_path / "out"), plain())
    assert "nothing to do" in script.output


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(weight=torch.tensor([0.1, 1.0, 5.0]), ignore_index=1),
        functools.partial(F.cross_entropy, ignore_index=0, label_smoothing=0.1),
        nn.CrossEntropyLoss(reduction="sum"),
    ],
    ids=["weighted", "ignoring", "summed"],
)
def test_a_mean_is_reweighted_by_what_it_is_a_mean_over(script, loss):
    """With one example in a micro-batch, some have nothing to be a mean over."""

    def train(options):
        return outcome(made := trainer(options, loss=loss)), made.evaluate((X, Y)), made.cpu_model()

    actual, scores, model = script(DDP2, train, per_device_train_batch_size=1)
    assert_same(actual, plain(loss=loss))
    assert scores == {"eval_loss": pytest.approx(loss(model(X), Y).item(), abs=1e-5)}


def test_mappings_and_doubles(script):
    rows = [{"features": x.double(), "label": y} for x, y in zip(X, Y, strict=True)]
    assert_same(script(DDP2, lambda o: outcome(trainer(o, data=rows))), plain())


@on(DDP2, ZERO3)
def test_a_hugging_face_model_brings_its_own_loss(script, layout, model, tmp_path):
    tokens = torch.randint(7, 101, (23, 9), generator=torch.Generator().manual_seed(0))
    labels = tokens.masked_fill(torch.arange(9) > torch.arange(23)[:, None] % 8 + 1, -100)
    rows = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, model)
    sgd = {"optim": "sgd", "lr_scheduler_type": "constant", "gradient_checkpointing": True}
    actual = script(layout, lambda o: outcome(trainer(o, load, None, rows)), **sgd)
    reference = load()
    expected = plain(
        reference,
        lambda output, y: F.cross_entropy(output.logits[:, :-1].mT, y[:, 1:]),
        list(zip(tokens.split(10), labels.split(10), strict=True)),
        torch.optim.SGD(reference.parameters(), 0.01),
    )
    assert_same(actual, expected)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run0")
    torch.testing.assert_close(exported.state_dict(), actual.weights)
    assert exported.config.hidden_size == tiny.llama_config().hidden_size


@on(ZERO3)
def test_a_function_builds_the_model_sharded_and_as_it_would_be_unsharded(script, layout):
    class Late(nn.Sequential):
        def __init__(self, through_data=False):
            super().__init__(*network())
            self.was_sharded = not self[0].weight.numel()
            nn.init.normal_(self[0].weight.data if through_data else self[0].weight, std=0.3)
            nn.init.zeros_(self[2].bias)

    def train(options):
        return outcome(made := trainer(options, Late)), made.model.was_sharded

    actual, was_sharded = script(layout, train)
    assert was_sharded
    assert_same(actual, plain(Late()))
    with pytest.raises(UserError, match="pass to self.apply"):
        script(layout, lambda options: trainer(options, lambda: Late(through_data=True)))


@on(DDP2, ZERO2, ZERO3)
def test_bf16_casts_the_batches(script, layout):
    def normed():
        return nn.Sequential(*network(), nn.BatchNorm1d(3))

    def train(options):
        made = trainer(options, normed(), tests=(X, Y))
        return outcome(made), made.predict(X)

    actual, outputs = script(layout, train, precision="bf16", sync_batchnorm=True, max_steps=2)
    assert actual.losses == pytest.approx(plain(normed(), steps=2).losses, rel=2**-6)
    assert script(layout, train, precision="bf16", max_steps=1)[1].isfinite().all()
    assert (outputs.shape, outputs.dtype) == ((23, 3), torch.float32)


def grouped(model):
    groups = [{"params": model[0].parameters(), "lr": 0.2}, {"params": model[2].parameters()}]
    return torch.optim.SGD(groups, lr=0.05, momentum=0.9)


@on(DDP2, ZERO2, ZERO3)
def test_the_users_optimizer_groups_and_scheduler_resume(script, layout, tmp_path):
    def cycle(optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.3, 0.1], total_steps=6)

    own = {"optimizer": grouped, "scheduler": cycle}
    options = {"output_dir": tmp_path / "out", "learning_rate": None}
    script(
        layout, lambda o: trainer(o, **own, callbacks=[At(2, interruption="x")]).train(), **options
    )
    actual = script(DDP1, lambda o: outcome(trainer(o, **own)), **options)
    scheduler = cycle(optimizer := grouped(model := network()))
    assert_same(actual, plain(model, optimizer=optimizer, after_step=lambda _: scheduler.step()))


@pytest.mark.parametrize("interval", ["epoch", None])
def test_a_scheduler_by_epoch_or_on_a_metric(script, tmp_path, interval):
    def halving(optimizer):
        if interval:
            return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.5, patience=0, threshold=0.9
        )

    own = {
        "optimizer": torch.optim.SGD,
        "scheduler": halving,
        "scheduler_interval": interval,
        "tests": (X, Y),
    }
    options = {"output_dir": tmp_path / "out", "max_steps": 8}
    script(
        DDP2, lambda o: trainer(o, **own, callbacks=[At(7, interruption="x")]).train(), **options
    )
    result = script(DDP2, lambda o: trainer(o, **own).train(), **options)
    assert result.metrics["learning_rate"] == (0.0025 if interval else 0.005)


def test_dstrains_schedule_scales_each_of_the_users_groups(script):
    actual = script(DDP2, lambda o: outcome(trainer(o, optimizer=grouped)), learning_rate=None)
    optimizer = grouped(model := network())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 5)
    assert_same(actual, plain(model, optimizer=optimizer, after_step=lambda _: scheduler.step()))


@pytest.mark.parametrize(("scaling", "rate"), [("linear", 0.0025), ("sqrt", 0.005)])
def test_the_rate_scales_with_the_batch_when_asked(script, scaling, rate):
    actual = script(
        DDP2, lambda o: outcome(trainer(o)), lr_reference_batch_size=40, lr_scaling=scaling
    )
    assert_same(actual, plain(rate=rate))


@on(DDP3, ZERO3)
def test_synced_batch_norm_is_that_of_the_whole_batch(script, layout):
    """The last step has one example for each rank, or none."""

    def normed():
        return nn.Sequential(nn.BatchNorm1d(5), *network())

    data = (X[:22], Y[:22])
    actual = script(layout, lambda o: outcome(trainer(o, normed(), data=data)), sync_batchnorm=True)
    assert_same(
        actual, plain(normed(), batches=list(zip(*(part.split(10) for part in data), strict=True)))
    )


@on(DDP2, ZERO2, ZERO3)
@pytest.mark.parametrize("name", ["experts", "branches"])
def test_weights_that_a_rank_leaves_unused(script, layout, name):
    """Each rank's half of a step takes another branch. Experts need no option."""

    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.add_module(name, nn.ModuleList([network(), network()]))

        def forward(self, x):
            branches = getattr(self, name)
            return torch.stack([branches[int(row[0] > 0)](row) for row in x])

    def build():
        torch.manual_seed(0)
        return nn.Sequential(Routed(), nn.Linear(3, 3))

    x = X[:20].clone()
    x[:, 0] = torch.tensor([-1.0, 1.0] * 2).repeat_interleave(5)
    options = {"ddp_find_unused_parameters": name != "experts"}
    actual = script(layout, lambda o: outcome(trainer(o, build(), data=(x, Y[:20]))), **options)
    assert_same(
        actual, plain(build(), batches=list(zip(x.split(10), Y[:20].split(10), strict=True)))
    )


@on(DDP2, ZERO2, ZERO3)
def test_the_average_is_evaluated_exported_and_resumed(script, layout, tmp_path):
    def train(options):
        return outcome(made := trainer(options, tests=(X, Y))), made.evaluate()

    options = {"output_dir": tmp_path / "out", "ema_decay": 0.7, "eval_steps": 1}
    script(
        DDP3,
        lambda o: trainer(o, tests=(X, Y), callbacks=[At(2, interruption="x")]).train(),
        **options,
    )
    actual, scores = script(layout, train, **options)
    model = network()
    average = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.7)
    )
    average.update_parameters(model)
    expected = plain(model, after_step=lambda _: average.update_parameters(model))
    expected.weights = dict(average.module.state_dict())
    assert_same(actual, expected)
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), expected.weights)
    assert scores["eval_loss"] == pytest.approx(F.cross_entropy(average(X), Y).item(), abs=1e-5)


@on(DDP2, ZERO1, ZERO2)
def test_two_models_take_turns_and_resume(script, layout, tmp_path):
    def pair():
        torch.manual_seed(1)
        return {"critic": nn.Linear(3, 1), "generator": network()}

    class Adversarial(dstrain.Task):
        def train_step(self, model, batch, context):
            fake = model["critic"](model["generator"](batch))
            if context.phase == "generator":
                return F.softplus(-fake).mean()
            return (F.softplus(fake) + F.softplus(-model["critic"](batch[:, :3]))).mean()

    own = {"critic": functools.partial(torch.optim.SGD, lr=0.1), "generator": torch.optim.Adam}
    options = {
        "output_dir": tmp_path / "out",
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "per_device_train_batch_size": 2,
    }

    def make(options, *callbacks):
        return trainer(options, pair(), Adversarial(), X, optimizer=own, callbacks=callbacks)

    script(layout, lambda o: make(o, At(2, interruption="x")).train(), **options)
    result = script(DDP3, lambda o: make(o).train(), **options)

    models, last = nn.ModuleDict(pair()), {}
    optimizers = {
        "critic": own["critic"](models.critic.parameters()),
        "generator": torch.optim.Adam(models.generator.parameters(), 0.01),
    }
    for batch in (X.split(10) * 2)[:5]:
        for phase, optimizer in optimizers.items():
            models.zero_grad()
            loss = Adversarial().train_step(models, batch, dstrain.Context(0, 0, "train", phase))
            loss.backward()
            optimizer.step()
            last[f"{phase}/loss"] = loss.item()
    assert {name: result.metrics[name] for name in last} == pytest.approx(last, abs=1e-5)
    torch.testing.assert_close(
        load_file(tmp_path / "out/model.safetensors"), dict(models.state_dict()), atol=1e-5, rtol=0
    )


@on(DDP2, ZERO3)
def test_a_masked_mean_over_nothing_adds_nothing(script, layout):
    class Masked(dstrain.Task):
        def train_step(self, model, batch, context):
            x, y = batch
            return (F.cross_entropy(model(x), y, reduction="none") * (y > 0)).sum() / (y > 0).sum()

        def weight(self, batch):
            return (batch[1] > 0).sum()

    actual = script(
        layout, lambda o: outcome(trainer(o, loss=Masked())), per_device_train_batch_size=1
    )
    assert_same(actual, plain(loss=nn.CrossEntropyLoss(ignore_index=0)))


def test_a_model_that_takes_the_batch_whole_gets_its_target(script):
    class Gather(nn.Sequential):
        def forward(self, batch):
            return F.cross_entropy(super().forward(batch[0]), batch[1])

    assert_same(script(DDP2, lambda o: outcome(trainer(o, Gather(*network()), None))), plain())


@on(DDP1, ZERO3)
def test_a_modules_operations_are_counted(script, layout):
    lines = metrics(script(layout, lambda options: trainer(options).train()).output_dir)
    each = [line["model_flops_per_second"] / line["examples_per_second"] for line in lines]
    assert each == pytest.approx([6 * (5 * 7 + 7 * 3)] * 5)
