"""Faults to plant in the real code, each a context manager that is entered on every rank."""

import contextlib
from dataclasses import replace
from unittest import mock

import torch

from dstrain.workflows.check.run import check


def check_with(fault, options):
    with fault() if fault else contextlib.nullcontext():
        return check(**options)


def _wrapped(owner, name, wrapper):
    """`wrapper` gets the original, and then the call's arguments."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **more: wrapper(original, *args, **more))


def _engines():
    from dstrain.engines.ddp import DDPEngine
    from dstrain.workflows.preflight import is_installed

    yield DDPEngine
    if is_installed("deepspeed"):
        from dstrain.engines.zero.engine import ZeroEngine

        yield ZeroEngine


@contextlib.contextmanager
def scaled_gradient(factor):
    with contextlib.ExitStack() as stack:
        for kind in _engines():
            stack.enter_context(
                _wrapped(kind, "backward", lambda own, engine, loss: own(engine, loss * factor))
            )
        yield


def only_the_last_micro_batch():
    from dstrain.engines.ddp import DDPEngine

    def forward(own, engine, compute, last):
        engine.model.zero_grad()
        return own(engine, compute, last=last)

    return _wrapped(DDPEngine, "forward", forward)


@contextlib.contextmanager
def leaking_attention(only_in_training=False):
    """A block's mask is only causal. It starts after the start-up probe, which would refuse it."""
    from dstrain.models.packed_sequences import PackedSequences
    from dstrain.models.probe import Probe

    def mask(own, sequences, pieces, keys, rule, like):
        right = own(sequences, pieces, keys, rule, like)
        if only_in_training and not torch.is_grad_enabled():
            return right
        return torch.full_like(right, -torch.inf).triu(1 + right.shape[1] - right.shape[0])

    def choose_path(own, *arguments, **more):
        path = own(*arguments, **more)
        planted.enter_context(_wrapped(PackedSequences, "_mask", mask))
        return path

    with contextlib.ExitStack() as planted, _wrapped(Probe, "choose_path", choose_path):
        yield


def unmasked_padding():
    from dstrain.models.tasks import classification

    def inputs(own, *arguments):
        masked = own(*arguments)
        return masked | {"attention_mask": torch.ones_like(masked["attention_mask"])}

    return _wrapped(classification.Padding, "masked_inputs", inputs)


def optimizer_not_loaded():
    from dstrain.engines.base import BaseEngine

    def load(own, engine, state):
        own(engine, {"model": state["model"]})

    return _wrapped(BaseEngine, "load_state", load)


def optimizer_not_saved():
    from dstrain.engines.base import BaseEngine

    def state(own, engine):
        return (entry for entry in own(engine) if entry[0][:2] != ("optimizer", "state"))

    return _wrapped(BaseEngine, "state", state)


def doubled_learning_rate():
    from dstrain.engines.base import BaseEngine

    def step(own, engine, hyperparameters, **hooks):
        return own(engine, {"lr": 2 * hyperparameters["lr"]}, **hooks)

    return _wrapped(BaseEngine, "step", step)


def masked_stop_token():
    from dstrain.data.encoders.language import LanguageEncoder

    def pair(own, encoder, shape):
        example = own(encoder, shape)
        example.labels[-1] = -100
        return example

    return _wrapped(LanguageEncoder, "_pair", pair)


def extra_first_token():
    from dstrain.data.encoders.language import LanguageEncoder

    def conversation(own, encoder, shape, counts):
        system = {"role": "system", "content": "w0"}
        trained = tuple(index + 1 for index in shape.trained)
        longer = replace(shape, messages=[system, *shape.messages], trained=trained)
        return own(encoder, longer, counts)

    return _wrapped(LanguageEncoder, "_conversation", conversation)


def stale_export():
    from dstrain.checkpoint import exporter

    def save(own, tensors, *arguments, **more):
        own(tensors | {min(tensors): tensors[min(tensors)] + 1e-3}, *arguments, **more)

    return _wrapped(exporter, "save_file", save)


def a_slow_machine():
    from dstrain.workflows.check import shrinking

    return mock.patch.object(shrinking, "_OPERATIONS_ON_A_CORE", 1)


def lost_chat_template():
    from dstrain.workflows.finetune import run

    def assets(own, *arguments):
        return {name: file for name, file in own(*arguments).items() if "template" not in name}

    return _wrapped(run, "ready_to_serve", assets)


def lost_stop_tokens():
    from dstrain.workflows.finetune import run

    return mock.patch.object(run, "ready_to_serve", lambda assets, *_: assets)


def no_gradient_for_lora_a():
    from dstrain.engines.ddp import DDPEngine

    def backward(own, engine, loss):
        own(engine, loss)
        for name, parameter in engine.trained.items():
            parameter.grad *= ".lora_A." not in name

    return _wrapped(DDPEngine, "backward", backward)
