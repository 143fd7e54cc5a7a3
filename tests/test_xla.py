"""One XLA device, on XLA's CPU backend. `make test-xla` runs this in an environment of its own."""

import os
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import dstrain
from dstrain import UserError
from tests.rig import oracle, pool, tiny
from tests.rig.runs import assert_same, metrics, outcome_of, stop_after, train_with

pytestmark = pytest.mark.xla
TOLERANCE = 1e-4


def process_with(variables):
    """Yield a way to call functions in another process, which has these variables."""
    one = pool.Pool(1, "spawn")
    others = {name: value for name, value in os.environ.items() if name != "PJRT_DEVICE"}

    def call(function, *args, **kwargs):
        try:
            with mock.patch.dict(os.environ, others | variables, clear=True):
                return one.call(function, *args, **kwargs)[0]
        finally:
            call.output = one.output

    yield call
    one.close()


@pytest.fixture(scope="module")
def xla(private_cache):
    yield from process_with({"PJRT_DEVICE": "CPU"})


@pytest.fixture(scope="module")
def cpu(private_cache):
    yield from process_with({})


def losses(result):
    return [line["loss"] for line in metrics(result.output_dir)]


@pytest.mark.parametrize("changes", [{}, {"gradient_checkpointing": True}, {"ds_config": "zero3"}])
def test_a_language_model_matches_the_oracle(xla, job, tmp_path, changes):
    options = job | {"eval_dataset": job["dataset"], "per_device_train_batch_size": 4} | changes
    result = xla(dstrain.train, output_dir=tmp_path, **options)
    assert "XLA device on a CPU" in xla.output
    assert_same(outcome_of(tmp_path), oracle.train(**job), TOLERANCE)
    expected = oracle.eval_loss(tmp_path, job["dataset"])
    assert result.metrics["eval_loss"] == pytest.approx(expected, abs=TOLERANCE)
    assert xla(dstrain.evaluate, tmp_path)["eval_loss"] == pytest.approx(expected, abs=TOLERANCE)


def test_a_checkpoint_moves_to_a_cpu_and_back(xla, cpu, job, tmp_path):
    options = job | {"output_dir": tmp_path / "out"}
    assert xla(train_with, options, stop_after(2)).step == 2
    assert cpu(train_with, options, stop_after(4)).step == 4
    assert "on cpu" in cpu.output
    xla(train_with, options)
    assert_same(outcome_of(tmp_path / "out"), oracle.train(**job), TOLERANCE)


@pytest.mark.parametrize("kind", ["lora", "smoothing", "classification", "seq2seq"])
def test_the_other_padded_paths_match_a_cpu(xla, cpu, job, tmp_path, kind):
    job = job | {"disable_dropout": True}
    if kind == "classification":
        model = tiny.save_model(tmp_path / "m", tiny.bert_config(), auto=transformers.AutoModel)
        job |= {"model_name_or_path": model, "task": kind}
        job |= {"dataset": tiny.write_rows(tmp_path / "rows.jsonl", tiny.labelled(23))}
    elif kind == "seq2seq":
        auto = transformers.AutoModelForSeq2SeqLM
        job |= {"model_name_or_path": tiny.save_model(tmp_path / "m", tiny.t5_config(), auto=auto)}
    else:
        job |= (
            {"use_peft": True, "gradient_checkpointing": True}
            if kind == "lora"
            else {"label_smoothing_factor": 0.1}
        )
    on_xla = xla(dstrain.train, output_dir=tmp_path / "xla", **job)
    on_cpu = cpu(dstrain.train, output_dir=tmp_path / "cpu", **job)
    assert "on xla" in xla.output and "on cpu" in cpu.output
    assert losses(on_xla) == pytest.approx(losses(on_cpu), abs=TOLERANCE)


def test_bf16_stays_near_fp32(xla, job, tmp_path):
    options = job | {"precision": "bf16", "gradient_checkpointing_layers": 1}
    result = xla(dstrain.train, output_dir=tmp_path, **options)
    assert losses(result) == pytest.approx(oracle.train(**job).losses, abs=0.02)


def train_module(folder):
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 6), torch.nn.Tanh(), torch.nn.Linear(6, 6), torch.nn.Linear(6, 3)
    layers[2].weight = layers[0].weight
    data = torch.utils.data.TensorDataset(torch.randn(40, 6), torch.randint(3, (40,)))
    options = {"global_batch_size": 16, "max_steps": 7, "learning_rate": 1e-2, "precision": "fp32"}
    config = dstrain.RunConfig(output_dir=folder, **options)
    model, loss = torch.nn.Sequential(*layers), torch.nn.CrossEntropyLoss()
    trainer = dstrain.Trainer(model, loss, data, data, config=config)
    result, device = trainer.train(), next(model.parameters()).device.type
    assert dstrain.World().reduce(torch.ones(2, device=dstrain.World().device)).sum() == 2
    return device, losses(result), trainer.evaluate()["eval_loss"], trainer.predict(data)


def test_a_module_matches_a_cpu(xla, cpu, tmp_path):
    device, *on_xla = xla(train_module, tmp_path / "xla")
    other, *on_cpu = cpu(train_module, tmp_path / "cpu")
    assert (device, other) == ("xla", "cpu")
    torch.testing.assert_close(on_xla, on_cpu, atol=TOLERANCE, rtol=0)
    weights = (load_file(tmp_path / name / "model.safetensors") for name in ("xla", "cpu"))
    torch.testing.assert_close(*weights, atol=TOLERANCE, rtol=0)


class Compilations(dstrain.Callback):
    def __init__(self):
        self.counts = []

    def on_step(self, progress):
        from torch_xla.debug.metrics import metric_data

        self.counts.append(metric_data("CompileTime")[0])


def count_compilations(options):
    dstrain.train(callbacks=[counter := Compilations()], **options)
    return counter.counts


def test_compilations_stop_after_the_first_steps(xla, job, tmp_path):
    rows = [
        {"prompt": "w1", "completion": " w2" * (1 + (37 * number) % 101)} for number in range(240)
    ]
    options = job | {"dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows), "max_steps": 30}
    options |= {"global_batch_size": 8, "per_device_train_batch_size": 2, "warmup_steps": 3}
    counts = xla(count_compilations, options | {"output_dir": tmp_path / "out"})
    assert counts[0] < counts[5] == counts[-1], counts


@pytest.mark.parametrize(
    "changes",
    [{"precision": "fp16"}, {"task": "kto"}, {"neftune_noise_alpha": 5}, {"backend": "deepspeed"}],
)
def test_what_it_cannot_run_is_refused(xla, job, tmp_path, changes):
    if "task" in changes:
        changes |= {"dataset": tiny.write_rows(tmp_path / "pairs.jsonl", tiny.preferences(4))}
    with pytest.raises(UserError, match="XLA device"):
        xla(dstrain.train, **job | changes | {"output_dir": tmp_path / "out"})
