"""GRPO beside TRL's trainer, which gets its completions from a plain sampler with no cache."""

import collections
import contextlib
import functools
import json
import math
import time
from unittest import mock

import pytest
import torch
import transformers
import xxhash

import dstrain
from dstrain import UserError, cli
from dstrain.models import rewards
from dstrain.models.sampling import DrawToken
from dstrain.workflows.finetune import scoring_text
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
SHARED = {"num_generations": 3, "max_completion_length": 20, "reward_weights": [1.0, 0.5]}
VARIANTS = {
    "dapo": {},
    "everything": {"loss_type": "grpo", "beta": 0.3, "num_iterations": 2, "temperature": 0.8}
    | {"epsilon": 0.01, "epsilon_high": 0.02},
    "gspo": {"loss_type": "dr_grpo", "num_iterations": 2, "importance_sampling_level": "sequence"}
    | {"epsilon": 0.002, "scale_rewards": "batch"},
    "masked": {"mask_truncated_completions": True, "scale_rewards": "none", "beta": 0.1},
}


def low_tokens(completion_ids, level, **_):
    """Where the level is 0, a whole group scores alike."""
    return [
        sum(token < most for token in ids) / 4
        for ids, most in zip(completion_ids, level, strict=True)
    ]


def length_of_some(completions, level, **_):
    return [
        len(text) / 50 if most > 30 else None for text, most in zip(completions, level, strict=True)
    ]


@pytest.fixture(scope="module")
def job(sgd_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    rows = [{"prompt": row["prompt"], "level": n % 3 * 25} for n, row in enumerate(tiny.pairs(12))]
    return (
        sgd_job
        | SHARED
        | {
            "model_name_or_path": tiny.save_model(
                folder / "m", tokenizer=tiny.word_tokenizer(None)
            ),
            "dataset": tiny.write_rows(folder / "rows.jsonl", rows),
            "reward_funcs": [low_tokens, length_of_some],
            "global_batch_size": 4,
            "learning_rate": 0.05,
            "max_steps": 4,
        }
    )


class PlainSampler:
    def __init__(self):
        self.rollout = 0

    @torch.no_grad()
    def __call__(self, prompts, trainer):
        self.rollout += 1
        tokenizer, seen, replies = trainer.processing_class, collections.Counter(), []
        for prompt in (prompts := list(map(tokenizer.encode, prompts))):
            seen[key := torch.tensor(prompt, dtype=torch.int32).numpy().tobytes()] += 1
            noise = xxhash.xxh32_intdigest(f"{self.rollout},{seen[key]},".encode() + key)
            draw, reply = DrawToken(42, [noise]), []
            while (
                len(reply) < trainer.max_completion_length and tokenizer.eos_token_id not in reply
            ):
                logits = trainer.model(torch.tensor([prompt + reply])).logits[:, -1]
                reply.append(int(draw.tokens(logits / trainer.temperature, [0])))
            replies.append(reply)
        return {"prompt_ids": prompts, "completion_ids": replies, "logprobs": None}


@pytest.fixture(scope="module")
def expected(job, private_cache):
    parts = {"reward_funcs": job["reward_funcs"], "rollout_func": PlainSampler()}
    with contextlib.closing(Pool(1)) as pool:
        yield functools.cache(
            lambda name: pool.call(
                peer.train, "GRPO", job, parts, shuffle_dataset=False, **SHARED | VARIANTS[name]
            )[0]
        )


def follows_trl(folder, expected):
    for key in ("reward", "completions/mean_length", "rewards/low_tokens/mean"):
        ours, theirs = (
            [line[key] for line in lines if key in line]
            for lines in (metrics(folder), expected.lines)
        )
        assert ours[:: len(ours) // len(theirs)] == pytest.approx(theirs, abs=1e-5)
    assert_same(outcome_of(folder), expected)


def test_it_follows_trl_and_skips_groups_without_an_advantage(train, job, expected):
    as_in_trl = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    folder = train(DDP2, job | as_in_trl, global_batch_size=None).output_dir
    assert "4 prompts x 3 completions a step = 2 rank(s) x 2" in train.output
    follows_trl(folder, expected("dapo"))
    first = metrics(folder)[0]
    assert first["frac_reward_zero_std"] == 0.5 and 0 < first["entropy"] < math.log(101)
    assert first["num_tokens"] < 12 * first["completions/mean_length"]
    samples = oracle.read_rows(folder / "samples.jsonl")
    assert [line["step"] for line in samples] == [1, 1, 4, 4]
    assert samples[0]["prompt"] == oracle.read_rows(job["dataset"])[0]["prompt"]
    assert samples[0]["reference"] == "reward 0"


@on(ZERO3)
def test_it_resumes_between_two_steps_on_one_rollout(train, job, expected, tmp_path, layout):
    job = job | VARIANTS["everything"] | {"output_dir": tmp_path / "run"}
    train(layout, job, stop_after(3), eval_dataset=job["dataset"], eval_steps=1)
    with pytest.raises(UserError, match=r"--temperature was 0\.8"):
        train(DDP1, job, temperature=0.9)
    folder = train(DDP1, job).output_dir
    follows_trl(folder, expected("everything"))
    assert metrics(folder)[-1]["clip_ratio/region_mean"] > 0


def without_room_to_gather():
    return mock.patch.object(scoring_text, "_SHARE_OF_MEMORY", 0)


@slow
@on(DDP3, ZERO1, ZERO2, ZERO3, ZERO3.split(sequence=2))
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_on_every_layout(train, job, expected, layout, variant):
    faults = [without_room_to_gather] * (variant in ("dapo", "masked"))
    run = train(layout, job | VARIANTS[variant], faults, gradient_checkpointing=layout.stage > 1)
    follows_trl(run.output_dir, expected(variant))


@slow
@on(ZERO3)
@pytest.mark.bitsandbytes
def test_qlora_with_a_reward_model_and_chats(train, job, model, tmp_path, layout):
    config = tiny.llama_config(num_labels=1, pad_token_id=0)
    auto = transformers.AutoModelForSequenceClassification
    scorer = tiny.save_model(tmp_path / "judge", config, auto=auto)
    job = job | adapters.LORA | {"reward_funcs": [low_tokens, scorer], "beta": 0.1}
    job |= {"wrap_in_chat_template": True, "max_steps": 2}
    base = quantised.save_dequantised(model, tmp_path / "plain", quantised.NF4)
    folder = train(layout, job, model_name_or_path=model, load_in_4bit=True).output_dir
    wanted = train(DDP1, job, model_name_or_path=base).output_dir
    assert_same(*map(adapters.adapter_outcome, (folder, wanted)))
    assert metrics(folder)[0]["rewards/judge/mean"] != 0


@slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((one, DDP3) for one in ("gemma3", "gpt2", "gpt_oss", "lfm2", "qwen3_5_text")),
        pytest.param("qwen3_moe", ZERO2.split(expert=2), marks=pytest.mark.deepspeed),
        pytest.param("llama", ZERO3.split(tensor=2), marks=pytest.mark.deepspeed),
    ],
    ids=str,
)
def test_a_family_samples_in_a_batch_what_it_samples_alone(train, job, tmp_path, family, layout):
    job = job | {"model_name_or_path": families.save(family, tmp_path / "m"), "max_steps": 2}
    alone = [one_at_a_time]
    folders = train(layout, job).output_dir, train(DDP1, job, alone).output_dir
    assert_same(*(outcome_of(one, families.auto_class(family)) for one in folders))


def one_at_a_time():
    return mock.patch.object(scoring_text, "SAMPLED_AT_ONCE", 1)


@slow
@on(ZERO3)
def test_the_other_commands_know_it(train, pools, evaluate, predict, job, tmp_path, capsys, layout):
    job = (
        job
        | VARIANTS["everything"]
        | {"reward_funcs": f"{__file__}:low_tokens", "reward_weights": None}
    )
    result, _ = pools[2].call(dstrain.check, **job | layout.options)
    assert result.passed, result.failures
    (file := tmp_path / "run.json").write_text(json.dumps(job | {"max_steps": None}, default=str))
    assert cli.main(["plan", str(file)]) == 0 and cli.main(["data", str(file)]) == 0
    said = capsys.readouterr().out
    assert "sampling" in said and "6 steps" in said
    run = train(layout, job, eval_dataset=job["dataset"], eval_samples=1, max_new_tokens=3)
    scores = evaluate(DDP1, model_name_or_path=run.output_dir, precision="fp32")
    assert scores["eval_reward"] == pytest.approx(run.metrics["eval_reward"])
    assert len(predict(DDP1, model_name_or_path=run.output_dir)) == 12


def raises(prompts, level, **_):
    return [1 / (most - 25) for most in level]


def hangs(**_):
    time.sleep(1000)


def too_few(**_):
    return [1.0]


def not_a_number(completions, **_):
    return torch.full([len(completions)], math.nan)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward_funcs": raises}, "raises failed on the reply to '{second}.*ZeroDivisionError"),
        ({"reward_funcs": hangs, "reward_timeout": 1}, "hangs took more than 1 s"),
        ({"reward_funcs": too_few}, "too_few returned 1 scores for 6 replies"),
        ({"reward_funcs": not_a_number}, "not_a_number returned nan for the reply to"),
        ({"reward_funcs": "last_number"}, "none of the columns answer"),
        ({"reward_funcs": "last_numbre"}, "did you mean last_number"),
        ({"reward_funcs": "absent.py:score"}, "absent.py:score cannot be loaded"),
        ({"reward_funcs": None}, "needs a reward"),
        ({"reward_weights": [1.0]}, "has 1 for 2 reward"),
        (
            {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
            "is 8 completions a step, which --num_generations 3 does not divide",
        ),
        ({"loss_type": "ipo"}, "Choose from dapo"),
        ({"max_completion_length": 128}, "has 128 positions"),
    ],
)
def test_bad_input_ends_the_run_on_every_rank(train, job, options, message):
    second = oracle.read_rows(job["dataset"])[1]["prompt"][:80]
    with pytest.raises(UserError, match=message.format(second=second)):
        train(DDP2, job | {"reward_weights": None} | options)


def the_same(completions, **_):
    return [0.1] * len(completions)


def test_rewards_that_never_differ_get_a_notice_and_change_nothing(train, job):
    job = job | {"reward_funcs": the_same, "reward_weights": None, "max_completion_length": 2}
    run = train(DDP1, job, max_steps=10)
    assert "scored alike" in train.output and run.metrics["grad_norm"] == 0


@pytest.mark.parametrize(
    ("completion", "answer", "exact", "number"),
    [
        (" 72\n", "72", 1, 1),
        ("So 3 + 4 makes $1,200.50.", "x #### 1200.5", 0, 1),
        ([{"role": "assistant", "content": "10-3"}], 3, 0, 1),
        ("It is -3", "3", 0, 0),
        ("none", "3", 0, 0),
        ("3", None, None, None),
    ],
)
def test_the_built_in_scores(completion, answer, exact, number):
    scorers = (rewards.exact_match, rewards.last_number)
    assert [one([completion], Answer=[answer]) for one in scorers] == [[exact], [number]]


def has_its_parity(completions, parity, **_):
    return [float(len(text) % 2 == own) for text, own in zip(completions, parity, strict=True)]


@on(ZERO3)
def test_metrics_of_generated_text_choose_the_best_checkpoint(
    train, predict, sgd_job, tmp_path, layout
):
    rows = [row | {"parity": number % 2} for number, row in enumerate(tiny.pairs(5))]
    file = tiny.write_rows(tmp_path / "eval.jsonl", rows)
    scoring = {"eval_metrics": ["exact_match", has_its_parity], "max_new_tokens": 3}
    best = {"metric_for_best_model": "has_its_parity", "eval_steps": 1, "max_steps": 2}
    run = train(layout, sgd_job | scoring | best, eval_dataset=file, load_best_model_at_end=True)
    logged = [line["eval_has_its_parity"] for line in metrics(run.output_dir, "eval_exact_match")]
    lines = predict(DDP1, model_name_or_path=run.output_dir, dataset=file, max_new_tokens=3)
    scores = has_its_parity([line["prediction"] for line in lines], [0, 1, 0, 1, 0])
    assert len(logged) == 2 and max(logged) == sum(scores) / 5
