"""Going on from a checkpoint of the Hugging Face Trainer."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from dstrain.checkpoint.hf_trainer.fitting import fit
from dstrain.checkpoint.hf_trainer.reader import TrainerCheckpoint
from dstrain.checkpoint.hf_trainer.tensors import Pieced
from dstrain.checkpoint.manifest import Damaged
from dstrain.checkpoint.runs.identity import allowed_changes
from dstrain.config.planning.run_plan import Plan
from dstrain.config.schedule_kinds import PLATEAU
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import notice
from dstrain.engines.optim.schedules import make_schedule
from dstrain.models.adapters import Adapter, LoraTargets
from dstrain.models.memory.meta_model import trainable_meta_model
from dstrain.workflows.finetune.inputs import Inputs

_OF_THE_SCHEDULE = {"lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio"}
_LENGTH = {"max_steps", "num_train_epochs"}


def fitted_to(checkpoint: TrainerCheckpoint, inputs: Inputs) -> Inputs:
    """Check the checkpoint against the model's shapes, and take its adapter's targets."""
    options, spec, folder = inputs.options, inputs.spec, checkpoint.folder
    if options.streaming or options.lr_scheduler_type == PLATEAU:
        what = "its place in a stream" if options.streaming else f"the state of {PLATEAU}"
        raise UserError(
            f"dstrain cannot recover {what} from {folder}\n"
            "Run `dstrain export` on it, and start a run from that model."
        )
    if bool(checkpoint.lora) != bool(options.use_peft or spec.source.adapter):
        holds, fix = ("a LoRA adapter", "Pass") if checkpoint.lora else ("a whole model", "Drop")
        raise UserError(f"{folder} holds {holds}\n{fix} --use_peft.")
    if checkpoint.lora and not spec.source.adapter:
        if (adapter := Adapter(folder, checkpoint.lora)).rewrites_base:
            raise UserError(
                f"the adapter in {folder} changed its base model as it was initialised\n"
                "Start a run from it, by naming it as --model_name_or_path."
            )
        if adapter.weights.exists():
            adapter.check_agrees(options, folder)
        spec = replace(spec, lora_targets=LoraTargets.of_checkpoint(checkpoint))
    model = trainable_meta_model(spec)
    if lacking := _saved_in_full(checkpoint.model()["parameters"]) - _saved_in_full(
        model.state_dict()
    ):
        modules = ",".join(sorted({name.rpartition(".")[2] for name in lacking}))
        raise UserError(
            f"{folder} trains {modules} in full\nPass --lora_modules_to_save {modules}."
        )
    try:
        fit(checkpoint, model, options, inputs.corpus.shape.examples)
    except Damaged as damage:
        raise UserError(f"{folder} is not a whole checkpoint: {damage}\nName another.") from None
    return replace(inputs, spec=spec)


def _saved_in_full(names: Iterable[str]) -> set[str]:
    return {name.partition(".modules_to_save.")[0] for name in names if ".modules_to_save." in name}


def with_buffers(state: dict[str, Any], model: Any) -> dict[str, Any]:
    """Let the model keep the buffers that the checkpoint lacks, as an adapter's lacks them all."""
    own = {name: Pieced.of(buffer) for name, buffer in model.named_buffers()}
    return state | {"model": state["model"] | {"buffers": own | state["model"]["buffers"]}}


def check_goes_on(checkpoint: TrainerCheckpoint, plan: Plan) -> None:
    """Refuse options that differ from what the checkpoint shows of the Trainer's."""
    changes, allowed = dict(_changes(checkpoint, plan)), allowed_changes(plan.options)
    for group in (_OF_THE_SCHEDULE, _LENGTH):
        allowed |= group if allowed & group else set()
    if refused := [name for name in changes if name not in allowed]:
        raise UserError.listing(
            f"{checkpoint.folder} belongs to a run with other options",
            map(changes.__getitem__, refused),
            f"Give the Trainer's values, or pass --allow_changed {','.join(changes)}.",
        )
    for text in changes.values():
        notice(text)
    if not changes.keys() & _LENGTH and plan.total_steps != checkpoint.progress.max_steps:
        notice(
            f"the run had {checkpoint.progress.max_steps} steps in the Trainer, and has "
            f"{plan.total_steps} here; the schedule follows"
        )
    order = "The order of the data differs from the Trainer's from here on, so some examples of"
    order += " this epoch are seen twice and others not at all"
    if not plan.options.shuffle:
        order = (
            "The data goes on in the file's order, which differs from the Trainer's if it shuffled"
        )
    notice(f"the weights, optimizer state and step are those of a Hugging Face Trainer. {order}.")


def _changes(checkpoint: TrainerCheckpoint, plan: Plan) -> Iterator[tuple[str, str]]:
    before, steps = checkpoint.run["options"], checkpoint.progress.max_steps
    now = dict(plan.options) | {"global_batch_size": plan.batch.global_size}
    now["learning_rate"] *= plan.rate_factor
    for name, value in before.items():
        if value is not None and not math.isclose(value, now[name] or 0, rel_tol=1e-6):
            yield name, f"--{name} was {value}, and is now {now[name]}"
    # With another count of examples, the same epochs come to another number of steps.
    is_comparable = plan.options.max_steps or before["global_batch_size"]
    if plan.total_steps < (steps if is_comparable else checkpoint.step):
        yield "max_steps", f"--max_steps was {steps}, and the run now has {plan.total_steps} steps"
    theirs, ours = checkpoint.run["next_rate"], make_schedule(plan)(checkpoint.step)["lr"]
    has_same_peak = math.isclose(
        before.get("learning_rate", now["learning_rate"]), now["learning_rate"]
    )
    if plan.total_steps == steps and has_same_peak and not math.isclose(theirs, ours, rel_tol=1e-6):
        yield (
            "lr_scheduler_type",
            f"the next learning rate was {theirs:g}, but --lr_scheduler_type and the warm-up now "
            f"give {ours:g}",
        )
