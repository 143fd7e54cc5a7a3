import pytest
import torch
import transformers
from safetensors.torch import save_file

from dstrain import UserError
from tests.rig import oracle, tiny
from tests.rig.runs import DDP1, DDP2, DDP3, ZERO2, ZERO3, assert_same, on, outcome_of, stop_after

AUTO = transformers.AutoModelForSeq2SeqLM


@pytest.fixture(scope="module")
def job(sgd_job, tmp_path_factory):
    model = tiny.save_model(tmp_path_factory.mktemp("t5"), tiny.t5_config(), auto=AUTO)
    return sgd_job | {"model_name_or_path": model, "disable_dropout": True}


def loss_of(network, examples):
    losses = [
        network(tokens[None, :start], labels=tokens[None, start:]).loss * (len(tokens) - start)
        for tokens, start in examples
    ]
    return sum(losses) / sum(len(tokens) - start for tokens, start in examples)


def expected(job, **config):
    network = AUTO.from_pretrained(job["model_name_or_path"], **config)
    return oracle.train(**job, network=network, loss_of=loss_of, make_optimizer=torch.optim.SGD)


@on(DDP3, ZERO2, ZERO3)
def test_it_follows_the_oracle(train, job, layout):
    run = train(layout, job, per_device_train_batch_size=2)
    assert_same(outcome_of(run.output_dir, AUTO), expected(job, dropout_rate=0.0))
    assert AUTO.from_pretrained(run.output_dir).config.dropout_rate == 0.1


@on(DDP2, ZERO3)
def test_bart_keeps_every_layer(train, job, tmp_path, layout):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16, "layerdrop": 0.5}
    halves = {f"{half}_{key}": sizes[key] for half in ("encoder", "decoder") for key in sizes}
    config = transformers.BartConfig(vocab_size=101, d_model=16, **halves)
    job = job | {"model_name_or_path": tiny.save_model(tmp_path / "bart", config, auto=AUTO)}
    plain = expected(job, dropout=0.0, encoder_layerdrop=0.0, decoder_layerdrop=0.0)
    assert_same(outcome_of(train(layout, job).output_dir, AUTO), plain)
    assert "LayerDrop is turned off" in train.output


@pytest.mark.deepspeed
def test_it_resumes_across_layouts(train, job, tmp_path):
    train(ZERO2, job, stop_after(1), output_dir=tmp_path / "out")
    train(ZERO3, job, stop_after(2), output_dir=tmp_path / "out")
    train(DDP1, job, output_dir=tmp_path / "out")
    assert_same(outcome_of(tmp_path / "out", AUTO), expected(job, dropout_rate=0.0))


@on(DDP2, ZERO3)
def test_eval_and_predict_agree_with_plain_transformers(evaluate, predict, job, tmp_path, layout):
    model, file = job["model_name_or_path"], tiny.write_rows(tmp_path / "a.jsonl", tiny.pairs(5))
    network, examples = AUTO.from_pretrained(model), oracle.read_examples(model, file)
    common = {"model_name_or_path": model, "precision": "fp32", "per_device_eval_batch_size": 2}
    loss = pytest.approx(loss_of(network, examples).item(), abs=1e-5)
    assert evaluate(layout, eval_dataset=file, **common) == {"eval_loss": loss}
    replies = [
        network.generate(tokens[None, :end], max_new_tokens=5)[0] for tokens, end in examples
    ]
    lines = predict(layout, dataset=file, max_new_tokens=5, **common)
    texts = tiny.word_tokenizer().batch_decode(replies, skip_special_tokens=True)
    assert [line["prediction"] for line in lines] == texts


def test_a_task_that_the_model_cannot_do_is_refused(train, job, model):
    with pytest.raises(UserError, match="t5 model, not a causal language model"):
        train(DDP1, job, task="causal_lm")
    with pytest.raises(UserError, match="llama model, not an encoder-decoder"):
        train(DDP1, job, task="seq2seq", model_name_or_path=model)


@on(DDP1, ZERO3)
def test_a_head_that_only_the_weights_show_to_be_untied_is_kept(train, job, tmp_path, layout):
    """As Flan-T5's is."""
    network = AUTO.from_pretrained(job["model_name_or_path"])
    network.lm_head.weight = torch.nn.Parameter(torch.randn_like(network.shared.weight) / 10)
    folder = tiny.save_model(tmp_path / "flan", tiny.t5_config(), auto=AUTO)
    weights = {name: weight.detach() for name, weight in network.named_parameters()}
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    job = job | {"model_name_or_path": folder}
    assert_same(outcome_of(train(layout, job).output_dir, AUTO), expected(job, dropout_rate=0.0))


def test_predict_reads_the_column_that_training_does(predict, job, tmp_path):
    def reply(row):
        file = tiny.write_rows(tmp_path / "rows.jsonl", [row])
        model = job["model_name_or_path"]
        return predict(DDP1, model_name_or_path=model, dataset=file, max_new_tokens=2)

    assert len(reply({"source": "", "question": "w1", "answer": "w2"})) == 1
    with pytest.raises(UserError, match="source is empty"):
        reply({"source": "", "question": "w1"})
