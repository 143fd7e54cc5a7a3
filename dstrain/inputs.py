"""A run's inputs, opened as far as can be done without weights. Commands and `train` share this."""

import importlib.util
from dataclasses import dataclass, replace

import torch
import transformers

from dstrain.config.ds.reading import read_ds_config
from dstrain.config.options import RunConfig
from dstrain.data.corpus import Corpus, open_corpus
from dstrain.data.encoding import Encoder
from dstrain.distributed import hardware
from dstrain.errors import UserError
from dstrain.messages import notice
from dstrain.models.source import ModelSource
from dstrain.optim.optimizers import try_optimizer
from dstrain.optim.schedules import make_schedule
from dstrain.planning.facts import Machine, Position
from dstrain.planning.plan import Plan
from dstrain.planning.resolver import resolve
from dstrain.planning.settings import Settings, settle
from dstrain.runs.identity import allowed_changes, default_output_dir


@dataclass(frozen=True)
class Inputs:
    settings: Settings
    machine: Machine
    model: ModelSource
    max_length: int
    corpus: Corpus

    def plan(self, start: Position, kept_batch_size: int | None) -> Plan:
        shapes = (self.model.shape(), self.corpus.shape)
        plan = resolve(self.settings, *shapes, self.machine, start, kept_batch_size)
        make_schedule(plan)  # a bad argument shows now, not after the weights have loaded
        for text in plan.notices:
            notice(text)
        return plan


def this_machine(world_size: int, local_size: int) -> Machine:
    return Machine(
        world_size=world_size,
        device="cuda" if torch.cuda.is_available() else "cpu",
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
    source = options.ds_config
    if source is None and options.backend == "deepspeed":
        source = "zero2"
    settings = settle(options, None if source is None else read_ds_config(source), machine)
    allowed_changes(options)
    try_optimizer(settings.options)
    return settings


def open_inputs(settings: Settings, machine: Machine) -> Inputs:
    if not settings.options.output_dir:
        folder = {"output_dir": default_output_dir(settings.options)}
        settings = replace(settings, options=settings.options.with_options(folder))
    model, encoder = open_model(settings.options)
    return Inputs(settings, machine, model, encoder.max_length, open_corpus(encoder))


def open_model(options: RunConfig) -> tuple[ModelSource, Encoder]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = ModelSource.open(options)
    sizes = (model.max_length(options.max_length), model.vocabulary_size(options))
    return model, Encoder(model.tokenizer, options, *sizes)
