"""`dstrain chat`, beside plain transformers."""

import contextlib
import io
import os
import pty
from unittest import mock

import pytest
import transformers

from dstrain.cli import main
from tests.rig import tiny
from tests.rig.launch import flags
from tests.rig.runs import DDP1, stop_after


def chat_over_pipes(words, lines):
    stdout, stderr = io.StringIO(), io.StringIO()
    with (
        mock.patch("sys.stdin", io.StringIO("".join(f"{line}\n" for line in lines))),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        return main(["chat", *words]), stdout.getvalue(), stderr.getvalue()


@pytest.fixture
def chat(pools):
    def run(model, lines, status=0, **options):
        words = [str(model), *flags({"precision": "fp32", "max_new_tokens": 4} | options)]
        ((ended, replies, run.said),) = pools[1].call(chat_over_pipes, words, lines)
        assert ended == status, run.said
        return replies.splitlines()

    return run


def plain_replies(folder, lines, system=None, remembered=99):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    head, turns = [{"role": "system", "content": system}] if system else [], []
    for line in lines:
        turns.append({"role": "user", "content": line})
        seen = head + turns[-1 - 2 * remembered :]
        prompt = tokenizer.apply_chat_template(
            seen, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = network.generate(**prompt, max_new_tokens=4)[0, prompt["input_ids"].shape[1] :]
        turns.append(
            {"role": "assistant", "content": tokenizer.decode(tokens, skip_special_tokens=True)}
        )
    return [turn["content"] for turn in turns[1::2]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its replies depend on all that came before."""
    config = tiny.llama_config(tie_word_embeddings=False, initializer_range=0.3)
    return tiny.save_model(tmp_path_factory.mktemp("model"), config)


def test_a_line_in_gives_a_reply_out_and_the_history_is_kept(chat, model):
    lines = ["w1 w2", "w3", "w1 w2"]
    replies = chat(model, lines, system="w7 w8")
    assert replies == plain_replies(model, lines, "w7 w8") != plain_replies(model, lines)
    assert replies[0] != replies[2]
    assert "the reply was cut at --max_new_tokens" in chat.said


def test_a_long_history_loses_its_oldest_exchanges_but_not_the_system_prompt(chat, model):
    lines = [" ".join(tiny.WORDS[start : start + 45]) for start in (0, 20, 40)]
    assert chat(model, lines, system="w7") == plain_replies(model, lines, "w7", remembered=1)
    assert chat.said.count("no longer sees its oldest 1 exchange(s)") == 1
    assert len(chat(model, ["w1", " ".join(tiny.WORDS * 2)], status=2)) == 1
    assert "makes a prompt of 191 tokens, and 124 fit" in chat.said


def test_it_takes_a_run_a_checkpoint_and_an_adapter_and_stops(chat, train, model, tmp_path):
    turns = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w5 w6"}]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": turns}])
    options = {"model_name_or_path": model, "dataset": rows, "precision": "fp32", "use_peft": True}
    options |= {"learning_rate": 0.01, "max_steps": 21, "output_dir": str(tmp_path / "out")}
    (tmp_path / "run.yaml").write_text("".join(f"{k}: {v}\n" for k, v in options.items()))
    train(DDP1, options, stop_after(20))
    for name in ("out/checkpoint-20", "out/latest", "out"):
        assert chat(tmp_path / name, ["w1"]) == ["w5 w6"]
    train(DDP1, options)
    assert chat(tmp_path / "run.yaml", ["w1"], precision="bf16") == ["w5 w6"]
    assert "the result of the run" in chat.said
    assert "notice" not in chat.said


def test_it_samples_by_the_seed_and_as_the_model_asks(chat, model, tmp_path):
    lines, greedy = ["w1", "w2"], plain_replies(model, ["w1", "w2"])
    sampled = chat(model, lines, temperature=3)
    assert greedy != sampled != chat(model, lines, temperature=3, seed=1)
    config = tiny.llama_config(tie_word_embeddings=False, initializer_range=0.3)
    asking = tiny.save_model(tmp_path / "asking", config)
    transformers.GenerationConfig(do_sample=True, temperature=3.0).save_pretrained(asking)
    assert chat(asking, lines) == sampled
    assert chat(asking, lines, do_sample=False) == greedy


def test_the_models_text_stays_text(chat, train, tmp_path):
    text = "[b]\x1b[2J\r\u202e\té😀"
    template = "{% for m in messages %}{{ m.role[0] }}{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}a{% endif %}"
    tokenizer = tiny.byte_tokenizer(chat_template=template)
    model = tiny.save_model(tmp_path / "m", tiny.llama_config(vocab_size=300), tokenizer)
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": text}]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": turns}])
    options = {"model_name_or_path": model, "dataset": rows, "precision": "fp32"}
    folder = train(DDP1, options, learning_rate=0.02, max_steps=40).output_dir
    assert chat(folder, ["?"], max_new_tokens=40) == ["[b]\\x1b[2J\\r\\u202e\té😀"]


@pytest.mark.parametrize(
    ("template", "options", "cause"),
    [
        (None, {}, "has no chat template"),
        ("{{ messages[-1].content }}", {"system": "w1"}, "leaves the system prompt out"),
        ("{{ raise_exception('no system role') }}", {"system": "w1"}, "no system role"),
        (tiny.TEMPLATE, {"do_sample": False, "top_p": 0.5}, "--top_p is for sampling"),
        (tiny.TEMPLATE, {"learning_rate": 1}, "chat has no use for --learning_rate"),
    ],
)
def test_mistakes_are_told_before_the_weights_load(chat, tmp_path, template, options, cause):
    tiny.llama_config().save_pretrained(tmp_path)
    tiny.word_tokenizer(template).save_pretrained(tmp_path)
    assert chat(tmp_path, ["w1"], status=2, **options) == []
    assert cause in chat.said


def chat_on_a_terminal(words, typed):
    """A reply to `w9` gets Ctrl-C, as Python raises it, after its first word."""
    from dstrain.workflows.finetune.chatting import Chat

    def reply(self, text, write):
        def until_interrupted(piece):
            write(piece)
            if text == "w9" and piece:
                raise KeyboardInterrupt

        prompts.append([turn["content"] for turn in self.history.turns])
        return original(self, text, until_interrupted)

    original, prompts = Chat.reply, []
    keyboard, terminal = pty.openpty()
    os.write(keyboard, typed)
    with (
        os.fdopen(keyboard),
        os.fdopen(terminal) as stdin,
        mock.patch("sys.stdin", stdin),
        mock.patch.object(Chat, "reply", reply),
        contextlib.redirect_stdout(stdout := io.StringIO()),
    ):
        return main(["chat", *words]), stdout.getvalue().splitlines(), prompts


def test_on_a_terminal_ctrl_c_stops_a_reply_and_ctrl_d_leaves(pools, model):
    words = [model, "--precision", "fp32", "--max_new_tokens", "4"]
    typed = b"w9\n\nw1\n/clear\nw1\n\x04"
    ((status, replies, histories),) = pools[1].call(chat_on_a_terminal, words, typed)
    first_word = plain_replies(model, ["w9"])[0].split()[0]
    assert (status, histories) == (0, [[], ["w9", first_word], []])
    assert replies[::2] == [first_word, *plain_replies(model, ["w1"])]
