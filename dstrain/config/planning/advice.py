"""Advice tells the user what to change when a plan does not fit in memory, or after an OOM."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from dstrain.config.ds.ds_config import AUTO, ZERO
from dstrain.config.planning.breakdown import size
from dstrain.config.planning.choosing import best_of, best_of_each_layout
from dstrain.config.planning.layouts import layouts, with_any_layout
from dstrain.config.planning.parallelism import option_of
from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.run_plan import Plan, Sharding
from dstrain.core.errors import UserError

# The estimate depends on these sizes, and DeepSpeed's defaults for them are large.
_SIZES_BY_STAGE = {
    0: (),
    **dict.fromkeys((1, 2), ("reduce_bucket_size",)),
    3: (
        *("reduce_bucket_size", "sub_group_size", "stage3_param_persistence_threshold"),
        *("stage3_prefetch_bucket_size", "stage3_max_reuse_distance", "stage3_max_live_parameters"),
    ),
}
_MAX_DOUBLINGS = 10
_ON_THE_SAME_RANKS = 4  # So many of the relaxations come before the first that adds ranks.
_SHRINK_AFTER_OOM = 0.8


def describe_tradeoffs(plan: Plan) -> list[str]:
    """Return a phrase for each of the plan's trade-offs that differs from the default."""
    tradeoffs, layers = plan.tradeoffs, plan.tradeoffs.checkpointed_layers
    phrases = {
        f"activation checkpointing in {layers} layer(s)": layers,
        f"{tradeoffs.feed_forward_tiles} MLP tiles": tradeoffs.feed_forward_tiles > 1,
        "activations are offloaded": tradeoffs.offloads_activations,
        "gradients are reduced once a step": tradeoffs.reduces_once,
        f"{tradeoffs.kept_parameters:,} weights stay gathered": tradeoffs.kept_parameters,
        "freed memory goes back to the system": not tradeoffs.reuses_memory,
    }
    return [phrase for phrase, applies in phrases.items() if applies]


def refusal(plan: Plan, plan_inputs: PlanInputs) -> UserError | None:
    memory = plan.memory
    assert memory is not None
    # Parts that are only guessed must not be the reason for refusing a run.
    guessed = ("activations", "logits", "allocator") if memory.rough_because else ()
    unknown = ("optimizer",) if plan_inputs.has_users_optimizer else ()
    host = memory.host and memory.host.of_machine
    on_device = "--memory_limit allows" if plan.options.memory_limit else "its device has"
    for pool, who, where, left_out in (
        (memory.device, "a rank", on_device, (*guessed, *unknown)),
        (host, "each machine", "its host memory is", ("files", "runtime", *unknown)),
    ):
        if pool and pool.limit and pool.peak_without(left_out) > pool.limit:
            parts = Counter(pool.phases[pool.fullest_phase]).most_common(4)
            problem = f"{who} needs about {size(pool.peak)}, and {where} {size(pool.limit)}"
            return UserError(
                f"this run does not fit in memory: {problem}\n"
                f"  {_label(plan)}: {', '.join(f'{part} {size(count)}' for part, count in parts)}\n"
                "  This is an estimate; --ignore_memory_estimate starts the run anyway.\n"
                f"{_smallest_change(plan, plan_inputs, [])}{_qlora(plan_inputs)}"
            )
    return None


def advice_after_oom(plan: Plan, plan_inputs: PlanInputs) -> str:
    """Return the advice after an OOM: the estimate, and a layout that needs clearly less."""
    assert plan.memory is not None
    smaller = round(min(plan.memory.device.peak, plan_inputs.limit) * _SHRINK_AFTER_OOM)
    tighter = plan_inputs.with_options({"memory_limit": smaller})
    advice = _smallest_change(plan, tighter, [f"--memory_limit {smaller // 2**20 + 1}MiB"])
    return f"  The estimate for {_label(plan)} was {plan.memory}.\n{advice}{_qlora(tighter)}"


def with_layout_open(plan_inputs: PlanInputs) -> PlanInputs:
    return replace(plan_inputs, settings=with_any_layout(plan_inputs.settings, plan_inputs.machine))


def _label(plan: Plan) -> str:
    return f"{plan.layout} at micro-batch size {plan.batch.micro_size}"


def _smallest_change(plan: Plan, plan_inputs: PlanInputs, further: list[str]) -> str:
    least = math.inf
    for changed, is_any_layout in _relaxations(plan_inputs):
        best, ranks = best_of(best_of_each_layout(changed)), changed.machine.world_size
        if ranks == plan.mesh.world_size:
            least = min(least, best.memory.device.peak)
        if best.fits_with_margin:
            has_more_ranks = ranks != plan.mesh.world_size
            changes = [f"{ranks} ranks that each have as much memory"] if has_more_ranks else []
            changes += _layout_changes(best.plan, plan_inputs) if is_any_layout else []
            changes += [*_changes(plan, best.plan, plan_inputs), *further]
            return (
                f"Run it with {' and '.join(changes)}: {_label(best.plan)} needs about "
                f"{size(best.memory.device.peak)}, and learns the same."
            )
    others = ["--use_peft"] * (not plan.options.use_peft) + ["a lower --max_length"]
    others = ["freezing some weights"] if plan_inputs.is_users_module else others
    return (
        f"The leanest layout needs about {size(least)}. Give a rank more memory, or try "
        f"{', '.join(others)} or a smaller model."
    )


def _qlora(plan_inputs: PlanInputs) -> str:
    """Return a line on what QLoRA would need on the same ranks, if it is an alternative."""
    if not plan_inputs.with_qlora:
        return ""
    options = plan_inputs.settings.options
    flags = "--load_in_4bit" if options.use_peft else "--use_peft --load_in_4bit"
    flags += " in place of --load_in_8bit" * options.load_in_8bit
    try:
        quantised = plan_inputs.with_qlora().with_options({"memory_limit": options.memory_limit})
        as_given = best_of(best_of_each_layout(quantised)).plan
    except UserError:  # This model or this config cannot be quantised.
        return ""
    for changed, is_any_layout in itertools.islice(_relaxations(quantised), _ON_THE_SAME_RANKS):
        best = best_of(best_of_each_layout(changed))
        needs = f"needs about {size(best.memory.device.peak)}"
        if best.fits_with_margin:
            changes = [flags, *(_layout_changes(best.plan, quantised) if is_any_layout else [])]
            changes += _changes(as_given, best.plan, quantised)
            return (
                f"\nQLoRA {needs}, but learns something else: an adapter on a 4-bit base. "
                f"For that, pass {' and '.join(changes)}."
            )
    return f"\nEven QLoRA ({flags}) {needs}."


def _relaxations(plan_inputs: PlanInputs) -> Iterator[tuple[PlanInputs, bool]]:
    """Yield the inputs with ever fewer constraints, and whether the user's layout is dropped."""
    yield (leaner := plan_inputs.with_options({"per_device_eval_batch_size": None})), False
    yield (leaner := _with_micro_size_open(leaner)), False
    if not plan_inputs.is_users_module:
        auto = {"gradient_checkpointing": "auto", "gradient_checkpointing_layers": None}
        yield (leaner := leaner.with_options(auto)), False
    yield (opened := with_layout_open(leaner)), True
    machine = plan_inputs.machine
    for factor in (2**doublings for doublings in range(1, _MAX_DOUBLINGS + 1)):
        # New ranks come as new nodes, unless --memory_limit fixes what each rank has.
        nodes = machine.nodes * (1 if plan_inputs.settings.options.memory_limit else factor)
        more = replace(machine, world_size=machine.world_size * factor, nodes=nodes)
        yield replace(opened, machine=more), True


def _changes(old: Plan, new: Plan, plan_inputs: PlanInputs) -> Iterator[str]:
    """Yield the changes to options that the user fixed. The others will be chosen again."""
    settings, options, data = plan_inputs.settings, plan_inputs.settings.options, plan_inputs.data
    micro, accumulation = options.per_device_train_batch_size, options.gradient_accumulation_steps
    if (micro or accumulation) and new.batch.micro_size < old.batch.micro_size:
        name = "per_device_train_batch_size"
        origin = settings.origins.get(name, f"--{name}")
        yield f"{origin}{'' if origin.startswith('--') else ' at'} {new.batch.micro_size}"
    if accumulation and new.batch != old.batch:
        yield f"--global_batch_size {new.batch.global_size} in place of the accumulation steps"
    evaluated = (options.per_device_eval_batch_size or 0) * data.longest_in_evaluation
    if evaluated > max(new.batch.micro_size * data.longest, data.longest_in_evaluation):
        yield "--per_device_eval_batch_size left out"
    for axis, degree in sorted(new.mesh.degrees.items() - old.mesh.degrees.items()):
        yield f"--{option_of(axis)} {degree}"
    if new.tradeoffs.offloads_activations and not options.activation_offloading:
        yield "--activation_offloading"
    layers, asked = new.tradeoffs.checkpointed_layers, options.gradient_checkpointing
    is_stage_open = settings.ds and settings.ds.leaves_stage_open
    is_implied = is_stage_open and not options.is_given("gradient_checkpointing")
    if options.gradient_checkpointing_layers and layers > old.tradeoffs.checkpointed_layers:
        yield f"--gradient_checkpointing_layers {layers}"
    elif layers and not (asked or is_implied or options.gradient_checkpointing_layers):
        yield "--gradient_checkpointing auto"


def _layout_changes(new: Plan, plan_inputs: PlanInputs) -> list[str]:
    settings, written = plan_inputs.settings, plan_inputs.settings.ds
    offloaded = list(new.sharding.offloads)
    is_allowed = any(
        str(Sharding.of(one.ds, one.backend)) == str(new.sharding)
        for one in layouts(settings, plan_inputs.machine)
    )
    sizes = _SIZES_BY_STAGE[new.sharding.stage]
    fixed = [key for key in sizes if not written or written.get(f"{ZERO}.{key}") != AUTO]
    if is_allowed and not fixed:
        return []
    backend = ["--backend auto"] * (settings.options.backend == "ddp")
    # Another config would lose the options that this one sets.
    if written and any(one.endswith(f" in {written.name}") for one in settings.origins.values()):
        keys = [f'"stage": {new.sharding.stage}']
        keys += [f'offload_{what} to "cpu"' for what in offloaded]
        keys = keys * (not is_allowed) + [f'"{key}": "auto"' for key in fixed]
        return [f"{', '.join(keys)} in {written.name}", *backend]
    if new.sharding.stage == 3 and len(offloaded) == 1:  # No shipped config does this.
        return ["--ds_config auto", *backend]
    return [f"--ds_config zero{new.sharding.stage}{'_offload' * bool(offloaded)}", *backend]


def _with_micro_size_open(plan_inputs: PlanInputs) -> PlanInputs:
    size, ds = plan_inputs.global_batch[0], plan_inputs.settings.ds
    unset = dict.fromkeys(("per_device_train_batch_size", "gradient_accumulation_steps"))
    changed = plan_inputs.with_options(unset | {"global_batch_size": size})
    if ds:
        ds = ds.copy()
        ds.pop("train_micro_batch_size_per_gpu")
    return replace(changed, settings=replace(changed.settings, ds=ds))
