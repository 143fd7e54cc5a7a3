"""The user's data sets, evaluation and prediction."""

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch.utils import data

import dstrain
from dstrain import UserError
from tests.rig.modules import At, X, Y, network, outcome, plain, trainer
from tests.rig.runs import DDP1, DDP2, DDP3, ZERO3, assert_same, on


class Stream(data.IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class AUROCOfLogits(torchmetrics.classification.MulticlassAUROC):
    """Its state lists batches. Left to itself, it guesses of each whether it holds logits."""

    def update(self, logits, target):
        super().update(logits.softmax(1), target)


class Noisy(data.Dataset):
    def __len__(self):
        return 23

    def __getitem__(self, index):
        return X[index] + torch.randn(5), Y[index]


@pytest.mark.parametrize(
    "length", [{"max_steps": 6}, {"max_steps": None, "num_train_epochs": 2}], ids=str
)
def test_an_iterable_gives_the_same_steps_and_resumes(script, tmp_path, length):
    options = {"output_dir": tmp_path / "out", **length}
    script(
        DDP2,
        lambda o: trainer(o, data=Stream(), callbacks=[At(2, interruption="x")]).train(),
        **options,
    )
    assert_same(
        script(DDP3, lambda o: outcome(trainer(o, data=Stream())), **options), plain(steps=6)
    )


def test_random_augmentation_is_the_same_on_any_layout_and_in_workers(script):
    def train(options):
        return outcome(trainer(options, data=Noisy()))

    alone = script(DDP1, train, shuffle=True)
    assert_same(script(DDP2, train, shuffle=True, dataloader_num_workers=1), alone)
    assert alone.losses != pytest.approx(script(DDP1, train, shuffle=True, seed=1).losses)


def test_a_collate_function_and_loader_options_for_each_split(script):
    rows = [{"x": x.tolist(), "y": int(y)} for x, y in zip(X, Y, strict=True)]

    def collate(rows, factor=1):
        return factor * torch.tensor([row["x"] for row in rows]), torch.tensor(
            [row["y"] for row in rows]
        )

    def train(options):
        own = {
            "blank": {
                "collate_fn": lambda rows: collate(rows, 0),
                "batch_size": 3,
                "num_workers": 1,
            }
        }
        made = trainer(
            options,
            data=rows,
            tests={"same": rows, "blank": rows},
            collate_fn=collate,
            loader_options=own,
        )
        return outcome(made), made.evaluate(), made.cpu_model()

    actual, scores, model = script(DDP2, train)
    assert_same(actual, plain())
    wanted = {
        "eval_same_loss": F.cross_entropy(model(X), Y).item(),
        "eval_blank_loss": F.cross_entropy(model(0 * X), Y).item(),
    }
    assert scores == pytest.approx(wanted, abs=1e-5)


def test_named_training_splits_take_turns_and_a_task_sees_where_it_is(script, tmp_path):
    def train(options, *callbacks):
        class Recording(dstrain.Task):
            def train_step(self, model, batch, context):
                seen.append((context.step, context.epoch, context.split))
                return F.cross_entropy(model(batch[0]), batch[1])

        seen, splits = [], {"few": (X[:4], Y[:4]), "many": (X[4:], Y[4:])}
        made = trainer(options, loss=Recording(), data=splits, callbacks=callbacks)
        return made.train() if callbacks else (outcome(made), seen)

    options = {"output_dir": tmp_path / "out", "max_steps": None, "num_train_epochs": 2}
    script(DDP2, lambda o: train(o, At(2, interruption="x")), **options)
    actual, seen = script(DDP2, train, **options)
    assert seen == [(3, 0, "many"), (4, 1, "few"), (5, 1, "many"), (6, 1, "many")]
    batches = list(zip(X.split([4, 10, 9]), Y.split([4, 10, 9]), strict=True))
    assert_same(actual, plain(batches=batches, steps=6))


def test_data_is_made_once_while_the_other_ranks_wait(script, tmp_path):
    def make():
        if not (tmp_path / "made").exists():
            with (tmp_path / "made").open("a") as file:
                file.write(f"by {dstrain.World().rank}")
        return X, Y

    assert_same(script(DDP3, lambda o: outcome(trainer(o, data=make))), plain())
    assert (tmp_path / "made").read_text() == "by 0"


def test_a_ready_loader_keeps_its_batches_and_says_what_it_costs(script):
    def train(options):
        loader = data.DataLoader(
            data.TensorDataset(X, Y), 10, sampler=range(22, -1, -1), drop_last=True
        )
        return outcome(trainer(options, data=loader))

    batches = list(zip(X.flip(0).split(10), Y.flip(0).split(10), strict=True))[:2]
    assert_same(script(DDP2, train, global_batch_size=None, shuffle=True), plain(batches=batches))
    assert script.output.count("train is a ready DataLoader") == 1
    with pytest.raises(UserError, match="another size is given too"):
        script(DDP2, train, global_batch_size=4)


def test_a_distributed_sampler_repeats_no_example(script):
    def train(options):
        rows = data.TensorDataset(X, Y)
        loader = data.DataLoader(rows, 5, sampler=data.DistributedSampler(rows, shuffle=False))
        return outcome(trainer(options, data=loader))

    assert_same(script(DDP2, train, global_batch_size=None), plain())
    assert "their number changes what is learnt" in script.output


@on(DDP3, ZERO3)
def test_evaluation_and_prediction_need_no_training_set(script, layout, tmp_path):
    def score(options):
        metrics = {
            "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
            "auroc": AUROCOfLogits(num_classes=3),
            "hits": lambda output, target: (output.argmax(1) == target).float().mean(),
        }
        made = trainer(options, data=None, tests=(X, Y), metrics=metrics)
        return made.evaluate(), made.evaluate(Stream()), made.predict((X, Y)), made.predict(X[:1])

    scores, streamed, outputs, one = script(layout, score, per_device_eval_batch_size=2)
    logits, functions = network()(X).detach(), torchmetrics.functional
    wanted = {
        "eval_loss": F.cross_entropy(logits, Y).item(),
        "eval_f1": functions.f1_score(
            logits, Y, "multiclass", num_classes=3, average="macro"
        ).item(),
        "eval_auroc": functions.auroc(logits, Y, "multiclass", num_classes=3).item(),
        "eval_hits": (logits.argmax(1) == Y).float().mean().item(),
    }
    assert scores == streamed == pytest.approx(wanted, abs=1e-6)
    torch.testing.assert_close((outputs, one), (logits, logits[:1]))
    torch.testing.assert_close(script.results[-1][2], logits)
    assert not (tmp_path / "run0").exists()


def test_a_tasks_own_steps_metrics_and_weight(script):
    class Own(dstrain.Task):
        def train_step(self, model, batch, context):
            x, y = batch
            return {"loss": F.cross_entropy(model(x), y, ignore_index=0), "label": y.float().mean()}

        def evaluate_step(self, model, batch, context):
            x, y = batch
            return {"first_of_twos": (x[y == 2, 0].sum(), (y == 2).sum())}

        def predict_step(self, model, batch, context):
            return {"class": model(batch).argmax(1), "note": [f"{row[0]:.2f}" for row in batch]}

        def weight(self, batch):
            return batch[1].count_nonzero() if isinstance(batch, list) else None

    def train(options):
        made = trainer(options, loss=Own(), tests=(X, Y))
        return outcome(made), made.train(), made.predict(X), made.cpu_model()

    actual, result, outputs, model = script(DDP2, train, per_device_train_batch_size=3)
    assert_same(actual, plain(loss=torch.nn.CrossEntropyLoss(ignore_index=0)))
    assert result.epochs[0]["label"] == pytest.approx(Y.float().mean().item())
    assert result.metrics["eval_first_of_twos"] == pytest.approx(X[Y == 2, 0].mean().item())
    assert outputs["class"].tolist() == model(X).argmax(1).tolist()
    assert outputs["note"] == [f"{value:.2f}" for value in X[:, 0]]


def test_a_cap_on_evaluation_is_in_global_batches(script):
    def train(options):
        made = trainer(options, tests=(X, Y))
        return made.train().metrics["eval_loss"], made.cpu_model()

    loss, model = script(DDP3, train, max_eval_batches=1)
    assert loss == pytest.approx(F.cross_entropy(model(X[:10]), Y[:10]).item(), abs=1e-5)
