import json

import pytest
import torch
import torch.nn.functional as F
import transformers

from dstrain import UserError
from tests.rig import oracle, tiny
from tests.rig.runs import DDP1, DDP2, DDP3, ZERO2, ZERO3, assert_same, on, outcome_of, stop_after

AUTO = transformers.AutoModelForSequenceClassification
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.fixture(scope="module")
def jobs(sgd_job, tmp_path_factory):
    """Neither model has a head to classify with."""
    folder = tmp_path_factory.mktemp("classification")
    job = sgd_job | {"dataset": tiny.write_rows(folder / "rows.jsonl", tiny.labelled(23))}
    bert = tiny.save_model(
        folder / "bert", tiny.bert_config(**NO_DROPOUT), auto=transformers.AutoModel
    )
    return {"encoder": job | {"model_name_or_path": bert}, "decoder": job}


def logits_of(network, row):
    texts = [row["text"], *filter(None, [row.get("text_pair")])]
    return network(torch.tensor([tiny.word_tokenizer().encode(*texts)])).logits[0]


def expected(train, job):
    """The oracle starts from the head that dstrain draws on one plain process."""
    network = AUTO.from_pretrained(train(DDP1, job, learning_rate=0, max_steps=1).output_dir)

    def loss_of(network, rows):
        logits = torch.stack([logits_of(network, row) for row in rows])
        if network.num_labels == 1:
            return F.mse_loss(logits[:, 0], torch.tensor([row["label"] for row in rows]))
        return F.cross_entropy(
            logits, torch.tensor([network.config.label2id[row["label"]] for row in rows])
        )

    rows = oracle.read_rows(job["dataset"])
    return oracle.train(
        **job, network=network, examples=rows, loss_of=loss_of, make_optimizer=torch.optim.SGD
    )


@on(DDP3, ZERO2, ZERO3)
@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_it_follows_the_oracle(train, jobs, layout, kind):
    run = train(layout, jobs[kind], per_device_train_batch_size=2)
    assert "Forward    packed" in train.output
    assert_same(outcome_of(run.output_dir, AUTO), expected(train, jobs[kind]))
    config = json.loads((run.output_dir / "config.json").read_text())
    assert config["id2label"] == {"0": "maybe", "1": "no", "2": "yes"}


SIZES = {
    **{"vocab_size": 101, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "max_position_embeddings": 72, "initializer_range": 0.1},
    **{"pad_token_id": 7, "bos_token_id": 1, "eos_token_id": 2},  # The pad token is also a word.
}
MODERN = {
    "local_attention": 6,
    "global_attn_every_n_layers": 2,
    "cls_token_id": 1,
    "sep_token_id": 2,
}
# Each family's settings, and why it is not packed.
FAMILIES = {
    "roberta": (NO_DROPOUT, None),
    "modernbert": (MODERN | {"classifier_pooling": "mean"}, None),
    "qwen3_next": (
        {"num_key_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
        | {"num_experts": 0, "linear_num_key_heads": 2, "linear_num_value_heads": 2, "head_dim": 8}
        | {"rms_norm_eps": 0.1},  # The pad token's row of zeros would give a gradient of 70,000.
        None,
    ),
    "deberta-v2": (NO_DROPOUT | {"pooler_hidden_size": 32}, "no way to tell it where an example"),
    "eurobert": ({"num_key_value_heads": 2, "mask_token_id": 3}, "pools its tokens in a way of"),
}
MORE_FAMILIES = {
    "xlm-roberta": (NO_DROPOUT, None),
    "distilbert": (
        {"hidden_dim": 48, "dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0},
        None,
    ),
    "electra": (NO_DROPOUT, None),
    "albert": ({"classifier_dropout_prob": 0}, None),
    "gpt2": (dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0), None),
    "mistral": ({"num_key_value_heads": 2, "sliding_window": 4}, None),
    "gemma2": ({"num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 0.1}, None),
    "mpnet": (NO_DROPOUT, "no way to tell it where an example"),
    "mobilebert": (NO_DROPOUT | {"classifier_dropout": 0}, "would see each other"),
}


def family_job(job, folder, family):
    config = transformers.AutoConfig.for_model(
        family, **SIZES | (FAMILIES | MORE_FAMILIES)[family][0]
    )
    model = tiny.save_model(folder / family, config, auto=transformers.AutoModel)
    return job | {"model_name_or_path": model, "max_steps": 2}


@pytest.mark.parametrize(
    "family", [*FAMILIES, *(pytest.param(one, marks=pytest.mark.slow) for one in MORE_FAMILIES)]
)
def test_a_family_is_packed_or_says_why_not(train, jobs, tmp_path, family):
    """A packed row is longer than the model's table of positions, and than its window."""
    job, reason = (
        family_job(jobs["encoder"], tmp_path, family),
        (FAMILIES | MORE_FAMILIES)[family][1],
    )
    run = train(DDP1, job)
    assert f"Forward    {'padded' if reason else 'packed'}" in train.output
    assert reason in train.output if reason else "slower path" not in train.output
    assert_same(outcome_of(run.output_dir, AUTO), expected(train, job))


@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_packing_can_be_turned_off(train, jobs, kind):
    run = train(DDP2, jobs[kind], packing=False)
    assert "Forward    padded" in train.output
    assert_same(outcome_of(run.output_dir, AUTO), expected(train, jobs[kind]))


@pytest.mark.deepspeed
def test_it_resumes_across_layouts(train, jobs, tmp_path):
    job = jobs["encoder"]
    train(ZERO3, job, stop_after(1), output_dir=tmp_path / "out")
    train(DDP1, job, stop_after(2), output_dir=tmp_path / "out", packing=False)
    train(ZERO2, job, output_dir=tmp_path / "out")
    assert_same(outcome_of(tmp_path / "out", AUTO), expected(train, job))


@on(DDP2, ZERO3)
def test_regression_on_pairs(train, predict, jobs, tmp_path, layout):
    rows = [row | {"text_pair": "w1 w2"} for row in tiny.labelled(23, labels=(0.5, -1.25, 2.0))]
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    job = jobs["encoder"] | {"dataset": file, "learning_rate": 0.01}
    run = train(layout, job, eval_dataset=file)
    assert_same(outcome_of(run.output_dir, AUTO), expected(train, job))
    lines = predict(layout, model_name_or_path=run.output_dir, dataset=file, precision="fp32")
    with pytest.raises(UserError, match="predicts a number, and has no classes"):
        predict(layout, model_name_or_path=run.output_dir, dataset=file, top_k=2)
    both = torch.tensor([[line["prediction"], line["label"]] for line in lines]).double().T
    assert run.metrics["eval_mse"] == pytest.approx(F.mse_loss(*both).item(), abs=1e-5)
    assert run.metrics["eval_mae"] == pytest.approx(F.l1_loss(*both).item(), abs=1e-5)
    assert run.metrics["eval_pearson"] == pytest.approx(both.corrcoef()[0, 1].item(), abs=1e-5)


@on(DDP3, ZERO3)
@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_eval_and_predict_agree_with_plain_transformers(
    train, evaluate, predict, jobs, tmp_path, layout, kind
):
    rows = tiny.labelled(13, seed=3)
    tests = tiny.write_rows(tmp_path / "test.jsonl", rows)
    run = train(DDP1, jobs[kind], eval_dataset=tests)
    network = AUTO.from_pretrained(run.output_dir)
    with torch.no_grad():
        scores, numbers = torch.stack([logits_of(network, row) for row in rows]).softmax(1).max(1)
    said = [network.config.id2label[number] for number in numbers.tolist()]
    true = [row["label"] for row in rows]
    hits = [one for one, other in zip(said, true, strict=True) if one == other]
    f1 = sum(2 * hits.count(name) / (said + true).count(name) for name in set(true)) / 3

    common = {
        "model_name_or_path": run.output_dir,
        "precision": "fp32",
        "per_device_eval_batch_size": 2,
    }
    wanted = {"eval_loss": run.metrics["eval_loss"], "eval_accuracy": len(hits) / 13, "eval_f1": f1}
    assert evaluate(layout, eval_dataset=tests, **common) == pytest.approx(wanted, abs=1e-5)
    assert run.metrics["eval_f1"] == pytest.approx(f1)
    unlabelled = tiny.write_rows(tmp_path / "new.jsonl", [{"text": row["text"]} for row in rows])
    assert predict(layout, dataset=unlabelled, **common) == [
        {"text": row["text"], "prediction": name, "score": pytest.approx(score, abs=1e-5)}
        for row, name, score in zip(rows, said, scores.tolist(), strict=True)
    ]


def test_the_top_classes_come_with_their_probabilities(train, predict, jobs):
    job = jobs["encoder"]
    folder = train(DDP1, job, validation_split=0.2).output_dir
    network = AUTO.from_pretrained(folder)
    for top_k, count in ((2, 2), (9, 3), (0, 3)):
        lines = predict(DDP1, output_dir=folder, top_k=top_k)
        assert len(lines) == round(0.2 * len(oracle.read_rows(job["dataset"])))
        for line in lines:
            with torch.no_grad():
                scores, numbers = logits_of(network, line).softmax(0).topk(count)
            assert line["top_classes"] == [
                {"label": network.config.id2label[number], "score": pytest.approx(score, abs=1e-5)}
                for number, score in zip(numbers.tolist(), scores.tolist(), strict=True)
            ]
            assert line["prediction"] == line["top_classes"][0]["label"]
    with pytest.raises(UserError, match="--temperature is for causal_lm"):
        predict(DDP1, output_dir=folder, temperature=1)


@on(ZERO3)
def test_a_new_head_has_the_models_spread_and_follows_the_seed(train, jobs, layout):
    def head(seed):
        run = train(layout, jobs["decoder"], learning_rate=0, max_steps=1, seed=seed)
        return AUTO.from_pretrained(run.output_dir).score.weight

    assert head(1).std().item() == pytest.approx(0.1, rel=0.25)
    assert not torch.equal(head(1), head(2))


@on(DDP1, ZERO3)
def test_a_head_is_kept_for_its_own_classes_and_replaced_for_others(train, jobs, tmp_path, layout):
    first = train(DDP1, jobs["encoder"], class_names="yes,no,maybe").output_dir
    again = jobs["encoder"] | {"model_name_or_path": first, "learning_rate": 0, "max_steps": 1}
    before = AUTO.from_pretrained(first)
    kept = AUTO.from_pretrained(train(layout, again).output_dir)
    assert kept.config.id2label == {0: "yes", 1: "no", 2: "maybe"}
    assert torch.equal(kept.classifier.weight, before.classifier.weight)
    others = tiny.write_rows(tmp_path / "rows.jsonl", tiny.labelled(9, labels=(10, 9)))
    replaced = AUTO.from_pretrained(train(layout, again, dataset=others).output_dir)
    assert "has other classes" in train.output
    assert replaced.config.id2label == {0: "9", 1: "10"}
    assert torch.equal(replaced.bert.pooler.dense.weight, before.bert.pooler.dense.weight)


def test_the_best_accuracy_is_the_highest(train, jobs):
    job = jobs["encoder"] | {"eval_dataset": jobs["encoder"]["dataset"], "eval_steps": 1}
    folder = train(DDP1, job, metric_for_best_model="accuracy", max_steps=8).output_dir
    lines = [line for line in oracle.read_rows(folder / "metrics.jsonl") if "eval_f1" in line]
    best = max(lines, key=lambda line: line["eval_accuracy"])
    assert best["eval_accuracy"] > min(line["eval_accuracy"] for line in lines)
    assert (folder / "best").read_text() == f"checkpoint-{best['step']}\n"


def test_a_label_seen_only_in_evaluation_is_named(train, jobs, tmp_path):
    tests = tiny.write_rows(tmp_path / "test.jsonl", tiny.labelled(2, labels=("no", "never")))
    with pytest.raises(
        UserError, match="test.jsonl, line 2: the label 'never' is not one of the 3"
    ):
        train(DDP2, jobs["encoder"], eval_dataset=tests)


def test_a_stream_needs_its_classes_named(train, jobs):
    with pytest.raises(UserError, match="Give --class_names"):
        train(DDP1, jobs["encoder"], streaming=True)
    run = train(DDP2, jobs["encoder"], streaming=True, class_names="maybe,no,yes")
    assert_same(outcome_of(run.output_dir, AUTO), expected(train, jobs["encoder"]))


def test_a_model_without_a_head_cannot_be_scored(evaluate, jobs):
    job = jobs["encoder"]
    with pytest.raises(UserError, match="has no head to classify with"):
        evaluate(DDP1, model_name_or_path=job["model_name_or_path"], eval_dataset=job["dataset"])
