"""What a micro-batch would cost on a GPU: host synchronisations, attention shapes, and bytes."""

import contextlib
import traceback
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from dstrain import RunConfig
from dstrain.data.examples import Example
from dstrain.models.kernels import PLAIN, Kernels
from dstrain.models.paths import ForwardPath
from dstrain.models.tasks.causal_lm import CausalLM

# The host waits for these, since it needs their values or the size of their result.
_SYNCHRONISING = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "_unique2",
    "equal",
    "bincount",
}
_PRODUCTS = {"mm", "addmm", "addmm_", "bmm"}
# These touch only some of their first argument's elements.
_GATHERS = {"embedding", "index", "index_select", "gather"}
_SCATTERS = {"scatter_", "index_fill_", "index_copy_", "index_add_", "index_put_"}
_FLOPS, _BYTES_PER_SECOND = 660e12, 2.6e12  # what an H100 sustains


class Counting(TorchDispatchMode):
    """Roofline seconds are by operator. Attention is left out of them."""

    def __init__(self):
        super().__init__()
        self.synchronisations, self.products, self.memory_bound = [], Counter(), Counter()

    @property
    def memory_bound_share(self):
        return self.memory_bound.total() / (self.memory_bound.total() + self.products.total())

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        inputs = list(filter(torch.is_tensor, tree_leaves(args)))
        if _waits(name, args, kwargs, inputs):
            self.synchronisations.append(f"{name} at {_caller()}")
        result = func(*args, **kwargs)
        outputs = [one for one in tree_leaves(result) if torch.is_tensor(one) and one.is_cuda]
        is_free = func.is_view or "empty" in name or "varlen" in name or name == "_unsafe_view"
        if outputs and not is_free:
            self._add(name, inputs, outputs)
        return result

    def _add(self, name, inputs, outputs):
        if name in _GATHERS:
            moved = 2 * _bytes(outputs)
        elif name in _SCATTERS:
            moved = 2 * _bytes(inputs[1:])
        else:
            moved = _bytes(outputs) + (0 if "zeros" in name else _bytes(inputs))
        if name in _PRODUCTS:
            flops = 2 * outputs[0].numel() * inputs[-2].shape[-1]
            self.products[name] += max(flops / _FLOPS, moved / _BYTES_PER_SECOND)
        else:
            self.memory_bound[name] += moved / _BYTES_PER_SECOND


def _waits(name, args, kwargs, inputs):
    if name == "_to_copy":
        target = kwargs.get("device") or args[0].device
        return target.type != args[0].device.type and not kwargs.get("non_blocking")
    if name == "copy_":
        crosses = args[0].is_cuda != args[1].is_cuda and not any(args[2:])
        return crosses and args[0].data_ptr() != args[1].data_ptr()  # gloo returns a host alias.
    is_masked = name == "index" and any(one.dtype == torch.bool for one in inputs[1:])
    return (name in _SYNCHRONISING or is_masked) and inputs[0].is_cuda


def _bytes(tensors):
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _caller():
    frames = [one for one in traceback.extract_stack()[:-2] if "/torch/" not in one.filename]
    return f"{frames[-1].filename}:{frames[-1].lineno}"


@contextlib.contextmanager
def shapes_for_cudnn():
    """Yield the set of the shapes of attention that torch would be free to give to cuDNN."""
    shapes, attend = set(), F.scaled_dot_product_attention

    def record(query, key, *arguments, **keywords):
        if query.is_cuda and torch.backends.cuda.cudnn_sdp_enabled():
            shapes.add((query.shape, key.shape))
        return attend(query, key, *arguments, **keywords)

    with mock.patch.object(F, "scaled_dot_product_attention", record):
        yield shapes


class _FusedNorm(torch.autograd.Function):
    """Moves the bytes that CUDA's fused RMSNorm does. A CPU build of torch decomposes it."""

    @staticmethod
    def forward(ctx, states, _shape, weight, _epsilon):
        ctx.save_for_backward(states, weight)
        return states.clone()

    @staticmethod
    def backward(ctx, upstream):
        states, weight = ctx.saved_tensors
        return upstream * states, None, torch.empty_like(weight), None


class _Compiled(torch.autograd.Function):
    """Moves the bytes that a compiled function does: each pass reads and writes a tensor once."""

    @staticmethod
    def forward(ctx, name, *arguments):
        counts = ctx.counts = _get_current_dispatch_mode()
        before = counts.memory_bound.copy()
        outputs = getattr(PLAIN, name)(*arguments)
        counts.memory_bound, ctx.name, ctx.arguments = before, f"compiled {name}", arguments
        counts._add(ctx.name, list(filter(torch.is_tensor, arguments)), tree_leaves(outputs))
        return outputs

    @staticmethod
    def backward(ctx, *upstream):
        wanted = zip(ctx.arguments, ctx.needs_input_grad[1:], strict=True)
        gradients = [torch.empty_like(one) if is_wanted else None for one, is_wanted in wanted]
        read = [*upstream, *filter(torch.is_tensor, ctx.arguments)]
        if (
            ctx.name == "compiled rotate"
        ):  # It is linear in the states, so it needs only the angles.
            del read[2:4]
        if ctx.name == "compiled norm" and ctx.needs_input_grad[2]:
            read *= 2  # The weight's gradient is a second reduction, over the other dimension.
        ctx.counts._add(ctx.name, read, list(filter(torch.is_tensor, gradients)))
        return None, *gradients


_COMPILED = Kernels(
    "compiled", *(partial(_Compiled.apply, one) for one in ("norm", "rotate", "gate"))
)


def count_micro_batch(config, lora=False, flash=True, examples=32, compiled=False):
    """Run a micro-batch of GSM8K's lengths on fake tensors, in bf16 as DDP would."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
        if lora:
            import peft

            peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    tuned, device = ForwardPath.tuned(model, RunConfig(), "cuda"), torch.device("cuda", 0)
    kernels = _COMPILED if compiled else tuned.kernels
    task = CausalLM(replace(tuned, flash=flash, kernels=kernels), device)
    task.path.install(model.train())
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        mock.patch.object(F, "rms_norm", _FusedNorm.apply),
    ):
        _move_to_fake_gpu(model, device)
        with Counting() as counts:
            batch = task.collate(_like_gsm8k(examples))
            with torch.autocast("cuda", torch.bfloat16):
                sums = task.sums(model, batch)
            sums.losses["tokens"].backward()
    return counts


def _like_gsm8k(count):
    """Examples with a system prompt of 24 tokens, a question of about 70, and an answer of 125."""
    random, examples = np.random.RandomState(0), []
    for question, answer in random.randint((30, 50), (110, 200), (count, 2)):
        tokens = np.append(np.arange(24), random.randint(1000, size=question + answer))
        examples.append(Example.of(tokens.astype(np.int32), 24 + question))
    return examples


def _move_to_fake_gpu(model, device):
    def fake(old):
        dtype = torch.float32 if old.requires_grad else torch.bfloat16
        values = torch.empty(old.shape, dtype=dtype, device=device)
        return torch.nn.Parameter(values, old.requires_grad)

    fakes = {old: fake(old) for old in model.parameters()}
    for module in model.modules():
        module._parameters = {name: fakes.get(old) for name, old in module._parameters.items()}
        for name, old in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.empty(old.shape, dtype=old.dtype, device=device))
