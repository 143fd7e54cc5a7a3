"""The step-time model. It ranks plans by speed, and gives a rough duration for a known GPU."""

from dataclasses import dataclass

from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.run_plan import Plan
from dstrain.core.gpus import GPUS


@dataclass(frozen=True)
class _Rates:
    """These are typical orders of magnitude for one rank."""

    flops: float
    within_node: float  # bytes a second between ranks
    between_nodes: float
    overhead_tokens: int  # the fixed cost of a micro-batch, in tokens that take as long


_RATES = {"cpu": _Rates(6e10, 1e9, 5e8, 32), "cuda": _Rates(3e14, 1e11, 4e10, 512)}
ASSUMED_MFU = 0.4
_LINK_EFFICIENCY = 0.75  # the share of a link's rate that a collective gets
_EXPOSED = 0.1  # the share of overlapped communication that still delays the step
_HOST_BYTES_PER_SECOND = {"cpu": 1e10, "nvme": 2e9}
_HOST_UPDATES_PER_SECOND = 5e8
_MLP_SHARE = 2 / 3  # the MLP's share of a layer's work
_PAGE_FAULTS = 0.12  # of a step, if a CPU rank takes new pages for every tensor
_ZERO_HOOKS = 0.01  # of a step, for each stage


def step_seconds(plan: Plan, plan_inputs: PlanInputs) -> float:
    weights = plan_inputs.splitting.held(plan_inputs.footprint.weights, plan.mesh)
    sharding, ranks = plan.sharding, plan.mesh.sharding.size
    rates, micro_batches = _rates(plan, plan_inputs), plan_inputs.load(plan).micro_batches
    compute = _compute_seconds(plan, plan_inputs, rates)

    width = 2 if plan.casts_weights else 4  # Gradients are reduced in the weights' dtype.
    reduces_often = sharding.stage >= 2 and not plan.tradeoffs.reduces_once
    reductions = micro_batches if reduces_often else 1
    gathered: float = weights.trained
    if sharding.shards_weights:
        kept = plan.tradeoffs.kept_parameters
        gathered = kept + 2 * micro_batches * (weights.bytes_at(width) / width - kept)
    link = rates.within_node if plan_inputs.machine.nodes == 1 else rates.between_nodes
    reducing, gathering = (
        width * count * (1 - 1 / ranks) / link for count in (weights.trained * reductions, gathered)
    )
    overlapped = 0.0
    if plan_inputs.machine.device == "cuda" and (
        not sharding.stage or sharding.overlaps_communication
    ):
        # Stage 2 gathers the weights after the update, when there is nothing left to compute.
        overlapped = reducing + (0 if sharding.stage == 2 else gathering)
    communication = reducing + gathering - (1 - _EXPOSED) * min(overlapped, compute)

    offloading = 0.0
    if place := sharding.optimizer_offload:
        share = weights.trained / ranks
        offloading += (4 * reductions + width) * share / _HOST_BYTES_PER_SECOND[place]
        offloading += share / _HOST_UPDATES_PER_SECOND
    if place := sharding.param_offload:
        offloading += width * gathered / ranks / _HOST_BYTES_PER_SECOND[place]
    return compute + communication + offloading + _activation_seconds(plan, plan_inputs, rates)


def _compute_seconds(plan: Plan, plan_inputs: PlanInputs, rates: _Rates) -> float:
    weights, load, tradeoffs = plan_inputs.footprint.weights, plan_inputs.load(plan), plan.tradeoffs
    checkpointed = tradeoffs.checkpointed_layers / plan_inputs.layers
    checkpointed *= 1 + _MLP_SHARE * (tradeoffs.feed_forward_tiles > 1)
    # These are FLOPs for each token. Causal attention sees half of an example on average.
    flops = 2 * weights.active_share * (weights.total * (2 + checkpointed) + weights.trained)
    length = load.step_tokens * plan.mesh.data.size / plan.batch.sequences
    flops += 2 * plan_inputs.layers * plan_inputs.model.hidden_size * length * (3 + checkpointed)
    tokens = _tokens_of_busiest(plan, plan_inputs) / plan.mesh.tensor.size
    seconds = flops * (tokens + load.micro_batches * rates.overhead_tokens) / rates.flops
    slowdown = _ZERO_HOOKS * plan.sharding.stage + _PAGE_FAULTS * (not tradeoffs.reuses_memory)
    return seconds * (1 + slowdown)


def _tokens_of_busiest(plan: Plan, plan_inputs: PlanInputs) -> float:
    load, has_idle_ranks = plan_inputs.load(plan), plan.batch.sequences < plan.mesh.data.size
    return max(load.step_tokens / plan.mesh.sequence.size, load.tokens * has_idle_ranks)


def _activation_seconds(plan: Plan, plan_inputs: PlanInputs, rates: _Rates) -> float:
    """Return the time in which activations go to other ranks or to the host. None is overlapped."""
    mesh, machine = plan.mesh, plan_inputs.machine
    checkpointed = plan.tradeoffs.checkpointed_layers / plan_inputs.layers
    vector = plan_inputs.model.hidden_size * (4 if plan.precision == "fp32" else 2)
    per_layer = vector * plan_inputs.layers * _tokens_of_busiest(plan, plan_inputs)
    # These are the hidden states that a layer sends for each token, in all of its passes.
    sent = {
        "sequence": 2.5 * (2 + checkpointed) / mesh.tensor.size,
        "tensor": 2 * (7 + 2 * checkpointed),
        "expert": 2 * plan_inputs.splitting.experts_per_token * (2 + checkpointed),
    }
    seconds = 0.0
    for axis, size in mesh.degrees.items():
        span = size * (mesh.tensor.size if axis == "sequence" else 1)
        is_local = span <= machine.world_size / machine.nodes
        link = rates.within_node if is_local else rates.between_nodes
        seconds += sent[axis] * (1 - 1 / size) * per_layer / link
    offloaded = 2 * checkpointed * per_layer * plan.tradeoffs.offloads_activations
    return seconds + offloaded / _HOST_BYTES_PER_SECOND["cpu"]


def _rates(plan: Plan, plan_inputs: PlanInputs) -> _Rates:
    rates, gpu = _RATES[plan_inputs.machine.device], GPUS.get(plan_inputs.machine.gpu)
    if gpu is None:
        return rates
    link = 1e9 * gpu.link * _LINK_EFFICIENCY
    flops = ASSUMED_MFU * gpu.flops(plan.precision, plan.options.tf32)
    # The fixed cost is the host's time, in which a slower GPU would get through fewer tokens.
    overhead_tokens = round(rates.overhead_tokens * flops / rates.flops)
    return _Rates(flops, link, min(link, rates.between_nodes), overhead_tokens)
