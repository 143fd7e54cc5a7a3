"""Which options each way of running reads. One run file can serve every command."""

from dstrain.config.options import RunConfig, given_options, options_in, options_with
from dstrain.config.traits import Trait
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import notice


def check_fit_trainer(options: RunConfig) -> None:
    names = {*options_with(Trait.FINETUNE)} - {*options_with(Trait.TRAINER)}
    if given := sorted(filter(options.is_changed, names)):
        raise UserError(
            f"a Trainer has no use for {', '.join(given)}: it is handed its model and data\n"
            "Leave that out, or call dstrain.train() for a Hugging Face model."
        )


def check_fit_train(options: RunConfig) -> None:
    if given := list(filter(options.is_changed, options_in("Python API"))):
        raise UserError(
            f"--{given[0]} is for dstrain.Trainer, which trains your own module\nLeave it out."
        )


def options_for_dry_run(command: str, options: RunConfig) -> RunConfig:
    dropped = set(options_with(Trait.NO_DRY_RUN))
    # These stay, so that they are refused wherever `train` would refuse them.
    unused = {*options_in("Output", "Checkpoints"), "per_device_eval_batch_size"} - {"output_dir"}
    tell_of_unread(command, options, dropped | unused)
    return RunConfig(**given_options(options, options.model_fields_set - dropped))


def tell_of_unread(command: str, options: RunConfig, names: set[str]) -> None:
    if unread := sorted(filter(options.is_changed, names)):
        notice(f"{command} has no use for {', '.join(f'--{name}' for name in unread)}")
