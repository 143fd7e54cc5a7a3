"""The course of a Trainer's run: its length, results, callbacks, state and options."""

import contextlib
import functools
import json
import shutil
import weakref

import pytest
import torch
import torch.nn.functional as F

import dstrain
from dstrain import UserError
from tests.rig import oracle
from tests.rig.modules import At, X, Y, network, outcome, plain, stored_pair, trainer
from tests.rig.runs import (
    DDP1,
    DDP2,
    ROOT,
    ZERO1,
    ZERO2,
    ZERO2_OFFLOAD,
    ZERO3,
    ZERO3_OFFLOAD,
    assert_same,
    metrics,
    on,
)


@on(DDP2, ZERO3)
def test_training_again_goes_further_and_gives_each_epoch(script, layout):
    def train(options):
        made = trainer(options, tests=(X, Y))
        return made.train(), made.train(num_train_epochs=2), outcome(made)

    first, second, actual = script(layout, train, max_steps=2, lr_scheduler_type="constant")
    model = network()
    assert_same(
        actual,
        expected := plain(model, optimizer=torch.optim.Adam(model.parameters(), 0.01), steps=6),
    )
    assert (first.step, [row["step"] for row in second.epochs]) == (2, [3, 6])
    mean = (
        sum(loss * size for loss, size in zip(expected.losses[3:], (10, 10, 3), strict=True)) / 23
    )
    wanted = {"epoch": 2, "step": 6, "loss": mean, "eval_loss": F.cross_entropy(model(X), Y).item()}
    assert second.epochs[1] == pytest.approx(wanted, abs=1e-5)
    assert json.loads((second.output_dir / "epochs.json").read_text()) == second.epochs
    assert "\nepoch  step  loss" in script.output


@on(DDP2, ZERO3)
def test_the_best_model_comes_back_on_the_cpu(script, layout):
    class Peaking(dstrain.Task):
        def train_step(self, model, batch, context):
            loss = F.cross_entropy(model(batch[0]), batch[1])
            return {"loss": loss, "score": -abs(context.step - 2)}

    def train(options):
        made = trainer(options, loss=Peaking(), tests=(X, Y))
        return made.train(), made.cpu_model(best=True), made.predict(X)

    options = {"eval_steps": 1, "metric_for_best_model": "score", "lr_scheduler_type": "constant"}
    result, best, outputs = script(layout, train, load_best_model_at_end=True, **options)
    model = network()
    plain(model, optimizer=torch.optim.Adam(model.parameters(), 0.01), steps=2)
    assert result.best_history == [(1, -1), (2, 0)]
    torch.testing.assert_close(best.state_dict(), model.state_dict())
    torch.testing.assert_close(outputs, model(X).detach())


def test_the_hooks_come_in_order(script):
    def train(options):
        calls = []
        hooks = {
            name: lambda *_, name=name: calls.append(name[3:])
            for name in vars(dstrain.Callback)
            if name.startswith("on_")
        }
        trainer(
            options, tests=(X[:2], Y[:2]), callbacks=[type("All", (dstrain.Callback,), hooks)()]
        ).train()
        return calls

    assert script(DDP2, train, global_batch_size=23, max_steps=1) == [
        *("start", "epoch_start", "step_start", "backward_start", "backward", "log"),
        *("evaluate_start", "evaluate_batch_start", "evaluate_batch", "evaluate"),
        *("step", "epoch_end", "save_start", "save", "end"),
    ]
    assert script.results[0] == script.results[1]


def test_what_one_rank_asks_for_happens_on_all(script):
    callbacks = [At(1, save_requested=True), At(3, stop_requested=True)]
    result = script(DDP2, lambda o: trainer(o, callbacks=callbacks).train())
    assert script.results == [result, result]
    assert sorted(path.name for path in result.output_dir.glob("checkpoint-*")) == [
        "checkpoint-1",
        "checkpoint-3",
    ]


def test_a_callbacks_state_is_checkpointed_by_name(script, tmp_path):
    class Counting(dstrain.Callback):
        def __init__(self, name, size):
            self.name, self.size, self.count = name, size, torch.zeros(1)

        def on_step(self, progress):
            self.count += self.size

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    def train(options, *callbacks):
        trainer(options, callbacks=callbacks).train()
        return [int(callback.count) for callback in callbacks[:2]]

    out = {"output_dir": tmp_path / "out"}
    script(
        DDP2,
        lambda o: train(o, Counting("a", 1), Counting("b", 10), At(2, interruption="x")),
        **out,
    )
    assert script(DDP2, lambda o: train(o, Counting("b", 10), Counting("a", 1)), **out) == [50, 5]


def test_a_states_keys_come_back_as_they_were(script):
    state = {"seen": {2: 1, 10: {None: "x", "2": 0.5}}}

    class Counting(dstrain.Callback):
        def state_dict(self):
            return state

        def load_state_dict(self, state):
            self.loaded = state

    def train(options):
        first = trainer(options, callbacks=[Counting(), At(2, interruption="x")])
        first.train()
        second = trainer(options, callbacks=[callback := Counting()])
        second.load_state_dict(first.state_dict())
        second.train()
        return callback.loaded

    assert script(DDP1, train) == state


@on(DDP2, ZERO1, ZERO2, ZERO3, ZERO2_OFFLOAD, ZERO3_OFFLOAD)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_callback_reads_full_weights_and_gradients(script, layout, precision):
    model = network()
    F.cross_entropy(model(X[:10]), Y[:10]).backward()
    names = dict(model.named_parameters()).keys()

    class Reading(dstrain.Callback):
        def on_backward(self, progress):
            self.seen = {
                name: (progress.parameter(name), progress.gradient(name)) for name in names
            }

    def train(options):
        trainer(options, callbacks=[reading := Reading()]).train()
        return reading.seen

    script(layout, train, max_steps=1, per_device_train_batch_size=2, precision=precision)
    wanted = {name: (one.detach(), one.grad) for name, one in model.named_parameters()}
    for seen in script.results:
        torch.testing.assert_close(
            seen, wanted, atol=1e-6 if precision == "fp32" else 2**-8, rtol=0
        )


@on(DDP2, ZERO3)
@pytest.mark.parametrize("method", ["state_dict", "to_bytes"])
def test_the_state_goes_to_another_trainer_on_another_layout(script, layout, method):
    def begin(options):
        made = trainer(options, callbacks=[At(2, interruption="x")])
        made.train()
        return getattr(made, method)()

    state = script(layout, begin, freeze="0.bias")

    def finish(options):
        model = network()
        torch.nn.init.zeros_(model[0].bias)
        (made := trainer(options, model)).load_state_dict(state)
        return made.train(), made.cpu_model(best=False).state_dict()

    result, weights = script(DDP1, finish, freeze="0.bias")
    (model := network())[0].bias.requires_grad_(False)
    expected = plain(model)
    assert [line["loss"] for line in metrics(result.output_dir)] == pytest.approx(
        expected.losses[2:], abs=1e-5
    )
    torch.testing.assert_close(weights, expected.weights)
    assert not list(result.output_dir.glob(".restored*"))


@on(DDP2, ZERO2, ZERO3)
def test_closing_frees_the_optimizer_and_can_be_repeated(script, layout):
    def train(options):
        optimizers = []

        def make(model):
            optimizers.append(weakref.ref(optimizer := torch.optim.Adam(model.parameters())))
            return optimizer

        with trainer(options, optimizer=make) as made:
            made.train()
            kept = made.model
        made.close()
        with pytest.raises(UserError, match="is closed"):
            made.train()
        return optimizers[0]() is None, type(kept)

    assert script(layout, train, learning_rate=None) == (True, torch.nn.Sequential)


def test_a_fast_dev_run_keeps_nothing(script, tmp_path):
    result = script(DDP2, lambda o: trainer(o, tests=(X, Y)).train(), fast_dev_run=True)
    assert result.step == 1
    assert "eval_loss" in result.metrics
    assert not list(tmp_path.iterdir())


def test_a_random_seed_is_shared_and_kept(script, tmp_path):
    def train(options):
        folder = trainer(options, callbacks=[At(2, interruption="x")]).train().output_dir
        return json.loads((folder / "run.json").read_text())["options"]["seed"]

    seed = script(DDP2, train, random_seed=True, output_dir=tmp_path / "out")
    assert script(DDP2, train, random_seed=True, output_dir=tmp_path / "out") == seed
    assert script(DDP2, train, random_seed=True) != seed

    def drawn(options):
        return (
            trainer(options, data=lambda: (made.append(torch.rand(1).item()), (X, Y))[1]) and made
        )

    made = []
    assert script(DDP2, drawn, random_seed=True) == script.results[1]


@on(DDP2, ZERO3)
def test_diagnostics_change_nothing(script, layout, tmp_path):
    def train(options):
        class Looking(dstrain.Callback):
            def on_backward(self, progress):
                seen.append(torch.are_deterministic_algorithms_enabled())

        seen = []
        return outcome(trainer(options, callbacks=[Looking()])), set(seen) == {True}

    options = {
        "model_summary": True,
        "histogram_steps": 2,
        "phase_timers": True,
        "deterministic": True,
    }
    actual, was_deterministic = script(layout, train, torch_empty_cache_steps=3, **options)
    assert_same(actual, plain())
    assert was_deterministic
    assert "0      Linear      42          42\n" in script.output
    assert metrics(tmp_path / "run0")[-1]["seconds/forward_backward"] > 0
    lines = oracle.read_rows(tmp_path / "run0/histograms.jsonl")
    assert [line["step"] for line in lines] == [2, 4]
    assert [sum(lines[0][kind]["0.weight"]["counts"]) for kind in ("weights", "gradients")] == [
        35,
        35,
    ]


def test_an_edited_model_or_other_data_is_another_run(script, tmp_path):
    def folder_of(options, **changes):
        with contextlib.chdir(tmp_path):
            return trainer(options, **changes).train().output_dir

    first = script(DDP1, folder_of, output_dir=None)
    assert script(DDP2, folder_of, output_dir=None) == first
    assert (
        script(DDP1, lambda o: folder_of(o, loss=torch.nn.MultiMarginLoss()), output_dir=None)
        != first
    )
    losses = [torch.nn.CrossEntropyLoss(label_smoothing=share) for share in (0.1, 0.2)]
    assert (
        len(
            {
                script(DDP1, functools.partial(folder_of, loss=one), output_dir=None)
                for one in losses
            }
        )
        == 2
    )
    with pytest.raises(UserError, match="gives other examples"):
        script(DDP1, lambda o: folder_of(o, data=(X + 1, Y)), output_dir=tmp_path / first)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"data": []}, {}, "train is empty"),
        ({"data": iter([])}, {}, "train is empty in epoch 1"),
        ({"data": "rows.csv"}, {}, "not a data set"),
        ({"data": None}, {}, "nothing to train on"),
        ({"loss": torch.nn.CrossEntropyLoss(reduction="none")}, {}, r"shape \(5,\), not a scalar"),
        ({"loss": torch.nn.CrossEntropyLoss}, {}, r"write CrossEntropyLoss\(\)"),
        ({"loss": lambda *_: torch.ones(())}, {}, "does not depend on any trained weight"),
        (
            {"tests": (X, Y)},
            {"metric_for_best_model": "lost"},
            "eval_lost never appears.*eval_loss",
        ),
        ({"optimizer": lambda model: None}, {}, "learning_rate has no effect"),
        ({"loader_options": {"train": {"num_worker": 1}}}, {}, "did you mean num_workers"),
        ({"loader_options": {"trian": {}}}, {}, "did you mean train"),
        (
            {"callbacks": [type("C", (dstrain.Callback,), {"on_step_end": print})()]},
            {},
            "on_step_end is never called",
        ),
        ({}, {"use_peft": True}, "no use for use_peft"),
        ({}, {"eval_steps": 2}, "eval_data"),
        ({}, {"sync_batchnorm": True}, "no BatchNorm"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_end_every_rank(script, arguments, options, message):
    with pytest.raises(UserError, match=message):
        script(DDP2, lambda o: trainer(o, **arguments).train(), **options)


def test_a_script_that_goes_further_can_be_run_again(script, tmp_path):
    def train(options, *callbacks):
        made = trainer(options, callbacks=callbacks)
        return made.evaluate((X, Y)) and [made.train().step, made.train(max_steps=9).step]

    out = {"output_dir": tmp_path / "out"}
    assert script(DDP2, lambda o: train(o, At(7, interruption="x")), **out) == [5, 7]
    assert script(DDP2, train, **out) == [7, 9]
    assert script(DDP2, train, **out) == [9, 9]


@on(DDP2, ZERO2)
def test_going_back_to_the_first_state_forgets_the_optimizers(script, layout):
    def train(options):
        start = (made := trainer(options)).state_dict()
        made.train()
        made.load_state_dict(start)
        return outcome(made)

    assert_same(script(layout, train), plain())


def test_a_trainer_without_training_data_scores_a_trained_folder(script, tmp_path):
    out = {"output_dir": tmp_path / "out"}
    result = script(DDP2, lambda o: trainer(o, tests=(X, Y)).train(), **out)
    scores = script(DDP1, lambda o: trainer(o, data=None).evaluate((X, Y)), **out)
    assert scores["eval_loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-6)


def test_the_scripts_random_numbers_and_frozen_statistics_are_left_alone(script):
    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.rnn = (
                torch.nn.BatchNorm1d(5).eval(),
                torch.nn.GRU(5, 3, batch_first=True),
            )

        def forward(self, x):
            return self.rnn(self.norm(x)[:, None])[0][:, 0]

    class Nested(dstrain.Callback):
        def on_evaluate(self, progress, metrics):
            self.seen = self.trainer.evaluate((X, Y)) == metrics

    def train(options):
        model, nested, state = Recurrent(), Nested(), torch.get_rng_state()
        nested.trainer = trainer(options, model, tests=(X, Y), callbacks=[nested])
        nested.trainer.train()
        copy = nested.trainer.cpu_model()
        return torch.equal(state, torch.get_rng_state()), copy.norm.running_mean.any(), nested.seen

    assert script(DDP2, train) == (True, False, True)


def test_a_trainer_that_failed_in_a_step_does_not_go_on(script):
    class Failing(dstrain.Callback):
        def on_backward(self, progress):
            raise KeyError("on every rank")

    def train(options):
        made = trainer(options, callbacks=[Failing()])
        with pytest.raises(KeyError):
            made.train()
        made.train()

    with pytest.raises(UserError, match="Make another"):
        script(DDP2, train)


def test_state_that_cannot_be_stored_is_met_before_the_first_step(script, tmp_path):
    hooks = {"state_dict": lambda _: {"when": range(3)}, "load_state_dict": print}
    odd = type("Odd", (dstrain.Callback,), hooks)()
    with pytest.raises(UserError, match="callback/Odd/when is a range"):
        script(DDP2, lambda o: trainer(o, callbacks=[odd]).train())
    assert not metrics(tmp_path / "run0")


@on(DDP2, ZERO2)
def test_what_an_earlier_version_stored_still_resumes(script, tmp_path, layout):
    folder = shutil.copytree(ROOT / "tests/checkpoint/fixtures/version-1-trainer", tmp_path / "out")
    epochs = json.loads((folder / "expected.json").read_text())
    result = script(layout, lambda options: stored_pair(options).train(), output_dir=folder)
    assert "at step 4" in script.output
    assert result.epochs == [pytest.approx(row, abs=1e-5) for row in epochs]
