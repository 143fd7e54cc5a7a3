"""`--train_on each_turn`, through whole runs, on a template that drops earlier reasoning."""

import json
import random

import pytest
import torch
import transformers

import dstrain
from dstrain.cli import main
from tests.rig import oracle, tiny
from tests.rig.launch import flags
from tests.rig.runs import (
    DDP1,
    DDP2,
    DDP3,
    ZERO2,
    ZERO3,
    assert_same,
    metrics,
    on,
    outcome_of,
    stop_after,
)
from tests.workflows.check.faults import check_with

# The prompt opens the reasoning with w0, as DeepSeek R1's does with <think>. w1 closes it.
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|> "
    "{% if loop.last and m.reasoning_content %}w0 {{ m.reasoning_content }} w1 {% endif %}"
    "{{ m.content }} <|end|> {% endfor %}"
    "{% if add_generation_prompt %}<|assistant|> w0 {% endif %}"
)


def conversations(count, seed=0):
    draw = random.Random(seed)

    def words(most):
        return " ".join(draw.choices(tiny.WORDS[2:], k=draw.randint(1, most)))

    def exchange():
        reply = {"role": "assistant", "content": words(6), "reasoning_content": words(12)}
        return {"role": "user", "content": words(9)}, reply

    return [[turn for _ in range(1 + n % 4) for turn in exchange()] for n in range(count)]


def as_served(messages):
    """Return, for each reply, the tokens of its prompt and of what the model is to generate."""
    tokenizer, history, examples = tiny.word_tokenizer(), "", []
    for question, reply in zip(messages[::2], messages[1::2], strict=True):
        history += f"<|user|> {question['content']} <|end|> <|assistant|> "
        prompt = tokenizer.encode(history + "w0")
        answer = tokenizer.encode(f"{reply['reasoning_content']} w1 {reply['content']} <|end|>")
        examples.append((torch.tensor(prompt + answer), len(prompt)))
        history += f"{reply['content']} <|end|> "
    return examples


def loss_of(network, served):
    return oracle.mean_loss(network, [example for turns in served for example in turns])


def write(path, chats):
    return tiny.write_rows(path, [{"messages": messages} for messages in chats])


@pytest.fixture(scope="module")
def job(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("each_turn")
    return job | {
        "model_name_or_path": tiny.save_model(folder / "m", None, tiny.word_tokenizer(TEMPLATE)),
        "dataset": write(folder / "rows.jsonl", conversations(23)),
        "train_on": "each_turn",
    }


@pytest.fixture(scope="module")
def expected(job):
    return oracle.train(**job, examples=list(map(as_served, conversations(23))), loss_of=loss_of)


@on(DDP1, DDP2, ZERO3)
@pytest.mark.parametrize("packing", [True, False], ids=["packed", "padded"])
def test_a_step_holds_every_turn_of_its_conversations(train, job, expected, layout, packing):
    run = train(layout, job, packing=packing, per_device_train_batch_size=2)
    assert_same(outcome_of(run.output_dir), expected)
    assert "notice: the chat template" not in train.output


@on(DDP2, ZERO2)
@pytest.mark.parametrize("streaming", [False, True], ids=["cached", "streamed"])
def test_it_resumes_on_another_layout(train, job, expected, layout, streaming):
    folder = train(layout, job, stop_after(2), streaming=streaming).output_dir
    train(DDP3, job, streaming=streaming, output_dir=folder)
    assert "at step 2" in train.output
    assert_same(outcome_of(folder), expected)


def test_evaluation_scores_every_turn(train, job, tmp_path):
    tests = conversations(5, seed=1)
    rows = write(tmp_path / "test.jsonl", tests)
    folder = train(DDP2, job, eval_dataset=rows, eval_samples=2, max_new_tokens=2).output_dir
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    loss = pytest.approx(loss_of(network, map(as_served, tests)).item(), abs=1e-5)
    assert metrics(folder, "eval_loss")[-1]["eval_loss"] == loss
    assert dstrain.evaluate(folder)["eval_loss"] == loss


def test_data_shows_each_turn_as_an_example(job, capsys):
    options = {name: job[name] for name in ("model_name_or_path", "dataset", "train_on")}
    assert main(["data", *flags(options), "--json"]) == 0
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == [
        {"input_ids": tokens.tolist(), "labels": [-100] * start + tokens[start:].tolist()}
        for messages in conversations(23)
        for tokens, start in as_served(messages)
    ]


def test_check_passes_even_if_a_row_ends_with_the_user(pools, job, tmp_path):
    chats = conversations(12)
    chats[1].pop()
    options = job | {"dataset": write(tmp_path / "rows.jsonl", chats), "output_dir": tmp_path / "o"}
    result, _ = pools[2].call(check_with, None, options)
    verdicts = {finding.name: finding.verdict for finding in result.findings}
    assert result.passed and verdicts["template"] == verdicts["stop token"] == "pass"


def test_without_it_the_run_says_what_is_lost(train, job):
    train(DDP1, job, train_on="assistant", max_steps=1)
    earlier_turns = sum(len(messages) // 2 - 1 for messages in conversations(23))
    assert train.output.count(f"drops the reasoning of {earlier_turns} trained turn(s). Pass") == 1
