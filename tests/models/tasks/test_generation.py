"""`eval`, `predict` and sample generations, for a causal language model."""

import json

import pytest
import torch
import transformers

from dstrain import UserError
from tests.rig import oracle, tiny
from tests.rig.launch import DSTRAIN, run
from tests.rig.runs import DDP1, DDP2, DDP3, ZERO2, ZERO3, assert_same, on, outcome_of, stop_after


def plain_reply(folder, prompt, new_tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = torch.tensor([tokenizer.encode(prompt)])
    reply = network.generate(tokens, max_new_tokens=new_tokens)[0, tokens.shape[1] :]
    return tokenizer.decode(reply, skip_special_tokens=True)


@on(DDP3, ZERO2, ZERO3)
def test_eval_counts_each_row_once(evaluate, job, layout):
    model, rows = job["model_name_or_path"], job["dataset"]
    scored = evaluate(
        layout,
        model_name_or_path=model,
        eval_dataset=rows,
        precision="fp32",
        per_device_eval_batch_size=1,
    )
    assert scored == {"eval_loss": pytest.approx(oracle.eval_loss(model, rows), abs=1e-5)}


@on(DDP3, ZERO3)
@pytest.mark.parametrize("size", [1, 4])
def test_replies_of_unequal_length_come_in_order(train, predict, job, tmp_path, layout, size):
    """With one prompt a rank, one has stopped while the other goes on, and then has none left."""
    rows = [
        {"prompt": "w1 w2 w3", "completion": " w9"},
        {"prompt": "w4", "completion": " w5 w6 w7 w8"},
        {"prompt": "w10 w11", "completion": " w12 w13"},
    ]
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    folder = train(DDP1, job, dataset=file, learning_rate=0.02, max_steps=25).output_dir
    lines = predict(
        layout, model_name_or_path=folder, dataset=file, per_device_eval_batch_size=size
    )
    assert lines == [row | {"prediction": row["completion"].strip()} for row in rows]


def test_a_prompt_is_found_in_every_shape_of_row(predict, model, tmp_path):
    user, reply = {"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}
    rows = [
        *({"messages": turns} for turns in ([user], [user, reply])),
        {"prompt": [user]},
        {"instruction": "w1 w2"},
        {"prompt": "w1 w2"},
        {"text": "w1 w2", "prediction": "theirs"},
    ]
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    lines = predict(
        DDP2, model_name_or_path=model, dataset=file, max_new_tokens=4, precision="fp32"
    )
    chat, plain = (
        plain_reply(model, text, 4) for text in ("<|user|> w1 w2 <|end|> <|assistant|>", "w1 w2")
    )
    assert [line["prediction"] for line in lines] == [chat] * 4 + [plain] * 2
    assert lines[-1]["input_prediction"] == "theirs"


def test_a_long_prompt_keeps_its_end(predict, pools, model, tmp_path):
    words = (tiny.WORDS * 2)[:150]
    file = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": " ".join(words)}])
    (line,) = predict(
        DDP1, model_name_or_path=model, dataset=file, max_new_tokens=8, precision="fp32"
    )
    assert "1 prompt(s) cut to their last 120 tokens" in pools[1].output
    assert line["prediction"] == plain_reply(model, " ".join(words[-120:]), 8)


@on(DDP2, ZERO3)
def test_samples_are_logged_once_and_change_nothing(train, job, tmp_path, layout):
    extra = {
        "eval_dataset": job["dataset"],
        "eval_steps": 2,
        "eval_samples": 3,
        "max_new_tokens": 3,
    }
    extra |= {"output_dir": tmp_path / "out", "gradient_checkpointing": True}
    train(layout, job, stop_after(3), **extra)
    folder = train(layout, job, **extra).output_dir
    assert_same(outcome_of(folder), oracle.train(**job))
    lines = oracle.read_rows(folder / "samples.jsonl")
    assert [line["step"] for line in lines] == [2] * 3 + [4] * 3 + [5] * 3
    assert lines[-3:] == [
        {
            "step": 5,
            "prompt": row["prompt"],
            "prediction": plain_reply(folder, row["prompt"], 3),
            "reference": row["completion"].strip(),
        }
        for row in oracle.read_rows(job["dataset"])[:3]
    ]


@pytest.mark.slow
def test_eval_takes_a_run_file_and_prints_json_once(job, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(job))
    options = {"eval_dataset": job["dataset"], "nproc": 2}
    ended = run([*DSTRAIN, "eval", "run.json", "--json"], options, tmp_path)
    loss = oracle.eval_loss(job["model_name_or_path"], job["dataset"])
    assert json.loads(ended.stdout) == {"eval_loss": pytest.approx(loss, abs=1e-5)}
    assert (
        ended.stderr.count("eval has no use for --adam_epsilon, --dataset, --global_batch_size")
        == 1
    )
    assert ended.stderr.count(f"it would start from, {job['model_name_or_path']}") == 1


def test_predict_loses_nothing_to_a_mistake(predict, model, tmp_path):
    rows = tiny.write_rows(tmp_path / "predictions.jsonl", [{"prompt": "w1"}])
    with pytest.raises(UserError, match="is a folder or the data"):
        predict(DDP2, model_name_or_path=model, dataset=rows)
    bad = tiny.write_rows(tmp_path / "bad.jsonl", [{"prompt": "w1"}, {"prompt": ""}])
    with pytest.raises(UserError, match="line 2: the prompt is empty"):
        predict(DDP2, model_name_or_path=model, dataset=bad)
    assert oracle.read_rows(rows) == [{"prompt": "w1"}]
