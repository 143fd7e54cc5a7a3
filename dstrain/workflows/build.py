"""Build the concrete parts that a plan names: the engine, the callbacks and the loop."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.runs.resume import open_named
from dstrain.checkpoint.saver import Contents, Saver
from dstrain.config.consistency import tracks_best
from dstrain.config.planning.run_plan import Plan
from dstrain.config.quantisation import Quantisation
from dstrain.core.distributed.environment import find_launcher, preemption_check
from dstrain.core.distributed.peak_flops import peak_flops
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError, suggest
from dstrain.core.logs.messages import notice
from dstrain.core.logs.redaction import redacted
from dstrain.core.protocols import MODEL, Callback, Progress, Stateful
from dstrain.core.run_files import HISTOGRAMS, METRICS, RECORD, SAMPLES, STARTS
from dstrain.data.loader import TrainingLoader
from dstrain.engines.base import BaseEngine
from dstrain.engines.ddp import DDPBackend
from dstrain.engines.loss_scale import LossScale
from dstrain.engines.xla import XLABackend
from dstrain.engines.zero.backend import DeepSpeedBackend
from dstrain.loop.cadence import Cadence, Cadences
from dstrain.loop.callbacks.best import Best
from dstrain.loop.callbacks.console import Console
from dstrain.loop.callbacks.diagnostics import EmptyCache, Histograms, PeakMemory, PhaseTimers
from dstrain.loop.callbacks.divergence import Divergence
from dstrain.loop.callbacks.garbage import GarbageCollection
from dstrain.loop.callbacks.log_files import MetricsFile, Starts
from dstrain.loop.callbacks.preemption import STOP_FILE, FolderGuard, Preemption
from dstrain.loop.loop import Loop, Span
from dstrain.loop.meter import Meter
from dstrain.loop.trackers.mlflow import MLflow
from dstrain.loop.trackers.relay import Relay, Tracker
from dstrain.loop.trackers.tensorboard import TensorBoard
from dstrain.loop.trackers.trackio import Trackio
from dstrain.loop.trackers.wandb import Wandb
from dstrain.models.description import show_summary
from dstrain.workflows.job import Job, Workload

DEFAULT_SAVE_SECONDS = 15 * 60
Backend = DDPBackend | DeepSpeedBackend
_EarlyCallback = FolderGuard | Preemption | TrainingLoader


def build_backend(plan: Plan, ranks: Ranks) -> Backend:
    if plan.options.tf32 and ranks.device.type != "cuda":
        notice("--tf32 needs a GPU; a CPU multiplies in full precision")
    if plan.options.activation_offloading and ranks.device.type != "cuda":
        notice(
            "--activation_offloading needs a GPU; on a CPU activations are in host memory anyway"
        )
    if ranks.device.type == "xla":
        return XLABackend(plan, ranks)
    return (DeepSpeedBackend if plan.backend == "deepspeed" else DDPBackend)(plan, ranks)


def build_engine(
    backend: Backend, model: nn.Module, plan: Plan, optimizer: Optimizer
) -> BaseEngine:
    fp16 = (plan.ds_config or {}).get("fp16", {})
    loss_scale = LossScale.for_fp16(fp16) if plan.precision == "fp16" else LossScale()
    engine = backend.engine(model, optimizer, loss_scale)
    if plan.options.ema_decay:
        engine.keep_average(plan.options.ema_decay)
    return engine


def start_weights(job: Job, model: str = MODEL) -> dict[str, Any] | None:
    """Return the engine state that --load_weights_from names, if it is given."""
    if not (source := job.plan.options.load_weights_from):
        return None
    checkpoint = open_named(job.folder.cwd / source, job.ranks)
    if not Quantisation.of_options(job.plan.options):
        return {"model": job.ranks.one_first(partial(checkpoint.full_model, model))}
    if (
        not checkpoint.has_adapter
        or checkpoint.run["model_fingerprint"] != job.identity["model_fingerprint"]
    ):
        raise UserError(
            f"a quantised model can take only an adapter of its own from {source}\n"
            "Run `dstrain export` on that checkpoint, and name the result as the model."
        )
    return {"model": checkpoint.without_base(model)}


def build_best(job: Job) -> Best | None:
    options, subject = job.plan.options, job.subject
    if not (tracks_best(options) or subject.always_keeps_best):
        return None
    patience, fingerprint = options.early_stopping_patience, subject.evaluation_fingerprint
    best = Best(*monitored_metric(job), patience, fingerprint, is_asked_for=tracks_best(options))
    restore({"best": best}, job.start.checkpoint)
    return best


def monitored_metric(job: Job) -> tuple[str, bool]:
    """Return the metric that picks the best checkpoint, and whether more of it is better."""
    options, metrics = job.plan.options, job.subject.metrics
    asked = options.metric_for_best_model or job.subject.monitored_by_default
    metric = f"eval_{asked.removeprefix('eval_')}"
    if metrics and metric not in metrics:
        raise UserError(
            f"--metric_for_best_model {asked} is never computed; {suggest(metric, metrics)}"
        )
    if options.greater_is_better is None:
        return metric, not metric.endswith(("loss", "mse", "mae", "error"))
    return metric, options.greater_is_better


def build_cadences(job: Job, work: Workload) -> Cadences:
    options, every = job.plan.options, job.plan.every
    is_default = not (options.save_steps or options.save_strategy)
    seconds = options.save_interval or (DEFAULT_SAVE_SECONDS if is_default else None)
    seconds = seconds if job.ranks.is_main else None  # Each clock would ask for a save of its own.
    return Cadences(
        log=Cadence(every(options.logging_steps), work.logs_each_epoch),
        evaluate=Cadence(every(options.eval_steps), options.eval_strategy == "epoch"),
        save=Cadence(every(options.save_steps), options.save_strategy == "epoch", seconds),
        evaluates_on_start=options.eval_on_start,
    )


def build_loop(
    job: Job,
    work: Workload,
    progress: Progress,
    cadences: Cadences,
    best: Best | None = None,
    divergence: Divergence | None = None,
    span: Span = nullcontext,
) -> Loop:
    """Put the loop together, with every part's state restored from the job's checkpoint."""
    options, ranks, store = job.plan.options, job.ranks, job.folder.store
    (peak,) = ranks.all_reduce([peak_flops(ranks.device, job.plan.precision, options.tf32)])
    meter = Meter(work.unit, peak)
    if len(work.modules) > 1:  # Adversaries' losses rise and fall by design.
        divergence = None
    if divergence:
        divergence.last_loss = meter.last_loss
    progress.engines = {name: module.engine for name, module in work.modules.items()}
    if options.model_summary:
        for module in work.modules.values():
            show_summary(module.engine.model)
    # What adds to a log line comes before what writes it down. The keys name checkpointed state.
    parts: dict[str, object] = {
        "guard": FolderGuard(store.check_claim) if ranks.is_main else None,
        "feed": work.loader,
        "meter": meter,
        **_diagnostics(job, work),
        **_by_name(work.user_callbacks),
        **{
            "schedule" if name == MODEL else f"schedule/{name}": module.schedule
            for name, module in work.modules.items()
        },
        "best": best,
        **_observers(job, work),
        "divergence": divergence,
        **work.extras,
    }
    work.statefuls.update({name: one for name, one in parts.items() if isinstance(one, Stateful)})
    restored = {name: part for name, part in work.statefuls.items() if part is not best}
    if _is_branch(job):  # It must not write into the other run's curves.
        restored = {name: part for name, part in restored.items() if not isinstance(part, Relay)}
    origin = job.start.checkpoint
    if origin and origin.folder != store.path(origin.step):
        restored.pop("metrics", None)  # It is the checksum of another folder's file.
    restore(restored, origin)

    frozen = {name: module.frozen for name, module in work.modules.items()}
    grace = find_launcher().seconds_until_killed
    # A base may have moved since the checkpoint, so where it is gets written again.
    links_frozen = origin and not (origin.lacks_source or origin.refers_to_base)
    saver = Saver(
        Contents(progress.engines, work.statefuls, job.identity, work.assets, frozen),
        store,
        ranks,
        limit=options.save_total_limit,
        best_step=lambda: best.step if best else None,
        previous=origin.folder if origin and links_frozen else None,
        seconds_until_killed=grace if cadences.saves_on_exit else None,
        in_background=job.plan.tradeoffs.saves_in_background,
    )
    return Loop(
        loader=work.loader,
        modules=work.modules,
        evaluate=work.evaluation,
        cadences=cadences,
        saver=saver,
        callbacks=[part for part in (*parts.values(), saver) if isinstance(part, Callback)],
        early_callbacks=[part for part in parts.values() if isinstance(part, _EarlyCallback)],
        has_user_callbacks=any(ranks.gather(bool(work.user_callbacks))),
        meter=meter,
        ranks=ranks,
        seed=options.seed,
        span=span,
    )


def restore(statefuls: Mapping[str, Stateful], checkpoint: Checkpoint | None) -> None:
    for name, stateful in statefuls.items():
        if checkpoint and (state := checkpoint.state(name)) is not None:
            stateful.load_state_dict(state)


def _is_branch(job: Job) -> bool:
    """Return whether the run starts from a checkpoint in another run's folder."""
    origin = job.start.checkpoint
    if not origin or job.folder.store.holds(origin.folder):
        return False
    return (origin.folder.resolve().parent / RECORD).exists()


def _by_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Key each user's callback by its `name`, or else its class's, which its state is saved by."""
    named: dict[str, Callback] = {}
    for callback in callbacks:
        name = stem = f"callback/{getattr(callback, 'name', type(callback).__name__)}"
        while name in named:
            name = f"{stem}-{sum(key.startswith(stem) for key in named) + 1}"
        named[name] = callback
    return named


def _diagnostics(job: Job, work: Workload) -> dict[str, Callback | None]:
    options, histograms = job.plan.options, None
    if options.histogram_steps:
        names = {
            model: [name if model == MODEL else f"{model}.{name}" for name in module.engine.trained]
            for model, module in work.modules.items()
        }
        path = job.folder.path / HISTOGRAMS if job.ranks.is_main else None
        histograms = Histograms(options.histogram_steps, names, path, job.folder.store.check_claim)
    every = options.torch_empty_cache_steps
    return {
        "timers": PhaseTimers(job.ranks.device) if options.phase_timers else None,
        "empty_cache": EmptyCache(every) if every else None,
        "histograms": histograms,
    }


def _observers(job: Job, work: Workload) -> dict[str, Callback]:
    plan, folder, ranks = job.plan, job.folder.path, job.ranks
    stop_file, ray = folder / STOP_FILE if ranks.is_main else None, preemption_check(ranks.size)
    check_claim = job.folder.store.check_claim
    observers: dict[str, Callback] = {
        "preemption": Preemption(stop_file, job.deadline, find_launcher(), ray, check_claim),
        "memory": PeakMemory(),
        "garbage": GarbageCollection(),
    }
    if not ranks.is_main:  # Its lines go only to its log file.
        return observers | {"console": Console(work.unit, seconds_between_lines=30)}
    layout = f"{plan.layout}, {ranks.size} rank(s), {plan.precision}"
    files = [folder / name for name in (METRICS, HISTOGRAMS, SAMPLES)]
    seconds_to_open = min(20, plan.options.ddp_timeout / 4)  # The other ranks wait meanwhile.
    return observers | {
        "metrics": MetricsFile(folder / METRICS),
        "starts": Starts(folder / STARTS, layout),
        "console": Console(work.unit, work.seconds_between_lines),
        **{one.name: Relay(one, files, seconds_to_open) for one in _trackers(job)},
    }


def _trackers(job: Job) -> Iterator[Tracker]:
    def config() -> dict[str, Any]:  # It is called once run.json has been written.
        record = job.folder.record()
        facts = {name: record[name] for name in ("world_size", "total_steps", "versions")}
        return dict(redacted(record["options"] | facts | {"ds_config": job.plan.ds_config}))

    for kind in (Wandb, MLflow, Trackio):
        if kind.name in job.plan.options.report_to:
            yield kind(job.folder.path, job.plan.options, config)
    if "tensorboard" in job.plan.options.report_to:
        yield TensorBoard(job.folder.path / "tensorboard", config)
