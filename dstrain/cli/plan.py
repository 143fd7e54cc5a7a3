"""Show whether a run will fit and how it is laid out, without loading weights or starting ranks."""

import argparse
import contextlib
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from dstrain.config.ds.ds_config import leaves
from dstrain.config.flags import Parser, count_up_to
from dstrain.config.options import RunConfig
from dstrain.config.planning.advice import describe_tradeoffs, refusal, with_layout_open
from dstrain.config.planning.breakdown import PARTS, Pool, size
from dstrain.config.planning.choosing import Candidate, best_of, best_of_each_layout
from dstrain.config.planning.facts import Machine, with_gpu
from dstrain.config.planning.parallelism import option_of
from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.run_plan import Plan
from dstrain.config.planning.step_time import ASSUMED_MFU, step_seconds
from dstrain.core import limits
from dstrain.core.distributed.mesh import AXES
from dstrain.core.errors import UserError, first_line
from dstrain.core.gpus import GPUS
from dstrain.core.logs.messages import notice, say

_RANKS_PER_NODE = 8


def run(arguments: Sequence[str]) -> int:
    config, args = parser().parse_run(arguments)
    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        plan, plan_inputs = _plan(config, args)
    candidates = best_of_each_layout(with_layout_open(plan_inputs))
    longest = plan_inputs.data.longest
    if args.json:
        more = {"planned_length": longest, "estimated_seconds": _seconds(plan, plan_inputs)}
        print(json.dumps(_as_json(plan, candidates) | more, indent=2))
    else:
        say(_as_text(plan, candidates, plan_inputs))
    if (asked := config.max_length) and longest < asked and not config.streaming:
        notice(
            f"--max_length is {asked:,}, but this plan is for the longest example in the data, "
            f"which has {longest:,} tokens. Longer ones need more memory; --streaming plans for "
            "the full length."
        )
    if error := refusal(plan, plan_inputs):
        if config.ignore_memory_estimate:
            notice(f"by the estimate, {first_line(error)}")
        elif args.gpu or config.memory_limit:
            raise error
        else:
            notice(
                f"on a machine like this one, {error}\nName another with --gpu or --memory_limit."
            )
    return 0


def parser() -> Parser:
    parser = Parser("plan", __doc__)
    count: dict[str, Any] = {"type": count_up_to(limits.WORLD_SIZE), "metavar": "N"}
    parser.add_argument("--world_size", default=1, help="Ranks in all. Default: 1.", **count)
    parser.add_argument(
        "--nodes", help=f"Machines. Default: one for every {_RANKS_PER_NODE} ranks.", **count
    )
    parser.add_argument(
        "--gpu", metavar="NAME", help=f"{', '.join(GPUS)}. Default: this machine's device."
    )
    parser.add_argument(
        "--host_memory", metavar="SIZE", help="A machine's main memory, such as 512GiB."
    )
    parser.add_argument("--json", action="store_true", help="Print JSON and nothing else.")
    parser.add_run_options()
    return parser


def _plan(config: RunConfig, args: argparse.Namespace) -> tuple[Plan, PlanInputs]:
    machine = _machine(args)

    from dstrain.checkpoint.runs.resume import Start
    from dstrain.workflows.finetune import demo
    from dstrain.workflows.finetune.inputs import open_inputs, open_without_data, settle_options
    from dstrain.workflows.memory_guard import disk_warning
    from dstrain.workflows.preflight import plan_for

    if config.model_name_or_path and config.dataset is None:
        inputs = open_without_data(config, machine)
    else:
        settings = settle_options(config, machine)
        if config.model_name_or_path is None:
            settings = demo.fill_in(settings, demo.is_model_available())
        inputs = open_inputs(settings, machine)
    plan_inputs = inputs.plan_inputs(Start())
    plan = plan_for(plan_inputs)
    is_for_here = not args.gpu and machine.nodes == 1
    if is_for_here and (warning := disk_warning(plan, Path(str(plan.options.output_dir)))):
        notice(warning)
    return plan, plan_inputs


def _machine(args: argparse.Namespace) -> Machine:
    """Describe the machine that the flags name, taking what they leave out from this one."""
    nodes = args.nodes or math.ceil(args.world_size / _RANKS_PER_NODE)
    if nodes > args.world_size:
        raise UserError(
            f"--nodes {nodes} is more than the {args.world_size} rank(s)\n"
            "Give --world_size, which counts the ranks of all nodes."
        )
    local_size = math.ceil(args.world_size / nodes)
    try:
        host = RunConfig(memory_limit=args.host_memory).memory_limit
    except UserError:
        raise UserError(
            f"--host_memory is {args.host_memory}\nGive a size such as 512GiB."
        ) from None

    from dstrain.workflows.preflight import this_machine

    machine = replace(this_machine(args.world_size, local_size), has_deepspeed=True, nodes=nodes)
    machine = with_gpu(machine, args.gpu) if args.gpu else machine
    if host and machine.device == "cpu":
        return replace(machine, memory_per_rank=host // local_size)
    return replace(machine, host_memory_per_rank=host // local_size) if host else machine


def _total_steps(plan: Plan) -> int | None:
    """Return the run's steps, which are unknown with neither data nor --max_steps."""
    return None if plan.options.dataset is None and not plan.options.max_steps else plan.total_steps


def _seconds(plan: Plan, plan_inputs: PlanInputs) -> dict[str, float | None] | None:
    """Return the rough time of a step and of the run, if the GPU's rates are known."""
    if not plan_inputs.machine.gpu:
        return None
    step, steps = step_seconds(plan, plan_inputs), _total_steps(plan)
    return {"step": step, "run": steps and steps * step}


def _describe_time(plan: Plan, plan_inputs: PlanInputs) -> str | None:
    if not (seconds := _seconds(plan, plan_inputs)):
        return None
    times = (f"{_duration(time)} a {name}" for name, time in seconds.items() if time)
    basis = f"{ASSUMED_MFU:.0%} MFU on the {plan_inputs.machine.gpu}, without evaluating or saving"
    return f"roughly {', '.join(times)} (an estimate, at {basis})"


def _duration(seconds: float) -> str:
    units = (("days", 86_400), ("h", 3600), ("min", 60))
    unit, length = next((one for one in units if seconds >= 2 * one[1]), ("s", 1))
    return f"{float(f'{seconds / length:.2g}'):g} {unit}"


def _origins(plan: Plan) -> dict[str, str]:
    if plan.ds is None:
        return {}
    return {path: plan.ds.name for path, _ in leaves(plan.ds.tree)} | plan.ds.origins


def _as_json(plan: Plan, candidates: Sequence[Candidate]) -> dict[str, Any]:
    batch, best = asdict(plan.batch), best_of(candidates)
    del batch["data_size"]
    return {
        "backend": plan.backend,
        "world_size": plan.mesh.world_size,
        **{option_of(axis): getattr(plan.mesh, axis).size for axis in AXES},
        "precision": plan.precision,
        "batch": batch,
        "total_steps": _total_steps(plan),
        "warmup_steps": plan.warmup_steps,
        "output_dir": plan.options.output_dir,
        "ds_config": plan.ds_config,
        "origins": _origins(plan),
        "notices": plan.notices,
        "reason": plan.reason,
        "tradeoffs": asdict(plan.tradeoffs),
        "memory": plan.memory and plan.memory.as_json(),
        "layouts": [
            {
                "layout": one.plan.layout,
                "micro_size": one.plan.batch.micro_size,
                "tradeoffs": asdict(one.plan.tradeoffs),
                "peak_bytes": one.memory.device.peak,
                "host_peak_bytes": one.memory.host and one.memory.host.peak,
                "fits": one.memory.fits(),
                "relative_time": round(one.seconds / best.seconds, 3),
            }
            for one in candidates
        ],
    }


def _as_text(plan: Plan, candidates: Sequence[Candidate], plan_inputs: PlanInputs) -> str:
    options, memory, longest = plan.options, plan.memory, plan_inputs.data.longest
    assert memory is not None
    source = "the most that a stream may give" if options.streaming else "the longest in the data"
    source = "as --max_length allows" if options.dataset is None else source
    length = f"{plan.total_steps} steps, {plan.warmup_steps} of them warm-up"
    summary = {
        "Layout": ", ".join([plan.layout, plan.precision, *describe_tradeoffs(plan)]),
        "Why": plan.reason,
        "Memory": memory,
        "Examples": f"planned for up to {longest:,} tokens, {source}",
        "Batch": plan.batch,
        "Length": length if _total_steps(plan) else "unknown without --dataset or --max_steps",
        "Time": _describe_time(plan, plan_inputs),
        "Optimizer": (
            f"{options.optim}, {options.lr_scheduler_type} schedule, lr {plan.describe_rate()}"
        ),
        "Output": f"{options.output_dir}, {size(memory.checkpoint_bytes)} a checkpoint",
    }
    values = {path: json.dumps(value) for path, value in leaves(plan.ds_config or {})}
    keys = [(path, values.get(path, "-"), origin) for path, origin in _origins(plan).items()]
    blocks = [
        "\n".join(f"{title:11}{text}" for title, text in summary.items() if text),
        _table(_phase_rows("Device" if memory.host else "A rank", memory.device)),
        memory.host and _table(_phase_rows("Host, a machine", memory.host.of_machine)),
        _table(_layout_rows(candidates)),
        keys and _table([("Key", "Value", "From"), *keys]),
    ]
    return "\n\n".join(map(str, filter(None, blocks)))


def _phase_rows(title: str, pool: Pool) -> Iterator[Sequence[str]]:
    yield title, *pool.phases
    for part in PARTS:
        counts = [usage[part] for usage in pool.phases.values()]
        if any(counts):
            yield part, *(size(count) if count else "-" for count in counts)
    yield "total", *(size(pool.total(phase)) for phase in pool.phases)


def _layout_rows(candidates: Sequence[Candidate]) -> Iterator[Sequence[str]]:
    best = best_of(candidates)
    host = ["Host, a machine"] if best.memory.host else []
    yield "Layout", "Micro-batch", "Checkpointed layers", "Peak", *host, "Fits", "Time"
    for one in candidates:
        plan, memory, layers = one.plan, one.memory, one.plan.tradeoffs.checkpointed_layers
        time = f"{one.seconds / best.seconds:.2f}x{' (fastest)' * (one is best)}"
        yield (
            plan.layout,
            str(plan.batch.micro_size),
            f"{layers}, offloaded" if plan.tradeoffs.offloads_activations else str(layers),
            *(size(pool.of_machine.peak) for pool in (memory.device, memory.host) if pool),
            "yes" if one.fits_with_margin else "barely" if memory.fits() else "no",
            time if memory.fits() else "-",
        )


def _table(rows: Iterable[Sequence[str]]) -> str:
    table = list(rows)
    widths = [
        min(88 if index == 0 else 64, max(map(len, column)))
        for index, column in enumerate(zip(*table, strict=True))
    ]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
