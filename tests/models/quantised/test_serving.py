"""After a QLoRA run: evaluating, predicting, merging, and loading the adapter elsewhere."""

import json
import re
import shutil

import pytest
import torch

import dstrain
from dstrain import UserError
from dstrain.workflows.finetune.chatting import open_chat
from tests.rig import adapters, oracle, quantised, tiny
from tests.rig.adapters import CAUSAL, TOKENS
from tests.rig.runs import DDP1, ZERO3, on, train_with

pytestmark = pytest.mark.bitsandbytes


@pytest.fixture(scope="module")
def run(pools, job, tmp_path_factory):
    options = job | {"output_dir": tmp_path_factory.mktemp("run"), "eval_dataset": job["dataset"]}
    return pools[1].call(train_with, options | {"learning_rate": 1.0})[0]


def test_the_merge_is_into_the_weights_that_were_trained_on(run, job, model, plain, tmp_path):
    merged = adapters.assert_merges(plain, run.output_dir)
    assert not list(run.output_dir.parent.glob("*-merged/quantization_config.json"))
    assert not hasattr(merged.config, "quantization_config")
    loss = oracle.mean_loss(merged, oracle.read_examples(model, job["dataset"])).item()
    assert loss == pytest.approx(run.metrics["eval_loss"], abs=1e-5)
    dstrain.export(run.output_dir, tmp_path / "original", merge=True, merge_into="original")
    logits = adapters.load_adapter(model, run.output_dir)(input_ids=TOKENS).logits
    torch.testing.assert_close(CAUSAL.from_pretrained(tmp_path / "original")(TOKENS).logits, logits)


def test_a_base_that_has_moved_or_changed_is_named(train, job, plain, tmp_path):
    base = shutil.copytree(job["model_name_or_path"], tmp_path / "base")
    folder, out = train(DDP1, job, model_name_or_path=base).output_dir, tmp_path / "merged"
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"no longer in .*base\n.*--base_model"):
        dstrain.export(folder, out, merge=True)
    with pytest.raises(
        UserError, match="does not hold the weights that the adapter was trained on"
    ):
        dstrain.export(folder, out, merge=True, base_model=plain)
    with pytest.raises(UserError, match="--merge_into is for --merge"):
        dstrain.export(folder, out, merge_into="original")
    dstrain.export(folder, out, merge=True, base_model=moved)
    logits = adapters.load_adapter(plain, folder)(input_ids=TOKENS).logits
    torch.testing.assert_close(CAUSAL.from_pretrained(out)(TOKENS).logits, logits)
    lora = train(DDP1, job, load_in_4bit=False, max_steps=1).output_dir
    with pytest.raises(
        UserError, match="--merge_into is for an adapter that was trained on a quant"
    ):
        dstrain.export(lora, tmp_path / "other", merge=True, merge_into="original")


@on(DDP1, ZERO3)
def test_an_adapter_is_scored_on_the_base_that_it_was_trained_on(
    run, evaluate, job, tmp_path, layout
):
    dstrain.export(run.output_dir, adapter := tmp_path / "adapter")  # It has no record of the run.
    rows, loss = {"eval_dataset": job["dataset"], "precision": "fp32"}, run.metrics["eval_loss"]
    for model in (adapter, run.output_dir / "checkpoint-4"):
        scores = evaluate(layout, model_name_or_path=model, **rows)
        assert scores["eval_loss"] == pytest.approx(loss, abs=1e-5)
    network = adapters.load_adapter(job["model_name_or_path"], adapter)
    wanted = oracle.mean_loss(network, oracle.read_examples(adapter, job["dataset"])).item()
    scores = evaluate(layout, model_name_or_path=adapter, load_in_4bit=False, **rows)
    assert scores["eval_loss"] == pytest.approx(wanted, abs=1e-5) and abs(wanted - loss) > 1e-4


def test_predict_and_chat_reply_as_the_merged_model_does(run, predict, tmp_path):
    dstrain.export(run.output_dir, merged := tmp_path / "merged", merge=True)
    rows = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "w3 w4"}, {"prompt": "w50"}])
    options, replies = {"max_new_tokens": 8, "precision": "fp32"}, []
    for model in (run.output_dir, merged):
        replies.append(said := predict(DDP1, model_name_or_path=model, dataset=rows, **options))
        with open_chat(str(model), None, options) as chat:
            chat.reply("w7 w8", said.append)
    assert replies[0] == replies[1] and len(replies[0]) > 2


@pytest.mark.slow
def test_the_model_cards_code_loads_the_model_that_was_trained(train, job, tmp_path):
    base = tiny.save_model(
        tmp_path / "base", tiny.llama_config(hidden_size=40, intermediate_size=48)
    )
    run = train(DDP1, job, model_name_or_path=base, eval_dataset=job["dataset"])
    code = re.search(r"```python\n(.*?)```", (run.output_dir / "README.md").read_text(), re.S)[1]
    exec(code, names := {"name": str(run.output_dir)})
    served = quantised.in_training_precision(names["model"])
    loss = oracle.mean_loss(served, oracle.read_examples(base, job["dataset"])).item()
    assert loss == pytest.approx(run.metrics["eval_loss"], abs=1e-5)
    saved = json.loads((run.output_dir / "quantization_config.json").read_text())
    assert names["quantised"].to_dict().items() >= saved.items()
