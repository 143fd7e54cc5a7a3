"""Every kind of run settles the machine, the options and the seed before it has a model."""

import importlib.util
import math
import secrets
from dataclasses import asdict, replace
from pathlib import Path

import torch

from dstrain.checkpoint.runs.folder import RunFolder
from dstrain.checkpoint.runs.identity import allowed_changes
from dstrain.config.dialects.accelerate import as_launched
from dstrain.config.ds.reading import read_ds_config
from dstrain.config.options import RunConfig
from dstrain.config.planning.choosing import choose
from dstrain.config.planning.facts import Machine
from dstrain.config.planning.parallelism import degrees_of
from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.run_plan import Plan
from dstrain.config.planning.settings import Settings, settle
from dstrain.core.distributed import hardware, xla
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.gpus import recognise
from dstrain.core.logs.messages import notice, say
from dstrain.engines.optim.optimizers import try_optimizer
from dstrain.engines.optim.schedules import make_schedule


def machine_of(ranks: Ranks) -> Machine:
    """Return the least that any rank has, so that every rank comes to the same plan."""
    own = asdict(this_machine(ranks.size, ranks.local.local_size))
    everyones = ranks.gather(own)
    known = (key for key in own if own[key] is not None)
    return Machine(**{key: min(one[key] for one in everyones) for key in known})


def this_machine(world_size: int, local_size: int) -> Machine:
    has_gpu = torch.cuda.is_available()
    return Machine(
        world_size=world_size,
        nodes=math.ceil(world_size / local_size),
        host_memory_per_rank=hardware.host_memory() // local_size if has_gpu else None,
        device="cuda" if has_gpu else "cpu",
        gpu=recognise(torch.cuda.get_device_name()) if has_gpu else "",
        native_bf16=hardware.has_native_bf16(),
        memory_per_rank=hardware.memory_per_rank(local_size),
        has_deepspeed=is_installed("deepspeed"),
        is_xla=world_size == 1 and xla.device() is not None,
    )


def is_installed(package: str) -> bool:
    # A plain folder of that name, such as one of configs, is found too, but has no origin.
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin)


def read_settings(
    options: RunConfig, machine: Machine, has_eval_data: bool = False, trains: bool = True
) -> Settings:
    """Read the DeepSpeed config that the options name, and reconcile the two."""
    options, launched = as_launched(options)
    source = options.ds_config
    if source is None and options.backend == "deepspeed":
        source = "zero2"
    elif source is None and degrees_of(options).keys() - {"sequence"}:
        source = "zero3" if options.use_peft else "zero1"  # Frozen experts need stage 3.
    ds = None if source is None else read_ds_config(source)
    if ds and not trains:  # These need an optimizer's engine; ZeRO-3 alone can shard a model.
        for section in ("sequence_parallel_size", "tensor_parallel", "expert_parallel"):
            ds.pop(section)
    settings = settle(options, ds, machine, has_eval_data)
    if launched:
        origins = settings.origins | dict.fromkeys(launched, "accelerate's config")
        told = f"accelerate's config sets {', '.join(f'--{name}' for name in launched)}"
        settings = replace(settings, origins=origins, notices=(told, *settings.notices))
    if trains:  # Inference may be called under no_grad, where the trial step would fail.
        allowed_changes(options)
        try_optimizer(settings.options)
    return settings


def with_seed(settings: Settings, ranks: Ranks) -> Settings:
    """Draw the seed that --random_seed asks for, unless the run in --output_dir has one."""
    options = settings.options
    if not options.random_seed:
        return settings

    def draw() -> int:
        earlier = RunFolder(Path(options.output_dir)).identity() if options.output_dir else {}
        return int(earlier.get("options", {}).get("seed", secrets.randbits(32)))

    settings = settings.with_defaults({"seed": ranks.on_main(draw)}, "--random_seed")
    say(f"Seed       {settings.options.seed}")
    return settings


def plan_for(plan_inputs: PlanInputs, trains: bool = True) -> Plan:
    plan = choose(plan_inputs)
    if trains:
        make_schedule(plan)  # A bad argument shows now, and not after the weights have loaded.
    for text in plan.notices:
        notice(text)
    return plan
