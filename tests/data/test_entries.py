"""A source's own entry, and the options that other trainers' files ask for."""

import json

import pytest

from dstrain import RunConfig, UserError
from tests.rig import data, tiny
from tests.rig.runs import DDP1, DDP2, assert_same, metrics, outcome_of, stop_after

CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize("streaming", [False, True])
def test_each_source_has_its_own_slice_and_columns(tmp_path, streaming):
    one = tiny.write_rows(tmp_path / "one.jsonl", [{"Q": n, "a": "x", "weight": 3} for n in "123"])
    (two := tmp_path / "two.csv").write_text("Exported on Monday\n\nbody;id\nhello;1\nworld;2\n")
    entries = [
        {"path": one, "split": "train[1:]", "columns": {"prompt": "{{ Q }}?", "completion": "A"}},
        {"path": str(two), "max_samples": "1", "columns": {"text": "body"}},
    ]
    sampler = data.corpus(
        json.dumps(entries), streaming=streaming, max_steps=1, shuffle=False
    ).training
    examples = next(sampler.draws(data.Position(), 3)).examples
    assert list(map(data.shown, examples)) == ["2?[x</s>]", "3?[x</s>]", "[hello</s>]"]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"columns": {"text": "body"}}, "line 1: the row has no column body; its columns are text"),
        ({"columns": {"text": "{{ body }}"}}, "the template of the column text fails"),
        ({"columns": {"text": "{{ text"}}, "is not valid Jinja"),
        ({"columns": {"text": "{{ text.__class__.__mro__ }}"}}, "unsafe"),
        ({"colums": {}}, "has the key colums; did you mean columns"),
        ({"max_samples": 0}, "has no valid max_samples"),
        ({"config": "en"}, "has no config en"),
    ],
)
def test_a_wrong_entry_is_named(tmp_path, entry, message):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "a"}, {"text": "b"}])
    with pytest.raises(UserError, match=message):
        data.corpus([{"path": path} | entry])


def test_a_changed_mapping_is_not_served_from_the_cache(tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{"a": "one", "b": "two"}])
    shown = [data.first_epoch([{"path": path, "columns": {"text": name}}]) for name in "ab"]
    assert shown == [["[one</s>]"], ["[two</s>]"]]


def test_a_system_prompt_and_variables_fill_in_for_the_rows_own(tmp_path):
    template = "{{ mood }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    tokenizer = tiny.byte_tokenizer(chat_template=template + "{{ 'a:' * add_generation_prompt }}")
    own = {"messages": CHAT, "system": "own", "chat_template_kwargs": {"mood": "?"}}
    path = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}, own])
    assert data.first_epoch(path, tokenizer, system_prompt="S", chat_template_kwargs="mood=!") == [
        "!s:S</s>u:a</s>a:[b</s>]",
        "?s:own</s>u:a</s>a:[b</s>]",
    ]
    with pytest.raises(UserError, match="--system_prompt has no place in a pair of strings"):
        data.first_epoch(tiny.write_rows(tmp_path / "p.jsonl", tiny.pairs(1)), system_prompt="S")


def test_a_number_of_examples_is_held_out_over_all_sources(tmp_path):
    paths = [tiny.write_rows(tmp_path / f"{n}.jsonl", tiny.pairs(n)) for n in (7, 13)]
    corpus = data.corpus(paths, validation_split=5)
    assert (corpus.shape.examples, len(corpus.evaluation["eval"])) == (15, 5)
    with pytest.raises(UserError, match="nothing to train on"):
        data.corpus(paths, validation_split=20)


def test_a_long_prompt_of_a_pair_keeps_its_end(train, job, tmp_path):
    def losses(name, prompt, **options):
        rows = [row | {"prompt": prompt} for row in tiny.preferences(10)]
        dataset = tiny.write_rows(tmp_path / f"{name}.jsonl", rows)
        return outcome_of(train(DDP1, job, dataset=dataset, max_steps=2, **options).output_dir)

    assert_same(losses("long", "w1 w2 w3 w4", max_prompt_length=2), losses("short", "w3 w4"))


def test_special_tokens_are_trained_and_exported(train, job):
    import transformers

    result = train(DDP1, job, special_tokens="eos_token=<stop>,pad_token=<unk>", max_steps=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.output_dir)
    model = transformers.AutoModelForCausalLM.from_pretrained(result.output_dir)
    assert (tokenizer.eos_token, tokenizer.eos_token_id, tokenizer.pad_token) == (
        "<stop>",
        101,
        "<unk>",
    )
    assert model.config.vocab_size == 102 and model.generation_config.eos_token_id[0] == 101


def test_tokens_per_step_sets_a_batch_that_a_resume_keeps(train, job, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "w1 " * n} for n in (4, 14) * 20])
    options = job | {"dataset": rows, "global_batch_size": None, "tokens_per_step": 40}
    for layout in (DDP1, DDP2):
        assert metrics(train(layout, options).output_dir)[0]["num_tokens"] == 40
    options |= {"tokens_per_rank": True, "output_dir": tmp_path / "out"}
    train(DDP2, options, stop_after(2))
    train(DDP1, options)
    assert [line["num_tokens"] for line in metrics(tmp_path / "out")] == [80, 160, 240, 320, 400]
    with pytest.raises(UserError, match="--tokens_per_step was 40, and is now 60"):
        train(DDP1, options, tokens_per_step=60)
    with pytest.raises(UserError, match="both set the global batch"):
        train(DDP1, options, global_batch_size=4)


def test_an_interval_may_be_a_share_of_the_run(train, job):
    options = {"eval_dataset": job["dataset"], "eval_steps": 0.4, "logging_steps": 0.5}
    folder = train(DDP1, job | options, save_steps=0.7).output_dir
    assert [line["step"] for line in metrics(folder, "eval_loss")] == [2, 4, 5]
    assert [line["step"] for line in metrics(folder)] == [3, 5]
    assert sorted(one.name for one in folder.glob("checkpoint-*")) == [
        "checkpoint-4",
        "checkpoint-5",
    ]
    with pytest.raises(UserError, match="a whole number from 1, or a share"):
        RunConfig(save_steps=1.5)
