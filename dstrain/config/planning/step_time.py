"""Which of two plans should be faster. It ranks layouts; it does not predict a run's duration."""

from dataclasses import dataclass

from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.run_plan import Plan


@dataclass(frozen=True)
class _Rates:
    """Typical orders of magnitude, for one rank."""

    flops: float
    within_node: float  # bytes a second between ranks
    between_nodes: float
    idle_tokens: int  # what starting a micro-batch costs, as the tokens that take as long


_RATES = {"cpu": _Rates(6e10, 1e9, 5e8, 32), "cuda": _Rates(3e14, 1e11, 2e10, 1024)}
_HOST_BYTES_PER_SECOND = {"cpu": 1e10, "nvme": 2e9}
_HOST_UPDATES_PER_SECOND = 5e8
_TILED_SHARE = 2 / 3  # of a layer's work, that is in its feed-forward part
_FAULTING_IN = 0.12  # of a step, if a CPU rank takes new pages for every tensor
_ZEROS_HOOKS = 0.01  # of a step, for each stage


def step_seconds(plan: Plan, plan_inputs: PlanInputs) -> float:
    machine, weights, tradeoffs = plan_inputs.machine, plan_inputs.footprint.weights, plan.tradeoffs
    rates, load = _RATES[machine.device], plan_inputs.load(plan)
    recomputed = tradeoffs.checkpointed_layers / plan_inputs.layers
    recomputed *= 1 + _TILED_SHARE * (tradeoffs.feed_forward_tiles > 1)
    flops = 2 * (weights.total * (2 + recomputed) + weights.trained)
    computing = flops * (load.step_tokens + load.micro_batches * rates.idle_tokens) / rates.flops
    computing *= (
        1 + _ZEROS_HOOKS * plan.sharding.stage + _FAULTING_IN * (not tradeoffs.reuses_memory)
    )

    width = 2 if plan.casts_weights else 4
    reductions = (
        load.micro_batches if plan.sharding.stage >= 2 and not tradeoffs.reduces_once else 1
    )
    gathered = weights.trained
    if plan.sharding.shards_weights:
        released = weights.total - tradeoffs.kept_parameters
        gathered = tradeoffs.kept_parameters + 2 * load.micro_batches * released
    moved = 4 * weights.trained * reductions + width * gathered
    link = rates.within_node if machine.nodes == 1 else rates.between_nodes
    talking = moved * (1 - 1 / plan.mesh.data.size) / link

    offloading = 0.0
    if place := plan.sharding.optimizer_offload:
        share = weights.trained / plan.mesh.data.size
        offloading += (4 * reductions + width) * share / _HOST_BYTES_PER_SECOND[place]
        offloading += share / _HOST_UPDATES_PER_SECOND
    if place := plan.sharding.param_offload:
        offloading += width * gathered / plan.mesh.data.size / _HOST_BYTES_PER_SECOND[place]
    return computing + talking + offloading
