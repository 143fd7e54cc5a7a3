"""What to change when a plan does not fit."""

from collections.abc import Iterator
from dataclasses import replace

from dstrain.errors import UserError
from dstrain.planning.choosing import Candidate, best_of, best_of_each_layout
from dstrain.planning.layouts import with_any_layout
from dstrain.planning.memory import size
from dstrain.planning.plan import Plan
from dstrain.planning.question import Question

_BATCH_SPLIT = ("per_device_train_batch_size", "gradient_accumulation_steps")
_RECOMPUTING = ("gradient_checkpointing", "gradient_checkpointing_layers")
_MOST_DOUBLINGS = 10
_SHRINK_AFTER_FAILURE = 0.8


def describe_tradeoffs(plan: Plan) -> list[str]:
    """Those that differ from a plain run's."""
    tradeoffs = plan.tradeoffs
    phrases = {
        f"{tradeoffs.checkpointed_layers} layer(s) recompute": tradeoffs.checkpointed_layers,
        f"{tradeoffs.feed_forward_tiles} feed-forward tiles": tradeoffs.feed_forward_tiles > 1,
        "gradients are reduced once a step": tradeoffs.reduces_once,
        f"{tradeoffs.kept_parameters:,} weights stay gathered": tradeoffs.kept_parameters,
        "freed memory goes back to the system": not tradeoffs.reuses_memory,
    }
    return [phrase for phrase, applies in phrases.items() if applies]


def refusal(plan: Plan, question: Question) -> UserError | None:
    """A guess at the activations is no ground to refuse a run on."""
    memory = plan.memory
    assert memory is not None
    if memory.fits():
        return None
    usage = memory.device.phases[memory.device.fullest_phase]
    guessed = usage["activations"] + usage["allocator"] if memory.untraced_because else 0
    if not memory.device.fits(0) and memory.device.peak - guessed <= question.limit:
        return None
    pool = memory.host if memory.host and memory.device.fits(0) else memory.device
    where = "on the host" if pool is memory.host else "on its device"
    limit = "--memory_limit allows" if plan.options.memory_limit else f"it has {where}"
    limit = f"it has {where}" if pool is memory.host else limit
    largest = sorted(pool.phases[pool.fullest_phase].items(), key=lambda part: -part[1])[:4]
    return UserError(
        f"this run does not fit in memory: a rank needs about {size(pool.peak)}, and {limit} "
        f"{size(pool.limit or 0)}\n"
        f"  {plan.layout}, micro-batch size {plan.batch.micro_size}: "
        f"{', '.join(f'{part} {size(count)}' for part, count in largest)}\n"
        f"{_smallest_change(plan, question)}"
    )


def after_running_out(plan: Plan, question: Question) -> str:
    """The estimate, and a layout that needs clearly less."""
    assert plan.memory is not None
    smaller = round(min(plan.memory.device.peak, question.limit) * _SHRINK_AFTER_FAILURE)
    options = question.settings.options.with_options({"memory_limit": smaller})
    tighter = replace(question, settings=replace(question.settings, options=options))
    return (
        f"  The estimate for {plan.layout} with micro-batch size {plan.batch.micro_size} was "
        f"{plan.memory}.\n{_smallest_change(plan, tighter, has_failed=True)}"
    )


def _with_all_open(question: Question) -> Question:
    return with_layout_open(_with_recomputing_open(_with_micro_size_open(question)))


def _smallest_change(plan: Plan, question: Question, has_failed: bool = False) -> str:
    for changed in _ever_more_open(question):
        best = best_of(best_of_each_layout(changed))
        if best.has_room:
            ranks = changed.machine.world_size
            where = f" on {ranks} ranks" if ranks != plan.batch.world_size else ""
            flags = _flags(best, plan, question, has_failed)
            return (
                f"Run it{where}{' with ' * bool(flags)}{' '.join(flags)}, which needs about "
                f"{size(best.memory.device.peak)} and changes no result."
            )
    leanest = best_of(best_of_each_layout(_with_all_open(question)))
    others = ["--use_peft"] * (not plan.options.use_peft) + ["a lower --max_length"]
    return (
        f"The leanest layout needs about {size(leanest.memory.device.peak)}. Give a rank more "
        f"memory, or try {', '.join(others)} or a smaller model."
    )


def _ever_more_open(question: Question) -> Iterator[Question]:
    smaller_batches = _with_micro_size_open(question)
    yield smaller_batches
    yield _with_recomputing_open(smaller_batches)
    yield (opened := _with_all_open(question))
    machine = question.machine
    for factor in (2**doublings for doublings in range(1, _MOST_DOUBLINGS + 1)):
        # Ranks are added as whole nodes, unless a limit of their own says what each has.
        nodes = machine.nodes * (1 if question.settings.options.memory_limit else factor)
        more = replace(machine, world_size=machine.world_size * factor, nodes=nodes)
        yield replace(opened, machine=more)


def _flags(best: Candidate, plan: Plan, question: Question, has_failed: bool) -> list[str]:
    new, flags = best.plan, []
    if new.layout != plan.layout:
        offload = "_offload" * bool(new.offload_device("optimizer"))
        is_shipped = new.stage < 3 or bool(offload) == bool(new.offload_device("param"))
        flags.append(f"--ds_config {f'zero{new.stage}{offload}' if is_shipped else 'auto'}")
    if new.batch.micro_size != plan.batch.micro_size:
        flags.append(f"--per_device_train_batch_size {new.batch.micro_size}")
    options = plan.options
    if options.gradient_accumulation_steps and new.batch != plan.batch:
        flags.append(f"--global_batch_size {new.batch.global_size}")
    layers = new.tradeoffs.checkpointed_layers
    if layers > plan.tradeoffs.checkpointed_layers:
        is_all = layers == question.layers and not options.gradient_checkpointing_layers
        flags.append("--gradient_checkpointing" + f"_layers {layers}" * (not is_all))
    if has_failed:  # which makes every other choice a leaner one too
        flags.append(f"--memory_limit {question.limit // 2**20 + 1}MiB")
    if options.gradient_accumulation_steps and new.batch != plan.batch:
        flags.append("and no gradient_accumulation_steps")
    return flags


def _with_micro_size_open(question: Question) -> Question:
    size, document = question.global_batch[0], question.settings.document
    changed = _with_options(question, dict.fromkeys(_BATCH_SPLIT) | {"global_batch_size": size})
    if document:
        document = document.copy()
        document.pop("train_micro_batch_size_per_gpu")
    return replace(changed, settings=replace(changed.settings, document=document))


def _with_recomputing_open(question: Question) -> Question:
    return _with_options(question, dict(zip(_RECOMPUTING, ("auto", None), strict=True)))


def with_layout_open(question: Question) -> Question:
    return replace(question, settings=with_any_layout(question.settings, question.machine))


def _with_options(question: Question, changes: dict[str, object]) -> Question:
    options = question.settings.options.model_copy(update=changes)
    return replace(question, settings=replace(question.settings, options=options))
