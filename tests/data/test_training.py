"""Data features, through a whole run."""

import json
from functools import partial

import datasets
import pytest
import torch
import transformers

from dstrain import UserError
from tests.rig import oracle, tiny
from tests.rig.runs import (
    DDP1,
    DDP2,
    DDP3,
    ZERO3,
    after_step,
    assert_same,
    interrupt,
    metrics,
    on,
    outcome_of,
)


@on(DDP2, ZERO3)
def test_a_stream_in_order_matches_the_oracle(train, job, layout):
    assert_same(outcome_of(train(layout, job, streaming=True).output_dir), oracle.train(**job))


def test_a_shuffled_stream_resumes_on_any_world_size(train, job, tmp_path):
    for number, count in enumerate((3, 17, 5)):
        tiny.write_rows(tmp_path / f"part{number}.jsonl", tiny.pairs(count, seed=number))
    options = job | {
        "dataset": tmp_path / "part*.jsonl",
        "streaming": True,
        "shuffle": True,
        "shuffle_window": 4,
    }
    folder = train(DDP2, options, [partial(after_step, 2, interrupt)]).output_dir
    train(DDP3, options, output_dir=folder)
    assert_same(outcome_of(folder), outcome_of(train(DDP1, options).output_dir))


@on(DDP2, ZERO3)
def test_a_slice_and_max_samples_match_the_oracle_on_those_rows(train, job, layout, tmp_path):
    rows = tiny.pairs(40)
    whole = tiny.write_rows(tmp_path / "whole.jsonl", rows)
    run = train(layout, job, dataset=whole, dataset_train_split="train[25%:]", max_samples=13)
    chosen = tiny.write_rows(tmp_path / "chosen.jsonl", rows[10:23])
    assert_same(outcome_of(run.output_dir), oracle.train(**job | {"dataset": chosen}))


def test_a_streams_skip_and_take_hold_across_a_resume_on_other_ranks(train, job, tmp_path):
    rows = tiny.pairs(40)
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset(4).skip(7).take(20)
    options = job | {"dataset": stream, "streaming": True}
    folder = train(DDP2, options, [partial(after_step, 2, interrupt)]).output_dir
    train(DDP3, options, output_dir=folder)
    chosen = tiny.write_rows(tmp_path / "chosen.jsonl", rows[7:27])
    assert_same(outcome_of(folder), oracle.train(**job | {"dataset": chosen}))


def test_a_bad_row_deep_in_a_stream_loses_no_training(train, job, tmp_path):
    rows = tiny.write_rows(
        tmp_path / "rows.jsonl", [*tiny.pairs(125), {"prompt": "w1"}, *tiny.pairs(30)]
    )
    options = job | {"dataset": rows, "streaming": True, "shuffle": True, "shuffle_window": 10}
    options |= {"global_batch_size": 50, "max_steps": 3, "output_dir": tmp_path / "run"}
    with pytest.raises(UserError, match="line 126"):
        train(DDP2, options)
    train(DDP2, options, skip_bad_rows=True)
    assert "at step 2" in train.output
    assert "1 of 10 rows in a window were skipped" in train.output


def test_named_evaluation_sets(train, job, tmp_path):
    sets = {
        name: tiny.write_rows(tmp_path / f"{name}.jsonl", tiny.pairs(4, seed))
        for seed, name in enumerate("ab")
    }
    run = train(DDP2, job, eval_dataset=sets, validation_split=0.1)
    (line,) = metrics(run.output_dir, "eval_a_loss")
    assert line.keys() == {"step", "eval_a_loss", "eval_b_loss", "eval_held_out_loss"}
    for name, rows in sets.items():
        assert line[f"eval_{name}_loss"] == pytest.approx(
            oracle.eval_loss(run.output_dir, rows), abs=1e-5
        )


@pytest.mark.deepspeed
@pytest.mark.parametrize("is_tied", [True, False])
def test_a_new_template_and_tokens_resize_the_embeddings_on_any_layout(
    train, job, tmp_path, is_tied
):
    config, tokenizer = (
        tiny.llama_config(tie_word_embeddings=is_tied),
        tiny.word_tokenizer(chat_template=None),
    )
    rows = [row | {"completion": f"<idea>{row['completion']}"} for row in tiny.pairs(12)]
    options = job | {
        "model_name_or_path": tiny.save_model(tmp_path / "base", config, tokenizer),
        "dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows),
        "wrap_in_chat_template": True,
        "chat_template_path": "chatml",
        "added_tokens": "<idea>",
    }
    plain, sharded = (train(layout, options).output_dir for layout in (DDP1, ZERO3))
    assert_same(outcome_of(sharded), outcome_of(plain))
    exported = transformers.AutoTokenizer.from_pretrained(sharded)
    assert exported.apply_chat_template([{"role": "user", "content": "<idea>"}])["input_ids"] == [
        101,
        0,
        103,
        102,
    ]
    assert outcome_of(sharded).weights["lm_head.weight"].shape == torch.Size([104, 35])
    assert 102 in json.loads((sharded / "generation_config.json").read_text())["eos_token_id"]
