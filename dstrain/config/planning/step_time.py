"""The step-time model ranks plans by speed. It does not predict a run's duration."""

from dataclasses import dataclass

from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.run_plan import Plan


@dataclass(frozen=True)
class _Rates:
    """These are typical orders of magnitude for one rank."""

    flops: float
    within_node: float  # bytes a second between ranks
    between_nodes: float
    overhead_tokens: int  # the fixed cost of a micro-batch, in tokens that take as long


_RATES = {"cpu": _Rates(6e10, 1e9, 5e8, 32), "cuda": _Rates(3e14, 1e11, 2e10, 1024)}
_HOST_BYTES_PER_SECOND = {"cpu": 1e10, "nvme": 2e9}
_HOST_UPDATES_PER_SECOND = 5e8
_MLP_SHARE = 2 / 3  # the MLP's share of a layer's work
_PAGE_FAULTS = 0.12  # of a step, if a CPU rank takes new pages for every tensor
_ZERO_HOOKS = 0.01  # of a step, for each stage


def step_seconds(plan: Plan, plan_inputs: PlanInputs) -> float:
    machine, weights, tradeoffs = plan_inputs.machine, plan_inputs.footprint.weights, plan.tradeoffs
    rates, load = _RATES[machine.device], plan_inputs.load(plan)
    checkpointed = tradeoffs.checkpointed_layers / plan_inputs.layers
    checkpointed *= 1 + _MLP_SHARE * (tradeoffs.feed_forward_tiles > 1)
    flops = 2 * (weights.total * (2 + checkpointed) + weights.trained)
    compute = flops * (load.step_tokens + load.micro_batches * rates.overhead_tokens) / rates.flops
    compute *= 1 + _ZERO_HOOKS * plan.sharding.stage + _PAGE_FAULTS * (not tradeoffs.reuses_memory)

    width = 2 if plan.casts_weights else 4
    reduces_often = plan.sharding.stage >= 2 and not tradeoffs.reduces_once
    reductions = load.micro_batches if reduces_often else 1
    gathered = weights.trained
    if plan.sharding.shards_weights:
        released = weights.total - tradeoffs.kept_parameters
        gathered = tradeoffs.kept_parameters + 2 * load.micro_batches * released
    moved = 4 * weights.trained * reductions + width * gathered
    link = rates.within_node if machine.nodes == 1 else rates.between_nodes
    communication = moved * (1 - 1 / plan.mesh.data.size) / link

    offloading = 0.0
    if place := plan.sharding.optimizer_offload:
        share = weights.trained / plan.mesh.data.size
        offloading += (4 * reductions + width) * share / _HOST_BYTES_PER_SECOND[place]
        offloading += share / _HOST_UPDATES_PER_SECOND
    if place := plan.sharding.param_offload:
        offloading += width * gathered / plan.mesh.data.size / _HOST_BYTES_PER_SECOND[place]
    return compute + communication + offloading
