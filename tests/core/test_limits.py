"""Past a limit, an input is refused by name and at once. Its text never steers the terminal."""

import json

import pytest

from dstrain import RunConfig, UserError, cli
from dstrain.config.run_file import read_run_file
from dstrain.core import limits
from tests.rig import plans, tiny
from tests.rig.data import corpus
from tests.rig.runs import ROOT


def test_aliases_that_expand_without_end_are_refused(tmp_path):
    levels = ["a0: &a0 [x, x, x, x, x, x, x, x, x]"]
    levels += [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    (file := tmp_path / "run.yaml").write_text("\n".join(levels))
    with pytest.raises(UserError, match="aliases expand to over"):
        read_run_file(file)
    file.write_text("dataset: &rows [a.jsonl, b.jsonl]\neval_dataset: *rows\n")
    assert read_run_file(file)["eval_dataset"] == ["a.jsonl", "b.jsonl"]


@pytest.mark.parametrize("text", ["dataset: &a [*a]", "dataset: " + "[" * 60 + "]" * 60])
def test_a_run_file_that_is_nested_too_deeply_is_refused(tmp_path, text):
    (file := tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match="nested more than 50 levels"):
        read_run_file(file)


def test_a_template_that_never_ends_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.25)
    loops = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": turns}])
    with pytest.raises(UserError, match=r"the chat template has run for 0\.25 s"):
        corpus(
            rows, tiny.byte_tokenizer(chat_template=loops + "{{ messages }}"), skip_bad_rows=True
        )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "x" * 5_000_000}, "5,000,000 characters"),
        ({"prompt": "x" * 5_000_000, "completion": "y"}, "characters of text"),
        ({"messages": [{"role": "user", "content": "x"}] * 2001}, "2,001 messages"),
    ],
    ids=["text", "prompt", "messages"],
)
def test_a_row_that_is_too_large_is_a_bad_row(tmp_path, row, message):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "short"}, row])
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        corpus(rows)
    assert corpus(rows, skip_bad_rows=True).shape.examples == 1


@pytest.mark.parametrize(
    "name", ["global_batch_size", "lora_r", "max_length", "num_train_epochs", "dataset_num_proc"]
)
def test_an_option_has_a_largest_value(name):
    with pytest.raises(UserError, match=f"--{name} .* less than or equal to"):
        RunConfig(**{name: 10**12})


def test_so_has_a_batch_that_is_only_implied():
    with pytest.raises(UserError, match="examples a step, and the limit is"):
        plans.plan(per_device_train_batch_size=2**11, gradient_accumulation_steps=2**11)


@pytest.mark.parametrize("words", [("plan", "--world_size"), ("train", "--nproc")])
def test_so_has_a_commands_own_flag(capsys, words):
    assert cli.main([*words, str(10**9)]) == 2
    assert "should be a whole number from 1 to" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["data", "plan"])
@pytest.mark.parametrize("last_line", ["", "\x1b[2J"])
def test_no_control_character_reaches_the_terminal(model, tmp_path, capsys, command, last_line):
    rows = tmp_path / "ro\x1b]0;title\x07ws.jsonl"
    rows.write_text(json.dumps({"text": "w1 \x1b[2J\x9b\u202e w2"}) + f"\n{last_line}")
    flags = ["--model_name_or_path", model, "--dataset", str(rows), "--output_dir", "o\x1b[2Jut"]
    assert cli.main([command, *flags]) == (2 if last_line else 0)
    said = "".join(capsys.readouterr())
    assert "\\x1b]0;title" in said
    assert not set(said) & set("\x1b\x07\x9b\u202e")


def test_the_manual_states_every_limit():
    page = (ROOT / "docs/limits.md").read_text()
    values = [value for name, value in vars(limits).items() if name.isupper()]
    assert [value for value in values if f"{value:,}" not in page] == []
