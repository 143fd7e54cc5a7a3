"""The run behind a Trainer: planned anew for each call, on engines that are built once."""

import contextlib
import copy
import itertools
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dstrain.checkpoint import snapshot
from dstrain.checkpoint.adapter import plain_name
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.runs.folder import RunFolder
from dstrain.checkpoint.runs.identity import default_output_dir
from dstrain.checkpoint.runs.resume import find_start, open_named
from dstrain.checkpoint.saver import engine_entries, entries_of
from dstrain.checkpoint.store import BEST
from dstrain.checkpoint.stored import FROZEN, materialise
from dstrain.config.options import RunConfig
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError, first_line
from dstrain.core.files import fingerprint, remove
from dstrain.core.logs.messages import muted, notice
from dstrain.core.protocols import Progress, Stateful
from dstrain.core.tensors import full_shape
from dstrain.data.counts import describe_sizes
from dstrain.workflows import memory_guard
from dstrain.workflows.build import start_weights
from dstrain.workflows.job import Job, Subject, Workload
from dstrain.workflows.preflight import machine_of, read_settings, with_seed
from dstrain.workflows.run import Run, TrainResult, claimed_folder
from dstrain.workflows.trainer.custom.batches import by_example, cast, joined
from dstrain.workflows.trainer.custom.fingerprints import data_fingerprint
from dstrain.workflows.trainer.custom.planner import ModulePlanner
from dstrain.workflows.trainer.custom.recipe import Recipe
from dstrain.workflows.trainer.custom.splits import Split
from dstrain.workflows.trainer.modules import (
    PreparedModules,
    build_model,
    metric_prefix,
    without_weights,
)


class ModuleRun:
    def __init__(
        self, recipe: Recipe, train_data: Any, eval_data: Any, config: RunConfig, ranks: Ranks
    ) -> None:
        self._recipe, self._ranks, self._began = recipe, ranks, time.monotonic()
        cwd, machine = Path.cwd(), machine_of(ranks)
        with ranks.sync_errors():
            recipe.check(config)
            options = ModulePlanner.completed(config, has_evaluation=eval_data is not None)
            settings = read_settings(options, machine, has_eval_data=eval_data is not None)
        settings = with_seed(settings, ranks)
        training = recipe.open_splits(train_data, "train", settings.options, ranks)
        self._tests = recipe.open_splits(eval_data, "eval", settings.options, ranks)
        with ranks.sync_errors():
            recipe.check_names([*training, *self._tests])
            self._planner = ModulePlanner(settings, machine, training, recipe.optimizer is not None)
            self._data_fingerprint = data_fingerprint(training)
            self._tests_fingerprint = data_fingerprint(self._tests) if self._tests else ""
            # ZeRO-3 needs a config to build the model, whose shape the plan needs.
            provisional = self._planner.provisional_plan()
        if len(set(ranks.gather(self._data_fingerprint))) > 1:
            notice("the ranks' data differs, so the layout changes the result; seed what makes it")

        code = fingerprint(recipe.described())
        self.model = build_model(recipe, provisional, ranks)
        shapes = {name: tuple(full_shape(p)) for name, p in self.model.named_parameters()}
        self._model_fingerprint = fingerprint(shapes)
        self._planner.measure(self.model)
        own = ranks.on_main(lambda: [code, shapes, self._data_fingerprint])
        folder = default_output_dir(settings.options, type(self.model).__name__, own)
        settings = self._planner.settings.with_defaults({"output_dir": folder}, "the default")
        # Resolve it now, since the caller may change the working directory before the next call.
        self._folder = RunFolder(Path(str(settings.options.output_dir)), cwd)
        fixed = settings.options.with_options({"output_dir": self._folder.path})
        self._planner.settings = replace(settings, options=fixed)
        try:
            self._meta_model: nn.Module | Exception = without_weights(self.model)
        except Exception as error:  # A model that cannot be copied can still be trained.
            self._meta_model = error
        self._prepared: PreparedModules | None = None
        self._progress = Progress(total_steps=0)
        self._loaded: Path | None = None  # The engines are known to match this checkpoint.
        self._restored: Checkpoint | None = None
        self._statefuls: Mapping[str, Stateful] | None = None
        self._job: Job | None = None
        self._is_busy = self._is_mid_run = False

    def train(self, max_steps: int | None, epochs: float | None) -> TrainResult:
        if not self._planner.splits:
            raise UserError("there is nothing to train on\nGive train_data.")
        if self._is_mid_run or self._is_busy:
            raise UserError(
                "this Trainer is in the middle of a step, running or failed\n"
                "Make another; it resumes from the last checkpoint."
            )
        with self._ranks.sync_errors():
            self._planner.set_length(max_steps, epochs)
        with claimed_folder(self._folder, self._options, self._ranks) as folder:
            job = self._open_job(folder)
            job.check_may_run()
            with self._busy(), memory_guard.explaining_oom(job, keeps_type=True):
                run = Run(job)
                with run.logged():
                    work = self._workload(job, run.progress) if run.has_steps_left else None
                    result = run.finish(work)
            self._is_mid_run = False
            if self._prepared is None:  # The run had finished already.
                self._prepare(job)
            if result.step > job.start.position.step:
                self._loaded = folder.store.path(result.step)
                self._forget_restored()
            has_best = result.best_history and not result.interruption
            if self._options.load_best_model_at_end and has_best:
                best = open_named(folder.store.path(result.best_history[-1][0]), self._ranks)
                for name, engine in self._ready().engines.items():
                    engine.load_state({"model": best.full_model(name)})
                self._loaded = None  # Further training then goes on from the last step.
        self._began = time.monotonic()
        return result

    def evaluate(self, data: Any) -> dict[str, float]:
        splits = self._tests
        if data is not None:
            splits = self._recipe.open_splits(data, "eval", self._options, self._ranks)
        if not splits:
            raise UserError("there is nothing to evaluate on\nGive eval_data, or pass the data.")
        prepared = self._ready()
        evaluation = prepared.evaluation(splits, self._progress, is_capped=data is None)
        callbacks = () if self._is_busy else self._recipe.callbacks  # One may be the caller.
        with self._busy():
            return evaluation(self._progress, callbacks)

    def predict(self, data: Any) -> Any:
        splits = self._recipe.open_splits(data, "predict", self._options, self._ranks)
        prepared, outputs = self._ready(), {}
        task = prepared.task()
        with prepared.as_exported():
            for split in splits:
                own = []
                for step in prepared.loader(split, self._progress):
                    for batch in step.micro_batches:
                        output = prepared.inference.infer(partial(task.predict, batch=batch))
                        own.append(by_example(output, batch.size) if batch.size else [])
                by_rank = self._ranks.gather_objects(own)  # [rank][micro-batch][example]
                batches = itertools.chain.from_iterable(zip(*by_rank, strict=True))
                outputs[split.name] = joined([row for batch in batches for row in batch])
        return outputs.get("predict", outputs)

    def cpu_model(self, is_best: bool) -> nn.Module:
        if isinstance(self._meta_model, Exception):
            raise UserError(
                f"the model cannot be copied: {first_line(self._meta_model)}\n"
                "Load the exported model.safetensors into a new one."
            )
        prepared = self._ready()
        if is_best:
            if self._ranks.on_main(self._folder.store.best_step) is None:
                raise UserError("there is no best model yet\nTrain with eval_data first.")
            stored = open_named(self._folder.path / BEST, self._ranks).all_models()
            weights = materialise(stored["parameters"] | stored["buffers"])
        else:
            with prepared.as_exported():
                weights = prepared.weights()
        filled = {
            id(p): nn.Parameter(cast(weights[plain_name(name)], torch.float32), p.requires_grad)
            for name, p in self._meta_model.named_parameters()
        }
        model: nn.Module = copy.deepcopy(self._meta_model, filled)
        for (name, buffer), now in zip(model.named_buffers(), self.model.buffers(), strict=True):
            buffer.data = weights.get(name, now).to("cpu", copy=True)
        return model.eval()

    def state(self) -> dict[str, Any]:
        if not (engines := self._ready().engines):
            raise UserError("without train_data there is no state to take\nUse cpu_model().")
        assert self._job is not None
        state = snapshot.gather_tree(engine_entries(engines), self._ranks)
        checkpoint = self._job.start.checkpoint
        if self._statefuls is None:
            parts = checkpoint.all_state() if checkpoint else {}
        else:
            own = {name: part.state_dict() for name, part in self._statefuls.items()}
            parts = self._ranks.gather_objects(own)[0]
        frozen = entries_of({name: engine.frozen_state for name, engine in engines.items()})
        head = {"version": snapshot.VERSION, "step": self._progress.step, "run": self._job.identity}
        return head | state | {"state": parts, FROZEN: snapshot.gather_tree(frozen, self._ranks)}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Write the state as a checkpoint, so that it is checked and resumed like any other."""
        self._forget_restored()
        name = f".restored-{self._ranks.on_main(secrets.token_hex)[:8]}"
        folder = self._folder.path / name
        self._ranks.on_main(lambda: snapshot.write_checkpoint(state, folder))
        self._restored = open_named(str(folder), self._ranks)
        try:
            if self._prepared and not self._prepared.engines:
                raise UserError(
                    "this Trainer has been used without training\nLoad the state first."
                )
            job = self._open_job(self._folder, is_training=False)
            if self._planner.splits:
                job.check_may_run()
        except UserError:
            self._forget_restored()
            raise
        self._prepare(job)

    def close(self) -> None:
        if self._prepared:
            self._prepared.close()
        self._forget_restored()

    @property
    def _options(self) -> RunConfig:
        return self._planner.settings.options

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy

    def _open_job(self, folder: RunFolder, is_training: bool = True) -> Job:
        ranks, options = self._ranks, self._options
        asked = str(self._restored.folder) if self._restored else options.resume_from_checkpoint
        start = find_start(folder.store, asked, ranks, folder.cwd)
        facts = self._planner.counted_plan_inputs
        job = Job.open(facts, self._describe, folder, start, ranks, self._began, is_training)
        stored, steps = start.checkpoint, job.plan.total_steps
        if stored and (not is_training or stored.step >= steps):
            # An earlier call to train() may have moved the end, and that shortens nothing.
            job.identity["total_steps"] = max(steps, stored.run["total_steps"])
        return job

    def _describe(self) -> Subject:
        model, data = self._model_fingerprint, self._data_fingerprint
        return Subject(
            type(self.model).__name__,
            {"model_fingerprint": model, "data_fingerprint": data},
            self._tests_fingerprint,
            describe_sizes(_size(self._planner.splits), 0, _size(self._tests)),
            monitored_by_default=f"{metric_prefix(self._tests[0]) if self._tests else 'eval'}_loss",
            always_keeps_best=bool(self._tests_fingerprint),  # It is for `cpu_model(best=True)`.
        )

    def _workload(self, job: Job, progress: Progress) -> Workload:
        work = self._prepare(job).workload(job, self._planner.splits, self._tests, progress)
        self._progress, self._statefuls, self._loaded = progress, work.statefuls, None
        self._is_mid_run = True  # It stays set if the run fails.
        return work

    def _ready(self) -> PreparedModules:
        if self._prepared:
            return self._prepared
        job = self._open_job(self._folder, is_training=False)
        if self._planner.splits:
            with muted():
                job.check_may_run()
        if job.start.checkpoint:
            notice(f"the model has the weights of {job.start.checkpoint.folder}")
        return self._prepare(job)

    def _prepare(self, job: Job) -> PreparedModules:
        """Return the modules on their engines, with the state that the job starts from."""
        checkpoint, source = job.start.checkpoint, self._options.load_weights_from
        if self._prepared is None:
            has_state = bool(self._planner.splits or checkpoint or source)
            self._prepared = PreparedModules(self._recipe, self.model, job, has_state)
            for name, engine in self._prepared.engines.items():
                if not checkpoint and (weights := start_weights(job, name)):
                    engine.load_state(weights)
        if checkpoint and checkpoint.folder != self._loaded:
            for name, engine in self._prepared.engines.items():
                weights = None if self._planner.splits else {"model": checkpoint.full_model(name)}
                engine.load_state(weights or checkpoint.engine_state(name))
            position = job.start.position
            self._progress = Progress(job.plan.total_steps, position.step, position.epoch)
            self._loaded, self._statefuls = checkpoint.folder, None
        self._job, self._progress.engines = job, self._prepared.engines
        return self._prepared

    def _forget_restored(self) -> None:
        if self._restored and self._ranks.is_main:
            remove(self._restored.folder)
        self._restored = None


def _size(splits: Sequence[Split]) -> int | None:
    lengths = [split.length for split in splits]
    return None if None in lengths else sum(filter(None, lengths))
