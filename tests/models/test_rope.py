"""--rope_scaling trains the model that transformers builds from the exported config."""

import pytest
import torch
import transformers

import dstrain
from dstrain import UserError
from tests.rig import adapters, oracle, tiny
from tests.rig.runs import DDP1, DDP2, assert_same, on, outcome_of

CAUSAL = transformers.AutoModelForCausalLM
YARN = {"rope_type": "yarn", "factor": 8}
KINDS = [
    YARN,
    {"rope_type": "dynamic", "factor": 8},
    pytest.param({"type": "linear", "factor": 8}, marks=pytest.mark.slow),
    pytest.param(
        {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        marks=pytest.mark.slow,
    ),
    pytest.param(
        {"rope_type": "longrope", "factor": 8, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4},
        marks=pytest.mark.slow,
    ),
]


@pytest.fixture(scope="module")
def job(sgd_job, tmp_path_factory):
    """Many of the rows are longer than the model's own 16 positions."""
    config = tiny.llama_config(max_position_embeddings=16)
    model = tiny.save_model(tmp_path_factory.mktemp("short"), config)
    return sgd_job | {"model_name_or_path": model, "max_steps": 2}


def each_from_scratch(network, examples):
    """transformers would keep the dynamic frequencies of an earlier, longer example."""
    total = 0
    for tokens, start in examples:
        network(tokens[None, :1])
        total += oracle.mean_loss(network, [(tokens, start)]) * (len(tokens) - start)
    return total / sum(len(tokens) - start for tokens, start in examples)


@on(DDP2.split(sequence=2))
@pytest.mark.parametrize("scaling", KINDS, ids=lambda one: next(iter(one.values())))
def test_it_follows_the_oracle_past_the_models_length(train, job, layout, scaling):
    folder = train(layout, job, rope_scaling=scaling).output_dir
    assert "truncated" not in train.output
    config = transformers.AutoConfig.from_pretrained(folder)
    assert config.rope_parameters["rope_type"] == next(iter(scaling.values()))
    assert config.rope_parameters["factor"] == 8
    network = CAUSAL.from_pretrained(job["model_name_or_path"], config=config)
    settings = {"make_optimizer": torch.optim.SGD, "loss_of": each_from_scratch}
    assert_same(outcome_of(folder), oracle.train(**job, network=network, **settings))


def test_an_adapter_keeps_its_scaling(train, evaluate, job, tmp_path):
    run = train(DDP1, job | adapters.LORA, rope_scaling=YARN, eval_dataset=job["dataset"])
    loss = pytest.approx(run.metrics["eval_loss"], abs=1e-5)
    assert evaluate(DDP1, model_name_or_path=run.output_dir, precision="fp32")["eval_loss"] == loss
    dstrain.export(run.output_dir, tmp_path / "merged", merge=True)
    assert oracle.eval_loss(tmp_path / "merged", job["dataset"]) == loss
    with pytest.raises(UserError, match="rope_scaling"):
        train(
            DDP1, job | adapters.LORA, output_dir=run.output_dir, rope_scaling=YARN | {"factor": 9}
        )


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"rope_type": "yran", "factor": 2}, "did you mean yarn"),
        ({"rope_type": "yarn"}, "needs a factor"),
        ({"rope_type": "linear", "factor": 2, "beta_fast": 1}, "linear takes no beta_fast"),
        ({"rope_type": "llama3", "factor": 2}, "transformers refuses"),
    ],
)
def test_bad_scaling_is_refused(train, job, scaling, message):
    with pytest.raises(UserError, match=message):
        train(DDP1, job, rope_scaling=scaling)
