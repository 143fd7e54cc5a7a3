"""A layout is a ZeRO stage with offload devices. This lists those that "auto" may stand for."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from dstrain.config.ds.ds_config import AUTO, ZERO, DSConfig, automatic
from dstrain.config.ds.features import LOWEST_STAGE_TO_OFFLOAD
from dstrain.config.optimizer_kinds import OPTIMIZERS
from dstrain.config.planning.facts import Machine
from dstrain.config.planning.parallelism import degrees_of
from dstrain.config.planning.settings import Backend, Settings

CHOSEN = "chosen to fit"


def layouts(settings: Settings, machine: Machine) -> list[Settings]:
    """Return a copy of the settings for each allowed layout, the least sharded first."""
    ds = settings.ds
    if ds is None:
        return [settings]
    found = []
    for stage in _stages(settings, ds, machine):
        choices = (_devices(ds, what, stage, machine) for what in LOWEST_STAGE_TO_OFFLOAD)
        for optimizer, param in itertools.product(*choices):
            if param == "cpu" and optimizer == "none":
                continue  # This would offload the weights and keep the larger optimizer state.
            chosen = ds.copy()
            chosen.fill(f"{ZERO}.stage", stage, CHOSEN)
            for what, device in (("optimizer", optimizer), ("param", param)):
                if device:
                    chosen.fill(f"{ZERO}.offload_{what}.device", device, CHOSEN)
            backend = settings.backend if stage else "ddp"
            found.append(replace(settings, ds=chosen, backend=backend))
    return found


def with_any_layout(settings: Settings, machine: Machine) -> Settings:
    """Return the settings as with `--ds_config auto`, keeping all that decides the result."""
    ds = settings.ds.copy() if settings.ds else automatic()
    ds.tree[ZERO] = automatic().tree[ZERO]
    may_shard = machine.has_deepspeed and not OPTIMIZERS[settings.options.optim].needs_full_tensors
    options = settings.options.with_options({"backend": "auto"})
    backend: Backend = "deepspeed" if may_shard else "ddp"
    return replace(settings, options=options, ds=ds, backend=backend)


def _stages(settings: Settings, ds: DSConfig, machine: Machine) -> Iterator[int]:
    if not ds.leaves_stage_open:
        yield ds.stage
        return
    splits_weights = degrees_of(settings.options).keys() - {"sequence"}
    lowest = int(settings.options.backend == "deepspeed" or bool(splits_weights))
    for what, stage in LOWEST_STAGE_TO_OFFLOAD.items():
        if device := ds.offload_device(what):
            lowest = max(lowest, 3 if device == "nvme" else stage)
    # DeepSpeed refuses fp16 on most CPUs.
    is_refused = settings.precision == "fp16" and machine.device == "cpu" and not lowest
    yield from [0] if settings.backend == "ddp" or is_refused else range(lowest, 4)


def _devices(ds: DSConfig, what: str, stage: int, machine: Machine) -> list[str | None]:
    """Return the offload devices to try, or [None] if the config does not say "auto"."""
    if ds.get(f"{ZERO}.offload_{what}.device") != AUTO:
        return [None]
    # Offloading from a CPU frees nothing, and stage 2 offloads with less memory than stage 1.
    is_outdone = stage == 1 and ds.leaves_stage_open
    helps = machine.device != "cpu" and stage >= LOWEST_STAGE_TO_OFFLOAD[what] and not is_outdone
    return ["none", "cpu"] if helps else ["none"]
