"""One run file, trained by `trl sft` and by dstrain."""

import pytest
import yaml

import dstrain
from tests.rig import peer, tiny
from tests.rig.pool import Pool
from tests.rig.runs import metrics

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>\n{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|end|>\n{% endgeneration %}{% else %}{{ m.content }}<|end|>\n{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def turn(role, text):
    return [{"role": role, "content": text.strip()}]


CASES = {
    "text": (lambda a, b: {"text": a + b, "label": 1}, {}),
    "strings": (lambda a, b: {"prompt": a, "completion": b}, {"label_smoothing_factor": 0.1}),
    "messages": (lambda a, b: {"messages": turn("user", a) + turn("assistant", b)}, {}),
    "assistant_only": (
        lambda a, b: {"messages": (turn("user", a) + turn("assistant", b[:12])) * 2},
        {"assistant_only_loss": True},
    ),
    "turns": (lambda a, b: {"prompt": turn("user", a), "completion": turn("assistant", b)}, {}),
}


@pytest.fixture(scope="module")
def trl():
    pool = Pool(1)
    yield pool
    pool.close()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_losses_are_trls(case, trl, pools, tmp_path):
    make, keys = CASES[case]
    tokenizer = tiny.byte_tokenizer(tiny.SPECIAL[3:], chat_template=TEMPLATE)
    model = tiny.save_model(tmp_path / "model", tiny.llama_config(vocab_size=261), tokenizer)
    (tmp_path / "rows").mkdir()
    tiny.write_rows(tmp_path / "rows/train.jsonl", [make(*row.values()) for row in tiny.pairs(20)])
    keys = keys | {"model_name_or_path": model, "dataset_name": str(tmp_path / "rows")}
    keys |= {"bf16": False, "use_cpu": True, "train_sampling_strategy": "sequential"}
    keys |= {"max_length": 100, "learning_rate": 1e-3, "warmup_steps": 0.2, "logging_steps": 1}
    keys |= {"output_dir": str(tmp_path / "theirs"), "weight_decay": 0.1, "adam_epsilon": 1e-4}
    (file := tmp_path / "run.yaml").write_text(yaml.safe_dump(keys))

    (expected,) = trl.call(peer.train_run_file, file)
    pools[1].call(dstrain.train, file, output_dir=tmp_path / "ours")
    assert len(expected) == 9  # TRL's three epochs, in batches of eight
    losses = [line["loss"] for line in metrics(tmp_path / "ours")]
    assert losses == pytest.approx(expected, abs=1e-4, rel=0)
