"""The schedules that --lr_scheduler_type can name, and the arguments that each one takes."""

from dataclasses import dataclass

from dstrain.config.optimizer_kinds import squash
from dstrain.core.errors import suggest


@dataclass(frozen=True)
class ScheduleKind:
    arguments: tuple[str, ...] = ()  # what lr_scheduler_kwargs may hold
    # The keys of a DeepSpeed scheduler block that stand for run options.
    peak_key: str | None = "warmup_max_lr"
    warmup_key: str | None = "warmup_num_steps"
    total_key: str | None = "total_num_steps"
    from_deepspeed: bool = False


PLATEAU = "reduce_lr_on_plateau"
SCHEDULES = {
    "linear": ScheduleKind(),
    "constant": ScheduleKind(warmup_key=None),
    "constant_with_warmup": ScheduleKind(),
    "cosine": ScheduleKind(("num_cycles",)),
    "cosine_with_min_lr": ScheduleKind(("num_cycles", "min_lr", "min_lr_rate")),
    "cosine_with_restarts": ScheduleKind(("num_cycles",)),
    "polynomial": ScheduleKind(("lr_end", "power")),
    "inverse_sqrt": ScheduleKind(("timescale",)),
    "warmup_stable_decay": ScheduleKind(
        (
            *("num_decay_steps", "num_stable_steps", "warmup_type", "decay_type"),
            *("min_lr_ratio", "num_cycles"),
        )
    ),
    PLATEAU: ScheduleKind(
        ("mode", "factor", "patience", "threshold", "threshold_mode", "cooldown", "min_lr", "eps"),
        warmup_key=None,
    ),
    "WarmupLR": ScheduleKind(("warmup_min_lr", "warmup_type"), total_key=None, from_deepspeed=True),
    "WarmupDecayLR": ScheduleKind(("warmup_min_lr", "warmup_type"), from_deepspeed=True),
    "WarmupCosineLR": ScheduleKind(
        ("warmup_min_ratio", "cos_min_ratio", "warmup_type"), peak_key=None, from_deepspeed=True
    ),
    "OneCycle": ScheduleKind(
        (
            *("cycle_min_lr", "decay_lr_rate", "cycle_first_step_size", "cycle_second_step_size"),
            *("cycle_first_stair_count", "cycle_second_stair_count", "decay_step_size"),
            *("cycle_momentum", "cycle_min_mom", "cycle_max_mom", "decay_mom_rate"),
        ),
        peak_key="cycle_max_lr",
        warmup_key=None,
        total_key=None,
        from_deepspeed=True,
    ),
    "LRRangeTest": ScheduleKind(
        ("lr_range_test_step_size", "lr_range_test_step_rate", "lr_range_test_staircase"),
        peak_key="lr_range_test_min_lr",
        warmup_key=None,
        total_key=None,
        from_deepspeed=True,
    ),
}

_SPELLINGS = {squash(name): name for name in SCHEDULES} | {"reduceonplateau": PLATEAU}


def schedule_named(spelling: str) -> str:
    if squash(spelling) not in _SPELLINGS:
        raise ValueError(f"is not a schedule that dstrain has; {suggest(spelling, SCHEDULES)}")
    return _SPELLINGS[squash(spelling)]
