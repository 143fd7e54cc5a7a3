"""This estimates a plan's memory by phase. benchmarks/memory.py compares it with real runs."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from dstrain.config.optimizer_kinds import OPTIMIZERS
from dstrain.config.planning.batch import SAMPLED_AT_ONCE
from dstrain.config.planning.breakdown import MARGIN, PARTS, Memory, Pool, Usage
from dstrain.config.planning.facts import DataShape, Machine
from dstrain.config.planning.footprint import Activations, Load, Weights
from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.run_plan import Plan
from dstrain.config.planning.states import States, moment_bytes, moments, states_of

_MIB = 2**20
_Phases = dict[str, dict[str, float]]
# Python, the libraries and a tokenizer, as measured; a CUDA context and NCCL, assumed.
_RUNTIME = {"host": 560 * _MIB, "deepspeed": 10 * _MIB, "cuda": 1024 * _MIB, "nccl": 512 * _MIB}
_EXAMPLE_BYTES, _TOKEN_BYTES = 600, 8  # an example's Python objects; a token's id and label
_HOST_RUNTIME_FOR_CUDA = 2048 * _MIB
_KERNEL_CACHE = 80 * _MIB  # oneDNN's 16-bit kernels on a CPU, as core/process.py bounds them
# Heap fragmentation, as a share of what a step allocates and frees. A CPU rank is capped at it.
_FRAGMENTATION = {"cpu": 0.15, "cuda": 0.1}
_SLACK = 0.07  # further fragmentation if memory is spare, as a share of all that a rank holds
_UNKNOWN_LENGTHS = "every example is taken to be as long as it can be"
_CHECKPOINT_FILE_BYTES = 512 * _MIB
_EXPORT_FILE_BYTES = 2 * 10**9


def estimate(plan: Plan, plan_inputs: PlanInputs) -> Memory:
    machine, whole, splitting = (
        plan_inputs.machine,
        plan_inputs.footprint.weights,
        plan_inputs.splitting,
    )
    weights = splitting.held(whole, plan.mesh)
    activations = plan_inputs.footprint.activations(
        plan.precision, plan.casts_weights, plan.casts_frozen
    )
    activations = splitting.activations(activations, plan.mesh, machine.device)
    load = plan_inputs.load(plan)
    sharded = whole if plan.mesh.expert.size > 1 else weights  # Other ranks have other experts.
    on_device, offloaded = states_of(plan, weights, sharded, machine.device)
    device = _training(plan, on_device, activations, load, weights)
    if plan_inputs.settings.evaluates:
        evaluating = _evaluating(plan, on_device, activations, load, plan_inputs.data)
        device["evaluation"] = _added(_between_steps(on_device), evaluating)
    if plan_inputs.data.completions:
        device["sampling"] = _added(_between_steps(on_device), _sampling(plan, plan_inputs))
    if others := sum(_companion_bytes(plan, one) for one in plan_inputs.companions):
        device = {phase: _added(usage, {"weights": others}) for phase, usage in device.items()}
    host = {phase: _between_steps(offloaded) for phase in device}
    for phase, usage in _file_io(plan, whole, sharded, machine).items():
        host[phase] = _added(host[phase], usage)
    if plan.tradeoffs.offloads_activations:
        share = min(1.0, plan.tradeoffs.checkpointed_layers / plan_inputs.layers)
        host["forward"]["activations"] = share * activations.layer_inputs * load.tokens

    if plan.tradeoffs.reuses_memory:
        for usage in device.values():
            freed = sum(usage.values()) - sum(_between_steps(on_device).values())
            usage["allocator"] = _FRAGMENTATION[machine.device] * max(0, freed)
    runtime = _RUNTIME["host"] + _RUNTIME["deepspeed"] * bool(plan.sharding.stage)
    if not plan_inputs.is_users_module:  # Every rank holds this step's examples and the next's.
        readers = plan.batch.reading_group
        examples = plan.batch.global_size * readers // plan.mesh.data.size
        runtime += 2 * (_EXAMPLE_BYTES * examples + _TOKEN_BYTES * load.step_tokens * readers)
    if machine.device == "cpu":
        runtime += _KERNEL_CACHE * (plan.precision != "fp32")
        merged = {phase: _added(device[phase], host[phase]) for phase in device}
        device_pool, host_pool = _pool(merged, runtime, plan_inputs.limit), None
        if plan.tradeoffs.reuses_memory:
            device_pool = _with_slack(device_pool)
    else:
        context = _RUNTIME["cuda"] + _RUNTIME["nccl"] * (machine.world_size > 1)
        device_pool = _pool(device, context, plan_inputs.limit)
        host_pool = _pool(host, runtime + _HOST_RUNTIME_FOR_CUDA, machine.host_memory_per_rank)
        mapped, ranks = host_pool.phases["loading"]["files"], machine.world_size / machine.nodes
        host_pool = replace(host_pool, mapped=mapped, ranks=math.ceil(ranks))
    frozen_bytes = whole.stored_frozen * (2 if plan.casts_frozen else 4)
    return Memory(
        device=device_pool,
        host=host_pool,
        model_states=round(on_device.total + offloaded.total),
        checkpoint_bytes=_checkpoint_bytes(plan, whole),
        other_disk_bytes=_export_bytes(plan, whole) + frozen_bytes,
        rough_because=activations.untraced_because or (_UNKNOWN_LENGTHS if load.is_bound else None),
    )


def _companion_bytes(plan: Plan, weights: Weights) -> float:
    width = 4 if plan.precision == "fp32" else 2
    if not plan.sharding.shards_weights:
        return weights.bytes_at(width)
    # Every rank has a copy of a teacher's head, which is the largest weight.
    return weights.bytes_at(width) / plan.mesh.world_size + width * weights.largest


def _sampling(plan: Plan, plan_inputs: PlanInputs) -> dict[str, float]:
    """Return the key-value cache of a rollout, and its logits with the copies made of them."""
    model, data, heads = plan_inputs.model, plan_inputs.data, plan_inputs.splitting
    own = math.ceil(plan.batch.sequences / plan.mesh.data.size)
    rows, width = min(own, SAMPLED_AT_ONCE), 4 if plan.precision == "fp32" else 2
    token = 2 * model.num_layers * model.hidden_size * heads.kv_heads / heads.heads * width
    vocabulary = plan_inputs.footprint.weights.largest / model.hidden_size
    return {"activations": rows * data.longest * token, "logits": rows * vocabulary * 4 * 6}


def _with_slack(pool: Pool) -> Pool:
    """Allow more heap fragmentation if memory is spare, since trimming costs page faults."""
    if pool.fullness * (1 + _SLACK) * (1 + MARGIN["cpu"]) > 1:
        return pool
    phases = {
        phase: {**usage, "allocator": usage["allocator"] + round(_SLACK * pool.total(phase))}
        for phase, usage in pool.phases.items()
    }
    return replace(pool, phases=phases)


def _between_steps(states: States) -> dict[str, float]:
    return {
        "weights": states.weights + states.kept,
        "optimizer": states.optimizer,
        "gradients": states.gradient_store,
        "buckets": states.buckets,
    }


def _training(
    plan: Plan, states: States, activations: Activations, load: Load, weights: Weights
) -> _Phases:
    # From the second micro-batch on, the first one's gradients are there all the time.
    held = _unreduced(plan, weights) if load.micro_batches > 1 else 0
    waiting = held or (states.gradients if load.micro_batches > 1 else 0)

    def forward(tokens: int, targets: int) -> dict[str, float]:
        kept, working = _activation_bytes(plan, activations, weights, tokens)
        logits = activations.logit_bytes(targets)
        return {
            "weights": states.gathered,
            "gradients": waiting + activations.head_copies,
            "activations": kept + max(0, working - logits),
            "logits": logits,
        }

    # The optimizer's moments do not exist until the first update.
    owners = plan.mesh.sharding.size if plan.sharding.stage else 1
    unallocated = min(states.optimizer, moment_bytes(plan.options) * weights.trained / owners)
    first = forward(*load.first_step) | {"optimizer": -unallocated}
    most_tokens = max(load.tokens, load.first_step[0])
    phases: _Phases = {
        "forward": max(forward(load.tokens, load.targets), first, key=lambda u: sum(u.values())),
        "backward": {
            "weights": states.gathered,
            "gradients": states.gradients + held + states.passing,
            "activations": _activation_bytes(plan, activations, weights, most_tokens)[1],
        },
        "update": {"gradients": states.gradients + states.update},
        "saving": {"optimizer": _dequantised_moments(plan, weights)},
    }
    loading = {"loading": {"weights": states.weights}}
    return loading | {phase: _added(_between_steps(states), more) for phase, more in phases.items()}


def _evaluating(
    plan: Plan, states: States, activations: Activations, load: Load, data: DataShape
) -> dict[str, float]:
    """Return evaluation's memory: it saves no activations, but its rows may be longer."""
    longest, size = data.longest_in_evaluation, plan.options.per_device_eval_batch_size
    tokens = size * longest if size else max(plan.batch.micro_size * data.longest, longest)
    tokens = math.ceil(tokens / plan.mesh.sequence.size)
    targets = tokens if activations.logit_rows else round(tokens * load.share_of_targets)
    return {
        "weights": states.gathered,
        "activations": (activations.one_layer + activations.outside) * tokens,
        "logits": activations.logit_bytes(targets),
    }


def _activation_bytes(
    plan: Plan, activations: Activations, weights: Weights, tokens: int
) -> tuple[float, float]:
    """Return the bytes saved for the backward pass, and a layer's temporary bytes on top."""
    checkpointed = min(1.0, plan.tradeoffs.checkpointed_layers / max(1, weights.layers))
    inputs = 0 if plan.tradeoffs.offloads_activations else activations.layer_inputs
    kept = (1 - checkpointed) * activations.layers + checkpointed * inputs
    # Autocast caches its copies of trained weights; those of frozen ones go with the activations.
    frozen = 1 - weights.trained / weights.total
    copies = activations.weight_copies * (1 - checkpointed * frozen)
    working = activations.working
    if checkpointed:
        untiled = 1 - 1 / plan.tradeoffs.feed_forward_tiles
        saved = untiled * activations.mlp / (activations.one_layer or 1)
        # The other layers have freed their activations by the time that a checkpointed one reruns.
        freed = (1 - checkpointed) * activations.layers
        rerun = (working + activations.one_layer) * (1 - saved) - freed
        working = max(working * (1 - saved), rerun)
    return (kept + activations.outside) * tokens + copies, working * tokens


def _dequantised_moments(plan: Plan, weights: Weights) -> float:
    """Return the bytes of 8-bit moments that are in fp32 at once while they are saved or loaded."""
    if not OPTIMIZERS[plan.options.optim].is_8bit or plan.sharding.optimizer_offload:
        return 0
    share = weights.trained / plan.mesh.sharding.size
    by_stage = {0: weights.largest_trained, 3: min(share, plan.sharding.sub_group)}
    return 8 * by_stage.get(plan.sharding.stage, share)


def _unreduced(plan: Plan, weights: Weights) -> int:
    """Return the extra bytes of full gradients held until the step's last micro-batch."""
    is_beside_buckets = not plan.sharding.stage and plan.mesh.sharding.size > 1
    return 4 * weights.trained if plan.tradeoffs.reduces_once or is_beside_buckets else 0


def _file_io(plan: Plan, weights: Weights, sharded: Weights, machine: Machine) -> _Phases:
    """Return the host memory that loading the model and writing checkpoints take."""
    width = 2 if plan.casts_weights or (plan.casts_frozen and plan.options.use_peft) else 4
    is_staged = (
        machine.device != "cpu" or plan.mesh.splits_weights
    ) and not plan.sharding.shards_weights
    # A machine holds a mapped file once, though it counts in full in each rank's resident size.
    is_by_process = machine.device == "cpu" and plan.options.memory_limit
    mapped = weights.file_bytes * (1 if is_by_process else machine.nodes / machine.world_size)
    share = _checkpoint_bytes(plan, sharded) / plan.mesh.sharding.size
    exported = min(_export_bytes(plan, weights), _EXPORT_FILE_BYTES) + 4 * weights.largest_trained
    staged = width * (weights.total - weights.quantised.total)  # The others go to the device.
    phases: _Phases = {
        "loading": {"weights": staged if is_staged else 0, "files": mapped},
        "saving": {"files": max(min(share, _CHECKPOINT_FILE_BYTES), exported)},
    }
    if plan.tradeoffs.saves_in_background and saves_on_the_way(plan):
        phases |= {phase: {"files": share} for phase in ("forward", "saving")}
    return phases


def saves_on_the_way(plan: Plan) -> bool:
    """Return whether the options ask for a save before the last step."""
    options = plan.options
    by_steps = (plan.every(options.save_steps) or plan.total_steps) < plan.total_steps
    may_span_epochs = options.max_steps or options.num_train_epochs > 1
    by_epochs = options.save_strategy == "epoch" and may_span_epochs
    return bool(by_steps or by_epochs or options.save_interval)


def _checkpoint_bytes(plan: Plan, weights: Weights) -> int:
    return 4 * weights.trained * (1 + moments(plan.options) + bool(plan.options.ema_decay))


def _export_bytes(plan: Plan, weights: Weights) -> int:
    exported = weights.trained if plan.options.use_peft else weights.total
    return exported * (4 if plan.precision == "fp32" else 2)


def _added(one: Mapping[str, float], other: Mapping[str, float]) -> dict[str, float]:
    total = Counter(one)
    total.update(other)
    return dict(total)


def _pool(phases: _Phases, runtime: int, limit: int | None) -> Pool:
    def rounded(usage: Mapping[str, float]) -> Usage:
        return {part: round(usage.get(part, 0)) for part in PARTS} | {"runtime": runtime}

    return Pool({phase: rounded(usage) for phase, usage in phases.items()}, limit)
