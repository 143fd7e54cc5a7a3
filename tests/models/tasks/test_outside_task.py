"""A task that is registered from outside the package works in every command."""

import json
import runpy
from pathlib import Path

import pytest
import torch.nn.functional as F
import transformers

import dstrain
from dstrain import cli
from dstrain.config.options import TASK_NAMES
from tests.rig import oracle
from tests.rig.launch import flags
from tests.rig.runs import DDP1, DDP2, ZERO3, assert_same, on, outcome_of, stop_after, train_with


def with_the_task(function, *arguments, **options):
    """Runs on each rank, which other tests use afterwards."""
    runpy.run_path(str(Path(__file__).with_name("outside_task.py")))
    try:
        return function(*arguments, **options)
    finally:
        TASK_NAMES.remove("z_loss")


def loss_of(network, examples):
    total = targets = 0
    for tokens, start in examples:
        logits = network(tokens[None]).logits[0, start - 1 : -1]
        total += F.cross_entropy(logits, tokens[start:], reduction="sum")
        total += 0.1 * logits.exp().sum(1).log().square().sum()
        targets += len(tokens) - start
    return total / targets


@pytest.fixture
def job(language_job, tmp_path):
    return language_job | {"task": "z_loss", "learning_rate": None, "output_dir": tmp_path / "out"}


@on(DDP2, ZERO3)
def test_it_follows_its_oracle_across_a_resume_and_is_evaluated(pools, job, layout):
    job |= {"eval_dataset": job["dataset"], "metric_for_best_model": "z_loss"}
    pools[1].call(with_the_task, train_with, job | DDP1.options, stop_after(2))
    result, _ = pools[2].call(with_the_task, train_with, job | layout.options)
    assert_same(
        outcome_of(result.output_dir),
        oracle.train(**job | {"learning_rate": 3e-3}, loss_of=loss_of),
    )

    (scores,) = pools[1].call(with_the_task, dstrain.evaluate, result.output_dir)
    network = transformers.AutoModelForCausalLM.from_pretrained(result.output_dir)
    expected = loss_of(network, oracle.read_examples(result.output_dir, job["dataset"]))
    assert scores["eval_loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert scores["eval_z_loss"] == pytest.approx(result.metrics["eval_z_loss"], rel=1e-5)


def test_it_is_planned_and_checked(pools, job):
    del job["learning_rate"]
    assert pools[1].call(with_the_task, cli.main, ["plan", "--json", *flags(job)]) == [0]
    plan = json.loads(pools[1].output[pools[1].output.index("{") :])
    assert (plan["total_steps"], plan["memory"]["peak_bytes"] > 0) == (5, True)
    (result,) = pools[1].call(with_the_task, dstrain.check, **job)
    verdicts = {finding.name: finding.verdict for finding in result.findings}
    assert "FAIL" not in verdicts.values() and verdicts["gradient"] == "pass"


def test_it_refuses_the_options_of_other_tasks(pools, job):
    with pytest.raises(dstrain.UserError, match=r"the task, z_loss\n  --beta is for dpo"):
        pools[1].call(with_the_task, dstrain.train, **job, beta=0.5)


def test_an_unknown_task_is_refused_with_the_known_ones():
    with pytest.raises(dstrain.UserError, match="should be 'causal_lm', 'dpo', 'classif"):
        dstrain.RunConfig(task="z_loss")
