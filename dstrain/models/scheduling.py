"""How a model's examples are assigned to micro-batches, in training and in the memory plan."""

from dataclasses import replace
from typing import Any

from dstrain.config.planning.batch import Batch
from dstrain.data.costs import CostModel
from dstrain.data.micro_batches import MicroBatchScheduler
from dstrain.models.mixers import chunk_of_mixers
from dstrain.models.model_spec import ModelSpec
from dstrain.models.paths import ForwardPath
from dstrain.models.rope import length_threshold
from dstrain.models.vision.tower import TowerCost


def scheduler_for(
    spec: ModelSpec, model: Any, path: ForwardPath | None, batch: Batch, longest: int
) -> MicroBatchScheduler:
    """Build the scheduler. `path` is None for generation, and for other padded tasks."""
    config = model.config.get_text_config()
    tower = TowerCost.of(model, spec)
    cost_model = CostModel.of(config, spec.shape(), chunk_of_mixers(model), tower.flops)
    if path and path.chunked_head is None:
        cost_model = replace(cost_model, target=0.0, is_causal=path.is_causal)
    return MicroBatchScheduler(
        batch.data_size,
        batch.micro_size,
        longest,
        cost_model,
        packed=bool(path and path.packed),
        longest_batchable=length_threshold(config),
        limits_padding=bool(path and not path.packed and spec.options.packing),
    )
