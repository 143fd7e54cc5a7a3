"""Turns a profile's measurements into advice on which flags to try."""

import re
from collections.abc import Iterator

from dstrain.config.planning.facts import Machine
from dstrain.config.planning.run_plan import Plan
from dstrain.models.tasks.task_spec import task_named
from dstrain.workflows.profile.findings import Profile

# Above this share of a step, a part is worth acting on.
_TOO_MUCH = {"data": 0.05, "idle": 0.1, "communication": 0.15, "optimizer": 0.15}
_TOO_MUCH_BETWEEN_OPERATORS = 0.25
_TOO_LITTLE_IN_MATRICES = 0.6
_TOO_FULL = 0.9
_MATRIX_WORK = re.compile(r"mm$|mm_$|matmul|linear|attention|gemm", re.IGNORECASE)
_LARGER_STEP = "a larger --global_batch_size, which changes what is learnt"


def advise(profile: Profile, plan: Plan, machine: Machine) -> tuple[str, ...]:
    remedies = {
        "data": ("Waiting for data", _for_data(plan)),
        "idle": ("Waiting for slower ranks", _for_idling(profile, plan)),
        "communication": ("Communication", _for_communication(profile, plan)),
        "optimizer": ("The optimizer", _for_optimizer(plan)),
    }
    shares = profile.shares
    advice = [
        f"{remedies[part][0]} takes {shares[part]:.0%} of a step. {remedies[part][1]}"
        for part in sorted(remedies, key=lambda part: -shares[part])
        if shares[part] > _TOO_MUCH[part]
    ]
    advice += [*_on_arithmetic(profile, plan, machine), *_on_memory(profile, plan, machine)]
    return tuple(advice) or (
        f"Matrix products and attention take {_matrix_share(profile):.0%} of the operators' "
        "time, and little is lost around them. More ranks (--nproc) or a lower --max_length "
        "would shorten a step.",
    )


def _for_data(plan: Plan) -> str:
    if plan.options.streaming:
        return "Without --streaming the rows are tokenised once, by --dataset_num_proc processes."
    return "Set DSTRAIN_CACHE to a local disk; --shuffle false would read it in order."


def _for_idling(profile: Profile, plan: Plan) -> str:
    if plan.batch.sequences < plan.mesh.data.size:
        return (
            "Some ranks get no example: lower --nproc, pass --sequence_parallel_size, or give "
            f"{_LARGER_STEP}."
        )
    slowest = min(range(len(profile.ranks)), key=lambda rank: profile.ranks[rank]["idle"])
    return (
        f"Rank {slowest} waits least. If it does so in every profile, its device is slow or "
        f"shared. If not, long examples are spread unevenly: lower --max_length, or give "
        f"{_LARGER_STEP}."
    )


def _for_communication(profile: Profile, plan: Plan) -> str:
    ways = ["--ds_config zero2, which gathers no weights in a pass"] * (plan.sharding.stage == 3)
    if plan.sharding.stage >= 2 and profile.micro_batches > 1 and not plan.tradeoffs.reduces_once:
        ways.append("a larger --per_device_train_batch_size, as every micro-batch communicates")
    ways += [] if plan.options.use_peft else ["--use_peft, whose gradients are small"]
    return f"Try {'; or '.join([*ways, _LARGER_STEP])}."


def _for_optimizer(plan: Plan) -> str:
    if plan.sharding.optimizer_offload:
        return f"It is offloaded: try --ds_config zero{plan.sharding.stage} if memory allows."
    if plan.sharding.stage and plan.options.torch_optimizer:
        return "Without --torch_optimizer it would use a fused kernel."
    if not plan.sharding.stage and plan.mesh.sharding.size > 1:
        return "Every rank repeats the full update; --ds_config zero1 would shard it."
    return f"Its cost is the same for any batch, so it would be less with {_LARGER_STEP}."


def _on_arithmetic(profile: Profile, plan: Plan, machine: Machine) -> Iterator[str]:
    options, matrices = plan.options, _matrix_share(profile)
    task = task_named(str(options.task))
    in_matrices = f"Matrix products and attention take {matrices:.0%} of the operators' time"
    if plan.precision == "fp32" and machine.native_bf16:
        also = ", or --tf32" if machine.device == "cuda" and not options.tf32 else ""
        yield f"{in_matrices}, in fp32, though bf16 is native here. Try --precision bf16{also}."
    elif plan.precision != "fp32" and machine.device == "cpu" and not machine.native_bf16:
        yield f"{in_matrices}, in {plan.precision}, which this CPU emulates. Try --precision fp32."
    if not options.packing and (task.is_decoder or task.is_classifier):
        yield "Padding is computed like any token. --packing true learns the same without it."
    passes = profile.seconds["forward"] + profile.seconds["backward"]
    if (between := profile.seconds_between_operators / passes) > _TOO_MUCH_BETWEEN_OPERATORS:
        can_grow = profile.micro_batches > 1
        yield (
            f"No operator runs for {between:.0%} of the passes: the work comes in small pieces. "
            f"Try {'a larger --per_device_train_batch_size' if can_grow else _LARGER_STEP}."
        )
    elif matrices < _TOO_LITTLE_IN_MATRICES and task.is_decoder:
        flag = "--torch_compile" if options.fused_kernels else "--fused_kernels true"
        is_default_on_a_gpu = options.torch_compile is None and machine.device == "cuda"
        if not (options.fused_kernels and (options.torch_compile or is_default_on_a_gpu)):
            yield f"{1 - matrices:.0%} of the operators' time is not in matrices. Try {flag}."


def _on_memory(profile: Profile, plan: Plan, machine: Machine) -> Iterator[str]:
    used = profile.peak_bytes / (plan.options.memory_limit or machine.memory_per_rank)
    if used > _TOO_FULL:
        ways = ["a smaller --per_device_train_batch_size"] * (plan.batch.micro_size > 1)
        ways += [] if plan.tradeoffs.checkpointed_layers else ["--gradient_checkpointing auto"]
        yield (
            f"The peak is {used:.0%} of a rank's memory, and longer examples may come. "
            f"Try {', '.join([*ways, 'or --ds_config auto']).removeprefix('or ')}."
        )
    elif plan.options.gradient_checkpointing is True or plan.options.gradient_checkpointing_layers:
        yield (
            f"The backward pass repeats up to {profile.shares['forward']:.0%} of a step, while the "
            f"peak is {used:.0%} of a rank's memory. --gradient_checkpointing auto checkpoints "
            "only as many layers as memory demands."
        )


def _matrix_share(profile: Profile) -> float:
    in_matrices = sum(one.seconds for one in profile.operators if _MATRIX_WORK.search(one.name))
    return in_matrices / sum(one.seconds for one in profile.operators)
