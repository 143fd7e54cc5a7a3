"""Running a forward and a backward pass on tensors that have a shape and no values."""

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

# The first and the last layer are unlike the rest, for which the middle one stands.
_LAYERS_TRACED = 3
_MOST_OPERATIONS = 30_000  # a few seconds' worth; a recurrence makes several for each token
_PER_TOKEN = ("narrow", "wide")


class Tracer:
    """It cuts the model's layers and replaces its tensors, so the model is of no further use."""

    def __init__(self, model: Any, hidden_size: int, device: str) -> None:
        self._model, self._hidden_size = model, hidden_size
        self._kernels = nullcontext if device == "cpu" else _FusedDropout
        self._stacks = [(stack, len(stack)) for stack in layer_stacks(model) if len(stack)]
        for stack, _ in self._stacks:
            del stack[_LAYERS_TRACED:]
        self._weight_shapes = {
            shape
            for weight in model.parameters()
            if weight.ndim > 1
            for shape in (weight.shape, weight.shape[::-1])
        }

    def unambiguous(self, length: int, longest: int) -> int:
        """A length nearby, at which no activation has the shape of a weight."""
        taken = {side for shape in self._weight_shapes for side in shape}
        nearby = (*range(length, 1, -1)[:8], *range(length, longest + 1)[:8])
        return next((one for one in nearby if not {one, one - 1} & taken), length)

    def trace(
        self,
        loss: Callable[[Any], Tensor],
        tokens: int,
        targets: int,
        dtype: torch.dtype,
        autocast: torch.dtype | None,
    ) -> Activations:
        """`loss` makes a batch of so many tokens and targets, and runs the model on it."""
        head = self._model.get_output_embeddings()
        vocabulary = None if head is None else self._model.config.get_text_config().vocab_size
        with _quiet(), FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
            _make_fake(self._model, dtype)
            held = (*self._model.parameters(), *self._model.buffers())
            ledger = _Ledger(held, self._weight_shapes, self._hidden_size, vocabulary)
            with ledger, self._watching_layers(ledger) as growths:
                with self._kernels(), torch.autocast("cpu", autocast, enabled=autocast is not None):
                    total = loss(self._model)
                kept, most_copies = ledger.live.copy(), ledger.most["weight"]
                total.backward()

        traced: Counter[str] = Counter()
        whole: Counter[str] = Counter()
        middles = []
        for stack, depth in self._stacks:
            middles.append(middle := growths[stack[len(stack) // 2]])
            for layer in stack:
                traced.update(growths[layer])
            whole.update({kind: count * (depth - len(stack)) for kind, count in middle.items()})
        whole.update(traced)
        heaviest = max(middles, key=_per_token, default=Counter())
        return Activations(
            layers=_per_token(whole) / tokens,
            layer_inputs=whole["input"] / tokens,
            one_layer=_per_token(heaviest) / tokens,
            feed_forward=heaviest["wide"] / tokens,
            outside=max(0, _per_token(kept) - _per_token(traced)) / tokens,
            working=(ledger.most_per_token - _per_token(kept)) / tokens,
            logits=ledger.most["logits"] / max(1, targets),
            weight_copies=whole["weight"],
            head_copies=max(0, most_copies - traced["weight"]),
        )

    @contextmanager
    def _watching_layers(self, ledger: "_Ledger") -> Iterator[dict[nn.Module, Counter[str]]]:
        """By layer, what its forward pass leaves behind, and the size of its input."""
        growths: dict[nn.Module, Counter[str]] = {
            layer: Counter() for stack, _ in self._stacks for layer in stack
        }

        def before(layer: nn.Module, arguments: Any, keywords: Any) -> None:
            first = next(one for one in tree_leaves((arguments, keywords)) if torch.is_tensor(one))
            growths[layer].subtract(ledger.live)
            growths[layer]["input"] += first.nbytes

        def after(layer: nn.Module, *_: Any) -> None:
            growths[layer].update(ledger.live)

        with ExitStack() as hooks:
            for layer in growths:
                hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(after))
            yield growths


class _FusedDropout(TorchFunctionMode):
    """A GPU's attention keeps no scores for its dropout. The CPU's, which is traced, keeps all."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.scaled_dot_product_attention and "dropout_p" in (kwargs or {}):
            kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs or {})


class _Ledger(TorchDispatchMode):
    """The bytes of the tensors that are alive, sorted by what their size grows with."""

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
    return sum(counts[kind] for kind in _PER_TOKEN)


def _make_fake(model: nn.Module, dtype: torch.dtype) -> None:
    """Call it under the fake mode. Tied weights stay tied."""
    fakes = {
        old: nn.Parameter(torch.empty(old.shape, dtype=dtype), old.requires_grad)
        for old in model.parameters()
    }
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, fakes[old])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))


@contextmanager
def _quiet() -> Iterator[None]:
    """An operation that cannot be faked is logged with a traceback before it is raised."""
    logger = logging.getLogger(FakeTensorMode.__module__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.disabled = was_disabled
