from functools import partial

import pytest
import torch
import transformers

from dstrain import UserError
from dstrain.engines.optim.optimizers import parameter_groups
from tests.rig import oracle
from tests.rig.runs import (
    DDP1,
    DDP2,
    SGD,
    ZERO2,
    ZERO2_OFFLOAD,
    ZERO3,
    ZERO3_OFFLOAD,
    assert_same,
    on,
    outcome_of,
)

# Where the gradient is near 0, dividing by its size magnifies rounding without bound; an epsilon
# of this size keeps the comparison about the rule.
EPS = 1e-4
ELEMENTWISE = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    "ASGD": {},
    "Adam": {"eps": EPS},
    "AdamW": {"eps": EPS, "amsgrad": True},
    "Adadelta": {"rho": 0.8},
    "Adagrad": {"eps": EPS, "initial_accumulator_value": 0.1},
    "Adamax": {"eps": EPS},
    "NAdam": {"eps": EPS},
    "RAdam": {},
    "RMSprop": {"eps": EPS, "momentum": 0.5},
}


class ByFormula(torch.optim.Optimizer):
    def __init__(self, groups, lr, rule):
        super().__init__(groups, {"lr": lr})
        self.rule, self.count = rule, 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for group in self.param_groups:
            for weight in group["params"]:
                update = self.rule(weight, self.state[weight], group["weight_decay"], self.count)
                weight -= group["lr"] * update


def lion(weight, state, decay, count):
    """Algorithm 2 of Chen et al. 2023."""
    momentum = state.get("m", 0)
    state["m"] = 0.99 * momentum + 0.01 * weight.grad
    return torch.sign(0.9 * momentum + 0.1 * weight.grad) + decay * weight


def lamb(weight, state, decay, count):
    """Algorithm 2 of You et al. 2020."""
    state["m"] = 0.9 * state.get("m", 0) + 0.1 * weight.grad
    state["v"] = 0.999 * state.get("v", 0) + 0.001 * weight.grad**2
    ratio = state["m"] / (1 - 0.9**count) / ((state["v"] / (1 - 0.999**count)).sqrt() + EPS)
    return weight.norm() / (ratio + decay * weight).norm() * (ratio + decay * weight)


@on(DDP2, ZERO2, ZERO3)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_against_torch(train, job, layout, name):
    arguments = dict(ELEMENTWISE[name])
    expected = oracle.train(**job, make_optimizer=partial(getattr(torch.optim, name), **arguments))
    run = train(
        layout,
        job,
        optim=name.upper(),
        adam_epsilon=arguments.pop("eps", None),
        optim_args=arguments,
    )
    assert_same(outcome_of(run.output_dir), expected)


@on(DDP2, ZERO3)
def test_rprop_against_torch(train, job, layout):
    job = job | {"weight_decay": 0.0}
    expected = oracle.train(**job, make_optimizer=torch.optim.Rprop)
    assert_same(
        outcome_of(train(layout, job, optim="rprop", adam_epsilon=None).output_dir), expected
    )


@pytest.mark.parametrize(
    "layout",
    [
        DDP2,
        pytest.param(ZERO3, marks=pytest.mark.deepspeed),
        pytest.param(ZERO2_OFFLOAD, marks=[pytest.mark.deepspeed, pytest.mark.slow]),  # a compile
    ],
    ids=str,
)
def test_lion_against_its_paper(train, job, layout):
    run = train(layout, job, optim="lion_32bit", adam_epsilon=None)
    assert ("CPULion" in train.output) == (layout is ZERO2_OFFLOAD)
    assert_same(
        outcome_of(run.output_dir),
        oracle.train(**job, make_optimizer=partial(ByFormula, rule=lion)),
    )


@pytest.mark.parametrize(
    ("name", "reference"),
    [("LAMB", partial(ByFormula, rule=lamb)), ("Adafactor", torch.optim.Adafactor)],
)
def test_rules_that_need_full_tensors(train, job, name, reference):
    run = train(DDP2, job, optim=name, ds_config="zero0", adam_epsilon={"LAMB": EPS}.get(name))
    assert_same(outcome_of(run.output_dir), oracle.train(**job, make_optimizer=reference))


def test_muon_against_torch(train, job):
    class Both:
        def __init__(self, groups, lr):
            (embedding, *hidden), norms = groups[0]["params"], groups[1]
            muon = torch.optim.Muon(hidden, lr, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
            rest = [groups[0] | {"params": [embedding]}, norms]
            self.parts = [muon, torch.optim.AdamW(rest, lr, eps=EPS)]
            self.param_groups = [group for part in self.parts for group in part.param_groups]

        def step(self):
            for part in self.parts:
                part.step()

    # torch orthogonalises in bf16, which turns a last-bit difference in a gradient into 2^-8 of
    # the update. At this rate, that stays within the usual tolerance.
    job = job | {"learning_rate": 1e-4, "max_steps": 2}
    actual = outcome_of(train(DDP1, job, optim="muon").output_dir)
    assert_same(actual, oracle.train(**job, make_optimizer=Both))


def test_lbfgs_against_torch(train, job):
    """Each iteration divides by a difference of gradients and so magnifies rounding: take few."""
    job = job | SGD | {"max_grad_norm": 0, "max_steps": 2}
    run = train(DDP2, job, optim="lbfgs", optim_args="max_iter=2", lr_scheduler_type="constant")

    network = transformers.AutoModelForCausalLM.from_pretrained(job["model_name_or_path"])
    examples = oracle.read_examples(job["model_name_or_path"], job["dataset"])
    optimizer = torch.optim.LBFGS(network.parameters(), lr=0.1, max_iter=2)

    def closure(batch):
        optimizer.zero_grad()
        loss = oracle.mean_loss(network, batch)
        loss.backward()
        return loss

    losses = [
        optimizer.step(partial(closure, examples[start : start + 10])).item() for start in (0, 10)
    ]
    actual = outcome_of(run.output_dir)
    assert actual.losses == pytest.approx(losses, abs=1e-5)
    torch.testing.assert_close(actual.weights, network.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.deepspeed
@pytest.mark.parametrize(
    ("layout", "options", "kernel"),
    [
        (ZERO3, {}, "DeepSpeed FusedAdam"),
        (ZERO3_OFFLOAD, {}, "DeepSpeed CPUAdam"),
        (ZERO3_OFFLOAD, {"torch_optimizer": True}, "torch, fused"),
        (ZERO2, {"optim": "adamw_torch_fused"}, "torch, fused"),
    ],
    ids=str,
)
def test_the_kernel_is_chosen_and_named(train, job, layout, options, kernel):
    run = train(layout, job | options)
    assert f"AdamW ({kernel})" in train.output
    assert_same(outcome_of(run.output_dir), oracle.train(**job))


def test_a_bad_argument_is_refused_before_the_model_is_read(train, job):
    with pytest.raises(UserError, match="SGD refuses its arguments: Nesterov"):
        train(DDP1, job | SGD, optim_args="nesterov=true", model_name_or_path="/nowhere")


def test_biases_and_norms_are_not_decayed():
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9)
    )
    decayed, exempt = parameter_groups(model, 0.1)
    assert (decayed["weight_decay"], {p.ndim for p in decayed["params"]}) == (0.1, {2})
    assert (exempt["weight_decay"], {p.ndim for p in exempt["params"]}) == (0.0, {1})
