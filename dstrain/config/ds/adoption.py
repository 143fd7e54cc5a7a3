"""Literal values in a DeepSpeed config become run options, and must agree with those given."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dstrain.config.ds.ds_config import AUTO, DSConfig, spell
from dstrain.config.optimizer_kinds import OPTIMIZERS, optimizer_named, squash
from dstrain.config.options import RunConfig
from dstrain.config.schedule_kinds import SCHEDULES, ScheduleKind, schedule_named
from dstrain.config.values import parse_scalar
from dstrain.core.errors import UserError, suggest

BATCH_KEYS = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
}
# This keeps the true global batch when train_batch_size is rounded up to micro x steps x ranks.
TRUE_BATCH_KEY = "dstrain.global_batch_size"
# Keys that choose a kernel or repeat a default; none reaches the optimizer as an argument.
_KERNEL_KEYS = (
    *("torch_adam", "adam_w_mode", "bias_correction", "fp32_optimizer_states"),
    *("foreach", "fused", "set_grad_none"),
)
_LINKED_SCHEDULE_KEYS = ("warmup_max_lr", "warmup_num_steps", "total_num_steps", "warmup_min_lr")


@dataclass(frozen=True)
class Claim:
    """A config literal gives this value to an option, or to one `keyword` of a dict option."""

    path: str
    option: str
    value: Any
    keyword: str | None = None


def adopt(ds: DSConfig, options: RunConfig) -> tuple[RunConfig, dict[str, str]]:
    """Return the options with the config's literals added, and the key that each came from."""
    claims = [*_batch_claims(ds), *_parallel_claims(ds), *_precision_claims(ds)]
    claims += _claims_at(ds, "gradient_clipping", "max_grad_norm")
    claims += _claims_at(ds, "deterministic_mode", "deterministic")
    claims += _optimizer_claims(ds, options)
    claims += _schedule_claims(ds, options)

    adopted: dict[str, Any] = {}
    sources: dict[str, str] = {}
    conflicts = []
    switch = f"{options.precision}.enabled"
    if ds.literal(switch) is False and not ds.literal("torch_autocast.enabled"):
        conflicts.append(f"{switch} is false, but --precision is {options.precision}")
    for claim in claims:
        value = _typed(claim, ds)
        given = getattr(options, claim.option) if options.is_given(claim.option) else None
        flag = f"--{claim.option}"
        if claim.keyword:
            adopted.setdefault(claim.option, dict(given or {}))[claim.keyword] = value
            given, flag = (given or {}).get(claim.keyword), f"{flag} {claim.keyword}"
        elif given is None:
            adopted[claim.option], sources[claim.option] = value, claim.path
        # DeepSpeed's schedules cannot be given 0 steps of warm-up, so 1 stands for it.
        is_no_warmup = claim.option == "warmup_steps" and (value, given) == (1, 0)
        if given is not None and value != given and not is_no_warmup:
            conflicts.append(f"{claim.path} is {spell(ds.get(claim.path))}, but {flag} is {given}")
    if conflicts:
        raise disagreement(ds, dict.fromkeys(conflicts))
    return options.with_options(adopted), sources


def disagreement(ds: DSConfig, conflicts: Any) -> UserError:
    fix = 'Set those keys to "auto", or leave the options out.'
    return UserError.listing(f"{ds.name} and the run options disagree", conflicts, fix)


def _typed(claim: Claim, ds: DSConfig) -> Any:
    if claim.keyword:
        return parse_scalar(claim.value)
    try:
        checked = RunConfig(**{claim.option: claim.value})
    except UserError:
        checked = RunConfig()
    if not checked.is_given(claim.option):
        written = spell(ds.get(claim.path))
        raise UserError(f'{ds.name}: {claim.path} cannot be {written}\nFix it, or write "auto".')
    return getattr(checked, claim.option)


def _claims_at(ds: DSConfig, path: str, option: str) -> list[Claim]:
    value = ds.literal(path)
    return [] if value is None else [Claim(path, option, value)]


def _batch_claims(ds: DSConfig) -> Iterator[Claim]:
    for path, option in BATCH_KEYS.items():
        is_rounded = path == "train_batch_size" and ds.literal(TRUE_BATCH_KEY)
        yield from _claims_at(ds, TRUE_BATCH_KEY if is_rounded else path, option)


def _parallel_claims(ds: DSConfig) -> Iterator[Claim]:
    yield from _claims_at(ds, "sequence_parallel_size", "sequence_parallel_size")
    for key in ("autotp_size", "tp.tp_size", "tensor_parallel.tp_size"):
        if parse_scalar(ds.literal(f"tensor_parallel.{key}")) not in (0, 1):  # Either means off.
            yield from _claims_at(ds, f"tensor_parallel.{key}", "tensor_parallel_size")
    if ds.literal("expert_parallel.enabled"):
        yield from _claims_at(ds, "expert_parallel.autoep_size", "expert_parallel_size")


def _precision_claims(ds: DSConfig) -> Iterator[Claim]:
    switches = {"bf16.enabled": "bf16", "fp16.enabled": "fp16", "torch_autocast.enabled": "bf16"}
    switched_on = [path for path in switches if ds.literal(path)]
    if len({switches[path] for path in switched_on}) > 1:
        raise UserError(f"{ds.name}: {' and '.join(switched_on)} are both true\nKeep one.")
    is_bf16 = ds.literal("torch_autocast.dtype") in (None, "bf16", "bfloat16")
    if ds.literal("torch_autocast.enabled") and not is_bf16:
        raise UserError(
            f"{ds.name}: torch_autocast.dtype must be bfloat16\n"
            "For fp16, remove the section and set fp16.enabled, which dstrain's loss scaling "
            "drives."
        )
    yield from (Claim(path, "precision", switches[path]) for path in switched_on)


def _named(ds: DSConfig, section: str, look_up: Any) -> str | None:
    spelling = ds.literal(f"{section}.type")
    try:
        return None if spelling is None else look_up(spelling)
    except ValueError as error:
        raise UserError(f"{ds.name}: {section}.type {spell(spelling)} {error}") from None


def _optimizer_claims(ds: DSConfig, options: RunConfig) -> Iterator[Claim]:
    name = _named(ds, "optimizer", optimizer_named)
    if name and squash(ds.get("optimizer.type")).endswith("adam") and "adam" in name[:4]:
        # To DeepSpeed, "Adam" means AdamW unless adam_w_mode is false.
        decoupled = ds.literal("optimizer.params.adam_w_mode")
        if decoupled is None:
            decoupled = options.optim != "adam"
        name = "adamw" if decoupled else "adam"
    if name:
        yield Claim("optimizer.type", "optim", name)
    kind = OPTIMIZERS[name or options.optim]

    linked = {"lr": "learning_rate", "eps": "adam_epsilon", "weight_decay": "weight_decay"}
    known = (*linked, "betas", *_KERNEL_KEYS, *kind.arguments)
    for key, value in _parameters(ds, "optimizer", kind.title, known).items():
        path = f"optimizer.params.{key}"
        if key == "betas":
            if not isinstance(betas := parse_scalar(value), list) or len(betas) != 2:
                raise UserError(f"{ds.name}: {path} is {spell(value)}\nWrite two numbers.")
            for option, beta in zip(("adam_beta1", "adam_beta2"), betas, strict=True):
                if beta != AUTO:
                    yield Claim(path, option, beta)
        elif key == "lr" and _peak_in_schedule(ds, options) is not None:
            continue  # DeepSpeed's scheduler overwrites it before the first update.
        elif key in linked:
            yield Claim(path, linked[key], value)
        elif key == "torch_adam" and value is True:
            yield Claim(path, "torch_optimizer", True)
        elif key in kind.arguments:
            yield Claim(path, "optim_args", value, keyword=key)


def _schedule_kind(ds: DSConfig, options: RunConfig) -> tuple[str, ScheduleKind]:
    name = _named(ds, "scheduler", schedule_named) or options.lr_scheduler_type
    return name, SCHEDULES[name]


def _peak_in_schedule(ds: DSConfig, options: RunConfig) -> Any:
    return ds.literal(f"scheduler.params.{_schedule_kind(ds, options)[1].peak_key}")


def _schedule_claims(ds: DSConfig, options: RunConfig) -> Iterator[Claim]:
    name, kind = _schedule_kind(ds, options)
    if ds.literal("scheduler.type"):
        yield Claim("scheduler.type", "lr_scheduler_type", name)
    linked = {kind.peak_key: "learning_rate"}
    # With a ratio or epochs given, these two are compared once the number of steps is known.
    if not options.warmup_ratio:
        linked[kind.warmup_key] = "warmup_steps"
    if options.max_steps or not options.is_given("num_train_epochs"):
        linked[kind.total_key] = "max_steps"

    used = (kind.peak_key, kind.warmup_key, kind.total_key, *kind.arguments)
    known = (*filter(None, used), *_LINKED_SCHEDULE_KEYS, "last_batch_iteration")
    for key, value in _parameters(ds, "scheduler", name, known).items():
        path = f"scheduler.params.{key}"
        if key in linked:
            yield Claim(path, linked[key], value)
        elif key in kind.arguments:
            yield Claim(path, "lr_scheduler_kwargs", value, keyword=key)
        elif key not in used and parse_scalar(value) not in (0, -1):
            raise UserError(f"{ds.name}: {name} has no use for {path}\nRemove it.")


def _parameters(ds: DSConfig, section: str, owner: str, known: tuple[str, ...]) -> dict[str, Any]:
    """Return the literals in a section's params, and refuse any key that is not known."""
    parameters = ds.get(f"{section}.params") or {}
    if unknown := [key for key in parameters if key not in known]:
        problems = [f"{section}.params.{key}: {suggest(key, known)}" for key in unknown]
        raise UserError.listing(f"{ds.name} has keys that {owner} does not take", problems)
    return {key: value for key, value in parameters.items() if value != AUTO}
