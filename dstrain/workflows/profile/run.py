"""Runs the steps of a profile, and computes its measurements."""

import os
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

from dstrain.config.run_file import Described, as_config
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import say
from dstrain.core.process import library_call
from dstrain.workflows.dry_run import open_dry_run
from dstrain.workflows.profile.findings import Profile
from dstrain.workflows.profile.operators import operators
from dstrain.workflows.profile.recorder import WARM_UP_STEPS, Recorder
from dstrain.workflows.profile.suggestions import advise
from dstrain.workflows.profile.timeline import Timeline
from dstrain.workflows.profile.trace_file import check_writable, write_trace


def profile(
    config: Described = None,
    /,
    *,
    steps: int = 2,
    trace: str | os.PathLike[str] = "dstrain-trace.json",
    **options: Any,
) -> Profile:
    """Time and trace a few steps of a run, and return where their time and memory go.

    It saves no model, and leaves `output_dir` alone. Under a launcher, call it on every rank.

    Args:
        config: The path of a run file, or a RunConfig.
        steps: How many steps to time after one warm-up step. As many more are then traced.
        trace: The trace file to write for Perfetto. It is compressed if its name ends in .gz.
        **options: Options of RunConfig, which win over `config`.

    Raises:
        UserError: If the input is wrong. The message names the cause and the fix.

    Example:
        >>> found = dstrain.profile("run.yaml", steps=3)
        >>> found.tokens_per_second, found.advice
    """
    given, file = as_config(config, options), Path(trace)
    if steps < 1:
        raise UserError(f"steps is {steps}\nGive 1 or more.")
    with library_call(given) as ranks:
        ranks.on_main(lambda: check_writable(file))
        with open_dry_run("profile", given, ranks) as dry_run:
            recorder, plan = Recorder(steps, ranks.device), dry_run.job.plan
            short = dry_run.shortened(recorder.total_steps)
            work = short.workload()
            say(f"Profile    {WARM_UP_STEPS} step to warm up, {steps} timed, {steps} traced")
            short.run(work, [recorder], span=recorder.span)
            found = _measurements(recorder, plan.total_steps, file, ranks)
    return replace(found, advice=advise(found, plan, dry_run.inputs.machine))


def _measurements(recorder: Recorder, total_steps: int, file: Path, ranks: Ranks) -> Profile:
    steps, timed = recorder.steps, recorder.lines[WARM_UP_STEPS:]
    with ranks.sync_errors():
        events = recorder.events()
        timeline = Timeline(events)
        costs = operators(events, ranks.device.type, steps) if ranks.is_main else []
    write_trace(file, events, ranks)
    parts = timeline.seconds(ranks.gather(timeline.collective_lengths()))
    counts = [line["num_tokens"] for line in recorder.lines[WARM_UP_STEPS - 1 :]]
    seconds = [
        (after - before) / line["tokens_per_second"]
        for before, after, line in zip(counts, counts[1:], timed, strict=False)
    ]
    own = Profile(
        step_seconds=statistics.fmean(seconds),
        tokens_per_second=(counts[-1] - counts[0]) / sum(seconds),
        utilisation=statistics.fmean([line.get("utilisation", 0.0) for line in timed], seconds),
        peak_bytes=max(ranks.gather(recorder.peak_bytes)),
        total_steps=total_steps,
        micro_batches=timeline.micro_batches / steps,
        ranks=ranks.gather({part: total / steps for part, total in parts.items()}),
        seconds_between_operators=timeline.seconds_between_operators() / steps,
        operators=costs,
        trace=file,
    )
    return ranks.gather_objects(own if ranks.is_main else None)[0] or own
