"""Trading memory against time, in ways that change nothing that is learnt."""

import math

from dstrain.planning.batch import Batch
from dstrain.planning.facts import DataShape, Machine, ModelShape
from dstrain.planning.plan import Tradeoffs
from dstrain.planning.settings import Settings

_TILE_TOKENS = {"cpu": 2048, "cuda": 8192}
_SHARE_FOR_COPIES = 1 / 8


def choose_tradeoffs(
    settings: Settings, batch: Batch, model: ModelShape, data: DataShape, machine: Machine
) -> Tradeoffs:
    options, document = settings.options, settings.document
    layers = model.num_layers if options.gradient_checkpointing else 0
    layers = min(options.gradient_checkpointing_layers or layers, model.num_layers)
    tile = _TILE_TOKENS[machine.device]
    is_long = layers and data.longest >= 2 * tile
    tiles = math.ceil(batch.micro_size * data.longest / tile) if is_long else 1
    stage = document.stage if document and settings.backend == "deepspeed" else 0
    weights = 24 * model.num_layers * model.hidden_size**2
    has_room = machine.world_size > 1 and 4 * weights < machine.memory_per_rank * _SHARE_FOR_COPIES
    return Tradeoffs(
        checkpointed_layers=layers,
        feed_forward_tiles=tiles,
        reduces_once=has_room and stage >= 2 and batch.accumulation > 1,
        kept_parameters=weights if has_room and stage == 3 else 0,
    )
