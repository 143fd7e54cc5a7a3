"""After a run, `eval` and `predict` mean its trained model and its evaluation rows."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import pytest
import torch

import dstrain
from dstrain import RunConfig, UserError
from dstrain.cli import main
from dstrain.core.files import cache_folder
from tests.rig import oracle, tiny
from tests.rig.launch import flags
from tests.rig.runs import DDP1, DDP2, ZERO3, metrics, on, stop_after, train_with


def within(folder, function, *args, **kwargs):
    """Runs on each rank. Default output folders are relative to the working directory."""
    with contextlib.chdir(folder):
        return function(*args, **kwargs)


@pytest.fixture
def call(pools, tmp_path):
    def run(function, *args, ranks=1, **kwargs):
        try:
            return pools[ranks].call(within, tmp_path, function, *args, **kwargs)[0]
        finally:
            run.output = pools[ranks].output

    return run


@pytest.fixture
def start(call, sgd_job, tmp_path):
    """Write run.yaml and train it. Return its options and the result."""

    def run(faults=(), **changes):
        options = sgd_job | {"max_steps": 2} | changes
        (tmp_path / "run.yaml").write_text(json.dumps(options))
        return options, call(train_with, options, faults)

    return run


@pytest.fixture
def predicted(call, tmp_path):
    def run(*config, **options):
        call(dstrain.predict, *config, output="lines.jsonl", max_new_tokens=1, **options)
        lines = oracle.read_rows(tmp_path / "lines.jsonl")
        return [{key: line[key] for key in line.keys() - {"prediction"}} for line in lines]

    return run


@pytest.fixture
def tests(tmp_path):
    return tiny.write_rows(tmp_path / "test.jsonl", tiny.pairs(5, seed=9))


def loss_of(model, rows):
    return {"eval_loss": pytest.approx(oracle.eval_loss(str(model), rows), abs=1e-5)}


def evaluate_without_gradients(**options):
    with torch.no_grad():
        return dstrain.evaluate(precision="fp32", **options)


def test_evaluate_works_under_no_grad(call, sgd_job, tests):
    model = sgd_job["model_name_or_path"]
    scores = call(evaluate_without_gradients, model_name_or_path=model, eval_dataset=tests)
    assert scores == loss_of(model, tests)


def test_every_way_to_name_a_run_means_its_result(call, start, predicted, tests, tmp_path):
    options, result = start(eval_dataset=tests)
    folder, base = str(result.output_dir), options["model_name_or_path"]
    trained = loss_of(tmp_path / folder, tests)
    assert loss_of(base, tests) != {"eval_loss": result.metrics["eval_loss"]}
    for config, named in [
        ("run.yaml", {}),
        (folder, {}),
        (RunConfig(**options), {}),
        (None, options),
        (f"{folder}/latest", {}),
        (None, {"output_dir": folder}),
        (None, {"model_name_or_path": folder}),
    ]:
        assert call(dstrain.evaluate, config, **named) == trained
        assert f"Model      {folder}" in call.output
        assert f"Rows       {tests}" in call.output
        assert "Evaluating 5/5 examples" in call.output
        assert "has no use" not in call.output
    assert predicted("run.yaml", seed=1) == predicted(**options) == oracle.read_rows(tests)
    assert f"Model      {folder}, the result of the run, which finished at step 2" in call.output
    assert "Predicting 5/5 examples" in call.output


def test_what_is_named_wins(call, start, predicted, tests, tmp_path):
    options, _ = start(validation_split=0.2, max_samples=20, output_dir="out")
    base, rows = options["model_name_or_path"], options["dataset"]
    assert call(dstrain.evaluate, "run.yaml", eval_dataset=tests) == loss_of(
        tmp_path / "out", tests
    )
    both = {"model_name_or_path": base, "eval_dataset": tests}
    assert call(dstrain.evaluate, "run.yaml", **both, max_steps=9) == loss_of(base, tests)
    assert f"Model      {base}, which the run starts from" in call.output
    assert "eval has no use for --max_steps\n" in call.output
    assert predicted("run.yaml", dataset=rows) == oracle.read_rows(rows)
    assert predicted(**options | {"dataset": tests}) == oracle.read_rows(tests)


def test_a_model_and_rows_alone_are_taken_as_they_are(call, predicted, model, tests):
    options = {"model_name_or_path": model, "dataset": tests}
    folder = call(train_with, options).output_dir
    assert predicted(**options) == oracle.read_rows(tests)
    assert f"Model      {model}" in call.output
    assert f"not the model that these options trained, which is in {folder}" in call.output
    predicted(folder)
    assert "the run has no evaluation rows, so these are its training rows" in call.output
    with pytest.raises(UserError, match="names none to evaluate on\nGive --eval_dataset"):
        call(dstrain.evaluate, folder)


def test_the_held_out_rows_are_those_that_training_held_out(
    call, start, predicted, tests, model, tmp_path
):
    rows = tiny.pairs(23)
    rows[1]["prompt"] = " ".join(tiny.WORDS)  # dropped, so rows and examples are numbered apart
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    shown = {"eval_samples": 9, "max_new_tokens": 1}
    drawn = {"validation_split": 0.25, "random_seed": True, "max_length": 80}
    base = shutil.copytree(model, tmp_path / "base")
    _, result = start(
        model_name_or_path=str(base), dataset=data, output_dir="out", **shown, **drawn
    )
    samples = oracle.read_rows(tmp_path / "out/samples.jsonl")
    held = [{"prompt": one["prompt"], "completion": f" {one['reference']}"} for one in samples]
    file = tiny.write_rows(tmp_path / "held.jsonl", held)
    assert len(held) == 6
    assert predicted("run.yaml", ranks=2, seed=5) == held
    assert f"Rows       the held-out 25% of {data}" in call.output
    assert predicted("out", max_samples=2) == held[:2]
    assert call(dstrain.evaluate, "run.yaml", model_name_or_path=model) == loss_of(model, file)
    shutil.rmtree(base)
    assert call(dstrain.evaluate, "run.yaml") == loss_of(tmp_path / "out", file)
    assert loss_of(tmp_path / "out", file) == {"eval_loss": result.metrics["eval_loss"]}

    with pytest.raises(UserError, match="is a folder or the data"):
        call(dstrain.predict, "run.yaml", output=data)
    with pytest.raises(UserError, match=r"held out 0\.25 of its rows, but --validation_split"):
        call(dstrain.evaluate, "run.yaml", validation_split=0.5)
    tiny.write_rows(Path(data), rows[::-1])
    with pytest.raises(UserError, match="gives other examples than the run had"):
        call(dstrain.evaluate, "run.yaml")


def test_held_out_blocks_of_text_are_scored_beside_a_test_set(call, start, tests, tmp_path):
    text = tiny.write_rows(tmp_path / "text.jsonl", [{"text": " ".join(tiny.WORDS)}] * 2)
    _, result = start(dataset=text, max_length=16, validation_split=0.3, eval_dataset=tests)
    wanted = {name: result.metrics[name] for name in ("eval_loss", "eval_held_out_loss")}
    assert call(dstrain.evaluate, "run.yaml") == pytest.approx(wanted, abs=1e-5)


@on(DDP2, ZERO3)
def test_an_unfinished_adapter_is_scored_from_its_checkpoint(call, start, tests, tmp_path, layout):
    options = {"use_peft": True, "eval_dataset": tests, "eval_steps": 1, "output_dir": "out"}
    start(stop_after(2), **options, max_steps=4)
    logged = [line["eval_loss"] for line in metrics(tmp_path / "out", "eval_loss")]
    assert logged[0] != pytest.approx(logged[1], abs=1e-4)
    scored = call(dstrain.evaluate, "run.yaml", ranks=layout.ranks, **layout.options)
    assert scored == {"eval_loss": pytest.approx(logged[1], abs=1e-5)}
    assert "out/checkpoint-2, the run's newest checkpoint, at step 2 of 4" in call.output
    assert not list((cache_folder() / "exports").iterdir())


def test_dpo_has_the_reference_that_training_had(call, start, train, sgd_job, tmp_path):
    first = train(DDP1, sgd_job).output_dir
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.preferences(12))
    options = {"dataset": pairs, "validation_split": 0.3, "beta": 0.5, "output_dir": "out"}
    _, result = start(**options, load_weights_from=str(first))
    wanted = {name: value for name, value in result.metrics.items() if name.startswith("eval_")}
    assert abs(wanted["eval_rewards/chosen"]) > 1e-2
    for named in ({}, {"model_name_or_path": "out/latest"}):
        assert call(dstrain.evaluate, "run.yaml", **named) == pytest.approx(wanted, rel=1e-4)


def test_a_run_that_has_no_model_is_never_scored_silently(call, start, tests, tmp_path):
    options, result = start(eval_dataset=tests)
    base = options["model_name_or_path"]
    assert call(dstrain.evaluate, "run.yaml", learning_rate=0.5) == loss_of(base, tests)
    assert f"yet, so this is the model that it would start from, {base}" in call.output
    (tmp_path / "begun").mkdir()
    shutil.copy(tmp_path / result.output_dir / "run.json", tmp_path / "begun")
    with pytest.raises(UserError, match="has saved no model or checkpoint yet"):
        call(dstrain.evaluate, "run.yaml", output_dir="begun")
    with pytest.raises(UserError, match="holds no run"):
        call(dstrain.evaluate, output_dir=tmp_path)


def test_a_second_stage_is_not_taken_for_the_run_that_it_starts_from(call, start, tests, tmp_path):
    options, _ = start(output_dir="first", validation_split=0.2)
    second = options | {"model_name_or_path": "first", "output_dir": "second", "dataset": tests}
    (tmp_path / "second.yaml").write_text(json.dumps(second))
    before = call(dstrain.evaluate, "second.yaml")
    assert "there is no run in second yet" in call.output
    call(train_with, second | {"eval_on_start": True})
    logged = metrics(tmp_path / "second", "eval_loss")[0]["eval_loss"]
    assert before == {"eval_loss": pytest.approx(logged, abs=1e-5)}


def printed(words):
    with contextlib.redirect_stdout(stdout := io.StringIO()):
        assert main(words) == 0
    return stdout.getvalue()


def test_the_command_tells_flags_from_the_run_file(call, start, tests, model):
    options, result = start(eval_dataset=tests)
    trained = {"eval_loss": pytest.approx(result.metrics["eval_loss"], abs=1e-5)}
    for words in (["run.yaml"], [str(result.output_dir)], flags(options)):
        assert json.loads(call(printed, ["eval", "--json", *words])) == trained
    base = call(printed, ["eval", "--json", "run.yaml", "--model_name_or_path", model])
    assert json.loads(base) == loss_of(model, tests)
