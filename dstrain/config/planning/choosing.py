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
from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.resolver import leaves_persistence_open, resolve
from dstrain.config.planning.run_plan import Plan, Tradeoffs
from dstrain.config.planning.step_time import step_seconds

_TILE_TOKENS = {"cpu": 2048, "cuda": 8192}
# When activations are only guessed, a copy made for speed may take this share of the memory.
_SHARE_FOR_COPIES = 1 / 8
_MEMORY_TIE = 1.01  # Plans within this factor of the least memory count as equal.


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
    return [
        best_of(list(_candidates(replace(plan_inputs, settings=settings))))
        for settings in layouts(plan_inputs.settings, plan_inputs.machine)
    ]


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
    global_size, longest = plan_inputs.global_batch[0], plan_inputs.data.longest
    for micro_size in micro_sizes(global_size, plan_inputs.settings, longest, machine):
        for reuses_memory in (True, False) if machine.device == "cpu" else (True,):
            base = Tradeoffs(reuses_memory=reuses_memory, saves_in_background=False)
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
    if options.gradient_checkpointing_layers or asked is True:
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
    tile, longest = _TILE_TOKENS[plan_inputs.machine.device], plan_inputs.data.longest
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
    if plan.mesh.data.size > 1 and is_affordable:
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
        reason += f"; {first.plan.sharding} needs {size(first.memory.device.peak)} and a margin"
    return reason
