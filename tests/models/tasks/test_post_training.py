"""KTO, ORPO, SimPO, reward models and distillation learn what TRL's own code does."""

import contextlib
import functools
import json

import pytest
import torch
import transformers

import dstrain
from dstrain import UserError, cli
from dstrain.data.examples import Example
from dstrain.models.tasks.kto import mismatched
from tests.rig import adapters, families, oracle, peer, quantised, tiny
from tests.rig.pool import Pool
from tests.rig.runs import (
    DDP1,
    DDP2,
    DDP3,
    ZERO1,
    ZERO2,
    ZERO3,
    assert_same,
    metrics,
    on,
    outcome_of,
    stop_after,
)

slow = pytest.mark.slow
CAUSAL, SCORER = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
# For each task, TRL's trainer, the options that both share, and those of TRL alone.
TASKS = {
    "kto": ("KTO", {"beta": 0.2, "undesirable_weight": 1.5}, {}),
    "orpo": ("ORPO", {"beta": 0.3}, {}),
    "simpo": (
        "CPO",
        {"beta": 2.0, "cpo_alpha": 0.2, "label_smoothing": 0.1},
        {"loss_type": "simpo"},
    ),
    "reward": ("Reward", {"center_rewards_coefficient": 0.05}, {}),
    "distillation": (None, {}, {}),
}


def teacher_config(**changes):
    return tiny.llama_config(hidden_size=20, num_attention_heads=2, **changes)


@pytest.fixture(scope="module")
def jobs(sgd_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("post-training")
    pairs = tiny.preferences(14)
    ranked = [row | {"margin": number % 3 / 2} for number, row in enumerate(pairs)]
    judged = [row | {"label": number % 3 > 0} for number, row in enumerate(tiny.pairs(14))]
    rows = {"kto": judged, "reward": ranked, "distillation": tiny.pairs(14)}
    scorer = tiny.llama_config(num_labels=1, pad_token_id=tiny.word_tokenizer().eos_token_id)
    own = {
        "kto": {"ref_model": tiny.save_model(folder / "reference", seed=1)},
        "reward": {"model_name_or_path": tiny.save_model(folder / "scorer", scorer, auto=SCORER)},
        "distillation": {
            "teacher_model_name_or_path": tiny.save_model(folder / "t", teacher_config())
        },
    }
    return {
        task: sgd_job
        | {
            "task": task,
            "dataset": tiny.write_rows(folder / f"{task}.jsonl", rows.get(task, pairs)),
        }
        | {"global_batch_size": 7, "max_steps": 3, "learning_rate": 0.03}
        | shared
        | own.get(task, {})
        for task, (_, shared, _) in TASKS.items()
    }


def distilled(job, teacher=None, network=None):
    from trl.experimental.gkd import GKDTrainer

    teacher = CAUSAL.from_pretrained(teacher or job["teacher_model_name_or_path"])
    settings = {"beta": job.get("beta", 0.5), "temperature": job.get("kd_temperature", 1.0)}

    def loss_of(network, examples):
        own, taught = (
            torch.cat([one(ids[None]).logits[0, start - 1 : -1, :101] for ids, start in examples])
            for one in (network, teacher)
        )
        soft, alpha = (
            GKDTrainer.generalized_jsd_loss(own, taught, **settings),
            job.get("kd_ce_alpha", 0),
        )
        return (1 - alpha) * soft + alpha * oracle.mean_loss(network, examples)

    if network:
        return adapters.trained_by_peft(network, job, loss_of=loss_of)
    return oracle.train(**job, loss_of=loss_of, make_optimizer=torch.optim.SGD)


@pytest.fixture(scope="module")
def expected(jobs, private_cache):
    with contextlib.closing(Pool(1)) as pool:

        @functools.cache
        def of(task):
            name, shared, theirs = TASKS[task]
            if name is None:
                return distilled(jobs[task])
            return pool.call(peer.train, name, jobs[task], **shared, **theirs)[0]

        yield of


def outcome(task, folder):
    return outcome_of(folder, SCORER if task == "reward" else CAUSAL)


@on(ZERO3)
@pytest.mark.parametrize("task", TASKS)
def test_a_task_follows_trl_across_a_resume(train, jobs, expected, tmp_path, layout, task):
    job = jobs[task] | {"output_dir": tmp_path / "run", "per_device_train_batch_size": 1}
    train(layout, job, stop_after(2), eval_dataset=job["dataset"], eval_steps=1)
    assert "Forward    packed" in train.output
    assert_same(outcome(task, train(DDP1, job).output_dir), expected(task))


@slow
@on(DDP3, ZERO1, ZERO2, ZERO3.split(sequence=2))
@pytest.mark.parametrize("task", TASKS)
def test_a_task_follows_trl_on_every_layout(train, evaluate, jobs, expected, layout, task):
    job = jobs[task] | {"eval_dataset": jobs[task]["dataset"], "gradient_checkpointing": True}
    run = train(layout, job)
    assert_same(outcome(task, run.output_dir), expected(task))
    scores = evaluate(DDP1, model_name_or_path=run.output_dir, precision="fp32")
    assert scores == pytest.approx({name: run.metrics[name] for name in scores}, abs=1e-4)


@slow
@on(ZERO3)
@pytest.mark.parametrize("task", TASKS)
def test_the_other_commands_know_a_task(
    train, pools, predict, jobs, tmp_path, capsys, layout, task
):
    job = jobs[task] | adapters.LORA
    result, _ = pools[2].call(dstrain.check, **job | layout.options)
    assert result.passed, result.failures
    (file := tmp_path / "run.json").write_text(json.dumps(job, default=str))
    assert cli.main(["plan", str(file)]) == 0 and cli.main(["data", str(file)]) == 0
    assert "14 examples" in capsys.readouterr().out
    folders = [train(one, job, packing=one.stage > 0).output_dir for one in (layout, DDP1)]
    assert_same(*map(adapters.adapter_outcome, folders))
    dstrain.export(folders[0], tmp_path / "merged", merge=True)
    short = {} if task == "reward" else {"max_new_tokens": 2}
    rows = predict(DDP2, model_name_or_path=folders[0], dataset=job["dataset"], **short)
    assert len(rows) == 14


def test_a_reward_model_scores_as_it_is_served(train, predict, jobs, model):
    job = jobs["reward"] | {"model_name_or_path": model, "max_steps": 1}
    folder = train(DDP1, job).output_dir
    rows = predict(DDP1, model_name_or_path=folder, dataset=job["dataset"], precision="fp32")
    served, tokenizer = (
        SCORER.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    texts = [row["prompt"] + row["chosen"] + tokenizer.eos_token for row in rows]
    scores = served(**tokenizer(texts, padding=True, return_tensors="pt")).logits[:, 0]
    assert [row["prediction"] for row in rows] == pytest.approx(scores.tolist(), abs=1e-5)


def test_kto_takes_pairs_as_good_and_bad_replies(train, jobs, tmp_path):
    """The reference is another model, so the baseline is not 0 by construction."""
    pairs, sides = tiny.preferences(14), {"chosen": "True", "rejected": 0}
    rows = [
        {"prompt": row["prompt"], "completion": row[side], " Good": label}
        for row in pairs
        for side, label in sides.items()
    ]
    job = jobs["kto"] | {"dataset": tiny.write_rows(tmp_path / "pairs.jsonl", pairs)}
    apart = {"dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows), "label_column": "good"}
    folders = train(DDP2, job).output_dir, train(DDP1, job | apart, global_batch_size=14).output_dir
    assert_same(*map(outcome_of, folders))
    assert max(line["kl"] for line in metrics(folders[0])) > 0


def test_a_prompt_is_mismatched_with_another_prompts_reply():
    step = [Example.of(ids, 1) for ids in ([1, 10], [1, 11], [2, 12, 13], [3, 14])]
    others = mismatched(step, max_length=2)
    assert [one.input_ids.tolist() for one in others] == [[1, 14], [1, 14], [2, 11], [3, 12]]
    assert [one.num_targets for one in others] == [1] * 4


def test_kto_notices_one_label_and_trains_the_last_turn(train, jobs, tmp_path):
    turns = [{"role": role, "content": "w1 w2"} for role in ("user", "assistant") * 2]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": turns, "kto_tag": False}])
    train(DDP1, jobs["kto"], dataset=rows, max_steps=1)
    assert "every row has the label false" in train.output and " 3 targets" in train.output


@pytest.mark.parametrize(
    "options",
    [
        {"beta": 0.0, "kd_temperature": 2.0, "kd_ce_alpha": 0.25},
        pytest.param({"beta": 1.0}, marks=slow),
        pytest.param({"beta": 0.1}, marks=slow),
    ],
)
def test_each_divergence_from_a_teacher_with_a_padded_vocabulary(
    train, evaluate, jobs, tmp_path, options
):
    teacher = tiny.save_model(tmp_path / "teacher", teacher_config(vocab_size=128))
    job = jobs["distillation"] | options | {"teacher_model_name_or_path": teacher}
    run = train(DDP1, job, eval_dataset=job["dataset"])
    assert_same(outcome_of(run.output_dir), distilled(job))
    scores = evaluate(DDP1, model_name_or_path=run.output_dir, precision="fp32")
    assert scores["eval_loss"] == pytest.approx(run.metrics["eval_loss"], abs=1e-5)


@slow
@on(ZERO3)
@pytest.mark.bitsandbytes
def test_a_quantised_teacher_with_capped_logits(train, jobs, tmp_path, layout):
    student, teacher = (families.save(name, tmp_path / name) for name in ("granite", "gemma2"))
    job = jobs["distillation"] | {"model_name_or_path": student, "teacher_load_in_4bit": True}
    run = train(layout, job, teacher_model_name_or_path=teacher)
    plain = quantised.save_dequantised(teacher, tmp_path / "plain", quantised.NF4)
    assert_same(outcome_of(run.output_dir), distilled(job, plain))


@pytest.mark.parametrize(
    ("task", "options", "row", "message"),
    [
        ("kto", {}, {"label": "maybe"}, "label is 'maybe'"),
        ("kto", {}, {"label": None}, "has no label"),
        (
            "kto",
            {"task": "causal_lm", "beta": None, "undesirable_weight": None, "ref_model": None},
            {},
            "Pass --task kto",
        ),
        ("orpo", {"beta": 0}, {}, "--beta is 0"),
        ("orpo", {"ref_model": "other"}, {}, "--ref_model is for dpo and kto"),
        ("reward", {}, {"margin": "wide"}, "margin is 'wide'"),
        ("distillation", {"teacher_model_name_or_path": None}, {}, "needs a teacher"),
        ("distillation", {"added_tokens": "<new>"}, {}, "has another vocabulary"),
        ("distillation", {"task": None, "beta": 2}, {}, "Give 0 for the forward KL"),
    ],
)
def test_bad_input_is_refused(train, jobs, tmp_path, task, options, row, message):
    rows = [oracle.read_rows(jobs[task]["dataset"])[0] | row]
    with pytest.raises(UserError, match=message):
        train(DDP1, jobs[task] | options, dataset=tiny.write_rows(tmp_path / "rows.jsonl", rows))
