"""The loop around a workload: its schedule, its observers and its saver."""

from collections.abc import Mapping

from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.saver import Contents, Saver
from dstrain.config.consistency import tracks_best
from dstrain.config.options import RunConfig
from dstrain.core.distributed.environment import find_launcher
from dstrain.core.distributed.metric_reducer import MetricReducer
from dstrain.core.distributed.peak_flops import peak_flops
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError, suggest
from dstrain.core.protocols import MODEL, Callback, Progress, Stateful
from dstrain.core.run_files import RECORD
from dstrain.data.loader import TrainingLoader
from dstrain.loop.cadence import Cadence
from dstrain.loop.callbacks.best import Best
from dstrain.loop.callbacks.divergence import Divergence
from dstrain.loop.callbacks.folder_guard import FolderGuard
from dstrain.loop.callbacks.preemption import Preemption
from dstrain.loop.loop import Loop, Phase
from dstrain.loop.meter import Meter
from dstrain.loop.trackers.relay import Relay
from dstrain.models.description import show_summary
from dstrain.workflows.job import Job, Workload
from dstrain.workflows.observers import build_diagnostics, build_observers

DEFAULT_SAVE_SECONDS = 15 * 60
_Lookout = FolderGuard | Preemption | TrainingLoader


def build_best(job: Job) -> Best | None:
    options = job.plan.options
    is_trainers = job.metrics is None and job.evaluation_fingerprint  # which offers its best model
    if not (tracks_best(options) or is_trainers):
        return None
    best = Best(
        *watched_metric(job),
        options.early_stopping_patience,
        job.evaluation_fingerprint,
        is_asked_for=tracks_best(options),
    )
    _restore({"best": best}, job.start.checkpoint)
    return best


def build_divergence(job: Job) -> Divergence:
    _restore({"divergence": (divergence := Divergence())}, job.start.checkpoint)
    return divergence


def build_loop(
    job: Job,
    work: Workload,
    best: Best | None,
    progress: Progress,
    divergence: Divergence | None = None,
) -> Loop:
    options, ranks = job.plan.options, job.ranks
    (peak,) = ranks.all_reduce([peak_flops(ranks.device, job.plan.precision, options.tf32)])
    meter = Meter(work.unit, peak)
    if len(work.trainees) > 1:  # adversaries' losses rise and fall by design
        divergence = None
    if divergence:
        divergence.last_loss = meter.last_loss
    progress.engines = {name: trainee.engine for name, trainee in work.trainees.items()}
    for trainee in work.trainees.values() if options.model_summary else ():
        show_summary(trainee.engine.model)
    # In this order: what adds to a log line comes before what writes it down.
    parts: dict[str, object] = {
        "guard": FolderGuard(job.folder.store.check_claim) if ranks.is_main else None,
        "feed": work.loader,
        "meter": meter,
        **build_diagnostics(job, work),
        **work.user_callbacks,
        **{
            "schedule" if name == MODEL else f"schedule/{name}": one.schedule
            for name, one in work.trainees.items()
        },
        "best": best,
        **build_observers(job, work.unit),
        "divergence": divergence,
        **work.extras,
    }
    work.statefuls.update(
        {name: part for name, part in parts.items() if isinstance(part, Stateful)}
    )
    restored = {name: part for name, part in work.statefuls.items() if part is not best}
    if _is_branch(job):  # which must not write into the other's curves
        restored = {name: part for name, part in restored.items() if not isinstance(part, Relay)}
    origin = job.start.checkpoint
    if origin and origin.folder != job.folder.store.path(origin.step):
        restored.pop("metrics", None)  # the checksum of another folder's file
    _restore(restored, origin)

    frozen = {name: trainee.frozen for name, trainee in work.trainees.items()}
    resumed = job.start.checkpoint  # whose frozen part later checkpoints link to, if it is complete
    saver = Saver(
        Contents(progress.engines, work.statefuls, job.identity, work.assets, frozen),
        job.folder.store,
        ranks,
        limit=options.save_total_limit,
        best_step=lambda: best.step if best else None,
        previous=resumed.folder if resumed and not resumed.lacks_source else None,
        seconds_until_killed=find_launcher().seconds_until_killed,
        in_background=job.plan.tradeoffs.saves_in_background,
    )
    return Loop(
        loader=work.loader,
        phases=[
            Phase(name, one.task, one.engine, one.schedule) for name, one in work.trainees.items()
        ],
        evaluate=work.evaluation,
        log_due=Cadence(options.logging_steps, each_epoch=work.unit == "examples"),
        eval_due=Cadence(options.eval_steps, options.eval_strategy == "epoch"),
        save_due=_save_cadence(options, ranks),
        eval_on_start=options.eval_on_start,
        save=saver,
        finish_saving=saver.wait_for_pending,
        callbacks=[part for part in (*parts.values(), saver) if isinstance(part, Callback)],
        early_callbacks=[part for part in parts.values() if isinstance(part, _Lookout)],
        has_user_callbacks=any(ranks.gather(bool(work.user_callbacks))),
        meter=meter,
        reducer=MetricReducer(ranks),
        ranks=ranks,
        seed=options.seed,
    )


def _is_branch(job: Job) -> bool:
    """Whether it starts from a checkpoint in another run's folder."""
    origin = job.start.checkpoint
    if not origin or job.folder.store.holds(origin.folder):
        return False
    return (origin.folder.resolve().parent / RECORD).exists()


def _save_cadence(options: RunConfig, ranks: Ranks) -> Cadence:
    is_default = not (options.save_steps or options.save_strategy)
    seconds = options.save_interval or (DEFAULT_SAVE_SECONDS if is_default else None)
    # One clock only: with several, each would ask for a save of its own.
    return Cadence(
        options.save_steps, options.save_strategy == "epoch", seconds if ranks.is_main else None
    )


def watched_metric(job: Job) -> tuple[str, bool]:
    """The metric that the best checkpoint and a plateau go by, and whether more of it is better."""
    options, metrics = job.plan.options, job.metrics
    asked = options.metric_for_best_model or job.watched_by_default
    metric = f"eval_{asked.removeprefix('eval_')}"
    if metrics and metric not in metrics:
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
