"""Kernels give what the model's own code gives, and go only where that code is the same."""

import contextlib
import dataclasses
import functools
from unittest import mock

import peft
import pytest
import torch
import transformers

from dstrain import UserError
from dstrain.models import fused_lora, head, kernels, paths
from dstrain.models.fusing import fuse
from dstrain.models.gradient_check import GradientCheck
from dstrain.workflows.finetune.prepared import PreparedModel
from tests.models.test_paths import FAMILIES
from tests.rig import adapters, oracle, tiny
from tests.rig.runs import DDP1, assert_same, outcome_of


def model_of(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family][0] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():  # norms start at 1, which would hide a lost weight
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def loss_and_gradients(model, shape=(2, 9)):
    torch.manual_seed(0)
    tokens = torch.randint(101, shape)
    loss = model(tokens, labels=tokens).loss
    return loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def fused_kinds(model):
    kinds = {type(module).__name__ for module in model.modules() if "forward" in vars(module)}
    return {kind for kind in ("RMSNorm", "Attention", "MLP") if any(kind in one for one in kinds)}


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("llama", {"RMSNorm", "Attention", "MLP"}),
        ("qwen3", {"RMSNorm", "Attention", "MLP"}),
        ("gemma3_text", {"RMSNorm", "Attention", "MLP"}),
        ("cohere", {"MLP"}),  # it rotates neighbours, not halves
        ("gpt2", set()),
    ],
)
def test_fusing_keeps_the_gradients_and_can_be_undone(family, kinds):
    model = model_of(family).eval()
    expected = loss_and_gradients(model)
    fuse(model, kernels.FUSED)
    assert fused_kinds(model) == kinds
    torch.testing.assert_close(loss_and_gradients(model), expected)
    fuse(model, None)
    assert not fused_kinds(model)


@pytest.mark.parametrize("changes", [{}, {"lora_dropout": 0.3}, {"use_rslora": True}], ids=str)
def test_fused_lora_has_pefts_gradients(changes):
    model = model_of("llama", attention_bias=True)
    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False, **changes)
    wrapped = peft.get_peft_model(model, config).train()
    expected = loss_and_gradients(model)
    fuse(model, kernels.FUSED)
    with mock.patch.object(peft.tuners.lora.Linear, "forward", side_effect=AssertionError):
        torch.testing.assert_close(loss_and_gradients(model), expected)
    tokens = torch.arange(9)[None]
    with wrapped.disable_adapter():
        base = model_of("llama", attention_bias=True)
        torch.testing.assert_close(model(tokens).logits, base(tokens).logits)


def test_an_unknown_activation_is_left_alone():
    fuse(model := model_of("llama", hidden_act="relu"), kernels.FUSED)
    assert fused_kinds(model) == {"RMSNorm", "Attention"}


@pytest.mark.slow
def test_compiled_kernels_serve_every_length():
    model, shapes = model_of("llama", num_hidden_layers=1), [(1, 9), (1, 32), (3, 2), (1, 5000)]
    expected = [loss_and_gradients(model, shape) for shape in shapes]
    fuse(model, kernels.compiled())
    graphs = torch._dynamo.utils.counters["stats"]
    before, actual = graphs["unique_graphs"], [loss_and_gradients(model, shapes[0])]
    assert graphs["unique_graphs"] > before
    with torch.compiler.set_stance("fail_on_recompile"):
        actual += [loss_and_gradients(model, shape) for shape in shapes[1:]]
    torch.testing.assert_close(actual, expected)


@contextlib.contextmanager
def a_wrong_norm():
    wrong = dataclasses.replace(kernels.FUSED, norm=lambda states, *_: states)
    with mock.patch.object(paths, "FUSED", wrong):
        yield


@contextlib.contextmanager
def norms_without_a_gradient():
    def backward(*_):
        raise UserError("the fused norm was reached")

    def announce(_):  # The probe is over by then.
        stack.enter_context(mock.patch.object(kernels._RMSNorm, "backward", backward))

    with contextlib.ExitStack() as stack, mock.patch.object(PreparedModel, "announce", announce):
        yield


def test_the_kernels_stay_when_the_model_starts_to_train(train, job):
    with pytest.raises(UserError, match="the fused norm was reached"):
        train(DDP1, job, [norms_without_a_gradient])


@contextlib.contextmanager
def doubling_the_backward_of(function):
    backward = function.backward

    def doubled(*arguments):
        first, *rest = backward(*arguments)
        return 2 * first, *rest

    with mock.patch.object(function, "backward", doubled):
        yield


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (kernels._RMSNorm, "the norm"),
        (kernels._Rotation, "the rotary embedding"),
        (kernels._Gate, "the activation"),
        (head._SummedLoss, "the loss"),
        (fused_lora.DownProjection, "LoRA"),
    ],
)
def test_the_probe_rules_out_a_wrong_backward_pass(train, sgd_job, function, name):
    job = sgd_job | adapters.LORA | {"max_steps": 2}
    run = train(DDP1, job, [functools.partial(doubling_the_backward_of, function)])
    assert f"the gradient of {name} would differ" in train.output
    assert_same(adapters.adapter_outcome(run.output_dir), adapters.expected(train, job))


def test_the_probe_rules_out_a_kernel_that_is_wrong_only_in_training():
    def norm(states, *settings):
        return kernels.FUSED.norm(states, *settings) + float(states.requires_grad)

    check = GradientCheck(torch.device("cpu"), torch.float32, 1e-3)
    watched = check.watching(dataclasses.replace(kernels.FUSED, norm=norm))
    with torch.no_grad():
        watched.norm(torch.randn(1, 3, 8), torch.ones(8), 1e-6, 0.0)
    assert check.fault == "the output of the norm would differ from plain PyTorch's"


@contextlib.contextmanager
def no_compiler():
    with mock.patch.object(kernels.Kernels, "try_out", side_effect=OSError("no g++")):
        yield


@pytest.mark.parametrize(
    ("fault", "options", "said", "path"),
    [
        (a_wrong_norm, {}, "goes without fused kernels: the losses would differ", "loss\n"),
        (no_compiler, {"torch_compile": True}, "a working C++ compiler", "loss, fused"),
        (contextlib.nullcontext, {"fused_kernels": False, "tf32": True}, "needs a GPU", "loss\n"),
    ],
)
def test_what_cannot_be_used_is_left_out_with_a_notice(train, job, fault, options, said, path):
    run = train(DDP1, job, [fault], **options)
    assert said in train.output
    assert f"packed, chunked {path}" in train.output
    assert_same(outcome_of(run.output_dir), oracle.train(**job))


def test_only_decoders_are_compiled(train, job, tmp_path):
    model = tiny.save_model(tmp_path, tiny.t5_config(), auto=transformers.AutoModelForSeq2SeqLM)
    with pytest.raises(UserError, match="--torch_compile is for causal_lm and dpo"):
        train(DDP1, job, model_name_or_path=model, torch_compile=True)
