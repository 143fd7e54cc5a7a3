"""Measuring activation memory by running a forward and a backward pass on fake tensors."""

import logging
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dstrain.config.planning.footprint import Activations
from dstrain.core.errors import Unsupported
from dstrain.models.memory.meta_model import layer_stacks

# The first and the last layer are special, and the middle one represents all the others.
_LAYERS_TRACED = 3
_MOST_OPERATIONS = 30_000  # These take a few seconds. A recurrence needs several for each token.


class Tracer:
    """A memory tracer. It deletes layers and fakes tensors, so the model is unusable afterwards."""

    def __init__(self, model: Any, hidden_size: int, device: str) -> None:
        self._model, self._hidden_size = model, hidden_size
        self._kernels = nullcontext if device == "cpu" else _FusedDropout
        self._stacks = [(stack, len(stack)) for stack in layer_stacks(model) if len(stack)]
        for stack, _ in self._stacks:
            del stack[_LAYERS_TRACED:]
        shapes = {weight.shape for weight in model.parameters() if weight.ndim > 1}
        self._weight_shapes = shapes | {shape[::-1] for shape in shapes}

    def unambiguous(self, length: int, longest: int) -> int:
        """Return a length near `length` at which no activation has the shape of a weight."""
        taken = {side for shape in self._weight_shapes for side in shape}
        nearby = (*range(length, 1, -1)[:8], *range(length, longest + 1)[:8])
        return next((one for one in nearby if not {one, one - 1} & taken), length)

    def trace(
        self,
        loss: Callable[[Any], Tensor],
        tokens: int,
        targets: int,
        dtype: torch.dtype,
        frozen_dtype: torch.dtype,
        autocast: torch.dtype | None,
    ) -> Activations:
        """Measure `loss(model)`, which builds and runs a batch of this many tokens and targets."""
        head = self._model.get_output_embeddings()
        vocabulary = None if head is None else self._model.config.get_text_config().vocab_size
        with _quiet(), FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
            _make_fake(self._model, dtype, frozen_dtype)
            held = (*self._model.parameters(), *self._model.buffers())
            memory = _MemoryTracker(held, self._weight_shapes, self._hidden_size, vocabulary)
            with memory, self._track_layers(memory) as growths:
                with self._kernels(), torch.autocast("cpu", autocast, enabled=autocast is not None):
                    total = loss(self._model)
                kept, most_copies = memory.live.copy(), memory.most["weight"]
                total.backward()

        traced: Counter[str] = Counter()
        full: Counter[str] = Counter()  # This is extrapolated to the model's real depth.
        middles = []
        for stack, depth in self._stacks:
            middles.append(middle := growths[stack[len(stack) // 2]])
            for layer in stack:
                traced.update(growths[layer])
            full.update({kind: count * (depth - len(stack)) for kind, count in middle.items()})
        full.update(traced)
        heaviest = max(middles, key=_per_token, default=Counter())
        return Activations(
            layers=_per_token(full) / tokens,
            layer_inputs=full["input"] / tokens,
            one_layer=_per_token(heaviest) / tokens,
            mlp=heaviest["wide"] / tokens,
            outside=max(0, _per_token(kept) - _per_token(traced)) / tokens,
            working=(memory.most_per_token - _per_token(kept)) / tokens,
            logits=memory.most["logits"] / max(1, targets),
            weight_copies=full["weight"],
            head_copies=max(0, most_copies - traced["weight"]),
        )

    @contextmanager
    def _track_layers(self, memory: "_MemoryTracker") -> Iterator[dict[nn.Module, Counter[str]]]:
        """Yield, for each layer, the bytes that its forward pass keeps and its input's size."""
        growths = {layer: Counter[str]() for stack, _ in self._stacks for layer in stack}

        def before(layer: nn.Module, arguments: Any, keywords: Any) -> None:
            first = next(one for one in tree_leaves((arguments, keywords)) if torch.is_tensor(one))
            growths[layer].subtract(memory.live)
            growths[layer]["input"] += first.nbytes

        def after(layer: nn.Module, *_: Any) -> None:
            growths[layer].update(memory.live)

        with ExitStack() as hooks:
            for layer in growths:
                hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(after))
            yield growths


class _FusedDropout(TorchFunctionMode):
    """Traces attention without dropout, for which a CPU keeps every score and a GPU none."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.scaled_dot_product_attention and "dropout_p" in (kwargs or {}):
            kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs or {})


class _MemoryTracker(TorchDispatchMode):
    """Counts the bytes of live tensors, grouped by what their size grows with."""

    def __init__(
        self, held: Iterable[Tensor], weight_shapes: set[Any], width: int, vocabulary: int | None
    ) -> None:
        super().__init__()
        self.live: Counter[str] = Counter()
        self.most: Counter[str] = Counter()
        self.most_per_token = self._operations = 0
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in held)
        self._weight_shapes, self._width, self._vocabulary = weight_shapes, width, vocabulary

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            raise Unsupported("it takes too many operations")
        result = func(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if (storage := tensor.untyped_storage()) not in self._known:
                self._known.add(storage)
                entry = {self._kind(tensor): storage.nbytes()}
                self.live.update(entry)
                weakref.finalize(storage, self.live.subtract, entry)
                self.most |= self.live
                self.most_per_token = max(self.most_per_token, _per_token(self.live))
        return result

    def _kind(self, tensor: Tensor) -> str:
        if tensor.shape in self._weight_shapes:
            return "weight"
        width = tensor.shape[-1] if tensor.ndim > 1 else 0
        if width == self._vocabulary:
            return "logits"
        return "wide" if width > self._width and tensor.ndim < 4 else "narrow"


def _per_token(counts: Counter[str]) -> int:
    return counts["narrow"] + counts["wide"]


def _make_fake(model: nn.Module, dtype: torch.dtype, frozen_dtype: torch.dtype) -> None:
    """Replace the model's tensors, keeping tied weights tied. Call it under FakeTensorMode."""
    fakes = {}
    for old in model.parameters():
        own = dtype if old.requires_grad or old.ndim < 2 else frozen_dtype
        fakes[old] = nn.Parameter(torch.empty(old.shape, dtype=own), old.requires_grad)
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, fakes[old])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence FakeTensorMode, which logs a traceback before it raises for an unknown operation."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = was_disabled
