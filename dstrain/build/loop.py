"""The loop around a workload: its schedule, its observers and its saver."""

from collections.abc import Mapping

from dstrain.build.job import Job, Workload
from dstrain.cadence import Cadence
from dstrain.callbacks.best import Best
from dstrain.callbacks.console import Console
from dstrain.callbacks.metrics_file import MetricsFile
from dstrain.callbacks.preemption import STOP_FILE, Preemption
from dstrain.callbacks.wandb import Wandb
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.saver import Contents, Saver
from dstrain.config.consistency import tracks_best
from dstrain.config.options import RunConfig
from dstrain.distributed.environment import find_launcher
from dstrain.distributed.ranks import Ranks
from dstrain.errors import UserError, suggest
from dstrain.evaluation import Evaluation
from dstrain.loop import Loop
from dstrain.meter import Meter
from dstrain.optim.schedules import make_schedule
from dstrain.protocols import Callback, Stateful
from dstrain.runs.folder import METRICS

DEFAULT_SAVE_SECONDS = 15 * 60


def build_best(job: Job) -> Best | None:
    options = job.plan.options
    if not tracks_best(options):
        return None
    best = Best(
        *_watched_metric(job),
        options.early_stopping_patience,
        job.evaluation_fingerprint,
    )
    _restore({"best": best}, job.start.checkpoint)
    return best


def build_loop(job: Job, work: Workload, best: Best | None) -> Loop:
    plan, options, ranks = job.plan, job.plan.options, job.ranks
    schedule, meter = make_schedule(plan, *_watched_metric(job)), Meter()
    parts: dict[str, object] = {
        "feed": work.feed,
        "meter": meter,
        "schedule": schedule,
        "best": best,
        **_build_observers(job),
        **work.extras,
    }
    statefuls = {name: part for name, part in parts.items() if isinstance(part, Stateful)}
    _restore(
        {name: part for name, part in statefuls.items() if part is not best}, job.start.checkpoint
    )

    saver = Saver(
        Contents(work.engine, statefuls, job.identity, work.assets, work.frozen),
        job.folder.shelf,
        ranks,
        limit=options.save_total_limit,
        best_step=lambda: best.step if best else None,
        previous=job.start.checkpoint.folder if job.start.checkpoint else None,
        seconds_until_killed=find_launcher().seconds_until_killed,
    )
    return Loop(
        feed=work.feed,
        task=work.task,
        engine=work.engine,
        schedule=schedule,
        evaluate=Evaluation(work.task, work.engine, work.eval_feeds, ranks),
        log_due=Cadence(options.logging_steps),
        eval_due=Cadence(options.eval_steps, options.eval_strategy == "epoch"),
        save_due=_save_cadence(options, ranks),
        eval_on_start=options.eval_on_start,
        save=saver,
        callbacks=[part for part in (*parts.values(), saver) if isinstance(part, Callback)],
        meter=meter,
        ranks=ranks,
        seed=options.seed,
    )


def _build_observers(job: Job) -> dict[str, Callback]:
    options, folder, is_main = job.plan.options, job.folder.path, job.ranks.is_main
    stop_file = folder / STOP_FILE if is_main else None
    observers: dict[str, Callback] = {
        "preemption": Preemption(stop_file, job.deadline, find_launcher())
    }
    if is_main:
        observers |= {"metrics": MetricsFile(folder / METRICS), "console": Console()}
    if is_main and "wandb" in options.report_to:
        config = options.as_json() | {"ds_config": job.plan.ds_config}
        observers["wandb"] = Wandb(folder, options.run_name or folder.name, config)
    return observers


def _save_cadence(options: RunConfig, ranks: Ranks) -> Cadence:
    is_default = not (options.save_steps or options.save_strategy)
    seconds = options.save_interval or (DEFAULT_SAVE_SECONDS if is_default else None)
    # One clock only: with several, each would ask for a save of its own.
    return Cadence(
        options.save_steps, options.save_strategy == "epoch", seconds if ranks.is_main else None
    )


def _watched_metric(job: Job) -> tuple[str, bool]:
    """The metric that the best checkpoint and a plateau go by, and whether more of it is better."""
    options, metrics = job.plan.options, job.metrics or ["eval_loss"]
    asked = options.metric_for_best_model or metrics[0]
    if (metric := f"eval_{asked.removeprefix('eval_')}") not in metrics:
        raise UserError(
            f"--metric_for_best_model {asked} is never computed; {suggest(metric, metrics)}"
        )
    if options.greater_is_better is None:
        return metric, not metric.endswith(("loss", "mse", "mae", "error"))
    return metric, options.greater_is_better


def _restore(statefuls: Mapping[str, Stateful], checkpoint: Checkpoint | None) -> None:
    for name, stateful in statefuls.items():
        if checkpoint and (state := checkpoint.state(name)) is not None:
            stateful.load_state_dict(state)
