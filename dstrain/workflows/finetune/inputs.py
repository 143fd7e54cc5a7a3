"""A run's model and data, opened as far as they can be without loading weights."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, Self

from dstrain.checkpoint.runs.identity import default_output_dir
from dstrain.checkpoint.runs.resume import Start
from dstrain.config.consistency import check_fit_train
from dstrain.config.options import RunConfig, given_options, options_in
from dstrain.config.planning.facts import DataShape, Machine
from dstrain.config.planning.footprint import RoughFootprint, Weights
from dstrain.config.planning.parallelism import Splitting
from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.run_plan import Plan
from dstrain.config.planning.settings import Settings
from dstrain.config.quantisation import Quantisation
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import notice
from dstrain.core.process import quiet_transformers
from dstrain.data.classes import Classes
from dstrain.data.corpus import Corpus, open_corpus, tokens_in
from dstrain.data.encoders.base import Encoder
from dstrain.data.order import Epochs, Joined
from dstrain.models.memory.meta_model import (
    count_weights,
    fastest_path,
    marked_meta_model,
    trainable_meta_model,
)
from dstrain.models.memory.traced_footprint import TracedFootprint
from dstrain.models.model_spec import ModelSpec
from dstrain.models.parallel.splitting import splitting_of
from dstrain.models.rewards import is_model
from dstrain.models.source import ModelSource
from dstrain.models.tasks.guessing import infer_task
from dstrain.models.tasks.task_spec import check_options_fit, task_named
from dstrain.models.teacher import teacher_of
from dstrain.workflows.finetune.on_xla import check_runs_on_xla
from dstrain.workflows.preflight import machine_of, plan_for, read_settings, this_machine


@dataclass(frozen=True)
class Inputs:
    """The settings, the spec, the encoder and the plan all hold the same resolved RunConfig."""

    settings: Settings
    machine: Machine
    spec: ModelSpec
    corpus: Corpus

    @property
    def options(self) -> RunConfig:
        return self.settings.options

    def with_options(self, changes: dict[str, Any]) -> Self:
        options = self.options.with_options(changes)
        corpus = replace(self.corpus, encoder=replace(self.corpus.encoder, options=options))
        settings = replace(self.settings, options=options)
        spec = replace(self.spec, options=options)
        return replace(self, settings=settings, spec=spec, corpus=corpus)

    def plan_inputs(self, start: Start) -> PlanInputs:
        data = replace(self.corpus.shape, longest_in_evaluation=self.corpus.longest_in_evaluation)
        facts = (self.spec.shape(), data, self.machine, self._footprint)
        source, options = self.spec.source, self.options
        may_quantise = not (options.load_in_4bit or source.is_prequantised or source.from_scratch)
        with_qlora = (lambda: self._with_qlora.plan_inputs(start)) if may_quantise else None
        return PlanInputs(
            self.settings,
            *facts,
            start.position,
            start.batch_size if start.tokens_per_step == options.tokens_per_step else None,
            splitting=self._footprint.splitting,
            companions=self._companions,
            with_qlora=with_qlora,
        )

    @functools.cached_property
    def _with_qlora(self) -> Self:
        changes = {"use_peft": True, "load_in_4bit": True, "load_in_8bit": False}
        options = self.options.with_options(changes)
        source = replace(self.spec.source, quantisation=Quantisation.of_options(options))
        spec = replace(self.spec, source=source, options=options)
        return replace(self, settings=replace(self.settings, options=options), spec=spec)

    @functools.cached_property
    def _companions(self) -> tuple[Weights, ...]:
        models = map(marked_meta_model, _companions_of(self.spec))
        return tuple(count_weights(model.requires_grad_(False)) for model in models)

    @functools.cached_property
    def _footprint(self) -> TracedFootprint:
        return TracedFootprint(self.spec, self.corpus, self.machine.device, self.machine.is_xla)


def settle_options(options: RunConfig, machine: Machine) -> Settings:
    if (options.model_name_or_path is None) != (options.dataset is None):
        lacks_data = options.dataset is None
        given, missing = ("a model", "dataset") if lacks_data else ("data", "model_name_or_path")
        raise UserError(
            f"{given} is given, but no --{missing}\nGive both, or neither for the demo."
        )
    check_fit_train(options)
    return read_settings(options, machine)


def open_inputs(settings: Settings, machine: Machine) -> Inputs:
    """Resolve the last options, which depend on the model and the rows, and tokenise the data."""
    settings, spec, encoder = _open_model_to_train(settings)
    source, corpus = spec.source, open_corpus(encoder)
    token_ids = tokens_in(corpus) if spec.options.use_peft and spec.task.is_decoder else frozenset()
    spec = replace(spec, classes=corpus.encoder.classes, token_ids=token_ids)
    spec = _for_images(spec, corpus)
    if machine.is_xla:
        check_runs_on_xla(spec)
    if spec.replaces_head and source.adapter:
        raise UserError(
            f"the adapter in {source.name} has other classes than the rows\n"
            "Merge it with `dstrain export --merge`, and start from that model."
        )
    return Inputs(settings, machine, spec, spec.task.adapted(corpus))


def _for_images(spec: ModelSpec, corpus: Corpus) -> ModelSpec:
    options, processor, own = spec.options, spec.source.processor, options_in("Images")
    # A stream's images may come after its first rows.
    is_trained = bool(corpus.image_share) or (options.streaming and any(map(options.is_given, own)))
    reads = is_trained or corpus.evaluates_images
    for name in filter(options.is_changed, own):
        if not (reads if name == "image_max_pixels" else is_trained):
            raise UserError(f"--{name} is given, but no training row has an image\nLeave it out.")
    if processor and options.image_max_pixels and not processor.changed_settings:
        notice("--image_max_pixels changes nothing: this model's processor has its own size")
    if reads and any(map(is_model, options.reward_funcs)):
        raise UserError("a reward model cannot see the rows' images\nUse a reward function.")
    return replace(spec, reads_images=reads, trains_on_images=is_trained)


def open_without_data(options: RunConfig, machine: Machine) -> Inputs:
    """Open only the model's config, to plan for examples that all have `max_length` tokens."""
    if not options.max_length:
        raise UserError(
            "a model is given, but no --dataset\n"
            "Give one, or give --max_length to plan for examples of that length."
        )
    of_rows = {*options_in("Data", "Examples")} - {"max_length", "packing", "added_tokens"}
    if given := sorted(filter(options.is_changed, of_rows)):
        raise UserError(f"--{given[0]} needs a --dataset\nGive one, or leave the option out.")
    check_fit_train(options)
    settings, spec, encoder = _open_model_to_train(
        read_settings(options, machine), only_config=True
    )
    encoder = replace(encoder, options=encoder.options.model_copy(update={"streaming": True}))
    if not spec.task.generates:
        spec = replace(spec, classes=encoder.classes or spec.source.classes or Classes(("0", "1")))
    shape = DataShape(0, encoder.longest_possible)
    corpus = Corpus(Epochs(Joined([]), (), None), shape, "", {}, "", 0, encoder)
    return Inputs(settings, machine, spec, spec.task.adapted(corpus))


def output_dir_of(options: RunConfig) -> str:
    """Return the folder that `train` chooses for these options, when they name none."""
    later = {*options_in("Generation"), "per_device_eval_batch_size"}
    kept = RunConfig(**given_options(options, options.model_fields_set - later))
    return default_output_dir(read_settings(kept, this_machine(1, 1), trains=False).options)


def open_model(options: RunConfig) -> tuple[ModelSpec, Encoder]:
    """Return the model with its task settled, and the encoder of that task's rows."""
    source, options = _open_source(options)
    defaults = task_named(str(options.task)).defaults
    unset = {name: value for name, value in defaults.items() if not options.is_given(name)}
    return _spec_and_encoder(source, options.with_options(unset))


def open_to_score(options: RunConfig, is_predicting: bool) -> tuple[ModelSpec, Encoder]:
    """Open a model for inference, which must have its head already."""
    spec, encoder = open_model(options)
    spec.task.check_model(spec, is_trained=True)
    source, encoder = spec.source, replace(encoder, is_predicting=is_predicting)
    if not spec.task.generates:
        return replace(spec, classes=source.classes), replace(encoder, classes=source.classes)
    limit = source.generation_limits(options)[0] if is_predicting else encoder.max_length
    return spec, replace(encoder, max_length=limit)


def plan_to_score(spec: ModelSpec, longest: int, ranks: Ranks) -> Plan:
    machine, options = machine_of(ranks), spec.options
    read = ("ds_config", "backend", "precision", "tf32", "task", *options_in("Preferences"))
    with ranks.sync_errors():
        kept = RunConfig(**given_options(options, read), gradient_checkpointing=False)
        splitting = Splitting()
        if asked := options.sequence_parallel_size:  # It may be that of a run on more ranks.
            if (size := math.gcd(asked, ranks.size)) != asked:
                notice(f"on {ranks.size} rank(s), --sequence_parallel_size is {size}, not {asked}")
            kept = kept.with_options({"sequence_parallel_size": size})
            splitting = splitting_of(
                meta := trainable_meta_model(spec), spec, fastest_path(spec, meta, machine.device)
            )
        model, data = spec.shape(), DataShape(1, longest)
        weights = count_weights(marked_meta_model(spec).requires_grad_(False))
        # Without a backward pass, only one layer's activations exist at a time.
        footprint = RoughFootprint(weights, replace(model, num_layers=1), data, "it is only run")
        settings = read_settings(kept, machine, trains=False)
        facts = PlanInputs(settings, model, data, machine, footprint, splitting=splitting)
        plan = plan_for(facts, trains=False)
    size = options.per_device_eval_batch_size or plan.batch.micro_size
    return replace(plan, batch=replace(plan.batch, micro_size=size))


def _open_model_to_train(
    settings: Settings, only_config: bool = False
) -> tuple[Settings, ModelSpec, Encoder]:
    folder = settings.options.output_dir or default_output_dir(settings.options)
    source, options = _open_source(
        settings.options.with_options({"output_dir": folder}), only_config
    )
    task, settings = task_named(str(options.task)), replace(settings, options=options)
    settings = settings.with_defaults(dict(task.defaults), f"the default for {task.name}")
    spec, encoder = _spec_and_encoder(source, settings.options)
    spec.check_trainable()
    _companions_of(spec)  # One that does not fit is refused before the data is read.
    return settings, spec, encoder


def open_reward_model(name: str, policy: RunConfig) -> tuple[ModelSpec, Encoder]:
    shared = {key: getattr(policy, key) for key in ("packing", "trust_remote_code")}
    options = RunConfig(
        model_name_or_path=name, task="reward", truncation_mode="keep_end", **shared
    )
    return open_to_score(options, is_predicting=True)


def _companions_of(spec: ModelSpec) -> list[ModelSpec]:
    names: Any = filter(is_model, spec.options.reward_funcs)
    scorers = [open_reward_model(name, spec.options)[0] for name in names]
    return [*filter(None, [teacher_of(spec)]), *scorers]


def _open_source(options: RunConfig, only_config: bool = False) -> tuple[ModelSource, RunConfig]:
    quiet_transformers()
    source = ModelSource.open(options, only_config)
    quantised = source.quantisation.as_options() if source.quantisation else {}
    options = options.with_options(
        quantised | {"task": options.task or infer_task(options, source)}
    )
    check_options_fit(options)
    return source, options


def _spec_and_encoder(source: ModelSource, options: RunConfig) -> tuple[ModelSpec, Encoder]:
    spec = ModelSpec(source, options)
    spec.check()
    return spec, spec.task.make_encoder(source, options)
