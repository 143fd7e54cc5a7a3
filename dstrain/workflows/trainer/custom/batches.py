"""Batches and outputs of any shape: tensors, tuples and mappings."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dstrain.core.errors import UserError

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor):
        return change(tree)
    if isinstance(tree, Mapping):
        return {key: map_tensors(change, value) for key, value in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*(map_tensors(change, item) for item in tree))
    if isinstance(tree, tuple | list):
        return type(tree)(map_tensors(change, item) for item in tree)
    return tree


def on_device(batch: Any, device: torch.device) -> Any:
    if not isinstance(batch, Tensor | Mapping | tuple | list) and hasattr(batch, "to"):
        return batch.to(device)
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)


def cast(tree: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda one: one.to(dtype) if one.is_floating_point() else one, tree)


def inputs_and_target(batch: Any) -> tuple[Any, Any]:
    """Split a batch. A tuple's target is its last item, and a lone tensor is its own target."""
    if isinstance(batch, Mapping):
        key = next((key for key in TARGET_KEYS if key in batch), None)
        return {name: value for name, value in batch.items() if name != key}, batch.get(key)
    if isinstance(batch, tuple | list):
        return (batch[:-1] or batch), batch[-1]
    return batch, batch


def call_model(model: nn.Module, inputs: Any) -> Any:
    """Call the model with a tuple as *args or a mapping as **kwargs, unless it takes one input."""
    names, required, takes_any, takes_keywords = _signature(model.__class__.forward)
    if isinstance(inputs, Mapping):
        known = {key: value for key, value in inputs.items() if takes_keywords or key in names}
        if known and len(known) >= required:
            return model(**known)
        return model(*inputs.values()) if len(inputs) == 1 else model(inputs)
    is_one_argument = len(names) == 1 and not takes_any
    if isinstance(inputs, tuple | list) and not (is_one_argument and len(inputs) > 1):
        return model(*inputs)
    return model(inputs)


def without_target(model: Any, batch: Any) -> Any:
    """Return the inputs of a batch to predict on, which may or may not have its target."""
    if isinstance(batch, tuple | list) and len(batch) <= _signature(model.__class__.forward)[1]:
        return batch
    return inputs_and_target(batch)[0]


@functools.cache
def _signature(forward: Any) -> tuple[list[str], int, bool, bool]:
    """Return its names, how many are required, and whether it takes *args and **kwargs."""
    _, *parameters = inspect.signature(forward).parameters.values()
    required = sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
    kinds = {parameter.kind for parameter in parameters}
    variable = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    names = [parameter.name for parameter in parameters if parameter.kind not in variable]
    return names, required, variable[0] in kinds, variable[1] in kinds


def by_example(output: Any, count: int) -> list[Any]:
    """Split a batch's output into one for each example, on the CPU."""
    if isinstance(output, Mapping):
        parts = {key: by_example(part, count) for key, part in output.items() if _has_rows(part)}
        if parts:
            return [{key: rows[row] for key, rows in parts.items()} for row in range(count)]
    elif isinstance(output, tuple):
        return list(zip(*(by_example(part, count) for part in output), strict=True))
    elif _has_rows(output) and len(output) == count:
        # Copy each row, since a view would be pickled with all of its batch.
        return [map_tensors(lambda one: one.to("cpu", copy=True), row) for row in output]
    raise UserError(
        f"the prediction for a batch of {count} is {describe(output)}\n"
        "Return an output for each example; a Task's predict_step can choose it."
    )


def joined(rows: Sequence[Any]) -> Any:
    """Stack the examples' outputs, undoing `by_example`. Tensors of unlike shapes stay a list."""
    if all(isinstance(row, Tensor) and row.shape == rows[0].shape for row in rows):
        return torch.stack(list(rows))
    if all(isinstance(row, dict) and row.keys() == rows[0].keys() for row in rows):
        return {key: joined([row[key] for row in rows]) for key in rows[0]}
    if all(isinstance(row, tuple) and len(row) == len(rows[0]) for row in rows):
        return tuple(map(joined, zip(*rows, strict=True)))
    return list(rows)


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _has_rows(value: Any) -> bool:
    return isinstance(value, list) or getattr(value, "ndim", 0) > 0
