"""Defines the schema of a manifest's run and models, after its tensors are decoded."""

from typing import Any, Literal, NotRequired

from pydantic import InstanceOf, PositiveInt, TypeAdapter
from typing_extensions import TypedDict

from dstrain.checkpoint.stored import StoredTensor
from dstrain.config.options import Precision

_Tensors = dict[str, InstanceOf[StoredTensor]]


class _HubWeights(TypedDict):
    model: str
    commit: str
    keys: dict[str, tuple[str, str]]


class _MergeRule(TypedDict):
    scale: float
    transposed: bool
    weight: NotRequired[str]


class _Adapter(TypedDict):
    keys: dict[str, str]
    layers: dict[str, _MergeRule | None]
    tokens: NotRequired[dict[str, list[int]]]


class _Source(TypedDict, total=False):
    shapes: dict[str, list[int]]
    parameters: list[str]
    unloaded: _Tensors
    pinned: _HubWeights


class _Quantisation(TypedDict):
    kind: Literal["nf4", "fp4", "int8"]
    is_nested: bool
    block_size: PositiveInt


class _Base(TypedDict):
    model: str
    commit: str | None
    files: dict[str, str]
    stored_as: dict[str, Any] | None
    quantisation: _Quantisation | None
    weights: dict[str, str]
    transposed: dict[str, bool]


class _Model(TypedDict):
    parameters: _Tensors
    buffers: NotRequired[_Tensors]
    aliases: NotRequired[dict[str, str]]
    pinned: NotRequired[_HubWeights]
    adapter: NotRequired[_Adapter]
    base: NotRequired[_Base]
    source: NotRequired[_Source]


class _Options(TypedDict, total=False):
    global_batch_size: int
    model_name_or_path: str | None
    task: str | None
    dataset: str | list[Any] | dict[str, Any] | None
    ref_model: str | None
    load_weights_from: str | None
    tokenizer_name_or_path: str | None
    chat_template_path: str | None


class _Run(TypedDict):
    options: _Options
    model_fingerprint: str
    data_fingerprint: str
    tags: NotRequired[list[str]]
    total_steps: int
    precision: Precision


class _Checkpoint(TypedDict):
    run: _Run
    models: dict[str, _Model]


CHECKPOINT = TypeAdapter(_Checkpoint)
