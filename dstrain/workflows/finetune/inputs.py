"""A run's inputs, opened as far as can be done without weights. Commands and `train` share this."""

import functools
import importlib.util
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import transformers

from dstrain.checkpoint.runs.identity import allowed_changes, default_output_dir
from dstrain.config.commands import check_fit_train
from dstrain.config.ds.reading import read_ds_config
from dstrain.config.options import RunConfig, options_where
from dstrain.config.planning.choosing import choose
from dstrain.config.planning.facts import DataShape, Machine, Position
from dstrain.config.planning.footprint import RoughFootprint
from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.run_plan import Plan
from dstrain.config.planning.settings import Settings, settle
from dstrain.config.tasks import DEFAULTS, check_fit_task, task_implied_by
from dstrain.core.distributed import hardware
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import notice
from dstrain.data.classes import REGRESSION, Classes
from dstrain.data.corpus import Corpus, open_corpus
from dstrain.data.encoders.base import Encoder
from dstrain.data.encoders.labelled import LabelledEncoder
from dstrain.data.encoders.language import LanguageEncoder
from dstrain.data.encoders.preference import PreferenceEncoder
from dstrain.data.encoders.source_target import Seq2SeqEncoder
from dstrain.data.guessing import task_suggested_by_rows
from dstrain.data.vocabulary import tokens_in
from dstrain.engines.optim.optimizers import try_optimizer
from dstrain.engines.optim.schedules import make_schedule
from dstrain.models.memory.meta_model import count_weights
from dstrain.models.memory.traced_footprint import TracedFootprint
from dstrain.models.model_spec import ModelSpec
from dstrain.models.source import ModelSource

_ENCODERS: dict[str | None, Callable[..., Encoder]] = {
    "causal_lm": LanguageEncoder,
    "dpo": PreferenceEncoder,
    "seq2seq": Seq2SeqEncoder,
}


@dataclass(frozen=True)
class Inputs:
    settings: Settings
    machine: Machine
    spec: ModelSpec
    corpus: Corpus

    def plan_inputs(self, start: Position, kept_batch_size: int | None) -> PlanInputs:
        data = replace(self.corpus.shape, longest_in_evaluation=self.corpus.longest_in_evaluation)
        facts = (self.spec.shape(), data, self.machine, self._footprint)
        return PlanInputs(self.settings, *facts, start, kept_batch_size)

    @functools.cached_property
    def _footprint(self) -> TracedFootprint:
        return TracedFootprint(self.spec, self.corpus, self.machine.device)


def plan_for(plan_inputs: PlanInputs) -> Plan:
    plan = choose(plan_inputs)
    make_schedule(plan)  # a bad argument shows now, not after the weights have loaded
    for text in plan.notices:
        notice(text)
    return plan


def machine_of(ranks: Ranks) -> Machine:
    """Every rank must come to the same plan, so each plans for the least that any of them has."""
    own = asdict(this_machine(ranks.size, ranks.local.local_size))
    everyones = ranks.gather(own)
    return Machine(
        **{key: min(one[key] for one in everyones) for key in own if own[key] is not None}
    )


def this_machine(world_size: int, local_size: int) -> Machine:
    has_gpu = torch.cuda.is_available()
    return Machine(
        world_size=world_size,
        nodes=math.ceil(world_size / local_size),
        host_memory_per_rank=hardware.host_memory() // local_size if has_gpu else None,
        device="cuda" if has_gpu else "cpu",
        native_bf16=hardware.has_native_bf16(),
        memory_per_rank=hardware.memory_per_rank(local_size),
        has_deepspeed=is_installed("deepspeed"),
    )


def is_installed(package: str) -> bool:
    # A plain folder of that name, such as one of configs, is found too, but has no origin.
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin)


def settle_options(options: RunConfig, machine: Machine) -> Settings:
    if (options.model_name_or_path is None) != (options.dataset is None):
        given, missing = (
            ("a model", "dataset") if options.dataset is None else ("data", "model_name_or_path")
        )
        raise UserError(
            f"{given} is given, but no --{missing}\nGive both, or neither for the demo."
        )
    check_fit_train(options)
    return settle_common(options, machine)


def settle_common(options: RunConfig, machine: Machine) -> Settings:
    settings = _settle(options, machine)
    allowed_changes(options)
    try_optimizer(settings.options)
    return settings


def open_inputs(settings: Settings, machine: Machine) -> Inputs:
    if not settings.options.output_dir:
        folder = {"output_dir": default_output_dir(settings.options)}
        settings = replace(settings, options=settings.options.with_options(folder))
    spec, encoder = open_model(settings.options)
    task = str(spec.options.task)
    settings = settings.with_defaults(
        {"task": task, **DEFAULTS.get(task, {})}, f"the default for {task}"
    )
    corpus = open_corpus(encoder)
    spec = ModelSpec(spec.source, settings.options, getattr(corpus.encoder, "classes", None))
    if spec.options.use_peft and task in ("causal_lm", "dpo"):
        spec = replace(spec, token_ids=tokens_in(corpus))
    if spec.replaces_head and spec.source.adapter:
        raise UserError(
            f"the adapter in {spec.source.name} has other classes than the rows\n"
            "Merge it with `dstrain export --merge`, and start from that model."
        )
    return Inputs(settings, machine, spec, corpus)


def output_dir_of(options: RunConfig) -> str:
    """Return the folder that `train` chooses for these options, when they name none."""
    later = {*options_where("group", "Generation"), "per_device_eval_batch_size"}
    kept = {name: getattr(options, name) for name in options.model_fields_set - later}
    return default_output_dir(_settle(RunConfig(**kept), this_machine(1, 1)).options)


def quiet_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def open_model(options: RunConfig) -> tuple[ModelSpec, Encoder]:
    """The model with its task settled, and the encoder of that task's rows."""
    quiet_transformers()
    source = ModelSource.open(options)
    options = options.with_options({"task": options.task or _infer_task(options, source)})
    check_fit_task(options)
    spec = ModelSpec(source, options)
    spec.check()
    common = (
        source.tokenizer,
        options,
        source.max_length(options.max_length),
        source.vocabulary_size(options),
    )
    if options.task != "classification":
        return spec, _ENCODERS[options.task](*common)
    asked = Classes(options.class_names) if options.class_names else None
    asked = REGRESSION if options.problem_type == "regression" else asked
    return spec, LabelledEncoder(
        *common,
        classes=asked,
        models_own=source.classes,
        counts_stops=source.config.is_encoder_decoder,
    )


def open_to_score(options: RunConfig, is_predicting: bool) -> tuple[ModelSpec, Encoder]:
    """The same for a model that is only run, and so must have its head already."""
    spec, encoder = open_model(options)
    source, encoder = spec.source, replace(encoder, is_predicting=is_predicting)
    if not isinstance(encoder, LabelledEncoder):
        room = source.room_to_generate(options)[0] if is_predicting else encoder.max_length
        return spec, replace(encoder, max_length=room)
    if not source.classes:
        raise UserError(
            f"{source.name} has no head to classify with\nTrain it first, or set --task."
        )
    if source.config.problem_type == "multi_label_classification":
        raise UserError(f"{source.name} gives a row several labels\nName a single-label model.")
    if source.classes.is_regression and options.top_k is not None:
        raise UserError(f"{source.name} predicts a number, and has no classes\nLeave --top_k out.")
    return replace(spec, classes=source.classes), replace(encoder, classes=source.classes)


def open_reference(where: Mapping[str, Any], policy: ModelSpec) -> ModelSpec:
    """`where` has the options that name the reference. The rest are the policy's."""
    shared = (
        "task",
        "packing",
        "trust_remote_code",
        "added_tokens",
        "chat_template_path",
        "tokenizer_name_or_path",
        "seed",
    )
    options = RunConfig(**{key: getattr(policy.options, key) for key in shared} | dict(where))
    name = options.model_name_or_path
    try:
        spec = ModelSpec(ModelSource.open(options), options)
        spec.check()
    except UserError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"the reference cannot be used: {cause}\nSet --ref_model.") from None
    if spec.source.tokenizer.get_vocab() != policy.source.tokenizer.get_vocab():
        raise UserError(
            f"the reference {name} has another vocabulary than {policy.source.name}\n"
            "Give --ref_model a model with the same tokenizer."
        )
    return spec


def plan_to_score(spec: ModelSpec, longest: int, ranks: Ranks) -> Plan:
    machine, options = machine_of(ranks), spec.options
    read = ("ds_config", "backend", "precision", "deterministic", "tf32", "task")
    kept = {
        name: getattr(options, name)
        for name in options.model_fields_set & {*read, *options_where("group", "Preferences")}
    }
    with ranks.sync_errors():
        settings = _settle(RunConfig(**kept, gradient_checkpointing=False), machine)
        model, data = spec.shape(), DataShape(1, longest)
        weights = count_weights(spec.meta_model().requires_grad_(False))
        # Without a backward pass, one layer's activations exist at a time.
        footprint = RoughFootprint(weights, replace(model, num_layers=1), data, "it is only run")
        plan = choose(PlanInputs(settings, model, data, machine, footprint))
    for text in plan.notices:
        notice(text)
    size = options.per_device_eval_batch_size or plan.batch.micro_size
    return replace(plan, batch=replace(plan.batch, micro_size=size))


def _settle(options: RunConfig, machine: Machine) -> Settings:
    source = options.ds_config
    if source is None and options.backend == "deepspeed":
        source = "zero2"
    return settle(options, None if source is None else read_ds_config(source), machine)


def _infer_task(options: RunConfig, source: ModelSource) -> str:
    if implied := task_implied_by(options):
        return implied
    if source.classes:
        return "classification"
    if source.config.is_encoder_decoder:
        return "seq2seq"
    return task_suggested_by_rows(options, source.is_encoder)
