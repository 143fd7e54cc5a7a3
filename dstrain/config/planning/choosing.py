"""The planner picks the fastest plan that fits in memory, or else the one that needs least."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dstrain.config.ds.ds_config import ZERO
from dstrain.config.planning.batch import micro_sizes
from dstrain.config.planning.breakdown import MARGIN, Memory, size
from dstrain.config.planning.estimate import estimate, saves_on_the_way
from dstrain.config.planning.layouts import CHOSEN, layouts
from dstrain.config.planning.parallelism import degrees_of, degrees_to_try, option_of
from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.resolver import leaves_persistence_open, resolve
from dstrain.config.planning.run_plan import Plan, Tradeoffs
from dstrain.config.planning.step_time import step_seconds

_TILE_TOKENS = {"cpu": 2048, "cuda": 8192}
# When activations are only guessed, a copy made for speed may take this share of the memory.
_SHARE_FOR_COPIES = 1 / 8
_MEMORY_TIE = 1.01  # Plans within this factor of the least memory count as equal.
_LONG = 8192  # Shorter examples gain little from more ranks each, or from offloaded activations.
_PARALLEL_MUST_GAIN = 1.1  # The estimate of a step's time is rough, so a tie goes to plain ZeRO.


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    memory: Memory
    seconds: float  # the estimated step time, only for ranking
    fits_with_margin: bool  # it fits, with the margin to spare


def choose(plan_inputs: PlanInputs) -> Plan:
    """Return the best plan. It may not fit in memory, in which case its estimate says so."""
    candidates = best_of_each_layout(plan_inputs)
    best = best_of(candidates)
    return replace(best.plan, reason=_why(best, candidates))


def best_of_each_layout(plan_inputs: PlanInputs) -> list[Candidate]:
    """Return the best plan of each ZeRO layout, and of each degree of parallelism worth trying."""
    candidates = _by_stage(plan_inputs)
    settings, best = plan_inputs.settings, best_of(candidates)
    if not (settings.ds and settings.ds.leaves_stage_open) or plan_inputs.is_users_module:
        return candidates
    plan, must_fit = best.plan, not best.fits_with_margin
    is_short_of_memory = plan.sharding.stage == 3 or plan.tradeoffs.checkpointed_layers
    is_idle = plan.batch.sequences < plan.mesh.data.size and plan_inputs.data.longest >= _LONG
    if must_fit or is_short_of_memory or is_idle:
        for changes in _parallel_options(plan_inputs, must_fit):
            tried = best_of(_by_stage(plan_inputs.with_options(changes)))
            candidates.append(replace(tried, seconds=tried.seconds * _PARALLEL_MUST_GAIN))
    return candidates


def _parallel_options(plan_inputs: PlanInputs, must_fit: bool) -> Iterator[dict[str, Any]]:
    """Yield the degrees that are left open, and offloaded activations if they may be needed."""
    options, machine = plan_inputs.settings.options, plan_inputs.machine
    has_engine = plan_inputs.settings.backend == "deepspeed"
    tries: list[dict[str, Any]] = [{}]
    for degrees in (
        [] if degrees_of(options) else degrees_to_try(machine, plan_inputs.splitting, must_fit)
    ):
        changes = {option_of(axis): size for axis, size in degrees.items()}
        is_open = not any(getattr(options, name) for name in changes)
        tries += [changes] * (is_open and (has_engine or set(degrees) == {"sequence"}))
    yield from tries[1:]
    may_offload = not any(
        map(options.is_given, ("activation_offloading", "gradient_checkpointing"))
    )
    if must_fit and machine.device != "cpu" and may_offload and plan_inputs.data.longest >= _LONG:
        yield from (one | {"activation_offloading": True} for one in tries)


def _by_stage(plan_inputs: PlanInputs) -> list[Candidate]:
    allowed = layouts(plan_inputs.settings, plan_inputs.machine)
    if plan_inputs.splitting.needs_stage_3(plan_inputs.mesh):
        allowed = [one for one in allowed if one.ds and one.ds.stage == 3] or allowed
    return [best_of(list(_candidates(replace(plan_inputs, settings=one)))) for one in allowed]


def best_of(candidates: Sequence[Candidate]) -> Candidate:
    pool = [one for one in candidates if one.fits_with_margin]
    if not pool:
        # If only host memory is short, prefer plans that keep the device's margin.
        pool = list(candidates)
        for margin in (0, max(MARGIN.values())):
            pool = [one for one in pool if one.memory.device.fits(margin)] or pool
        least = min(one.memory.fullness for one in pool)
        pool = [one for one in pool if one.memory.fullness <= least * _MEMORY_TIE]
        # A heap that keeps freed memory can overshoot its estimate, and there is no margin for it.
        pool = [one for one in pool if not one.plan.tradeoffs.reuses_memory] or pool
    return min(pool, key=lambda one: one.seconds)


def _candidates(plan_inputs: PlanInputs) -> Iterator[Candidate]:
    """Yield a plan per micro-batch size, with the fewest checkpointed layers that fit."""
    machine, counts = plan_inputs.machine, _checkpointed_layer_counts(plan_inputs)
    longest = plan_inputs.data.longest
    sequences = plan_inputs.global_batch[0] * (plan_inputs.data.completions or 1)
    offloads = plan_inputs.settings.options.activation_offloading and machine.device != "cpu"
    sizes = micro_sizes(sequences, plan_inputs.settings, longest, machine.device, plan_inputs.mesh)
    for micro_size in sizes:
        for reuses_memory in (True, False) if machine.device == "cpu" else (True,):
            base = Tradeoffs(
                offloads_activations=offloads,
                reuses_memory=reuses_memory,
                saves_in_background=False,
            )
            fitting = _fewest_checkpointed(plan_inputs, micro_size, base, counts)
            if not fitting.fits_with_margin:
                yield fitting
                continue
            faster, has_all = _with_speedups(plan_inputs, fitting)
            yield faster
            is_least = fitting.plan.tradeoffs.checkpointed_layers == counts[0]
            if has_all and is_least and reuses_memory:
                return  # Nothing was given up, so no smaller micro-batch is faster.


def _checkpointed_layer_counts(plan_inputs: PlanInputs) -> range:
    options, ds = plan_inputs.settings.options, plan_inputs.settings.ds
    layers, asked = plan_inputs.layers, options.gradient_checkpointing
    if (
        options.gradient_checkpointing_layers
        or asked is True
        or (options.activation_offloading and not asked)
    ):
        count = min(options.gradient_checkpointing_layers or layers, layers)
        return range(count, count + 1)
    is_stage_chosen = ds and ds.origins.get(f"{ZERO}.stage") == CHOSEN
    # A user's module is built before it is planned.
    is_implied = is_stage_chosen and not plan_inputs.is_users_module
    is_open = asked == "auto" or (is_implied and not options.is_given("gradient_checkpointing"))
    return range(layers + 1 if is_open and plan_inputs.footprint.weights.layers else 1)


def _fewest_checkpointed(
    plan_inputs: PlanInputs, micro_size: int, base: Tradeoffs, counts: range
) -> Candidate:
    tile = _TILE_TOKENS[plan_inputs.machine.device]
    longest = plan_inputs.data.longest / plan_inputs.mesh.sequence.size
    tiles = math.ceil(micro_size * longest / tile) if longest >= 2 * tile else 1

    def with_layers(layers: int) -> Candidate:
        pieces = tiles if layers else 1
        tradeoffs = replace(base, checkpointed_layers=layers, feed_forward_tiles=pieces)
        return _candidate(plan_inputs, micro_size, tradeoffs)

    fewest = with_layers(counts[0])
    if fewest.fits_with_margin or len(counts) == 1:
        return fewest
    most = with_layers(counts[-1])
    if not most.fits_with_margin:
        is_device_short = not fewest.memory.device.fits(MARGIN[plan_inputs.machine.device])
        is_leaner = most.memory.device.peak < fewest.memory.device.peak
        return most if is_device_short and is_leaner else fewest
    return with_layers(
        counts[bisect.bisect(counts, False, key=lambda n: with_layers(n).fits_with_margin)]
    )


def _with_speedups(plan_inputs: PlanInputs, candidate: Candidate) -> tuple[Candidate, bool]:
    """Apply each speed-up that fits in the spare memory, and return whether all did."""
    has_all = True
    for alternatives in _speedups(plan_inputs, candidate):
        for change in alternatives:
            plan = candidate.plan
            tried = _candidate(
                plan_inputs, plan.batch.micro_size, replace(plan.tradeoffs, **change)
            )
            if tried.fits_with_margin:
                candidate = tried
                break
            has_all = False
    return candidate, has_all


def _speedups(plan_inputs: PlanInputs, candidate: Candidate) -> Iterator[list[dict[str, Any]]]:
    """Yield lists of changes to the trade-offs. The first of each list that fits is applied."""
    plan, weights = candidate.plan, plan_inputs.footprint.weights
    is_guess = candidate.memory.rough_because
    is_affordable = not is_guess or 4 * weights.total < plan_inputs.limit * _SHARE_FOR_COPIES
    if plan.mesh.sharding.size > 1 and is_affordable:
        if plan.sharding.shards_weights and leaves_persistence_open(plan_inputs.settings):
            # A quantised base was chosen to save memory, so only its adapter stays gathered.
            counts = [weights.total // parts for parts in (1, 2, 4, 8)]
            counts = [weights.trained] if weights.quantised.total else counts
            yield [{"kept_parameters": count} for count in counts]
        # A user's loss may give some weight no gradient in a step's last micro-batch.
        may_defer = plan.sharding.stage >= 2 and not plan_inputs.is_users_module
        if may_defer and plan_inputs.load(plan).micro_batches > 1:
            yield [{"reduces_once": True}]
    # On a CPU the copy competes with training, which does not pay for a save every 15 minutes.
    if plan_inputs.machine.device != "cpu" or saves_on_the_way(plan):
        yield [{"saves_in_background": True}]


def _candidate(plan_inputs: PlanInputs, micro_size: int, tradeoffs: Tradeoffs) -> Candidate:
    plan = resolve(plan_inputs, micro_size, tradeoffs)
    memory = estimate(plan, plan_inputs)
    fits = memory.fits(MARGIN[plan_inputs.machine.device])
    return Candidate(replace(plan, memory=memory), memory, step_seconds(plan, plan_inputs), fits)


def _why(best: Candidate, candidates: Sequence[Candidate]) -> str | None:
    others = [one for one in candidates if one is not best]
    if not others:
        return None
    if not best.fits_with_margin:
        return f"it needs the least memory of {len(candidates)} layouts"
    reason = (
        f"it should be the fastest of {sum(one.fits_with_margin for one in candidates)} that fit"
    )
    if too_large := [one for one in others if not one.fits_with_margin]:
        first = too_large[0]
        reason += f"; {first.plan.layout} needs {size(first.memory.device.peak)} and a margin"
    return reason
