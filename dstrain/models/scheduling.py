"""How a model's examples are assigned to micro-batches, in training and in the memory plan."""

import math
from typing import Any

from dstrain.config.planning.batch import Batch
from dstrain.data.costs import CostModel
from dstrain.data.micro_batches import MicroBatchScheduler
from dstrain.models.mixers import chunk_of_mixers
from dstrain.models.model_spec import ModelSpec
from dstrain.models.paths import ForwardPath


def scheduler_for(
    spec: ModelSpec, model: Any, path: ForwardPath | None, batch: Batch, longest: int
) -> MicroBatchScheduler:
    """Build the scheduler. `path` is None for a classifier, an encoder-decoder or generation."""
    config = model.config.get_text_config()
    return MicroBatchScheduler(
        batch.data_size,
        batch.micro_size,
        longest,
        CostModel.of(config, spec.shape(), chunk_of_mixers(model)),
        packed=bool(path and path.packed),
        longest_batchable=longrope_threshold(config),
        limits_padding=bool(path and not path.packed and spec.options.packing),
    )


def longrope_threshold(config: Any) -> float:
    """Return the length past which one example changes its whole micro-batch's frequencies."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return math.inf
    return float(rope.get("original_max_position_embeddings", config.max_position_embeddings))
