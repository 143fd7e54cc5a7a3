"""Selective recomputation frees memory, and changes no gradient."""

import weakref
from dataclasses import replace

import pytest
import torch

from dstrain import RunConfig
from dstrain.data.examples import Example
from dstrain.models.paths import ForwardPath
from dstrain.models.recomputation import recomputable, selective_recomputation
from tests.models.test_kernels import model_of


def run(model, path, autocast):
    """Return the gradients, and how many inputs of linear layers the forward pass keeps."""
    path.install(model)
    inputs = weakref.WeakSet()
    hooks = [
        layer.register_forward_pre_hook(lambda _, args: inputs.add(args[0].untyped_storage()))
        for layer in model.model.modules()
        if isinstance(layer, torch.nn.Linear)
    ]
    examples = [Example.of(list(range(first, first + 20)), 3) for first in (0, 30)]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        loss = path.losses(model, path.collate(examples, torch.device("cpu")), summed=True)[0]
    kept = len(inputs)
    for hook in hooks:
        hook.remove()
    return torch.autograd.grad(loss, list(model.parameters())), kept


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_no_input_of_a_projection_is_kept(family, autocast):
    model = model_of(family)
    path = replace(ForwardPath.tuned(model, RunConfig(), "cpu"), skips_rows=False)
    expected, kept = run(model, replace(path, recomputes=False), autocast)
    assert kept == 4 * model.config.num_hidden_layers
    actual, kept = run(model, path, autocast)
    assert kept == 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_an_output_that_was_changed_in_place_is_saved():
    states, weight = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    with selective_recomputation():
        loss = (recomputable(torch.neg, states).mul_(2) * weight).sum()
    loss.backward()
    assert weight.grad.tolist() == [-2, -2, -2]
