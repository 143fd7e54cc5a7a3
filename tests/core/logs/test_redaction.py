import pytest

from dstrain.core.logs.redaction import may_be_same, redact, redacted

HUB_TOKEN = "hf_" + "aB3" * 12


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tcp://me:p@ss@node:29500/x", "tcp://***@node:29500/x"),
        (
            "https://a.invalid/d.csv?v=2&X-Amz-Signature=ab1&sig=c",
            "https://a.invalid/d.csv?v=2&X-Amz-Signature=***&sig=***",
        ),
        ("d.csv?access_token=abc&rows=3", "d.csv?access_token=***&rows=3"),
        ('{"comet": {"api_key": "abc"}}', '{"comet": {"api_key": "***"}}'),
        ("--optim_args {'password': 'abc'} is wrong", "--optim_args {'password': '***'} is wrong"),
        ("run.py --hub_token abcdefgh --seed 1", "run.py --hub_token *** --seed 1"),
        ("Authorization: Bearer abcdefgh.ijk", "Authorization: Bearer ***"),
        (f"runs/try_{HUB_TOKEN}/out", "runs/try_***/out"),
        ("https://u:ab/cd@host/x", "https://***@host/x"),
        ("password: hunter2hunter2", "password: ***"),
        ("the key is s3cr3t-v4lue.", "the key is ***."),
    ],
)
def test_secrets_are_masked(monkeypatch, text, expected):
    monkeypatch.setenv("STORE_API_KEY", "s3cr3t-v4lue")
    assert redact(text) == expected == redact(expected)


@pytest.mark.parametrize(
    "text",
    [
        "loss_per_token=1.5 of postgres and SmolLM2-135M at http://node:80/a@b",
        "--hub_token is not an option",
        "pad_token='</s>', eos_token=end, max_new_tokens=24, tokenizer=org/name",
        "https://hub.invalid/org/model@main and me@mail.invalid",
        "question and <|im_end|> in /home/me/.ssh/id",
        "org/hf_model-of-a-rather-long-name-for-a-model",
    ],
)
def test_other_text_stays_as_it_is(monkeypatch, text):
    variables = {"SORT_KEY": "question", "EOS_TOKEN": "<|im_end|>", "SSH_KEY": "/home/me/.ssh/id"}
    variables |= {"CACHE_KEY": "SmolLM2-135M", "DB_PASSWORD": "postgres"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert redact(text) == text


def test_a_masked_value_is_not_a_changed_one():
    assert may_be_same("a/***/b", "a/secret/b") and may_be_same("a/secret/b", "a/***/b")
    assert not may_be_same("a/***/b", "a/secret/c") and not may_be_same(1, 2)


def test_nested_content():
    content = {"a": [{"Api-Key": "x", "token": None}], "added_tokens": ["<a>"], "b": HUB_TOKEN}
    masked = {"a": [{"Api-Key": "***", "token": None}], "added_tokens": ["<a>"], "b": "***"}
    assert redacted(content) == masked
