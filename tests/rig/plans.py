"""Resolving without a model or data."""

from dataclasses import replace

from dstrain import RunConfig
from dstrain.config.ds.reading import read_ds_config
from dstrain.config.planning.choosing import choose
from dstrain.config.planning.facts import DataShape, Machine, ModelShape
from dstrain.config.planning.footprint import RoughFootprint, Weights
from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.settings import settle

CPU = Machine(world_size=2)
GPU = replace(CPU, device="cuda", native_bf16=True, memory_per_rank=80 * 2**30)
MODEL, DATA = ModelShape(hidden_size=32, num_layers=2), DataShape(examples=1000, longest=100)
WEIGHTS = Weights(30_000, 30_000, 4000, 4000, layers=2)


def plan(config=None, machine=CPU, **options):
    document = (
        None
        if config is None
        else read_ds_config(config if isinstance(config, dict) else str(config))
    )
    settings = settle(RunConfig(**options), document, machine)
    footprint = RoughFootprint(WEIGHTS, MODEL, DATA, why=None)
    return choose(PlanInputs(settings, MODEL, DATA, machine, footprint))


def parse_with_deepspeed(config):
    """Runs on each rank of a pool, since DeepSpeed takes the world size from the group."""
    from deepspeed.runtime.config import DeepSpeedConfig

    from dstrain.core.process import library_call, patch_during_calls
    from dstrain.engines.zero.backend import _using_deepspeed

    with library_call(RunConfig()) as ranks:
        patch_during_calls(_using_deepspeed, ranks)
        return DeepSpeedConfig(config).train_batch_size
