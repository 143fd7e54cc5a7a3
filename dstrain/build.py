"""A plan in, finished parts out. This is the one place that names concrete classes."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from dstrain.cadence import Cadence
from dstrain.callbacks.best import Best
from dstrain.callbacks.console import Console
from dstrain.callbacks.metrics_file import MetricsFile
from dstrain.callbacks.preemption import STOP_FILE, Preemption
from dstrain.callbacks.wandb import Wandb
from dstrain.checkpoint.pinned import pin
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.saver import Contents, Saver
from dstrain.config.consistency import tracks_best
from dstrain.config.options import RunConfig
from dstrain.data.dealing import Dealer
from dstrain.data.feed import EvaluationFeed, StepMaker, TrainingFeed
from dstrain.distributed.environment import find_launcher
from dstrain.distributed.ranks import Ranks
from dstrain.engines.base import BaseEngine
from dstrain.engines.ddp import DDPBackend
from dstrain.engines.loss_scale import LossScale
from dstrain.engines.zero.backend import DeepSpeedBackend
from dstrain.errors import UserError, suggest
from dstrain.inputs import Inputs
from dstrain.loop import Loop, Meter
from dstrain.messages import say
from dstrain.models.loading import load_causal_lm, model_assets
from dstrain.models.probe import Probe
from dstrain.optim.schedules import make_schedule
from dstrain.planning.plan import Plan
from dstrain.protocols import Callback, Entry, Stateful
from dstrain.runs.folder import METRICS, RunFolder
from dstrain.runs.resume import Start, open_named
from dstrain.tasks.causal_lm import CausalLM

DEFAULT_SAVE_SECONDS = 15 * 60


@dataclass(frozen=True)
class Job:
    """A run that has been checked in every way that needs no weights in memory."""

    inputs: Inputs
    plan: Plan
    identity: dict[str, Any]
    weight_files: list[Path]
    folder: RunFolder
    start: Start
    ranks: Ranks
    deadline: float | None


def build_best(job: Job) -> Best | None:
    options = job.plan.options
    if not tracks_best(options):
        return None
    best = Best(
        _watched_metric(job),
        bool(options.greater_is_better),
        options.early_stopping_patience,
        job.inputs.corpus.evaluation_fingerprint,
    )
    _restore({"best": best}, job.start.checkpoint)
    return best


def build_loop(job: Job, best: Best | None) -> Loop:
    plan, options, ranks = job.plan, job.plan.options, job.ranks
    engine = _build_engine(job)
    probe = Probe(engine.model, engine, ranks, plan.precision, job.inputs.model.max_length(None))
    task = CausalLM(probe.choose_path(options.packing), ranks.device)
    say(f"Forward    {task.path}")

    feed, eval_feeds = _build_feeds(job, task)
    schedule, meter = make_schedule(plan, _watched_metric(job)), Meter()
    parts: dict[str, object] = {
        "feed": feed,
        "meter": meter,
        "schedule": schedule,
        "best": best,
        **_build_observers(job),
    }
    statefuls = {name: part for name, part in parts.items() if isinstance(part, Stateful)}
    _restore(
        {name: part for name, part in statefuls.items() if part is not best}, job.start.checkpoint
    )

    assets = model_assets(engine.model, job.inputs.model.tokenizer)
    saver = Saver(
        Contents(engine, statefuls, job.identity, assets, _frozen_weights(job, engine)),
        job.folder.shelf,
        ranks,
        limit=options.save_total_limit,
        best_step=lambda: best.step if best else None,
        previous=job.start.checkpoint.folder if job.start.checkpoint else None,
        seconds_until_killed=find_launcher().seconds_until_killed,
    )
    return Loop(
        feed=feed,
        task=task,
        engine=engine,
        schedule=schedule,
        eval_feeds=eval_feeds,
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


def _build_engine(job: Job) -> BaseEngine:
    plan, options, ranks = job.plan, job.plan.options, job.ranks
    if options.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    backend = (
        DeepSpeedBackend(plan, ranks) if plan.backend == "deepspeed" else DDPBackend(plan, ranks)
    )
    say(
        f"Optimizer  {backend.optimizer_kernel}, {options.lr_scheduler_type} schedule, lr "
        f"{options.learning_rate:g}"
    )
    state = _starting_state(job)
    torch.manual_seed(options.seed)
    model = backend.load(partial(load_causal_lm, job.inputs.model, options))
    fp16 = (plan.ds_config or {}).get("fp16", {})
    engine = backend.engine(
        model, LossScale.for_fp16(fp16) if plan.precision == "fp16" else LossScale()
    )
    if state:
        engine.load_state(state)
    return engine


def _starting_state(job: Job) -> dict[str, Any] | None:
    if job.start.checkpoint:
        return job.start.checkpoint.engine_state()
    if source := job.plan.options.load_weights_from:
        return {"model": job.ranks.one_first(open_named(source, job.ranks).whole_model)}
    return None


def _build_feeds(job: Job, task: CausalLM) -> tuple[TrainingFeed, dict[str, EvaluationFeed]]:
    corpus, batch = job.inputs.corpus, job.plan.batch
    width = job.inputs.model.shape().hidden_size
    dealer = Dealer(
        batch.world_size, batch.micro_size, corpus.shape.longest, width, task.path.packed
    )
    make_step = StepMaker(task, dealer, job.ranks.rank)
    feed = TrainingFeed(
        corpus.training, make_step, batch.global_size, job.plan.total_steps, job.start.position
    )

    # By default evaluation gets the tokens that training does, though its rows may be longer.
    longest = corpus.longest_in_evaluation or dealer.longest
    fitting = max(1, dealer.micro_size * dealer.longest // longest)
    size = job.plan.options.per_device_eval_batch_size or fitting
    make_step = replace(make_step, dealer=replace(dealer, micro_size=size, longest=longest))
    return feed, {name: EvaluationFeed(rows, make_step) for name, rows in corpus.evaluation.items()}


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


def _watched_metric(job: Job) -> str:
    metrics = [f"{prefix}_loss" for prefix in job.inputs.corpus.evaluation] or ["eval_loss"]
    asked = job.plan.options.metric_for_best_model or metrics[0]
    if (metric := f"eval_{asked.removeprefix('eval_')}") not in metrics:
        raise UserError(
            f"--metric_for_best_model {asked} is never computed; {suggest(metric, metrics)}"
        )
    return metric


def _frozen_weights(job: Job, engine: BaseEngine) -> Callable[[], Iterable[Entry]]:
    source, options = job.inputs.model, job.plan.options
    is_as_published = not (
        options.load_weights_from or options.added_tokens or options.chat_template_path
    )
    if engine.frozen and source.commit and is_as_published:
        prefix = str(engine.model.base_model_prefix)
        if pinned := pin(source.name, source.commit, job.weight_files, engine.frozen, prefix):
            return lambda: [(("model", "pinned"), pinned)]
    return engine.frozen_state


def _restore(statefuls: dict[str, Stateful], checkpoint: Checkpoint | None) -> None:
    for name, stateful in statefuls.items():
        if checkpoint and (state := checkpoint.state(name)) is not None:
            stateful.load_state_dict(state)
