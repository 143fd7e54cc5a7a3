"""Resolve a run without loading weights or starting ranks, and show where each value came from."""

import contextlib
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from dstrain.config.ds.document import leaves
from dstrain.config.flags import Parser, positive_integer
from dstrain.config.options import RunConfig
from dstrain.planning.facts import Position
from dstrain.planning.plan import Plan


def run(arguments: Sequence[str]) -> int:
    parser = Parser("plan", __doc__)
    parser.add_argument(
        "--world_size", type=positive_integer, default=1, metavar="N", help="Ranks. Default: 1."
    )
    parser.add_argument("--json", action="store_true", help="Print JSON and nothing else.")
    parser.add_run_options()
    config, own = parser.parse_run(arguments)
    with contextlib.redirect_stdout(sys.stderr if own.json else sys.stdout):
        plan = _plan(config, own.world_size)
    print(json.dumps(_as_json(plan), indent=2) if own.json else _as_text(plan))
    return 0


def _plan(config: RunConfig, world_size: int) -> Plan:
    from dstrain import demo
    from dstrain.inputs import open_inputs, settle_options, this_machine

    # The plan is for where the run will go, which need not be a machine like this one.
    machine = replace(this_machine(world_size, local_size=1), has_deepspeed=True)
    settings = settle_options(config, machine)
    if config.model_name_or_path is None:
        settings = demo.fill_in(settings, demo.is_model_at_hand())
    return open_inputs(settings, machine).plan(Position(), kept_batch_size=None)


def _origins(plan: Plan) -> dict[str, str]:
    document = plan.document
    if document is None:
        return {}
    return {path: document.name for path, _ in leaves(document.tree)} | document.origins


def _as_json(plan: Plan) -> dict[str, Any]:
    batch = asdict(plan.batch)
    return {
        "backend": plan.backend,
        "world_size": batch.pop("world_size"),
        "precision": plan.precision,
        "batch": batch,
        "total_steps": plan.total_steps,
        "warmup_steps": plan.warmup_steps,
        "output_dir": plan.options.output_dir,
        "ds_config": plan.ds_config,
        "origins": _origins(plan),
        "notices": plan.notices,
    }


def _as_text(plan: Plan) -> str:
    options = plan.options
    lines = [
        f"Layout     {plan.layout}, {plan.precision}",
        f"Batch      {plan.batch}",
        f"Length     {plan.total_steps} steps, {plan.warmup_steps} of them warm-up",
        (
            f"Optimizer  {options.optim}, {options.lr_scheduler_type} schedule, lr "
            f"{options.learning_rate:g}"
        ),
        f"Output     {options.output_dir}",
    ]
    values = {path: json.dumps(value) for path, value in leaves(plan.ds_config or {})}
    rows = [(path, values.get(path, "-"), origin) for path, origin in _origins(plan).items()]
    if rows:
        rows.insert(0, ("Key", "Value", "From"))
        key_width, value_width = (
            min(64, max(len(row[column]) for row in rows)) for column in (0, 1)
        )
        lines += [
            "",
            *(f"{key:{key_width}}  {value:{value_width}}  {origin}" for key, value, origin in rows),
        ]
    return "\n".join(lines)
